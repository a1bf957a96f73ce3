"""The editions of one origin on the disk, which several processes may share. All of this blocks.

Whoever changes the shelf locks its folder. Each process that uses an edition has a shared lock on that one's folder.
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
_LOOK_AGAIN_S = 0.05
_NAMED_PATHS = 5

_log = logging.getLogger("firecell")


def hold(edition: Path) -> int:
    """No sweep removes the edition until this descriptor is closed."""
    descriptor = os.open(edition, os.O_RDONLY | os.O_DIRECTORY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


class VersionCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def update(self, name: str, copier: Copier, stop: threading.Event) -> tuple[Path, int]:
        """The edition that matches the origin now, made if need be, and a hold on it."""
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        with _opened(self._folder) as shelf:
            while not _lock(shelf):
                if stop.wait(_LOOK_AGAIN_S):
                    raise OriginError("firecell is shutting down")
            tree, left_out = copier.survey()
            edition = self._current()
            if (earlier := _listing_of(edition)) != tree:
                if left_out:
                    some = ", ".join(f"{path!r:.200}" for path in left_out[:_NAMED_PATHS])
                    _log.warning("data source %s: leaving out %d entries, such as %s", name, len(left_out), some)
                _log.info("data source %s: making an edition of %d entries", name, len(tree))
                edition = self._add(copier, tree, earlier or {}, edition)
            os.utime(self._folder)
            return edition, hold(edition)

    def sweep(self, needed: Collection[Path], current_for_s: float) -> None:
        """Remove the editions that nobody holds or needs. The current one stays for a time after its last use."""
        with _opened(self._folder) as shelf:
            if not _lock(shelf):
                return
            before = os.fstat(shelf)
            if time.time() - before.st_mtime >= current_for_s:
                (self._folder / _CURRENT).unlink(missing_ok=True)
            for edition in {*self._folder.glob("[0-9]*")} - {self._current(), *needed}:
                with _opened(edition) as folder:
                    if _lock(folder):
                        shutil.rmtree(edition, ignore_errors=True)
            os.utime(shelf, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _current(self) -> Path:
        """It need not exist."""
        link = self._folder / _CURRENT
        return self._folder / link.readlink() if link.is_symlink() else link

    def _add(self, copier: Copier, tree: Tree, earlier: Tree, earlier_edition: Path) -> Path:
        # No name is used twice: a microVM's snapshot remembers where on its drive each file was.
        edition = self._folder / f"{time.time():.0f}-{secrets.token_hex(6)}"
        edition.mkdir()
        try:
            held = copier.copy(tree, edition / DatasetVersion.FILES, earlier, earlier_edition / DatasetVersion.FILES)
            (edition / _LISTING).write_text(json.dumps({"format": _FORMAT, "entries": held}))
            for path in (edition / _LISTING, edition, self._folder, self._folder.parent):
                sync(path)
            (edition / _CURRENT).symlink_to(edition.name)
            (edition / _CURRENT).rename(self._folder / _CURRENT)
        except BaseException:
            shutil.rmtree(edition, ignore_errors=True)
            raise
        return edition


def _listing_of(edition: Path) -> Tree | None:
    """None if it is missing, damaged or of another format. A new edition then takes its place."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        # Not msgspec, which refuses the names that are not UTF-8.
        listing = json.loads((edition / _LISTING).read_bytes())
        if listing["format"] == _FORMAT and (edition / DatasetVersion.FILES).is_dir():
            return {path: Entry(*facts) for path, facts in listing["entries"].items()}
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
