"""A sandbox's use of CPU and memory, as its cgroup counts it."""

import asyncio
import contextlib
import os

from firecell._backends.base import Measurement
from firecell._backends.cgroups import Cgroup, unless_removed

_INTERVAL_S = 0.01


class CgroupMeter:
    def __init__(self, group: Cgroup, release: contextlib.ExitStack) -> None:
        self._group = group
        self._kills = group.counter(release, *group.kill_counter)
        self._cpu = group.counter(release, *group.cpu_counter)
        self._ms_per_count = group.ns_per_count / 1e6
        self._cpu_at_begin = 0
        self._peak: _KernelPeak | _SampledPeak
        try:
            self._peak = _KernelPeak(group, release)
        except OSError:
            self._peak = _SampledPeak(group, release)

    def begin(self) -> None:
        self._peak.begin()
        self._cpu_at_begin = self._cpu()

    def end(self) -> Measurement:
        return Measurement((self._cpu() - self._cpu_at_begin) * self._ms_per_count, self._peak.end())

    def memory_kills(self) -> int:
        return self._kills()

    async def free_bytes(self) -> int:
        return self._group.free_bytes()


class _KernelPeak:
    """The peak that Linux keeps, reset for each cell."""

    def __init__(self, group: Cgroup, release: contextlib.ExitStack) -> None:
        # In version 2, a reset holds only for the descriptor that it was written to.
        self._file = release.enter_context(group.file(group.peak_file).open("r+b", buffering=0)).fileno()
        self.begin()

    def begin(self) -> None:
        with unless_removed():
            os.pwrite(self._file, b"0", 0)

    def end(self) -> int:
        with unless_removed():
            return int(os.pread(self._file, 32, 0))
        return 0


class _SampledPeak:
    """A peak from samples, since version 2 cannot reset its own before Linux 6.12."""

    def __init__(self, group: Cgroup, release: contextlib.ExitStack) -> None:
        self._usage = group.counter(release, group.usage_file)
        self._peak_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        release.callback(self._stop)

    def begin(self) -> None:
        self._stop()
        self._peak_bytes = 0
        self._sample()

    def end(self) -> int:
        self._stop()
        return max(self._peak_bytes, self._usage())

    def _sample(self) -> None:
        self._peak_bytes = max(self._peak_bytes, self._usage())
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL_S, self._sample)

    def _stop(self) -> None:
        if self._timer:
            self._timer.cancel()
