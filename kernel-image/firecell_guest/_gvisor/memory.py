"""An out-of-memory killer that ends the largest process. gVisor has none, and the host's would end the sandbox."""

import asyncio
import collections
import contextlib
import os
import signal
import time
from pathlib import Path

from firecell_guest._system import procfs
from firecell_guest._system.renderer_command import RENDERER_COMMAND

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# The next poll comes before the room that is left could be filled at this rate, so an idle sandbox seldom wakes.
_FILL_BYTES_PER_S = 2 * 2**30
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.02, 1.0
# gVisor frees a dead process's memory in its own time. Until then, only further growth calls for another kill.
_FREEING_S, _GROWTH_BYTES = 3.0, 64 * 2**20
_REMEMBERED_KILLS = 256


class MemoryGuard:
    def __init__(self) -> None:
        self.kills = 0
        self._ceiling_bytes = 0
        self._peak_bytes = 0
        self._killed: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_KILLS)
        self._freed_at = 0.0
        self._bytes_after_kill = 0

    def enforce(self, limit_bytes: int) -> None:
        """Start enforcing a limit. What is in use now, which is the warm interpreter, does not count."""
        self._ceiling_bytes = _used_bytes() + limit_bytes
        self._poll()

    def has_killed(self, pid: int) -> bool:
        was_killed = pid in self._killed
        self._killed.clear()
        return was_killed

    def take_peak(self) -> int:
        peak, self._peak_bytes = self._peak_bytes, 0
        return max(peak, _used_bytes())

    def _poll(self) -> None:
        used = _used_bytes()
        interval_s = min(max((self._ceiling_bytes - used) / _FILL_BYTES_PER_S, _MIN_INTERVAL_S), _MAX_INTERVAL_S)
        asyncio.get_running_loop().call_later(interval_s, self._poll)
        self._peak_bytes = max(self._peak_bytes, used)
        self._bytes_after_kill = min(self._bytes_after_kill, used)
        if used <= self._ceiling_bytes:
            self._freed_at = 0.0
        elif time.monotonic() >= self._freed_at or used > self._bytes_after_kill + _GROWTH_BYTES:
            self._kill_largest()
            self._freed_at, self._bytes_after_kill = time.monotonic() + _FREEING_S, _used_bytes()

    def _kill_largest(self) -> None:
        if pid := max(procfs.other_pids(), key=_rank, default=None):
            self.kills += 1
            self._killed.append(pid)
            procfs.send_signal(pid, signal.SIGKILL)


def _used_bytes() -> int:
    """Return the memory of processes and files together. /proc/meminfo would make gVisor scan every page."""
    return (os.sysconf("SC_PHYS_PAGES") - os.sysconf("SC_AVPHYS_PAGES")) * _PAGE_BYTES


def _rank(pid: int) -> tuple[bool, int]:
    """Rank a process for being killed. The loss of a chart's renderer costs only the reading of that chart."""
    return procfs.command_line(pid, _PAGE_BYTES) == RENDERER_COMMAND, _resident_pages(pid)


def _resident_pages(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1])
    return 0
