"""The files under the home and the work folders that were created, modified or deleted since the last report.

A change is a difference between two `lstat`s or two checksums. inotify says where to look, and wherever it cannot say,
the folder is scanned. A small home is scanned whole, which is as quick and spends none of the user's inotify quota.
"""

import asyncio
import contextlib
import functools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from itertools import accumulate

from firecell_guest._agent.files.change_hints import ChangeHints, mapped_inodes, status_of, wait_for_tick
from firecell_guest._agent.files.checksums import compare_contents
from firecell_guest._agent.files.folders import resolve_parent
from firecell_guest._agent.files.inventory import Change, FileStamp, Inventory, folder_of
from firecell_guest._agent.tasks import paced, run_paced
from firecell_guest._system.paths import MAX_PATH_BYTES_IN_A_REPLY, is_partial, short_path, to_wire

MAX_REPORTED_CHANGES = 1000
MAX_UNWATCHED_ENTRIES = 256
# Without hints, every file is read at each refresh.
_MAX_UNWATCHED_BYTES = 2**20

# Python writes these by itself, as it imports.
_BYTECODE = re.compile(r"(^|/)__pycache__/[^/]+\.(pyc|nb[ic])\Z")
# From Linux 6.13, a write moves a ctime that has been read, even within one tick of the file clock.
_HAS_FINE_TIMES = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 13)

_Steps = Iterator[None]


class ChangeReporter:
    """The changes in all tracked folders. The home's have relative paths, and those of `others` absolute ones."""

    def __init__(self, home: str, others: Iterable[str] = ()) -> None:
        self._trackers = {"": ChangeTracker(home), **{f"{folder}/": ChangeTracker(folder) for folder in others}}

    async def report(self) -> dict[str, object]:
        found: list[Change] = []
        for prefix, tracker in self._trackers.items():
            found += [one._replace(path=prefix + one.path) for one in await tracker.take()]
        first = [one._replace(path=to_wire(one.path)) for one in found[:MAX_REPORTED_CHANGES]]
        listed = [
            {"path": one.path, "change": one.kind, "size": one.size}
            for one, total in zip(first, accumulate(len(one.path) for one in first), strict=True)
            if total <= MAX_PATH_BYTES_IN_A_REPLY
        ]
        return {"files": listed, "truncated": len(found) > len(listed)}

    async def ignore_client_changes(self, paths: Iterable[str], were_written: bool = False) -> None:
        """Keep what the client did at or under these absolute paths from being credited to a cell."""
        real = [resolve_parent(path) for path in paths]
        for tracker in self._trackers.values():
            await tracker.ignore(real, were_written)


class ChangeTracker:
    """The changes in one folder, which no hard link leaves."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._inventory = Inventory()
        self._watcher: ChangeHints | None = None
        # No hint can be expected for these, so each refresh scans them.
        self._unwatched = {""}
        self._scanned: set[str] = set()
        # Of the refresh under way: a path for each file that it has seen, and what may have been written unseen.
        self._seen: dict[int, str] = {}
        self._mapped: set[int] = set()
        self._closed: set[str] = set()
        self._refreshing = asyncio.Lock()

    @functools.cached_property
    def _device(self) -> int:
        """The folder's device. It is found late, since gVisor's storage is mounted after the agent starts."""
        return os.stat(self._top).st_dev

    async def take(self) -> list[Change]:
        async with self._refreshing:
            await self._refresh(self._everywhere())
            return sorted(one for one in self._inventory.take_changes() if not _BYTECODE.search(one.path))

    async def ignore(self, paths: list[str], with_other_names: bool) -> None:
        if own := {path.removeprefix(f"{self._top}/") for path in paths if path.startswith(f"{self._top}/")}:
            async with self._refreshing:
                await self._refresh(self._near(own))
                self._inventory.ignore(own | self._inventory.all_names_of(own) if with_other_names else own)

    async def _refresh(self, steps: _Steps) -> None:
        self._scanned, self._inventory.newest_change_ns = set(), 0
        may_start = self._watcher is None
        async for _ in paced(steps):
            if may_start and (
                len(self._inventory) > MAX_UNWATCHED_ENTRIES or self._inventory.read_cost > _MAX_UNWATCHED_BYTES
            ):
                may_start = False
                # If the user's instances have run out, the next refresh tries again.
                with contextlib.suppress(OSError):
                    self._watcher = ChangeHints(self._top)
                if self._watcher:
                    self._scanned = set()
                    await run_paced(self._scan(""))
                    self._mapped = mapped_inodes(self._device)
                    break
        closed = {stamp.inode for stamp in map(self._inventory.stamp_of, self._closed) if stamp}
        await run_paced(compare_contents(self._top, self._inventory, self._seen, self._mapped, closed))
        self._seen, self._mapped, self._closed = {}, set(), set()
        if not _HAS_FINE_TIMES:
            await wait_for_tick(self._inventory.newest_change_ns)

    def _everywhere(self) -> _Steps:
        yield from self._follow_hints(set())
        for folder in sorted(self._unwatched):
            yield from self._scan(folder)
        self._mapped = mapped_inodes(self._device) if self._watcher else set()
        yield from self._examine_names_of(self._mapped)
        yield from self._examine_names_of(self._inventory.take_changed_inodes())

    def _near(self, paths: set[str]) -> _Steps:
        yield from self._follow_hints({self._first_unknown(path) for path in paths})
        yield from self._examine_names_of(self._inventory.take_changed_inodes())

    def _first_unknown(self, path: str) -> str:
        while folder_of(path) not in self._inventory.folders:
            path = folder_of(path)[:-1]
        return path

    def _follow_hints(self, more: set[str]) -> _Steps:
        touched = self._watcher.take_touched() if self._watcher else {}
        if touched is None:
            yield from self._scan("")
        else:
            self._closed = {path for path, was_closed in touched.items() if was_closed}
            # Sorted, so that a folder that has become a link is forgotten before any path through it is tried.
            yield from self._examine_all(sorted(touched.keys() | more))

    def _examine_names_of(self, inodes: set[int]) -> _Steps:
        """Examine every name of these files. inotify tells only of the one that a file was written through."""
        yield from self._examine_all([path for inode in inodes for path in self._inventory.names_of(inode)])

    def _examine_all(self, paths: list[str]) -> _Steps:
        for path in paths:
            folder = folder_of(path)
            if folder in self._inventory.folders and folder not in self._scanned and self._examine(path):
                yield from self._scan(f"{path}/")
            yield

    def _scan(self, top: str) -> _Steps:
        folders = [top]
        while folders:
            folder = folders.pop()
            if folder in self._scanned or folder not in self._inventory.folders:
                continue
            self._scanned.add(folder)
            # The watch comes first, so that nothing falls between it and the listing.
            if self._watcher and self._watcher.watch(folder):
                self._unwatched.discard(folder)
            else:
                self._unwatched.add(folder)
            try:
                with short_path(f"{self._top}/{folder}.") as near:
                    paths = {folder + name for name in os.listdir(near)}
            except OSError:
                # Files that cannot be seen have not been deleted.
                self._unwatched.add(folder)
                continue
            for path in paths | self._inventory.folders[folder]:
                if self._examine(path):
                    folders.append(f"{path}/")
                yield

    def _examine(self, path: str) -> bool:
        """Bring one entry up to date, and say whether it is a folder."""
        try:
            # The host says that changes are missing if it is told of a path that it cannot pass on.
            status = status_of(f"{self._top}/{path}")
        except PermissionError:
            self._unwatched.add(folder_of(path))
            return False
        except OSError:
            self._remove(path)
            return False
        # A Python environment that is installed under the home is mounted there from another device.
        kind = stat.S_IFMT(status.st_mode) if status.st_dev == self._device else None
        if kind == stat.S_IFDIR:
            self._inventory.add_folder(path)
        elif kind == stat.S_IFREG and not is_partial(path.rpartition("/")[2]):
            if f"{path}/" in self._inventory.folders:
                self._remove(path)
            self._inventory.add_file(path, FileStamp.of(status))
            self._seen[status.st_ino] = path
        else:
            self._remove(path)
        return kind == stat.S_IFDIR

    def _remove(self, path: str) -> None:
        for folder in self._inventory.remove(path):
            self._unwatched.discard(folder)
            self._scanned.discard(folder)
            if self._watcher:
                self._watcher.unwatch(folder)
