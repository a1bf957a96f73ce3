"""Moving a file or a folder, whole or not at all, also from one writable folder to another."""

import asyncio
import collections
import contextlib
import errno
import os
import shutil
import stat

from firecell_guest._agent.files.folders import regular_size, remove_tree, resolve_parent, walk_storage
from firecell_guest._agent.tasks import paced
from firecell_guest._system import guest_setup, user
from firecell_guest._system.paths import partial_name
from firecell_guest._wire.layout import WRITABLE_FOLDERS

_PIECE_BYTES = 2**20


async def move(source: str, destination: str) -> None:
    try:
        os.rename(source, destination)
    except OSError as error:
        paths = resolve_parent(source), resolve_parent(destination)
        inside = tuple(f"{folder}/" for folder in WRITABLE_FOLDERS)
        is_inside = all(path.startswith(inside) for path in paths)
        if error.errno != errno.EXDEV or not (is_inside or user.has_root):
            raise
        is_one_device = is_inside and len({os.stat(os.path.dirname(path)).st_dev for path in paths}) == 1
        await (_move_across if is_one_device else _move_by_copying)(*paths)


async def _move_by_copying(source: str, destination: str) -> None:
    """Move between a disk, shared memory and the layer over the image."""
    partial, folders = os.path.join(os.path.dirname(destination), partial_name()), []
    try:
        async for path, status in paced(walk_storage(source)):
            if not os.access(parent := os.path.dirname(path), os.W_OK, effective_ids=True):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), parent)
            copy = partial + path.removeprefix(source)
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(copy)
                folders.append((path, copy))
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(path), copy)
            else:
                await _copy(path, copy)
            # As in `mv`, only root can keep another account's ownership.
            with contextlib.suppress(PermissionError):
                os.lchown(copy, status.st_uid, status.st_gid)
        for path, copy in folders:
            shutil.copystat(path, copy)
        os.rename(partial, destination)
    except OSError as error:
        with contextlib.suppress(OSError):
            await _remove(partial)
        raise OSError(error.errno, error.strerror, source, None, destination) from None
    await _remove(source)


async def _remove(path: str) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        await remove_tree(path)
    else:
        os.unlink(path)


async def _move_across(source: str, destination: str) -> None:
    """Move between writable folders.

    Snapshots and the tracking of changes count on no hard link leaving its folder, so such a file is copied.
    """
    copies: dict[str, str] = {}
    try:
        for names in await _linked_outside(source):
            copies[names[0]] = first = f"/tmp/{partial_name()}"
            await _copy(source + names[0], first)
            for name in names[1:]:
                copies[name] = f"/tmp/{partial_name()}"
                os.link(first, copies[name])
        _rename(source, destination)
        for name, copy in copies.items():
            _put_in_place(copy, destination + name)
    finally:
        for copy in copies.values():
            with contextlib.suppress(OSError):
                os.unlink(copy)


async def _linked_outside(top: str) -> list[list[str]]:
    """For each file that also has a name outside `top`, return what its paths add to `top`."""
    names = collections.defaultdict(list)
    async for path, status in paced(walk_storage(top)):
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            names[status.st_ino, status.st_nlink].append(path.removeprefix(top))
    return [found for (_, count), found in names.items() if len(found) < count]


async def _copy(source: str, destination: str) -> None:
    """Copy a file in pieces. One on a disk can take longer than the host waits for the agent's other answers."""
    with os.fdopen(os.open(source, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as original:
        regular_size(os.fstat(original.fileno()))
        with open(destination, "xb") as copy:  # noqa: ASYNC230
            while piece := original.read(_PIECE_BYTES):
                copy.write(piece)
                await asyncio.sleep(0)
    shutil.copystat(source, destination)


def _put_in_place(copy: str, path: str) -> None:
    """Rename a copy to its path, even if that folder is read-only."""
    mode = os.stat(folder := os.path.dirname(path)).st_mode
    os.chmod(folder, mode | stat.S_IWUSR)
    try:
        _rename(copy, path)
    finally:
        os.chmod(folder, mode)


def _rename(source: str, destination: str) -> None:
    """Rename within the shared storage. Each writable folder is a mount, which a plain rename cannot leave."""
    try:
        os.rename(source[1:], destination[1:], src_dir_fd=guest_setup.storage, dst_dir_fd=guest_setup.storage)
    except OSError as error:
        raise OSError(error.errno, error.strerror, source, None, destination) from None
