"""Checksums that show writes through a memory map, for which neither tmpfs nor gVisor need move a file's time."""

import contextlib
import os
import zlib
from collections.abc import Generator, Iterator, Mapping

from firecell_guest._agent.files.inventory import FileStamp, Inventory, read_cost_bytes

# What one refresh may read of files that nobody is known to have had open for writing.
_READ_BUDGET_BYTES = 2**25
# What it may read in all. A disk can hold more than could be read before the host gives up on the agent.
_MOST_BYTES = 2**28
_PIECE_BYTES = 2**16


def compare_contents(
    top: str, inventory: Inventory, paths: Mapping[int, str], mapped: set[int], closed: set[int]
) -> Iterator[None]:
    """Bring the checksums of these files, by inode, up to date, and mark those whose content alone has changed.

    One that is `mapped` for writing, or was open for it and is now `closed`, counts as changed if it has no checksum.
    """
    room, suspects = _READ_BUDGET_BYTES, mapped | closed
    for inode, path in paths.items():
        if not (stamp := inventory.stamp_of(path)) or stamp.inode != inode:
            continue
        version, old = inventory.checksums.get(inode, (None, None))
        looks_the_same = version == (stamp.size, stamp.modified_ns)
        if inode not in suspects and looks_the_same and (old is None or read_cost_bytes(stamp) > room):
            continue
        new = None
        is_suspect = inode in mapped or (inode in closed and looks_the_same)
        if read_cost_bytes(stamp) <= room + (_MOST_BYTES - _READ_BUDGET_BYTES if is_suspect else 0):
            room -= read_cost_bytes(stamp)
            new = yield from _checksum(f"{top}/{path}", stamp)
        if looks_the_same and (inode in suspects if None in (old, new) else old != new):
            inventory.mark_modified(inode)
        inventory.checksums[inode] = (stamp.size, stamp.modified_ns), new


def _checksum(path: str, stamp: FileStamp) -> Generator[None, None, int | None]:
    """Compute a checksum in steps. It is None if the file cannot be read, or its holes make it larger than the disk."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0, opener=_open_quietly) as file:
        if stamp.size > _READ_BUDGET_BYTES and stamp.size > (disk := os.statvfs(path)).f_blocks * disk.f_frsize:
            return None
        checksum = 0
        for start in range(0, stamp.size, _PIECE_BYTES):
            checksum = zlib.crc32(os.pread(file.fileno(), _PIECE_BYTES, start), checksum)
            yield
        return checksum
    return None


def _open_quietly(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME)
