"""The stored form of a kernel's state: pickles, cut into records, among which go the bytes of large arrays.

A pickler keeps all that it has pickled until it is done. Written beside it, an array is never copied whole.
"""

import io
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firecell_guest._carry import rebuild

_HEADER = struct.Struct(">?Q")  # whether it is an array's, and its size
_PIECE_BYTES = 2**20


class RecordWriter:
    def __init__(self, send: Callable[[bytes | memoryview], None]) -> None:
        self._send = send
        self._arrays = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._send(_HEADER.pack(False, len(view)))
        self._send(view)

    def write_array(self, array: NDArray[Any]) -> int:
        """Write an array in C order. Return the number by which `rebuild.array` finds it."""
        self._send(_HEADER.pack(True, array.nbytes))
        for piece in _contiguous_pieces(array):
            self._send(piece.reshape(-1).view(np.uint8).data)
        self._arrays += 1
        return self._arrays


class RecordReader:
    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self._arrays = 0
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
        is_array, size = _HEADER.unpack(self._stream.read(_HEADER.size))
        if is_array:
            self._arrays += 1
            rebuild.BULK[self._arrays] = bulk = np.empty(size, np.uint8)
            self._fill(bulk.data)
        else:
            self._left = size

    def _fill(self, room: memoryview) -> None:
        if self._stream.readinto(room) < len(room):
            raise EOFError("the variables are cut short")


def _contiguous_pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    if array.flags.c_contiguous:
        yield array
    elif array.ndim > 1 and array[0].nbytes > _PIECE_BYTES:
        for row in array:
            yield from _contiguous_pieces(row)
    else:
        step = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield np.ascontiguousarray(array[start : start + step])
