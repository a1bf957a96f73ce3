"""Asking Linux for a process's shared mappings, which is twenty times as quick as reading all of /proc/PID/maps."""

import errno
import fcntl
import os
import struct

# Linux's `struct procmap_query`, of which we use the size, flags, address, end of the mapping, inode and device.
_QUERY = struct.Struct("QQQ8xQ24xQII24x")
_PROCMAP_QUERY = 0xC0006611 | _QUERY.size << 16
_WRITABLE, _NEXT_SHARED_FILE = 0x2, 0x38


def shared_inodes(maps: int, only_writable: bool = False) -> set[tuple[int, int]] | None:
    """Return the device and inode of each, from a descriptor of /proc/PID/maps, or None before Linux 6.11."""
    flags, end = _NEXT_SHARED_FILE | (_WRITABLE if only_writable else 0), 0
    inodes: set[tuple[int, int]] = set()
    while True:
        try:
            answer = fcntl.ioctl(maps, _PROCMAP_QUERY, _QUERY.pack(_QUERY.size, flags, end, 0, 0, 0, 0))
        except OSError as error:
            return inodes if error.errno == errno.ENOENT else None
        *_, end, inode, major, minor = _QUERY.unpack(answer)
        inodes.add((os.makedev(major, minor), inode))
