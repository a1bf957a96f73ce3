"""Move files through the door, and hear which ones a cell changed."""

import asyncio
import contextlib
import functools
import mimetypes
import posixpath
from collections.abc import AsyncIterable, AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct

from firecell._backends.base import Machine
from firecell._backends.door import ANSWER_S, Reply, decode, only_part, open_stream, read_reply
from firecell._core.relay import Relay
from firecell._errors import DiskFull, FileNotFound, InvalidRequest, RequestTooLarge, SandboxFailed
from firecell._models.executions import MAX_FILE_CHANGES, FileChange
from firecell._models.paths import relative_path
from firecell_guest._wire import CHUNK_BYTES, FrameStream, Kind, WireError

_MORE_TYPES = {
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}


class Changes(Struct):
    files: Annotated[list[FileChange], Meta(max_length=MAX_FILE_CHANGES)]
    truncated: bool


async def list_changes(relay: Relay) -> Changes:
    reported = await relay.call("list_changes", Changes)
    # A client may use these paths on its own disk, so only those that stay inside a folder get through.
    files = [change for change in reported.files if _is_plain(change.path)]
    for change in files:
        change.mime = _known_types().get(posixpath.splitext(change.path)[1].lower(), "application/octet-stream")
    return Changes(files, reported.truncated or len(files) < len(reported.files))


def _is_plain(path: str) -> bool:
    with contextlib.suppress(InvalidRequest):
        return relative_path(path) == path
    return False


@functools.cache
def _known_types() -> dict[str, str]:
    """Python's own table and not the host's, so that every gateway gives the same answer."""
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES


class Files:
    def __init__(self, machine: Machine, disk_mb: int) -> None:
        self._machine = machine
        self._disk_mb = disk_mb

    async def write(self, path: str, chunks: AsyncIterable[bytes], size: int | None = None) -> None:
        """Store a file, which replaces any old one only when complete. `size` lets a hopeless one be refused early."""
        self._check_size(path, size or 0)
        async with self._transfer("write", path) as (stream, _):
            # The agent speaks before the end only to refuse.
            verdict = asyncio.create_task(read_reply(stream))
            try:
                sent = 0
                async for chunk in chunks:
                    self._check_size(path, sent := sent + len(chunk))
                    if verdict.done():
                        break
                    for start in range(0, len(chunk), CHUNK_BYTES):
                        async with _agent_step():
                            await stream.write(Kind.DATA, chunk[start : start + CHUNK_BYTES])
                async with _agent_step():
                    await stream.write(Kind.END)
                    reply = await verdict
                self._check(reply, path)
            finally:
                verdict.cancel()
                await asyncio.gather(verdict, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def read(self, path: str) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
        """Give a file's size, and exactly that many bytes or an error."""
        async with self._transfer("read", path) as (stream, reply):
            async with _agent_step():
                size = decode(reply.value, int)
            # A sparse file can claim any size, and the client would have to hold it.
            if not 0 <= size <= self._disk_mb * 2**20:
                raise RequestTooLarge(f"{path} has {size:,} bytes, more than the sandbox's {self._disk_mb} MiB of disk")
            yield size, _receive(stream, path, size)

    async def delete(self, path: str) -> None:
        async with self._transfer("delete", path):
            pass

    @contextlib.asynccontextmanager
    async def _transfer(self, service: str, path: str) -> AsyncIterator[tuple[FrameStream, Reply]]:
        async with _agent_step():
            stream, reply = await open_stream(self._machine, service, path=relative_path(path))
        try:
            self._check(reply, path)
            yield stream, reply
        finally:
            stream.close()

    def _check_size(self, path: str, size: int) -> None:
        if size > self._disk_mb * 2**20:
            raise RequestTooLarge(f"{path} is larger than the sandbox's disk, whose limit is {self._disk_mb} MiB")

    def _check(self, reply: Reply, path: str) -> None:
        if reply.error is None:
            return
        if reply.error.code == "ENOSPC":
            raise DiskFull(f"no room for {path}: the sandbox's disk, whose limit is {self._disk_mb} MiB, is full")
        kind = FileNotFound if reply.error.code == "ENOENT" else InvalidRequest
        raise kind(f"path {path!r}: {reply.error.message}")


async def _receive(stream: FrameStream, path: str, size: int) -> AsyncIterator[bytes]:
    while size:
        async with _agent_step():
            frame = await stream.read(Kind.DATA, Kind.END, Kind.REPLY)
            if frame.kind is not Kind.DATA:
                raise SandboxFailed(f"{path} shrank or became unreadable while it was being read")
            if not 0 < len(chunk := only_part(frame)) <= size:
                raise WireError("a file's pieces do not add up to its size")
        size -= len(chunk)
        yield chunk


@contextlib.asynccontextmanager
async def _agent_step() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(ANSWER_S):
            yield
    except (OSError, WireError) as error:
        raise SandboxFailed(f"the sandbox broke off a file transfer: {error!r}") from None
