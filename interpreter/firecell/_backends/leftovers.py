"""Run folders whose warden was killed or lost power. A jail's links would pin images and snapshots for good."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

_CLAIM = "jails.lock"
_CGROUPS = Path("/sys/fs/cgroup")


def claim(run_dir: Path, cgroups: Iterable[Path] = ()) -> BinaryIO:
    """The folder and its cgroups are safe from `sweep` while any process has the returned file open."""
    unnamed = run_dir / f"{_CLAIM}.new"
    file = unnamed.open("wb", buffering=0)
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(b"\n".join(map(os.fsencode, cgroups)))
    unnamed.rename(run_dir / _CLAIM)
    return file


def sweep(data_dir: Path) -> None:
    for path in data_dir.glob(f"run/*/{_CLAIM}"):
        with contextlib.suppress(BlockingIOError, FileNotFoundError, PermissionError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for parent in (Path(os.fsdecode(line)) for line in file.read().splitlines()):
                if parent.is_relative_to(_CGROUPS) and parent.name == path.parent.name:
                    _remove_cgroups(parent)
            shutil.rmtree(path.parent, ignore_errors=True)


def _remove_cgroups(parent: Path) -> None:
    for group in (*parent.glob("*/"), parent):
        with contextlib.suppress(OSError):
            group.rmdir()
