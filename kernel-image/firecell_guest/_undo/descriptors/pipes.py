"""Pipes and FIFOs. The frozen copy closes them, so that a reader meets the end when the living kernel closes one."""

import contextlib
import fcntl
import os
from collections.abc import Collection
from functools import partial

from firecell_guest._system import linux
from firecell_guest._undo.descriptors.table import (
    Description,
    Plan,
    Remade,
    closing,
    grouped,
    inode_of,
    queued_bytes,
)

_F_SETPIPE_SZ, _F_GETPIPE_SZ = 1031, 1032


def plan(descriptions: list[Description], own: Collection[int]) -> Plan:
    if not descriptions:
        return
    outputs = {}
    # Lower numbers win. The others are for a cell that has pointed 1 or 2 elsewhere, and kept a duplicate.
    for number in sorted(own, reverse=True):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                outputs[inode_of(os.fstat(number))] = number
    for inode, ends in grouped(descriptions, lambda one: one.inode).items():
        is_output = inode in outputs and all(end.access == os.O_WRONLY for end in ends)
        yield ends, partial(Output, ends, outputs[inode]) if is_output else partial(Pipe, ends)


class Output(Remade):
    """A duplicate of the kernel's stdout or stderr."""

    def __init__(self, descriptions: list[Description], source: int) -> None:
        super().__init__(descriptions)
        self._source = source

    def restore(self) -> None:
        for one in self.descriptions:
            one.point_at(self._source)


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
