"""Connections from the host's streams to servers on the sandbox's loopback.

Each side sends DATA frames and then an END. A stream that closes without an END was cut.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from firecell_guest._agent.services import Request, refuse
from firecell_guest._agent.tasks import start_task
from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.network import HOSTNAME_ADDRESS, LOOPBACK, PIECE_BYTES

# A server that reads nothing can keep a connection after the host has left it, and other streams need descriptors too.
_MAX_CONNECTIONS = 384
_CONNECT_S = 10.0


class IngressService:
    def __init__(self, leads_out: Callable[[int], bool]) -> None:
        self._leads_out = leads_out
        self._open = 0

    async def serve(self, stream: FrameStream, request: Request) -> None:
        port = request["port"]
        self._open += 1
        try:
            may_connect = self._open <= _MAX_CONNECTIONS and not self._leads_out(port)
            server = await _connect(port) if may_connect else None
            with server or contextlib.nullcontext():
                # Again, since a forward may have been opened meanwhile.
                if self._leads_out(port):
                    await refuse(stream, "EPERM", "it leads out")
                elif server is None:
                    await refuse(stream, "ECONNREFUSED", "no server")
                else:
                    await stream.write_json(Kind.REPLY, {})
                    await _pump(stream, server)
        finally:
            self._open -= 1


async def _connect(port: int) -> socket.socket | None:
    for family, address in ((socket.AF_INET, LOOPBACK), (socket.AF_INET6, "::1"), (socket.AF_INET, HOSTNAME_ADDRESS)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as until_connected:
            server = until_connected.enter_context(socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
            async with asyncio.timeout(_CONNECT_S):
                await asyncio.get_running_loop().sock_connect(server, (address, port))
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            until_connected.pop_all()
            return server
    return None


async def _pump(stream: FrameStream, server: socket.socket) -> None:
    """Copy both ways on the bare socket. A StreamReader would drop a whole reply that a reset follows."""
    sending = start_task(_send(server, stream))
    try:
        while True:
            frame = await stream.read(Kind.DATA, Kind.END)
            # A server may answer and close before it has read all.
            with contextlib.suppress(OSError):
                if frame.kind is Kind.DATA:
                    await asyncio.get_running_loop().sock_sendall(server, frame.parts[0])
                else:
                    server.shutdown(socket.SHUT_WR)
    finally:
        sending.cancel()
        await asyncio.wait([sending])


async def _send(server: socket.socket, stream: FrameStream) -> None:
    try:
        while data := await asyncio.get_running_loop().sock_recv(server, PIECE_BYTES):
            await stream.write(Kind.DATA, data)
            # Neither call yields while both ends keep up.
            await asyncio.sleep(0)
        await stream.write(Kind.END)
    except OSError:
        stream.finish()
