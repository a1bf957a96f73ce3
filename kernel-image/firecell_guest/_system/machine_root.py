"""The root folder and identity of a guest that starts as root of its own kernel, in a microVM or on gVisor."""

import contextlib
import os
import shutil
import socket
import uuid
from pathlib import Path

from firecell_guest._system import linux
from firecell_guest._system.guest_setup import ETC_LINKS, hostname_files, mirror
from firecell_guest._wire.layout import WORK_FOLDERS
from firecell_guest._wire.network import HOSTNAME_ADDRESS

_BOOT_ID = Path("/opt/firecell/boot_id")
_OWN_ROOT = "/media"
_FIRST_NAME = "firecell"


def enter_own_root() -> None:
    """Enter a root that has all of the read-only image, more mount points and an /etc of its own."""
    working_folder = os.getcwd()
    linux.mount("tmpfs", _OWN_ROOT, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=755")
    os.mkdir(f"{_OWN_ROOT}/mnt")
    for folder in ("/", "/mnt"):
        mirror(folder, _OWN_ROOT + folder, but=(_OWN_ROOT, "/etc", "/mnt", *WORK_FOLDERS))
    _copy_etc(f"{_OWN_ROOT}/etc")
    for folder in WORK_FOLDERS:
        os.mkdir(_OWN_ROOT + folder)
        if os.path.isdir(folder):
            linux.bind(folder, _OWN_ROOT + folder)
    linux.pivot_root(_OWN_ROOT)
    os.chdir(working_folder)


def complete_writable_root() -> None:
    """Give a root that is a writable layer over the image what `enter_own_root` gives any other."""
    _complete_etc("/etc")
    for folder in WORK_FOLDERS:
        os.makedirs(folder, exist_ok=True)


def _copy_etc(target: str) -> None:
    # On gVisor even root cannot read another owner's private files.
    with contextlib.suppress(shutil.Error):
        shutil.copytree("/etc", target, symlinks=True)
    for copy in Path(target).rglob("*"):
        owner = Path("/etc", copy.relative_to(target)).lstat()
        os.lchown(copy, owner.st_uid, owner.st_gid)
    _complete_etc(target)


def _complete_etc(target: str) -> None:
    """Add the machine's name, and what else a container's runtime would."""
    for name, link in ETC_LINKS.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(link, f"{target}/{name}")
    # An image may have made these links to places that cannot be written.
    hosts = Path("/etc/hosts").read_text() if os.path.exists("/etc/hosts") else ""
    for name, text in hostname_files(socket.gethostname() or _FIRST_NAME, hosts).items():
        Path(target, name).unlink(missing_ok=True)
        Path(target, name).write_text(text)


def cover_boot_id() -> None:
    """Bind a file over the boot id, since the kernel's own cannot be changed."""
    _BOOT_ID.touch()
    linux.bind(str(_BOOT_ID), "/proc/sys/kernel/random/boot_id")


def rename_machine(hostname: str) -> None:
    """Give a copy of a machine its own hostname and boot id."""
    own_line = f"{HOSTNAME_ADDRESS} {socket.gethostname() or _FIRST_NAME}"
    socket.sethostname(hostname)
    _BOOT_ID.write_text(f"{uuid.uuid4()}\n")
    # A sandbox with root may have edited or removed these files.
    with contextlib.suppress(OSError, UnicodeError):
        others = [line for line in Path("/etc/hosts").read_text().splitlines() if line != own_line]
        for name, text in hostname_files(hostname, "\n".join(others)).items():
            Path("/etc", name).write_text(text)
