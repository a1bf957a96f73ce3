"""For an agent that starts as root of a kernel of its own, in a microVM or on gVisor."""

import contextlib
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

from firecell_guest import _linux
from firecell_guest._account import UID
from firecell_guest._fittings import mirror
from firecell_guest._wire.folders import WORK_FOLDERS

_BOOT_ID = Path("/opt/firecell/boot_id")
_OWN_ROOT = "/media"


def enter_own_root() -> None:
    """The image is read-only and lacks some mount points, so enter a root that has all of it and those."""
    working_folder = os.getcwd()
    _linux.mount("tmpfs", _OWN_ROOT, "tmpfs", _linux.MS_NOSUID | _linux.MS_NODEV, "mode=755")
    os.mkdir(f"{_OWN_ROOT}/mnt")
    for folder in ("/", "/mnt"):
        mirror(folder, _OWN_ROOT + folder, but=(_OWN_ROOT, "/mnt", *WORK_FOLDERS))
    for folder in WORK_FOLDERS:
        os.mkdir(_OWN_ROOT + folder)
        if os.path.isdir(folder):
            _linux.bind(folder, _OWN_ROOT + folder)
    _linux.pivot_root(_OWN_ROOT)
    os.chdir(working_folder)


def become_user() -> None:
    """Files are opened with the user's rights. The real uid stays root, which no cell can signal or trace."""
    with open(os.devnull, "r+b") as nothing:
        for console in range(3):
            os.dup2(nothing.fileno(), console)
    _linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.seteuid(UID)


@contextlib.contextmanager
def as_root() -> Iterator[None]:
    os.seteuid(0)
    try:
        yield
    finally:
        os.seteuid(UID)


def cover_boot_id() -> None:
    """The kernel's own cannot be changed."""
    _BOOT_ID.touch()
    _linux.bind(str(_BOOT_ID), "/proc/sys/kernel/random/boot_id")


def rename_machine(hostname: str) -> None:
    socket.sethostname(hostname)
    _BOOT_ID.write_text(f"{uuid.uuid4()}\n")
