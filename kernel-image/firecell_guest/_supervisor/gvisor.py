"""The gvisor backend's supervisor. Each runsc is PID 1 of its own namespaces, with its own root and uid."""

import functools
import os
import resource
import signal
import socket
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest._jail.namespaces import drop_root, enter_user_namespace, reporting_failure
from firecell_guest._supervisor.main import main, serve_starts
from firecell_guest._system import data_sources, linux
from firecell_guest._system.user import UID

_NAMESPACES = linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS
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
            linux.unshare(linux.CLONE_NEWPID)
            if os.fork() == 0:
                _become_runsc(request, owner, errors)
        os._exit(0)


def _become_runsc(request: dict[str, Any], owner: socket.socket, errors: int) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for procs_file in request["cgroups"]:
        Path(procs_file).write_text("0")
    if request["cores"]:
        os.sched_setaffinity(0, request["cores"])
    linux.unshare(_NAMESPACES)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
    os.chdir(request["folder"])
    # Made in the empty network namespace, so that it can send to no abstract address of the host.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(request["door"])
    if data := request["data"]:
        os.umask(0o022)
        data_sources.assemble(request["root"] + data_sources.DATA, data["folders"])
        linux.make_read_only(request["root"] + data_sources.DATA)
    _enter_root(request["root"])
    handles = [linux.pidfd_open(1), os.open("/proc", os.O_RDONLY)]
    if data:
        _become_inner_root(request["uid"], data["second_uid"])
    else:
        drop_root(request["uid"])
        # As any uid but 0, runsc maps its own uid for the sandbox, and needs no second one.
        enter_user_namespace(UID, 0)
        # Hosts that forbid user namespaces to ordinary users allow one more with this, which is void outside our own.
        linux.keep_across_exec(linux.CAP_SYS_ADMIN)
    if most := request["max_tasks"]:
        # Set inside the user namespace, it counts only this sandbox's.
        _, ceiling = resource.getrlimit(resource.RLIMIT_NPROC)
        if ceiling == resource.RLIM_INFINITY or most < ceiling:
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    socket.send_fds(owner, [b"{}"], handles)
    for number, descriptor in enumerate((listener.fileno(), errors, errors)):
        os.dup2(descriptor, number)
    linux.keep_only_descriptors([])
    if request["passed_file"]:
        os.set_inheritable(os.open(request["passed_file"], os.O_RDONLY), True)
    os.execve(request["command"][0], request["command"], {})


def _become_inner_root(uid: int, second_uid: int) -> None:
    """Become uid 0 of a user namespace that also has nobody.

    runsc starts a file server only as uid 0, and then runs the sandbox as nobody. On the host, neither is root.
    """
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
    drop_root(uid)
    linux.unshare(linux.CLONE_NEWUSER)
    os.close(announce)
    if os.waitpid(mapper, 0)[1]:
        raise OSError("data sources on gVisor need two unused uids, which this user namespace lacks")


def _enter_root(root: str) -> None:
    linux.bind(root, root)
    linux.bind(os.devnull, root + os.devnull)
    linux.mount("proc", f"{root}/proc", "proc", linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC)
    linux.pivot_root(root)


if __name__ == "__main__":
    main(functools.partial(serve_starts, _start_runsc))
