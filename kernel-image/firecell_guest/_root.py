"""For an agent that starts as root of a kernel of its own, in a microVM or on gVisor."""

import contextlib
import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

from firecell_guest import _linux
from firecell_guest._account import UID
from firecell_guest._fittings import ETC_LINKS, files_naming, mirror
from firecell_guest._wire.folders import WORK_FOLDERS
from firecell_guest._wire.outlet import HOSTNAME_ADDRESS

_BOOT_ID = Path("/opt/firecell/boot_id")
_OWN_ROOT = "/media"


def enter_own_root() -> None:
    """The image is read-only, so enter a root that has all of it, more mount points and an /etc of its own."""
    working_folder = os.getcwd()
    _linux.mount("tmpfs", _OWN_ROOT, "tmpfs", _linux.MS_NOSUID | _linux.MS_NODEV, "mode=755")
    os.mkdir(f"{_OWN_ROOT}/mnt")
    for folder in ("/", "/mnt"):
        mirror(folder, _OWN_ROOT + folder, but=(_OWN_ROOT, "/etc", "/mnt", *WORK_FOLDERS))
    _copy_settings(f"{_OWN_ROOT}/etc")
    for folder in WORK_FOLDERS:
        os.mkdir(_OWN_ROOT + folder)
        if os.path.isdir(folder):
            _linux.bind(folder, _OWN_ROOT + folder)
    _linux.pivot_root(_OWN_ROOT)
    os.chdir(working_folder)


def _copy_settings(target: str) -> None:
    """A copy of /etc can take the machine's name, and what a container's runtime would add."""
    # On gVisor even root cannot read another owner's private files.
    with contextlib.suppress(shutil.Error):
        shutil.copytree("/etc", target, symlinks=True)
    for copy in Path(target).rglob("*"):
        owner = Path("/etc", copy.relative_to(target)).lstat()
        os.lchown(copy, owner.st_uid, owner.st_gid)
    for name, link in ETC_LINKS.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(link, f"{target}/{name}")
    # An image may have made these links to places that cannot be written.
    hosts = Path("/etc/hosts").read_text() if os.path.exists("/etc/hosts") else ""
    for name, text in files_naming(socket.gethostname() or "firecell", hosts).items():
        Path(target, name).unlink(missing_ok=True)
        Path(target, name).write_text(text)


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
    # The last line has the old name.
    hosts = Path("/etc/hosts").read_text().rpartition(f"\n{HOSTNAME_ADDRESS} ")[0]
    for name, text in files_naming(hostname, hosts).items():
        Path("/etc", name).write_text(text)
    _BOOT_ID.write_text(f"{uuid.uuid4()}\n")
