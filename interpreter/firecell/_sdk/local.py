"""The client's own disk. Names that come from a sandbox never lead outside the folder that was given for them."""

import asyncio
import contextlib
import errno
import os
import re
import secrets
import sys
from collections.abc import AsyncGenerator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

from firecell._errors import InvalidRequest
from firecell._models.paths import escape_name, is_safe_relative, unescape_name

LocalPath = str | os.PathLike[str]

NEW_FILE_MODE = 0o666

# Separators, drives and streams, names that are changed on the way, and devices.
_SPECIAL_ON_WINDOWS = re.compile(
    r'[\\:*?"<>|\x00-\x1f]|[. ]$|^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[\d¹²³]) *(\.|$)', re.IGNORECASE
)


class Contents(NamedTuple):
    """The files and folders of a local folder, by their relative paths as a sandbox spells them.

    `folders` has the mode of each that is empty or private, and so is not made by writing a file. Outer ones are first.
    """

    files: dict[str, Path]
    folders: dict[str, int]


def own_name(path: LocalPath) -> str:
    return escape_name(os.fsencode(Path(os.path.abspath(path)).name))


def contents_of(top: Path) -> Contents:
    def spelled(path: Path) -> str:
        return escape_name(os.fsencode(path.relative_to(top).as_posix()))

    contents = Contents({}, {})
    for folder, folders, names in os.walk(top, onerror=_refuse):
        if (mode := os.stat(folder).st_mode & 0o777) & 0o055 != 0o055 or not (folders or names):
            contents.folders[spelled(Path(folder))] = mode
        for entry in (Path(folder, child) for child in (*folders, *names)):
            # A folder from a stranger could link to anything of the user's.
            if entry.is_symlink():
                raise InvalidRequest(f"cannot upload {entry}: links inside a folder are not followed")
            if entry.is_file():
                contents.files[spelled(entry)] = entry
    return contents


def _refuse(error: OSError) -> None:
    raise InvalidRequest(f"cannot upload {error.filename}: {error.strerror}")


def local_target(top: Path, path: str, folder_mode: int | None = None) -> Path:
    """Return where a sandbox's relative `path` goes in the folder `top`. Folders are made, and none may be a link.

    With `folder_mode`, the path is itself a folder's.
    """
    names = unescape_name(path).decode(sys.getfilesystemencoding(), "surrogateescape").split("/")
    on_windows = isinstance(top, PureWindowsPath)
    if not is_safe_relative(path) or (on_windows and any(map(_SPECIAL_ON_WINDOWS.search, names))):
        raise InvalidRequest(f"cannot download {path!r}: this system cannot safely hold that name")
    place = top.resolve()
    for name in names if folder_mode else names[:-1]:
        place /= name
        # The second test is for Windows's junctions.
        if place.is_symlink() or (on_windows and place.resolve() != place):
            raise InvalidRequest(f"cannot download {path!r}: {place} is a link, and links are not followed")
        place.mkdir(folder_mode or 0o777, exist_ok=True)
    return place if folder_mode else place / names[-1]


async def save(chunks: AsyncGenerator[bytes], destination: LocalPath, new_mode: int = NEW_FILE_MODE) -> None:
    """Replace `destination` once all the chunks have come. If it is a link, the link is what is replaced."""
    destination = Path(destination)
    partial = destination.parent / f".firecell-partial-{secrets.token_hex(8)}"
    async with contextlib.aclosing(chunks):
        # Asked for first, so that a refusal is what the caller hears of.
        chunk = await anext(chunks, None)
        try:
            with _create(partial, destination, new_mode) as file:
                while chunk is not None:
                    await asyncio.to_thread(file.write, chunk)
                    chunk = await anext(chunks, None)
            partial.replace(destination)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def _create(partial: Path, destination: Path, new_mode: int) -> BinaryIO:
    """Open the partial file. An error names the caller's path, not ours. A file that is there keeps its mode."""
    if destination.is_dir() and not destination.is_symlink():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(destination))
    try:
        is_there = destination.is_file()
        if is_there and not os.access(destination, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        mode = destination.stat().st_mode & 0o777 if is_there else new_mode
        return open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(destination)) from None
