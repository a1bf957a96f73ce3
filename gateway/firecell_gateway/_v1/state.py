"""Checkpoints, forks and pauses."""

from firecell._models.checkpoints import (
    Checkpoint,
    CheckpointQuery,
    CheckpointRequest,
    ForkRequest,
    PauseRequest,
    RollbackRequest,
)
from firecell._models.sandboxes import BackendInfo, SandboxInfo
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to

_ALL = "/v1/checkpoints"
_ONE = f"{_ALL}/{{checkpoint}}"
_OWN = f"{SANDBOX}/checkpoints"
_TAR = "application/x-tar"


async def describe_backend(call: Call) -> BackendInfo:
    return call.view.backend_info()


async def take_checkpoint(call: Call) -> Checkpoint:
    checkpoint = await call.sandbox.checkpoint(call.request)
    call.response.set_header("Location", _ONE.format(checkpoint=checkpoint.id))
    return checkpoint


async def list_own_checkpoints(call: Call) -> list[Checkpoint]:
    return call.view.checkpoints(call.sandbox.id)


async def list_checkpoints(call: Call) -> list[Checkpoint]:
    return call.view.checkpoints(call.query.sandbox)


async def get_checkpoint(call: Call) -> Checkpoint:
    return call.view.checkpoint(call.path["checkpoint"])


async def delete_checkpoint(call: Call) -> None:
    await call.view.delete_checkpoint(call.path["checkpoint"])


async def export_checkpoint(call: Call) -> None:
    await call.response.send_all(_TAR, call.view.export_checkpoint(call.path["checkpoint"]))


async def roll_back(call: Call) -> SandboxInfo:
    await (sandbox := call.sandbox).roll_back(call.request.checkpoint)
    return sandbox.info()


async def fork(call: Call) -> list[SandboxInfo]:
    return [child.info() for child in await call.view.fork(call.sandbox.id, call.request)]


async def pause(call: Call) -> SandboxInfo:
    return await call.sandbox.pause(call.request.accept_loss, call.request.keep_memory)


async def resume(call: Call) -> SandboxInfo:
    return await call.sandbox.resume()


async def export_paused(call: Call) -> None:
    await call.response.send_all(_TAR, call.sandbox.export())


ROUTES = [
    *open_to(
        Audience.SANDBOX_TOKEN,
        Route("GET", "/v1/backend", "Describe the backend and its abilities", describe_backend, reply=BackendInfo),
        Route("POST", f"{SANDBOX}/resume", "Wake a paused sandbox", resume, reply=SandboxInfo),
    ),
    *open_to(
        Audience.TENANT,
        Route("POST", _OWN, "Take a checkpoint", take_checkpoint, 201, CheckpointRequest, Checkpoint),
        Route("GET", _OWN, "List a sandbox's checkpoints", list_own_checkpoints, reply=list[Checkpoint]),
        Route("GET", _ALL, "List checkpoints", list_checkpoints, reply=list[Checkpoint], query=CheckpointQuery),
        Route("GET", _ONE, "Describe a checkpoint", get_checkpoint, reply=Checkpoint),
        Route("DELETE", _ONE, "Delete a checkpoint", delete_checkpoint, 204),
        Route("GET", f"{_ONE}/export", "Fetch a checkpoint's home", export_checkpoint, reply=bytes, media=(_TAR,)),
        Route("POST", f"{SANDBOX}/rollback", "Return to a checkpoint", roll_back, 200, RollbackRequest, SandboxInfo),
        Route("POST", f"{SANDBOX}/fork", "Make copies of a sandbox", fork, 201, ForkRequest, list[SandboxInfo]),
        Route("POST", f"{SANDBOX}/pause", "Move a sandbox to disk", pause, 200, PauseRequest, SandboxInfo),
        Route("GET", f"{SANDBOX}/export", "Fetch a paused sandbox's home", export_paused, reply=bytes, media=(_TAR,)),
    ),
]
