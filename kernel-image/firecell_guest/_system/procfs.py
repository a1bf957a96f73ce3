"""Listing, inspecting and signalling processes, any of which may end at any moment."""

import contextlib
import os
from collections.abc import Iterator

# Places in the result of `stat_fields`. The times include those of reaped children.
PARENT, SESSION, THREADS, RESIDENT_PAGES = 1, 3, 17, 21
CPU_TICKS = slice(11, 15)
# Out-of-memory scores, in thousandths of the limit: the highest, and a kernel's while a fork of it must go first.
FIRST_TO_GO, BEHIND_FORKS = 1000, 20

_MAX_STAT_BYTES = 2048
_FLAGS, _PF_KTHREAD = 6, 0x200000


def pids(folder: str = "/proc") -> list[int]:
    """List the processes, or with `/proc/PID/task` the threads of one."""
    return [int(name) for name in os.listdir(folder) if name.isdecimal()]


def other_pids() -> list[int]:
    own = os.getpid()
    return [pid for pid in pids() if pid != own]


def stat_fields(pid: int, folder: str = "/proc") -> list[bytes]:
    """Return the fields of `stat` that follow the command's name, or none if it is gone or is Linux's own."""
    with contextlib.suppress(OSError), open(f"{folder}/{pid}/stat", "rb", buffering=0) as stat:
        # The name, which the process chooses, can hold brackets and spaces.
        fields = stat.read(_MAX_STAT_BYTES).rpartition(b")")[2].split()
        return [] if fields[_FLAGS:] and int(fields[_FLAGS]) & _PF_KTHREAD else fields
    return []


def session_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(pid)
    return None


def send_signal(pid: int, number: int) -> None:
    """Signal a process, unless it is gone or out of reach."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def command_line(pid: int, max_bytes: int) -> list[str]:
    """Return a process's command line, which is empty once it has ended."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        if line := file.read(max_bytes):
            return line.removesuffix(b"\0").decode(errors="replace").split("\0")
    return []


def anonymous_bytes(pid: int) -> int:
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
        _, resident, of_files, *_ = statm.read().split()
    return (int(resident) - int(of_files)) * os.sysconf("SC_PAGE_SIZE")


def oom_score(pid: int | str = "self") -> int:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "rb", buffering=0) as file:
        return int(file.read())
    return 0


def set_oom_score(score: int, pid: int | str = "self") -> None:
    """Set how soon Linux ends a process for memory, unless it is gone or hidden."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"%d" % score)


@contextlib.contextmanager
def sparing_others() -> Iterator[None]:
    """Lower the out-of-memory score of every process, so that one started meanwhile is killed before any of them."""
    scores = {pid: score for pid in pids() if (score := oom_score(pid)) > BEHIND_FORKS}
    try:
        for pid in scores:
            set_oom_score(BEHIND_FORKS, pid)
        yield
    finally:
        for pid, score in scores.items():
            set_oom_score(score, pid)
