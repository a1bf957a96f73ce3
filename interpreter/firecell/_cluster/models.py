"""What gateways and workers tell one another.

Ray pickles Standing, Roster, Credential and Whereabouts by their import paths, and a worker can outlive the firecell
that started it. So their names and fields, and this module's path, must not change.
"""

from msgspec import Struct

NAMESPACE = "firecell"
NEEDS_DATABASE = "needs `cluster.database` and `cluster.s3` in the gateway's configuration"
NODE_LABEL = "ray.io/node-id"


class Requirements(Struct, kw_only=True, frozen=True):
    """What a sandbox needs of a node. Without a `backend`, it needs the cluster's."""

    memory_mb: int
    image: str
    backend: str | None = None
    checkpoint: str | None = None
    # No other node could start it.
    is_bound: bool = False


class Standing(Struct, kw_only=True, frozen=True):
    """A worker's status. A request to its port must bear the `secret`."""

    node: str
    host: str
    port: int
    secret: str
    backend: str
    images: tuple[str, ...]
    is_draining: bool
    has_database: bool
    # Of the settings that it was started with.
    digest: str


class Roster(Struct, kw_only=True, frozen=True):
    """The workers that a gateway knows. A node that is neither among them nor unfit is about to get one."""

    backend: str
    workers: dict[str, Standing]
    unfit: frozenset[str]


class Credential(Struct, frozen=True, order=True):
    """The operator's token. The one that was given last holds."""

    since: float
    token: str


class Whereabouts(Struct, kw_only=True, frozen=True):
    """The owner of a thing. If `node` is None, the worker that was asked can say best why it has none."""

    node: str | None
    # It is between two owners, or its owner's lease is running out.
    is_unsettled: bool = False
    # What a node would need in order to claim it, if none has that.
    lacks: str | None = None


def worker_name(node: str) -> str:
    return f"worker-{node}"
