"""Linux takes a path of at most 4,096 bytes, and a tree can be deeper than that."""

import contextlib
import os
from collections.abc import Iterator

_MAX_BYTES = 4000


@contextlib.contextmanager
def reach(path: str) -> Iterator[str]:
    """A path to the same place that is short enough, and good until the block ends."""
    rest, start, folder = os.fsencode(path), 0, None
    try:
        while len(rest) - start > _MAX_BYTES:
            end = rest.rindex(b"/", start, start + _MAX_BYTES)
            outer, folder = folder, os.open(rest[start:end], os.O_PATH | os.O_DIRECTORY, dir_fd=folder)
            start = end + 1
            if outer is not None:
                os.close(outer)
        yield path if folder is None else f"/proc/self/fd/{folder}/{os.fsdecode(rest[start:])}"
    finally:
        if folder is not None:
            os.close(folder)
