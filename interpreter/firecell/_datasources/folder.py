"""A folder of the host as an origin. Others may write there meanwhile, so no link in it is ever followed."""

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from firecell._datasources.origin import FOLDER, Entry, OriginError, is_usable

_FICLONE = 0x40049409
_CHUNK_BYTES = 2**20
_ATTEMPTS = 3
# A file's times advance in ticks. A second write within the tick of the first would not show in them.
_TICK_S = 0.02
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# The second is also what comes of a link in place of a folder.
_GONE = (FileNotFoundError, NotADirectoryError)


class FolderOrigin:
    def __init__(self, path: Path, private: Iterable[Path]) -> None:
        """Open `path`. Nothing of the `private` folders and files is listed."""
        root = Path(os.path.realpath(path))
        private = [Path(os.path.realpath(folder)) for folder in private]
        if any(map(root.is_relative_to, private)):
            raise OriginError("its folder is inside firecell's data directory")
        excluded = (one for one in (*private, *_mount_points()) if one.is_relative_to(root))
        self._excluded = {str(one.relative_to(root)) for one in excluded}
        try:
            self._root = os.open(root, _AS_FOLDER)
        except OSError as error:
            raise OriginError(f"cannot read its folder: {error.strerror}") from None

    def entries(self) -> Iterator[tuple[str, Entry]]:
        return self._walk(self._root, ".", "")

    def copy(self, path: str, target: BinaryIO, check_size: Callable[[int], None]) -> Entry | None:
        for _ in range(_ATTEMPTS):
            with contextlib.ExitStack() as opened:
                try:
                    with _naming(path):
                        descriptor = self._open(path, opened)
                except _GONE:
                    return None
                before = os.fstat(descriptor)
                if not stat.S_ISREG(before.st_mode):
                    return None
                if 0 <= time.time() - before.st_ctime < _TICK_S:
                    time.sleep(_TICK_S)
                _copy_bytes(descriptor, target, before.st_size, check_size)
                if _file_entry(os.fstat(descriptor)) == _file_entry(before):
                    os.fchmod(target.fileno(), 0o555 if before.st_mode & stat.S_IXUSR else 0o444)
                    os.utime(target.fileno(), ns=(before.st_mtime_ns, before.st_mtime_ns))
                    return _file_entry(before)
        raise OriginError(f"{path!r} is being written to")

    def close(self) -> None:
        os.close(self._root)

    def _walk(self, parent: int, name: str, prefix: str) -> Iterator[tuple[str, Entry]]:
        with contextlib.ExitStack() as opened, _naming(prefix or "."):
            opened.callback(os.close, folder := os.open(name, _AS_FOLDER, dir_fd=parent))
            for child in opened.enter_context(os.scandir(folder)):
                path = prefix + child.name
                # It may have been removed since it was listed.
                with contextlib.suppress(*_GONE):
                    entry = Entry("other") if path in self._excluded else _entry_of(folder, child.name)
                    yield path, entry
                    if entry == FOLDER and is_usable(path):
                        yield from self._walk(folder, child.name, f"{path}/")

    def _open(self, path: str, opened: contextlib.ExitStack) -> int:
        *parents, name = path.split("/")
        folder = self._root
        for parent in parents:
            opened.callback(os.close, folder := os.open(parent, _AS_FOLDER, dir_fd=folder))
        # By now it could be a FIFO or a device, which must not be opened.
        opened.callback(os.close, handle := os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            return handle
        opened.callback(os.close, file := os.open(f"/proc/self/fd/{handle}", os.O_RDONLY))
        return file


def _entry_of(folder: int, name: str) -> Entry:
    status = os.lstat(name, dir_fd=folder)
    if stat.S_ISREG(status.st_mode):
        return _file_entry(status)
    if stat.S_ISLNK(status.st_mode):
        return Entry("link", 0, os.readlink(name, dir_fd=folder))
    return FOLDER if stat.S_ISDIR(status.st_mode) else Entry("other")


def _file_entry(status: os.stat_result) -> Entry:
    return Entry("file", status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}")


def _copy_bytes(source: int, target: BinaryIO, size: int, check_size: Callable[[int], None]) -> None:
    check_size(size)
    target.seek(0)
    target.truncate()
    # Where the file system shares blocks between files, the copy takes no time and no room.
    with contextlib.suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)
        return
    for offset in range(0, size, _CHUNK_BYTES):
        check_size(size)
        target.write(os.pread(source, _CHUNK_BYTES, offset))
    target.flush()


def _mount_points() -> Iterator[Path]:
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        escaped = line.split(b" ")[4]
        yield Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)))


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except _GONE:
        raise
    except OSError as error:
        raise OriginError(f"cannot read {path!r}: {error.strerror}") from None
