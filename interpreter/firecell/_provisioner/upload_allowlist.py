"""The files that `--offer` lets a cell upload. A notebook can be a stranger's, and so can its folder."""

import contextlib
import fnmatch
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from firecell._errors import InvalidRequest

DEFAULT_OFFER = "firecell-in"
MAX_FILES = 100_000

Names = tuple[str, ...]


def split_pattern(pattern: str) -> Names:
    """Split a path or a pattern into its components. `.`, the notebook's folder itself, has none."""
    names = tuple(name for name in pattern.split("/") if name not in ("", "."))
    if not pattern or pattern.startswith(("/", "~")) or ".." in names or "\0" in pattern:
        raise InvalidRequest(f"{pattern!r} must be a path within the notebook's folder, with no '..'")
    return names


def offered_files(top: Path, offers: Sequence[str], pattern: str) -> dict[Names, int]:
    """Find the regular files that the pattern and an `--offer` both cover, with their sizes. No link is followed."""
    wanted, offered = split_pattern(pattern), [split_pattern(offer) for offer in offers]
    found: dict[Names, int] = {}
    waiting: list[Names] = [()]
    while waiting:
        folder = waiting.pop()
        with _opened_folder(top, folder) as descriptor, os.scandir(descriptor) as entries:
            for entry in entries:
                path = (*folder, entry.name)
                is_folder = entry.is_dir(follow_symlinks=False)
                if not (_covers(wanted, path, is_folder) and any(_covers(one, path, is_folder) for one in offered)):
                    continue
                if is_folder:
                    waiting.append(path)
                elif entry.is_file(follow_symlinks=False):
                    found[path] = entry.stat(follow_symlinks=False).st_size
                if len(found) > MAX_FILES:
                    raise InvalidRequest(f"{pattern!r} covers more than {MAX_FILES:,} files")
    return found


def open_file(top: Path, path: Names) -> BinaryIO:
    """Open an offered file. It fails if a link or a pipe has replaced any part of the path since it was found."""
    with _opened_folder(top, path[:-1]) as folder:
        descriptor = os.open(path[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InvalidRequest(f"{'/'.join(path)!r} is no longer a file")
    return open(descriptor, "rb")


def _covers(pattern: Names, path: Names, is_folder: bool) -> bool:
    """Return whether the path is a match, is below one, or is a folder on the way to one."""
    steps = (*pattern, *["*"] * (len(path) - len(pattern)))
    return (is_folder or len(path) >= len(pattern)) and all(map(_matches, path, steps))


def _matches(name: str, step: str) -> bool:
    """Match one name. As in a shell, only a pattern that starts with a dot matches a hidden name."""
    return name == step or (fnmatch.fnmatchcase(name, step) and (step.startswith(".") or not name.startswith(".")))


@contextlib.contextmanager
def _opened_folder(top: Path, names: Names) -> Iterator[int]:
    descriptor = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            outer, descriptor = (
                descriptor,
                os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor),
            )
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)
