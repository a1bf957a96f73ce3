"""How an agent uses its machine's file store: one sparse file on the host, in which the agent chooses the places.

The first part of each frame but END is a list of ranges of that file.

- DATA writes its second part to the ranges. END asks for an END, which says that all before it is written.
- CALL asks for a DATA frame with the ranges' bytes.
- EVENT frees the ranges.
"""

import ctypes
import os
import struct
from collections.abc import Iterable

from firecell_guest._wire.frames import WireError

# The store lies beside the machine's socket, under that name and this suffix.
SUFFIX = ".files"
MAX_RANGES = 4096
MAX_TRANSFER_BYTES = 2**21

# An offset and a size.
Range = tuple[int, int]

_RANGE = struct.Struct(">QQ")
_KEEP_SIZE_AND_PUNCH_HOLE = 0x3
_libc = ctypes.CDLL(None, use_errno=True)


def encode_ranges(ranges: Iterable[Range]) -> bytes:
    return b"".join(_RANGE.pack(*one) for one in ranges)


def decode_ranges(data: bytes) -> list[Range]:
    if len(data) % _RANGE.size or len(data) > MAX_RANGES * _RANGE.size:
        raise WireError("a list of ranges has a wrong size")
    return list(_RANGE.iter_unpack(data))


def punch_hole(descriptor: int, offset: int, size: int) -> None:
    """Free a range of a file, which then reads as zeros."""
    if _libc.fallocate(descriptor, _KEEP_SIZE_AND_PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size)):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
