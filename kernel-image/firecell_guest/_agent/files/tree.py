"""The writable folders as they were last seen, and how each mark differs from that.

A node stands for one inode, whatever its names, so moving a folder changes two links and nothing below it. A node that
a restore makes again gets a new inode, and stays the same node to the other marks.
"""

import stat
from collections.abc import Iterable
from typing import NamedTuple

from firecell_guest._agent.files.blocks import Block


class State(NamedTuple):
    """All of an inode but its names. `blocks` are a file's data, by offset, and `target` is a symbolic link's."""

    mode: int
    modified_ns: int
    attributes: tuple[tuple[str, bytes], ...] = ()
    size: int = 0
    blocks: tuple[tuple[int, Block], ...] = ()
    target: str = ""


# The state of a node that may have changed since it was read. No mark has it.
UNREAD = State(-1, 0)


class Node:
    __slots__ = ("children", "inode", "kind", "links", "stamp", "state", "watch")

    def __init__(self, kind: int) -> None:
        self.kind = kind
        self.inode = 0
        # None while the node does not exist.
        self.state: State | None = None
        # Its times as `state` was read, or None if they could stay the same through a change.
        self.stamp: tuple[int, int] | None = None
        self.watch: int | None = None
        self.links: list[Link] = []
        self.children: dict[str, Node] = {}

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR

    def way_up(self) -> list["Link"]:
        """Return its first link and those of the folders above it. The last is that of a writable folder."""
        way, node = [], self
        while node.links:
            way.append(node.links[0])
            node = node.links[0][0]
        return way

    def path(self) -> str:
        return "/" + "/".join(name for _, name in reversed(self.way_up()))


# A folder and a name in it.
Link = tuple[Node, str]


class Mark:
    """What was true at one instant, wherever that is not what the tree now says."""

    def __init__(self) -> None:
        self.states: dict[Node, State | None] = {}
        self.links: dict[Link, Node | None] = {}


class Tree:
    def __init__(self, folders: Iterable[str]) -> None:
        # It stands for `/`, and its children's names are whole paths.
        self.root = Node(stat.S_IFDIR)
        self.top_names = [folder.removeprefix("/") for folder in folders]
        self.marks: dict[str, Mark] = {}
        self.by_inode: dict[int, Node] = {}
        self.by_watch: dict[int, Node] = {}
        self.unwatched_folders: set[Node] = set()
        self.unwatched_files: set[Node] = set()
        # Each keeps its last state, so that the blocks that have not changed need not be stored again.
        self.unread: dict[Node, State | None] = {}
        self._unlinked: list[Node] = []

    def add(self, node: Node, inode: int) -> Node:
        node.inode, self.by_inode[inode] = inode, node
        self.unwatched_like(node).add(node)
        self.set_state(node, UNREAD)
        return node

    def unwatched_like(self, node: Node) -> set[Node]:
        return self.unwatched_folders if node.is_folder else self.unwatched_files

    def set_state(self, node: Node, state: State | None) -> None:
        for mark in self.marks.values():
            if mark.states.setdefault(node, node.state) == state:
                del mark.states[node]
        if state is UNREAD:
            self.unread.setdefault(node, node.state)
        else:
            self.unread.pop(node, None)
        node.state, node.stamp = state, None

    def set_link(self, link: Link, node: Node | None) -> None:
        folder, name = link
        if (old := folder.children.get(name)) is node:
            return
        if node and node.is_folder and node.links:
            self.set_link(node.links[0], None)
        for mark in self.marks.values():
            if mark.links.setdefault(link, old) is node:
                del mark.links[link]
        if old:
            del folder.children[name]
            old.links.remove(link)
            self._unlinked.append(old)
        if node:
            folder.children[name] = node
            node.links.append(link)

    def drop_unlinked(self) -> None:
        """Note that the nodes which were left with no name are gone, with all that they held."""
        while self._unlinked:
            node = self._unlinked.pop()
            if node.state and not node.links:
                for name in list(node.children):
                    self.set_link((node, name), None)
                self.set_state(node, None)
                self.unwatched_like(node).discard(node)
                del self.by_inode[node.inode]
                # Linux removes the watch with the inode.
                if node.watch is not None:
                    del self.by_watch[node.watch]
                    node.watch = None
