"""List and remove whole folders. No link inside one is followed."""

import errno
import math
import os
import stat
from collections.abc import Iterator, Sequence

from firecell_guest._account import HOME
from firecell_guest._agent.details import details_of, type_of
from firecell_guest._agent.names import MAX_PATH_BYTES_IN_A_REPLY, is_partial, to_wire
from firecell_guest._agent.pacing import paced, work_through

MAX_ENTRIES_IN_A_PAGE = 10_000


def refuse_own_files(status: os.stat_result) -> None:
    """Through a link to /proc/self, a cell could offer the agent's own files, which it may not open itself."""
    if status.st_dev == os.stat("/proc").st_dev:
        raise OSError(errno.EINVAL, "Not a regular file or folder")


def regular_size(status: os.stat_result) -> int:
    refuse_own_files(status)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    return status.st_size


def describe(top: str, path: str, status: os.stat_result, is_detailed: bool) -> dict[str, object]:
    kind = type_of(status)
    size = status.st_size if kind == "file" else 0
    entry = {"path": to_wire(path), "type": kind, "size": size, "modified_s": status.st_mtime}
    return entry | {"details": details_of(f"{top}/{path}" if path else top, status)} if is_detailed else entry


async def list_page(top: str, depth: float, after: str, is_detailed: bool) -> dict[str, object]:
    """The entries that follow the path `after`, which like theirs is relative to `top`."""
    entries: list[dict[str, object]] = []
    room = MAX_PATH_BYTES_IN_A_REPLY
    async for path, status in paced(_walk(top, depth, after.split("/"))):
        if is_partial(os.path.basename(path)):
            continue
        entry = describe(top, path, status, is_detailed)
        room -= len(to_wire(path)) + len(str(entry.get("details", "")))
        if room < 0 or len(entries) == MAX_ENTRIES_IN_A_PAGE:
            return {"entries": entries, "more": True}
        entries.append(entry)
    return {"entries": entries, "more": False}


async def remove_tree(top: str) -> None:
    # Or the writable folders below it could be emptied before a read-only one is met.
    if os.stat(top).st_dev != os.stat(HOME).st_dev:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    folders = [top]
    async for path, status in paced(_walk(top, math.inf)):
        if stat.S_ISDIR(status.st_mode):
            folders.append(f"{top}/{path}")
        else:
            os.unlink(f"{top}/{path}")
    await work_through(map(os.rmdir, reversed(folders)))


def _walk(top: str, depth: float, after: Sequence[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """In order of name, each folder before what it holds. It keeps its own stack, as a tree can be very deep."""
    refuse_own_files(own := os.stat(top))
    after = tuple(after)
    # All that is ever mounted in the home is the host's Python environment, which is none of the user's files.
    is_in_home, proc = f"{top}/".startswith(f"{HOME}/"), os.stat("/proc").st_dev
    waiting = _children(top, (), after)
    while waiting:
        names = waiting.pop()
        try:
            status = os.lstat(f"{top}/{'/'.join(names)}")
            if names > after:
                yield "/".join(names), status
            may_enter = status.st_dev == own.st_dev if is_in_home else status.st_dev != proc
            if len(names) < depth and stat.S_ISDIR(status.st_mode) and may_enter:
                waiting += _children(top, names, after)
        except (FileNotFoundError, NotADirectoryError):
            # A running process has just removed it.
            continue


def _children(top: str, folder: tuple[str, ...], after: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Last first, without those that lie wholly before `after`."""
    children = ((*folder, name) for name in sorted(os.listdir("/".join((top, *folder))), reverse=True))
    return [names for names in children if names >= after[: len(names)]]
