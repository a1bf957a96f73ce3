"""Frames over one asyncio connection."""

import asyncio
import json
import socket

from firecell_guest._wire.chunks import enlarge_send_buffer
from firecell_guest._wire.frames import MAX_FRAME_BYTES, Decoder, Frame, Kind, WireError, encode

CHUNK_BYTES = 2**18
# An honest peer reads before it acknowledges, so the relay's window keeps the backlog far below this.
_MAX_BACKLOG_BYTES = 3 * MAX_FRAME_BYTES
# One chunk can hold thousands of tiny frames, and other streams share the loop.
_FRAMES_BETWEEN_YIELDS = 32


class FrameStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = Decoder()
        self._reads = 0

    async def read(self, *expected: Kind) -> Frame:
        """Return the next frame. Raises ConnectionError at the end of the stream."""
        self._reads += 1
        if self._reads % _FRAMES_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
        while (frame := self._decoder.next_frame()) is None:
            data = await self._reader.read(CHUNK_BYTES)
            if not data:
                raise ConnectionResetError("the stream was closed")
            self._decoder.feed(data)
        if expected and frame.kind not in expected:
            raise WireError(f"a {frame.kind.name} frame is out of place")
        return frame

    def limit_frames(self, max_bytes: int) -> None:
        """Refuse larger frames from now on."""
        self._decoder.max_frame_bytes = max_bytes

    def expect_bulk(self) -> None:
        """Prepare to write many large frames, each of which the socket can then take at once."""
        enlarge_send_buffer(self._writer.get_extra_info("socket"))

    def write_encoded(self, data: bytes) -> None:
        if self._writer.transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
            self.close()
        if not self._writer.is_closing():
            self._writer.write(data)

    async def write(self, kind: Kind, *parts: bytes) -> None:
        self.write_encoded(encode(Frame(kind, parts)))
        await self._writer.drain()

    async def write_json(self, kind: Kind, value: object) -> None:
        await self.write(kind, json.dumps(value).encode())

    def detach(self) -> socket.socket:
        """Give up the connection, for use without frames. The peer must be waiting for an answer."""
        connection: socket.socket = self._writer.get_extra_info("socket").dup()
        self.close()
        return connection

    def close(self) -> None:
        """Hang up at once, dropping what the peer has not taken."""
        self._writer.transport.abort()

    def finish(self) -> None:
        """Hang up once the peer has taken all that was written."""
        self._writer.close()
