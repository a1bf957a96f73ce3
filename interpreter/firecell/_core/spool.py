"""Bounded room on the host's disk. Its files have no names, so they vanish with this process however that ends."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections import deque
from pathlib import Path
from typing import NamedTuple

MAX_DISK_BYTES = 4 * 2**30
_SEGMENTS_IN_A_SPOOL = 8


class Segment:
    """An append-only file. It closes when its spool and its last reader have let go."""

    def __init__(self, folder: Path | None) -> None:
        self.size = 0
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)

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


class Disk:
    """The room that many spools share. When it runs out, the largest spool loses its oldest segment."""

    def __init__(self, folder: Path | None, limit: int = MAX_DISK_BYTES) -> None:
        self.folder = folder
        self.used = 0
        self.spools: set[Spool] = set()
        self._limit = min(limit, shutil.disk_usage(folder or tempfile.gettempdir()).free // 2)

    def make_room(self, size: int) -> bool:
        while self.used + size > self._limit:
            if not (idle := [spool for spool in self.spools if spool.can_shrink]):
                return False
            max(idle, key=lambda spool: spool.size).drop_oldest()
        return True


class Spool:
    """Keeps the newest `limit` bytes, dropping an eighth or more at a time. What is written in one run is adjacent."""

    def __init__(self, disk: Disk, limit: int) -> None:
        self.size = 0
        self._disk = disk
        self._limit = limit
        self._segments: deque[Segment] = deque()
        self._current: Segment | None = None

    @property
    def can_shrink(self) -> bool:
        return bool(self._segments) and self._segments[0] is not self._current

    def begin_run(self) -> Segment | None:
        """None if the host can open no more files."""
        if not self._segments or self._segments[-1].size >= self._limit // _SEGMENTS_IN_A_SPOOL:
            try:
                self._segments.append(Segment(self._disk.folder))
            except OSError:
                return None
            self._disk.spools.add(self)
        self._current = self._segments[-1]
        return self._current

    def append(self, data: bytes) -> Extent | None:
        """None if there is no room."""
        while self.size + len(data) > self._limit and self.can_shrink:
            self.drop_oldest()
        segment = self._current
        if not (segment and self._disk.make_room(len(data)) and segment.append(data)):
            return None
        self.size += len(data)
        self._disk.used += len(data)
        return Extent(weakref.ref(segment), segment.size - len(data), segment.size)

    def end_run(self) -> None:
        self._current = None

    def drop_oldest(self) -> None:
        size = self._segments.popleft().size
        self.size -= size
        self._disk.used -= size

    def close(self) -> None:
        self.end_run()
        while self._segments:
            self.drop_oldest()
        self._disk.spools.discard(self)
