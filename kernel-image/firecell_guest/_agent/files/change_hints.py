"""Hints of where to look for changes: the names that inotify reported, and the files that are open for writing."""

import asyncio
import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Iterator

from firecell_guest._system import inotify, linux, procfs
from firecell_guest._system.paths import short_path
from firecell_guest._system.shared_mappings import shared_inodes

_CHANGES = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE | inotify.CREATE | inotify.DELETE
FOLDER_EVENTS = _CHANGES | inotify.MOVED_FROM | inotify.MOVED_TO | inotify.ONLY_FOLDERS | inotify.DO_NOT_FOLLOW

# Linux merges repeats of an unread event, so a pause makes a file that is written line by line cheap to hear of.
_PAUSE_S = 0.02
# More than a full queue of the longest names, so only a writer that outruns us meets it.
_MAX_READS = 256
_MAX_HINTS = 100_000
_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_NS = 10_000_000


class Watches:
    """An inotify instance, whose events are gathered as they come."""

    def __init__(self) -> None:
        self._descriptor = linux.inotify_init()
        self._events: dict[tuple[int, str], int] = {}
        self._lost_track = False
        self._listen()

    def add(self, path: str, mask: int) -> int | None:
        """Watch an entry. Return None if it is locked or gone, or if the user's watches have run out."""
        try:
            return linux.inotify_add_watch(self._descriptor, path, mask)
        except OSError:
            return None

    def remove(self, watch: int) -> None:
        with contextlib.suppress(OSError):
            linux.inotify_rm_watch(self._descriptor, watch)

    def take(self) -> dict[tuple[int, str], int] | None:
        """Return the flags of the events since the last call, by watch and name, or None if some were lost."""
        self._drain()
        events = None if self._lost_track else self._events
        self._events, self._lost_track = {}, False
        return events

    def _listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._descriptor, self._drain_and_pause)

    def _drain_and_pause(self) -> None:
        self._drain()
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._descriptor)
        loop.call_later(_PAUSE_S, self._listen)

    def _drain(self) -> None:
        for _ in range(_MAX_READS):
            try:
                self._note(inotify.read_events(self._descriptor))
            except BlockingIOError:
                return
        self._lost_track = True

    def _note(self, events: Iterator[inotify.Event]) -> None:
        for watch, mask, _, name in events:
            if self._lost_track:
                return
            if mask & inotify.OVERFLOW or len(self._events) >= _MAX_HINTS:
                self._lost_track = True
                self._events.clear()
            else:
                self._events[watch, name] = self._events.get((watch, name), 0) | mask


class ChangeHints:
    """inotify watches on a tree. Folders are relative to `root` and end with a slash; `root` itself is ""."""

    def __init__(self, root: str) -> None:
        self._queue = Watches()
        self._root = root
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}

    def watch(self, folder: str) -> bool:
        """Watch a folder, and say whether that could be done."""
        # With a slash at the end, Linux would follow a link.
        if (watch := self._queue.add(f"{self._root}/{folder}"[:-1], FOLDER_EVENTS)) is None:
            return False
        if self._watches.get(folder) != watch:
            self.unwatch(folder)
        self._watches[folder], self._folders[watch] = watch, folder
        return True

    def unwatch(self, folder: str) -> None:
        watch = self._watches.pop(folder, -1)
        # A watch follows its folder through a move, and may already serve under the new name.
        if self._folders.get(watch) == folder:
            del self._folders[watch]
            self._queue.remove(watch)

    def take_touched(self) -> dict[str, bool] | None:
        """Return the paths that may have changed since the last call, or None if any may have.

        Each has whether it was closed after it had been open for writing.
        """
        if (events := self._queue.take()) is None:
            return None
        return {
            self._folders[watch] + name: bool(mask & inotify.CLOSE_WRITE)
            for (watch, name), mask in events.items()
            # A new time or mode on a folder changes none of its files, and a hint would have them all looked at.
            if name and watch in self._folders and mask != inotify.ATTRIB | inotify.IS_FOLDER
        }


def mapped_inodes(device: int) -> set[int]:
    """Find the files of a device that are mapped for writing, of which inotify says nothing until they close."""
    inodes: set[int] = set()
    for pid in procfs.other_pids():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb", buffering=0) as maps:
            if (found := shared_inodes(maps.fileno(), only_writable=True)) is None:
                mapping = rb"w.s \w+ %02x:%02x (\d+)" % (os.major(device), os.minor(device))
                inodes.update(map(int, re.findall(mapping, maps.readall())))
            else:
                inodes.update(inode for its_device, inode in found if its_device == device)
    return inodes


def opened_inodes(device: int) -> set[int]:
    """Find the files of a device that are open for writing. One can be mapped and written with no event."""
    inodes = set()
    for pid in procfs.other_pids():
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, folder := os.open(f"/proc/{pid}/fd", os.O_RDONLY))
            for name in os.listdir(folder):
                try:
                    status = os.stat(name, dir_fd=folder)
                    if status.st_dev == device and os.lstat(name, dir_fd=folder).st_mode & stat.S_IWUSR:
                        inodes.add(status.st_ino)
                except OSError:
                    continue
    return inodes


def status_of(path: str) -> os.stat_result:
    """Return an entry's `lstat`, however long its path."""
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    with short_path(path) as near:
        return os.lstat(near)


def has_ticked_since(time_ns: int) -> bool:
    """Say whether the file clock has moved on. A second write in one tick may leave a file's times as they were."""
    return not -_LONGEST_TICK_NS < time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) - time_ns <= 0


async def wait_for_tick(time_ns: int) -> None:
    while not has_ticked_since(time_ns):  # noqa: ASYNC110
        await asyncio.sleep(0.001)
