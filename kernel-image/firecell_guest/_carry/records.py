"""The stored form of a kernel's state: pickles, cut into records, among which go the bytes of large values.

A pickler keeps all that it has pickled until it is done. Written beside it, an array is never copied whole, and a
kernel that is given the stored file can map it.
"""

import contextlib
import io
import math
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firecell_guest._carry import rebuild
from firecell_guest._carry.bulk.mapping import map_privately

LARGE_BYTES = 2**16

_HEADER = struct.Struct(">?Q")  # whether it goes beside the pickle, and its size
# What Arrow asks of a buffer, and more than any dtype does.
_ALIGNMENT = 64
# A quarter of what Linux allows a process by default.
_MAX_MAPPINGS = 2**14


class RecordWriter:
    def __init__(self, send: Callable[[bytes | memoryview], None], max_bytes: float = math.inf) -> None:
        self._send = send
        self._max_bytes = max_bytes
        self._position = 0
        self._bulk_records = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._begin(False, len(view))
        self._send(view)

    def write_bulk(self, size: int, pieces: Iterable[bytes | memoryview]) -> int:
        """Write `size` bytes beside the pickle. Return the number by which `rebuild.BULK` has them in a load."""
        # Empty records pad it, since their size is odd.
        while size >= LARGE_BYTES and (self._position + _HEADER.size) % _ALIGNMENT:
            self._begin(False, 0)
        self._begin(True, size)
        for piece in pieces:
            self._send(piece)
        self._bulk_records += 1
        return self._bulk_records

    def _begin(self, is_bulk: bool, size: int) -> None:
        self._position += _HEADER.size + size
        if self._position > self._max_bytes:
            raise pickle.PicklingError("with it, the variables would take far more room than the sandbox has memory")
        self._send(_HEADER.pack(is_bulk, size))


class RecordReader:
    """A reader of records from a socket, or from the stored file, whose large records it then maps."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self._mappings_left = _MAX_MAPPINGS if stream.seekable() else 0
        self._bulk_records = 0
        self._left = 0

    def read(self, size: int) -> bytes:
        self.readinto(data := bytearray(size))
        return bytes(data)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("a binary pickle has no lines")

    def readinto(self, buffer: Any) -> int:
        room = whole = memoryview(buffer)
        while room:
            while not self._left:
                self._next_record()
            count = min(self._left, len(room))
            self._fill(room[:count])
            room, self._left = room[count:], self._left - count
        return len(whole)

    def _next_record(self) -> None:
        is_bulk, size = _HEADER.unpack(self._stream.read(_HEADER.size))
        if is_bulk:
            self._bulk_records += 1
            rebuild.BULK[self._bulk_records] = self._read_bulk(size)
        else:
            self._left = size

    def _read_bulk(self, size: int) -> NDArray[np.uint8]:
        # The first release did not align its records.
        if size >= LARGE_BYTES and self._mappings_left and not (start := self._stream.tell()) % _ALIGNMENT:
            with contextlib.suppress(OSError):
                bulk = map_privately(self._stream.fileno(), start, size)
                self._mappings_left -= 1
                self._stream.seek(start + size)
                return bulk
        bulk = np.empty(size, np.uint8)
        self._fill(bulk.data)
        return bulk

    def _fill(self, room: memoryview) -> None:
        if self._stream.readinto(room) < len(room):
            raise EOFError("the variables are cut short")
