"""Frames to bytes and back, with no I/O.

A frame is a header (kind u8, number u64, part count u16, body size u32), then a u32 size for each part, then the
parts. All integers are big-endian. The header alone says whether a frame is within the limits, so an oversized one
is refused before its body is buffered.
"""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

MAX_FRAME_BYTES = 17 * 2**20
MAX_PARTS = 1024

_HEADER = struct.Struct(">BQHI")
_PART_SIZE_BYTES = 4


class WireError(Exception):
    """A breach of the protocol by the peer. The stream cannot be used again."""


class Kind(enum.IntEnum):
    OPEN = 1  # JSON; the first frame of a stream, saying what the stream is for
    REPLY = 2  # JSON; the answer to OPEN, END or CALL
    DATA = 3  # a piece of a file
    END = 4  # the file is complete
    ACK = 5  # every relay frame up to `number` has arrived
    MESSAGE = 6  # a Jupyter message: channel, header, parent header, metadata, content, buffers
    CALL = 7  # JSON; a request to the agent
    EVENT = 8  # JSON; a notice or an order that needs no answer


class Frame(NamedTuple):
    kind: Kind
    parts: Sequence[bytes] = ()
    number: int = 0

    @property
    def size(self) -> int:
        return _HEADER.size + _PART_SIZE_BYTES * len(self.parts) + sum(map(len, self.parts))

    @property
    def fits(self) -> bool:
        return len(self.parts) <= MAX_PARTS and self.size <= MAX_FRAME_BYTES


def encode(frame: Frame) -> bytes:
    count, size = len(frame.parts), frame.size
    if count > MAX_PARTS or size > MAX_FRAME_BYTES:
        raise ValueError(f"a frame of {size} bytes in {count} parts is past the limits")
    header = _HEADER.pack(frame.kind, frame.number, count, size - _HEADER.size)
    return b"".join([header, struct.pack(f">{count}I", *map(len, frame.parts)), *frame.parts])


class Decoder:
    """A decoder that takes bytes, cut anywhere, and gives whole frames."""

    def __init__(self) -> None:
        self.max_frame_bytes = MAX_FRAME_BYTES
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """Return the next frame, or None until more bytes are fed."""
        if len(self._buffer) < _HEADER.size:
            return None
        code, number, count, body_size = _HEADER.unpack_from(self._buffer)
        end = _HEADER.size + body_size
        offset = _HEADER.size + count * _PART_SIZE_BYTES
        try:
            kind = Kind(code)
        except ValueError:
            raise WireError(f"unknown frame kind {code}") from None
        if end > self.max_frame_bytes or count > MAX_PARTS:
            raise WireError(f"a frame of {end} bytes in {count} parts is past the limits")
        if offset > end:
            raise WireError("a frame is too short for its parts")
        if len(self._buffer) < end:
            return None
        sizes = struct.unpack_from(f">{count}I", self._buffer, _HEADER.size)
        if offset + sum(sizes) != end:
            raise WireError("the parts of a frame do not add up to its size")
        parts = []
        with memoryview(self._buffer) as view:
            for size in sizes:
                parts.append(bytes(view[offset : offset + size]))
                offset += size
        del self._buffer[:end]
        return Frame(kind, parts, number)
