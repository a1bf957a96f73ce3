"""Bounded storage for output on the host's disk. Unless its files are persistent, they vanish with this process."""

import contextlib
import os
import secrets
import shutil
import tempfile
import weakref
from collections import deque
from pathlib import Path
from typing import NamedTuple

MAX_DISK_BYTES = 4 * 2**30
_SEGMENTS_IN_A_SPOOL = 8

# An extent as it is stored: a file's name, a start and an end.
StoredExtent = tuple[str, int, int]


class Segment:
    """An append-only file. It closes when its spool and its last reader have let go."""

    def __init__(self, descriptor: int, path: Path | None) -> None:
        self.path = path
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.size = os.fstat(descriptor).st_size

    def append(self, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            if os.pwrite(self._descriptor, data, self.size) == len(data):
                self.size += len(data)
                return True
        return False

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, end - start, start)


class Extent(NamedTuple):
    """Some bytes of a segment. It does not keep them from being dropped."""

    segment: weakref.ref[Segment]
    start: int
    end: int

    def read(self, most: int | None = None) -> bytes | None:
        if segment := self.segment():
            return segment.read(self.start, self.end if most is None else min(self.end, self.start + most))
        return None

    def place(self) -> StoredExtent | None:
        segment = self.segment()
        return (segment.path.name, self.start, self.end) if segment and segment.path else None


class SpoolDisk:
    """The room that many spools share. When it runs out, the largest spool loses its oldest segment."""

    def __init__(self, folder: Path | None, limit: int = MAX_DISK_BYTES, is_persistent: bool = False) -> None:
        self._folder = folder
        self._is_persistent = is_persistent
        self.used = 0
        self.spools: set[Spool] = set()
        held = sum(path.stat().st_size for path in folder.iterdir()) if folder and is_persistent else 0
        self._limit = min(limit, held + shutil.disk_usage(folder or tempfile.gettempdir()).free // 2)

    def new_segment(self) -> Segment:
        if self._folder and self._is_persistent:
            path = self._folder / secrets.token_hex(12)
            return Segment(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), path)
        with tempfile.TemporaryFile(dir=self._folder, buffering=0) as file:
            return Segment(os.dup(file.fileno()), None)

    def old_segment(self, name: str) -> Segment:
        assert self._folder
        return Segment(os.open(self._folder / name, os.O_RDWR), self._folder / name)

    def make_room(self, size: int) -> bool:
        while self.used + size > self._limit:
            if not (idle := [spool for spool in self.spools if spool.can_shrink]):
                return False
            max(idle, key=lambda spool: spool.size).drop_oldest()
        return True


class Spool:
    """Keeps the newest `limit` bytes, dropping an eighth or more at a time. What is written in one run is adjacent."""

    def __init__(self, disk: SpoolDisk, limit: int) -> None:
        self.size = 0
        self._disk = disk
        self._limit = limit
        self._segments: deque[Segment] = deque()
        # Those that a run is being written to. Cells of several contexts run at once.
        self._open: set[Segment] = set()

    @property
    def can_shrink(self) -> bool:
        return len(self._segments) > len(self._open)

    def find(self, place: StoredExtent | None) -> Extent | None:
        """Open what an earlier process wrote, oldest first. Return None if it was dropped, or lost in a power cut."""
        if place is None:
            return None
        name, start, end = place
        segment = next((one for one in self._segments if one.path and one.path.name == name), None)
        if segment is None:
            try:
                segment = self._disk.old_segment(name)
            except FileNotFoundError:
                return None
            self._segments.append(segment)
            self._disk.spools.add(self)
            self.size += segment.size
            self._disk.used += segment.size
        return Extent(weakref.ref(segment), start, end) if end <= segment.size else None

    def begin_run(self) -> Segment | None:
        """Reserve a segment for one writer. Return None if the host can open no more files."""
        segment = next((one for one in reversed(self._segments) if self._has_room(one)), None)
        if segment is None:
            try:
                self._segments.append(segment := self._disk.new_segment())
            except OSError:
                return None
            self._disk.spools.add(self)
        self._open.add(segment)
        return segment

    def append(self, data: bytes, segment: Segment | None) -> Extent | None:
        """Write to a reserved segment. Return None if there is no room."""
        while self.size + len(data) > self._limit and self.can_shrink:
            self.drop_oldest()
        if not (segment in self._open and segment and self._disk.make_room(len(data)) and segment.append(data)):
            return None
        self.size += len(data)
        self._disk.used += len(data)
        return Extent(weakref.ref(segment), segment.size - len(data), segment.size)

    def end_run(self, segment: Segment | None) -> None:
        self._open -= {segment}

    def drop_oldest(self) -> None:
        self._segments.remove(segment := next(one for one in self._segments if one not in self._open))
        self.size -= segment.size
        self._disk.used -= segment.size
        if segment.path:
            with contextlib.suppress(OSError):
                segment.path.unlink()

    def close(self) -> None:
        self._open.clear()
        while self._segments:
            self.drop_oldest()
        self._disk.spools.discard(self)

    def _has_room(self, segment: Segment) -> bool:
        return segment not in self._open and segment.size < self._limit // _SEGMENTS_IN_A_SPOOL
