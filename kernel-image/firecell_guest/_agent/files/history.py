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
    attribute_names,
    is_locked,
    pieces_of,
    read_attributes,
    stamp_of,
    times_of,
    unlocked,
)
from firecell_guest._agent.files.restoring import Restorer
from firecell_guest._agent.files.scanning import Scanner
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
                await run_paced(self._scanner.scan(unlocking, {}))
            if mark.states or mark.links:
                await Restorer(self._tree, mark).restore(stream)
                if self._changes:
                    await self._changes.report()
            await self._store.collect(stream)

    def forget(self, name: str) -> None:
        """Drop a mark. The next mark or restore frees its space on the host."""
        self._tree.marks.pop(name, None)

    async def _read_changes(self, stream: FrameStream, writer: BlockWriter) -> None:
        modes: dict[Node, int] = {}
        readings: dict[Node, _Reading] = {}
        with contextlib.ExitStack() as unlocking:
            await run_paced(self._scanner.scan(unlocking, modes))
            await self._store.collect(stream)
            async for node in paced(self._tree.unread):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    readings[node] = await _read(node, modes.get(node), writer)
        await writer.commit()
        for node, (state, stamp) in readings.items():
            self._tree.set_state(node, state)
            node.stamp = stamp
        locked = [node.path() for node, (state, _) in readings.items() if not (node.is_folder or state.mode & 0o400)]
        if locked and self._changes:
            await self._changes.ignore_client_changes(locked, were_written=True)


async def _read(node: Node, mode: int | None, writer: BlockWriter) -> _Reading:
    """Return a node's state and stamp. An unlocked folder's own `mode` is given. Raises OSError if it has moved."""
    with short_path(path := node.path()) as near:
        status = _own(node, os.lstat(near))
        state = State(stat.S_IMODE(mode or status.st_mode), status.st_mtime_ns)
        if node.kind == stat.S_IFLNK:
            return state._replace(target=os.readlink(near)), stamp_of(status)
        if node.kind != stat.S_IFREG:
            # Listing needs no permission, and unlocking would make it look changed at every mark.
            with unlocked(path, status, 0o400 if attribute_names(near) else 0):
                return state._replace(attributes=read_attributes(near)), stamp_of(status)
        with unlocked(path, status, 0o400):
            attributes = read_attributes(near)
            file = os.open(near, os.O_RDONLY | OPEN_FLAGS)
    try:
        # Unlocking moves a file's ctime.
        now = _own(node, os.fstat(file))
        if is_locked(status, 0o400):
            status = now
        if status is now or status.st_size >= WORTH_A_TICK_BYTES:
            for time_ns in times_of(status):
                await wait_for_tick(time_ns)
        stamp, pieces = stamp_of(status), paced(pieces_of(data_extents(file, status.st_size)))
        blocks = [(offset, await writer.add(os.pread(file, size, offset))) async for offset, size in pieces]
    finally:
        os.close(file)
    return State(state.mode, state.modified_ns, attributes, status.st_size, tuple(blocks)), stamp


def _own(node: Node, status: os.stat_result) -> os.stat_result:
    if status.st_ino != node.inode:
        raise FileNotFoundError(errno.ENOENT, "another file has taken the name")
    return status
