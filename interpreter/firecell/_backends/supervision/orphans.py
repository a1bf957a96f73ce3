"""Removing the run folders of supervisors that were killed. A jail's links would pin images and snapshots for good."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from firecell_guest._wire import file_store

_CLAIM = "jails.lock"
_CGROUPS = Path("/sys/fs/cgroup")


def claim(run_dir: Path, cgroups: Iterable[Path] = ()) -> BinaryIO:
    """Lock a run folder. It and its cgroups are safe from `sweep` while any process has the returned file open."""
    unnamed = run_dir / f"{_CLAIM}.new"
    file = unnamed.open("wb", buffering=0)
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(b"\n".join(map(os.fsencode, cgroups)))
    unnamed.rename(run_dir / _CLAIM)
    return file


def sweep(data_dir: Path) -> None:
    for run_dir in data_dir.glob("run/*"):
        remove_if_unclaimed(run_dir)


def remove_if_unclaimed(run_dir: Path) -> None:
    """Remove a run folder and its cgroups. While a cgroup is in use the folder stays, for a later sweep to find."""
    with contextlib.suppress(OSError), (run_dir / _CLAIM).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        parents = _cgroups_of(run_dir)
        for parent in parents:
            _remove_cgroups([*parent.glob("*/"), parent])
        if not any(parent.exists() for parent in parents):
            shutil.rmtree(run_dir, ignore_errors=True)


def remove_machine(run_dir: Path, path: Path) -> None:
    """Remove the socket or folder of a machine that has ended, its file store, and the cgroups of the same name."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.with_name(path.name + file_store.SUFFIX).unlink(missing_ok=True)
        _remove_cgroups([parent / path.name for parent in _cgroups_of(run_dir)])
        path.unlink()


def _cgroups_of(run_dir: Path) -> list[Path]:
    listed = (Path(os.fsdecode(line)) for line in (run_dir / _CLAIM).read_bytes().splitlines())
    return [parent for parent in listed if parent.is_relative_to(_CGROUPS) and parent.name == run_dir.name]


def _remove_cgroups(groups: list[Path]) -> None:
    for group in groups:
        with contextlib.suppress(OSError):
            group.rmdir()
