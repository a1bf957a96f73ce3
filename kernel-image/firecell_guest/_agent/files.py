"""The agent's file service. Each operation has a stream of its own, so a slow one holds up nothing else."""

import asyncio
import contextlib
import errno
import functools
import math
import os
import shutil
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, BinaryIO

from firecell_guest._agent import carrying
from firecell_guest._agent.changes import ChangeTracker
from firecell_guest._agent.details import write_metadata
from firecell_guest._agent.folders import describe, list_page, refuse_own_files, remove_tree
from firecell_guest._agent.names import from_wire, is_partial
from firecell_guest._agent.replacing import replacing
from firecell_guest._wire import CHUNK_BYTES, FrameStream, Kind

_Request = dict[str, Any]
# It is given the stream, the absolute path and the request, and returns the value of its last reply.
_Operation = Callable[[FrameStream, str, _Request], Awaitable[object]]


class Files:
    def __init__(self, home: str) -> None:
        self._home = home
        self._tracker = ChangeTracker(home)
        operations: dict[str, _Operation] = {
            "write": self._write,
            "read": self._read,
            "delete": self._delete,
            "list": self._list,
            "stat": self._stat,
            # An older agent would pass over their arguments, so these have names of their own.
            "list_more": self._list,
            "write_with_metadata": self._write,
            "move": self._move,
            "make_folder": self._make_folder,
            "unpack": self._unpack,
        }
        self.services: dict[str, Callable[..., Coroutine[Any, Any, None]]] = {
            name: functools.partial(self._serve, operation) for name, operation in operations.items()
        }
        self.services |= {"save": carrying.save, "load": carrying.load}
        self.calls = {"list_changes": self._tracker.changes}

    async def _serve(self, operation: _Operation, stream: FrameStream, request: _Request) -> None:
        path = self._absolute(request["path"])
        try:
            value = await operation(stream, path, request)
        except ConnectionError:
            raise
        except OSError as error:
            code = errno.errorcode.get(error.errno or errno.EIO, "EIO")
            await stream.write_json(Kind.REPLY, {"error": {"code": code, "message": _describe(error, path)}})
            # Hanging up on a sender would make it lose the reply, so it is the one to hang up.
            while True:
                await stream.read()
        await stream.write_json(Kind.REPLY, {"value": value})

    def _absolute(self, path: str) -> str:
        return f"{self._home}/{from_wire(path)}".removesuffix("/")

    @contextlib.asynccontextmanager
    async def _changing(self, *paths: str) -> AsyncIterator[list[str]]:
        """What is done at the listed paths, even by work that then fails, is the client's doing."""
        changed = list(paths)
        try:
            yield changed
        finally:
            await self._tracker.note_own_changes(changed)

    async def _write(self, stream: FrameStream, path: str, request: _Request) -> None:
        with replacing(path) as file:
            write_metadata(file.fileno(), request.get("metadata", {}))
            await _receive(stream, file)
        await self._tracker.note_own_changes([path])

    async def _unpack(self, stream: FrameStream, path: str, _: _Request) -> None:
        # Few sandboxes need tarfile, and every fork would carry it.
        from firecell_guest._agent.archives import unpack

        with tempfile.TemporaryFile(dir=self._home) as archive:
            await _receive(stream, archive)
            archive.seek(0)
            async with self._changing() as written:
                await unpack(archive, path, written)

    async def _read(self, stream: FrameStream, path: str, _: _Request) -> None:
        # Opening a FIFO would otherwise wait for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            remaining = _regular_size(descriptor)
            await stream.write_json(Kind.REPLY, {"value": remaining})
            while chunk := os.read(descriptor, min(remaining, CHUNK_BYTES)):
                remaining -= len(chunk)
                await stream.write(Kind.DATA, chunk)
                await asyncio.sleep(0)
        finally:
            os.close(descriptor)

    async def _list(self, stream: FrameStream, path: str, request: _Request) -> object:
        depth = request.get("depth") or (math.inf if request["recursive"] else 1)
        return await list_page(path, depth, from_wire(request["after"]), request.get("details", False))

    async def _stat(self, stream: FrameStream, path: str, _: _Request) -> object:
        return describe(path, "", os.lstat(path), is_detailed=True)

    async def _make_folder(self, stream: FrameStream, path: str, _: _Request) -> None:
        os.makedirs(path, exist_ok=True)

    async def _delete(self, stream: FrameStream, path: str, request: _Request) -> None:
        if request["recursive"] and stat.S_ISDIR(os.lstat(path).st_mode):
            async with self._changing(path):
                await remove_tree(path)
        else:
            os.unlink(path)
            await self._tracker.note_own_changes([path])

    async def _move(self, stream: FrameStream, source: str, request: _Request) -> object:
        """Returns False if the destination is in the way."""
        destination = self._absolute(request["destination"])
        os.lstat(source)
        if not request["overwrite"] and os.path.lexists(destination):  # noqa: ASYNC240
            return False
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        _rename(source, destination)
        await self._tracker.note_own_changes([source, destination])
        return True


def _rename(source: str, destination: str) -> None:
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV or not os.access(os.path.dirname(source), os.W_OK, effective_ids=True):
            raise
        # The home and /tmp are two mounts. Left there, a folder would be moved into.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.rmdir(destination)
        shutil.move(source, destination, _copy_plain_file)


def _copy_plain_file(source: str, destination: str) -> None:
    descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    with open(descriptor, "rb") as original:
        _regular_size(descriptor)
        with replacing(destination) as copy:
            shutil.copyfileobj(original, copy)
    shutil.copystat(source, destination)


async def _receive(stream: FrameStream, file: BinaryIO) -> None:
    await stream.write_json(Kind.REPLY, {})
    while (frame := await stream.read(Kind.DATA, Kind.END)).kind is Kind.DATA:
        file.write(frame.parts[0])


def _regular_size(descriptor: int) -> int:
    refuse_own_files(status := os.fstat(descriptor))
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    return status.st_size


def _describe(error: OSError, path: str) -> str:
    """Name the entry at fault, where that is not the one that was asked about."""
    message = error.strerror or str(error)
    culprit = error.filename2 or error.filename
    if isinstance(culprit, str) and culprit != path and not is_partial(os.path.basename(culprit)):
        message += f": {culprit[-400:]!r}"
    return message
