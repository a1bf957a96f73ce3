"""Jails whose warden ended with its owner, as in a power cut. Their links would pin images and snapshots for good."""

import contextlib
import fcntl
import shutil
from pathlib import Path
from typing import BinaryIO

_CLAIM = "jails.lock"


def claim(run_dir: Path) -> BinaryIO:
    """The folder is safe from `sweep` while the returned file is open."""
    unnamed = run_dir / f"{_CLAIM}.new"
    file = unnamed.open("wb")
    fcntl.flock(file, fcntl.LOCK_EX)
    unnamed.rename(run_dir / _CLAIM)
    return file


def sweep(data_dir: Path) -> None:
    for path in data_dir.glob(f"run/*/{_CLAIM}"):
        with contextlib.suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.parent, ignore_errors=True)
