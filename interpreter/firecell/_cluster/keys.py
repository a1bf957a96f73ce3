"""A worker's keyring on a cluster with a database: every tenant's keys, and the tokens of its own sandboxes."""

import asyncio
import contextlib
from collections.abc import Callable

from firecell._cluster.rpc import call_worker, worker_on
from firecell._cluster.shared_storage import SharedStorage
from firecell._errors import FirecellError
from firecell._models.callers import OPERATOR
from firecell._models.keys import KeyRequest, NewKey
from firecell._store.keyring import Keyring

_TENANT_KEYS = "SELECT id, digest, facts FROM keys WHERE owner IS NULL ORDER BY rowid"
# Keys are only added and removed, so this changes whenever they do.
_STAMP = "SELECT count(*), sum(rowid), max(rowid) FROM keys WHERE owner IS NULL"
_OTHER_NODES = "SELECT DISTINCT node FROM leases WHERE fence <> ? AND until > clock_timestamp()"


class SharedKeyring(Keyring):
    def __init__(
        self, storage: SharedStorage, operator_token: str, is_live: Callable[[str], bool], lease_s: float
    ) -> None:
        super().__init__(storage.database, operator_token, is_live, _TENANT_KEYS)
        self._shared_database = storage.database
        self._ledger = storage.ledger
        self._lease_s = lease_s
        self._stamp: object = None
        self._refreshing = asyncio.Lock()

    async def make_key(self, request: KeyRequest) -> NewKey:
        key = await super().make_key(request)
        await self._tell_others()
        return key

    async def revoke(self, key_id: str, sandbox_id: str | None) -> None:
        await super().revoke(key_id, sandbox_id)
        if sandbox_id is None:
            await self._tell_others()

    async def refresh(self) -> None:
        """Bring the tenants' keys in line with the database. What is made or revoked here meanwhile stays so."""
        async with self._refreshing:
            if (stamp := await self._ledger.postgres.rows(_STAMP)) == self._stamp:
                return
            known = {key.id for key in self.keys(None)}
            await self._shared_database.synced()
            rows = await self._ledger.postgres.rows(_TENANT_KEYS)
            for key_id in known - {row[0] for row in rows}:
                self.end(key_id, "has ended on another node")
            self.load([row for row in rows if row[0] not in known and row[0] not in self])
            self._stamp = stamp

    def load_tokens(self, rows: list[tuple[str, bytes, str]]) -> None:
        """List a claimed sandbox's tokens. Their maker may have been revoked while no node had them."""
        for token in self.load(rows):
            if token.made_by != OPERATOR.key and token.made_by not in self:
                self.end(token.id, "ended with the key that made it")

    async def _tell_others(self) -> None:
        """Have the other workers refresh. One that does not answer does so by itself, or loses its lease."""

        async def tell(node: str) -> None:
            with contextlib.suppress(FirecellError, TimeoutError):
                async with asyncio.timeout(self._lease_s):
                    await call_worker(await worker_on(node), "refresh_keys")

        others = await self._ledger.postgres.rows(_OTHER_NODES, self._ledger.fence)
        await asyncio.gather(*(tell(node) for (node,) in others))
