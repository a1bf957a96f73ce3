"""Paths as the agent spells them, and the check of its report on what a cell changed."""

import functools
import mimetypes
import posixpath
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from firecell._models.executions import MAX_FILE_CHANGES, MAX_PROCESSES, FileChange, Process
from firecell._models.paths import escape_name, is_canonical, is_safe_relative, is_within, unescape_name
from firecell_guest._wire.layout import WORK_FOLDERS

MAX_PATH_BYTES_IN_A_REPLY = 10**6

_MAX_COMMAND_CHARS = 2001
_MORE_TYPES = {
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".gz": "application/gzip",
    ".ipynb": "application/x-ipynb+json",
    ".jsonl": "application/x-ndjson",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    ".webp": "image/webp",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


class Changes(Struct):
    """The files that have changed and the processes that have started since the last report."""

    files: Annotated[list[FileChange], Meta(max_length=MAX_FILE_CHANGES)]
    truncated: bool
    processes: Annotated[list[Process], Meta(max_length=MAX_PROCESSES)] = []
    processes_omitted: Annotated[int, Meta(ge=0, le=2**53)] = 0
    # It comes with the files to spare each cell a round trip.
    limits_hit: set[Literal["memory_mb", "disk_mb", "processes", "open_files"]] = set()


def checked_changes(reported: Changes) -> Changes:
    """Drop whatever is too long or unsafe from an agent's report, and mark it as truncated if any file goes."""
    files = []
    room = MAX_PATH_BYTES_IN_A_REPLY
    for change in reported.files:
        room -= len(change.path)
        if room >= 0 and _is_watched(path := from_wire(change.path)):
            files.append(FileChange(path=path, change=change.change, size=change.size, mime=guess_mime(path)))
    processes = [one for one in reported.processes if sum(map(len, one.command)) <= _MAX_COMMAND_CHARS]
    is_cut = reported.truncated or len(files) < len(reported.files)
    return replace(reported, files=files, truncated=is_cut, processes=processes)


def to_wire(path: str) -> str:
    """Spell a path for the agent, whose JSON has a Latin-1 character for each byte of a name."""
    return unescape_name(path).decode("latin-1")


def from_wire(path: str) -> str:
    return escape_name(path.encode("latin-1", errors="replace"))


def guess_mime(path: str) -> str:
    return _known_types().get(posixpath.splitext(path)[1].lower(), "application/octet-stream")


def _is_watched(path: str) -> bool:
    """Whether a path stays inside a watched folder. A client may use these paths on its own disk."""
    return is_safe_relative(path) or (is_canonical(path) and any(is_within(path, folder) for folder in WORK_FOLDERS))


@functools.cache
def _known_types() -> dict[str, str]:
    # Python's own table and not the host's, so that every gateway gives the same answer.
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES
