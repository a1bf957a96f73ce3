"""The mark on a snapshot that no client counts on: its row is yet to be committed, or is being deleted.

After a crash, it tells such a snapshot from one that is unknown because the store was restored from a backup. The mark
is the folder's sticky bit, which needs no room on a full disk, and lasts until the last file is removed.
"""

import contextlib
import stat
from pathlib import Path

_PRIVATE = 0o700
MODE = _PRIVATE | stat.S_ISVTX


def is_marked(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return bool(folder.stat().st_mode & stat.S_ISVTX)
    return False


def mark(folder: Path) -> None:
    """Mark a snapshot, if this host has it. Without the mark, a crash would only leave it for longer."""
    with contextlib.suppress(OSError):
        folder.chmod(MODE)


def unmark(folder: Path) -> bool:
    """Take the mark off a snapshot, and return whether it had one."""
    if was_marked := is_marked(folder):
        folder.chmod(_PRIVATE)
    return was_marked
