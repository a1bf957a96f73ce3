"""Read, write, list, move and delete a sandbox's files through its agent. The host never opens a path in a sandbox."""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from typing import Any

from msgspec.structs import replace

from firecell._agent.client import AgentRefused
from firecell._agent.paths import MAX_PATH_BYTES_IN_A_REPLY, from_wire, guess_mime, to_wire
from firecell._agent.protocol import (
    Answer,
    DeletePath,
    DownloadFile,
    FileRequest,
    FolderEntry,
    ListFolder,
    MakeFolder,
    MovePath,
    StatPath,
    UnpackArchive,
    UploadFile,
)
from firecell._agent.streams import AGENT_TIMEOUT_S, only_part, read_reply
from firecell._audit.auditor import Auditor
from firecell._errors import (
    DiskFull,
    FileExists,
    FileNotFound,
    FirecellError,
    Forbidden,
    InvalidRequest,
    RequestTooLarge,
    SandboxFailed,
)
from firecell._kernels.instance import Instance
from firecell._models.files import FileInfo, Listing, ListQuery, MoveRequest, checked_metadata, mode_of_copy
from firecell._models.paths import (
    absolute,
    is_safe_relative,
    is_within,
    is_writable,
    join,
    path_below,
    relative_entry,
    relative_folder,
    relative_path,
)
from firecell_guest._wire import CHUNK_BYTES, FrameStream, Kind, WireError
from firecell_guest._wire.layout import CACHE, SHARED_MEMORY

# Holds the instance for one transfer. It is told whether that changes files.
HoldInstance = Callable[[bool], contextlib.AbstractAsyncContextManager[Instance]]

_ONLY_CODE_CHANGES = f"under the operator's hooks, only code can change {CACHE}, which holds packages and settings"
_UMASK = 0o022
_END_OF_9999_S = 253_402_300_799
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)


class FileService:
    def __init__(self, hold: HoldInstance, disk_mb: int, auditor: Auditor, as_root: bool = False) -> None:
        self.disk_mb = disk_mb
        self._as_root = as_root
        self._by: dict[str, object] = {"user": "root"} if as_root else {}
        self._hold = hold
        self._auditor = auditor

    def check_reach(self, path: str, is_change: bool = False) -> None:
        """Under hooks, which hear of no transfer, refuse a path that reaches more than what code has put there."""
        if self._has_hooks and not is_writable(path):
            raise Forbidden("under the operator's hooks, only code can reach files outside the writable folders")
        if self._has_hooks and is_change and is_within(path, CACHE):
            raise Forbidden(_ONLY_CODE_CHANGES)

    @property
    def _has_hooks(self) -> bool:
        hooks = self._auditor.services.hooks
        return bool(hooks.before or hooks.after)

    async def write(
        self,
        path: str,
        chunks: AsyncIterable[bytes],
        size: int | None = None,
        metadata: Mapping[str, str] | None = None,
        mode: int | None = None,
    ) -> None:
        """Store a file, which replaces any old one only when complete.

        `size` lets a hopeless one be refused early. `mode` is that of its source, for a file that is new.
        """
        mode = None if mode is None else mode_of_copy(mode) & ~_UMASK
        request = UploadFile(metadata=checked_metadata(metadata), mode=mode)
        with self._auditor.recording("upload", path=(path := relative_path(path)), **self._by) as noted:
            await self._send(request, path, _counted(chunks, noted), size)

    async def unpack(self, folder: str, chunks: AsyncIterable[bytes], size: int | None = None) -> None:
        """Add the files of a tar archive to a folder."""
        folder = relative_folder(folder)
        with self._auditor.recording("upload", path=folder, is_archive=True, **self._by) as noted:
            await self._send(UnpackArchive(), folder, _counted(chunks, noted), size)

    @contextlib.asynccontextmanager
    async def read(self, path: str) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
        """Give a file's size, and exactly that many bytes or an error."""
        async with self._transfer(DownloadFile(), path := relative_path(path)) as (stream, size):
            # A sparse file can claim any size, and the client would have to hold it.
            if not 0 <= size <= self.disk_mb * 2**20:
                raise RequestTooLarge(f"{path} has {size:,} bytes, more than the sandbox's {self.disk_mb} MiB of disk")
            self._auditor.record("download", path=path, bytes=size, **self._by)
            yield size, _receive(stream, path, size)

    async def list(self, folder: str, query: ListQuery) -> Listing:
        folder = relative_folder(folder)
        after = query.after and path_below(absolute(folder), absolute(relative_folder(query.after)))
        page = await self._call(ListFolder(to_wire(after), query.recursive, query.depth, query.details), folder)
        if sum(len(entry.path) for entry in page.entries) > MAX_PATH_BYTES_IN_A_REPLY:
            raise SandboxFailed("the sandbox sent a listing that is past the limits")
        entries = [_describe(folder, entry) for entry in page.entries]
        return Listing(entries=entries, next=entries[-1].path if page.more and entries else None)

    async def stat(self, path: str) -> FileInfo:
        """Describe a path. A link is described itself, and not what it leads to."""
        return _info(path := relative_folder(path), await self._call(StatPath(), path))

    async def make_folder(self, folder: str, mode: int | None = None) -> None:
        mode = None if mode is None else mode_of_copy(mode, is_folder=True) & ~_UMASK
        await self._call(MakeFolder(mode), folder := relative_folder(folder))
        self._auditor.record("make_folder", path=folder, **self._by)

    async def move(self, request: MoveRequest) -> None:
        source, destination = relative_entry(request.source), relative_entry(request.destination)
        if destination.startswith(f"{source}/"):
            raise InvalidRequest(f"path {source!r} cannot be moved into itself")
        wired = self._wire(destination, is_change=True)
        if not await self._call(MovePath(wired, request.overwrite), source):
            raise FileExists(f"path {destination!r} exists; set `overwrite` to replace it")
        self._auditor.record("move", path=source, destination=destination, **self._by)

    async def delete(self, path: str, recursive: bool = False) -> None:
        path = relative_entry(path) if recursive else relative_path(path)
        with self._auditor.recording("delete", path=path, **self._by):
            await self._call(DeletePath(recursive), path)

    def _wire(self, path: str, is_change: bool) -> str:
        """Check a path, and spell it from the home, as agents of every version take it."""
        self.check_reach(path, is_change)
        return to_wire(f"../..{path}" if path.startswith("/") else path)

    async def _send(
        self, request: FileRequest[None], path: str, chunks: AsyncIterable[bytes], size: int | None
    ) -> None:
        self._check_size(path, size or 0)
        async with self._transfer(request, path) as (stream, _):
            # The agent speaks before the end only to refuse.
            last_reply = asyncio.create_task(read_reply(stream))
            try:
                sent = 0
                async for chunk in chunks:
                    self._check_size(path, sent := sent + len(chunk))
                    if last_reply.done():
                        break
                    for start in range(0, len(chunk), CHUNK_BYTES):
                        async with _agent_step():
                            await stream.write(Kind.DATA, chunk[start : start + CHUNK_BYTES])
                async with _agent_step():
                    await stream.write(Kind.END)
                    reply = await last_reply
                if reply.error:
                    raise self._error_for(reply.error.code, reply.error.message, request, path)
            finally:
                last_reply.cancel()
                await asyncio.gather(last_reply, return_exceptions=True)

    async def _call(self, request: FileRequest[Answer], path: str) -> Answer:
        async with self._transfer(request, path) as (_, answer):
            return answer

    @contextlib.asynccontextmanager
    async def _transfer(self, request: FileRequest[Answer], path: str) -> AsyncIterator[tuple[FrameStream, Answer]]:
        is_change = not isinstance(request, DownloadFile | ListFolder | StatPath)
        wired = self._wire(path, is_change)
        request = replace(request, path=wired, spares_cache=self._has_hooks, as_root=self._as_root)
        async with self._hold(is_change) as instance:
            try:
                async with _agent_step():
                    stream, answer = await instance.agent.open(request)
            except AgentRefused as refusal:
                raise self._error_for(refusal.code, refusal.message, request, path) from None
            with contextlib.closing(stream):
                yield stream, answer

    def _check_size(self, path: str, size: int) -> None:
        if size > self.disk_mb * 2**20:
            limit = f"whose limit is {self.disk_mb} MiB"
            raise RequestTooLarge(f"{path or 'the archive'} is larger than the sandbox's disk, {limit}")

    def _error_for(self, code: str, message: str, request: FileRequest[Any], path: str) -> FirecellError:
        if code == "ENOSPC":
            limit = f"whose limit is {self.disk_mb} MiB"
            named = (path, request.destination.removeprefix("../..") if isinstance(request, MovePath) else "")
            also = f", or {SHARED_MEMORY} is" if any(is_within(one, SHARED_MEMORY) for one in named) else ""
            return DiskFull(f"no room for {path or 'the archive'}: the sandbox's disk, {limit}, is full{also}")
        if code == "ECANCELED":
            return Forbidden(f"path {path!r} leads through a link, and {_ONLY_CODE_CHANGES}")
        remedy = "; set `recursive` to delete it" if isinstance(request, DeletePath) and code == "EISDIR" else ""
        return (FileNotFound if code == "ENOENT" else InvalidRequest)(f"path {path!r}: {message}{remedy}")


async def _counted(chunks: AsyncIterable[bytes], noted: dict[str, object]) -> AsyncIterator[bytes]:
    noted["bytes"] = size = 0
    async for chunk in chunks:
        noted["bytes"] = size = size + len(chunk)
        yield chunk


def _describe(folder: str, entry: FolderEntry) -> FileInfo:
    path = join(folder, name := from_wire(entry.path))
    if not (is_safe_relative(name) and is_safe_relative(path.removeprefix("/"))):
        raise InvalidRequest(f"the folder {folder!r} holds a path that is too long, too deep or unsafe: {path[:200]!r}")
    return _info(path, entry)


def _info(path: str, entry: FolderEntry) -> FileInfo:
    if (details := entry.details) and details.link_target:
        details.link_target = from_wire(details.link_target)
    if details and details.resolved:
        details.resolved.path = from_wire(details.resolved.path)
    return FileInfo(
        path=path,
        type=entry.type,
        size=entry.size,
        mime=guess_mime(path) if entry.type == "file" else None,
        # A cell can set any time.
        modified_at=_EPOCH + datetime.timedelta(seconds=min(max(entry.modified_s, 0), _END_OF_9999_S)),
        details=details,
    )


async def _receive(stream: FrameStream, path: str, size: int) -> AsyncIterator[bytes]:
    while size:
        async with _agent_step():
            frame = await stream.read(Kind.DATA, Kind.REPLY)
            if frame.kind is not Kind.DATA:
                raise SandboxFailed(f"{path} shrank or became unreadable while it was being read")
            if not 0 < len(chunk := only_part(frame)) <= size:
                raise WireError("a file's pieces do not add up to its size")
        size -= len(chunk)
        yield chunk


@contextlib.asynccontextmanager
async def _agent_step() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(AGENT_TIMEOUT_S):
            yield
    except (OSError, WireError) as error:
        raise SandboxFailed(f"the sandbox broke off a file transfer: {error!r}") from None
