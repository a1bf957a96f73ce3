"""E2B's snapshots, which are checkpoints."""

from msgspec import field

from firecell._errors import InvalidRequest
from firecell._models.checkpoints import Checkpoint, CheckpointRequest
from firecell._models.parsing import build_request
from firecell._snapshots.checkpoints import no_such_checkpoint
from firecell_gateway._e2b.options import E2bModel, PagedQuery, page_of, refuse_if
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import Call, Route, open_to


class _NewSnapshot(E2bModel):
    name: str | None = None
    memory: bool | None = None


class _SnapshotQuery(PagedQuery):
    sandbox_id: str | None = field(default=None, name="sandboxID")
    name: str | None = None


async def e2b_take_snapshot(call: Call) -> object:
    sandbox = call.sandbox
    refuse_if(call.request.memory is False, "a snapshot without memory", "leave `keep_memory` on")
    if sandbox.is_paused:
        raise InvalidRequest("the sandbox is paused; connect to it first")
    return _describe(await sandbox.checkpoint(build_request(CheckpointRequest, name=call.request.name or None)))


async def e2b_list_snapshots(call: Call) -> list[object]:
    found = [one for one in call.view.checkpoints(call.query.sandbox_id) if call.query.name in (None, one.name, one.id)]
    return list(map(_describe, page_of(call, found, lambda one: (one.created_at, one.id))))


async def e2b_delete_snapshot(call: Call) -> None:
    """Delete a snapshot by its id, or all that have this name."""
    if not (found := call.view.checkpoints_called(call.path["checkpoint"])):
        raise no_such_checkpoint(call.path["checkpoint"])
    for checkpoint in found:
        await call.view.delete_checkpoint(checkpoint.id)


def _describe(checkpoint: Checkpoint) -> object:
    return {"snapshotID": checkpoint.id, "names": [checkpoint.name] if checkpoint.name else []}


ROUTES = open_to(
    Audience.TENANT,
    Route("POST", "/sandboxes/{id}/snapshots", "", e2b_take_snapshot, 201, _NewSnapshot),
    Route("GET", "/snapshots", "", e2b_list_snapshots, query=_SnapshotQuery),
    Route("DELETE", "/templates/{checkpoint}", "", e2b_delete_snapshot, 204),
)
