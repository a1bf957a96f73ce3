"""Make room under the quota by deleting checkpoints that nobody uses."""

import datetime
import logging

from firecell._core.journal import CheckpointFacts
from firecell._core.manager import Manager

_log = logging.getLogger("firecell")


async def collect_unused(manager: Manager, wanted_bytes: int) -> bool:
    """The longest unused go first. None goes unless that makes enough room."""
    if sum(facts.info.size_bytes for facts in _unused(manager)) < wanted_bytes:
        return False
    # Looked for anew each time, since one may be used or deleted meanwhile.
    while wanted_bytes > 0 and (oldest := min(_unused(manager), key=lambda facts: facts.used_at, default=None)):
        _log.info("checkpoint %s is unused, and makes way for a new snapshot", oldest.info.id)
        await manager.checkpoints.delete(oldest.info.id)
        wanted_bytes -= oldest.info.size_bytes
    return wanted_bytes <= 0


def _unused(manager: Manager) -> list[CheckpointFacts]:
    now = datetime.datetime.now(datetime.UTC)
    return [
        facts
        for facts in manager.checkpoints.all()
        if facts.info.name is None
        and not manager.is_live(facts.info.sandbox_id)
        and (now - facts.used_at).total_seconds() >= manager.config.snapshots.unused_after
    ]
