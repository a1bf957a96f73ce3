"""The nodes of a cluster."""

from typing import Annotated

from msgspec import Meta, Struct

from firecell._models.sandboxes import AcceptLoss

# Every account of a sandbox that ended with its node has these words.
NODE_LOST = "its node was lost"


class Node(Struct, kw_only=True):
    """A node of a cluster. `id` is Ray's. `state` is ready or draining, and `sandboxes` counts paused ones too."""

    id: str
    address: str
    state: str
    backend: str
    images: list[str]
    sandboxes: int


class DrainRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    accept_loss: AcceptLoss = False
    timeout: Annotated[float, Meta(gt=0, le=86_400, description="Seconds to wait for running cells.")] = 600


class Drained(Struct, kw_only=True):
    """The outcome of a drain.

    `stayed` gives the reason for each sandbox that is still on the node, or whose checkpoints are.
    """

    moved: list[str]
    stayed: dict[str, str]
