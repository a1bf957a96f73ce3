"""The cached versions of one origin, which several processes may share. All of this blocks.

Whoever changes the cache locks its folder. Each process that uses a version has a shared lock on that version's folder.
"""

import contextlib
import fcntl
import json
import logging
import os
import secrets
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from firecell._datasources.copying import Copier, Tree
from firecell._datasources.origin import Entry, OriginError
from firecell._models.machines import DatasetVersion
from firecell._util.files import sync

_FORMAT = 1
_CURRENT, _LISTING = "current", "edition.json"
_POLL_S = 0.05
_NAMED_PATHS = 5

_log = logging.getLogger("firecell")


class VersionCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def update(self, name: str, copier: Copier, stop: threading.Event) -> tuple[Path, int]:
        """Return the version that matches the origin now, made if need be, and a lock that keeps sweeps off it."""
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        with _opened(self._folder) as cache_folder:
            while not _lock(cache_folder):
                if stop.wait(_POLL_S):
                    raise OriginError("firecell is shutting down")
            tree, left_out = copier.scan()
            version = self._current()
            if (earlier := _listing_of(version)) != tree:
                _log.info("data source %s: making a version of %d entries", name, len(tree))
                if added := self._add(copier, tree, earlier, version):
                    version, held = added
                    if left_out := [*left_out, *(path for path in tree if path not in held)]:
                        some = ", ".join(f"{path!r:.200}" for path in left_out[:_NAMED_PATHS])
                        _log.warning("data source %s: leaving out %d entries, such as %s", name, len(left_out), some)
            os.utime(self._folder)
            lock = os.open(version, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(lock, fcntl.LOCK_SH)
            return version, lock

    def sweep(self, needed: Collection[Path], current_for_s: float) -> None:
        """Remove the versions that are neither locked nor needed. The current one stays a while after its last use."""
        with _opened(self._folder) as cache_folder:
            if not _lock(cache_folder):
                return
            before = os.fstat(cache_folder)
            if time.time() - before.st_mtime >= current_for_s:
                (self._folder / _CURRENT).unlink(missing_ok=True)
            for version in {*self._folder.glob("[0-9]*")} - {self._current(), *needed}:
                with _opened(version) as folder:
                    if _lock(folder):
                        shutil.rmtree(version, ignore_errors=True)
            os.utime(cache_folder, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _current(self) -> Path:
        """Return the path of the current version, which need not exist."""
        link = self._folder / _CURRENT
        return self._folder / link.readlink() if link.is_symlink() else link

    def _add(self, copier: Copier, tree: Tree, earlier: Tree | None, earlier_version: Path) -> tuple[Path, Tree] | None:
        """Make a version, and return it with what it holds. Return None if that is just what the earlier one does."""
        # No name is used twice: a microVM's snapshot remembers where on its drive each file was.
        version = self._folder / f"{time.time():.0f}-{secrets.token_hex(6)}"
        version.mkdir()
        try:
            files = DatasetVersion.FILES
            if (held := copier.copy(tree, version / files, earlier or {}, earlier_version / files)) == earlier:
                shutil.rmtree(version)
                return None
            (version / _LISTING).write_text(json.dumps({"format": _FORMAT, "entries": held}))
            for path in (version / _LISTING, version, self._folder, self._folder.parent):
                sync(path)
            (version / _CURRENT).symlink_to(version.name)
            (version / _CURRENT).rename(self._folder / _CURRENT)
        except BaseException:
            shutil.rmtree(version, ignore_errors=True)
            raise
        return version, held


def _listing_of(version: Path) -> Tree | None:
    """Read a version's entries. Return None if they are missing, damaged or of another format."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        # Not msgspec, which refuses the names that are not UTF-8.
        listing = json.loads((version / _LISTING).read_bytes())
        if listing["format"] == _FORMAT and (version / DatasetVersion.FILES).is_dir():
            return {path: Entry(*fields) for path, fields in listing["entries"].items()}
    return None


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
