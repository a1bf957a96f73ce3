"""Which files under the home folder were created, modified or deleted since the last look."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

PARTIAL_PREFIX = ".firecell-partial-"
MAX_REPORTED_CHANGES = 1000
# However they are escaped, this many fit in a frame.
_MAX_REPORTED_PATH_CHARS = 10**6

_CACHE_FOLDERS = {"__pycache__", ".cache"}
_ENTRIES_BETWEEN_YIELDS = 256
_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_NS = 10_000_000


class _Stamp(NamedTuple):
    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


class ChangeTracker:
    def __init__(self, home: str) -> None:
        self._home = home
        self._known: dict[str, _Stamp] = {}
        self._looking = asyncio.Lock()

    async def changes(self) -> dict[str, object]:
        async with self._looking:
            before, self._known = self._known, await self._scan()
        found = [
            (path, "modified" if path in before else "created", stamp.size)
            for path, stamp in self._known.items()
            if before.get(path) != stamp
        ]
        await _outlast_tick(max((self._known[path].changed_ns for path, _, _ in found), default=0))
        found += [(path, "deleted", 0) for path in before.keys() - self._known.keys()]
        first = sorted(found)[:MAX_REPORTED_CHANGES]
        listed = [
            {"path": os.fsencode(path).decode(errors="replace"), "change": change, "size": size}
            for (path, change, size), chars in zip(first, accumulate(len(one[0]) for one in first), strict=True)
            if chars <= _MAX_REPORTED_PATH_CHARS
        ]
        return {"files": listed, "truncated": len(found) > len(listed)}

    async def note_own_change(self, path: str) -> None:
        """Keep an upload or a deletion by the client from being credited to the next cell."""
        folder, name = os.path.split(path)
        relative = os.path.relpath(os.path.join(os.path.realpath(folder), name), self._home)  # noqa: ASYNC240
        try:
            stamp = _Stamp.of(os.lstat(path))
        except FileNotFoundError:
            stamp = None
        async with self._looking:
            self._known.pop(relative, None)
            if stamp and _CACHE_FOLDERS.union([".."]).isdisjoint(relative.split("/")[:-1]):
                self._known[relative] = stamp
                await _outlast_tick(stamp.changed_ns)

    async def _scan(self) -> dict[str, _Stamp]:
        device = os.stat(self._home).st_dev
        stamps = {}
        folders = [""]
        locked: set[str] = set()
        seen = 0
        while folders:
            folder = folders.pop()
            if not os.access(os.path.join(self._home, folder), os.R_OK | os.X_OK, effective_ids=True):
                locked.add(folder)
            for name, status in _entries(os.path.join(self._home, folder)):
                # A Python environment that is installed under the home is mounted there from another device.
                if status.st_dev != device:
                    continue
                if stat.S_ISREG(status.st_mode) and not name.startswith(PARTIAL_PREFIX):
                    stamps[folder + name] = _Stamp.of(status)
                elif stat.S_ISDIR(status.st_mode) and name not in _CACHE_FOLDERS:
                    folders.append(f"{folder}{name}/")
                seen += 1
                if seen % _ENTRIES_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
        if locked:
            # Files that cannot be seen have not been deleted.
            stamps |= {path: stamp for path, stamp in self._known.items() if not locked.isdisjoint(_folders_of(path))}
        return stamps


def _folders_of(path: str) -> Iterator[str]:
    return accumulate((f"{name}/" for name in path.split("/")[:-1]), initial="")


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    # A running process can remove or lock anything in the middle of the scan.
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                yield entry.name, entry.stat(follow_symlinks=False)


async def _outlast_tick(changed_ns: int) -> None:
    """Before Linux 6.13 file times move in ticks, and a second write within one would leave the stamp as it is."""
    while -_LONGEST_TICK_NS < time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) - changed_ns <= 0:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
