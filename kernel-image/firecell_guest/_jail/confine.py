"""Turn a fork of the template, PID 1 of a new namespace, into a sandbox, and hand it to the agent."""

import fcntl
import os
import resource
import signal
import socket
import struct
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest import _linux
from firecell_guest._account import HOME, UID
from firecell_guest._agent.main import run_agent
from firecell_guest._jail import seccomp
from firecell_guest._jail.namespaces import enter_user_namespace, reporting_failure
from firecell_guest._jail.root import STAGING, bind_into

_NAMESPACES = (
    _linux.CLONE_NEWNS | _linux.CLONE_NEWNET | _linux.CLONE_NEWIPC | _linux.CLONE_NEWUTS | _linux.CLONE_NEWCGROUP
)
_WRITABLE_FOLDERS = (HOME, "/tmp", "/dev/shm", "/var/cache")
_HOST_FACTS_IN_PROC = ("/proc/cmdline", "/proc/keys")
_INERT = _linux.MS_NOSUID | _linux.MS_NOEXEC
_BYTES_PER_INODE = 8192
_MAX_OPEN_FILES = 4096
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def become_sandbox(request: dict[str, Any], descriptors: list[int], seccomp_filter: bytes) -> NoReturn:
    host, door = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    with reporting_failure(host):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for cgroup in descriptors[2:]:
            os.write(cgroup, b"0")
        _linux.keep_only_descriptors([host.fileno(), door.fileno()])
        if request["cores"]:
            os.sched_setaffinity(0, request["cores"])
        # Before the user namespace: only the owner of the PID namespace may mount its /proc.
        _linux.unshare(_linux.CLONE_NEWNS)
        _mount_proc()
        if request["host_uid"] is not None:
            _leave_root(request["host_uid"])
        enter_user_namespace(UID, _NAMESPACES)
        os.setsid()
        socket.sethostname(request["hostname"])
        _raise_loopback()
        _mount_storage(request["disk_mb"], request["binds"])
        _linux.mount("devpts", "/dev/pts", "devpts", _INERT, "newinstance,ptmxmode=666,mode=620,max=32")
        os.chdir(HOME)
        _give_up_privileges(seccomp_filter)
        # The host kills and measures the sandbox through these, and needs nothing more from inside it.
        handles = [_linux.pidfd_open(1), os.open("/proc", os.O_RDONLY), os.open(HOME, os.O_RDONLY)]
        socket.send_fds(host, [b"{}"], handles)
        host.close()
        _linux.keep_only_descriptors([door.fileno()])
        run_agent(door, request["processes"])
    os._exit(0)


def _leave_root(uid: int) -> None:
    # Hosts that forbid user namespaces to ordinary users still allow them with CAP_SYS_ADMIN, which the
    # new namespace then takes away.
    _linux.prctl(_linux.PR_SET_KEEPCAPS, 1)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    _linux.set_capabilities(1 << _linux.CAP_SYS_ADMIN)
    # The change of uid made /proc/self belong to root, and the maps must be written there.
    _linux.prctl(_linux.PR_SET_DUMPABLE, 1)


def _raise_loopback() -> None:
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _mount_storage(disk_mb: int, binds: list[str]) -> None:
    """One tmpfs serves every writable folder, so one limit covers them all."""
    options = f"mode=755,size={disk_mb}m,nr_inodes={1024 + disk_mb * 2**20 // _BYTES_PER_INODE}"
    _linux.mount("tmpfs", STAGING, "tmpfs", _linux.MS_NOSUID | _linux.MS_NODEV, options)
    for folder in _WRITABLE_FOLDERS:
        os.makedirs(STAGING + folder)
        os.chmod(STAGING + folder, 0o755 if folder == HOME else 0o1777)
        # The Python environment may be installed under the very folder that is about to be covered.
        for path in binds:
            if path.startswith(f"{folder}/"):
                bind_into(path, STAGING + path)
        _linux.bind(STAGING + folder, folder)
    # Covering it is quicker than unmounting it, which waits for an RCU grace period.
    _linux.mount("tmpfs", STAGING, "tmpfs", _linux.MS_RDONLY, "size=4k")


def _mount_proc() -> None:
    # With hidepid, the agent, which is not dumpable, is hidden from the cell.
    _linux.mount("proc", "/proc", "proc", _INERT | _linux.MS_NODEV, "hidepid=invisible")
    for path in filter(os.path.exists, _HOST_FACTS_IN_PROC):
        _linux.bind("/dev/null", path)
    _linux.bind("/proc/sys", "/proc/sys")
    _linux.make_read_only("/proc/sys")


def _give_up_privileges(seccomp_filter: bytes) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    open_files = min(_MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        _linux.prctl(_linux.PR_CAPBSET_DROP, capability)
    _linux.set_capabilities(0)
    _linux.prctl(_linux.PR_SET_DUMPABLE, 0)
    _linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
    seccomp.install(seccomp_filter)
