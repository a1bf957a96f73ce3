"""Entering a user namespace, and telling the host when that or any other step of confinement fails."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from firecell_guest._system import linux

MAX_PACKET_BYTES = 2**16


def enter_user_namespace(as_uid: int, other_flags: int) -> None:
    """Become `as_uid`, with every capability over the new namespaces and none over the old."""
    uid, gid = os.geteuid(), os.getegid()
    linux.unshare(linux.CLONE_NEWUSER | other_flags)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{as_uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{as_uid} {gid} 1")


def drop_root(uid: int) -> None:
    """Change to an unprivileged uid, and keep only the capability that a new user namespace may need."""
    # Hosts that forbid user namespaces to ordinary users still allow them with CAP_SYS_ADMIN, which the
    # new namespace then takes away.
    linux.prctl(linux.PR_SET_KEEPCAPS, 1)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    linux.set_capabilities(1 << linux.CAP_SYS_ADMIN)
    # The change of uid made /proc/self belong to root, and the maps must be written there.
    linux.prctl(linux.PR_SET_DUMPABLE, 1)


def fork_as_pid_1() -> int:
    """Fork into a new PID namespace. Leaving that to the child would take a second fork of the warm interpreter."""
    own = os.open("/proc/self/ns/pid", os.O_RDONLY)
    pid = None
    try:
        linux.unshare(linux.CLONE_NEWPID)
        pid = os.fork()
        return pid
    finally:
        if pid != 0:
            linux.setns(own, linux.CLONE_NEWPID)
        os.close(own)


@contextlib.contextmanager
def reporting_failure(host: socket.socket) -> Iterator[None]:
    """Tell the host of any failure in the block, and exit. So isolation fails closed."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            failure = {"error": f"{type(error).__name__}: {error}", "errno": getattr(error, "errno", None)}
            host.send(json.dumps(failure).encode())
        os._exit(1)
