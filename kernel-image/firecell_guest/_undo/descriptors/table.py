"""The table of descriptors: what each number refers to, and how to reserve it and fill it again."""

import contextlib
import fcntl
import itertools
import os
import re
import select
import stat
import struct
import termios
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import TypeVar

DELETED = " (deleted)"

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "file", stat.S_IFIFO: "pipe", stat.S_IFSOCK: "socket"}
_READ_BYTES = 2**16


class Lost(Exception):
    """Something did not come back as it was. The message says why."""


class Description:
    """An open file description, with the numbers that refer to it."""

    def __init__(self, number: int) -> None:
        self.status = os.fstat(number)
        self.link = os.readlink(f"/proc/self/fd/{number}")
        if self.link.startswith(own_folder := f"/proc/{os.getpid()}/"):
            self.link = self.link.replace(own_folder, "/proc/self/", 1)
        self.info = read_text(f"/proc/self/fdinfo/{number}")
        self.place = int(self.fact("pos"))
        self.flags = fcntl.fcntl(number, fcntl.F_GETFL)
        # Each with whether a new program inherits it.
        self.numbers = {number: os.get_inheritable(number)}
        self.number = number
        self.inode = self._inode_held = inode_of(self.status)

    @property
    def kind(self) -> str:
        if self.link.startswith("anon_inode:"):
            return self.link.removeprefix("anon_inode:").strip("[]")
        if self.flags & os.O_PATH:
            return "file"
        if self.link.startswith("/dev/pts/"):
            return "terminal"
        return _KINDS.get(stat.S_IFMT(self.status.st_mode), "device")

    @property
    def access(self) -> int:
        return self.flags & os.O_ACCMODE

    def fact(self, name: str, default: str = "") -> str:
        """Return a field of fdinfo."""
        found = re.search(rf"^{name}:\s*(.*)", self.info, re.MULTILINE)
        return found[1] if found else default

    def is_at(self, number: int) -> bool:
        """Say whether a number still holds what this process last put there."""
        with contextlib.suppress(OSError):
            return inode_of(os.fstat(number)) == self._inode_held
        return False

    def reserve(self, path: str = os.devnull) -> None:
        """Close the description, and hold its numbers with one that can be neither read nor written."""
        with closing(os.open(path, os.O_PATH)) as placeholder:
            self._point_at(placeholder)

    def fill(self, new: int) -> None:
        """Give the numbers and the flags to a new description, and close the descriptor that it came with."""
        with closing(new):
            self._point_at(new)
        self.restore_flags()

    def _point_at(self, source: int) -> None:
        for number, is_inheritable in self.numbers.items():
            os.dup2(source, number, is_inheritable)
        self._inode_held = inode_of(os.fstat(source))

    def restore_flags(self) -> None:
        if self.numbers and not self.flags & os.O_PATH:
            fcntl.fcntl(self.number, fcntl.F_SETFL, self.flags)

    def forget_closed(self) -> None:
        """Leave alone from now on each number that a finalizer has closed, since another may have it."""
        self.numbers = {number: flag for number, flag in self.numbers.items() if self.is_at(number)}
        self.number = next(iter(self.numbers), -1)


class Kept:
    """Something that the frozen copy keeps. As it stands, this suits what has no state and harms nobody if shared."""

    def __init__(self, descriptions: list[Description]) -> None:
        self.descriptions = descriptions

    @property
    def name(self) -> str:
        """The start of a loss's phrase."""
        return f"the descriptor {self.descriptions[0].number}, `{self.descriptions[0].link}`"

    def release(self) -> None:
        """Let go of what would disturb the living kernel."""

    def forget_closed(self, reserved: Container[int]) -> None:
        """Leave out what a finalizer has closed or unmapped. `reserved` has the addresses that are still held."""
        for one in self.descriptions:
            one.forget_closed()

    def restore(self) -> None:
        """Bring it back, or raise Lost or OSError."""
        for one in self.descriptions:
            one.restore_flags()


class Remade(Kept):
    """Something that the frozen copy closes, and later makes anew."""

    def release(self) -> None:
        for one in self.descriptions:
            one.reserve()


class Unkept(Remade):
    """Something that could not be examined."""

    def __init__(self, descriptions: list[Description], reason: str) -> None:
        super().__init__(descriptions)
        self._reason = reason

    @property
    def name(self) -> str:
        return super().name if self.descriptions else "a shared mapping"

    def restore(self) -> None:
        raise Lost(self._reason)


# Descriptions that belong together, and what examines them.
Plan = Iterator[tuple[list[Description], Callable[[], Kept]]]


def describe_all(own: Collection[int], known: Iterable[Description] = ()) -> list[Description]:
    """Describe each descriptor that is not among `own`. A `known` description stands while its number is unchanged."""
    found = {one.number: one for one in known if one.is_at(one.number)}
    for number in set(map(int, os.listdir("/proc/self/fd"))).difference(own, found):
        # The listing's own descriptor is closed by now, and a thread may close any other.
        with contextlib.suppress(OSError):
            found[number] = Description(number)
    return [found[number] for number in sorted(found)]


def join_duplicates(descriptions: list[Description]) -> list[Description]:
    """Merge those that `dup` made from one another."""
    groups = grouped(descriptions, lambda one: (one.inode, one.link, one.flags)).values()
    return [
        one for alike in groups for one in (_join(alike) if alike[1:] and not alike[0].flags & os.O_PATH else alike)
    ]


def _join(alike: list[Description]) -> list[Description]:
    """Mark each in turn with a flag that means nothing to it. One that is marked already is a duplicate."""
    marked = alike[0].flags ^ (os.O_NONBLOCK if alike[0].kind == "file" else os.O_APPEND)
    distinct: list[Description] = []

    def is_marked(one: Description) -> bool:
        return fcntl.fcntl(one.number, fcntl.F_GETFL) == marked

    for one in alike:
        original = None
        if is_marked(one):
            one.restore_flags()
            original = next(itertools.filterfalse(is_marked, reversed(distinct)), None)
        if original:
            original.numbers |= one.numbers
        else:
            distinct.append(one)
        fcntl.fcntl(one.number, fcntl.F_SETFL, marked)
    for one in distinct:
        one.restore_flags()
    return distinct


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def inode_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    # Not with `open`, which a cell may have replaced.
    with closing(os.open(path, os.O_RDONLY)) as descriptor:
        return os.fsdecode(b"".join(iter(lambda: os.read(descriptor, _READ_BYTES), b"")))


def queued_bytes(number: int, request: int = termios.FIONREAD) -> int:
    """Count the bytes that wait to be read, or with TIOCOUTQ to be sent."""
    count: int = struct.unpack("i", fcntl.ioctl(number, request, bytes(4)))[0]
    return count


def readiness(number: int) -> int:
    """Return the events of poll(2) that a descriptor has now."""
    watch = select.poll()
    watch.register(number, select.POLLIN | select.POLLRDHUP)
    return sum(events for _, events in watch.poll(0))
