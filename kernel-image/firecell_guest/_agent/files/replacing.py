"""Writing a file as `open` would, but so that it changes only once all of its new content has come."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from firecell_guest._agent.files.details import write_metadata
from firecell_guest._agent.files.folders import making_folder, regular_size
from firecell_guest._system.paths import partial_name

NEW_FILE_MODE = 0o644


@contextlib.contextmanager
def replacing(
    path: str, new_mode: int = NEW_FILE_MODE, metadata: Mapping[str, str] | None = None
) -> Iterator[BinaryIO]:
    """Yield a file whose content replaces that of `path`, or fail at once if that cannot be written.

    A link is followed, and a file that is there keeps its mode.
    """
    old = check_writable(path)
    with making_folder(os.path.dirname(path)):
        folder = os.path.dirname(path := os.path.realpath(path))
        if old and (old.st_nlink > 1 or not os.access(folder, os.W_OK, effective_ids=True)):
            writing = _in_place(path)
        else:
            writing = _by_renaming(path, old.st_mode & 0o777 if old else new_mode)
        with writing as (file, lasting):
            yield file
            write_metadata(lasting, metadata or {})


def check_writable(path: str) -> os.stat_result | None:
    """Raise OSError if there is a file that cannot be written. Return its status, or None if there is none."""
    try:
        regular_size(status := os.stat(path))
    except FileNotFoundError:
        return None
    if not os.access(path, os.W_OK, effective_ids=True):
        code = errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES
        raise OSError(code, os.strerror(code), path)
    return status


@contextlib.contextmanager
def _by_renaming(path: str, mode: int) -> Iterator[tuple[BinaryIO, int]]:
    partial = os.path.join(os.path.dirname(path), partial_name())
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            # The umask would take bits away.
            os.fchmod(file.fileno(), mode)
            yield file, file.fileno()
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


@contextlib.contextmanager
def _in_place(path: str) -> Iterator[tuple[BinaryIO, int]]:
    """Overwrite a file that has other names, or whose folder is read-only."""
    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    with open(os.open(path, flags), "wb") as file, tempfile.TemporaryFile(dir="/tmp") as arrived:
        # Code may have put something else there since the check.
        regular_size(os.fstat(file.fileno()))
        yield arrived, file.fileno()
        if size := arrived.tell():
            arrived.flush()
            # A disk that is too full fails here, before any byte has changed.
            os.posix_fallocate(file.fileno(), 0, size)
        arrived.seek(0)
        shutil.copyfileobj(arrived, file)
        file.truncate()
