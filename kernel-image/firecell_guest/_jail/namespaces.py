"""Entering a user namespace, and telling the host when that or any other step of confinement fails."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from firecell_guest import _linux
from firecell_guest._account import UID

MAX_PACKET_BYTES = 2**16


def enter_user_namespace(other_flags: int) -> None:
    """Become `user`, with every capability over the new namespaces and none over the old."""
    uid, gid = os.geteuid(), os.getegid()
    _linux.unshare(_linux.CLONE_NEWUSER | other_flags)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{UID} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{UID} {gid} 1")


@contextlib.contextmanager
def reporting_failure(host: socket.socket) -> Iterator[None]:
    """Isolation fails closed: after a failed step the process says why, and goes no further."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            failure = {"error": f"{type(error).__name__}: {error}", "errno": getattr(error, "errno", None)}
            host.send(json.dumps(failure).encode())
        os._exit(1)
