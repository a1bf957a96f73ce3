"""Byte streams to a sandbox's agent or to a socket, and a tunnel between any two."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

from firecell_guest._wire import Frame, FrameStream, Kind, WireError
from firecell_guest._wire.network import PIECE_BYTES

_DELIVERY_S = 60.0


class ByteStream(Protocol):
    """One end of a connection. Each method may raise OSError."""

    async def read(self) -> bytes:
        """Return the next bytes, or none once the peer has sent all."""

    async def write(self, data: bytes) -> None: ...

    async def write_eof(self) -> None: ...

    def close(self) -> None:
        """Close at once, dropping what is unsent."""


class GuestStream:
    """A connection inside a sandbox, framed so that a half-close differs from a cut. It raises WireError too."""

    def __init__(self, stream: FrameStream) -> None:
        stream.limit_frames(Frame(Kind.DATA, [b""]).size + PIECE_BYTES)
        self._stream = stream
        self._has_ended = self._is_acknowledged = self._has_sent_eof = False

    async def read(self) -> bytes:
        while not self._has_ended:
            if data := await self._read_frame():
                return data
        return b""

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            await self._stream.write(Kind.DATA, data[start : start + PIECE_BYTES])

    async def write_eof(self) -> None:
        await self._stream.write(Kind.END)
        self._has_sent_eof = True

    async def wait_for_delivery(self) -> None:
        """Wait until the agent has passed on all that was written. To close sooner could drop the last bytes."""
        with contextlib.suppress(OSError, WireError):
            async with asyncio.timeout(_DELIVERY_S):
                while self._has_sent_eof and not self._is_acknowledged:
                    await self._read_frame()

    def close(self) -> None:
        self._stream.close()

    async def _read_frame(self) -> bytes:
        frame = await self._stream.read(Kind.DATA, Kind.END, Kind.REPLY)
        self._has_ended |= frame.kind is Kind.END
        self._is_acknowledged |= frame.kind is Kind.REPLY
        return b"".join(frame.parts) if frame.kind is Kind.DATA else b""


class SocketStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        if writer.can_write_eof():
            # So that nothing that has been written is left for `close` to drop.
            writer.transport.set_write_buffer_limits(0)

    async def read(self) -> bytes:
        return await self._reader.read(PIECE_BYTES)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def write_eof(self) -> None:
        self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()


class CountingStream:
    """A stream that tells `count` of the bytes sent and the bytes received."""

    def __init__(self, stream: ByteStream, count: Callable[[int, int], None]) -> None:
        self._stream = stream
        self._count = count

    async def read(self) -> bytes:
        if data := await self._stream.read():
            self._count(0, len(data))
        return data

    async def write(self, data: bytes) -> None:
        if data:
            self._count(len(data), 0)
            await self._stream.write(data)

    async def write_eof(self) -> None:
        await self._stream.write_eof()

    def close(self) -> None:
        self._stream.close()


# A peer that has closed looks like one that has only finished sending, so silence must end the other direction.
_HALF_OPEN_S = 60.0


async def tunnel(guest: ByteStream, server: ByteStream) -> None:
    """Copy bytes both ways, unread, until both directions have ended."""
    loop = asyncio.get_running_loop()

    async def pump(source: ByteStream, sink: ByteStream) -> None:
        while data := await source.read():
            await sink.write(data)
            if silence.when() is not None:
                extend_deadline()
        await sink.write_eof()
        extend_deadline()

    def extend_deadline() -> None:
        if not silence.expired():
            silence.reschedule(loop.time() + _HALF_OPEN_S)

    async with asyncio.timeout(None) as silence, asyncio.TaskGroup() as pumps:
        pumps.create_task(pump(guest, server))
        pumps.create_task(pump(server, guest))
