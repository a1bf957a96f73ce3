"""PID 1 of a gVisor sandbox. All of this runs once, before the checkpoint."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

from firecell_guest._system import cpu_topology, data_sources, guest_setup, linux, machine_root
from firecell_guest._system.user import become_user
from firecell_guest._wire.layout import HOME

_WAITING_DATA = "/opt/firecell/data"


class _DatagramListener(socket.socket):
    """A datagram socket that asyncio takes for a listening one. Each new stream comes on it as a descriptor.

    It is the sandbox's standard input, which is the one kind of host socket that a checkpoint can hold.
    """

    @property
    def type(self) -> socket.SocketKind:
        return socket.SOCK_STREAM

    def listen(self, backlog: int = 0, /) -> None:
        """Do nothing, since the host's kernel holds the queue."""

    def accept(self) -> tuple[socket.socket, Any]:
        _, descriptors, _, _ = socket.recv_fds(self, 1, 1)
        if not descriptors:
            raise ConnectionAbortedError("a stream was lost on its way in")
        return socket.socket(fileno=descriptors[0]), ""


def _enter_writable_root() -> None:
    """Enter an overlay of the image, whose upper layer is on the disk."""
    layer, root = Path(guest_setup.STAGING, "layer"), "/media"
    layer.mkdir(mode=0o700)
    for name in ("upper", "work"):
        (layer / name).mkdir(mode=0o755)
    linux.mount("overlay", root, "overlay", 0, f"lowerdir=/,upperdir={layer}/upper,workdir={layer}/work")
    for folder in ("/dev", "/proc", "/sys", "/tmp", guest_setup.STAGING, working_folder := os.getcwd()):
        linux.bind(folder, root + folder)
    linux.pivot_root(root)
    os.chdir(working_folder)
    machine_root.complete_writable_root()


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("this mounts over the system's folders, so it runs only as PID 1 of a sandbox")
    plan = json.loads(Path("plan.json").read_text())
    os.environ.clear()
    os.environ.update(plan["environment"])
    has_disk = os.path.ismount(guest_setup.STAGING)
    # An empty folder holds the sources while /mnt is put back.
    if has_data := os.path.ismount(data_sources.RUNSC_MOUNT_POINT):
        guest_setup.bind_into(data_sources.RUNSC_MOUNT_POINT, _WAITING_DATA)
        linux.detach(data_sources.RUNSC_MOUNT_POINT)
    if "--writable-root" in sys.argv:
        _enter_writable_root()
    else:
        machine_root.enter_own_root()
    if has_data:
        guest_setup.bind_into(_WAITING_DATA, data_sources.DATA)
        linux.detach(_WAITING_DATA)
    # gVisor says nothing of the cores' topology.
    cpu_topology.show_only("/opt/firecell/all-cores", os.sched_getaffinity(0))
    # The warm-up's caches go here. The sandbox's storage is mounted over it.
    linux.mount("tmpfs", "/var/cache", "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=755")
    # Imported late: libraries read the environment as they load.
    from firecell_guest._agent.limits import ProcessLimits
    from firecell_guest._agent.main import run_agent
    from firecell_guest._gvisor.machine import GvisorGuest
    from firecell_guest._kernel.warm import warm_up
    from firecell_guest._packages.environment import make_environment

    # As in the process backend's template, `-m` put the working directory first.
    del sys.path[0]
    make_environment()
    warm_up()
    listener = _DatagramListener(fileno=os.dup(0))
    # gVisor's drivers for these are open to every user, and no cell needs them.
    Path("/dev/fuse").unlink(missing_ok=True)
    shutil.rmtree("/dev/net", ignore_errors=True)
    guest_setup.write_sudo_stub(Path("bin"))
    guest_setup.set_resource_limits()
    machine = GvisorGuest(has_disk)
    os.chdir(HOME)
    become_user()
    run_agent(listener, ProcessLimits(), machine)


if __name__ == "__main__":
    main()
