"""The flags and the event format of inotify."""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
DELETE_SELF, MOVE_SELF, OVERFLOW, IGNORED = 0x400, 0x800, 0x4000, 0x8000
ONLY_FOLDERS, DO_NOT_FOLLOW, IS_FOLDER = 0x1000000, 0x2000000, 0x40000000

_HEADER = struct.Struct("iIII")
_READ_BYTES = 2**16


class Event(NamedTuple):
    watch: int
    mask: int
    cookie: int
    # Empty for an event of the watched folder itself.
    name: str


def read_events(descriptor: int) -> Iterator[Event]:
    """Read once, and yield each event. The first step raises BlockingIOError if there is none."""
    data, end = os.read(descriptor, _READ_BYTES), 0
    while end < len(data):
        watch, mask, cookie, name_bytes = _HEADER.unpack_from(data, end)
        start, end = end + _HEADER.size, end + _HEADER.size + name_bytes
        yield Event(watch, mask, cookie, os.fsdecode(data[start:end].rstrip(b"\0")))
