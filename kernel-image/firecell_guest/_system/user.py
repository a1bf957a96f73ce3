"""The account that code runs as, on every backend."""

import contextlib
import os
from collections.abc import Iterator

from firecell_guest._system import linux

USER_NAME = "user"
UID = 1000

# Whether the sandbox's code may become root.
has_root = False


def become_user() -> None:
    """Take the user's uid, for its rights on files. The real uid stays root, which no cell can signal or trace."""
    with open(os.devnull, "r+b") as nothing:
        for console in range(3):
            os.dup2(nothing.fileno(), console)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.seteuid(UID)


def keep_reach_over_all() -> None:
    """From now on, read every account's files and signal its processes, in a sandbox whose code may become root."""
    global has_root
    has_root = True
    linux.use_capabilities(linux.CAP_DAC_READ_SEARCH, linux.CAP_KILL)


def become_root() -> None:
    """Return to root for good, in a fork of the agent."""
    if not has_root:
        raise PermissionError("this sandbox has no root")
    os.setresuid(0, 0, 0)
    os.setresgid(0, 0, 0)
    os.setgroups([0])


@contextlib.contextmanager
def as_root() -> Iterator[None]:
    """Return to root for a block, after `become_user`."""
    os.seteuid(0)
    try:
        if has_root:
            os.setegid(0)
        yield
    finally:
        if has_root:
            os.setegid(UID)
        os.seteuid(UID)
        if has_root:
            keep_reach_over_all()
