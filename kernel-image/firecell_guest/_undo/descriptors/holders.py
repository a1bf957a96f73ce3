"""What cannot be made anew, and so stays shared with the living kernel for as long as that uses it."""

import contextlib
import os
import termios

from firecell_guest._system import procfs
from firecell_guest._undo.descriptors.table import Description, Kept, Lost, inode_of, queued_bytes, read_text

# Polls are counted, and not seconds, which also pass while a sandbox is paused.
_POLLS_UNUSED = 5
# A busy kernel may be writing the traceback of an atomic cell whose `with` block has just closed the thing.
_WEIGHT_OF_A_BUSY_POLL = 0.1


class Shared(Kept):
    """Something that the frozen copy holds until no living process uses it, and that is lost from then on."""

    def __init__(self, descriptions: list[Description]) -> None:
        super().__init__(descriptions)
        self.is_gone = False
        self.polls_unused = 0.0
        self.inodes = {one.inode for one in descriptions}

    def is_open_as(self, pid: int, number: str) -> bool:
        with contextlib.suppress(OSError):
            return inode_of(os.stat(f"/proc/{pid}/fd/{number}")) in self.inodes
        return False

    def is_mapped_by(self, pid: int) -> bool:
        return False

    def let_go(self) -> None:
        self.is_gone = True
        for one in self.descriptions:
            one.forget_closed()
            one.reserve()

    def restore(self) -> None:
        if self.is_gone:
            raise Lost("it was closed since")
        super().restore()


class Terminal(Shared):
    """One side of a pseudo-terminal."""

    def __init__(self, descriptions: list[Description]) -> None:
        super().__init__(descriptions)
        (self._side,) = descriptions
        self._index = self._side.fact("tty-index")
        self._settings = None
        # A terminal that has hung up has neither.
        with contextlib.suppress(OSError, termios.error):
            self._unread = queued_bytes(self._side.number)
            self._settings = termios.tcgetattr(self._side.number)

    @property
    def name(self) -> str:
        return f"the terminal `{f'/dev/pts/{self._index}' if self._index else self._side.link}`"

    def is_open_as(self, pid: int, number: str) -> bool:
        with contextlib.suppress(OSError):
            # All master sides have one inode.
            return super().is_open_as(pid, number) and (
                not self._index or f"tty-index:\t{self._index}\n" in read_text(f"/proc/{pid}/fdinfo/{number}")
            )
        return False

    def restore(self) -> None:
        super().restore()
        if self._settings and self._side.numbers:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._side.number, termios.TCSANOW, self._settings)
            if queued_bytes(self._side.number) != self._unread:
                raise Lost("its unread text has changed")


class Holders:
    """Finds out which shared things the living processes still use. Frozen copies are hidden, so do not count."""

    def __init__(self, watched: list[Shared]) -> None:
        self.watched = watched
        # A process and a number for each, which spare most polls a search.
        self._last_seen: dict[Shared, tuple[int, str]] = {}

    def poll(self) -> None:
        tables = None
        for shared in self.watched:
            if (place := self._last_seen.get(shared)) and shared.is_open_as(*place):
                shared.polls_unused = 0
                continue
            tables = _living_tables() if tables is None else tables
            # With nothing alive the kernel has died, and a rollback may be about to need all this.
            if not tables or self._find(shared, tables):
                shared.polls_unused = 0
                continue
            is_busy = any(procfs.stat_fields(pid)[:1] == [b"R"] for pid in tables)
            shared.polls_unused += _WEIGHT_OF_A_BUSY_POLL if is_busy else 1
            if shared.polls_unused >= _POLLS_UNUSED:
                shared.let_go()
        self.watched = [shared for shared in self.watched if not shared.is_gone]

    def _find(self, shared: Shared, tables: dict[int, list[str]]) -> bool:
        for pid, numbers in tables.items():
            # A descriptor most often has the same number in the living kernel.
            likely = [str(one.number) for one in shared.descriptions]
            for number in likely + numbers:
                if shared.is_open_as(pid, number):
                    self._last_seen[shared] = pid, number
                    return True
        return any(map(shared.is_mapped_by, tables))


def _living_tables() -> dict[int, list[str]]:
    tables = {}
    for pid in procfs.other_pids():
        with contextlib.suppress(OSError):
            if numbers := os.listdir(f"/proc/{pid}/fd"):
                tables[pid] = numbers
    return tables
