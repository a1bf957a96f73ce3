"""Watches, which tell the host of the changes in a folder for as long as its stream is open."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Iterator

from firecell_guest._agent.services import Request
from firecell_guest._agent.tasks import run_paced, start_task
from firecell_guest._system import inotify, linux
from firecell_guest._system.paths import MAX_PATH_BYTES_IN_A_REPLY, from_wire, is_partial, to_wire
from firecell_guest._wire import FrameStream, Kind
from firecell_guest._wire.layout import HOME

_TYPES = {
    inotify.CREATE: "create",
    inotify.MOVED_TO: "create",
    inotify.MODIFY: "write",
    inotify.DELETE: "remove",
    inotify.MOVED_FROM: "rename",
    inotify.ATTRIB: "chmod",
}
_MASK = sum(_TYPES) | inotify.DELETE_SELF | inotify.MOVE_SELF | inotify.ONLY_FOLDERS

_MAX_FOLDERS = 20_000
_MAX_WAITING = 10_000
_LOST = ("overflow", "", False)


async def serve_watch(stream: FrameStream, request: Request) -> None:
    """Serve a watch. Each ACK asks for a batch, and an empty batch says that the folder is gone."""
    with contextlib.closing(_Watch(os.path.join(HOME, from_wire(request["path"])), request["recursive"])) as watch:
        await run_paced(watch.enter("", are_new=False))
        await stream.write_json(Kind.REPLY, {})
        tasks = [start_task(watch.listen())]
        try:
            while await stream.read(Kind.ACK):
                tasks[1:] = [start_task(_send_next(stream, watch))]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _send_next(stream: FrameStream, watch: "_Watch") -> None:
    with contextlib.suppress(ConnectionError):
        await stream.write_json(Kind.REPLY, {"value": await watch.take()})


class _Watch:
    """One watch and its waiting events. Folders are relative to the root and end with a slash; the root is ""."""

    def __init__(self, root: str, is_recursive: bool) -> None:
        try:
            self._descriptor = linux.inotify_init()
        except OSError:
            raise OSError(errno.EAGAIN, "the sandbox has no room for another watch") from None
        self._root = root
        self._is_recursive = is_recursive
        self._folders: dict[int, str] = {}
        self._waiting: list[tuple[str, str, bool]] = []
        self._waiting_bytes = 0
        self._upload = 0
        self._is_gone = False
        self._changed = asyncio.Event()

    def close(self) -> None:
        os.close(self._descriptor)

    async def take(self) -> list[tuple[str, str, bool]]:
        while not (self._waiting or self._is_gone):
            self._changed.clear()
            await self._changed.wait()
        taken, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return taken

    async def listen(self) -> None:
        """Read events whether or not the host takes them, since gVisor's own queue has no limit."""
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._descriptor, is_readable.set)
        try:
            while not self._is_gone:
                await is_readable.wait()
                is_readable.clear()
                with contextlib.suppress(BlockingIOError):
                    await run_paced(self._read_events())
        finally:
            loop.remove_reader(self._descriptor)

    def enter(self, top: str, are_new: bool) -> Iterator[None]:
        """Watch a folder, and if recursive those in it. What a new one already holds is reported as created."""
        folders = [top]
        while folders:
            folder = folders.pop()
            try:
                self._add(folder)
                if not self._is_recursive:
                    return
                with os.scandir(f"{self._root}/{folder}") as found:
                    for entry in found:
                        if is_folder := entry.is_dir(follow_symlinks=False):
                            folders.append(f"{folder}{entry.name}/")
                        if are_new and not is_partial(entry.name):
                            self._note("create", folder + entry.name, is_folder)
                        yield
            except OSError as error:
                is_full = error.errno == errno.ENOSPC
                if is_full and are_new:
                    self._note(*_LOST)
                elif is_full:
                    raise OSError(errno.E2BIG, "it holds too many folders to watch") from None
                elif not folder:
                    raise OSError(error.errno, os.strerror(error.errno or errno.EIO)) from None

    def _add(self, folder: str) -> None:
        if len(self._folders) >= _MAX_FOLDERS:
            raise OSError(errno.ENOSPC, "too many folders")
        path, mask = (f"{self._root}/{folder[:-1]}", _MASK | inotify.DO_NOT_FOLLOW) if folder else (self._root, _MASK)
        self._folders[linux.inotify_add_watch(self._descriptor, path, mask)] = folder

    def _leave(self, top: str) -> None:
        for watch in [watch for watch, folder in self._folders.items() if folder.startswith(top)]:
            del self._folders[watch]
            with contextlib.suppress(OSError):
                linux.inotify_rm_watch(self._descriptor, watch)

    def _read_events(self) -> Iterator[None]:
        for watch, mask, cookie, name in inotify.read_events(self._descriptor):
            if self._is_gone:
                return
            folder = self._folders.get(watch)
            if mask & inotify.OVERFLOW:
                self._note(*_LOST)
            elif folder is not None and name:
                yield from self._on_entry_event(folder, name, mask, cookie)
            elif folder == "" and mask & (inotify.DELETE_SELF | inotify.MOVE_SELF | inotify.IGNORED):
                self._note("rename" if mask & inotify.MOVE_SELF else "remove", "", True)
                self._is_gone = True
            elif mask & inotify.IGNORED:
                self._folders.pop(watch, None)
            yield

    def _on_entry_event(self, folder: str, name: str, mask: int, cookie: int) -> Iterator[None]:
        path, is_folder = folder + name, bool(mask & inotify.IS_FOLDER)
        if is_partial(name):
            self._upload = cookie or self._upload
            return
        for bit, kind in _TYPES.items():
            if mask & bit:
                self._note(kind, path, is_folder)
        if cookie and cookie == self._upload:
            # An upload is written under another name.
            self._note("write", path, is_folder)
        if is_folder and self._is_recursive and mask & inotify.MOVED_FROM:
            self._leave(f"{path}/")
        elif is_folder and self._is_recursive and mask & (inotify.CREATE | inotify.MOVED_TO):
            yield from self.enter(f"{path}/", are_new=True)

    def _note(self, kind: str, path: str, is_folder: bool) -> None:
        is_full = len(self._waiting) >= _MAX_WAITING or self._waiting_bytes > MAX_PATH_BYTES_IN_A_REPLY
        event = _LOST if is_full else (kind, to_wire(path), is_folder)
        if self._waiting[-1:] != [event]:
            self._waiting.append(event)
            self._waiting_bytes += len(event[1])
        self._changed.set()
