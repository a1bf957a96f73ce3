"""The two ends of a connection: a stream through the door, and a socket to a server."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

from firecell_guest._wire import Frame, FrameStream, Kind, WireError
from firecell_guest._wire.network import PIECE_BYTES

_DELIVERY_S = 60.0


class ByteStream(Protocol):
    """Each method may raise OSError."""

    async def read(self) -> bytes:
        """Empty once the peer has sent all."""

    async def write(self, data: bytes) -> None: ...

    async def write_eof(self) -> None: ...

    def close(self) -> None:
        """At once."""


class GuestStream:
    """It raises WireError too."""

    def __init__(self, stream: FrameStream) -> None:
        stream.limit_frames(Frame(Kind.DATA, [b""]).size + PIECE_BYTES)
        self._stream = stream
        self._has_ended = self._has_all = self._was_sent_all = False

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
        self._was_sent_all = True

    async def wait_for_delivery(self) -> None:
        """To close sooner could drop the last bytes."""
        with contextlib.suppress(OSError, WireError):
            async with asyncio.timeout(_DELIVERY_S):
                while self._was_sent_all and not self._has_all:
                    await self._read_frame()

    def close(self) -> None:
        self._stream.close()

    async def _read_frame(self) -> bytes:
        frame = await self._stream.read(Kind.DATA, Kind.END, Kind.REPLY)
        self._has_ended |= frame.kind is Kind.END
        self._has_all |= frame.kind is Kind.REPLY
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
    def __init__(self, end: ByteStream, count: Callable[[int, int], None]) -> None:
        """`count` is told of the bytes sent and the bytes received."""
        self._end = end
        self._count = count

    async def read(self) -> bytes:
        if data := await self._end.read():
            self._count(0, len(data))
        return data

    async def write(self, data: bytes) -> None:
        if data:
            self._count(len(data), 0)
            await self._end.write(data)

    async def write_eof(self) -> None:
        await self._end.write_eof()

    def close(self) -> None:
        self._end.close()


# A peer that has closed looks like one that has only finished sending, so silence must end the other direction.
_HALF_OPEN_S = 60.0


async def tunnel(guest: ByteStream, server: ByteStream) -> None:
    loop = asyncio.get_running_loop()

    async def pump(source: ByteStream, sink: ByteStream) -> None:
        while data := await source.read():
            await sink.write(data)
            if silence.when() is not None:
                put_off_the_end()
        await sink.write_eof()
        put_off_the_end()

    def put_off_the_end() -> None:
        if not silence.expired():
            silence.reschedule(loop.time() + _HALF_OPEN_S)

    async with asyncio.timeout(None) as silence, asyncio.TaskGroup() as pumps:
        pumps.create_task(pump(guest, server))
        pumps.create_task(pump(server, guest))
