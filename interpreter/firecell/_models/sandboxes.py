"""A sandbox: the request for one, its description, and its use of resources."""

import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from firecell._models.names import DEFAULT_IMAGE, ImageName, SourceNames
from firecell._models.network import Network, RequestedNetwork


class UsageSample(Struct, kw_only=True):
    """The use of resources, as the sandbox reports it. `cpus_busy` is out of `cpus`, over a tenth of a second.

    `memory_bytes` adds up the resident memory of its processes. Without a real disk, `disk_bytes` is memory too.
    """

    at: datetime.datetime
    cpus: float
    cpus_busy: float
    memory_bytes: int
    disk_bytes: int


MAX_TTL_S = 30 * 86_400

OnExpiry = Literal["destroy", "pause", "pause_files"]
Ttl = Annotated[float, Meta(gt=0, le=MAX_TTL_S, description="Seconds from now until the sandbox is destroyed.")]

_VariableName = Annotated[str, Meta(pattern=r"^[^=\x00]+$", max_length=256)]
_VariableValue = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=32_000)]
_MetadataText = Annotated[str, Meta(max_length=4096)]

Environment = Annotated[dict[_VariableName, _VariableValue], Meta(max_length=256)]
Metadata = Annotated[dict[_MetadataText, _MetadataText], Meta(max_length=64)]
CheckpointName = Annotated[str, Meta(min_length=1, max_length=200)]
_Ceilings = Annotated[dict[str, int | float], Meta(description="The most that the operator allows, by limit.")]
AcceptLoss = Annotated[bool, Meta(description="Go on without what cannot be carried into a copy.")]
_Root = Annotated[bool, Meta(description="Its code may become root, and write over its image. Not on `process`.")]
_IdleTime = Annotated[float, Meta(ge=0.1, le=MAX_TTL_S, description="Seconds of idleness after which it pauses.")]


class Limits(Struct, kw_only=True, frozen=True):
    """The resource limits of a sandbox. Without a real disk, files count as memory, so `disk_mb` must fit there."""

    memory_mb: Annotated[int, Meta(ge=128, le=2**20)] | None = None
    cpus: Annotated[float, Meta(ge=0.1, le=1024)] | None = None
    disk_mb: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    processes: Annotated[int, Meta(ge=4, le=32_768, description="Threads count too.")] | None = None
    open_files: Annotated[int, Meta(ge=128, le=65_536, description="For each process.")] | None = None
    output_mb: Annotated[int, Meta(ge=1, le=2**20, description="For each cell. The rest is dropped.")] | None = None


class RequestedLimits(Limits, kw_only=True, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The limits in a request. Null means the default. An unknown limit is refused, though a reply may have one."""


class SandboxRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    image: ImageName | None = None
    env: Environment | None = None
    ttl: Ttl | None = None
    metadata: Metadata | None = None
    limits: RequestedLimits | None = None
    network: RequestedNetwork | None = None
    data: SourceNames | None = None
    root: _Root | None = None
    pause_after: _IdleTime | None = None
    on_expiry: Annotated[OnExpiry, Meta(description="At the end of its `ttl`. `pause_files` keeps no memory.")] = (
        "destroy"
    )
    auto_resume: Annotated[bool, Meta(description="When paused, it wakes for any use and not only a resume.")] = True
    checkpoint: Annotated[CheckpointName, Meta(description="The id of a checkpoint to start from.")] | None = None
    accept_loss: AcceptLoss = False

    def __post_init__(self) -> None:
        if self.accept_loss and not self.checkpoint:
            raise ValueError("`accept_loss` is only for a sandbox that starts from a `checkpoint`")
        if self.checkpoint and self.limits:
            raise ValueError("a sandbox that starts from a `checkpoint` has its `limits`, and takes no others")
        if self.checkpoint and self.data is not None:
            raise ValueError("a sandbox that starts from a `checkpoint` has its `data`, and takes no other")


class SandboxUpdate(Struct, kw_only=True, forbid_unknown_fields=True):
    ttl: Ttl


class Abilities(Struct, kw_only=True):
    """What a backend's snapshots hold.

    `snapshots` is exact or carried. `keeps` names what a stored copy holds, and so what survives a fork or a restart of
    the host. `rollback_keeps` and `pause_keeps` name what those two keep while the sandbox's memory is still held.
    """

    snapshots: str
    keeps: list[str]
    rollback_keeps: list[str] = []
    pause_keeps: list[str] = []


class BackendInfo(Struct, kw_only=True):
    name: str
    soft_limits: list[str]
    abilities: Abilities
    hard_limits: list[str] = field(default_factory=list)
    ceilings: _Ceilings = field(default_factory=dict)


class SandboxInfo(Struct, kw_only=True):
    """The description of a sandbox. `state` is running or paused.

    `soft_limits` names the limits that this machine lets determined code exceed. `losses` says what its latest stored
    copy, the one it paused in or started from, lacks. `lost_variables` has the names of the variables among that, or
    `*` for all. `pause_problem` says why a pause at the end of its ttl kept less than was asked.

    A paused sandbox that `is_frozen` still has its memory and processes, until `frozen_until` at the latest.
    """

    id: str
    state: str
    backend: str
    kernel_id: str
    created_at: datetime.datetime
    expires_at: datetime.datetime | None
    limits: Limits
    soft_limits: list[str]
    metadata: dict[str, str] = field(default_factory=dict)
    pause_after: float | None = None
    on_expiry: str = "destroy"
    auto_resume: bool = True
    abilities: Abilities | None = None
    lost_variables: list[str] = field(default_factory=list)
    hard_limits: list[str] = field(default_factory=list)
    ceilings: _Ceilings = field(default_factory=dict)
    tenant: str = "default"
    network: Network = field(default_factory=Network)
    data: list[str] = field(default_factory=list)
    node: Annotated[str | None, Meta(description="On a cluster, the id of the node that has it.")] = None
    image: str = DEFAULT_IMAGE
    pause_problem: str | None = None
    losses: list[str] = field(default_factory=list)
    is_frozen: bool = False
    frozen_until: datetime.datetime | None = None
    root: _Root = False


def longest_ttl(sandbox: SandboxInfo, wanted_s: float) -> float:
    """Return `wanted_s`, lowered to the longest ttl that the operator would grant."""
    return min(wanted_s, *(sandbox.ceilings.get(name, MAX_TTL_S) for name in ("ttl", "lifetime")))
