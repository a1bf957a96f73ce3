"""Turn a fork of the template, PID 1 of a new namespace, into a sandbox, and hand it to the agent."""

import os
import signal
import socket
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest import _cores, _data, _fittings, _linux
from firecell_guest._account import HOME, UID
from firecell_guest._agent.limits import Limits
from firecell_guest._agent.main import run_agent
from firecell_guest._jail import seccomp
from firecell_guest._jail.namespaces import enter_user_namespace, leave_root, reporting_failure

_NAMESPACES = (
    _linux.CLONE_NEWNS | _linux.CLONE_NEWNET | _linux.CLONE_NEWIPC | _linux.CLONE_NEWUTS | _linux.CLONE_NEWCGROUP
)
_HOST_FACTS_IN_PROC = ("/proc/cmdline", "/proc/keys")
_INERT = _linux.MS_NOSUID | _linux.MS_NOEXEC


def become_sandbox(request: dict[str, Any], descriptors: list[int], seccomp_filter: bytes) -> NoReturn:
    host, door = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    with reporting_failure(host):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        data_trees = [descriptors.pop()] if request["has_data"] else []
        for cgroup in descriptors[2:]:
            os.write(cgroup, b"0")
        _linux.keep_only_descriptors([host.fileno(), door.fileno(), *data_trees])
        if request["cores"]:
            os.sched_setaffinity(0, request["cores"])
        # Before the user namespace: only the owner of the PID namespace may mount its /proc.
        _linux.unshare(_linux.CLONE_NEWNS)
        _mount_proc()
        for tree in data_trees:
            _data.attach(tree, request["binds"])
        if request["host_uid"] is not None:
            leave_root(request["host_uid"])
        enter_user_namespace(UID, _NAMESPACES)
        os.setsid()
        _describe_machine(request["hostname"], request["cores"])
        _fittings.raise_loopback()
        _fittings.mount_storage(request["disk_mb"], request["binds"])
        _fittings.mount_terminals()
        os.chdir(HOME)
        _give_up_privileges(seccomp_filter)
        # The host kills and measures the sandbox through these, and needs nothing more from inside it.
        handles = [_linux.pidfd_open(1), os.open("/proc", os.O_RDONLY), os.open(HOME, os.O_RDONLY)]
        socket.send_fds(host, [b"{}"], handles)
        host.close()
        _linux.keep_only_descriptors([door.fileno(), _fittings.storage])
        run_agent(door, Limits(request["processes"], request["open_files"]))
    os._exit(0)


def _mount_proc() -> None:
    # With hidepid, the agent, which is not dumpable, is hidden from the cell.
    _linux.mount("proc", "/proc", "proc", _INERT | _linux.MS_NODEV, "hidepid=invisible")
    for path in filter(os.path.exists, _HOST_FACTS_IN_PROC):
        _linux.bind("/dev/null", path)
    _linux.bind("/proc/sys", "/proc/sys")
    _linux.make_read_only("/proc/sys")


def _describe_machine(hostname: str, cores: list[int] | None) -> None:
    """Cover the files of the shared root that tell a machine's name and, if it has only some, its cores."""
    socket.sethostname(hostname)
    _linux.mount("tmpfs", scratch := _fittings.STAGING, "tmpfs", _INERT, "mode=755")
    covers = _cores.prepare_view(scratch, cores) if cores else {}
    if os.path.exists("/etc/hosts"):
        for name, text in _fittings.files_naming(hostname, Path("/etc/hosts").read_text()).items():
            Path(scratch, name).write_text(text)
            covers[f"{scratch}/{name}"] = f"/etc/{name}"
    _linux.make_read_only(scratch)
    for source, target in covers.items():
        _linux.bind(source, target)
    if cores:
        _cores.fit_variables()


def _give_up_privileges(seccomp_filter: bytes) -> None:
    _fittings.limit_each_process()
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        _linux.prctl(_linux.PR_CAPBSET_DROP, capability)
    _linux.set_capabilities(0)
    _linux.prctl(_linux.PR_SET_DUMPABLE, 0)
    _linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
    seccomp.install(seccomp_filter)
