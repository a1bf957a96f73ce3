"""Hints of where to look for changes: the names that inotify reported, and the files that are mapped for writing."""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterator

from firecell_guest._system import inotify, linux, procfs

_CHANGES = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE | inotify.CREATE | inotify.DELETE
_MASK = _CHANGES | inotify.MOVED_FROM | inotify.MOVED_TO | inotify.ONLY_FOLDERS | inotify.DO_NOT_FOLLOW

# Linux merges repeats of an unread event, so a pause makes a file that is written line by line cheap to hear of.
_PAUSE_S = 0.02
# More than a full queue of the longest names, so only a writer that outruns us meets it.
_MAX_READS = 256
_MAX_HINTS = 100_000


class ChangeHints:
    """inotify watches on a tree. Folders are relative to `root` and end with a slash; `root` itself is ""."""

    def __init__(self, root: str) -> None:
        self._descriptor = linux.inotify_init()
        self._root = root
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self._touched: set[str] = set()
        self._closed: set[str] = set()
        self._lost_track = False
        self._listen()

    def watch(self, folder: str) -> bool:
        """Watch a folder. Return False if it is locked or gone, or if the user's watches have run out."""
        try:
            # With a slash at the end, Linux would follow a link.
            watch = linux.inotify_add_watch(self._descriptor, f"{self._root}/{folder}"[:-1], _MASK)
        except OSError:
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
            with contextlib.suppress(OSError):
                linux.inotify_rm_watch(self._descriptor, watch)

    def take_touched(self) -> set[str] | None:
        """Return the paths that may have changed since the last call, or None if any may have."""
        self._drain()
        touched = None if self._lost_track else self._touched
        self._touched, self._lost_track = set(), False
        return touched

    def take_closed(self) -> set[str]:
        """Return the touched paths that were closed after they had been open for writing."""
        closed, self._closed = self._closed, set()
        return closed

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
            if mask & inotify.OVERFLOW or len(self._touched) >= _MAX_HINTS:
                self._lost_track = True
                self._touched.clear()
                self._closed.clear()
            # A new time or mode on a folder changes none of its files, and a hint would have them all looked at.
            elif name and watch in self._folders and mask != inotify.ATTRIB | inotify.IS_FOLDER:
                self._touched.add(path := self._folders[watch] + name)
                if mask & inotify.CLOSE_WRITE:
                    self._closed.add(path)


def mapped_inodes(device: int) -> set[int]:
    """Find the files of a device that are mapped for writing, of which inotify says nothing until they close."""
    mapping = re.compile(rb"w.s \w+ %02x:%02x (\d+)" % (os.major(device), os.minor(device)))
    inodes: set[int] = set()
    for pid in procfs.other_pids():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            inodes.update(map(int, mapping.findall(maps.read())))
    return inodes
