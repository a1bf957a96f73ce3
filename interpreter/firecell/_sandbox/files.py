"""Move files through the door, list them, and hear which ones a cell changed."""

import asyncio
import contextlib
import datetime
import functools
import mimetypes
import posixpath
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from firecell._agent.relay import Relay
from firecell._agent.streams import AGENT_TIMEOUT_S, Reply, decode, only_part, open_stream, read_reply
from firecell._audit.auditor import Auditor
from firecell._backends.base import Machine
from firecell._errors import (
    DiskFull,
    FileExists,
    FileNotFound,
    Forbidden,
    InvalidRequest,
    RequestTooLarge,
    SandboxFailed,
)
from firecell._models.executions import MAX_FILE_CHANGES, MAX_PROCESSES, FileChange, Process
from firecell._models.files import (
    MAX_ENTRIES_IN_A_PAGE,
    FileDetails,
    FileInfo,
    Listing,
    ListQuery,
    MoveRequest,
    checked_metadata,
    mode_of_copy,
)
from firecell._models.paths import (
    absolute,
    escape_name,
    is_canonical,
    is_safe_relative,
    is_within,
    is_writable,
    join,
    path_below,
    relative_entry,
    relative_folder,
    relative_path,
    unescape_name,
)
from firecell_guest._wire import CHUNK_BYTES, FrameStream, Kind, WireError
from firecell_guest._wire.layout import CACHE, WORK_FOLDERS

Model = TypeVar("Model")
# Holds the machine for one transfer. It is told whether that changes files.
Access = Callable[[bool], contextlib.AbstractAsyncContextManager[Machine]]

_MORE_TYPES = {
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".gz": "application/gzip",
    ".ipynb": "application/x-ipynb+json",
    ".jsonl": "application/x-ndjson",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    ".webp": "image/webp",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}
_MAX_PATH_BYTES_IN_A_REPLY = 10**6
_MAX_COMMAND_CHARS = 2001
_READING = ("read", "list", "stat")
_ONLY_CODE_CHANGES = f"under the operator's hooks, only code can change {CACHE}, which holds packages and settings"
_UMASK = 0o022
_END_OF_9999_S = 253_402_300_799
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)


class Changes(Struct):
    files: Annotated[list[FileChange], Meta(max_length=MAX_FILE_CHANGES)]
    truncated: bool
    processes: Annotated[list[Process], Meta(max_length=MAX_PROCESSES)] = []
    processes_omitted: Annotated[int, Meta(ge=0, le=2**53)] = 0
    # It comes with the files to spare each cell a round trip.
    limits_hit: set[Literal["memory_mb", "disk_mb", "processes", "open_files"]] = set()


class _Entry(Struct):
    path: str
    type: Literal["file", "folder", "link", "other"]
    size: Annotated[int, Meta(ge=0)]
    modified_s: float
    details: FileDetails | None = None


class _Page(Struct):
    entries: Annotated[list[_Entry], Meta(max_length=MAX_ENTRIES_IN_A_PAGE)]
    more: bool


async def list_changes(relay: Relay) -> Changes:
    reported = await relay.call("list_changes", Changes)
    files = []
    room = _MAX_PATH_BYTES_IN_A_REPLY
    for change in reported.files:
        room -= len(change.path)
        if room >= 0 and _is_watched(path := _from_wire(change.path)):
            files.append(FileChange(path=path, change=change.change, size=change.size, mime=_guess_type(path)))
    processes = [one for one in reported.processes if sum(map(len, one.command)) <= _MAX_COMMAND_CHARS]
    is_cut = reported.truncated or len(files) < len(reported.files)
    return replace(reported, files=files, truncated=is_cut, processes=processes)


def _is_watched(path: str) -> bool:
    """A client may use these paths on its own disk, so only those that stay inside a watched folder get through."""
    return is_safe_relative(path) or (is_canonical(path) and any(is_within(path, folder) for folder in WORK_FOLDERS))


def _to_wire(path: str) -> str:
    """The agent's JSON has a Latin-1 character for each byte of a name."""
    return unescape_name(path).decode("latin-1")


def _from_wire(path: str) -> str:
    return escape_name(path.encode("latin-1", errors="replace"))


def _guess_type(path: str) -> str:
    return _known_types().get(posixpath.splitext(path)[1].lower(), "application/octet-stream")


@functools.cache
def _known_types() -> dict[str, str]:
    """Python's own table and not the host's, so that every gateway gives the same answer."""
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES


class Files:
    def __init__(self, access: Access, disk_mb: int, overseer: Auditor) -> None:
        self.disk_mb = disk_mb
        self._access = access
        self._overseer = overseer

    def check_reach(self, path: str, is_change: bool = False) -> None:
        """Hooks hear of no transfer, so under them a client gets at nothing that code has not put there."""
        if self._has_hooks and not is_writable(path):
            raise Forbidden("under the operator's hooks, only code can reach files outside the writable folders")
        if self._has_hooks and is_change and is_within(path, CACHE):
            raise Forbidden(_ONLY_CODE_CHANGES)

    @property
    def _has_hooks(self) -> bool:
        hooks = self._overseer.services.hooks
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
        metadata = checked_metadata(metadata)
        with self._overseer.recording("upload", path=(path := relative_path(path))) as noted:
            await self._send("write", path, _counted(chunks, noted), size, metadata=metadata, mode=mode)

    async def unpack(self, folder: str, chunks: AsyncIterable[bytes], size: int | None = None) -> None:
        """Add the files of a tar archive to a folder."""
        folder = relative_folder(folder)
        with self._overseer.recording("upload", path=folder, is_archive=True) as noted:
            await self._send("unpack", folder, _counted(chunks, noted), size)

    @contextlib.asynccontextmanager
    async def read(self, path: str) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
        """Give a file's size, and exactly that many bytes or an error."""
        async with self._transfer("read", path := relative_path(path)) as (stream, reply):
            async with _agent_step():
                size = decode(reply.value, int)
            # A sparse file can claim any size, and the client would have to hold it.
            if not 0 <= size <= self.disk_mb * 2**20:
                raise RequestTooLarge(f"{path} has {size:,} bytes, more than the sandbox's {self.disk_mb} MiB of disk")
            self._overseer.record("download", path=path, bytes=size)
            yield size, _receive(stream, path, size)

    async def list(self, folder: str, query: ListQuery) -> Listing:
        folder = relative_folder(folder)
        after = query.after and path_below(absolute(folder), absolute(relative_folder(query.after)))
        options = {"recursive": query.recursive, "depth": query.depth, "details": query.details}
        page = await self._ask("list", folder, _Page, after=_to_wire(after), **options)
        if sum(len(entry.path) for entry in page.entries) > _MAX_PATH_BYTES_IN_A_REPLY:
            raise SandboxFailed("the sandbox sent a listing that is past the limits")
        entries = [_describe(folder, entry) for entry in page.entries]
        return Listing(entries=entries, next=entries[-1].path if page.more and entries else None)

    async def stat(self, path: str) -> FileInfo:
        """Of a link itself, and not of what it leads to."""
        return _info(path := relative_folder(path), await self._ask("stat", path, _Entry))

    async def make_folder(self, folder: str, mode: int | None = None) -> None:
        mode = None if mode is None else mode_of_copy(mode, is_folder=True) & ~_UMASK
        await self._ask("make_folder", folder := relative_folder(folder), type(None), mode=mode)
        self._overseer.record("make_folder", path=folder)

    async def move(self, request: MoveRequest) -> None:
        source, destination = relative_entry(request.source), relative_entry(request.destination)
        if destination.startswith(f"{source}/"):
            raise InvalidRequest(f"path {source!r} cannot be moved into itself")
        wired = self._wire(destination, is_change=True)
        if not await self._ask("move", source, bool, destination=wired, overwrite=request.overwrite):
            raise FileExists(f"path {destination!r} exists; set `overwrite` to replace it")
        self._overseer.record("move", path=source, destination=destination)

    async def delete(self, path: str, recursive: bool = False) -> None:
        path = relative_entry(path) if recursive else relative_path(path)
        with self._overseer.recording("delete", path=path):
            await self._ask("delete", path, type(None), recursive=recursive)

    def _wire(self, path: str, is_change: bool) -> str:
        """Agents of every version take paths from the home."""
        self.check_reach(path, is_change)
        return _to_wire(f"../..{path}" if path.startswith("/") else path)

    async def _send(
        self, service: str, path: str, chunks: AsyncIterable[bytes], size: int | None, **arguments: object
    ) -> None:
        self._check_size(path, size or 0)
        async with self._transfer(service, path, **arguments) as (stream, _):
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
                self._check(reply, service, path)
            finally:
                verdict.cancel()
                await asyncio.gather(verdict, return_exceptions=True)

    async def _ask(self, service: str, path: str, model: type[Model], **arguments: object) -> Model:
        async with self._transfer(service, path, **arguments) as (_, reply), _agent_step():
            return decode(reply.value, model)

    @contextlib.asynccontextmanager
    async def _transfer(self, service: str, path: str, **arguments: object) -> AsyncIterator[tuple[FrameStream, Reply]]:
        arguments |= {"path": self._wire(path, is_change := service not in _READING), "spares_cache": self._has_hooks}
        async with self._access(is_change) as machine:
            async with _agent_step():
                stream, reply = await open_stream(machine, service, **arguments)
            try:
                self._check(reply, service, path)
                yield stream, reply
            finally:
                stream.close()

    def _check_size(self, path: str, size: int) -> None:
        if size > self.disk_mb * 2**20:
            limit = f"whose limit is {self.disk_mb} MiB"
            raise RequestTooLarge(f"{path or 'the archive'} is larger than the sandbox's disk, {limit}")

    def _check(self, reply: Reply, service: str, path: str) -> None:
        if reply.error is None:
            return
        if reply.error.code == "ENOSPC":
            limit = f"whose limit is {self.disk_mb} MiB"
            raise DiskFull(f"no room for {path or 'the archive'}: the sandbox's disk, {limit}, is full")
        if reply.error.code == "ECANCELED":
            raise Forbidden(f"path {path!r} leads through a link, and {_ONLY_CODE_CHANGES}")
        kind = FileNotFound if reply.error.code == "ENOENT" else InvalidRequest
        remedy = "; set `recursive` to delete it" if (service, reply.error.code) == ("delete", "EISDIR") else ""
        raise kind(f"path {path!r}: {reply.error.message}{remedy}")


async def _counted(chunks: AsyncIterable[bytes], noted: dict[str, object]) -> AsyncIterator[bytes]:
    noted["bytes"] = size = 0
    async for chunk in chunks:
        noted["bytes"] = size = size + len(chunk)
        yield chunk


def _describe(folder: str, entry: _Entry) -> FileInfo:
    path = join(folder, name := _from_wire(entry.path))
    if not (is_safe_relative(name) and is_safe_relative(path.removeprefix("/"))):
        raise InvalidRequest(f"the folder {folder!r} holds a path that is too long, too deep or unsafe: {path[:200]!r}")
    return _info(path, entry)


def _info(path: str, entry: _Entry) -> FileInfo:
    if (details := entry.details) and details.link_target:
        details.link_target = _from_wire(details.link_target)
    if details and details.resolved:
        details.resolved.path = _from_wire(details.resolved.path)
    return FileInfo(
        path=path,
        type=entry.type,
        size=entry.size,
        mime=_guess_type(path) if entry.type == "file" else None,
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
