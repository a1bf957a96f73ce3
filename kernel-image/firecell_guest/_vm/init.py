"""PID 1 of a microVM. All of this runs once, before the snapshot."""

import json
import os
import sys
from pathlib import Path

from firecell_guest._system import guest_setup, linux, machine_root
from firecell_guest._system.user import become_user
from firecell_guest._vm import data_drives, image_layer
from firecell_guest._vm.agent_socket import bind_agent_socket
from firecell_guest._vm.clock import serve_clock
from firecell_guest._vm.disk import Disk
from firecell_guest._wire.layout import HOME

_MOUNT_FLAGS = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
# The host sets the real limits after each restore, so that one snapshot serves them all.
_DISK_MB_UNTIL_WOKEN = 1


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("this mounts over the system's folders, so it runs only as PID 1 of a microVM")
    plan = json.loads(Path("plan.json").read_text())
    os.environ.clear()
    os.environ.update(plan["environment"])
    _mount_system()
    if plan["has_root"]:
        image_layer.prepare()
    else:
        machine_root.enter_own_root()
    if plan["has_spare_drives"]:
        data_drives.prepare()
    # Imported late: libraries read the environment, /proc and /sys as they load.
    from firecell_guest._agent.limits import ProcessLimits
    from firecell_guest._agent.main import run_agent
    from firecell_guest._kernel.warm import warm_up
    from firecell_guest._packages.environment import make_environment
    from firecell_guest._vm.machine import MicroVMGuest

    # As in the process backend's template, `-m` put the working directory first.
    del sys.path[0]
    make_environment()
    warm_up()
    listener = bind_agent_socket(plan["port"])
    # No other kernel module is ever loaded, so no vsock loopback can offer the agent's socket to a cell.
    Path("/proc/sys/kernel/modules_disabled").write_text("1")
    guest_setup.write_sudo_stub(Path("bin"))
    guest_setup.bring_up_loopback()
    guest_setup.mount_terminals()
    disk = None if plan["drives_before_disk"] is None else Disk(plan["drives_before_disk"], plan["has_root"])
    if not disk:
        guest_setup.mount_storage(_DISK_MB_UNTIL_WOKEN)
    guest_setup.set_resource_limits()
    machine = MicroVMGuest(disk)
    os.chdir(HOME)
    become_user()
    run_agent(listener, ProcessLimits(), machine, clock=serve_clock)


def _mount_system() -> None:
    linux.mount("proc", "/proc", "proc", _MOUNT_FLAGS, "hidepid=invisible")
    linux.mount("sysfs", "/sys", "sysfs", _MOUNT_FLAGS)
    linux.mount("cgroup2", "/sys/fs/cgroup", "cgroup2", _MOUNT_FLAGS)
    # The warm-up's caches go here. The sandbox's storage is mounted over it.
    linux.mount("tmpfs", "/var/cache", "tmpfs", _MOUNT_FLAGS, "mode=755")
    for name in ("pts", "shm"):
        os.mkdir(f"/dev/{name}")
    for name, target in guest_setup.DEVICE_LINKS.items():
        os.symlink(target, f"/dev/{name}")


if __name__ == "__main__":
    main()
