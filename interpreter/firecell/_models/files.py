"""Files and folders in a sandbox, and the requests about them."""

import datetime
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from firecell._errors import InvalidRequest, RequestTooLarge

MAX_ENTRIES_IN_A_PAGE = 10_000
MAX_ENTRIES = 200_000
_MAX_PATH_CHARS = 20_000_000
_MAX_METADATA_CHARS = 4096
_METADATA_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]{1,246}")
_METADATA_VALUE = re.compile(r"(?! )[ -~]*(?<! )")
METADATA_HEADER = "x-metadata-"


class ResolvedFile(Struct, kw_only=True):
    """The file or folder that a path leads to once every link is followed. `path` is absolute."""

    path: str
    size: Annotated[int, Meta(ge=0)]
    mode: Annotated[int, Meta(ge=0, le=0o7777)]


class FileDetails(Struct, kw_only=True):
    """The owner, mode, link target and metadata of a file.

    `mode` has the permission bits. `entry_size` is the size that `ls -l` shows, of a folder or a link too.
    `link_target` is the absolute path that a link names, and `link_type` the type of what it leads to, if anything. In
    a listing, only links have `resolved`.
    """

    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    owner: str
    group: str
    entry_size: Annotated[int, Meta(ge=0)]
    link_target: str | None = None
    link_type: str | None = None
    metadata: dict[str, str] = {}
    resolved: ResolvedFile | None = None


class FileInfo(Struct, kw_only=True, omit_defaults=True):
    """An entry of a folder. `path` is relative to the home, or absolute outside it.

    `type` is file, folder, link or other. `mime` is a file's, guessed from its name.
    """

    path: str
    type: str
    size: int
    mime: str | None
    modified_at: datetime.datetime
    details: FileDetails | None = None


class Listing(Struct, kw_only=True):
    """A page of a folder's entries. If there are more, send `next` as `after` to get them."""

    entries: list[FileInfo]
    next: str | None


class ListQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    recursive: Annotated[bool, Meta(description="Also list what is in the folders inside.")] = False
    after: Annotated[str, Meta(description="The `next` of the page before.")] = ""
    depth: (
        Annotated[int, Meta(ge=1, le=2**31, description="How many levels to list, whatever `recursive` is.")] | None
    ) = None
    details: Annotated[bool, Meta(description="Give each entry's `details`.")] | None = None


class DeleteQuery(Struct, kw_only=True):
    recursive: Annotated[bool, Meta(description="Allow a folder, and delete all that it holds.")] = False


class MoveRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    source: str
    destination: Annotated[str, Meta(description="The new path itself, not the folder to move into.")]
    overwrite: bool = False


async def all_entries(
    list_page: Callable[[str, ListQuery], Awaitable[Listing]], folder: str, recursive: bool, **options: Any
) -> list[FileInfo]:
    """Join the pages of a listing. The total is bounded, since a sandbox could send pages without end."""
    entries: list[FileInfo] = []
    chars = 0
    after: str | None = ""
    while after is not None:
        page = await list_page(folder, ListQuery(recursive=recursive, after=after, **options))
        entries += page.entries
        check_listable(folder, len(entries), chars := chars + chars_in(page.entries))
        after = page.next
    return entries


def check_listable(folder: str, entries: int, chars: int) -> None:
    if entries > MAX_ENTRIES or chars > _MAX_PATH_CHARS:
        limits = f"{MAX_ENTRIES:,} entries or {_MAX_PATH_CHARS:,} characters of paths"
        raise RequestTooLarge(f"the folder {folder!r} has over {limits}; take its folders one by one")


def chars_in(entries: Iterable[FileInfo]) -> int:
    return sum(len(entry.path) + _chars_in(entry.details) for entry in entries)


def _chars_in(details: FileDetails | None) -> int:
    if not details:
        return 0
    real_path = details.resolved.path if details.resolved else ""
    return len(f"{details.owner}{details.group}{details.link_target}{details.link_type}{details.metadata}{real_path}")


def mode_of_copy(mode: int, is_folder: bool = False) -> int:
    """Return the mode for a local copy: a script stays executable, a private file private, and the owner can write."""
    return mode & 0o777 | (0o700 if is_folder else 0o600)


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """Validate a file's metadata, allowing only what HTTP headers carry unchanged."""
    for name, value in (metadata := dict(metadata or {})).items():
        if not (isinstance(name, str) and _METADATA_NAME.fullmatch(name)):
            raise InvalidRequest(f"{name!r} is no name for metadata: use lower-case letters, digits, `-`, `_` and `.`")
        if not (isinstance(value, str) and _METADATA_VALUE.fullmatch(value)):
            raise InvalidRequest(f"the metadata `{name}` must be printable ASCII, with no space at either end")
    if sum(len(name) + len(value) + 8 for name, value in metadata.items()) > _MAX_METADATA_CHARS:
        raise InvalidRequest(f"a file's metadata is at most {_MAX_METADATA_CHARS:,} characters, and each entry costs 8")
    return metadata


def metadata_in(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    lowered = ((name.lower(), value) for name, value in headers)
    return {name.removeprefix(METADATA_HEADER): value for name, value in lowered if name.startswith(METADATA_HEADER)}


def check_fits_disk(folder: str, size: int, disk_mb: int) -> None:
    """Refuse a download that is larger than the sandbox's disk, as sparse files and hard links can make it."""
    if size > disk_mb * 2**20:
        raise RequestTooLarge(f"the files in {folder!r} add up to more than the sandbox's {disk_mb} MiB of disk")
