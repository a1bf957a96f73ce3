"""Finding the data of a file that may have holes."""

import errno
import os
from collections.abc import Callable, Iterator

_PAGE_BYTES, _PIECE_BYTES = 2**12, 2**20


def data_extents(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and the size of each run of data in the first `size` bytes."""
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                yield end, size - end
            return
        end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
        if start < end:
            yield start, end - start


def hides_holes(descriptor: int, size: int) -> bool:
    """Return whether a file is larger than all the data in its file system. gVisor gives no other sign of holes."""
    if size <= _PIECE_BYTES:
        return False
    usage = os.fstatvfs(descriptor)
    return size > (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def extents_by_reading(descriptor: int, size: int, on_progress: Callable[[], None]) -> list[tuple[int, int]]:
    """Return the offset and the size of each run of pages that are not all zeros."""
    extents, zeros = list[tuple[int, int]](), bytes(_PIECE_BYTES)
    for offset in range(0, size, _PIECE_BYTES):
        on_progress()
        if (piece := os.pread(descriptor, min(_PIECE_BYTES, size - offset), offset)) == zeros:
            continue
        for index in range(0, len(piece), _PAGE_BYTES):
            if not zeros.startswith(page := piece[index : index + _PAGE_BYTES]):
                start, length = extents.pop() if extents and sum(extents[-1]) == offset + index else (offset + index, 0)
                extents.append((start, length + len(page)))
    return extents
