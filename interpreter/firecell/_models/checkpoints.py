"""Checkpoints, forks and pauses: the requests for them, and their descriptions."""

import datetime
from typing import Annotated

from msgspec import Meta, Struct

from firecell._models.sandboxes import AcceptLoss, CheckpointName, Metadata, Ttl

MAX_CHILDREN = 64


class Checkpoint(Struct, kw_only=True):
    """The description of a checkpoint.

    `size_bytes` is its size on disk. `losses` says what its stored copy lacks, and `lost_variables` has the names of
    the variables among that, or `*` for all.
    """

    id: str
    name: str | None
    sandbox_id: str
    created_at: datetime.datetime
    size_bytes: int
    lost_variables: list[str]
    tenant: str = "default"
    losses: list[str] = []


class CheckpointRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    name: CheckpointName | None = None
    accept_loss: Annotated[bool, Meta(description="Let new sandboxes start from it, whatever it lacks.")] = False


class RollbackRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    checkpoint: Annotated[CheckpointName, Meta(description="An id, or a name, which means the newest of that name.")]


class ForkRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request for copies of a sandbox. `ttl` and `metadata` are the parent's unless given."""

    count: Annotated[int, Meta(ge=1, le=MAX_CHILDREN)] = 1
    ttl: Ttl | None = None
    metadata: Metadata | None = None
    accept_loss: AcceptLoss = False


class PauseRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    accept_loss: Annotated[bool, Meta(description="Let it give back its memory, whatever its copy lacks.")] = False
    keep_memory: Annotated[bool, Meta(description="If false, it wakes with its files and nothing else.")] = True


class CheckpointQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    sandbox: Annotated[str, Meta(description="Only those of this sandbox, which may have ended.")] | None = None
