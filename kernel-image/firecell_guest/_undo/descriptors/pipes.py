"""Pipes and FIFOs. The frozen copy closes them, so that a reader meets the end when the living kernel closes one."""

import fcntl
import os
from functools import partial

from firecell_guest._system import linux
from firecell_guest._undo.descriptors.table import Description, Plan, Remade, closing, grouped, queued_bytes

_F_SETPIPE_SZ, _F_GETPIPE_SZ = 1031, 1032


def plan(descriptions: list[Description]) -> Plan:
    for ends in grouped(descriptions, lambda one: one.inode).values():
        yield ends, partial(Pipe, ends)


class Pipe(Remade):
    """The kernel's ends of one pipe, with its unread data. Ends that other processes held come back closed."""

    def __init__(self, descriptions: list[Description]) -> None:
        super().__init__(descriptions)
        first = descriptions[0]
        self._path = first.link if first.link.startswith("/") and first.status.st_nlink else None
        self._capacity = fcntl.fcntl(first.number, _F_GETPIPE_SZ)
        readers = [one.number for one in descriptions if one.access != os.O_WRONLY]
        self._unread = self._peek(readers[0]) if readers and queued_bytes(readers[0]) else b""

    @property
    def name(self) -> str:
        return f"the pipe `{self._path or self.descriptions[0].link}`"

    def restore(self) -> None:
        # While this is open for both reading and writing, opening an end never waits.
        with closing(self._open_both_ways()) as pipe:
            os.write(pipe, self._unread)
            for one in self.descriptions:
                one.fill(os.open(f"/proc/self/fd/{pipe}", one.access))

    def _peek(self, reader: int) -> bytes:
        with closing(self._open_both_ways(is_scratch=True)) as copy:
            return os.read(copy, linux.tee(reader, copy, self._capacity))

    def _open_both_ways(self, is_scratch: bool = False) -> int:
        flags = os.O_RDWR | os.O_NONBLOCK
        if self._path and not is_scratch:
            pipe = os.open(self._path, flags)
        else:
            reader, writer = os.pipe()
            with closing(reader), closing(writer):
                pipe = os.open(f"/proc/self/fd/{reader}", flags)
        fcntl.fcntl(pipe, _F_SETPIPE_SZ, self._capacity)
        return pipe
