"""Listing, making and removing whole folders. No link inside one is followed."""

import contextlib
import errno
import itertools
import math
import os
import stat
from collections.abc import Iterator, Sequence

from firecell_guest._agent.files.details import details_of, type_of
from firecell_guest._agent.tasks import paced, run_paced
from firecell_guest._system import user
from firecell_guest._system.paths import MAX_PATH_BYTES_IN_A_REPLY, is_partial, to_wire
from firecell_guest._wire.layout import HOME, WRITABLE_FOLDERS

MAX_ENTRIES_IN_A_PAGE = 10_000


def refuse_procfs(status: os.stat_result) -> None:
    """Refuse an entry of /proc. By a link to /proc/self, a cell could get at the agent's own files."""
    if status.st_dev == os.stat("/proc").st_dev:
        raise OSError(errno.EINVAL, "Not a regular file or folder")


def regular_size(status: os.stat_result) -> int:
    """Return a regular file's size. Raise OSError for anything else."""
    refuse_procfs(status)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    return status.st_size


def describe(top: str, path: str, status: os.stat_result, is_detailed: bool) -> dict[str, object]:
    kind = type_of(status)
    size = status.st_size if kind == "file" else 0
    entry: dict[str, object] = {"path": to_wire(path), "type": kind, "size": size, "modified_s": status.st_mtime}
    if is_detailed:
        entry["details"] = details_of(f"{top}/{path}" if path else top, status, is_alone=not path)
    return entry


async def list_page(top: str, depth: float, after: str, is_detailed: bool) -> dict[str, object]:
    """List the entries that follow the path `after`, which like theirs is relative to `top`."""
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
    """Remove a folder with all that it holds. Nothing is removed unless all of it can be."""
    async for path, _ in paced(walk_storage(top)):
        if not os.access(folder := os.path.dirname(path), os.W_OK, effective_ids=True):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), folder)
    folders = []
    async for path, status in paced(walk_storage(top)):
        if stat.S_ISDIR(status.st_mode):
            folders.append(path)
        else:
            os.unlink(path)
    await run_paced(map(os.rmdir, reversed(folders)))


def walk_storage(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield `top` and all that it holds, by absolute paths. It fails at anything that the sandbox cannot change."""
    storage, own = {os.stat(folder).st_dev for folder in WRITABLE_FOLDERS}, os.lstat(top)
    inside = _walk(top, math.inf) if stat.S_ISDIR(own.st_mode) else ()
    for path, status in itertools.chain([(top, own)], ((f"{top}/{name}", status) for name, status in inside)):
        if status.st_dev not in storage and not user.has_root:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        yield path, status


@contextlib.contextmanager
def making_folder(folder: str, mode: int = 0o777) -> Iterator[None]:
    """Make a folder and its parents. If the block fails, those that are new and still empty are removed."""
    new, above = [], folder
    while not os.path.lexists(above):
        new.append(above)
        above = os.path.dirname(above)
    try:
        os.makedirs(folder, mode, exist_ok=True)
        yield
    except BaseException:
        for made in new:
            with contextlib.suppress(OSError):
                os.rmdir(made)
        raise


def resolve_parent(path: str) -> str:
    """Return where an entry itself is, even if it is a link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _walk(top: str, depth: float, after: Sequence[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Yield entries by name, each folder before what it holds. It does not recurse, as a tree can be deep."""
    refuse_procfs(own := os.stat(top))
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
    """List a folder's entries, last first, without those that lie wholly before `after`."""
    children = ((*folder, name) for name in sorted(os.listdir("/".join((top, *folder))), reverse=True))
    return [names for names in children if names >= after[: len(names)]]
