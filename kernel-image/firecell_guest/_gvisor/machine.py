"""The parts of a gVisor sandbox that only its root can set. gVisor takes the clock and entropy from the host."""

import contextlib
import math
import os
import resource
from typing import Any

from firecell_guest import _cores, _fittings, _root
from firecell_guest._account import HOME
from firecell_guest._gvisor.memory import MemoryGuard, other_processes
from firecell_guest._jail import seccomp

# gVisor counts the agent's threads and the kernel's first against root, which started them.
_OWN_THREADS = 5


class Sandbox:
    def __init__(self) -> None:
        self._filter = seccomp.compile_filter(can_kill_process=False)
        self._memory = MemoryGuard()
        self._max_threads: int | None = None
        _root.cover_boot_id()

    def renew(self, request: dict[str, Any]) -> None:
        with _root.as_root():
            if request["is_copy"]:
                _root.rename_machine(request["hostname"])
            # The template is woken without limits, and the copy of a user's sandbox has them already.
            if self._max_threads is None and "disk_mb" in request:
                self._take_limits(request)

    def confine_kernel(self) -> None:
        self._limit_threads(0)
        seccomp.install(self._filter)

    def killed_for_memory(self, pid: int) -> bool:
        return self._memory.has_killed(pid)

    def memory_kills(self) -> int:
        return self._memory.kills

    def take_peak_memory(self) -> int:
        return self._memory.take_peak()

    def _take_limits(self, request: dict[str, Any]) -> None:
        # gVisor cannot resize a tmpfs, so the template has none.
        _fittings.mount_storage(request["disk_mb"], limits_inodes=False)
        os.chdir(HOME)
        self._max_threads = request["processes"] + _OWN_THREADS
        for pid in other_processes():
            self._limit_threads(pid)
        self._memory.hold_to(request["memory_mb"] * 2**20)
        if request["cpus"]:
            _narrow_cores(math.ceil(request["cpus"]))

    def _limit_threads(self, pid: int) -> None:
        if self._max_threads is not None:
            limit = min(self._max_threads, resource.prlimit(pid, resource.RLIMIT_NPROC)[1])
            resource.prlimit(pid, resource.RLIMIT_NPROC, (limit, limit))


def _narrow_cores(count: int) -> None:
    """Only for what programs are told. gVisor runs them on any of the host's cores."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    _cores.show_only("/opt/firecell/own-cores", cores)
    for pid in (os.getpid(), *other_processes()):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                os.sched_setaffinity(int(thread), cores)
    _cores.fit_variables()
