"""Sandboxes that were to pause at their expiry while no gateway ran. Their shim saves the files instead."""

import hashlib
import logging
from pathlib import Path

from msgspec.structs import replace

from firecell._agent.client import encode_request
from firecell._agent.protocol import SaveState
from firecell._models.stored import EVERY_VARIABLE, StoredSandbox
from firecell._snapshots import transfer
from firecell._snapshots.snapshots import Snapshots

# A disk's files could fill the host, which would cost other sandboxes their writes.
_LEAST_FREE_BYTES = 2**30

_log = logging.getLogger("firecell")


def rescue_order(stored: StoredSandbox, machine_key: str, snapshots: Path) -> dict[str, object] | None:
    """Tell the shim what to do at the sandbox's deadline. Return None if that is simply its end."""
    if not (held_until := stored.held_until()) or held_until == stored.expires_at:
        return None
    request = SaveState(is_whole=True, is_lenient=True)
    return {
        "folder": str(snapshots.absolute() / _snapshot_id(machine_key)),
        "first_opening": encode_request(request).hex(),
        "later_opening": encode_request(replace(request, ends_processes=True)).hex(),
        "most_bytes": transfer.max_stream_bytes(stored.shape.disk_mb),
        "most_s": transfer.most_s(stored.shape),
        "least_free_bytes": _LEAST_FREE_BYTES if stored.shape.has_disk else 0,
        "until": held_until.timestamp(),
    }


async def as_paused(stored: StoredSandbox, machine_key: str, snapshots: Snapshots) -> StoredSandbox | None:
    """Describe a sandbox whose machine is gone as paused, if its files were saved first."""
    if not snapshots.named(snapshot_id := _snapshot_id(machine_key)).folder.exists():
        return None
    await snapshots.seal_rescued(snapshot_id, stored)
    _log.warning("sandbox %s expired while no gateway was running, and is paused without its memory", stored.id)
    began_at = stored.woke_at or stored.created_at
    return replace(
        stored,
        snapshot_id=snapshot_id,
        ran_s=stored.ran_s + ((stored.expires_at or began_at) - began_at).total_seconds(),
        expires_at=None,
        deaths=stored.deaths + 1,
        lost=[EVERY_VARIABLE],
        pause_problem="no gateway was running at the end of its ttl, so only its files were saved",
    )


def _snapshot_id(machine_key: str) -> str:
    return f"cp{hashlib.sha256(machine_key.encode()).hexdigest()[:20]}"
