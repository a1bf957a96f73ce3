"""Removal of the checkpoints that nobody uses, and of the snapshots that the store does not know."""

import datetime
import logging
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from firecell._manager.manager import Manager
from firecell._models.stored import StoredCheckpoint
from firecell._snapshots import pending
from firecell._snapshots.manifest import MANIFEST
from firecell._util.periodic import repeat

_LONGEST_SWEEP_S = 60.0
_ORPHANS_KEPT_DAYS = 7

_log = logging.getLogger("firecell")


async def collect_unused(manager: Manager, wanted_bytes: int, tenant: str | None) -> bool:
    """Delete unused checkpoints to free `wanted_bytes`, and return whether that was done.

    The longest unused go first, of `tenant` if one is given. None goes unless that makes enough room.
    """
    after_s = manager.config.snapshots.unused_after
    if sum(stored.info.size_bytes for stored in _unused(manager, after_s, tenant)) < wanted_bytes:
        return False
    while wanted_bytes > 0 and (oldest := _longest_unused(manager, after_s, tenant)):
        _log.info("checkpoint %s is unused, and makes way for a new snapshot", oldest.info.id)
        await manager.checkpoints.delete(oldest.info.id)
        wanted_bytes -= oldest.info.size_bytes
    return wanted_bytes <= 0


async def collect_for_ever(manager: Manager) -> None:
    """Delete the unnamed checkpoints of ended sandboxes once they have been unused for long enough."""
    after_s = manager.config.snapshots.delete_after

    async def collect() -> None:
        while oldest := _longest_unused(manager, after_s):
            _log.info("checkpoint %s is deleted: it has no name, and was unused for %.10g s", oldest.info.id, after_s)
            await manager.checkpoints.delete(oldest.info.id)

    await repeat(collect, min(after_s / 4, _LONGEST_SWEEP_S), "delete unused checkpoints")


def set_orphans_aside(snapshots: Path, known: Collection[str]) -> None:
    """Move whole snapshots that are not `known` out of the sweep's way, and remove them after a week.

    A store that has lost its past leaves those. What a crash leaves is marked as pending, and stays for the sweep.
    """
    unclaimed = snapshots.with_name("unclaimed")
    for folder in list(unclaimed.glob("*")):
        if folder.name in known and not (snapshots / folder.name).exists():
            folder.rename(snapshots / folder.name)
        elif time.time() - folder.stat().st_mtime > _ORPHANS_KEPT_DAYS * 86_400:
            shutil.rmtree(folder, ignore_errors=True)
    for folder in list(snapshots.iterdir()):
        if folder.name in known:
            pending.unmark(folder)
        elif folder.suffix != ".partial" and (folder / MANIFEST).exists() and not pending.is_marked(folder):
            unclaimed.mkdir(mode=0o700, exist_ok=True)
            shutil.rmtree(unclaimed / folder.name, ignore_errors=True)
            os.utime(folder)
            folder.rename(unclaimed / folder.name)
            _log.warning(
                "the store does not know snapshot %s; it is in %s for %d days",
                folder.name,
                unclaimed,
                _ORPHANS_KEPT_DAYS,
            )


def _longest_unused(manager: Manager, after_s: float, tenant: str | None = None) -> StoredCheckpoint | None:
    """Find the next to delete. It is sought anew each time, since one may be used or deleted meanwhile."""
    return min(_unused(manager, after_s, tenant), key=lambda stored: stored.used_at, default=None)


def _unused(manager: Manager, after_s: float, tenant: str | None) -> list[StoredCheckpoint]:
    """List the unnamed checkpoints of ended sandboxes that have been unused for `after_s`.

    The time counts from the sandbox's end at the earliest, which is when its checkpoints may first be needed.
    """
    now, unused = datetime.datetime.now(datetime.UTC), []
    for stored in manager.checkpoints.all():
        if stored.info.name is None and not manager.is_live(stored.info.sandbox_id):
            if stored.orphaned_at is None:
                stored.orphaned_at = now
                manager.journal.checkpoint_changed(stored)
            if (now - max(stored.used_at, stored.orphaned_at)).total_seconds() >= after_s:
                unused.append(stored)
        else:
            # On a cluster, checkpoints reach a node a moment before their sandbox.
            stored.orphaned_at = None
    return [stored for stored in unused if tenant in (None, stored.info.tenant)]
