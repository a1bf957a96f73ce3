"""Restoring the files of an archive that `packing` wrote. It is the sandbox's own, so no name in it is checked."""

import contextlib
import io
import os
import tarfile
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from firecell_guest._carry.packing import ROOT_MARK
from firecell_guest._system.paths import short_path

_PIECE_BYTES = 2**18


class _Section:
    """The next bytes of a stream, as a file that can only go forward."""

    def __init__(self, stream: io.BufferedReader, size: int) -> None:
        self._stream = stream
        self._size = size
        self._position = 0
        self._buffer = memoryview(bytearray(_PIECE_BYTES))

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position:
            self.read(min(position - self._position, _PIECE_BYTES))

    def read(self, size: int) -> bytes:
        data = self._stream.read(size) if self._position + size <= self._size else b""
        if len(data) < size:
            raise EOFError("the archive is cut short")
        self._position += size
        return data

    def copy_to(self, file: io.BufferedWriter, size: int) -> None:
        self._position += size
        if size >= _PIECE_BYTES and self._stream.seekable():
            self._copy_in_linux(file, size)
            return
        while size:
            if not (count := self._stream.readinto1(self._buffer[:size])):
                raise EOFError("the archive is cut short")
            size -= file.write(self._buffer[:count])

    def _copy_in_linux(self, file: io.BufferedWriter, size: int) -> None:
        file.flush()
        end = self._stream.seek(size, os.SEEK_CUR)
        while size:
            if not (count := os.sendfile(file.fileno(), self._stream.fileno(), end - size, size)):
                raise EOFError("the archive is cut short")
            size -= count


class UnpackedArchive:
    """An archive that has been unpacked, and can tell which of its files have changed since."""

    def __init__(self, stream: io.BufferedReader, size: int, root: str) -> None:
        self._stream, self._size, self._root = stream, size, root
        self._stamps = {path: _stamp_of(path) for path in _unpack(stream, size, root)}

    def changed_files(self) -> set[str]:
        return {path for path, stamp in self._stamps.items() if _stamp_of(path) != stamp}

    def restore_changed_files(self) -> None:
        """Write the changed files again from the same archive, in place since a module may hold one open."""
        changed = self.changed_files()
        if self._stream.seekable():
            self._stream.seek(0)
        section: Any = _Section(self._stream, self._size)
        for path, member in _members(section, self._root):
            if path in changed:
                with short_path(path) as near:
                    os.makedirs(os.path.dirname(near), exist_ok=True)
                    _write(section, near, member)
                    _set_mode_and_time(near, member)
        section.seek(self._size)


def _stamp_of(path: str) -> tuple[int, int] | None:
    try:
        with short_path(path) as near:
            status = os.lstat(near)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _members(section: Any, root: str) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield each member with its absolute path. A hard link's `linkname` is made absolute too."""
    outside: str | None = None

    def place(name: str) -> str:
        first, _, rest = name.partition("/")
        return f"/{rest}" if first == outside else os.path.normpath(os.path.join(root, name))

    with tarfile.TarFile(fileobj=section, encoding="utf-8") as archive:
        for member in archive:
            if member.pax_headers.get("comment") == ROOT_MARK:
                outside = member.name
                continue
            if member.islnk():
                member.linkname = place(member.linkname)
            yield place(member.name), member


def _unpack(stream: io.BufferedReader, size: int, root: str) -> list[str]:
    """Unpack an archive, and return the paths of its regular files."""
    section: Any = _Section(stream, size)
    folders, files = [], []
    for path, member in _members(section, root):
        with short_path(path) as near:
            if member.isdir():
                os.makedirs(near, exist_ok=True)
                folders.append((path, member))
                continue
            if member.issym():
                # A link that the image has in a work folder is there already.
                if os.path.islink(near):
                    os.unlink(near)
                os.symlink(member.linkname, near)
            elif member.islnk():
                with short_path(member.linkname) as first:
                    os.link(first, near)
            elif member.isfifo():
                os.mkfifo(near)
            else:
                _write(section, near, member)
                files.append(path)
            _set_mode_and_time(near, member)
    # Last, and from the inside out, since a folder may be locked and each new entry changes its time.
    for path, member in reversed(folders):
        with short_path(path) as near:
            _set_mode_and_time(near, member)
    section.seek(size)
    return files


def _write(section: _Section, path: str, member: Any) -> None:
    with open(path, "wb") as file:
        for start, size in member.sparse or [(0, member.size)]:
            file.seek(start)
            section.copy_to(file, size)
        file.truncate(member.size)
        for name, value in member.pax_headers.items():
            if name.startswith("SCHILY.xattr."):
                # A host whose tmpfs has no attributes still gets the file.
                with contextlib.suppress(OSError):
                    os.setxattr(path, name.removeprefix("SCHILY.xattr."), value.encode(errors="surrogateescape"))


def _set_mode_and_time(path: str, member: tarfile.TarInfo) -> None:
    if not member.issym():
        os.chmod(path, member.mode)
    modified_ns = int(Decimal(member.pax_headers["mtime"]).scaleb(9))
    os.utime(path, ns=(modified_ns, modified_ns), follow_symlinks=False)
