"""Descriptors that the kernel holds while cells run, so that it can still be saved once they have used up the rest."""

import contextlib
import os

_COUNT = 12
# Each one's inode, by its number. A cell may close one of them and reuse the number.
_held: dict[int, int] = {}


def hold() -> None:
    if _held:
        return
    with contextlib.suppress(OSError):
        first, second = os.pipe()
        _held[first] = _held[second] = inode = os.fstat(first).st_ino
        while len(_held) < _COUNT:
            _held[os.dup(first)] = inode


def release() -> None:
    while _held:
        number, inode = _held.popitem()
        with contextlib.suppress(OSError):
            if os.fstat(number).st_ino == inode:
                os.close(number)
