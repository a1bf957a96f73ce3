"""Each tenant's use of sandboxes and snapshots, counted against its quota."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from firecell._config.capacity import QuotasConfig
from firecell._errors import QuotaExceeded
from firecell._models.machines import MachineSpec
from firecell._models.stored import StoredSandbox

# Room comes only when the tenant gives something up, so there is no true figure.
_RETRY_AFTER_S = 5
_MIB = 2**20

Release = Callable[[], None]


class Quotas:
    """The tenants' counts. A paused sandbox's limits stay counted, so that no quota keeps it from waking."""

    def __init__(self, config: QuotasConfig) -> None:
        self._config = config
        # By tenant, and then by the name of the quota.
        self.held: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @contextlib.contextmanager
    def starting(self, tenant: str, count: int, spec: MachineSpec) -> Iterator[None]:
        """Count sandboxes from before their start, so that requests at the same time cannot overshoot."""
        wanted = _sandboxes_of(count, spec)
        self._check(tenant, wanted, "Destroy some of its sandboxes, or ask for less.")
        release = self._hold(tenant, wanted)
        try:
            yield
        finally:
            release()

    def hold_sandbox(self, stored: StoredSandbox) -> None:
        self.held[stored.tenant].update(_sandboxes_of(1, stored.shape))

    def release_sandbox(self, stored: StoredSandbox) -> None:
        self.held[stored.tenant].subtract(_sandboxes_of(1, stored.shape))

    def check_snapshot(self, tenant: str, size_bytes: int) -> None:
        remedy = "The sandbox is as it was. Delete checkpoints or paused sandboxes."
        self._check(tenant, _snapshot_of(size_bytes), remedy)

    def check_snapshots_held(self, tenant: str) -> None:
        """Raise QuotaExceeded if the tenant's snapshots are already over their quota."""
        remedy = "Delete checkpoints or paused sandboxes, before starting one that pauses at its expiry."
        self._check(tenant, {"snapshots": 0, "snapshots_mb": 0}, remedy)

    def hold_snapshot(self, tenant: str, size_bytes: int) -> Release:
        return self._hold(tenant, _snapshot_of(size_bytes))

    def _check(self, tenant: str, wanted: dict[str, int], remedy: str) -> None:
        quota, held = self._config.of(tenant), self.held[tenant]
        for name, amount in wanted.items():
            if (most := getattr(quota, name)) is not None and held[name] + amount > most:
                raise QuotaExceeded(
                    f"tenant {tenant} has a quota of {most:,} for `{name}`, holds {held[name]:,} and would need "
                    f"{amount:,} more. {remedy}",
                    retry_after=_RETRY_AFTER_S,
                )

    def _hold(self, tenant: str, amounts: dict[str, int]) -> Release:
        def release() -> None:
            self.held[tenant].subtract(amounts)
            amounts.clear()

        self.held[tenant].update(amounts)
        return release


def _sandboxes_of(count: int, spec: MachineSpec) -> dict[str, int]:
    amounts = {"sandboxes": count, "memory_mb": count * spec.memory_mb}
    # A tenant that is over its quota for disks may still start sandboxes without one.
    return amounts | {"disk_mb": count * spec.disk_mb} if spec.has_disk else amounts


def _snapshot_of(size_bytes: int) -> dict[str, int]:
    return {"snapshots": 1, "snapshots_mb": -(-size_bytes // _MIB)}
