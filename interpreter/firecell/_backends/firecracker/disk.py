"""A microVM's disk: a sparse file, which starts as an empty ext4 file system. The host only ever copies it."""

import contextlib
import errno
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from firecell._backends import host
from firecell._backends.firecracker.hardware import DISK
from firecell._backends.firecracker.jailer import FirecrackerJail
from firecell._errors import BackendUnavailable, DiskFull
from firecell._images.commands import SYSTEM_PATH
from firecell._util.files import blocks_with_data, sync
from firecell._util.threads import run_in_thread

_INODES_PER_MB, _SPARE_INODES = 64, 256
# Listed in full, so that the host's mke2fs.conf has no say. Without a journal and copies of the superblock, and with
# inode tables that are written only when used, an empty terabyte takes a megabyte.
_MKFS_OPTIONS = (
    *("-q", "-F", "-b", "4096", "-I", "256", "-m", "0", "-G", "1024"),
    "-Onone,dir_index,dir_nlink,ea_inode,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,large_file,"
    "sparse_super,sparse_super2,uninit_bg",
    "-Elazy_itable_init=1,nodiscard,num_backup_sb=0",
)
_COPIES_WHILE_RUNNING = 2
# A copy leaves this much of the host's disk, since running guests lose any write that finds it full.
_SPARE_BYTES = 2**28


class Disk:
    """The disk of the machine in a jail. The host uses a link that Firecracker cannot reach.

    Beside it is the copy that the latest snapshot has. The disk's modification time is set to zero before it is
    copied, so the two are equal for as long as that time stays zero.
    """

    def __init__(self, jail: FirecrackerJail) -> None:
        self._jail = jail
        self._file = jail.origin / DISK
        self._copy = jail.origin / "disk-copy"
        self._partial = jail.origin / "disk-copy.partial"

    def taken_bytes(self) -> int:
        """Return what the guest's writes take of the host's disk."""
        return _taken_bytes(self._file)

    async def create(self, size_mb: int) -> None:
        """Give the jail an empty disk. Firecracker must have started, and no guest."""
        with _reporting_full_host():
            await run_in_thread(functools.partial(_write_empty, self._file, size_mb))
            self._attach()

    def create_placeholder(self) -> None:
        """Give the jail a drive of no size, for a warm snapshot."""
        self._file.touch()
        self._attach()

    async def restore(self, saved: Path) -> None:
        with _reporting_full_host():
            await _copy_file(saved, self._file)
            os.utime(self._file, (0, 0))
            self._copy.hardlink_to(saved)
            self._attach()

    async def prepare_to_save(self) -> None:
        """Do what can be done while the guest runs. Unless it keeps writing, that leaves `save` nothing to copy."""
        if not self._file.exists():
            return
        for _ in range(_COPIES_WHILE_RUNNING):
            await self._update_copy()
        # Firecracker syncs it during the pause.
        await run_in_thread(functools.partial(sync, self._file))

    async def save(self, target: Path) -> None:
        """Save the disk of a paused guest, if it has one."""
        if self._file.exists():
            await self._update_copy()
            os.link(self._copy, target)

    async def remove_partial_copy(self) -> None:
        await _remove(self._partial)

    async def _update_copy(self) -> None:
        if self._copy.exists() and self._file.stat().st_mtime_ns == 0:
            return
        await _remove(self._copy)
        # This waits for a write that is under way.
        await run_in_thread(functools.partial(os.utime, self._file, (0, 0)))
        try:
            await _copy_file(self._file, self._partial)
            self._partial.chmod(0o444)
            self._partial.rename(self._copy)
        finally:
            await self.remove_partial_copy()

    def _attach(self) -> None:
        os.chown(self._file, self._jail.root.stat().st_uid, -1)
        self._file.chmod(0o600)
        (self._jail.root / DISK).hardlink_to(self._file)


def _write_empty(path: Path, size_mb: int) -> None:
    with path.open("xb") as file:
        for offset, block in _empty_file_system(size_mb):
            file.seek(offset)
            file.write(block)
        file.truncate(size_mb * 2**20)


@functools.lru_cache(16)
def _empty_file_system(size_mb: int) -> list[tuple[int, bytes]]:
    """Return the blocks that are not all zeros, with their offsets."""
    if not (mkfs := shutil.which("mkfs.ext4", path=SYSTEM_PATH)):
        raise BackendUnavailable("a microVM's disk needs mkfs.ext4; install e2fsprogs")
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(size_mb * 2**20)
        command = [mkfs, *_MKFS_OPTIONS, "-N", str(size_mb * _INODES_PER_MB + _SPARE_INODES), file.name]
        if (done := subprocess.run(command, capture_output=True, text=True, env={}, check=False)).returncode:
            raise _tool_error(done.stderr)
        return list(blocks_with_data(file.fileno()))


async def _copy_file(source: Path, target: Path) -> None:
    has_room = shutil.disk_usage(target.parent).free >= _taken_bytes(source) + _SPARE_BYTES
    options = ["--reflink=auto", "--sparse=always"] if has_room else ["--reflink=always"]
    has_failed, output = await host.run_tool(["cp", *options, source, target], os.defpath)
    if has_failed:
        raise _tool_error(output if has_room else os.strerror(errno.ENOSPC))


def _taken_bytes(file: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return file.stat().st_blocks * 512
    return 0


def _tool_error(output: str) -> OSError:
    return OSError(errno.ENOSPC if os.strerror(errno.ENOSPC) in output else errno.EIO, output.strip())


async def _remove(file: Path) -> None:
    """Remove a file in a thread, since freeing gigabytes takes a while."""
    await run_in_thread(functools.partial(file.unlink, missing_ok=True))


@contextlib.contextmanager
def _reporting_full_host() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise DiskFull("the host's disk has no room for the sandbox's disk") from None
        raise
