"""Write folders as a tar archive that keeps modes, times, links, holes and any name."""

import contextlib
import errno
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator

from firecell_guest._account import UID
from firecell_guest._agent.names import is_partial
from firecell_guest._carry.sending import Sender

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class Packer:
    """Names are relative to `root`. A lenient packer passes over what it cannot read, and changes no mode."""

    def __init__(self, sender: Sender, root: str, is_lenient: bool) -> None:
        self._sender = sender
        self._root = root
        self._is_lenient = is_lenient
        self._first_names: dict[int, str] = {}
        self._unlocked = contextlib.ExitStack()

    def pack(self, folders: Iterable[str]) -> None:
        with self._unlocked:
            for folder in folders:
                self._pack_tree(folder)
        self._sender.write(bytes(2 * tarfile.BLOCKSIZE))
        self._sender.flush()

    def _pack_tree(self, top: str) -> None:
        device = os.stat(top).st_dev
        waiting = [top]
        while waiting:
            path = waiting.pop()
            try:
                # A Python environment that is installed here is mounted from another device.
                if (status := os.lstat(path)).st_dev == device and stat.S_IFMT(status.st_mode) in _TYPES:
                    waiting += self._pack_entry(path, status)
            except OSError as error:
                if not (self._is_lenient and error.filename):
                    raise

    def _pack_entry(self, path: str, status: os.stat_result) -> list[str]:
        """Returns the paths in a folder."""
        member = tarfile.TarInfo(path.removeprefix(self._root).lstrip("/") or ".")
        member.type, member.mode = _TYPES[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
        member.uid = member.gid = UID
        seconds, nanoseconds = divmod(abs(status.st_mtime_ns), 10**9)
        member.pax_headers = {"mtime": f"{'-' * (status.st_mtime_ns < 0)}{seconds}.{nanoseconds:09}"}
        inside = []
        if member.isdir():
            self._unlock(path, member.mode, 0o500)
            inside = [f"{path}/{name}" for name in sorted(os.listdir(path), reverse=True) if not is_partial(name)]
        elif member.issym():
            member.linkname = os.readlink(path)
        elif status.st_ino in self._first_names:
            member.type, member.linkname = tarfile.LNKTYPE, self._first_names[status.st_ino]
        elif member.isreg():
            self._unlock(path, member.mode, 0o400)
            member.pax_headers = {**member.pax_headers, **_attributes(path)}
            self._pack_file(path, member, status)
            return []
        self._write_header(member)
        return inside

    def _pack_file(self, path: str, member: tarfile.TarInfo, status: os.stat_result) -> None:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            stretches = [(0, status.st_size)]
            if status.st_blocks * 512 < status.st_size:
                stretches = [*_stretches_of_data(file.fileno(), status.st_size), (status.st_size, 0)]
                member.pax_headers = {
                    **member.pax_headers,
                    "GNU.sparse.size": str(status.st_size),
                    "GNU.sparse.numblocks": str(len(stretches)),
                    "GNU.sparse.map": ",".join(f"{start},{size}" for start, size in stretches),
                }
            member.size = sum(size for _, size in stretches)
            self._write_header(member)
            for start, size in stretches:
                self._sender.write_from(file, start, size)
        self._sender.write(bytes(-member.size % tarfile.BLOCKSIZE))
        if status.st_nlink > 1:
            self._first_names[status.st_ino] = member.name

    def _write_header(self, member: tarfile.TarInfo) -> None:
        self._sender.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))

    def _unlock(self, path: str, mode: int, needed: int) -> None:
        if mode & needed != needed and not self._is_lenient:
            os.chmod(path, mode | needed)
            self._unlocked.callback(os.chmod, path, mode)


def _attributes(path: str) -> dict[str, str]:
    """The user's extended attributes, as GNU tar writes them."""
    with contextlib.suppress(OSError):
        names = [name for name in os.listxattr(path) if name.startswith("user.") and "=" not in name]
        return {f"SCHILY.xattr.{name}": os.getxattr(path, name).decode(errors="surrogateescape") for name in names}
    return {}


def _stretches_of_data(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                yield end, size - end
            return
        end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
        if start < end:
            yield start, end - start
