"""The parts of a gVisor sandbox that only its root can set. gVisor takes the clock and entropy from the host."""

import contextlib
import errno
import math
import os
import resource
from typing import Any

from firecell_guest._gvisor.memory import MemoryGuard
from firecell_guest._jail import seccomp
from firecell_guest._system import cpu_topology, guest_setup, machine_root, procfs
from firecell_guest._system.user import as_root
from firecell_guest._wire.layout import HOME

# gVisor counts the agent's threads and the kernel's first against root, which started them.
_OWN_THREADS = 5


class GvisorGuest:
    def __init__(self, has_disk: bool) -> None:
        self._has_disk = has_disk
        self._filter = seccomp.compile_filter(can_kill_process=False)
        self._memory = MemoryGuard()
        self._max_threads: int | None = None
        machine_root.cover_boot_id()

    def renew(self, request: dict[str, Any]) -> None:
        # The template is woken without limits, and the copy of a user's sandbox has them already.
        is_new = self._max_threads is None and "disk_mb" in request
        with as_root():
            if request["is_copy"]:
                machine_root.rename_machine(request["hostname"])
            if is_new:
                self._apply_limits(request)
        if is_new and request["cpus"]:
            _narrow_cores(math.ceil(request["cpus"]))

    def confine_kernel(self) -> None:
        self._limit_threads(0)
        seccomp.install(self._filter)

    def killed_for_memory(self, pid: int) -> bool:
        return self._memory.has_killed(pid)

    def memory_kills(self) -> int:
        return self._memory.kills

    def take_peak_memory(self) -> int:
        return self._memory.take_peak()

    def _apply_limits(self, request: dict[str, Any]) -> None:
        if self._has_disk:
            # The host has set the size in the saved state, which only gVisor can say that it did right.
            disk = os.statvfs(guest_setup.STAGING)
            if disk.f_blocks * disk.f_frsize != request["disk_mb"] * 2**20:
                raise OSError(errno.EINVAL, "the disk does not have the size of `disk_mb`")
            guest_setup.use_disk(request["memory_mb"])
        else:
            # gVisor cannot resize a tmpfs, so the template has none.
            guest_setup.mount_storage(request["disk_mb"], limits_inodes=False)
        os.chdir(HOME)
        self._max_threads = request["processes"] + _OWN_THREADS
        for pid in procfs.other_pids():
            self._limit_threads(pid)
        self._memory.enforce(request["memory_mb"] * 2**20)

    def _limit_threads(self, pid: int) -> None:
        if self._max_threads is not None:
            limit = min(self._max_threads, resource.prlimit(pid, resource.RLIMIT_NPROC)[1])
            resource.prlimit(pid, resource.RLIMIT_NPROC, (limit, limit))


def _narrow_cores(count: int) -> None:
    """Show programs only this many cores. gVisor still runs them on any of the host's."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    with as_root():
        cpu_topology.show_only("/opt/firecell/own-cores", cores)
    # As the user, whose threads they are. Since April 2026, root would need CAP_SYS_NICE.
    for pid in procfs.pids():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for thread in procfs.pids(f"/proc/{pid}/task"):
                os.sched_setaffinity(thread, cores)
    cpu_topology.cap_thread_variables()
