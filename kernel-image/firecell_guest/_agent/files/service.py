"""The agent's file service. Each operation has a stream of its own, so a slow one holds up nothing else."""

import asyncio
import contextlib
import errno
import functools
import math
import os
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, BinaryIO

from firecell_guest._agent.files.changes import ChangeReporter
from firecell_guest._agent.files.folders import (
    describe,
    list_page,
    making_folder,
    regular_size,
    remove_tree,
    resolve_parent,
)
from firecell_guest._agent.files.moving import move
from firecell_guest._agent.files.replacing import NEW_FILE_MODE, replacing
from firecell_guest._agent.files.watch import serve_watch
from firecell_guest._agent.services import Request, Service, error_code, refuse, refusing_on_error
from firecell_guest._system.paths import from_wire, is_partial
from firecell_guest._wire import CHUNK_BYTES, FrameStream, Kind
from firecell_guest._wire.layout import CACHE, HOME, WORK_FOLDERS, WRITABLE_FOLDERS

if TYPE_CHECKING:
    from firecell_guest._agent.files.history import FileHistory

# It is given the stream, the absolute path and the request, and returns the value of its last reply.
_Operation = Callable[[FrameStream, str, Request], Awaitable[object]]

_OUT_OF_HOME = "../../"
_MAX_NAMED_MODES = 2
_ALL_BUT_CACHE = tuple(f"{folder}/" for folder in WRITABLE_FOLDERS if folder != CACHE)


class FileService:
    def __init__(self) -> None:
        self._changes = ChangeReporter(HOME, WORK_FOLDERS)
        operations: dict[str, _Operation] = {
            "write": self._write,
            "read": self._read,
            "delete": self._delete,
            "list": self._list,
            "stat": self._stat,
            "move": self._move,
            "make_folder": self._make_folder,
            "unpack": self._unpack,
        }
        self.services: dict[str, Service] = {
            name: functools.partial(self._serve, operation) for name, operation in operations.items()
        }
        self.services["watch"] = refusing_on_error(serve_watch)
        self.list_changes = self._changes.report

    @functools.cached_property
    def history(self) -> "FileHistory":
        # A sandbox that takes no mark pays nothing for them.
        from firecell_guest._agent.files.history import FileHistory

        return FileHistory(self._changes)

    async def _serve(self, operation: _Operation, stream: FrameStream, request: Request) -> None:
        path = _absolute(request["path"])
        try:
            value = await operation(stream, path, request)
        except ConnectionError:
            raise
        except OSError as error:
            await refuse(stream, error_code(error), _describe(error, path))
            # Hanging up on a sender would make it lose the reply, so it is the one to hang up.
            while True:
                await stream.read()
        await stream.write_json(Kind.REPLY, {"value": value})

    @contextlib.asynccontextmanager
    async def _changing(self, *paths: str) -> AsyncIterator[list[str]]:
        """Credit the client with what is done at the listed paths, even by work that then fails."""
        changed = list(paths)
        try:
            yield changed
        finally:
            await self._changes.ignore_client_changes(changed)

    async def _write(self, stream: FrameStream, path: str, request: Request) -> None:
        _check_allowed(request, path)
        with replacing(path, request.get("mode") or NEW_FILE_MODE, request.get("metadata")) as file:
            await _receive(stream, file)
        await self._changes.ignore_client_changes([os.path.realpath(path)], were_written=True)  # noqa: ASYNC240

    async def _unpack(self, stream: FrameStream, path: str, request: Request) -> None:
        # Few sandboxes need tarfile, and every fork would carry it.
        from firecell_guest._agent.files.archives import unpack

        with tempfile.TemporaryFile(dir="/tmp") as archive:
            await _receive(stream, archive)
            archive.seek(0)
            async with self._changing() as written:
                _check_allowed(request, path)
                await unpack(archive, path, written, functools.partial(_check_allowed, request))

    async def _read(self, stream: FrameStream, path: str, _: Request) -> None:
        # Opening a FIFO would otherwise wait for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            remaining = regular_size(os.fstat(descriptor))
            await stream.write_json(Kind.REPLY, {"value": remaining})
            while chunk := os.read(descriptor, min(remaining, CHUNK_BYTES)):
                remaining -= len(chunk)
                await stream.write(Kind.DATA, chunk)
                await asyncio.sleep(0)
        finally:
            os.close(descriptor)

    async def _list(self, stream: FrameStream, path: str, request: Request) -> object:
        depth = request.get("depth") or (math.inf if request["recursive"] else 1)
        return await list_page(path, depth, from_wire(request["after"]), request.get("details", False))

    async def _stat(self, stream: FrameStream, path: str, _: Request) -> object:
        return describe(path, "", os.lstat(path), is_detailed=True)

    async def _make_folder(self, stream: FrameStream, path: str, request: Request) -> None:
        _check_allowed(request, path)
        with making_folder(path, request.get("mode") or 0o777):
            pass

    async def _delete(self, stream: FrameStream, path: str, request: Request) -> None:
        _check_allowed(request, path, resolve_parent)
        if request["recursive"] and stat.S_ISDIR(os.lstat(path).st_mode):
            async with self._changing(path):
                await remove_tree(path)
        else:
            os.unlink(path)
            await self._changes.ignore_client_changes([path])

    async def _move(self, stream: FrameStream, source: str, request: Request) -> object:
        """Move an entry. Return False if the destination is in the way."""
        destination = _absolute(request["destination"])
        for path in (source, destination):
            _check_allowed(request, path, resolve_parent)
        os.lstat(source)
        if not request["overwrite"] and os.path.lexists(destination):  # noqa: ASYNC240
            return False
        with making_folder(os.path.dirname(destination)):
            await move(source, destination)
        await self._changes.ignore_client_changes([source, destination])
        return True


def _absolute(path: str) -> str:
    """Make a request's path absolute. One outside the home climbs out of it first, and no other has `..`."""
    if path.startswith(_OUT_OF_HOME):
        return f"/{from_wire(path.removeprefix(_OUT_OF_HOME))}"
    return f"{HOME}/{from_wire(path)}".removesuffix("/")


def _check_allowed(request: Request, path: str, resolve: Callable[[str], str] = os.path.realpath) -> None:
    """Refuse a change to the cache, if the host asks. It has judged the path, but cannot see where links lead."""
    if request.get("spares_cache") and not f"{resolve(path)}/".startswith(_ALL_BUT_CACHE):
        raise OSError(errno.ECANCELED, "Not allowed", path)


async def _receive(stream: FrameStream, file: BinaryIO) -> None:
    await stream.write_json(Kind.REPLY, {})
    while (frame := await stream.read(Kind.DATA, Kind.END)).kind is Kind.DATA:
        file.write(frame.parts[0])


def _describe(error: OSError, path: str) -> str:
    """Describe an error. It names the entry at fault, where that is not the one that was asked about."""
    message = error.strerror or str(error)
    culprit = error.filename2 or error.filename
    if not isinstance(culprit, str):
        return message
    if error.errno == errno.EACCES and (cause := _forbidding_modes(error.filename, culprit)):
        return f"{message}: {cause}"
    if culprit != path and not is_partial(os.path.basename(culprit)):
        message += f": {culprit[-400:]!r}"
    return message


def _forbidding_modes(*paths: str) -> str:
    """Name those of these, and of the folders on the way to them, that lack one of the user's usual permissions."""
    found = {}
    for path in map(PurePath, paths):
        for place in map(str, (path, *path.parents)):
            with contextlib.suppress(OSError):
                if (status := os.stat(place)).st_uid == os.geteuid():
                    usual = 0o700 if stat.S_ISDIR(status.st_mode) else 0o600
                    if status.st_mode & usual != usual:
                        found[place] = f"{place[-400:]!r} has the mode {stat.S_IMODE(status.st_mode):04o}"
    return ", and ".join(list(found.values())[:_MAX_NAMED_MODES])
