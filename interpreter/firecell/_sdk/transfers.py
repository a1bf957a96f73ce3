"""The SDK's work on files and folders. It runs on the background loop."""

import asyncio
import contextlib
import io
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, TypeVar

from firecell._errors import InvalidRequest, RequestTooLarge
from firecell._models.copies import follow_link, plan_copy
from firecell._models.files import (
    DeleteQuery,
    FileInfo,
    ListQuery,
    MoveRequest,
    all_entries,
    check_fits_disk,
    checked_metadata,
    mode_of_copy,
)
from firecell._models.parsing import build_request
from firecell._models.paths import SandboxPath, join, path_below, relative_entry, relative_folder, relative_path
from firecell._sdk import local
from firecell._sdk.connection import Connection
from firecell._sdk.local import LocalPath
from firecell._sdk.operations import joined

FileData = bytes | bytearray | memoryview | str | BinaryIO
Item = TypeVar("Item")

_CHUNK_BYTES = 2**20
_LARGE_BYTES = 2**24
_FILES_AT_ONCE = 4


async def write(
    connection: Connection,
    path: SandboxPath,
    data: FileData,
    metadata: Mapping[str, str] | None = None,
    mode: int | None = None,
) -> None:
    metadata = checked_metadata(metadata)
    if isinstance(data, str):
        data = data.encode()
    if isinstance(data, bytes | bytearray | memoryview):
        await connection.write_file(relative_path(path), _slices(content := bytes(data)), len(content), metadata)
    elif isinstance(data, io.TextIOBase) or not hasattr(data, "read"):
        raise InvalidRequest(f"`data` must be bytes, text or a file opened in binary mode, not {type(data).__name__}")
    else:
        path = relative_path(path)
        # Its size is not announced, since a file can change. But a hopeless one is not to fill the disk first.
        if (size := _bytes_left(data)) > _LARGE_BYTES and size > (disk_mb := await _disk_mb(connection)) * 2**20:
            raise RequestTooLarge(f"{path} is larger than the sandbox's disk, whose limit is {disk_mb} MiB")
        await connection.write_file(path, _chunks(data), None, metadata, mode)


def _bytes_left(file: object) -> int:
    """0 unless it is plainly a file on a disk."""
    with contextlib.suppress(OSError):
        if isinstance(file, io.BufferedReader | io.FileIO):
            return os.fstat(file.fileno()).st_size - file.tell()
    return 0


async def read(connection: Connection, path: SandboxPath) -> bytes:
    return await joined(connection.read_file(relative_path(path)))


async def list_folder(
    connection: Connection, path: SandboxPath, recursive: bool, depth: int | None = None, details: bool = False
) -> list[FileInfo]:
    # What is not asked for is left out of the query, which an older gateway would refuse.
    query = build_request(ListQuery, depth=depth, details=bool(details) or None)
    folder = relative_folder(path)
    return await all_entries(connection.list_folder, folder, bool(recursive), depth=query.depth, details=query.details)


async def stat(connection: Connection, path: SandboxPath) -> FileInfo:
    return await connection.stat(relative_folder(path))


async def make_folder(connection: Connection, path: SandboxPath) -> None:
    await connection.make_folder(relative_folder(path))


async def move(connection: Connection, source: SandboxPath, destination: SandboxPath, overwrite: bool) -> None:
    paths = {"source": relative_entry(source), "destination": relative_entry(destination)}
    await connection.move(build_request(MoveRequest, **paths, overwrite=overwrite))


async def delete(connection: Connection, path: SandboxPath, recursive: bool) -> None:
    query = build_request(DeleteQuery, recursive=recursive)
    await connection.delete_file(relative_entry(path) if recursive else relative_path(path), query)


async def upload(connection: Connection, source: LocalPath, path: SandboxPath | None) -> None:
    if await asyncio.to_thread(Path(source).is_dir):
        await _upload_folder(
            connection, Path(source), relative_folder(local.own_name(source) if path is None else path)
        )
    else:
        await _upload_file(connection, Path(source), path or local.own_name(source))


async def download(
    connection: Connection, path: SandboxPath, destination: LocalPath, is_wanted: Callable[[str], bool] = lambda _: True
) -> list[FileInfo]:
    info = await stat(connection, path)
    if "folder" in (info.type, info.details and info.details.link_type):
        return await _download_folder(connection, info, Path(destination), is_wanted)
    await local.save(connection.read_file(relative_path(path)), destination, _mode_of(follow_link(info)))
    return []


def _mode_of(entry: FileInfo) -> int:
    """An agent of an older firecell does not tell the mode of what a link leads to."""
    if entry.details and entry.type != "link":
        return mode_of_copy(entry.details.mode, entry.type == "folder")
    return 0o777 if entry.details and entry.details.link_type == "folder" else local.NEW_FILE_MODE


async def _upload_file(connection: Connection, source: Path, path: SandboxPath) -> None:
    with await asyncio.to_thread(source.open, "rb") as file:
        await write(connection, path, file, mode=os.fstat(file.fileno()).st_mode & 0o777)


async def _upload_folder(connection: Connection, source: Path, folder: str) -> None:
    contents = await asyncio.to_thread(local.contents_of, source)
    # All that can be refused here is, before anything is sent.
    files = {relative_path(join(folder, name)): file for name, file in contents.files.items()}
    folders = {relative_folder(join(folder, name)): mode for name, mode in contents.folders.items()}
    size = await asyncio.to_thread(sum, (file.stat().st_size for file in files.values()))
    check_fits_disk(str(source), size, await _disk_mb(connection))
    for path, mode in folders.items():
        await connection.make_folder(path, mode)
    await _for_each(files, lambda path: _upload_file(connection, files[path], path))


async def _download_folder(
    connection: Connection, top: FileInfo, destination: Path, is_wanted: Callable[[str], bool]
) -> list[FileInfo]:
    folder, disk_mb = top.path, await _disk_mb(connection)
    entries, left_out, repeated_bytes = await plan_copy(connection.list_folder, top, disk_mb)
    wanted = [entry for entry in entries if is_wanted(entry.path)]
    received = -repeated_bytes

    async def counted(path: str) -> AsyncGenerator[bytes]:
        """The files may have grown since they were listed."""
        nonlocal received
        async with contextlib.aclosing(connection.read_file(path)) as chunks:
            async for chunk in chunks:
                check_fits_disk(folder, received := received + len(chunk), disk_mb)
                yield chunk

    async def fetch(entry: FileInfo) -> None:
        place = await asyncio.to_thread(local.local_target, destination, path_below(folder, entry.path))
        await local.save(counted(entry.path), place, _mode_of(entry))

    await asyncio.to_thread(destination.mkdir, _mode_of(follow_link(top)), parents=True, exist_ok=True)
    # In order, so that each is made with its own mode before anything is put in it.
    for entry in (entry for entry in wanted if entry.type == "folder"):
        await asyncio.to_thread(local.local_target, destination, path_below(folder, entry.path), _mode_of(entry))
    await _for_each((entry for entry in wanted if entry.type == "file"), fetch)
    return left_out + [entry for entry in entries if not is_wanted(entry.path)]


async def _disk_mb(connection: Connection) -> int:
    return (await connection.info()).limits.disk_mb or 0


async def _for_each(items: Iterable[Item], act: Callable[[Item], Awaitable[None]]) -> None:
    """A few at a time. The first error stops the rest, and is raised as itself."""
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            await act(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_FILES_AT_ONCE):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _slices(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), _CHUNK_BYTES):
        yield content[start : start + _CHUNK_BYTES]


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield chunk
