"""The agent's ZeroMQ sockets to one kernel. Signatures and routing frames stop here."""

import asyncio
import hmac
from collections.abc import Iterator, Mapping, Sequence

import zmq

_DELIMITER = b"<IDS|MSG>"
_READABLE = (zmq.POLLIN, zmq.POLLIN | zmq.POLLOUT)
_SIGNED_PARTS = 4  # header, parent header, metadata, content

# On gVisor, connecting often to a kernel that is still starting takes the CPU that it needs.
_MAX_RECONNECT_MS = 400


class Channels:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], endpoints: Mapping[str, str], key: bytes, queued_messages: int
    ) -> None:
        self.key = key
        self._sockets: dict[bytes, zmq.Socket[bytes]] = {}
        self._activity = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        for name, endpoint in endpoints.items():
            socket = context.socket(zmq.SUB if name == "iopub" else zmq.DEALER)
            socket.linger = 0
            socket.reconnect_ivl_max = _MAX_RECONNECT_MS
            socket.sndhwm = 0
            if name == "iopub":
                socket.rcvhwm = queued_messages
                socket.subscribe(b"")
            else:
                # The kernel sends an input request to the identity that sent the cell.
                socket.identity = b"agent"
            socket.connect(endpoint)
            self._loop.add_reader(socket.fileno(), self._on_activity, name.encode())
            self._sockets[name.encode()] = socket
        # The others were last seen empty, and their descriptors will tell when they are not.
        self._maybe_readable = set(self._sockets)

    def send(self, channel: bytes, parts: Sequence[bytes]) -> None:
        signature = hmac.digest(self.key, b"".join(parts[:_SIGNED_PARTS]), "sha256").hex().encode()
        frames = [_DELIMITER, signature, *parts]
        for frame in frames[:-1]:
            self._sockets[channel].send(frame, zmq.SNDMORE)
        self._sockets[channel].send(frames[-1])
        # Sending can swallow the edge that announces an incoming message.
        self._mark_readable(channel)

    def subscribe_again(self) -> None:
        """Wake a kernel that is silent on iopub. Its own sending can swallow the edge that shows a subscriber."""
        self._sockets[b"iopub"].subscribe(b"")
        self._mark_readable(b"iopub")

    def take(self) -> Iterator[list[bytes]]:
        """Yield at most one waiting message from each channel, as [channel, header, ...]."""
        for channel, socket in self._sockets.items():
            if channel not in self._maybe_readable or not _has_message(socket):
                self._maybe_readable.discard(channel)
                continue
            # A frame knows whether it is the last, which is many times quicker than to ask the socket.
            frames = [(frame := socket.recv(copy=False)).bytes]
            while frame.more:
                frames.append((frame := socket.recv(copy=False)).bytes)
            start = frames.index(_DELIMITER) + 2 if _DELIMITER in frames else len(frames)
            yield [channel, *frames[start:]]

    async def activity(self) -> None:
        """Wait until `take` may have more."""
        await self._activity.wait()
        self._activity.clear()

    def close(self) -> None:
        for socket in self._sockets.values():
            self._loop.remove_reader(socket.fileno())
            socket.close()

    def _on_activity(self, channel: bytes) -> None:
        # Asking for the events rearms the descriptor, which would otherwise stay readable while the relay is full.
        if _has_message(self._sockets[channel]):
            self._mark_readable(channel)

    def _mark_readable(self, channel: bytes) -> None:
        self._maybe_readable.add(channel)
        self._activity.set()


def _has_message(socket: zmq.Socket[bytes]) -> bool:
    return socket.get(zmq.EVENTS) in _READABLE
