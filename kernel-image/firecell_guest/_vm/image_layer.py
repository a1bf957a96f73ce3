"""The writable layer over the image, in a microVM whose sandbox has root.

The warm snapshot has one in memory, with what the guest's start wrote. Each sandbox lays its own over that.
"""

import os
import subprocess

from firecell_guest._system import linux, machine_root
from firecell_guest._system.guest_setup import STAGING
from firecell_guest._wire.layout import CACHE, HOME

_NEW_ROOT = "/media"
_UPPER, _WORK = f"{STAGING}/upper", f"{STAGING}/work"
# The home is a mount so that it can move too, and the warm kernel's working folder with it.
_MOUNTS = ("/dev", "/proc", "/sys", "/opt/firecell", CACHE, HOME, STAGING)


def prepare() -> None:
    working_folder = os.getcwd()
    subprocess.run(["/usr/sbin/modprobe", "overlay"], check=True)
    for folder in (HOME, STAGING):
        linux.mount("tmpfs", folder, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=755")
    enter()
    machine_root.complete_writable_root()
    os.chdir(working_folder)


def enter() -> None:
    """Give every process a new root, whose changes go to the file system at STAGING."""
    for folder in (_UPPER, _WORK):
        os.mkdir(folder, 0o755)
        os.chown(folder, 0, 0)
    # Without `redirect_dir`, the image's folders could not be renamed. `volatile` spares dpkg its many syncs.
    options = f"lowerdir=/,upperdir={_UPPER},workdir={_WORK},redirect_dir=on,volatile"
    linux.mount("overlay", _NEW_ROOT, "overlay", 0, options)
    for folder in _MOUNTS:
        linux.mount(folder, _NEW_ROOT + folder, None, linux.MS_MOVE)
    linux.pivot_root(_NEW_ROOT)
