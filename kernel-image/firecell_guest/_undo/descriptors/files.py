"""Open and mapped files, with or without a name: their places, their locks, and the content that no path leads to."""

import contextlib
import errno
import fcntl
import os
import re
import stat
import struct
import time
from collections.abc import Container
from functools import partial

from firecell_guest._system import linux
from firecell_guest._undo.descriptors.holders import Shared
from firecell_guest._undo.descriptors.mappings import Mapping, list_mappings, storage_device
from firecell_guest._undo.descriptors.table import DELETED, Description, Kept, Lost, Plan, closing, grouped, inode_of
from firecell_guest._wire.layout import HOME

# Of files without a name and anonymous shared memory, in all. Each frozen copy holds this much, and takes time for it.
MAX_COPIED_BYTES = 128 * 2**20

_CHUNK_BYTES = 2**22
_LOCK = re.compile(r"^lock:\s+\d+: (POSIX|FLOCK|OFDLCK) +\w+ +(READ|WRITE) \S+ \S+ (\d+) (\d+|EOF)", re.MULTILINE)
_F_OFD_SETLK, _F_ADD_SEALS, _F_GET_SEALS, _MFD_ALLOW_SEALING = 37, 1033, 1034, 0x2
_O_TMPFILE = 0o20000000 | os.O_DIRECTORY
_SYSTEM_V = re.compile(r"/SYSV[0-9a-f]{8} ")
# The longest tick of the clock that stamps files.
_TICK_S = 0.01


def is_unchanging(one: Description) -> bool:
    """Say whether nothing that the living kernel does with a description matters, now that its place is noted."""
    return one.kind == "device" or (one.kind == "file" and not _LOCK.search(one.info) and _is_read_only(one))


def plan(descriptions: list[Description], mappings: list[Mapping]) -> Plan:
    opened, mapped = grouped(descriptions, lambda one: one.inode), grouped(mappings, lambda one: one.inode)
    unnamed = []
    for inode in opened | mapped:
        group, views = opened.get(inode, []), _without_private_pages(mapped.get(inode, []))
        if all("x" not in one.permissions for one in mapped.get(inode, [])):
            for one in mapped.get(inode, []):
                if one.can_write and not one.is_shared:
                    yield [], partial(PrivateMapping, one)
        if not group and not views:
            continue
        if group and _is_read_only(group[0]):
            yield group, partial(ReadOnlyFile, group, views)
        elif path := _find_name(group, views):
            yield group, partial(NamedFile, group, views, path)
        elif group and not stat.S_ISREG(group[0].status.st_mode):
            yield group, partial(Kept, group)
        else:
            unnamed.append((_used_bytes(group, views), group, views))
    room = MAX_COPIED_BYTES
    for size, group, views in sorted(unnamed, key=lambda entry: entry[0]):
        # Other processes attach to a System V segment by its id, so a copy would not do.
        if size > room or (views and _SYSTEM_V.match(views[0].path)):
            yield group, partial(UncopiedFile, group, views)
        else:
            room -= size
            yield group, partial(UnnamedFile, group, views)


class _File(Kept):
    """All descriptions and mappings of one inode."""

    def __init__(self, descriptions: list[Description], mappings: list[Mapping]) -> None:
        super().__init__(descriptions)
        self.mappings = mappings
        self._link = descriptions[0].link if descriptions else mappings[0].path
        self._inode = (descriptions or mappings)[0].inode

    @property
    def name(self) -> str:
        if self._link.startswith(("/dev/zero ", "/SYSV")):
            return f"shared memory of {sum(one.length for one in self.mappings):,} bytes"
        return f"the {'open' if self.descriptions else 'mapped'} file `{self._link.removesuffix(DELETED)}`"

    def release(self) -> None:
        for one in self.descriptions:
            one.reserve()
        for mapping in self.mappings:
            mapping.reserve()

    def forget_closed(self, reserved: Container[int]) -> None:
        super().forget_closed(reserved)
        self.mappings = [one for one in self.mappings if one.start in reserved]

    def _open_from(self, path: str) -> None:
        """Open and map everything anew. Locks come last, since closing a file drops them."""
        for one in self.descriptions:
            flags = one.flags & ~_O_TMPFILE
            one.fill(_open_as_owner(path, flags & ~os.O_NOFOLLOW if path.startswith("/proc/self/fd/") else flags))
        if self.mappings:
            access = os.O_RDWR if any(one.can_write for one in self.mappings) else os.O_RDONLY
            with closing(_open_as_owner(path, access)) as descriptor:
                for mapping in self.mappings:
                    mapping.fill(descriptor)
        self._restore_places_and_locks()

    def _restore_places_and_locks(self) -> None:
        for one in self.descriptions:
            if one.numbers and not one.flags & os.O_PATH:
                if os.lseek(one.number, 0, os.SEEK_CUR) != one.place:
                    os.lseek(one.number, one.place, os.SEEK_SET)
                for lock in _LOCK.findall(one.info):
                    _take_lock(one.number, *lock)


class NamedFile(_File):
    """A file or folder whose content the agent restores, perhaps as another inode."""

    def __init__(self, descriptions: list[Description], mappings: list[Mapping], path: str) -> None:
        super().__init__(descriptions, mappings)
        self._link = path
        self._unlisted = self._list_rest()

    def restore(self) -> None:
        self._open_from(self._link)
        if self._list_rest() != self._unlisted:
            raise Lost("only the place in its listing, since entries were made anew")

    def _list_rest(self) -> list[set[str]]:
        """Return what each half-read listing of a folder has yet to give."""
        rests = []
        for one in self.descriptions:
            if one.place and stat.S_ISDIR(one.status.st_mode):
                with closing(_open_as_owner(self._link, os.O_RDONLY)) as folder:
                    os.lseek(folder, one.place, os.SEEK_SET)
                    rests.append(set(os.listdir(folder)))
        return rests


class ReadOnlyFile(_File):
    """A file of the image or of a data source. Its path may lead to a later version, so the inode is held."""

    def release(self) -> None:
        for one in self.descriptions:
            one.reserve(f"/proc/self/fd/{one.number}")

    def restore(self) -> None:
        if held := [one.number for one in self.descriptions if one.numbers]:
            self._open_from(f"/proc/self/fd/{held[0]}")


class UnnamedFile(_File):
    """A deleted or temporary file, a memfd or anonymous shared memory, with a copy of its content."""

    def __init__(self, descriptions: list[Description], mappings: list[Mapping]) -> None:
        super().__init__(descriptions, mappings)
        self._seals = 0
        if not descriptions:
            self._size = max(one.offset + one.length for one in mappings)
            self._content = {part.start: one.read(part) for one in mappings for part in _chunks(one.used_ranges())}
            return
        self._size = descriptions[0].status.st_size
        with closing(_open_as_owner(f"/proc/self/fd/{descriptions[0].number}", os.O_RDONLY)) as source:
            parts = _chunks(_data_ranges(source))
            self._content = {part.start: os.pread(source, len(part), part.start) for part in parts}
            if self._link.startswith("/memfd:"):
                self._seals = fcntl.fcntl(source, _F_GET_SEALS)

    def restore(self) -> None:
        with closing(self._create()) as new:
            os.ftruncate(new, self._size)
            while self._content:
                offset, data = self._content.popitem()
                if os.pwrite(new, data, offset) < len(data):
                    raise Lost("the disk is full")
            self._open_from(f"/proc/self/fd/{new}")
            if self.descriptions:
                status = self.descriptions[0].status
                os.fchmod(new, stat.S_IMODE(status.st_mode))
                os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
            if self._seals:
                fcntl.fcntl(new, _F_ADD_SEALS, self._seals)
        self._restore_places_and_locks()

    def _create(self) -> int:
        """Make an empty file that counts against the same limit as the old one: the disk's, or the memory's."""
        if self._inode[0] == storage_device():
            return os.open(HOME, _O_TMPFILE | os.O_RDWR, 0o600)
        return linux.memfd_create(self._link.removeprefix("/memfd:").removesuffix(DELETED), _MFD_ALLOW_SEALING)


class UncopiedFile(_File, Shared):
    """A file without a name that is not copied. It is as it was only if nothing can have written to it."""

    def __init__(self, descriptions: list[Description], mappings: list[Mapping]) -> None:
        super().__init__(descriptions, mappings)
        self.inodes = {self._inode}
        # A write in the same tick as the last one would leave the time as it is.
        if descriptions and time.time() - descriptions[0].status.st_ctime < 2 * _TICK_S:
            time.sleep(_TICK_S)

    def release(self) -> None:
        """Hold on to it."""

    def forget_closed(self, reserved: Container[int]) -> None:
        Shared.forget_closed(self, reserved)

    def is_mapped_by(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            return any(one.inode in self.inodes for one in list_mappings(pid))
        return False

    def let_go(self) -> None:
        super().let_go()
        for mapping in set(self.mappings).intersection(list_mappings()):
            mapping.reserve()

    def restore(self) -> None:
        super().restore()
        self._restore_places_and_locks()
        is_unchanged = [
            os.fstat(one.number).st_ctime_ns == one.status.st_ctime_ns for one in self.descriptions if one.numbers
        ]
        if not any(is_unchanged) or any(one.can_write for one in self.mappings):
            why = "System V memory" if _SYSTEM_V.match(self._link) else f"over {MAX_COPIED_BYTES >> 20} MiB"
            raise Lost(f"{why} is not copied, so later writes were not undone")


class PrivateMapping(Kept):
    """A copy-on-write mapping. Truncating its file discards what was written to it, even in a frozen copy."""

    def __init__(self, mapping: Mapping) -> None:
        super().__init__([])
        self._mapping, self._written = mapping, mapping.written_kilobytes()

    @property
    def name(self) -> str:
        return f"the changes to the private mapping of `{self._mapping.path.removesuffix(DELETED)}`"

    def restore(self) -> None:
        if self._mapping.written_kilobytes() < self._written:
            raise Lost("the file was truncated since")


def _open_as_owner(path: str, flags: int) -> int:
    """Open a file even if its mode no longer allows what an earlier descriptor could do."""
    try:
        return os.open(path, flags)
    except PermissionError:
        mode = stat.S_IMODE(os.stat(path).st_mode)
        os.chmod(path, mode | stat.S_IRUSR | stat.S_IWUSR)
        try:
            return os.open(path, flags)
        finally:
            os.chmod(path, mode)


def _is_read_only(one: Description) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.fstatvfs(one.number).f_flag & os.ST_RDONLY)
    return False


def _without_private_pages(mappings: list[Mapping]) -> list[Mapping]:
    """Leave out private mappings that may differ from their file, as a library's do. Arrow's are only for reading."""
    is_plain = all(one.is_shared or one.permissions == "r--p" for one in mappings)
    return [one for one in mappings if one.is_shared or is_plain]


def _find_name(descriptions: list[Description], mappings: list[Mapping]) -> str | None:
    """Return a path to a file, if it still has one in the folder in which it was opened."""
    link, inode = descriptions[0].link if descriptions else mappings[0].path, (descriptions or mappings)[0].inode
    if link.startswith("/proc/"):
        return link
    with contextlib.suppress(OSError):
        if inode_of(os.lstat(link)) == inode:
            return link
    # `sem_open` maps a file, links it to its lasting name, and deletes the first.
    if descriptions[0].status.st_nlink if descriptions else link.startswith("/dev/shm/sem."):
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(link)) as entries:
            return next((entry.path for entry in entries if entry.inode() == inode[1]), None)
    return None


def _used_bytes(descriptions: list[Description], mappings: list[Mapping]) -> int:
    if descriptions:
        return descriptions[0].status.st_blocks * 512
    return sum(len(part) for one in mappings for part in one.used_ranges())


def _data_ranges(descriptor: int) -> list[range]:
    ranges, end = [], 0
    try:
        while True:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
            ranges.append(range(start, end))
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    return ranges


def _chunks(ranges: list[range]) -> list[range]:
    return [part[at : at + _CHUNK_BYTES] for part in ranges for at in range(0, len(part), _CHUNK_BYTES)]


def _take_lock(number: int, kind: str, access: str, first: str, last: str) -> None:
    try:
        if kind == "FLOCK":
            fcntl.flock(number, (fcntl.LOCK_SH if access == "READ" else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        else:
            length = 0 if last == "EOF" else int(last) - int(first) + 1
            lock = (fcntl.F_RDLCK if access == "READ" else fcntl.F_WRLCK, os.SEEK_SET, int(first), length, 0)
            fcntl.fcntl(number, fcntl.F_SETLK if kind == "POSIX" else _F_OFD_SETLK, struct.pack("hhqqi4x", *lock))
    except BlockingIOError:
        raise Lost("another process has taken its lock") from None
