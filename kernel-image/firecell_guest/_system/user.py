"""The account that code runs as, on every backend."""

import contextlib
import os
from collections.abc import Iterator

from firecell_guest._system import linux

USER_NAME = "user"
UID = 1000


def become_user() -> None:
    """Take the user's uid, for its rights on files. The real uid stays root, which no cell can signal or trace."""
    with open(os.devnull, "r+b") as nothing:
        for console in range(3):
            os.dup2(nothing.fileno(), console)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.seteuid(UID)


@contextlib.contextmanager
def as_root() -> Iterator[None]:
    """Return to root for a block, after `become_user`."""
    os.seteuid(0)
    try:
        yield
    finally:
        os.seteuid(UID)
