"""A worker's keys: every tenant's, and the tokens of its own sandboxes."""

import asyncio
import contextlib
from collections.abc import Callable

from firecell._cluster.rpc import answer, worker_on
from firecell._cluster.shared_storage import Commons
from firecell._errors import FirecellError
from firecell._models.callers import OPERATOR
from firecell._models.keys import KeyRequest, NewKey
from firecell._store.keyring import Keyring

# Keys are only added and removed, so this changes whenever they do.
_STAMP = "SELECT count(*), sum(rowid), max(rowid) FROM keys WHERE owner IS NULL"
_OTHER_NODES = "SELECT DISTINCT node FROM leases WHERE fence <> ? AND until > clock_timestamp()"


class NodeKeyring(Keyring):
    def sandbox_of(self, key_id: str) -> str | None:
        return entry.key.sandbox_id if (entry := self._entries.get(key_id)) else None

    def change_operators_token(self, token: str) -> None:
        self._operators_token = token.encode()
        for entry in [one for one in self._entries.values() if one.standing_token]:
            self._unlist(entry)
            self._list(entry)


class SharedKeyring(NodeKeyring):
    _STORED = "SELECT id, digest, facts FROM keys WHERE owner IS NULL ORDER BY rowid"

    def __init__(self, commons: Commons, operators_token: str, is_live: Callable[[str], bool], lease_s: float) -> None:
        super().__init__(commons.database, operators_token, is_live)
        self._ledger = commons.ledger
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
        """Follow the database. What is made or revoked here meanwhile stays so."""
        async with self._refreshing:
            if (stamp := await self._ledger.link.rows(_STAMP)) == self._stamp:
                return
            known = dict(self._by_sandbox.get(None, {}))
            await self._database.synced()
            rows = await self._ledger.link.rows(self._STORED)
            for key_id in known.keys() - {row[0] for row in rows}:
                self._end(known[key_id], "has ended on another node")
            self._take_up([row for row in rows if row[0] not in known and row[0] not in self._entries])
            self._stamp = stamp

    def take_up_tokens(self, rows: list[tuple[str, bytes, str]]) -> None:
        """A maker may have been revoked while no node had them."""
        self._take_up(rows)
        for entry in [self._entries[row[0]] for row in rows]:
            if entry.key.made_by != OPERATOR.key and entry.key.made_by not in self._entries:
                self._end(entry, "ended with the key that made it")

    def let_go(self, sandbox_id: str) -> None:
        for entry in list(self._by_sandbox.get(sandbox_id, {}).values()):
            self._unlist(entry)

    async def _tell_others(self) -> None:
        """One that does not answer finds the change by itself, or loses its lease."""

        async def tell(node: str) -> None:
            with contextlib.suppress(FirecellError, TimeoutError):
                async with asyncio.timeout(self._lease_s):
                    await answer((await worker_on(node)).refresh_keys.remote())

        others = await self._ledger.link.rows(_OTHER_NODES, self._ledger.fence)
        await asyncio.gather(*(tell(node) for (node,) in others))
