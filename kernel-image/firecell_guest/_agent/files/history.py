"""Marks of the writable folders, to which they can be put back at a cost that grows with what has changed."""

import asyncio
import contextlib
import errno
import os
import stat
from collections.abc import Iterable

from firecell_guest._agent.files.blocks import BlockStore, BlockWriter
from firecell_guest._agent.files.change_hints import wait_for_tick
from firecell_guest._agent.files.changes import ChangeReporter
from firecell_guest._agent.files.inodes import (
    OPEN_FLAGS,
    WORTH_A_TICK_BYTES,
    is_locked,
    pieces_of,
    read_attributes,
    stamp_of,
    times_of,
    unlocked,
)
from firecell_guest._agent.files.restoring import Restorer
from firecell_guest._agent.files.scanning import Found, Scanner
from firecell_guest._agent.files.tree import Mark, Node, State, Tree
from firecell_guest._agent.tasks import paced, run_paced
from firecell_guest._system.holes import data_extents
from firecell_guest._system.paths import short_path
from firecell_guest._wire import FrameStream
from firecell_guest._wire.layout import WRITABLE_FOLDERS

# A kernel's threads run on during a mark, and can move a file between its being found and read.
_MAX_ROUNDS = 20

_Reading = tuple[State, tuple[int, int] | None]


class FileHistory:
    """The host serves `stream` from its file store. What the history does to files is kept out of `changes`."""

    def __init__(self, changes: ChangeReporter | None = None, folders: Iterable[str] = WRITABLE_FOLDERS) -> None:
        self._changes = changes
        self._tree = Tree(folders)
        self._scanner = Scanner(self._tree)
        self._store = BlockStore()
        self._working = asyncio.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._tree.marks

    async def mark(self, name: str, stream: FrameStream) -> None:
        """Remember the files as they are. Raises OSError, with no mark made."""
        async with self._working:
            for _ in range(_MAX_ROUNDS):
                with contextlib.closing(BlockWriter(self._store, stream)) as writer:
                    await self._read_changes(stream, writer)
                if not self._tree.unread:
                    await self._store.collect(stream)
                    self._tree.marks[name] = Mark()
                    return
            raise OSError(errno.EBUSY, "a thread keeps moving files")

    async def restore(self, name: str, stream: FrameStream) -> None:
        """Put the files back as they were at a mark, which stays. If this raises OSError, it can be repeated."""
        async with self._working:
            if (mark := self._tree.marks.get(name)) is None:
                raise FileNotFoundError(errno.ENOENT, "there is no such mark of the files")
            with contextlib.ExitStack() as unlocking:
                await run_paced(self._scanner.scan({}, unlocking))
            if mark.states or mark.links:
                await Restorer(self._tree, mark).restore(stream)
                if self._changes:
                    await self._changes.report()
            await self._store.collect(stream)

    def forget(self, name: str) -> None:
        """Drop a mark. The next mark or restore frees its space on the host."""
        self._tree.marks.pop(name, None)

    async def _read_changes(self, stream: FrameStream, writer: BlockWriter) -> None:
        found: Found = {}
        readings: dict[Node, _Reading] = {}
        with contextlib.ExitStack() as unlocking:
            await run_paced(self._scanner.scan(found, unlocking))
            await self._store.collect(stream)
            async for node, (path, status) in paced(found.items()):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    readings[node] = await _read(path, status, writer)
        await writer.commit()
        for node, (state, stamp) in readings.items():
            self._tree.set_state(node, state)
            node.stamp = stamp
        locked = [path for node, (path, status) in found.items() if not node.is_folder and is_locked(status, 0o400)]
        if locked and self._changes:
            await self._changes.ignore_client_changes(locked, were_written=True)


async def _read(path: str, status: os.stat_result, writer: BlockWriter) -> _Reading:
    """Return an entry's state and stamp. Raises FileNotFoundError if the path no longer leads to it."""
    mode, stamp = stat.S_IMODE(status.st_mode), stamp_of(status)
    with short_path(path) as near, contextlib.ExitStack() as opened:
        if stat.S_ISLNK(status.st_mode):
            return State(mode, status.st_mtime_ns, target=os.readlink(near)), stamp
        if not stat.S_ISREG(status.st_mode):
            # Listing needs no permission, and unlocking would make it look changed at every mark.
            with unlocked(path, os.lstat(near), 0o400 if os.listxattr(near) else 0):
                return State(mode, status.st_mtime_ns, read_attributes(near)), stamp
        with unlocked(path, status, 0o400):
            attributes = read_attributes(near)
            opened.callback(os.close, file := os.open(near, os.O_RDONLY | OPEN_FLAGS))
        if (now := os.fstat(file)).st_ino != status.st_ino:
            raise FileNotFoundError
        if is_locked(now, 0o400):
            # Unlocking it has moved its ctime.
            status = now
        if status is now or status.st_size >= WORTH_A_TICK_BYTES:
            for time_ns in times_of(status):
                await wait_for_tick(time_ns)
            stamp = stamp_of(status)
        pieces = paced(pieces_of(data_extents(file, status.st_size)))
        blocks = [(offset, await writer.add(os.pread(file, size, offset))) async for offset, size in pieces]
        return State(mode, status.st_mtime_ns, attributes, status.st_size, tuple(blocks)), stamp
