"""A gVisor sandbox's use of CPU and memory, as the host sees it."""

import asyncio
import contextlib
import os

from firecell._backends.base import Measurement
from firecell._backends.cgroups import Cgroup
from firecell._backends.procfs import ProcFs

_INTERVAL_S = 0.01
# gVisor returns freed memory to the host in the background. That is over once this many samples show no new low.
_RELEASE_SAMPLES = 10
_MEMORY_FILE = "/memfd:runsc-memory"


class GvisorMeter:
    def __init__(self, proc: int, group: Cgroup | None, release: contextlib.ExitStack) -> None:
        """Measure the sandbox whose runsc's namespace has the /proc `proc`."""
        self._proc = proc
        self._kills = group and group.counter(release, *group.kill_counter)
        self._cpu = group and group.counter(release, *group.cpu_counter)
        self._ms_per_count = group.ns_per_count / 1e6 if group else 0
        self._memory_files: list[str] = []
        self._cpu_at_begin_ms = 0.0
        # The peak is the sum of these. The baseline sinks while the last cell's memory is still being released.
        self._baseline_bytes = self._growth_bytes = 0
        self._release_samples_left = 0
        self._timer: asyncio.TimerHandle | None = None
        release.callback(self._stop_polling)

    def begin(self) -> None:
        self._cpu_at_begin_ms = self._cpu_ms()
        self._memory_files = self._memory_files or self._find_memory_files()
        self._baseline_bytes, self._growth_bytes = self._used_bytes() or 0, 0
        self._release_samples_left = _RELEASE_SAMPLES
        self._poll_later()

    def end(self) -> Measurement:
        self._poll()
        self._stop_polling()
        peak_bytes = self._baseline_bytes + self._growth_bytes
        return Measurement(max(0, self._cpu_ms() - self._cpu_at_begin_ms), peak_bytes or None)

    def memory_kills(self) -> int:
        return self._kills() if self._kills else 0

    def _cpu_ms(self) -> float:
        if self._cpu:
            return self._cpu() * self._ms_per_count
        return sum(process.cpu_ms for process in ProcFs(self._proc).processes())

    def _used_bytes(self) -> int | None:
        with contextlib.suppress(OSError):
            return 512 * sum(os.stat(path, dir_fd=self._proc).st_blocks for path in self._memory_files)
        return None

    def _poll(self) -> None:
        self._poll_later()
        if (used_bytes := self._used_bytes()) is None:
            return
        if self._release_samples_left > 0 and used_bytes < self._baseline_bytes:
            self._baseline_bytes, self._release_samples_left = used_bytes, _RELEASE_SAMPLES
        else:
            self._release_samples_left -= 1
        self._growth_bytes = max(self._growth_bytes, used_bytes - self._baseline_bytes)

    def _poll_later(self) -> None:
        self._stop_polling()
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL_S, self._poll)

    def _stop_polling(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _find_memory_files(self) -> list[str]:
        """Find the files in which gVisor keeps the guest's memory. A cgroup's peak would count the page cache too."""
        found = {}
        with contextlib.suppress(OSError):
            # gVisor's kernel is the first process that runsc starts.
            pid = min((int(name) for name in os.listdir(self._proc) if name.isdecimal() and name != "1"), default=1)
            for number in os.listdir(f"/proc/self/fd/{self._proc}/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(path := f"{pid}/fd/{number}", dir_fd=self._proc).startswith(_MEMORY_FILE):
                        found[os.stat(path, dir_fd=self._proc).st_ino] = path
        return list(found.values())
