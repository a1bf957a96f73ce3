"""The SDK's work on checkpoints. It runs on the background loop."""

from firecell._errors import CheckpointNotFound
from firecell._models.checkpoints import Checkpoint, RollbackRequest
from firecell._models.parsing import build_request
from firecell._sdk import local
from firecell._sdk.connection import Connection
from firecell._sdk.local import LocalPath


def reference(checkpoint: Checkpoint | str | None) -> str | None:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


async def roll_back(connection: Connection, checkpoint: Checkpoint | str) -> None:
    await connection.roll_back(build_request(RollbackRequest, checkpoint=reference(checkpoint)))


async def delete(connection: Connection, checkpoint: Checkpoint | str) -> None:
    await connection.delete_checkpoint(await _id_of(connection, checkpoint))


async def export(connection: Connection, checkpoint: Checkpoint | str, destination: LocalPath) -> None:
    await local.save(connection.export_checkpoint(await _id_of(connection, checkpoint)), destination)


async def _id_of(connection: Connection, checkpoint: Checkpoint | str) -> str:
    """Any sandbox's id, or a name among this one's."""
    if isinstance(checkpoint, Checkpoint):
        return checkpoint.id
    known = await connection.checkpoints(of_all=True)
    named = [one for one in known if one.sandbox_id == connection.id and one.name == checkpoint]
    if found := [one for one in known if one.id == checkpoint] or named:
        return found[-1].id
    raise CheckpointNotFound(f"there is no checkpoint {checkpoint!r}")
