"""Mapping part of a file as an array. Python's `mmap` would keep a descriptor open for each."""

import ctypes
import errno
import mmap
import os

import numpy as np
from numpy.typing import NDArray

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


class _Mapping:
    """The owner of mapped pages, which it unmaps when the last array over them is gone."""

    total_bytes = 0

    def __init__(self, address: int, length: int) -> None:
        self._unmap, self._range = _libc.munmap, (address, length)
        type(self).total_bytes += length
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (length,), "data": (address, False)}

    def __del__(self) -> None:
        type(self).total_bytes -= self._range[1]
        self._unmap(*self._range)


def mapped_bytes() -> int:
    return _Mapping.total_bytes


def map_privately(descriptor: int, start: int, size: int) -> NDArray[np.uint8]:
    """Map bytes of a file. A write copies its page, and all other pages are shared with whoever else maps them."""
    if start + size > os.fstat(descriptor).st_size:
        raise OSError(errno.EINVAL, "the file is cut short")
    skipped = start % mmap.PAGESIZE
    length, protection = skipped + size, mmap.PROT_READ | mmap.PROT_WRITE
    if (address := _libc.mmap(None, length, protection, mmap.MAP_PRIVATE, descriptor, start - skipped)) == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return np.asarray(_Mapping(address, length))[skipped:]
