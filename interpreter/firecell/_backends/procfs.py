"""A sandbox's own /proc, read from the host through a descriptor. Any process in it may be gone at any moment."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import NamedTuple

from firecell._backends.supervision.pidfds import signal_process

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")
# Positions in /proc/PID/stat, counted from the field after the command's name.
_CPU_FIELDS = slice(11, 15)
_RESIDENT_FIELD = 21


class ProcessStat(NamedTuple):
    pid: str
    cpu_ms: float
    resident_bytes: int


class ProcessState(NamedTuple):
    """`letter` is the state of its first thread, as `ps` shows it. A `parent` outside the sandbox is 0."""

    letter: bytes
    parent: int
    cpu_ms: float

    @property
    def is_stopped(self) -> bool:
        return self.letter in b"Tt"

    @property
    def has_ended(self) -> bool:
        return self.letter in b"ZX"

    @property
    def is_still(self) -> bool:
        return self.is_stopped or self.has_ended

    @property
    def is_blocked(self) -> bool:
        return self.letter == b"D"


def cpu_ms(status: bytes) -> float:
    """Return the CPU time in a /proc/PID/stat, including that of the children that were waited for."""
    return sum(map(int, _fields(status)[_CPU_FIELDS])) * _TICK_MS


def _fields(status: bytes) -> list[bytes]:
    # The name, which the process chooses, can hold brackets and spaces.
    return status.rpartition(b")")[2].split()


class ProcFs:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def duplicate(self) -> "ProcFs":
        return ProcFs(os.dup(self._descriptor))

    def close(self) -> None:
        os.close(self._descriptor)

    def processes(self) -> list[ProcessStat]:
        return [
            ProcessStat(pid, cpu_ms(status), int(_fields(status)[_RESIDENT_FIELD]) * _PAGE_BYTES)
            for pid, status in self._statuses()
        ]

    def states(self) -> dict[int, ProcessState]:
        return {
            int(pid): ProcessState((fields := _fields(status))[0], int(fields[1]), cpu_ms(status))
            for pid, status in self._statuses()
        }

    def share_bytes(self, process: ProcessStat) -> int:
        """Return resident memory, with each shared page divided among its users, less the files that Linux can drop."""
        share = self._kilobyte_fields(f"{process.pid}/smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:")
        return share or self._kilobyte_fields(f"{process.pid}/status", b"RssAnon:", b"RssShmem:")

    def oom_score_adj(self, process: ProcessStat) -> int:
        return int(self._read(f"{process.pid}/oom_score_adj") or 0)

    def peak_bytes(self, process: ProcessStat) -> int:
        return self._kilobyte_fields(f"{process.pid}/status", b"VmHWM:")

    def reset_peak(self, process: ProcessStat) -> None:
        with contextlib.suppress(OSError), self._open(f"{process.pid}/clear_refs", os.O_WRONLY) as file:
            os.write(file, b"5")

    def kill(self, process: ProcessStat) -> None:
        self.send_signal(process.pid, signal.SIGKILL)

    def send_signal(self, pid: str, number: signal.Signals) -> None:
        with contextlib.suppress(OSError), self._open(pid, os.O_RDONLY) as handle:
            signal_process(handle, number)

    def _statuses(self) -> Iterator[tuple[str, bytes]]:
        with contextlib.suppress(OSError):
            for pid in filter(str.isdigit, os.listdir(self._descriptor)):
                if status := self._read(f"{pid}/stat"):
                    yield pid, status

    def _kilobyte_fields(self, path: str, *labels: bytes) -> int:
        return sum(int(line.split()[1]) * 1024 for line in self._read(path).split(b"\n") if line.startswith(labels))

    def _read(self, path: str) -> bytes:
        with contextlib.suppress(OSError), self._open(path, os.O_RDONLY) as file:
            return os.read(file, 8192)
        return b""

    @contextlib.contextmanager
    def _open(self, path: str, flags: int) -> Iterator[int]:
        descriptor = os.open(path, flags, dir_fd=self._descriptor)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
