"""The program that the host starts. Its argument is the descriptor of a socket that brings the plan."""

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest._jail.namespaces import drop_root, enter_user_namespace, reporting_failure
from firecell_guest._jail.rootfs import enter_root
from firecell_guest._supervisor.orphans import remove_cgroups_when_empty
from firecell_guest._supervisor.shim import Shim
from firecell_guest._system import linux
from firecell_guest._wire import handover


def main(guard: Callable[[socket.socket, dict[str, Any], list[int]], None]) -> None:
    """`guard` runs the sandboxes until one of the descriptors in its list is readable, and then ends them."""
    # A service manager signals every process at once. This one must stay to clean up after the owner.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # Sandboxes would inherit what the owner blocks, as Ray does SIGINT, and no cell could then be interrupted.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    line = socket.socket(fileno=int(sys.argv[1]))
    # With the owner's end held here, a guard does not see a hang-up when an owner leaves its machines running.
    plan, (owner, control_end, owners_end, _claim) = handover.receive(line)
    control = socket.socket(fileno=control_end)
    stop, stopper = os.pipe()
    with reporting_failure(control):
        pid = os.fork()
        if pid == 0:
            line.close()
            for descriptor in (owner, owners_end, stopper):
                os.close(descriptor)
            try:
                guard(control, plan, [stop])
            finally:
                _clean_up(plan)
            os._exit(0)
    control.close()
    custodian = Shim(line, owner, pid, plan)
    custodian.watch()
    os.close(stopper)
    os.waitpid(pid, 0)
    # The guard may have been killed.
    _clean_up(plan)


def _guard(control: socket.socket, plan: dict[str, Any], until: list[int]) -> None:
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
        _be_init(control, plan)
    control.close()
    select.select([*until, linux.pidfd_open(pid)], [], [])
    # The end of a namespace's PID 1 kills all that is in it, and the wait outlasts them all.
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _clean_up(plan: dict[str, Any]) -> None:
    remove_cgroups_when_empty(list(map(Path, plan["cgroups"])))
    # Last, since it names the cgroups for whoever must finish this.
    shutil.rmtree(plan["run_dir"], ignore_errors=True)


def _be_init(control: socket.socket, plan: dict[str, Any]) -> NoReturn:
    with reporting_failure(control):
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        linux.keep_only_descriptors([control.fileno()])
        filtered = json.loads(Path(plan["run_dir"], "filtered.json").read_text())
        enter_root(plan["run_dir"], plan["binds"], filtered, image := plan.get("image"))
        if image:
            _leave_the_host(control, image["uid"])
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


def _leave_the_host(control: socket.socket, uid: int) -> None:
    """The image's own Python is the template, so it gets no more than an ordinary user's would, and no network."""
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
    main(_guard)
