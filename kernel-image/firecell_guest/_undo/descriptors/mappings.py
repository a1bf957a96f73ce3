"""Mappings of files that can change: the sandbox's own, and those that stand behind anonymous shared memory."""

import ctypes
import errno
import functools
import mmap
import os
import re
from typing import NamedTuple

from firecell_guest._system import linux
from firecell_guest._system.shared_mappings import shared_inodes
from firecell_guest._undo.descriptors.table import closing, read_text
from firecell_guest._wire.layout import HOME

_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
_PLACEHOLDER = "firecell-reserved"
_MAP_NORESERVE = 0x4000


class Mapping(NamedTuple):
    """A line of /proc/PID/maps."""

    start: int
    length: int
    permissions: str
    offset: int
    inode: tuple[int, int]
    path: str

    @property
    def is_shared(self) -> bool:
        return self.permissions.endswith("s")

    @property
    def can_write(self) -> bool:
        return "w" in self.permissions

    def fill(self, descriptor: int) -> None:
        protection = sum(_PROTECTIONS.get(letter, 0) for letter in self.permissions)
        flags = mmap.MAP_SHARED if self.is_shared else mmap.MAP_PRIVATE
        linux.map_at(self.start, self.length, protection, flags, descriptor, self.offset)

    def reserve(self) -> None:
        """Unmap the file, and hold the addresses with zeros, which can be touched without harm."""
        with closing(linux.memfd_create(_PLACEHOLDER)) as zeros:
            os.ftruncate(zeros, self.length)
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            linux.map_at(self.start, self.length, protection, mmap.MAP_PRIVATE | _MAP_NORESERVE, zeros, 0)

    def used_ranges(self) -> list[range]:
        """Return the parts of the file that may hold data. Reading any other would allocate it."""
        # A page that is swapped out looks like one that was never used.
        if re.search(r"^SwapTotal:\s*[1-9]", read_text("/proc/meminfo"), re.MULTILINE):
            return [range(self.offset, self.offset + self.length)]
        runs = re.finditer(rb"[^\0]+", linux.mincore(self.start, self.length // mmap.PAGESIZE))
        return [range(*(self.offset + page * mmap.PAGESIZE for page in run.span())) for run in runs]

    def written_kilobytes(self) -> int:
        """Return how much of a private mapping is this process's own, and no longer the file's."""
        entry = read_text("/proc/self/smaps").partition(f"\n{self.start:08x}-")[2].partition("\nVmFlags:")[0]
        return sum(map(int, re.findall(r"^(?:Anonymous|Swap): +(\d+)", entry, re.MULTILINE)))

    def read(self, part: range) -> bytes:
        """Read a part of the file, as far as the file goes."""
        address = self.start + part.start - self.offset
        if "r" not in self.permissions:
            linux.mprotect(address, len(part), mmap.PROT_READ)
        # Past the end of the file a system call fails, where a plain read would raise SIGBUS.
        with closing(linux.memfd_create("copy")) as copy:
            try:
                return os.pread(copy, os.write(copy, (ctypes.c_char * len(part)).from_address(address)), 0)
            except OSError as error:
                if error.errno != errno.EFAULT:
                    raise
                return b""


@functools.cache
def storage_device() -> int:
    return os.stat(HOME).st_dev


@functools.cache
def _changing_devices() -> tuple[int, int]:
    with closing(linux.memfd_create("probe")) as probe:
        return storage_device(), os.fstat(probe).st_dev


def has_shared() -> bool:
    """Say whether this process has a shared mapping of a file that can change."""
    with closing(os.open("/proc/self/maps", os.O_RDONLY)) as maps:
        if (inodes := shared_inodes(maps)) is None:
            return any(mapping.is_shared for mapping in list_mappings())
    return any(device in _changing_devices() for device, _ in inodes)


def list_mappings(process: int | str = "self") -> list[Mapping]:
    """List a process's mappings of files that can change."""
    text, found = read_text(f"/proc/{process}/maps"), []
    for device in _changing_devices():
        # Searching for the device is much quicker than splitting every line.
        for match in re.finditer(rf" {os.major(device):02x}:{os.minor(device):02x} (\d+) +(.*)", text):
            addresses, permissions, offset = text[text.rfind("\n", 0, match.start()) + 1 : match.start()].split()
            start, end = (int(address, 16) for address in addresses.split("-"))
            inode, path = (device, int(match[1])), match[2].replace("\\012", "\n")
            found.append(Mapping(start, end - start, permissions, int(offset, 16), inode, path))
    return found


def reserved_starts() -> set[int]:
    """Return the addresses that `Mapping.reserve` holds, and that no finalizer has unmapped since."""
    return {mapping.start for mapping in list_mappings() if mapping.path.startswith(f"/memfd:{_PLACEHOLDER} ")}
