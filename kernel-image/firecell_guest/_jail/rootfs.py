"""The read-only root that the template and all its sandboxes share."""

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import Any

from firecell_guest._system import cpu_topology, linux
from firecell_guest._system.data_sources import DATA
from firecell_guest._system.guest_setup import (
    DEVICE_LINKS,
    ETC_LINKS,
    STAGING,
    bind_into,
    make_mount_point,
    write_sudo_stub,
)
from firecell_guest._system.user import UID, USER_NAME
from firecell_guest._wire.layout import ENVIRONMENT, HOME, WRITABLE_FOLDERS

DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_MAX_COPIED_BYTES = 2**18
_SPARE_BYTES = 2**23
_LINKS = {
    **{f"dev/{name}": target for name, target in DEVICE_LINKS.items()},
    **{f"etc/{name}": target for name, target in ETC_LINKS.items()},
    "dev/ptmx": "pts/ptmx",
    # Relative, so that what is bound below it lands in this root and not in the host's.
    "var/tmp": "../tmp",
}
_FILES = {
    "etc/passwd": (
        f"{USER_NAME}:x:{UID}:{UID}::{HOME}:/bin/bash\n"
        "root:x:0:0::/root:/bin/false\n"
        "nobody:x:65534:65534::/nonexistent:/bin/false\n"
    ),
    "etc/group": f"root:x:0:\n{USER_NAME}:x:{UID}:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\nprotocols: files\nservices: files\n",
    "etc/resolv.conf": "",
    "etc/shells": "/bin/sh\n/bin/bash\n",
}
_UTC = "/usr/share/zoneinfo/Etc/UTC"


def enter_root(
    scratch: str, binds: dict[str, str], filtered: dict[str, list[str]], image: dict[str, Any] | None = None
) -> None:
    """Replace this process's root. `binds` maps paths inside to host paths.

    `filtered` has the only names that some folders show. None of those lies in a folder that is shown whole.
    All else is the image's, if there is one.
    """
    os.umask(0o022)
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
    _mount_tmpfs(scratch)
    root = Path(scratch)
    for folder in (DATA, "/dev/pts", "/etc", "/proc", STAGING, *WRITABLE_FOLDERS):
        (root / folder[1:]).mkdir(parents=True)
    for name, text in () if image else _FILES.items():
        (root / name).write_text(text)
    (root / "etc/hostname").touch()
    if not image and os.path.exists(_UTC):
        (root / "etc/localtime").symlink_to(_UTC)
    cpu_topology.write_cpu_folder(scratch + cpu_topology.CPU_FOLDER, os.sched_getaffinity(0))
    write_sudo_stub(root / "opt/firecell/bin")
    (root / ENVIRONMENT[1:]).mkdir()
    for name, target in _LINKS.items():
        (root / name).symlink_to(target)
    binds = {**{f"/dev/{name}": f"/dev/{name}" for name in DEVICES}, **binds}
    if image:
        _cover_with_image(root, binds, image)
    for inside in sorted({*binds, *filtered}, key=Path):
        if inside in filtered:
            os.makedirs(scratch + inside, exist_ok=True)
            if names := filtered[inside]:
                plain = [name for name in names if f"{inside}/{name}" not in filtered]
                _show_only(_on_host(inside, binds), scratch + inside, plain)
        else:
            bind_into(binds[inside], scratch + inside)
    linux.make_read_only(scratch)
    # The template's caches go here. Each sandbox mounts its own storage over it.
    _mount_tmpfs(f"{scratch}/var/cache")
    # Linux lets a sandbox mount its own /proc only where one is already in full view.
    linux.mount("proc", f"{scratch}/proc", "proc", linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC)
    linux.pivot_root(scratch)


def _on_host(path: str, binds: dict[str, str]) -> str:
    top = next(str(one) for one in (Path(path), *Path(path).parents) if str(one) in binds)
    return binds[top] + path.removeprefix(top)


def _show_only(source: str, target: str, names: list[str]) -> None:
    """Fill a folder of the root's own, so that nothing that the host later adds or replaces comes into view."""
    os.chmod(target, os.stat(source).st_mode & 0o777 | 0o700)
    for name in names:
        with contextlib.suppress(PermissionError, FileNotFoundError):
            status = os.lstat(f"{source}/{name}")
            if stat.S_ISLNK(status.st_mode) or _is_worth_copying(status, target):
                shutil.copy2(f"{source}/{name}", f"{target}/{name}", follow_symlinks=False)
            else:
                bind_into(f"{source}/{name}", f"{target}/{name}")


def _is_worth_copying(status: os.stat_result, target: str) -> bool:
    """Choose between a copy, which takes memory once, and a mount, which adds to the start of every sandbox."""
    is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_COPIED_BYTES
    return is_small and shutil.disk_usage(target).free > _SPARE_BYTES


def _cover_with_image(root: Path, binds: dict[str, str], image: dict[str, Any]) -> None:
    """Mount the image with `root` on top. That has each mount point, so no link of the image is followed."""
    for name, text in image["files"].items():
        (root / "opt/firecell" / name).write_text(text)
    for inside, outside in binds.items():
        make_mount_point(outside, f"{root}{inside}")
    top = os.open(root, os.O_PATH)
    mount_layers(image["folder"], [f"/proc/self/fd/{top}", *image["layers"]], str(root))
    os.close(top)


def mount_layers(folder: str, layers: list[str], target: str, options: str = "") -> None:
    """Overlay the layers, topmost first. They are relative to `folder`, whose path may be long or hold a colon."""
    os.chdir(folder)
    flags = linux.MS_NOSUID | linux.MS_NODEV
    linux.mount("overlay", target, "overlay", flags, f"lowerdir={':'.join(layers)}{options}")
    os.chdir("/")


def _mount_tmpfs(target: str) -> None:
    linux.mount("tmpfs", target, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=755,size=64m")
