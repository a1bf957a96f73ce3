"""What a sandbox's folders hold, and the requests about them."""

import datetime
from collections.abc import Awaitable, Callable
from typing import Annotated

from msgspec import Meta, Struct

from firecell._errors import RequestTooLarge

MAX_ENTRIES_IN_A_PAGE = 10_000
MAX_ENTRIES = 200_000
_MAX_PATH_CHARS = 20_000_000


class FileInfo(Struct, kw_only=True):
    """`path` is relative to the sandbox's home. `type` is file, folder, link or other. `mime` is a file's, by name."""

    path: str
    type: str
    size: int
    mime: str | None
    modified_at: datetime.datetime


class Listing(Struct, kw_only=True):
    """If there are more entries, send `next` as `after` to get them."""

    entries: list[FileInfo]
    next: str | None


class ListQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    recursive: Annotated[bool, Meta(description="Also list what is in the folders inside.")] = False
    after: Annotated[str, Meta(description="The `next` of the page before.")] = ""


class DeleteQuery(Struct, kw_only=True):
    recursive: Annotated[bool, Meta(description="Allow a folder, and delete all that it holds.")] = False


class MoveRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    source: str
    destination: Annotated[str, Meta(description="The new path itself, not the folder to move into.")]
    overwrite: bool = False


async def all_entries(
    list_page: Callable[[str, ListQuery], Awaitable[Listing]], folder: str, recursive: bool
) -> list[FileInfo]:
    """Join the pages of a listing, which a sandbox could make endless."""
    entries: list[FileInfo] = []
    chars = 0
    after: str | None = ""
    while after is not None:
        page = await list_page(folder, ListQuery(recursive=recursive, after=after))
        entries += page.entries
        chars += sum(len(entry.path) for entry in page.entries)
        if len(entries) > MAX_ENTRIES or chars > _MAX_PATH_CHARS:
            limits = f"{MAX_ENTRIES:,} entries or {_MAX_PATH_CHARS:,} characters of paths"
            raise RequestTooLarge(f"the folder {folder!r} has over {limits}; take its folders one by one")
        after = page.next
    return entries


def check_fits_disk(folder: str, size: int, disk_mb: int) -> None:
    """Sparse files and hard links can add up to far more than the disk that holds them."""
    if size > disk_mb * 2**20:
        raise RequestTooLarge(f"the files in {folder!r} add up to more than the sandbox's {disk_mb} MiB of disk")
