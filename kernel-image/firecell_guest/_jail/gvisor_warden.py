"""The gvisor backend's warden. Each runsc is PID 1 of its own namespaces, in its own root, under its own uid."""

import functools
import os
import signal
import socket
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest import _data, _linux
from firecell_guest._account import UID
from firecell_guest._jail import vm_warden, warden
from firecell_guest._jail.namespaces import enter_user_namespace, leave_root, reporting_failure

_NAMESPACES = _linux.CLONE_NEWNS | _linux.CLONE_NEWNET | _linux.CLONE_NEWIPC | _linux.CLONE_NEWUTS
_NOBODY = 65534


def _start_runsc(request: dict[str, Any], answer: int, errors: int) -> None:
    with socket.socket(fileno=answer) as owner, open(errors, "wb"):
        try:
            if os.fork():
                return
        except OSError:
            # The owner takes the hang-up for a failure, and the other machines run on.
            return
        with reporting_failure(owner):
            _linux.unshare(_linux.CLONE_NEWPID)
            if os.fork() == 0:
                _become_runsc(request, owner, errors)
        os._exit(0)


def _become_runsc(request: dict[str, Any], owner: socket.socket, errors: int) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for entrance in request["cgroups"]:
        Path(entrance).write_text("0")
    if request["cores"]:
        os.sched_setaffinity(0, request["cores"])
    _linux.unshare(_NAMESPACES)
    _linux.mount(None, "/", None, _linux.MS_REC | _linux.MS_PRIVATE)
    os.chdir(request["folder"])
    # Made in the empty network namespace, so that it can send to no abstract address of the host.
    door = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    door.bind(request["door"])
    if data := request["data"]:
        os.umask(0o022)
        _data.assemble(request["root"] + _data.DATA, data["folders"])
        _linux.make_read_only(request["root"] + _data.DATA)
    _enter_root(request["root"])
    handles = [_linux.pidfd_open(1), os.open("/proc", os.O_RDONLY)]
    if data:
        _become_inner_root(request["uid"], data["second_uid"])
    else:
        leave_root(request["uid"])
        # As any uid but 0, runsc maps its own uid for the sandbox, and needs no second one.
        enter_user_namespace(UID, 0)
        # Hosts that forbid user namespaces to ordinary users allow one more with this, which is void outside our own.
        _linux.keep_across_exec(_linux.CAP_SYS_ADMIN)
    _linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
    socket.send_fds(owner, [b"{}"], handles)
    for number, descriptor in enumerate((door.fileno(), errors, errors)):
        os.dup2(descriptor, number)
    _linux.keep_only_descriptors([])
    if request["passed_file"]:
        os.set_inheritable(os.open(request["passed_file"], os.O_RDONLY), True)
    os.execve(request["command"][0], request["command"], {})


def _become_inner_root(uid: int, second_uid: int) -> None:
    """runsc starts a file server only as uid 0, and then runs the sandbox as nobody. On the host, neither is root."""
    entered, announce = os.pipe()
    # Only a process that stays outside can map two uids.
    if (mapper := os.fork()) == 0:
        try:
            os.close(announce)
            os.read(entered, 1)
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/1/{name}").write_text(f"0 {uid} 1\n{_NOBODY} {second_uid} 1")
            os._exit(0)
        finally:
            os._exit(1)
    leave_root(uid)
    _linux.unshare(_linux.CLONE_NEWUSER)
    os.close(announce)
    if os.waitpid(mapper, 0)[1]:
        raise OSError("data sources on gVisor need two unused uids, which this user namespace lacks")


def _enter_root(root: str) -> None:
    _linux.bind(root, root)
    _linux.bind(os.devnull, root + os.devnull)
    _linux.mount("proc", f"{root}/proc", "proc", _linux.MS_NOSUID | _linux.MS_NODEV | _linux.MS_NOEXEC)
    _linux.pivot_root(root)


if __name__ == "__main__":
    warden.main(functools.partial(vm_warden.guard, _start_runsc))
