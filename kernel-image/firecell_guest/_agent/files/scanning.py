"""Bringing a tree up to date: its links, and which of its nodes must be read again.

inotify says where to look, and /proc names the files that can change with no event. A folder with no watch is listed.
"""

import contextlib
import os
import stat
from collections.abc import Container, Iterator
from pathlib import Path

from firecell_guest._agent.files import change_hints
from firecell_guest._agent.files.change_hints import FOLDER_EVENTS, Watches
from firecell_guest._agent.files.inodes import times_of, unlocked
from firecell_guest._agent.files.tree import UNREAD, Link, Node, Tree
from firecell_guest._system import inotify
from firecell_guest._system.paths import is_partial, short_path

# Only a file's own watch hears that it gained a name, through which it may be written and which may then go.
_FILE_EVENTS = inotify.ATTRIB | inotify.DO_NOT_FOLLOW
# Sandboxes can share their quota of watches with each other, and with the programs of the user who runs them.
_SHARE_OF_WATCHES = 4
_GONE = (FileNotFoundError, NotADirectoryError)


class Scanner:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._device = os.stat(f"/{tree.top_names[0]}").st_dev
        self._watches: Watches | None = None
        self._max_watches = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // _SHARE_OF_WATCHES
        # The inodes that were open or mapped for writing at the last scan.
        self._open: set[int] = set()
        self._mapped: set[int] = set()
        # A scan that does not end has used up its hints, so the next looks everywhere.
        self._looks_everywhere = True
        # The names to examine in each folder. Those above it have the names that lead to it.
        self._wanted: dict[Node, set[str]] = {}

    def scan(self, unlocking: contextlib.ExitStack, entered: dict[Node, int]) -> Iterator[None]:
        """Scan in steps. `entered` gets the modes of folders that can be entered until `unlocking` closes."""
        tree = self._tree
        is_whole, self._looks_everywhere = not self._follow_hints() or self._looks_everywhere, True
        self._follow_processes()
        for node in (*tree.unread, *tree.unwatched_folders):
            self._want_node(node)
        if is_whole:
            self._wanted[tree.root] = set(tree.top_names)
        waiting = [(tree.root, "", self._wanted.pop(tree.root, set()))]
        while waiting:
            folder, folder_path, names = waiting.pop()
            for name in names:
                path = f"{folder_path}/{name}"
                if examined := self._examine((folder, name), path, entered):
                    node, status = examined
                    if not node.is_folder:
                        self._watch(node, path)
                    elif (must_list := is_whole or node.watch is None) or node in self._wanted:
                        entered[node] = status.st_mode
                        with contextlib.suppress(*_GONE):
                            unlocking.enter_context(unlocked(path, status, 0o500))
                            waiting.append((node, path, self._names_in(node, path, must_list)))
                yield
        tree.drop_unlinked()
        self._wanted, self._looks_everywhere = {}, False

    def _follow_hints(self) -> bool:
        """Note the names that inotify reported. Return False if it cannot say."""
        if self._watches is None:
            # If the user's instances have run out, the next scan tries again.
            with contextlib.suppress(OSError):
                self._watches = Watches()
            return False
        if (hints := self._watches.take()) is None:
            return False
        for watch, name in hints:
            if (node := self._tree.by_watch.get(watch)) and name:
                self._want((node, name))
            elif node:
                self._want_node(node)
        if hints or self._tree.unwatched_folders:
            for node in self._tree.unwatched_files:
                self._want_node(node)
        return True

    def _follow_processes(self) -> None:
        opened, mapped = change_hints.opened_inodes(self._device), change_hints.mapped_inodes(self._device)
        for inode in opened | mapped | self._open | self._mapped:
            if node := self._tree.by_inode.get(inode):
                self._want_node(node)
                if inode in mapped or inode in self._mapped:
                    self._tree.set_state(node, UNREAD)
        self._open, self._mapped = opened, mapped

    def _want_node(self, node: Node) -> None:
        for link in node.links:
            self._want(link)

    def _want(self, link: Link) -> None:
        folder, name = link
        while folder not in self._wanted and folder.links:
            self._wanted[folder] = {name}
            folder, name = folder.links[0]
        self._wanted.setdefault(folder, set()).add(name)

    def _names_in(self, folder: Node, path: str, must_list: bool) -> set[str]:
        names = self._wanted.pop(folder, set())
        if must_list:
            with short_path(path) as near:
                names.update(folder.children)
                # The watch comes first, so that nothing falls between it and the listing.
                self._watch(folder, near)
                try:
                    names.update(os.listdir(near))
                except OSError:
                    self._forget_watch(folder)
                    raise
        return names

    def _examine(self, link: Link, path: str, entered: Container[Node]) -> tuple[Node, os.stat_result] | None:
        tree = self._tree
        try:
            status = change_hints.status_of(path)
        except _GONE:
            status = None
        # A Python environment that is installed here is mounted from another device.
        if status is None or status.st_dev != self._device or is_partial(link[1]):
            tree.set_link(link, None)
            return None
        node = tree.by_inode.get(status.st_ino) or tree.add(Node(stat.S_IFMT(status.st_mode)), status.st_ino)
        if node in entered:
            # It has moved during this scan, which the next will hear of.
            return None
        tree.set_link(link, node)
        if node.links[0] != link:
            # It is read by its first name, and the others may be in folders that are still locked.
            node.links.remove(link)
            node.links.insert(0, link)
        # Truncating an empty file clears its setuid bit, and moves no time.
        if node.stamp != times_of(status) or (node.state and node.state.mode != stat.S_IMODE(status.st_mode)):
            tree.set_state(node, UNREAD)
        return node, status

    def _watch(self, node: Node, path: str) -> None:
        tree = self._tree
        if node.watch is not None or not self._watches:
            return
        if node.is_folder or len(tree.by_watch) < self._max_watches:
            node.watch = self._watches.add(path, FOLDER_EVENTS if node.is_folder else _FILE_EVENTS)
        if node.watch in tree.by_watch:
            # Another inode has taken the name since it was examined.
            node.watch = None
        elif node.watch is not None:
            tree.by_watch[node.watch] = node
            tree.unwatched_like(node).discard(node)

    def _forget_watch(self, folder: Node) -> None:
        if folder.watch is not None:
            del self._tree.by_watch[folder.watch]
        folder.watch = None
        self._tree.unwatched_folders.add(folder)
