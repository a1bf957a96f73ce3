"""PID 1 of a gVisor sandbox. All of this runs once, before the checkpoint."""

import json
import os
import shutil
import sys
from pathlib import Path

from firecell_guest import _cores, _data, _fittings, _linux, _root
from firecell_guest._account import HOME
from firecell_guest._gvisor.door import Door


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("this mounts over the system's folders, so it runs only as PID 1 of a sandbox")
    plan = json.loads(Path("plan.json").read_text())
    os.environ.clear()
    os.environ.update(plan["environment"])
    # An empty folder of the image holds the sources while /mnt is put back.
    if has_data := os.path.ismount(_data.ARRIVAL):
        _linux.bind(_data.ARRIVAL, _fittings.STAGING)
        _linux.detach(_data.ARRIVAL)
    _root.enter_own_root()
    if has_data:
        _fittings.bind_into(_fittings.STAGING, _data.DATA)
        _linux.detach(_fittings.STAGING)
    # gVisor says nothing of the cores' topology.
    _cores.show_only("/opt/firecell/all-cores", os.sched_getaffinity(0))
    # The warm-up's caches go here. The sandbox's storage is mounted over it.
    _linux.mount("tmpfs", "/var/cache", "tmpfs", _linux.MS_NOSUID | _linux.MS_NODEV, "mode=755")
    # Imported late: libraries read the environment as they load.
    from firecell_guest._agent.limits import Limits
    from firecell_guest._agent.main import run_agent
    from firecell_guest._gvisor.machine import Sandbox
    from firecell_guest._kernel.warm import warm_up
    from firecell_guest._packages.environment import make_environment

    # As in the process backend's template, `-m` put the working directory first.
    del sys.path[0]
    make_environment()
    warm_up()
    door = Door(fileno=os.dup(0))
    # gVisor's drivers for these are open to every user, and no cell needs them.
    Path("/dev/fuse").unlink(missing_ok=True)
    shutil.rmtree("/dev/net", ignore_errors=True)
    _fittings.explain_sudo(Path("bin"))
    _fittings.limit_each_process()
    machine = Sandbox()
    os.chdir(HOME)
    _root.become_user()
    run_agent(door, Limits(), machine)


if __name__ == "__main__":
    main()
