"""Whole snapshots that the store does not know. A crash can leave one, but so can a store that has lost its past."""

import logging
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from firecell._snapshots.manifest import MANIFEST

_KEPT_DAYS = 7

_log = logging.getLogger("firecell")


def set_aside(snapshots: Path, known: Collection[str]) -> None:
    """Move them out of the way of the sweep, and remove those that have waited long enough."""
    unclaimed = snapshots.with_name("unclaimed")
    for folder in list(unclaimed.glob("*")):
        if folder.name in known and not (snapshots / folder.name).exists():
            folder.rename(snapshots / folder.name)
        elif time.time() - folder.stat().st_mtime > _KEPT_DAYS * 86_400:
            shutil.rmtree(folder, ignore_errors=True)
    for folder in list(snapshots.iterdir()):
        if folder.name not in known and folder.suffix != ".partial" and (folder / MANIFEST).exists():
            unclaimed.mkdir(mode=0o700, exist_ok=True)
            shutil.rmtree(unclaimed / folder.name, ignore_errors=True)
            os.utime(folder)
            folder.rename(unclaimed / folder.name)
            _log.warning(
                "the store does not know snapshot %s; it is in %s for %d days", folder.name, unclaimed, _KEPT_DAYS
            )
