"""The `process` backend's supervisor. It builds the shared root, and starts the template in it."""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest._jail.namespaces import drop_root, enter_user_namespace, reporting_failure
from firecell_guest._jail.rootfs import enter_root
from firecell_guest._supervisor.main import main
from firecell_guest._system import linux


def _supervise(control: socket.socket, plan: dict[str, Any], until: list[int]) -> None:
    if image := plan.get("image"):
        # A build is not removed while its folder is locked. It may have gone during the wait.
        fcntl.flock(os.open(image["build"], os.O_RDONLY), fcntl.LOCK_SH)
        os.stat(image["build"])
    if os.geteuid() == 0:
        linux.unshare(linux.CLONE_NEWPID)
    else:
        # As uid 0 there, the template keeps the capabilities that it needs to make namespaces.
        enter_user_namespace(0, linux.CLONE_NEWPID)
    pid = os.fork()
    if pid == 0:
        _become_init(control, plan)
    control.close()
    select.select([*until, linux.pidfd_open(pid)], [], [])
    # The end of a namespace's PID 1 kills all that is in it, and the wait outlasts them all.
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _become_init(control: socket.socket, plan: dict[str, Any]) -> NoReturn:
    with reporting_failure(control):
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        linux.keep_only_descriptors([control.fileno()])
        filtered = json.loads(Path(plan["run_dir"], "filtered.json").read_text())
        enter_root(plan["run_dir"], plan["binds"], filtered, image := plan.get("image"))
        if image:
            _confine_image(control, image["uid"])
        python = image["python"] if image else sys.executable
        if os.fork() == 0:
            control.set_inheritable(True)
            command = [python, "-s", "-m", "firecell_guest._jail.template", str(control.fileno())]
            os.execve(python, command, plan["environment"])
        control.close()
        # If the template dies, its agents become children of this process and run on.
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
    os._exit(0)


def _confine_image(control: socket.socket, uid: int) -> None:
    """Give up root and the network. The template is the image's own Python, so it gets only a user's rights."""
    os.chown("/var/cache", uid, uid)
    drop_root(uid)
    others = linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS
    enter_user_namespace(0, linux.CLONE_NEWPID | others)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    # The change of uid cleared it.
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    # The template can return only to a PID namespace that its user namespace owns, so that needs an init too.
    if os.fork():
        control.close()
        os.wait()
        os._exit(0)


if __name__ == "__main__":
    main(_supervise)
