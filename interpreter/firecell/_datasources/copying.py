"""Listing and copying an origin, within the operator's bounds. All of this blocks."""

import os
import threading
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path

from firecell._config.data import DataSource
from firecell._datasources.origin import DataOrigin, Entry, OriginError, as_tree
from firecell._util.files import sync
from firecell._util.threads import run_in_daemon_thread

Tree = dict[str, Entry]

_CONCURRENT_FILES = 8


class Copier:
    def __init__(self, source: DataSource, origin: DataOrigin, stop: threading.Event) -> None:
        self._source = source
        self._origin = origin
        self._stop = stop
        self._has_failed = False
        self._bytes = 0
        self._counting = threading.Lock()

    def scan(self) -> tuple[Tree, list[str]]:
        """List the origin. Return what a copy would hold, and the paths that it would leave out."""
        listed = {}
        for count, (path, entry) in enumerate(self._origin.entries(), 1):
            self._check_count(count)
            self._add_bytes(entry.size)
            listed[path] = entry
        tree, left_out = as_tree(listed, self._check_count)
        self._check_count(len(tree))
        return tree, left_out

    def copy(self, tree: Tree, target: Path, earlier: Tree, earlier_files: Path) -> Tree:
        """Make `target`, linking to the earlier copy of each file that has not changed. Return what it holds."""
        folders = [target, *(target / path for path, entry in tree.items() if entry.kind == "folder")]
        for folder in folders:
            folder.mkdir()
            folder.chmod(0o755)
        changed = []
        for path, entry in tree.items():
            if entry.kind == "link":
                (target / path).symlink_to(entry.stamp)
            elif entry.kind == "file" and not (earlier.get(path) == entry and _link(earlier_files, target, path)):
                changed.append(path)
        copied: dict[str, Entry | None] = {}
        waiting = iter(changed)
        workers = [run_in_daemon_thread(lambda: self._work(waiting, tree, target)) for _ in changed[:_CONCURRENT_FILES]]
        for worker in futures.wait(workers).done:
            copied |= worker.result()
        for folder in folders:
            sync(folder)
        return {path: entry for path, entry in {**tree, **copied}.items() if entry}

    def _work(self, waiting: Iterator[str], tree: Tree, target: Path) -> dict[str, Entry | None]:
        try:
            return {path: self._copy_file(path, tree[path], target / path) for path in waiting if not self._has_failed}
        except BaseException:
            self._has_failed = True
            raise

    def _copy_file(self, path: str, listed: Entry, target: Path) -> Entry | None:
        counted = listed.size

        def check_size(size: int) -> None:
            """Count any growth: a file may have grown since it was listed, and a server may overrun."""
            nonlocal counted
            self._add_bytes(max(0, size - counted))
            counted = max(size, counted)

        check_size(0)
        with target.open("xb") as file:
            if entry := self._origin.copy(path, file, check_size):
                os.fsync(file.fileno())
            else:
                target.unlink()
        return entry

    def _check_count(self, count: int) -> None:
        if count > self._source.max_files:
            raise OriginError(f"it has more files and folders than its `max_files`, {self._source.max_files:,}")

    def _add_bytes(self, count: int) -> None:
        if self._stop.is_set():
            raise OriginError("firecell is shutting down")
        with self._counting:
            self._bytes += count
            if self._bytes > self._source.max_mb * 2**20:
                raise OriginError(f"it is larger than its `max_mb`, {self._source.max_mb:,}")


def _link(earlier: Path, target: Path, path: str) -> bool:
    try:
        os.link(earlier / path, target / path)
    except OSError:
        return False
    return True
