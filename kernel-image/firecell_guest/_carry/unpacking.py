"""Restoring the files of an archive that `packing` wrote. It is the sandbox's own, so no name in it is checked."""

import contextlib
import io
import os
from collections.abc import Iterator

from firecell_guest._carry import tar
from firecell_guest._carry.packing import ROOT_MARK
from firecell_guest._system.paths import short_path

_PIECE_BYTES = 2**18

# A file's size and the time of its last change.
_Stamp = tuple[int, int]


class _Section:
    """The next bytes of a stream, which is a socket or the stored file."""

    def __init__(self, stream: io.BufferedReader, size: int) -> None:
        self._stream = stream
        self._size = size
        self.position = 0

    def skip_to(self, position: int) -> None:
        while self.position < position:
            self.read(min(position - self.position, _PIECE_BYTES))

    def read(self, size: int) -> bytes:
        data = self._stream.read(size) if self.position + size <= self._size else b""
        if len(data) < size:
            raise EOFError("the archive is cut short")
        self.position += size
        return data

    def copy_to(self, file: int, start: int, size: int) -> None:
        if size >= _PIECE_BYTES and self._stream.seekable():
            self._copy_in_linux(file, start, size)
            return
        end, data = start + size, b""
        while start < end:
            data = data or self.read(min(end - start, _PIECE_BYTES))
            written = os.pwrite(file, data, start)
            start, data = start + written, data[written:]

    def _copy_in_linux(self, file: int, start: int, size: int) -> None:
        self.position += size
        end = self._stream.seek(size, os.SEEK_CUR)
        os.lseek(file, start, os.SEEK_SET)
        while size:
            if not (count := os.sendfile(file, self._stream.fileno(), end - size, size)):
                raise EOFError("the archive is cut short")
            size -= count


class UnpackedArchive:
    """An archive that has been unpacked, and can tell which of its files have changed since."""

    def __init__(self, stream: io.BufferedReader, size: int, root: str) -> None:
        self._stream, self._size, self._root = stream, size, root
        self._stamps: dict[str, _Stamp] = {}
        folders = []
        for path, member, section in self._members():
            with short_path(path) as near:
                if member.kind == tar.FILE:
                    self._stamps[path] = _write(section, near, member)
                elif member.kind == tar.FOLDER:
                    os.makedirs(near, exist_ok=True)
                    folders.append((path, member))
                else:
                    _make_special(near, member)
        # Last, and from the inside out, since a folder may be locked and each new entry changes its time.
        for path, member in reversed(folders):
            with short_path(path) as near:
                _set_mode_and_time(near, member)

    def changed_files(self) -> set[str]:
        return {path for path, stamp in self._stamps.items() if _has_changed(path, stamp)}

    def restore_changed_files(self) -> None:
        """Write the changed files again from the same archive, in place since a module may hold one open."""
        changed = self.changed_files()
        if self._stream.seekable():
            self._stream.seek(0)
        for path, member, section in self._members():
            if path in changed:
                with short_path(path) as near:
                    os.makedirs(os.path.dirname(near), exist_ok=True)
                    _write(section, near, member)

    def _members(self) -> Iterator[tuple[str, tar.Member, _Section]]:
        """Yield each member with its absolute path, and its bytes. A hard link's target is made absolute too."""
        section, inside, outside = _Section(self._stream, self._size), os.path.join(self._root, ""), None

        def place(name: str) -> str:
            if outside and name.startswith(f"{outside}/"):
                return name.removeprefix(outside)
            return self._root if name == "." else inside + name

        while member := tar.decode(section.read):
            end = section.position + member.size + -member.size % tar.BLOCK_BYTES
            if member.records.get("comment") == ROOT_MARK:
                outside = member.name
            elif member.kind == tar.HARD_LINK:
                yield place(member.name), member._replace(target=place(member.target)), section
            else:
                yield place(member.name), member, section
            section.skip_to(end)
        section.skip_to(self._size)


def _has_changed(path: str, stamp: _Stamp) -> bool:
    try:
        with short_path(path) as near:
            status = os.lstat(near)
    except OSError as error:
        # One in a locked folder is out of every module's reach.
        return not isinstance(error, PermissionError)
    return (status.st_size, status.st_mtime_ns) != stamp


def _make_special(path: str, member: tar.Member) -> None:
    if member.kind == tar.SYMBOLIC_LINK:
        # A link that the image has in a work folder is there already.
        if os.path.islink(path):
            os.unlink(path)
        os.symlink(member.target, path)
        os.utime(path, ns=_times(member), follow_symlinks=False)
        return
    if member.kind == tar.HARD_LINK:
        with short_path(member.target) as first:
            os.link(first, path)
    else:
        os.mkfifo(path)
    _set_mode_and_time(path, member)


def _write(section: _Section, path: str, member: tar.Member) -> _Stamp:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        if extents := member.records.get("GNU.sparse.map"):
            numbers = [*map(int, extents.split(","))]
            for start, size in zip(numbers[::2], numbers[1::2], strict=True):
                section.copy_to(file, start, size)
            os.ftruncate(file, int(member.records["GNU.sparse.size"]))
        else:
            section.copy_to(file, 0, member.size)
        for name, value in member.records.items():
            if name.startswith("SCHILY.xattr."):
                # A host whose tmpfs has no attributes still gets the file.
                with contextlib.suppress(OSError):
                    os.setxattr(file, name.removeprefix("SCHILY.xattr."), value.encode(errors="surrogateescape"))
        _set_mode_and_time(file, member)
        return (status := os.fstat(file)).st_size, status.st_mtime_ns
    finally:
        os.close(file)


def _set_mode_and_time(file: str | int, member: tar.Member) -> None:
    os.chmod(file, member.mode)
    os.utime(file, ns=_times(member))


def _times(member: tar.Member) -> tuple[int, int]:
    """Return the times of access and of change, in nanoseconds. The archive has nine decimal places."""
    modified_ns = int(member.records["mtime"].replace(".", ""))
    return modified_ns, modified_ns
