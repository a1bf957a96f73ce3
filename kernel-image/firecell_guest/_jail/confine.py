"""Turning a fork of the template, PID 1 of a new namespace, into a sandbox, and handing it to the agent."""

import os
import signal
import socket
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest._agent.limits import ProcessLimits
from firecell_guest._agent.main import run_agent
from firecell_guest._jail import seccomp
from firecell_guest._jail.namespaces import drop_root, enter_user_namespace, reporting_failure
from firecell_guest._system import cpu_topology, data_sources, guest_setup, linux
from firecell_guest._system.user import UID
from firecell_guest._wire.layout import HOME

_NAMESPACES = linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS | linux.CLONE_NEWCGROUP
_HOST_FACTS_IN_PROC = ("/proc/cmdline", "/proc/keys")
_MOUNT_FLAGS = linux.MS_NOSUID | linux.MS_NOEXEC


def become_sandbox(request: dict[str, Any], descriptors: list[int], seccomp_filter: bytes) -> NoReturn:
    host, listener = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    with reporting_failure(host):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        data_trees = [descriptors.pop()] if request["has_data"] else []
        for cgroup in descriptors[2:]:
            os.write(cgroup, b"0")
        linux.keep_only_descriptors([host.fileno(), listener.fileno(), *data_trees])
        if request["cores"]:
            os.sched_setaffinity(0, request["cores"])
        # Before the user namespace: only the owner of the PID namespace may mount its /proc.
        linux.unshare(linux.CLONE_NEWNS)
        _mount_proc()
        for tree in data_trees:
            data_sources.attach(tree, request["binds"])
        if request["host_uid"] is not None:
            drop_root(request["host_uid"])
        enter_user_namespace(UID, _NAMESPACES)
        os.setsid()
        _describe_machine(request["hostname"], request["cores"])
        guest_setup.bring_up_loopback()
        # A new atime is the only trace of a mapping that was made, written through and removed while its file was open.
        guest_setup.mount_storage(request["disk_mb"], request["binds"], flags=linux.MS_STRICTATIME)
        guest_setup.mount_terminals()
        os.chdir(HOME)
        _give_up_privileges(seccomp_filter)
        # The host kills and measures the sandbox through these, and needs nothing more from inside it.
        handles = [linux.pidfd_open(1), os.open("/proc", os.O_RDONLY), os.open(HOME, os.O_RDONLY)]
        socket.send_fds(host, [b"{}"], handles)
        host.close()
        linux.keep_only_descriptors([listener.fileno(), guest_setup.storage])
        run_agent(listener, ProcessLimits(request["processes"], request["open_files"]))
    os._exit(0)


def _mount_proc() -> None:
    # With hidepid, the agent, which is not dumpable, is hidden from the cell.
    linux.mount("proc", "/proc", "proc", _MOUNT_FLAGS | linux.MS_NODEV, "hidepid=invisible")
    for path in filter(os.path.exists, _HOST_FACTS_IN_PROC):
        linux.bind("/dev/null", path)
    linux.bind("/proc/sys", "/proc/sys")
    linux.make_read_only("/proc/sys")


def _describe_machine(hostname: str, cores: list[int] | None) -> None:
    """Cover the files of the shared root that tell a machine's name and, if it has only some, its cores."""
    socket.sethostname(hostname)
    linux.mount("tmpfs", scratch := guest_setup.STAGING, "tmpfs", _MOUNT_FLAGS, "mode=755")
    covers = cpu_topology.prepare_view(scratch, cores) if cores else {}
    if os.path.exists("/etc/hosts"):
        for name, text in guest_setup.hostname_files(hostname, Path("/etc/hosts").read_text()).items():
            Path(scratch, name).write_text(text)
            covers[f"{scratch}/{name}"] = f"/etc/{name}"
    linux.make_read_only(scratch)
    for source, target in covers.items():
        linux.bind(source, target)
    if cores:
        cpu_topology.cap_thread_variables()


def _give_up_privileges(seccomp_filter: bytes) -> None:
    guest_setup.set_resource_limits()
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        linux.prctl(linux.PR_CAPBSET_DROP, capability)
    linux.set_capabilities(0)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    seccomp.install(seccomp_filter)
