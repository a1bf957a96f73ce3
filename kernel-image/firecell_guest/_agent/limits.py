"""The limits that Linux holds for each kernel, which of a sandbox's limits a cell meets, and what the sandbox uses.

Linux counts neither refused forks nor refused writes, so those limits are sampled.
"""

import asyncio
import contextlib
import os
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._system import procfs
from firecell_guest._system.user import as_root
from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.layout import HOME

# A limit on processes counts threads, those of the agent and of an idle kernel included.
OWN_THREADS = 9

_INTERVAL_S = 0.05
# After each sample, rest this many times as long as it took.
_REST_FACTOR = 50
# A write can fail with a few pages left.
_FULL_BYTES = 2**16
# Linux counts CPU time in hundredths of a second, so a rate needs a span to be read over.
_USAGE_SPAN_S = 0.1


@dataclass
class ProcessLimits:
    """The limits of kernels and commands. A virtual machine has the defaults until woken, so one snapshot fits all."""

    processes: int = 32_768
    open_files: int = 65_536
    oom_score: int = procfs.FIRST_TO_GO

    def apply(self) -> None:
        """Set the limits on this process, a new kernel or command."""
        limits = {resource.RLIMIT_NPROC: self.processes + OWN_THREADS, resource.RLIMIT_NOFILE: self.open_files}
        for kind, limit in limits.items():
            _, ceiling = resource.getrlimit(kind)
            held = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
            resource.setrlimit(kind, (held, held))

    def update(self, request: dict[str, Any], kernel_pid: int | None) -> None:
        """Take the limits of a `wake` request, and set them on the kernel that is already running."""
        self.processes = request.get("processes", self.processes)
        self.open_files = request.get("open_files", self.open_files)
        if kernel_pid and "open_files" in request:
            with as_root(), contextlib.suppress(ProcessLookupError):
                if resource.prlimit(kernel_pid, resource.RLIMIT_NOFILE)[1] != self.open_files:
                    resource.prlimit(kernel_pid, resource.RLIMIT_NOFILE, (self.open_files, self.open_files))


class LimitMonitor:
    """A sampler of which limits one context's cell meets."""

    def __init__(self, limits: ProcessLimits, machine: VirtualMachine | None) -> None:
        self._limits = limits
        self._machine = machine
        self._kernel_pid = 0
        self._memory_kills = 0
        self._hit: set[str] = set()
        # Those that the last cell left at their limit, until they are seen below it. A cell that tidies up meets none.
        self._inherited: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, kernel_pid: int) -> None:
        self._kernel_pid, self._hit = kernel_pid, set()
        self._memory_kills = self._machine.memory_kills() if self._machine else 0
        self._sample_later(_INTERVAL_S)

    def end(self) -> list[str]:
        """Return the limits that were met since `begin`, or none if no cell has begun."""
        if self._timer is None:
            return []
        self._timer.cancel()
        self._timer = None
        now = set(self._at_their_limit())
        self._inherited = now - {"memory_mb"}
        return sorted(self._hit | now)

    def _sample(self) -> None:
        started = time.thread_time()
        now = set(self._at_their_limit())
        self._inherited &= now
        self._hit |= now - self._inherited
        self._sample_later(max(_INTERVAL_S, _REST_FACTOR * (time.thread_time() - started)))

    def _sample_later(self, interval_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(interval_s, self._sample)

    def _at_their_limit(self) -> Iterator[str]:
        if self._machine and self._machine.memory_kills() > self._memory_kills:
            yield "memory_mb"
        with contextlib.suppress(OSError):
            disk = os.statvfs(HOME)
            if disk.f_bavail * disk.f_frsize < _FULL_BYTES or (disk.f_files and not disk.f_ffree):
                yield "disk_mb"
        with contextlib.suppress(OSError):
            if _count_threads() >= self._limits.processes + OWN_THREADS:
                yield "processes"
        with contextlib.suppress(OSError):
            # Numbers are given lowest first, so the last is in use only once all have been.
            os.lstat(f"/proc/{self._kernel_pid}/fd/{self._limits.open_files - 1}")
            yield "open_files"


def _count_threads() -> int:
    return sum(int(fields[procfs.THREADS]) for fields in map(procfs.stat_fields, procfs.pids()) if fields)


async def serve_usage(stream: FrameStream, request: object) -> None:
    started, (ticks_before, _) = time.monotonic(), _totals()
    await asyncio.sleep(_USAGE_SPAN_S)
    ticks, pages = _totals()
    disk = os.statvfs(HOME)
    value = {
        "cpus_busy": max(0, ticks - ticks_before) / os.sysconf("SC_CLK_TCK") / (time.monotonic() - started),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "disk_bytes": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    }
    await stream.write_json(Kind.REPLY, {"value": value})


def _totals() -> tuple[int, int]:
    """Return the CPU ticks and resident pages of all processes.

    The agent's time counts, since it holds that of the commands that have ended. Its memory does not.
    """
    ticks = pages = 0
    for pid in procfs.pids():
        if fields := procfs.stat_fields(pid):
            ticks += sum(map(int, fields[procfs.CPU_TICKS]))
            pages += int(fields[procfs.RESIDENT_PAGES]) * (pid != 1)
    return ticks, pages
