"""`box.files`."""

import builtins
from collections.abc import Mapping

from firecell._models.commands import WatchQuery
from firecell._models.files import DeleteQuery, FileInfo, ListQuery, MoveRequest, all_entries
from firecell._models.parsing import build_request
from firecell._models.paths import SandboxPath, as_text, relative_entry, relative_folder, relative_path
from firecell._sdk import transfers
from firecell._sdk.drivers import read_all
from firecell._sdk.local import LocalPath
from firecell._sdk.transfers import FileData
from firecell._sdk.twins import SandboxPart, blocking, on_loop
from firecell._sdk.watches import AsyncWatch, Watch


class AsyncFiles(SandboxPart):
    """`Files` for asyncio."""

    @on_loop
    async def write(self, path: SandboxPath, data: FileData, *, metadata: Mapping[str, str] | None = None) -> None:
        """Store bytes, text (as UTF-8) or the rest of a binary file, making folders as needed."""
        await transfers.write(self._driver, path, data, metadata)

    @on_loop
    async def read(self, path: SandboxPath) -> bytes:
        return await read_all(self._driver.files.read(relative_path(path)))

    @on_loop
    async def upload(self, source: LocalPath, path: SandboxPath | None = None) -> None:
        """Copy a local file or folder in, by default under its own name."""
        await transfers.upload(self._driver, source, path)

    @on_loop
    async def download(self, path: SandboxPath, destination: LocalPath) -> builtins.list[FileInfo]:
        """Copy a file or a folder out, each file taking its name only when complete.

        Returns what was left out of a folder: pipes, sockets, and links that lead to no data of the sandbox's or to a
        folder that is copied anyway.
        """
        return await transfers.download(self._driver, path, destination)

    @on_loop
    async def stat(self, path: SandboxPath) -> FileInfo:
        """Describe a file, a folder or a link, with its `details`."""
        return await self._driver.files.stat(relative_folder(path))

    @on_loop
    async def make_folder(self, path: SandboxPath) -> None:
        await self._driver.files.make_folder(relative_folder(path))

    @on_loop
    async def list(
        self, path: SandboxPath = "", *, recursive: bool = False, depth: int | None = None, details: bool = False
    ) -> builtins.list[FileInfo]:
        """List what a folder holds, in order of name."""
        depth, folder = build_request(ListQuery, depth=depth).depth, relative_folder(path)
        return await all_entries(self._driver.files.list, folder, bool(recursive), depth=depth, details=bool(details))

    def watch(self, path: SandboxPath = "", *, recursive: bool = False) -> AsyncWatch:
        """Watch a folder for changes, for the length of a `with` block. The path may also be absolute."""
        return AsyncWatch(self._loop, self._driver, build_request(WatchQuery, path=as_text(path), recursive=recursive))

    @on_loop
    async def move(self, source: SandboxPath, destination: SandboxPath, *, overwrite: bool = False) -> None:
        """Give a file or a folder a new path, making folders as needed."""
        paths = {"source": relative_entry(source), "destination": relative_entry(destination)}
        await self._driver.files.move(build_request(MoveRequest, **paths, overwrite=overwrite))

    @on_loop
    async def delete(self, path: SandboxPath, *, recursive: bool = False) -> None:
        """Remove a file, or with `recursive` also a folder and all that it holds."""
        query = build_request(DeleteQuery, recursive=recursive)
        await self._driver.files.delete(relative_entry(path) if recursive else relative_path(path), query)


class Files(SandboxPart):
    """A sandbox's files. Paths are absolute, or relative to /home/user."""

    write = blocking(AsyncFiles.write)
    read = blocking(AsyncFiles.read)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    stat = blocking(AsyncFiles.stat)
    make_folder = blocking(AsyncFiles.make_folder)
    list = blocking(AsyncFiles.list)
    watch = blocking(AsyncFiles.watch, returns=Watch)
    move = blocking(AsyncFiles.move)
    delete = blocking(AsyncFiles.delete)
