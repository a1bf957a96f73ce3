"""Delete the unnamed checkpoints of ended sandboxes that nobody uses: in time, or to make room under the quota."""

import asyncio
import datetime
import logging

from firecell._manager.manager import Manager
from firecell._models.stored import StoredCheckpoint

_LONGEST_SWEEP_S = 60.0

_log = logging.getLogger("firecell")


async def collect_unused(manager: Manager, wanted_bytes: int, tenant: str | None) -> bool:
    """The longest unused go first, of `tenant` if one is given. None goes unless that makes enough room."""
    after_s = manager.config.snapshots.unused_after
    if sum(facts.info.size_bytes for facts in _unused(manager, after_s, tenant)) < wanted_bytes:
        return False
    while wanted_bytes > 0 and (oldest := _longest_unused(manager, after_s, tenant)):
        _log.info("checkpoint %s is unused, and makes way for a new snapshot", oldest.info.id)
        await manager.checkpoints.delete(oldest.info.id)
        wanted_bytes -= oldest.info.size_bytes
    return wanted_bytes <= 0


async def collect_for_ever(manager: Manager) -> None:
    after_s = manager.config.snapshots.delete_after
    while True:
        while oldest := _longest_unused(manager, after_s):
            _log.info("checkpoint %s is deleted: it has no name, and was unused for %.10g s", oldest.info.id, after_s)
            await manager.checkpoints.delete(oldest.info.id)
        await asyncio.sleep(min(after_s / 4, _LONGEST_SWEEP_S))


def _longest_unused(manager: Manager, after_s: float, tenant: str | None = None) -> StoredCheckpoint | None:
    """Looked for anew each time, since one may be used or deleted during another's deletion."""
    return min(_unused(manager, after_s, tenant), key=lambda facts: facts.used_at, default=None)


def _unused(manager: Manager, after_s: float, tenant: str | None) -> list[StoredCheckpoint]:
    """The time counts from the sandbox's end at the earliest, which is when its checkpoints may first be needed."""
    now, unused = datetime.datetime.now(datetime.UTC), []
    for facts in manager.checkpoints.all():
        if facts.info.name is None and not manager.is_live(facts.info.sandbox_id):
            if facts.orphaned_at is None:
                facts.orphaned_at = now
                manager.journal.checkpoint_changed(facts)
            if (now - max(facts.used_at, facts.orphaned_at)).total_seconds() >= after_s:
                unused.append(facts)
        else:
            # On a cluster, checkpoints reach a node a moment before their sandbox.
            facts.orphaned_at = None
    return [facts for facts in unused if tenant in (None, facts.info.tenant)]
