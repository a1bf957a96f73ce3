"""Connections out of the sandbox. Each waits on the loopback until the host fetches it, and the host checks it."""

import asyncio
import contextlib
import socket
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from firecell_guest._agent.network import local_servers
from firecell_guest._agent.services import refuse
from firecell_guest._agent.tasks import start_task
from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.network import LOOPBACK, PIECE_BYTES, PROXY_PORT

# The host's streams need descriptors too.
_MAX_CONNECTIONS = 384
# A new epoch drops what was said in the old one.
_REMIND_S = 0.5
_LINGER_S = 5.0


@dataclass
class _Client:
    forward: str | None
    reader: asyncio.StreamReader
    first_bytes: bytes
    writer: asyncio.StreamWriter
    # True if the host sent all that it had.
    outcome: asyncio.Future[bool] = field(default_factory=asyncio.Future)


class EgressListener:
    def __init__(self, announce: Callable[[bool], None]) -> None:
        """Listen on the proxy's port. `announce(is_repeat)` tells the host that a connection waits."""
        self._announce = announce
        self._loop = asyncio.get_running_loop()
        self._forwards: dict[tuple[str, int], socket.socket] = {}
        self._waiting: deque[_Client] = deque()
        self._connections: set[asyncio.Task[None]] = set()
        self._outward: set[asyncio.Task[None]] = set()
        self._reminder: asyncio.TimerHandle | None = None
        self._listen(PROXY_PORT, None)

    def open_forwards(self, ports: dict[str, int]) -> None:
        """Listen on these forwards' ports, in place of the earlier ones."""
        for gone in self._forwards.keys() - ports.items():
            self._loop.remove_reader(listener := self._forwards.pop(gone))
            listener.close()
        for name, port in ports.items() - self._forwards.keys():
            # A cell may have taken the port.
            with contextlib.suppress(OSError):
                self._forwards[name, port] = self._listen(port, name)

    def listens_on(self, port: int) -> bool:
        return port == PROXY_PORT or any(port == its_port for _, its_port in self._forwards)

    def reset_all(self) -> None:
        """Reset the connections that lead out. In a restored machine, their far ends are gone."""
        for task in self._outward:
            task.cancel()

    async def serve(self, stream: FrameStream, request: object) -> None:
        """Carry the oldest waiting connection on this stream."""
        while self._waiting and self._waiting[0].outcome.done():
            self._waiting.popleft()
        if not self._waiting:
            await refuse(stream, "EAGAIN", "no connection waits")
            return
        client = self._waiting.popleft()
        self._tell_host(is_repeat=False)
        sending, is_whole = None, False
        try:
            await stream.write_json(Kind.REPLY, {"value": {"forward": client.forward}})
            sending = start_task(_send(client, stream))
            while (frame := await stream.read(Kind.DATA, Kind.END)).kind is Kind.DATA:
                client.writer.write(frame.parts[0])
                await client.writer.drain()
            is_whole = True
            with contextlib.suppress(OSError):
                client.writer.write_eof()
            await stream.write_json(Kind.REPLY, {})
            await stream.read()
        finally:
            if sending:
                sending.cancel()
                await asyncio.wait([sending])
            if not client.outcome.done():
                client.outcome.set_result(is_whole)

    def _listen(self, port: int, forward: str | None) -> socket.socket:
        listener = socket.create_server((LOOPBACK, port), backlog=_MAX_CONNECTIONS)
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept, listener, forward)
        return listener

    def _accept(self, listener: socket.socket, forward: str | None) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            if len(self._connections) >= _MAX_CONNECTIONS:
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            task = start_task(self._serve_client(connection, forward))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)
            task.add_done_callback(self._outward.discard)

    async def _serve_client(self, connection: socket.socket, forward: str | None) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            first_bytes = b"" if forward else await local_servers.read_head(reader)
            if forward or not await local_servers.try_to_serve(first_bytes, reader, writer):
                await self._hand_to_host(_Client(forward, reader, first_bytes, writer))
            writer.close()
        except (OSError, asyncio.CancelledError):
            # A reset, so that a reply that was cut does not pass for a whole one.
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.transport.abort()

    async def _hand_to_host(self, client: _Client) -> None:
        self._outward.update(filter(None, [asyncio.current_task()]))
        self._waiting.append(client)
        if len(self._waiting) == 1:
            self._tell_host(is_repeat=False)
        if not await client.outcome:
            raise ConnectionResetError("the host cut the connection")
        # A client that is still sending would get a reset, and never read why it was refused.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while await client.reader.read(PIECE_BYTES):
                    pass

    def _tell_host(self, is_repeat: bool) -> None:
        if self._reminder:
            self._reminder.cancel()
        if self._waiting:
            self._announce(is_repeat)
            self._reminder = self._loop.call_later(_REMIND_S, self._tell_host, True)


async def _send(client: _Client, stream: FrameStream) -> None:
    data = client.first_bytes
    while True:
        try:
            data = data or await client.reader.read(PIECE_BYTES)
        except OSError:
            stream.close()
            return
        try:
            await (stream.write(Kind.DATA, data[:PIECE_BYTES]) if data else stream.write(Kind.END))
        except OSError:
            return
        if not data:
            return
        data = data[PIECE_BYTES:]
