"""The regular files under a folder as they were last seen, and how each was before it changed."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple


class FileStamp(NamedTuple):
    size: int
    inode: int
    mode: int
    modified_ns: int
    links: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(
            status.st_size, status.st_ino, status.st_mode, status.st_mtime_ns, status.st_nlink, status.st_ctime_ns
        )

    def is_like(self, other: "FileStamp") -> bool:
        """Compare two stamps. Gaining or losing another name moves a file's ctime, and is no change to it."""
        return self == other or (self.links != other.links and self[:4] == other[:4])


class Change(NamedTuple):
    path: str
    kind: str
    size: int


def read_cost_bytes(stamp: FileStamp) -> int:
    """Return what it costs to read a file. Even a small one costs an `open`."""
    return max(stamp.size, 2**14)


def folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _prefixes_of(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), lambda folder, name: f"{folder}/{name}")


class Inventory:
    """The files under one folder. Paths are relative; a folder's ends with a slash, and the top one's is ""."""

    def __init__(self) -> None:
        # For each folder, the paths of what it holds, none with a slash at the end.
        self.folders: dict[str, set[str]] = {"": set()}
        self._stamps: dict[str, FileStamp] = {}
        self._names: defaultdict[int, set[str]] = defaultdict(set)
        self._before: dict[str, FileStamp | None] = {}
        self._changed_inodes: set[int] = set()
        self.newest_change_ns = 0
        self.read_cost = 0
        # By inode: a size and a time, and the checksum, if one was taken, of the content that last had them.
        self.checksums: dict[int, tuple[tuple[int, int], int | None]] = {}

    def __len__(self) -> int:
        return len(self._stamps) + len(self.folders)

    def names_of(self, inode: int) -> set[str]:
        return self._names.get(inode, set())

    def stamp_of(self, path: str) -> FileStamp | None:
        return self._stamps.get(path)

    def mark_modified(self, inode: int) -> None:
        for path in self.names_of(inode):
            if before := self._before.get(path, self._stamps[path]):
                self._before[path] = before._replace(modified_ns=before.modified_ns - 1)

    def all_names_of(self, paths: set[str]) -> set[str]:
        return {name for path in paths & self._stamps.keys() for name in self.names_of(self._stamps[path].inode)}

    def take_changed_inodes(self) -> set[int]:
        """Return the inodes that changed under one name since the last call, and have or had another."""
        inodes, self._changed_inodes = self._changed_inodes, set()
        return inodes

    def add_folder(self, path: str) -> None:
        self._set_stamp(path, None)
        self.folders[folder_of(path)].add(path)
        self.folders.setdefault(f"{path}/", set())

    def add_file(self, path: str, stamp: FileStamp) -> None:
        self.folders[folder_of(path)].add(path)
        self._set_stamp(path, stamp)

    def remove(self, path: str) -> list[str]:
        """Remove a file, or a folder with all that it holds. Return the folders that went."""
        self.folders[folder_of(path)].discard(path)
        gone, paths = [], [path]
        while paths:
            self._set_stamp(path := paths.pop(), None)
            if f"{path}/" in self.folders:
                gone.append(f"{path}/")
                paths += self.folders.pop(f"{path}/")
        return gone

    def ignore(self, paths: set[str]) -> None:
        """Never report what has happened so far at or under these paths."""
        self._before = {path: stamp for path, stamp in self._before.items() if paths.isdisjoint(_prefixes_of(path))}

    def take_changes(self) -> list[Change]:
        changes = []
        for path, before in self._before.items():
            if (stamp := self._stamps.get(path)) is None:
                changes.append(Change(path, "deleted", 0))
            elif before is None or not stamp.is_like(before):
                changes.append(Change(path, "modified" if before else "created", stamp.size))
        self._before = {}
        return changes

    def _set_stamp(self, path: str, stamp: FileStamp | None) -> None:
        old = self._stamps.get(path)
        if stamp == old:
            return
        if self._before.setdefault(path, old) == stamp:
            del self._before[path]
        if old:
            del self._stamps[path]
            self.read_cost -= read_cost_bytes(old)
            self._names[old.inode].discard(path)
            if not self._names[old.inode]:
                del self._names[old.inode]
                if not stamp or stamp.inode != old.inode:
                    self.checksums.pop(old.inode, None)
        if stamp:
            self._stamps[path] = stamp
            self.read_cost += read_cost_bytes(stamp)
            self._names[stamp.inode].add(path)
            self.newest_change_ns = max(self.newest_change_ns, stamp.changed_ns)
        self._changed_inodes.update(one.inode for one in (old, stamp) if one and one.links > 1)
