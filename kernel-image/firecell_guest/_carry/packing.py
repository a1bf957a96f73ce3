"""Writing folders as a tar archive that keeps modes, times, links, holes and any name."""

import contextlib
import os
import stat
from collections.abc import Iterator

from firecell_guest._carry import tar
from firecell_guest._carry.sending import ChunkSender
from firecell_guest._system import user
from firecell_guest._system.holes import data_extents, extents_by_reading, hides_holes
from firecell_guest._system.paths import is_partial, short_path
from firecell_guest._system.user import UID
from firecell_guest._wire.layout import HOME, SCRATCH_FOLDERS, WORK_FOLDERS, name_for_root

_TYPES = {
    stat.S_IFREG: tar.FILE,
    stat.S_IFDIR: tar.FOLDER,
    stat.S_IFLNK: tar.SYMBOLIC_LINK,
    stat.S_IFIFO: tar.FIFO,
}
_KEEP_ALIVE_S = 10.0
_NEEDED_MODES = {tar.FOLDER: 0o500, tar.FILE: 0o400}
# The pax comment of the folder that stands for `/` in an archive of the home. Other readers pass over it.
ROOT_MARK = "firecell: this folder is /"


class Packer:
    """A writer of one archive.

    A lenient one skips what it cannot read. `may_unlock` lets it change modes for a while, which is safe only if
    nothing else runs.
    """

    def __init__(self, sender: ChunkSender, is_lenient: bool, may_unlock: bool) -> None:
        self._sender = sender
        self._is_lenient = is_lenient
        self._may_unlock = may_unlock
        self._first_members: dict[tuple[int, int], tar.Member] = {}
        self._unlocked = contextlib.ExitStack()

    def pack_home(self) -> None:
        """Pack the home, by relative names. The work folders that hold anything go under a name that it lacks."""
        with self._packing():
            self._pack_tree(HOME, "")
            if folders := [folder for folder in WORK_FOLDERS if _names_in(folder) != []]:
                member = tar.Member(name_for_root(_names_in(HOME) or ()), tar.FOLDER, 0o755, {"comment": ROOT_MARK})
                self._write_header(member)
                for folder in folders:
                    self._pack_tree(folder, member.name + folder)

    def pack_rest(self) -> None:
        """Pack the scratch folders, by names relative to `/`."""
        with self._packing():
            for folder in SCRATCH_FOLDERS:
                self._pack_tree(folder, folder[1:])

    @contextlib.contextmanager
    def _packing(self) -> Iterator[None]:
        with self._unlocked:
            yield
        self._sender.write(bytes(2 * tar.BLOCK_BYTES))
        self._sender.flush()

    def _pack_tree(self, top: str, top_name: str) -> None:
        device = os.stat(top).st_dev
        waiting = [top]
        while waiting:
            path = waiting.pop()
            name = (top_name + path.removeprefix(top)).lstrip("/") or "."
            try:
                with short_path(path) as near:
                    # A Python environment that is installed here is mounted from another device.
                    if (status := os.lstat(near)).st_dev != device or not (member := _member_for(name, status)):
                        continue
                    # Where there is root, the agent reads any file as it is, and could not change another account's.
                    may_unlock = self._may_unlock and not user.has_root
                    if may_unlock and (missing := _NEEDED_MODES.get(member.kind, 0) & ~member.mode):
                        _set_mode(path, member.mode | missing)
                        self._unlocked.callback(_set_mode, path, member.mode)
                    if inside := self._pack_entry(near, member, status):
                        waiting += [f"{path}/{one}" for one in inside]
            except OSError as error:
                if not (self._is_lenient and error.filename):
                    raise

    def _pack_entry(self, path: str, member: tar.Member, status: os.stat_result) -> list[str]:
        """Pack one entry. If it is a folder, return the names in it, last first."""
        kind, inside = member.kind, []
        if kind == tar.FOLDER:
            inside = [one for one in sorted(os.listdir(path), reverse=True) if not is_partial(one)]
        elif kind == tar.SYMBOLIC_LINK:
            member = member._replace(target=os.readlink(path))
        elif first := self._first_members.get((status.st_dev, status.st_ino)):
            # The file may have been unlocked since then.
            member = tar.Member(member.name, tar.HARD_LINK, first.mode, member.records, target=first.name)
        elif kind == tar.FILE:
            self._pack_file(path, member, status)
            return []
        self._write_header(member)
        return inside

    def _pack_file(self, path: str, member: tar.Member, status: os.stat_result) -> None:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            member.records.update(_attributes(file))
            extents = [(0, status.st_size)]
            if (found := self._extents_if_sparse(file, status)) is not None:
                extents = [*found, (status.st_size, 0)]
                member.records["GNU.sparse.size"] = str(status.st_size)
                member.records["GNU.sparse.numblocks"] = str(len(extents))
                member.records["GNU.sparse.map"] = ",".join(f"{start},{size}" for start, size in extents)
                member = member._replace(size=sum(size for _, size in extents))
            self._write_header(member)
            for start, size in extents:
                self._sender.write_from(file, start, size)
        finally:
            os.close(file)
        self._sender.write(tar.padding(member.size))
        if status.st_nlink > 1:
            self._first_members[status.st_dev, status.st_ino] = member

    def _extents_if_sparse(self, file: int, status: os.stat_result) -> list[tuple[int, int]] | None:
        if status.st_blocks * 512 < status.st_size:
            return list(data_extents(file, status.st_size))
        if hides_holes(file, status.st_size):
            return extents_by_reading(file, status.st_size, lambda: self._sender.keep_alive(_KEEP_ALIVE_S))
        return None

    def _write_header(self, member: tar.Member) -> None:
        self._sender.write(tar.encode(member, UID))


def _member_for(name: str, status: os.stat_result) -> tar.Member | None:
    """Describe an entry, or return None for a socket or a device."""
    if not (kind := _TYPES.get(stat.S_IFMT(status.st_mode))):
        return None
    seconds, nanoseconds = divmod(abs(status.st_mtime_ns), 10**9)
    records = {"mtime": f"{'-' * (status.st_mtime_ns < 0)}{seconds}.{nanoseconds:09}"}
    return tar.Member(name, kind, stat.S_IMODE(status.st_mode), records, status.st_size * (kind == tar.FILE))


def _set_mode(path: str, mode: int) -> None:
    with short_path(path) as near:
        os.chmod(near, mode)


def _names_in(folder: str) -> list[str] | None:
    """List a folder, or return None if it is locked."""
    with contextlib.suppress(PermissionError):
        return os.listdir(folder)
    return None


def _attributes(file: int) -> dict[str, str]:
    """Return the user's extended attributes, as GNU tar writes them."""
    try:
        names = [name for name in os.listxattr(file) if name.startswith("user.") and "=" not in name]
        return {f"SCHILY.xattr.{name}": os.getxattr(file, name).decode(errors="surrogateescape") for name in names}
    except OSError:
        return {}
