"""The plan for copying a folder out of a sandbox. A copy has no links, so each is replaced by its target."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from firecell._errors import RequestTooLarge
from firecell._models.files import FileInfo, Listing, ListQuery, all_entries, chars_in, check_fits_disk, check_listable
from firecell._models.paths import absolute, is_within, is_writable, join, path_below

ListPage = Callable[[str, ListQuery], Awaitable[Listing]]

_MAX_FOLLOWED_LINKS = 1000
_MAX_REAL_DEPTH = 128
# Links can repeat a file without end, on a client's disk.
_MAX_DISKS = 4


class CopyPlan(NamedTuple):
    """The files and folders of a copy, each folder before what it holds. Links add `repeated_bytes` to their size."""

    entries: list[FileInfo]
    left_out: list[FileInfo]
    repeated_bytes: int


async def plan_copy(list_page: ListPage, top: FileInfo, disk_mb: int) -> CopyPlan:
    """List what a copy of `top` holds. Past a limit, the links that only repeat what it has anyway are left out."""
    with contextlib.suppress(RequestTooLarge):
        return await _plan(list_page, top, disk_mb, may_repeat=True)
    return await _plan(list_page, top, disk_mb, may_repeat=False)


def follow_link(entry: FileInfo) -> FileInfo:
    """Describe a link as its target, if the sandbox has reported one. Other entries are returned as they are."""
    if not ((details := entry.details) and details.link_type and (real := details.resolved)):
        return entry
    return replace(entry, type=details.link_type, size=real.size, details=replace(details, mode=real.mode))


async def _plan(list_page: ListPage, top: FileInfo, disk_mb: int, may_repeat: bool) -> CopyPlan:
    copied: list[FileInfo] = []
    left_out: list[FileInfo] = []
    # By real path.
    sizes: dict[str, int] = {}
    covered = {real_top := _real_path(top) or absolute(top.path)}
    # Each folder with its real path, and the real paths of the links that led to it.
    waiting: list[tuple[str, str, tuple[str, ...]]] = [(top.path, real_top, ())]
    chars = folder_links = 0
    while waiting:
        folder, real_folder, via = waiting.pop()
        entries = await all_entries(list_page, folder, recursive=True, details=True)
        check_listable(top.path, len(copied) + len(left_out) + len(entries), chars := chars + chars_in(entries))
        # A link to one of these, or to a folder above itself, makes a cycle.
        above = {one for link in via for one in _with_ancestors(link)}
        for entry in entries:
            location = real = join(real_folder, path_below(folder, entry.path))
            if (target := _own_target(entry)) and not (target in above or is_within(location, target)):
                is_left_out = not may_repeat and (target in sizes or not covered.isdisjoint(_with_ancestors(target)))
                entry, real = entry if is_left_out else follow_link(entry), target
                if entry.type == "folder":
                    waiting.append((entry.path, target, (*via, location)))
                    covered.add(target)
                    folder_links += 1
            (copied if entry.type in ("file", "folder") else left_out).append(entry)
            if entry.type == "file":
                sizes[real] = entry.size
            if folder_links > _MAX_FOLLOWED_LINKS:
                limit = f"{_MAX_FOLLOWED_LINKS:,} links to folders"
                raise RequestTooLarge(f"the folder {top.path!r} has over {limit}; take its folders one by one")
    check_fits_disk(top.path, distinct := sum(sizes.values()), disk_mb)
    if (total := sum(entry.size for entry in copied)) > _MAX_DISKS * disk_mb * 2**20:
        raise RequestTooLarge(f"the links in {top.path!r} make it over {_MAX_DISKS} times the sandbox's disk")
    return CopyPlan(copied, left_out, total - distinct)


def _real_path(entry: FileInfo) -> str | None:
    path = entry.details.resolved.path if entry.details and entry.details.resolved else ""
    return path if path.startswith("/") and path.count("/") <= _MAX_REAL_DEPTH else None


def _own_target(entry: FileInfo) -> str | None:
    """Return the real path of the file or folder that a link leads to, if that is in the sandbox's own storage."""
    is_followable = entry.type == "link" and entry.details and entry.details.link_type in ("file", "folder")
    return target if is_followable and (target := _real_path(entry)) and is_writable(target) else None


def _with_ancestors(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
