"""Watching a frozen machine while it has no gateway. A process can set a timer to send it SIGCONT."""

import contextlib
import os
import signal

from firecell_guest._system import linux, procfs

# The first look counts as a run, and an honest process can be slow to stop, or be killed.
_MAX_RUNS = 3


class FrozenWatch:
    def __init__(self) -> None:
        self._cpu_times: set[tuple[int, ...]] = set()
        self._runs = 0

    def keeps_running(self, proc: int) -> bool:
        """Stop the processes in this /proc again if any has run, and return whether that has happened too often."""
        folder, before = f"/proc/self/fd/{proc}", self._cpu_times
        with contextlib.suppress(OSError):
            self._cpu_times = {
                (pid, *map(int, procfs.stat_fields(pid, folder)[procfs.CPU_TICKS])) for pid in procfs.pids(folder)
            }
        if not self._cpu_times <= before:
            self._runs += 1
            for pid, *_ in sorted(self._cpu_times):
                _stop(f"{folder}/{pid}")
        return self._runs > _MAX_RUNS


def _stop(process_folder: str) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        opened.callback(os.close, handle := os.open(process_folder, os.O_RDONLY))
        linux.pidfd_send_signal(handle, signal.SIGSTOP)
