"""The parts of a microVM that only its root can set or read."""

import fcntl
import os
import struct
import time
from pathlib import Path
from typing import Any

from firecell_guest._agent.limits import OWN_THREADS
from firecell_guest._jail import seccomp
from firecell_guest._system import guest_setup, linux, machine_root
from firecell_guest._system.user import as_root
from firecell_guest._vm import data_drives
from firecell_guest._vm.disk import Disk
from firecell_guest._vm.kernel_log import KernelLog
from firecell_guest._wire.layout import HOME

_GROUP = Path("/sys/fs/cgroup/sandbox")
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_MS_REMOUNT = 0x20


class MicroVMGuest:
    def __init__(self, disk: Disk | None) -> None:
        self._disk = disk
        # The warm heap stays charged outside the group, so a cell that fills its memory cannot evict the agent.
        (_GROUP.parent / "cgroup.subtree_control").write_text("+memory +pids")
        _GROUP.mkdir()
        (_GROUP / "cgroup.procs").write_text("0")
        self._peak = os.open(_GROUP / "memory.peak", os.O_RDWR)
        self._events = os.open(_GROUP / "memory.events", os.O_RDONLY)
        self._kernel_log = KernelLog()
        self._filter = seccomp.compile_filter()
        self._has_data = False
        machine_root.cover_boot_id()

    def renew(self, request: dict[str, Any]) -> None:
        with as_root():
            time.clock_settime_ns(time.CLOCK_REALTIME, request["time_ns"])
            _reseed(bytes.fromhex(request["entropy"]))
            if request["is_copy"]:
                machine_root.rename_machine(request["hostname"])
            (_GROUP / "memory.max").write_text(f"{request['memory_mb']}M")
            (_GROUP / "pids.max").write_text(str(request["processes"] + OWN_THREADS))
            if not self._disk:
                flags = _MS_REMOUNT | linux.MS_NOSUID | linux.MS_NODEV
                linux.mount(None, HOME, None, flags, guest_setup.storage_size_options(request["disk_mb"]))
            elif request["has_disk"] and not self._disk.is_mounted:
                self._disk.mount(request["disk_mb"], request["memory_mb"])
            if request.get("root"):
                # The agent must see every account's processes, and `ps` should.
                linux.mount(None, "/proc", None, _MS_REMOUNT | linux.MS_NOSUID | linux.MS_NODEV, "hidepid=off")
            # The copy of a user's machine has them mounted already.
            if request["data"] and not self._has_data:
                data_drives.mount(request["data"])
                self._has_data = True

    def confine_kernel(self) -> None:
        seccomp.install(self._filter)

    def killed_for_memory(self, pid: int) -> bool:
        return any(b"ut of memory: Killed process %d " % pid in record for record in self._kernel_log.new_records())

    def memory_kills(self) -> int:
        words = os.pread(self._events, 4096, 0).split()
        return int(words[words.index(b"oom_kill") + 1])

    def take_peak_memory(self) -> int:
        peak = int(os.pread(self._peak, 32, 0))
        os.pwrite(self._peak, b"reset", 0)
        return peak


def _reseed(entropy: bytes) -> None:
    """Reseed Linux's generator now. After a restore it does so itself, but only once the guest has run a while."""
    with open("/dev/urandom", "wb") as pool:
        fcntl.ioctl(pool, _RNDADDENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
        fcntl.ioctl(pool, _RNDRESEEDCRNG)
