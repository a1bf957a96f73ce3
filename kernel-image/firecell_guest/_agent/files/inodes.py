"""Reading what an inode holds, whatever its mode, and telling later whether that may have changed."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from firecell_guest._agent.files.blocks import BLOCK_BYTES
from firecell_guest._agent.files.change_hints import has_ticked_since
from firecell_guest._system.paths import short_path

# Reading this many again costs more than waiting for the file clock to tick.
WORTH_A_TICK_BYTES = 2**21
OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME

_OWN_ATTRIBUTES = ("user.", "system.posix_acl_")


def times_of(status: os.stat_result) -> tuple[int, int]:
    """Return the times that any change moves. A write through a mapping need not, but making one moves the atime."""
    return status.st_ctime_ns, status.st_atime_ns


def stamp_of(status: os.stat_result) -> tuple[int, int] | None:
    """Return an inode's times, unless a change that came now could leave them as they are."""
    times = times_of(status)
    return times if all(map(has_ticked_since, times)) else None


def attribute_names(path: str) -> list[str]:
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []
    return sorted(name for name in names if name.startswith(_OWN_ATTRIBUTES))


def read_attributes(path: str) -> tuple[tuple[str, bytes], ...]:
    return tuple((name, os.getxattr(path, name, follow_symlinks=False)) for name in attribute_names(path))


def pieces_of(extents: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Cut a file's data at each multiple of the size of a block. Yield each piece's offset and size."""
    for offset, size in extents:
        end = offset + size
        while offset < end:
            cut = min(end, offset - offset % BLOCK_BYTES + BLOCK_BYTES)
            yield offset, cut - offset
            offset = cut


def is_locked(status: os.stat_result, needed: int) -> bool:
    return status.st_mode & needed != needed


@contextlib.contextmanager
def unlocked(path: str, status: os.stat_result, needed: int) -> Iterator[None]:
    """Give an entry the `needed` permissions until the block ends."""
    if not is_locked(status, needed):
        yield
        return
    set_mode(path, status.st_mode | needed)
    try:
        yield
    finally:
        set_mode(path, status.st_mode)


def set_mode(path: str, mode: int) -> None:
    with short_path(path) as near:
        os.chmod(near, stat.S_IMODE(mode))
