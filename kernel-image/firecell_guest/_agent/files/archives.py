"""Unpacking a tar archive. It is done in the sandbox, so that a bad one costs only the sandbox's memory and time."""

import asyncio
import errno
import math
import os
import tarfile
from collections.abc import Callable
from pathlib import PurePath
from typing import BinaryIO

from firecell_guest._agent.files.replacing import check_writable, replacing
from firecell_guest._agent.tasks import paced, run_paced
from firecell_guest._wire import CHUNK_BYTES

_MAX_MEMBERS = 100_000
_MAX_NAME_BYTES = 255


async def unpack(source: BinaryIO, top: str, written: list[str], check_allowed: Callable[[str], None]) -> None:
    """Unpack an archive, unless any of it is unsound or does not fit. `written` grows by each file's path."""
    archive, members = await _read_members(source, os.fstatvfs(source.fileno()))
    # Folders first, and the outer ones first of all, so that each is made with its own mode.
    members.sort(key=lambda one: len(PurePath(one.name).parts) if one.isdir() else math.inf)
    files = {PurePath(one.name) for one in members if not one.isdir()}
    async for member in paced(members):
        check_allowed(path := str(PurePath(top, member.name)))
        _check_place(path, member.isdir())
        if not files.isdisjoint(PurePath(member.name, "any" if member.isdir() else "").parents):
            raise OSError(errno.ENOTDIR, "The archive has a file and a folder of one name", path)
    async for member in paced(members):
        # Again, since other requests have been served meanwhile.
        check_allowed(path := str(PurePath(top, member.name)))
        if member.isdir():
            os.makedirs(path, member.mode & 0o755 | 0o700, exist_ok=True)
        elif content := archive.extractfile(member):
            with replacing(path, member.mode & 0o755 | 0o600) as file:
                while chunk := content.read(CHUNK_BYTES):
                    file.write(chunk)
                    await asyncio.sleep(0)
            written.append(os.path.realpath(path))  # noqa: ASYNC240
    os.makedirs(top, exist_ok=True)


def _check_place(path: str, is_folder: bool) -> None:
    if os.path.isdir(path) if is_folder else check_writable(path):
        return
    nearest = next(one for one in (path, *map(str, PurePath(path).parents)) if os.path.exists(one))
    if not os.path.isdir(nearest):
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), nearest)
    if not os.access(nearest, os.W_OK, effective_ids=True):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), nearest)


async def _read_members(source: BinaryIO, disk: os.statvfs_result) -> tuple[tarfile.TarFile, list[tarfile.TarInfo]]:
    blocks, inodes = disk.f_bavail, disk.f_favail if disk.f_files else _MAX_MEMBERS
    try:
        archive = tarfile.open(fileobj=source)  # noqa: SIM115
        members: list[tarfile.TarInfo] = []
        async for member in paced(archive):
            _check(member, len(members))
            # Before the next header is sought, which would decompress all that this member claims.
            blocks, inodes = blocks - math.ceil(member.size / disk.f_frsize), inodes - 1
            if min(blocks, inodes) < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            members.append(member)
        # tarfile takes a damaged or missing header for the end, and only a read to the end checks gzip's sum.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is damaged or cut short")
        await run_paced(iter(lambda: archive.fileobj.read(tarfile.RECORDSIZE), b""))
    except Exception as error:
        if min(blocks, inodes) < 0:
            raise
        # Each decompressor has errors of its own.
        cause = "it is not a tar archive, plain or compressed" if "\n" in str(error) else str(error)[:1000]
        raise OSError(errno.EINVAL, f"cannot unpack the archive: {cause}") from None
    return archive, members


def _check(member: tarfile.TarInfo, count_before: int) -> None:
    if count_before == _MAX_MEMBERS:
        raise ValueError(f"it has more than {_MAX_MEMBERS:,} members")
    if member.name.startswith("/") or ".." in member.name.split("/") or "\0" in member.name:
        raise ValueError(f"{member.name!r} would land outside the folder")
    if max(map(len, os.fsencode(member.name).split(b"/"))) > _MAX_NAME_BYTES:
        raise ValueError(f"{member.name[:400]!r} has too long a name")
    if not (member.isreg() or member.isdir()):
        raise ValueError(f"{member.name!r} is not a regular file or a folder")
