"""Queries on who owns what, and on what each tenant holds. A sandbox and its checkpoints always have one owner."""

from typing import Any, NamedTuple

import msgspec

from firecell._accounting.quotas import Quotas
from firecell._cluster.postgres import AsyncPostgres, Connection, execute
from firecell._cluster.schema import LOCK
from firecell._config import Config
from firecell._execution.record import StoredRecord
from firecell._models.machines import MachineSpec
from firecell._models.nodes import NODE_LOST
from firecell._models.stored import StoredCheckpoint, StoredSandbox
from firecell._store.journal import end_statements

_FIND = """
    SELECT sandbox_id, fence, node, until > clock_timestamp(), backend, image
    FROM holdings LEFT JOIN leases USING (fence)
    WHERE id = coalesce((SELECT owner FROM keys WHERE id = ?1), ?1) OR kernel_id = ?1
"""
_FREE = """
    SELECT DISTINCT sandbox_id FROM holdings
    WHERE fence IS NULL AND free_at <= now() AND backend = ? AND image = ANY(?) LIMIT ?
"""
_CLAIM = """
    UPDATE holdings SET fence = ?2 WHERE sandbox_id = ?1 AND (fence IS NULL OR fence = ?2) RETURNING id, snapshot_id
"""
_RUNNING = "SELECT facts FROM holdings JOIN sandboxes USING (id) WHERE fence = ? AND snapshot_id IS NULL"
_LAST_CHECKPOINT = """
    SELECT facts FROM holdings JOIN checkpoints USING (id) WHERE sandbox_id = ? ORDER BY holdings.rowid DESC LIMIT 1
"""
_ABANDON_SNAPSHOTS = """
    UPDATE snapshots SET is_garbage = true
    WHERE fence = ? AND NOT EXISTS (SELECT FROM holdings WHERE snapshot_id = snapshots.id)
"""
_HELD = """
    SELECT sum(sandboxes), sum(memory_mb), sum(disk_mb), sum(snapshots), sum(snapshots_mb) FROM (
        SELECT 1 AS sandboxes, memory_mb, disk_mb, 0 AS snapshots, 0 AS snapshots_mb FROM holdings
        WHERE tenant = ?1 AND id = sandbox_id
        UNION ALL SELECT sandboxes, memory_mb, disk_mb, 0, 0 FROM starts WHERE tenant = ?1
        UNION ALL SELECT 0, 0, 0, 1, size_mb FROM snapshots WHERE tenant = ?1 AND NOT is_garbage
    ) held
"""
_QUOTAS = ("sandboxes", "memory_mb", "disk_mb", "snapshots", "snapshots_mb")


class Holding(NamedTuple):
    sandbox_id: str
    fence: int | None
    node: str | None
    is_leased: bool | None
    backend: str
    image: str


class ClaimedSandbox(NamedTuple):
    """All that moves with a sandbox. `sandbox` is None once it has ended, and `tokens` are rows of `keys`."""

    sandbox: StoredSandbox | None
    records: list[tuple[int, StoredRecord]]
    checkpoints: list[StoredCheckpoint]
    tokens: list[tuple[str, bytes, str]]


class Ledger:
    def __init__(self, config: Config, fence: int) -> None:
        self.fence = fence
        self.postgres = AsyncPostgres(config.cluster)
        self._quotas = config.quotas

    async def find(self, subject: str) -> Holding | None:
        """Find the owner by the id of a sandbox, a kernel, a checkpoint or a sandbox's token."""
        return next((Holding(*row) for row in await self.postgres.rows(_FIND, subject)), None)

    async def end_of(self, sandbox_id: str) -> tuple[str, str] | None:
        """Return the reason and the tenant of a sandbox that has ended."""
        return next(
            iter(await self.postgres.rows("SELECT reason, tenant FROM ended_sandboxes WHERE id = ?", sandbox_id)), None
        )

    async def checkpoint(self, checkpoint_id: str) -> StoredCheckpoint | None:
        rows = await self.postgres.rows("SELECT facts FROM checkpoints WHERE id = ?", checkpoint_id)
        return next((msgspec.json.decode(stored, type=StoredCheckpoint) for (stored,) in rows), None)

    async def unowned_sandboxes(self, backend: str, images: list[str], most: int) -> list[str]:
        return [sandbox_id for (sandbox_id,) in await self.postgres.rows(_FREE, backend, images, most)]

    async def claim(self, sandbox_id: str) -> ClaimedSandbox | None:
        """Become the owner of a sandbox, and read its rows. Return None if another worker was first."""

        def claim(connection: Connection) -> ClaimedSandbox | None:
            def rows(query: str, *values: object) -> list[Any]:
                return list(execute(connection, query, *values))

            rows("SELECT hold_lease(?)", self.fence)
            rows(LOCK, sandbox_id)
            if not (claimed := dict(rows(_CLAIM, sandbox_id, self.fence))):
                return None
            execute(connection, "UPDATE snapshots SET fence = ? WHERE id = ANY(?)", self.fence, list(claimed.values()))
            decode = msgspec.json.decode
            sandboxes = rows("SELECT facts FROM sandboxes WHERE id = ?", sandbox_id)
            records = rows("SELECT number, facts FROM executions WHERE sandbox_id = ? ORDER BY number", sandbox_id)
            checkpoints = rows("SELECT facts FROM checkpoints WHERE id = ANY(?)", list(claimed))
            return ClaimedSandbox(
                next((decode(stored, type=StoredSandbox) for (stored,) in sandboxes), None),
                [(number, decode(stored, type=StoredRecord)) for number, stored in records],
                [decode(stored, type=StoredCheckpoint) for (stored,) in checkpoints],
                rows("SELECT id, digest, facts FROM keys WHERE owner = ? ORDER BY rowid", sandbox_id),
            )

        return await self.postgres.transaction(claim)

    async def reap(self) -> list[tuple[StoredSandbox, str]]:
        """End the running sandboxes of every lease that has run out, and free the rest. Return those that ended."""

        def reap(connection: Connection) -> list[tuple[StoredSandbox, str]]:
            ended = []
            lapsed = "SELECT fence, node FROM leases WHERE until < clock_timestamp() FOR UPDATE SKIP LOCKED"
            for fence, node in execute(connection, lapsed).fetchall():
                for (text,) in execute(connection, _RUNNING, fence).fetchall():
                    stored = msgspec.json.decode(text, type=StoredSandbox)
                    ended.append((stored, reason := _why_lost(connection, stored.id, node)))
                    for statement, values in end_statements(stored.id, reason, stored.tenant):
                        execute(connection, statement, *values)
                    execute(connection, "DELETE FROM holdings WHERE id = ?", stored.id)
                    execute(connection, "DELETE FROM keys WHERE owner = ?", stored.id)
                execute(connection, "UPDATE holdings SET fence = NULL, free_at = now() WHERE fence = ?", fence)
                execute(connection, _ABANDON_SNAPSHOTS, fence)
                execute(connection, "DELETE FROM leases WHERE fence = ?", fence)
            return ended

        if not await self.postgres.rows("SELECT fence FROM leases WHERE until < clock_timestamp() LIMIT 1"):
            return []
        return await self.postgres.transaction(reap)

    def bounds_sandboxes(self, tenant: str) -> bool:
        quota = self._quotas.of(tenant)
        return (quota.sandboxes, quota.memory_mb, quota.disk_mb) != (None, None, None)

    async def count_start(self, start_id: str, tenant: str, count: int, spec: MachineSpec) -> None:
        """Count starting sandboxes against their tenant's quota, or raise QuotaExceeded."""

        def add(connection: Connection) -> None:
            with self._counted(connection, tenant).starting(tenant, count, spec):
                row = (start_id, tenant, count, count * spec.memory_mb, self.fence, count * spec.host_disk_mb)
                execute(connection, "INSERT INTO starts VALUES (?, ?, ?, ?, ?, ?)", *row)

        await self.postgres.transaction(add)

    async def count_snapshot(self, snapshot_id: str, tenant: str, size_bytes: int, may_pass_quota: bool) -> None:
        """Count a snapshot against its tenant's quota, or raise QuotaExceeded.

        This precedes its upload, so that nothing is in the bucket that no row names.
        """

        def add(connection: Connection) -> None:
            execute(connection, "SELECT hold_lease(?)", self.fence)
            quota = self._quotas.of(tenant)
            if not may_pass_quota and (quota.snapshots is not None or quota.snapshots_mb is not None):
                self._counted(connection, tenant).check_snapshot(tenant, size_bytes)
            row = (snapshot_id, tenant, -(-size_bytes // 2**20), self.fence)
            execute(connection, "INSERT INTO snapshots VALUES (?, ?, ?, ?)", *row)

        await self.postgres.transaction(add)

    def _counted(self, connection: Connection, tenant: str) -> Quotas:
        execute(connection, LOCK, f"tenant {tenant}")
        (held,) = execute(connection, _HELD, tenant).fetchall()
        quotas = Quotas(self._quotas)
        quotas.held[tenant].update({name: int(amount or 0) for name, amount in zip(_QUOTAS, held, strict=True)})
        return quotas


def _why_lost(connection: Connection, sandbox_id: str, node: str) -> str:
    cause = f"{NODE_LOST}: {node} stopped renewing its lease"
    for (text,) in execute(connection, _LAST_CHECKPOINT, sandbox_id).fetchall():
        last = msgspec.json.decode(text, type=StoredCheckpoint).info
        return (
            f"{cause}. To restore it, start a sandbox from its last checkpoint, {last.id}. "
            f"What it did after {last.created_at:%Y-%m-%dT%H:%M:%SZ} is lost."
        )
    return f"{cause}. It has no checkpoint to be restored from."
