"""Finding the data of a file that may have holes."""

import errno
import os
from collections.abc import Iterator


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
