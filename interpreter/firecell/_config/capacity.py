"""`[capacity]`, `[quotas]` and `[snapshots]`: how much all sandboxes, and each tenant's, may take."""

from typing import Annotated

from msgspec import Meta, field
from msgspec.structs import asdict

from firecell._config.section import Section
from firecell._models.callers import DEFAULT_TENANT
from firecell._models.keys import TenantName


class SnapshotsConfig(Section, kw_only=True, frozen=True):
    """When unnamed checkpoints of ended sandboxes may be evicted under the quota, and when they are deleted."""

    unused_after: Annotated[float, Meta(ge=0)] = 24 * 3600
    delete_after: Annotated[float, Meta(gt=0)] = 30 * 24 * 3600


_Count = Annotated[int, Meta(ge=1, le=1_000_000)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class CapacityConfig(Section, kw_only=True, frozen=True):
    """The bounds on all sandboxes together.

    `sandboxes` counts paused ones too. `memory_mb` bounds the sum of the limits of those that run or are frozen,
    and `disk_mb` that of the real disks of those that run.
    A paused sandbox stays frozen for `frozen_for`, or for `max_frozen_for` if its stored copy lacks something.
    """

    sandboxes: _Count = 1000
    running: _Count | None = None
    memory_mb: Annotated[int, Meta(ge=128, le=2**30)] | None = None
    disk_mb: Annotated[int, Meta(ge=1, le=2**40)] | None = None
    min_free_disk_mb: Annotated[int, Meta(ge=0, le=2**40)] = 1024
    min_free_mb: Annotated[int, Meta(ge=0, le=2**30)] = 256
    wait: Annotated[float, Meta(ge=0, le=60)] = 2.0
    frozen_for: _Seconds = 300.0
    max_frozen_for: _Seconds | None = None


_Amount = Annotated[int, Meta(ge=0, le=2**40)]


class Quota(Section, kw_only=True, frozen=True):
    """What one tenant may hold, and how often it may ask."""

    sandboxes: _Amount | None = None
    memory_mb: _Amount | None = None
    disk_mb: _Amount | None = None
    snapshots: _Amount | None = None
    snapshots_mb: _Amount | None = None
    requests_per_second: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    request_burst: Annotated[int, Meta(ge=1, le=10**7)] | None = None


class QuotasConfig(Quota, kw_only=True, frozen=True):
    tenants: dict[TenantName, Quota] = field(default_factory=dict)

    def of(self, tenant: str) -> Quota:
        """Return a tenant's quota. The operator's own tenant has only what is set for it by name."""
        own = self.tenants.get(tenant, Quota())
        if tenant == DEFAULT_TENANT:
            return own
        return Quota(**{name: getattr(self, name) if value is None else value for name, value in asdict(own).items()})
