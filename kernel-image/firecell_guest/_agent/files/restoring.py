"""Making the writable folders as a mark says, in place.

All that frees space comes first, since the disk may be full. Each step is noted in the tree as it is taken, so what
is left of the mark's differences is always what is left to do.
"""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator

from firecell_guest._agent.files.blocks import Block, fetch, holds
from firecell_guest._agent.files.change_hints import status_of, wait_for_tick
from firecell_guest._agent.files.inodes import (
    OPEN_FLAGS,
    WORTH_A_TICK_BYTES,
    is_locked,
    pieces_of,
    read_attributes,
    set_mode,
    stamp_of,
)
from firecell_guest._agent.files.tree import UNREAD, Link, Mark, Node, State, Tree
from firecell_guest._agent.tasks import paced, run_paced
from firecell_guest._system.holes import data_extents
from firecell_guest._system.paths import short_path
from firecell_guest._wire import FrameStream
from firecell_guest._wire.file_store import punch_hole

_Steps = Iterator[None]


class Restorer:
    """One restore. The tree must be up to date, and nothing else may run."""

    def __init__(self, tree: Tree, mark: Mark) -> None:
        self._tree = tree
        self._mark = mark
        self._unlocked: set[Node] = {tree.root}
        # The blocks that each file lacks, by offset.
        self._lacking: dict[Node, dict[int, Block]] = {}
        self._statuses: dict[Node, os.stat_result] = {}

    async def restore(self, stream: FrameStream) -> None:
        await run_paced(self._remove_links())
        await run_paced(self._trim_all())
        await run_paced(self._make_links())
        await self._write_blocks(stream)
        await run_paced(self._finish_all())
        large = [one.st_ctime_ns for one in self._statuses.values() if one.st_size >= WORTH_A_TICK_BYTES]
        await wait_for_tick(max(large, default=0))
        for node, status in self._statuses.items():
            node.stamp = stamp_of(status)

    def _remove_links(self) -> _Steps:
        folders = []
        for link in list(self._mark.links):
            if (node := link[0].children.get(link[1])) is None:
                continue
            if len(node.links) == 1 and self._mark.states.get(node, node.state):
                # It waits in its writable folder, since its own place may be taken or not there yet.
                top, name = node.way_up()[-1]
                self._move(node, (top.children[name], f".firecell-moved-{secrets.token_hex(8)}"))
            elif node.is_folder:
                folders.append(node)
            else:
                with self._changing(link) as path:
                    os.unlink(path)
                self._unlink(link)
            yield
        for folder in sorted(folders, key=lambda one: len(one.way_up()), reverse=True):
            self._unlock(folder)
            with self._changing(link := folder.links[0]) as path:
                # Partial uploads are in no tree.
                for name in os.listdir(path):
                    with self._changing((folder, name)) as partial:
                        os.unlink(partial)
                os.rmdir(path)
            self._unlink(link)
            yield

    def _trim_all(self) -> _Steps:
        for node, state in list(self._mark.states.items()):
            if state and node.state:
                known = None if node.state is UNREAD else dict(node.state.blocks)
                self._tree.set_state(node, UNREAD)
                with self._reaching(node) as path:
                    for name, _ in set(read_attributes(path)) - set(state.attributes):
                        os.removexattr(path, name)
                    if node.kind == stat.S_IFREG:
                        yield from self._trim(node, path, state, known)
            yield

    def _trim(self, node: Node, path: str, state: State, known: dict[int, Block] | None) -> _Steps:
        """Free what a file has and should not, and note which blocks it lacks."""
        lacking = self._lacking[node] = dict(state.blocks)
        with _opened(path) as file:
            os.ftruncate(file, state.size)
            end = 0
            for offset, block in (*state.blocks, (state.size, b"")):
                if end < offset:
                    # A part of a page would only be cleared.
                    punch_hole(file, end, min(offset + -offset % os.sysconf("SC_PAGE_SIZE"), 2**63 - 1) - end)
                end = offset + len(block)
            for offset, size in pieces_of(data_extents(file, state.size)):
                if len(block := lacking.get(offset, b"")) == size and (
                    holds(block, os.pread(file, size, offset)) if known is None else known.get(offset) == block
                ):
                    del lacking[offset]
                yield

    def _make_links(self) -> _Steps:
        wanted: dict[Node, list[tuple[str, Node]]] = {}
        for (folder, name), node in self._mark.links.items():
            if node:
                wanted.setdefault(folder, []).append((name, node))
        ready = [folder for folder in wanted if folder.state]
        while ready:
            for name, node in wanted.pop(folder := ready.pop(), ()):
                if not node.state:
                    self._create(node, (folder, name))
                    ready.append(node)
                elif node.links[0] in self._mark.links:
                    self._move(node, (folder, name))
                else:
                    with self._changing((folder, name)) as path, self._reaching(node) as source:
                        os.link(source, path, follow_symlinks=False)
                    self._tree.set_link((folder, name), node)
                yield

    def _create(self, node: Node, link: Link) -> None:
        if node.kind == stat.S_IFSOCK:
            # Nothing would listen on it.
            del self._mark.links[link]
            self._mark.states.pop(node, None)
            return
        state = self._mark.states[node]
        assert state
        with self._changing(link) as path:
            if node.is_folder:
                os.mkdir(path, 0o700)
            elif node.kind == stat.S_IFLNK:
                os.symlink(state.target, path)
            else:
                os.mknod(path, node.kind | 0o600)
            self._tree.set_link(link, self._tree.add(node, os.lstat(path).st_ino))
        self._unlocked.discard(node)
        self._lacking[node] = dict(state.blocks)

    async def _write_blocks(self, stream: FrameStream) -> None:
        blocks = [block for lacking in self._lacking.values() for block in lacking.values()]
        async with contextlib.aclosing(fetch(blocks, stream)) as contents:
            async for node, lacking in paced(self._lacking.items()):
                if lacking:
                    with self._reaching(node) as path, _opened(path) as file:
                        for offset in lacking:
                            data = await anext(contents)
                            while data:
                                written = os.pwrite(file, data, offset)
                                data, offset = data[written:], offset + written

    def _finish_all(self) -> _Steps:
        for node in list(self._mark.states):
            self._unlock(node.links[0][0])
        # The deepest first, since a folder's mode may close it.
        for node in sorted(self._mark.states, key=lambda one: len(one.way_up()), reverse=True):
            state = self._mark.states[node]
            assert state
            with self._reaching(node) as path:
                self._statuses[node] = _finish(path, state)
            self._tree.set_state(node, state)
            yield

    def _move(self, node: Node, link: Link) -> None:
        # A folder that moves is written too, for its `..`.
        self._unlock(node)
        with self._changing(old := node.links[0]) as source, self._changing(link) as path:
            os.rename(source, path)
        self._tree.set_link(link, node)
        self._unlink(old)

    def _unlink(self, link: Link) -> None:
        self._tree.set_link(link, None)
        self._tree.drop_unlinked()

    def _changing(self, link: Link) -> contextlib.AbstractContextManager[str]:
        """Give the path of a name that is to be made or removed."""
        folder, name = link
        self._unlock(folder)
        self._tree.set_state(folder, UNREAD)
        return short_path(f"{folder.path()}/{name}")

    def _reaching(self, node: Node) -> contextlib.AbstractContextManager[str]:
        self._unlock(node)
        return short_path(node.path())

    def _unlock(self, node: Node) -> None:
        """Give a node, and the folders above it, the permissions that any change needs. `_finish` takes them away."""
        way = []
        while node not in self._unlocked:
            way.append(node)
            node = node.links[0][0]
        for one in reversed(way):
            needed = 0o700 if one.is_folder else 0o600
            if is_locked(status := status_of(path := one.path()), needed):
                self._tree.set_state(one, UNREAD)
                set_mode(path, status.st_mode | needed)
            self._unlocked.add(one)


def _finish(path: str, state: State) -> os.stat_result:
    """Give an entry its size, attributes, mode and time. Return its status."""
    status = os.lstat(path)
    if stat.S_ISREG(status.st_mode) and status.st_size != state.size:
        os.truncate(path, state.size)
    if not stat.S_ISLNK(status.st_mode):
        # A new entry may have inherited an access list.
        present = set(read_attributes(path))
        for name, _ in present - set(state.attributes):
            os.removexattr(path, name)
        # An access list sets the mode too, which may forbid the others.
        for name, value in sorted(set(state.attributes) - present, reverse=True):
            os.setxattr(path, name, value)
        os.chmod(path, state.mode)
    os.utime(path, ns=(status.st_atime_ns, state.modified_ns), follow_symlinks=False)
    return os.lstat(path)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | OPEN_FLAGS)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
