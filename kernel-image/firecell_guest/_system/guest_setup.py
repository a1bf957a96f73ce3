"""The set-up that every backend gives a sandbox: bounded storage, terminals, a loopback and resource limits."""

import contextlib
import fcntl
import os
import resource
import socket
import struct
from collections.abc import Container, Iterable
from pathlib import Path

from firecell_guest._system import linux
from firecell_guest._system.user import UID
from firecell_guest._wire.layout import SCRATCH_FOLDERS, SHARED_MEMORY, WORK_FOLDERS, WRITABLE_FOLDERS
from firecell_guest._wire.network import HOSTNAME_ADDRESS

# Where a sandbox mounts its storage before it hands out the parts.
STAGING = "/run/storage"
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}
ETC_LINKS = {"mtab": "../proc/self/mounts"}

_BYTES_PER_INODE = 8192
# The agent's own limit, and the most that it can give a kernel.
_OPEN_FILES, _MAX_OPEN_FILES = 4096, 65_536
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

# A descriptor of the top of the sandbox's storage, which no path leads to.
storage = -1


def write_sudo_stub(folder: Path) -> None:
    """Write a `sudo` that says why it cannot work."""
    folder.mkdir(parents=True)
    (folder / "sudo").write_text("#!/bin/sh\necho 'sudo: this firecell sandbox has no root' >&2\nexit 1\n")
    (folder / "sudo").chmod(0o755)


def hostname_files(hostname: str, hosts: str) -> dict[str, str]:
    """Return the files of /etc that give a machine its name. `hosts` is the text of that file without it."""
    return {"hostname": f"{hostname}\n", "hosts": f"{hosts.rstrip()}\n{HOSTNAME_ADDRESS} {hostname}\n"}


def bring_up_loopback() -> None:
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def mount_terminals() -> None:
    options = "newinstance,ptmxmode=666,mode=620,max=32"
    linux.mount("devpts", "/dev/pts", "devpts", linux.MS_NOSUID | linux.MS_NOEXEC, options)


def mount_storage(disk_mb: int, binds: Iterable[str] = (), limits_inodes: bool = True, flags: int = 0) -> None:
    """Mount the writable folders. One tmpfs serves every writable folder, so one limit covers them all."""
    size = storage_size_options(disk_mb) if limits_inodes else f"size={disk_mb}m"
    # On gVisor a cell could otherwise open the agent's descriptor of it.
    linux.mount("tmpfs", STAGING, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV | flags, f"mode=711,{size}")
    _hand_out_storage([path.removeprefix("/var") if path.startswith("/var/tmp/") else path for path in binds])


def use_disk(memory_mb: int) -> None:
    """Mount the writable folders from the empty disk that is at STAGING. Shared memory stays in memory."""
    os.chmod(STAGING, 0o711)
    _hand_out_storage([])
    # When it is full, there must be room for a kernel to start.
    options = f"mode=1777,uid={UID},gid={UID},size={memory_mb // 2}m"
    linux.mount("tmpfs", SHARED_MEMORY, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, options)


def _hand_out_storage(binds: list[str]) -> None:
    global storage
    for folder in WRITABLE_FOLDERS:
        os.makedirs(STAGING + folder)
        os.chmod(STAGING + folder, 0o1777 if folder in SCRATCH_FOLDERS else 0o755)
        # The Python environment may be installed under the very folder that is about to be covered.
        covered = [path for path in binds if path.startswith(f"{folder}/")]
        for path in covered:
            bind_into(path, STAGING + path)
        # So may an image have files there, which stay in view, read-only.
        if folder in WORK_FOLDERS and not covered:
            mirror(folder, STAGING + folder)
        # Last, since gVisor's root may not write in the user's folders.
        os.chown(STAGING + folder, UID, UID)
        linux.bind(STAGING + folder, folder)
    storage = os.open(STAGING, os.O_PATH)
    # Covering it is quicker than unmounting it, which waits for an RCU grace period.
    linux.mount("tmpfs", STAGING, "tmpfs", linux.MS_RDONLY, "size=4k")


def storage_size_options(disk_mb: int) -> str:
    return f"size={disk_mb}m,nr_inodes={1024 + disk_mb * 2**20 // _BYTES_PER_INODE}"


def bind_into(source: str, target: str) -> None:
    make_mount_point(source, target)
    linux.bind(source, target)


def mirror(source: str, target: str, but: Container[str] = ()) -> None:
    """Show each entry of one folder in another, which can then be given more."""
    for entry in list(os.scandir(source)):
        if entry.path in but:
            continue
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), f"{target}/{entry.name}")
        else:
            bind_into(entry.path, f"{target}/{entry.name}")


def make_mount_point(source: str, target: str) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        Path(target).touch()


def set_resource_limits() -> None:
    """Turn off core dumps, and set the limit of open files that every later process inherits."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Only the root of a virtual machine may raise it.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _MAX_OPEN_FILES))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, most), most))
