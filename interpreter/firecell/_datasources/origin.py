"""The interface to a folder or an S3 prefix, and the checks on the names that they list."""

from collections.abc import Callable, Iterator
from typing import BinaryIO, Literal, NamedTuple, Protocol

MAX_DEPTH = 64
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 2048


class OriginError(Exception):
    """The source cannot be read. A tenant sees the message, so it names no path or address of the host."""


class Entry(NamedTuple):
    """A file, folder or link in an origin. `stamp` changes whenever a file does, and a link's is its target."""

    kind: Literal["file", "folder", "link", "other"]
    size: int = 0
    stamp: str = ""


FOLDER = Entry("folder")


class DataOrigin(Protocol):
    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Yield each entry with its relative path, which may be hostile. A folder's may end in a slash."""

    def copy(self, path: str, target: BinaryIO, check_size: Callable[[int], None]) -> Entry | None:
        """Write a file as it is now, with its time and mode. Return its entry, or None if it is gone or archived.

        `check_size` is told the file's size before each part is written, and may raise.
        """

    def close(self) -> None: ...


def is_usable(path: str) -> bool:
    encoded = path.encode(errors="surrogateescape")
    names = encoded.split(b"/")
    if len(encoded) > _MAX_PATH_BYTES or len(names) > MAX_DEPTH or b"\0" in encoded:
        return False
    return all(name not in (b"", b".", b"..") and len(name) <= _MAX_NAME_BYTES for name in names)


def as_tree(listed: dict[str, Entry], check_count: Callable[[int], None]) -> tuple[dict[str, Entry], list[str]]:
    """Return the entries that can be made, parents first, and the paths that cannot.

    A folder wins over a file of the same name, so every parent is a real folder and nothing is written through a link.
    One key can imply dozens of folders, so `check_count` is told their number as it grows, and may raise.
    """
    named = [(path.removesuffix("/") if entry == FOLDER else path, entry) for path, entry in listed.items()]
    usable = [(path, entry) for path, entry in named if entry.kind != "other" and is_usable(path)]
    folders: dict[str, Entry] = {}
    for path, entry in usable:
        folder = path if entry == FOLDER else path.rpartition("/")[0]
        while folder and folder not in folders:
            folders[folder] = FOLDER
            folder = folder.rpartition("/")[0]
        check_count(len(folders))
    tree = dict(sorted((dict(usable) | folders).items()))
    return tree, [path for path, entry in named if tree.get(path) != entry]
