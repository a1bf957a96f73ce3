"""The audit trail's store in PostgreSQL, which all workers share."""

import time
from collections.abc import Generator, Iterable

from firecell._audit.store import ROW_BYTES, AuditRow
from firecell._cluster.postgres import Postgres
from firecell._cluster.schema import LOCK
from firecell._config.gateway import ClusterConfig
from firecell._store.database import Statement

_PUT = """
    INSERT INTO entries (key, sandbox_id, tenant, written_at, size, entry) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
    ON CONFLICT (key) DO UPDATE SET written_at = ?4, size = ?5, entry = ?6
"""
_EXCESS = "SELECT coalesce(sum(size), 0) - ? FROM sizes"
# So that one tenant's flood costs no other its entries.
_REMOVE_FROM_THE_LARGEST = """
    DELETE FROM entries WHERE number IN (
        SELECT number FROM (
            SELECT number, sum(size) OVER (ORDER BY number) - size AS before FROM entries
            WHERE tenant = (SELECT tenant FROM sizes ORDER BY size DESC LIMIT 1) ORDER BY number LIMIT 1000
        ) oldest WHERE before < ?
    )
"""
_PRUNE_S = 5.0
_FETCHED_AT_ONCE = 64
# One writer commits at a time, so that a reader who has seen a number has seen all below it.
_WRITE_LOCK: Statement = (LOCK, ["audit"])


class PostgresAuditStore:
    def __init__(self, settings: ClusterConfig) -> None:
        self._postgres = Postgres(settings)
        self._pruned_at = 0.0

    def put(self, rows: Iterable[AuditRow], max_age_s: float, max_bytes: int) -> None:
        now = time.time()
        if puts := [(_PUT, (*row[:3], now, len(row.entry) + ROW_BYTES, row.entry)) for row in rows]:
            self._postgres.commit([_WRITE_LOCK, *puts], must_sync=False)
        if now - self._pruned_at > _PRUNE_S:
            self._pruned_at = now
            self._postgres.commit([_WRITE_LOCK, ("DELETE FROM entries WHERE written_at < ?", [now - max_age_s])], False)
            while (excess := self._postgres.rows(_EXCESS, max_bytes)[0][0]) > 0:
                self._postgres.commit([_WRITE_LOCK, (_REMOVE_FROM_THE_LARGEST, [excess])], must_sync=False)

    def get(self, key: str) -> bytes | None:
        return next((entry for (entry,) in self._postgres.rows("SELECT entry FROM entries WHERE key = ?", key)), None)

    def close(self) -> None:
        self._postgres.close()

    def select(self, sandbox_id: str | None, tenant: str | None, after: int) -> Generator[tuple[int, bytes]]:
        tests = {name: value for name, value in (("sandbox_id", sandbox_id), ("tenant", tenant)) if value is not None}
        chosen = "".join(f" AND {name} = ?" for name in tests)
        query = f"SELECT number, entry FROM entries WHERE number > ?{chosen} ORDER BY number LIMIT {_FETCHED_AT_ONCE}"
        while rows := self._postgres.rows(query, after, *tests.values()):
            yield from rows
            after = rows[-1][0]
