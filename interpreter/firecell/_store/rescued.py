"""Sandboxes that were to pause at their expiry while no gateway ran. Their custodian saves the files in its stead."""

import hashlib
import logging
from pathlib import Path

from msgspec.structs import replace

from firecell._models.stored import EVERY_VARIABLE, StoredSandbox
from firecell._snapshots import transfer
from firecell._snapshots.snapshots import Snapshots

_log = logging.getLogger("firecell")


def rescue_order(facts: StoredSandbox, machine_key: str, snapshots: Path) -> dict[str, object] | None:
    """What the custodian is to do at the sandbox's deadline, unless that is simply its end."""
    if not (held_until := facts.held_until()) or held_until == facts.expires_at:
        return None
    request = {"address": None, "is_whole": True, "is_lenient": True}
    return {
        "folder": str(snapshots.absolute() / _snapshot_id(machine_key)),
        "first_opening": transfer.open_frame("save", **request).hex(),
        "later_opening": transfer.open_frame("save", **request, ends_processes=True).hex(),
        "most_bytes": transfer.max_stream_bytes(facts.shape.disk_mb),
        "until": held_until.timestamp(),
    }


async def as_paused(facts: StoredSandbox, machine_key: str, snapshots: Snapshots) -> StoredSandbox | None:
    """Of a sandbox whose machine is gone, if its files were saved first."""
    if not snapshots.named(snapshot_id := _snapshot_id(machine_key)).folder.exists():
        return None
    await snapshots.seal_rescued(snapshot_id, facts)
    _log.warning("sandbox %s expired while no gateway was running, and is paused without its memory", facts.id)
    began_at = facts.woke_at or facts.created_at
    return replace(
        facts,
        snapshot_id=snapshot_id,
        ran_s=facts.ran_s + ((facts.expires_at or began_at) - began_at).total_seconds(),
        expires_at=None,
        deaths=facts.deaths + 1,
        lost=[EVERY_VARIABLE],
        pause_problem="no gateway was running at the end of its ttl, so only its files were saved",
    )


def _snapshot_id(machine_key: str) -> str:
    return f"cp{hashlib.sha256(machine_key.encode()).hexdigest()[:20]}"
