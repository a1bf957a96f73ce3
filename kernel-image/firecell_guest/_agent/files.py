"""The agent's file service. Each transfer has a stream of its own, so a slow one holds up nothing else."""

import asyncio
import contextlib
import errno
import os
import secrets
import stat
from collections.abc import AsyncIterator
from typing import Any

from firecell_guest._agent.changes import PARTIAL_PREFIX, ChangeTracker
from firecell_guest._wire import CHUNK_BYTES, FrameStream, Kind


class Files:
    def __init__(self, home: str) -> None:
        self._home = home
        self._tracker = ChangeTracker(home)
        self.services = {"write": self.write, "read": self.read, "delete": self.delete}
        self.calls = {"list_changes": self._tracker.changes}

    async def write(self, stream: FrameStream, request: dict[str, Any]) -> None:
        """Receive a file, which takes its name only once it is complete."""
        path = os.path.join(self._home, request["path"])
        partial = os.path.join(os.path.dirname(path), PARTIAL_PREFIX + secrets.token_hex(8))
        async with _reporting_errors(stream):
            try:
                with open(_create_beside(path, partial), "wb") as file:  # noqa: ASYNC230
                    await stream.write_json(Kind.REPLY, {})
                    while (frame := await stream.read(Kind.DATA, Kind.END)).kind is Kind.DATA:
                        file.write(frame.parts[0])
                os.replace(partial, path)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(partial)
                raise
            await self._tracker.note_own_change(path)
            await stream.write_json(Kind.REPLY, {})

    async def read(self, stream: FrameStream, request: dict[str, Any]) -> None:
        async with _reporting_errors(stream):
            # Opening a FIFO would otherwise wait for a writer.
            descriptor = os.open(os.path.join(self._home, request["path"]), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                remaining = _regular_size(descriptor)
                await stream.write_json(Kind.REPLY, {"value": remaining})
                while chunk := os.read(descriptor, min(remaining, CHUNK_BYTES)):
                    remaining -= len(chunk)
                    await stream.write(Kind.DATA, chunk)
                    await asyncio.sleep(0)
                await stream.write(Kind.END)
            finally:
                os.close(descriptor)

    async def delete(self, stream: FrameStream, request: dict[str, Any]) -> None:
        path = os.path.join(self._home, request["path"])
        async with _reporting_errors(stream):
            os.unlink(path)
            await self._tracker.note_own_change(path)
            await stream.write_json(Kind.REPLY, {})


def _create_beside(path: str, partial: str) -> int:
    """Open `partial` to become `path`, failing now if `path` cannot be replaced."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = 0o644
        os.makedirs(os.path.dirname(path), exist_ok=True)
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    return os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode))


def _regular_size(descriptor: int) -> int:
    status = os.fstat(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    # Through a link to /proc/self, a cell could offer the agent's own files, which it may not open itself.
    if not stat.S_ISREG(status.st_mode) or status.st_dev == os.stat("/proc").st_dev:
        raise OSError(errno.EINVAL, "Not a regular file")
    return status.st_size


@contextlib.asynccontextmanager
async def _reporting_errors(stream: FrameStream) -> AsyncIterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        code = errno.errorcode.get(error.errno or errno.EIO, "EIO")
        await stream.write_json(Kind.REPLY, {"error": {"code": code, "message": error.strerror or str(error)}})
        # Hanging up on a sender would make it lose the reply, so it is the one to hang up.
        while True:
            await stream.read()
