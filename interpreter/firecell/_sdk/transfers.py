"""Copy files and folders between the client and a sandbox. It runs on the background loop."""

import asyncio
import contextlib
import io
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, TypeVar

from firecell._errors import InvalidRequest, RequestTooLarge
from firecell._models.copies import follow_link, plan_copy
from firecell._models.files import FileInfo, check_fits_disk, checked_metadata, mode_of_copy
from firecell._models.paths import SandboxPath, join, path_below, relative_folder, relative_path
from firecell._sdk import local
from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.local import LocalPath

FileData = bytes | bytearray | memoryview | str | BinaryIO
Item = TypeVar("Item")

_CHUNK_BYTES = 2**20
_LARGE_BYTES = 2**24
_FILES_AT_ONCE = 4


async def write(
    driver: SandboxDriver,
    path: SandboxPath,
    data: FileData,
    metadata: Mapping[str, str] | None = None,
    mode: int | None = None,
) -> None:
    metadata = checked_metadata(metadata)
    if isinstance(data, str):
        data = data.encode()
    if isinstance(data, bytes | bytearray | memoryview):
        await driver.files.write(relative_path(path), _slices(content := bytes(data)), len(content), metadata, mode)
    elif isinstance(data, io.TextIOBase) or not hasattr(data, "read"):
        raise InvalidRequest(f"`data` must be bytes, text or a file opened in binary mode, not {type(data).__name__}")
    else:
        path = relative_path(path)
        # Its size is not announced, since a file can change. But one that cannot fit must not fill the disk first.
        if (size := _bytes_left(data)) > _LARGE_BYTES and size > (disk_mb := await _disk_mb(driver)) * 2**20:
            raise RequestTooLarge(f"{path} is larger than the sandbox's disk, whose limit is {disk_mb} MiB")
        await driver.files.write(path, _chunks(data), None, metadata, mode)


def _bytes_left(file: object) -> int:
    """Return how much of a file is still to be read, or 0 unless it is plainly a file on a disk."""
    with contextlib.suppress(OSError):
        if isinstance(file, io.BufferedReader | io.FileIO):
            return os.fstat(file.fileno()).st_size - file.tell()
    return 0


async def upload(driver: SandboxDriver, source: LocalPath, path: SandboxPath | None) -> None:
    if await asyncio.to_thread(Path(source).is_dir):
        await _upload_folder(driver, Path(source), relative_folder(local.own_name(source) if path is None else path))
    else:
        await _upload_file(driver, Path(source), path or local.own_name(source))


async def download(
    driver: SandboxDriver, path: SandboxPath, destination: LocalPath, is_wanted: Callable[[str], bool] = lambda _: True
) -> list[FileInfo]:
    info = await driver.files.stat(relative_folder(path))
    if "folder" in (info.type, info.details and info.details.link_type):
        return await _download_folder(driver, info, Path(destination), is_wanted)
    await local.save(driver.files.read(relative_path(path)), destination, _mode_of(follow_link(info)))
    return []


def _mode_of(entry: FileInfo) -> int:
    """Choose the mode of an entry's local copy. A link that could not be followed, as in /proc, tells of none."""
    if entry.details and entry.type != "link":
        return mode_of_copy(entry.details.mode, entry.type == "folder")
    return local.NEW_FILE_MODE


async def _upload_file(driver: SandboxDriver, source: Path, path: SandboxPath) -> None:
    with await asyncio.to_thread(source.open, "rb") as file:
        await write(driver, path, file, mode=os.fstat(file.fileno()).st_mode & 0o777)


async def _upload_folder(driver: SandboxDriver, source: Path, folder: str) -> None:
    contents = await asyncio.to_thread(local.contents_of, source)
    # Whatever can be refused is refused before anything is sent.
    files = {relative_path(join(folder, name)): file for name, file in contents.files.items()}
    folders = {relative_folder(join(folder, name)): mode for name, mode in contents.folders.items()}
    size = await asyncio.to_thread(sum, (file.stat().st_size for file in files.values()))
    check_fits_disk(str(source), size, await _disk_mb(driver))
    for path, mode in folders.items():
        await driver.files.make_folder(path, mode)
    await _for_each(files, lambda path: _upload_file(driver, files[path], path))


async def _download_folder(
    driver: SandboxDriver, top: FileInfo, destination: Path, is_wanted: Callable[[str], bool]
) -> list[FileInfo]:
    folder, disk_mb = top.path, await _disk_mb(driver)
    entries, left_out, repeated_bytes = await plan_copy(driver.files.list, top, disk_mb)
    wanted = [entry for entry in entries if is_wanted(entry.path)]
    received = -repeated_bytes

    async def counted(path: str) -> AsyncGenerator[bytes]:
        """Read a file within the limit on the total. The files may have grown since they were listed."""
        nonlocal received
        async with contextlib.aclosing(driver.files.read(path)) as chunks:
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


async def _disk_mb(driver: SandboxDriver) -> int:
    return (await driver.info()).limits.disk_mb or 0


async def _for_each(items: Iterable[Item], act: Callable[[Item], Awaitable[None]]) -> None:
    """Act on the items, a few at a time. The first error stops the rest, and is raised as itself."""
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
