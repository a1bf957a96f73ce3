"""Tenants' keys and sandbox tokens. Only their hashes are kept, here and in the store.

The exception is a derived token, which can be shown again: in place of a hash, it has the seed that it is made from.
"""

import asyncio
import contextlib
import datetime
import hashlib
import hmac
import logging
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from firecell._errors import CapacityExceeded, DiskFull, InvalidRequest, KeyNotFound
from firecell._models.callers import DEFAULT_TENANT, OPERATOR, Caller
from firecell._models.keys import Key, KeyRequest, NewKey, TokenRequest
from firecell._models.ports import LINK_PREFIX, Link, LinkRequest
from firecell._store.database import Statement, unreadable

MAX_KEYS = 10_000
MAX_TOKENS_OF_A_SANDBOX = 100
MAX_LINKS_OF_A_SANDBOX = 100
_DERIVED = "fcs"
_ALL_KEYS = "SELECT id, digest, facts FROM keys ORDER BY rowid"

_log = logging.getLogger("firecell")


class KeyDatabase(Protocol):
    """What a keyring needs of a Database."""

    path: Path

    def rows(self, query: str) -> list[Any]: ...

    def change(self, subject: str, *statements: Statement) -> None: ...

    async def written(self) -> None: ...

    async def synced(self) -> None: ...


@dataclass(eq=False)
class _Entry:
    key: Key
    digest: bytes
    derived_token: str | None = None
    expiry: asyncio.TimerHandle | None = None
    watchers: set[Callable[[], None]] = field(default_factory=set)

    @property
    def has_expired(self) -> bool:
        return self.key.expires_at is not None and self.key.expires_at <= _now()


class Keyring:
    def __init__(
        self, database: KeyDatabase, operator_token: str, is_live: Callable[[str], bool], query: str = _ALL_KEYS
    ) -> None:
        """Load the keys that `query` selects. `is_live` says whether a sandbox is running or paused."""
        self._database = database
        self._operator_token = operator_token.encode()
        self._is_live = is_live
        self._entries: dict[str, _Entry] = {}
        # The tenants' keys are under None.
        self._by_sandbox: dict[str | None, dict[str, _Entry]] = {}
        self.load(database.rows(query))

    def __contains__(self, key_id: str) -> bool:
        return key_id in self._entries

    def load(self, rows: list[tuple[str, bytes, str]]) -> list[Key]:
        """List the keys of stored rows, and return them."""
        keys = []
        try:
            for key_id, digest, text in rows:
                keys.append(key := msgspec.json.decode(text, type=Link if key_id.startswith(LINK_PREFIX) else Key))
                self._list(_Entry(key, digest))
        except msgspec.DecodeError as error:
            raise unreadable(self._database.path, f"a key's row is damaged: {error}") from None
        return keys

    def unload(self, sandbox_id: str) -> None:
        """Forget the tokens of a sandbox that moves to another node. Their rows stay."""
        for entry in list(self._by_sandbox.get(sandbox_id, {}).values()):
            self._unlist(entry)

    def end(self, key_id: str, how: str) -> None:
        """End a key, if it is listed, with the tokens that it made. `how` completes a line of the log."""
        if not (entry := self._entries.get(key_id)):
            return
        key = entry.key
        self._forget(entry)
        _log.info("key %s of tenant %s %s", key.id, key.tenant, how)
        others = self._entries if key.sandbox_id is None else self._by_sandbox.get(key.sandbox_id, {})
        for token_id in [one.key.id for one in others.values() if one.key.made_by == key.id]:
            self.end(token_id, "ended with the key that made it")
        for on_end in list(entry.watchers):
            on_end()

    def change_operator_token(self, token: str) -> None:
        self._operator_token = token.encode()
        for entry in [one for one in self._entries.values() if one.derived_token]:
            self._unlist(entry)
            self._list(entry)

    def sandbox_of(self, key_id: str) -> str | None:
        return entry.key.sandbox_id if (entry := self._entries.get(key_id)) else None

    def caller_with(self, token: bytes) -> Caller | None:
        if hmac.compare_digest(token, self._operator_token):
            return OPERATOR
        if (key := self._key_with(token)) is None or isinstance(key, Link):
            return None
        return Caller(tenant=key.tenant, key=key.id, sandbox_id=key.sandbox_id)

    def link_with(self, token: bytes) -> Link | None:
        return key if isinstance(key := self._key_with(token), Link) else None

    def _key_with(self, token: bytes) -> Key | None:
        entry = self._entries.get(token.partition(b"_")[0].decode("latin-1"))
        if entry is None or not self._is_token_of(entry, token):
            return None
        key = entry.key
        if entry.has_expired or (key.sandbox_id and not self._is_live(key.sandbox_id)):
            return None
        return key

    def watch(self, caller: Caller, on_end: Callable[[], None]) -> Callable[[], None]:
        """Call `on_end` when the caller's key is revoked or expires, or now if it has. Return how to stop."""
        if entry := self._entries.get(caller.key):
            entry.watchers.add(on_end)
            return lambda: entry.watchers.discard(on_end)
        if not caller.is_operator:
            on_end()
        return lambda: None

    def keys(self, sandbox_id: str | None) -> list[Key]:
        """List a sandbox's tokens, or with None the tenants' keys, oldest first."""
        return [entry.key for entry in self._by_sandbox.get(sandbox_id, {}).values() if not isinstance(entry.key, Link)]

    def links(self, sandbox_id: str) -> list[Link]:
        return [entry.key for entry in self._by_sandbox.get(sandbox_id, {}).values() if isinstance(entry.key, Link)]

    async def make_key(self, request: KeyRequest) -> NewKey:
        if request.tenant == DEFAULT_TENANT:
            raise InvalidRequest(f"the tenant `{DEFAULT_TENANT}` holds the operator's sandboxes; choose another name")
        if len(self._by_sandbox.get(None, ())) >= MAX_KEYS:
            raise CapacityExceeded(f"there are already {MAX_KEYS:,} keys; revoke some")
        return await self._make(request, request.tenant, None, OPERATOR)

    async def make_token(self, request: TokenRequest, tenant: str, sandbox_id: str, maker: Caller) -> NewKey:
        self._check_room_for_token(sandbox_id)
        return await self._make(request, tenant, sandbox_id, maker)

    async def make_link(self, request: LinkRequest, tenant: str, sandbox_id: str, maker: Caller) -> tuple[Link, str]:
        """Make a link, and return it with its secret, which is no token for the API."""
        self._forget_tokens_of_ended_sandboxes()
        if len(self.links(sandbox_id)) >= MAX_LINKS_OF_A_SANDBOX:
            raise CapacityExceeded(f"this sandbox already has {MAX_LINKS_OF_A_SANDBOX} links; revoke some")
        made = await self._make(request, tenant, sandbox_id, maker)
        return _as_link(made, request), made.token

    async def derived_token(self, name: str, tenant: str, sandbox_id: str, maker: Caller) -> str:
        """Return a sandbox token that is the same each time this maker asks, until it ends as any other would."""
        for entry in self._by_sandbox.get(sandbox_id, {}).values():
            if entry.derived_token and (entry.key.made_by, entry.key.name) == (maker.key, name):
                return entry.derived_token
        self._check_room_for_token(sandbox_id)
        return (await self._make(TokenRequest(name=name), tenant, sandbox_id, maker, is_derived=True)).token

    def derived_tokens(self, sandbox_id: str | None = None) -> list[str]:
        """List the derived tokens of one sandbox or of all, to check a signature. Some may have ended."""
        entries = self._entries if sandbox_id is None else self._by_sandbox.get(sandbox_id, {})
        return [entry.derived_token for entry in entries.values() if entry.derived_token]

    async def revoke(self, key_id: str, sandbox_id: str | None) -> None:
        if key_id not in self._by_sandbox.get(sandbox_id, {}):
            raise KeyNotFound(f"there is no {'token' if sandbox_id else 'key'} with that id")
        self.end(key_id, "was revoked")
        try:
            await self._database.synced()
        except DiskFull as error:
            raise DiskFull(f"it is revoked, but a restart before there is room would bring it back: {error}") from None

    def _check_room_for_token(self, sandbox_id: str) -> None:
        self._forget_tokens_of_ended_sandboxes()
        if len(self.keys(sandbox_id)) >= MAX_TOKENS_OF_A_SANDBOX:
            raise CapacityExceeded(f"this sandbox already has {MAX_TOKENS_OF_A_SANDBOX} tokens; revoke some")

    async def _make(
        self,
        request: TokenRequest | LinkRequest,
        tenant: str,
        sandbox_id: str | None,
        maker: Caller,
        is_derived: bool = False,
    ) -> NewKey:
        now = _now()
        ends = [now + datetime.timedelta(seconds=request.ttl)] if request.ttl else []
        if not maker.is_operator and (makers_end := self._entries[maker.key].key.expires_at):
            ends.append(makers_end)
        key = Key(
            id=f"{_DERIVED if is_derived else 'fct' if sandbox_id else 'fck'}{secrets.token_hex(8)}",
            tenant=tenant,
            name=request.name,
            sandbox_id=sandbox_id,
            made_by=maker.key,
            created_at=now,
            expires_at=min(ends, default=None),
        )
        if isinstance(request, LinkRequest):
            key = _as_link(msgspec.structs.replace(key, id=f"{LINK_PREFIX}{secrets.token_hex(8)}"), request)
        token = f"{key.id}_{secrets.token_hex(32)}"
        # Listed before the first wait, so that a revocation of its maker finds it.
        self._list(entry := _Entry(key, self._digest(key, token.encode())))
        token = entry.derived_token or token
        row = (key.id, entry.digest, msgspec.json.encode(key).decode())
        self._database.change(
            key.id, ("INSERT INTO keys (id, digest, facts) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row)
        )
        try:
            await (self._database.written() if sandbox_id else self._database.synced())
        except BaseException:
            self.end(key.id, "was never handed out")
            raise
        _log.info("key %s was made for tenant %s", key.id, tenant)
        return NewKey(**_fields_of(key), token=token)

    def _is_token_of(self, entry: _Entry, token: bytes) -> bool:
        if entry.derived_token:
            return hmac.compare_digest(entry.derived_token.encode(), token)
        return hmac.compare_digest(self._digest(entry.key, token), entry.digest)

    def _digest(self, key: Key, token: bytes) -> bytes:
        """Hash a token. 256 random bits need no slow hash.

        The operator's own token goes into the hashes of its sandbox tokens, so that they end when it is changed.
        """
        # A link may have been made by one of those.
        is_operators_token = key.sandbox_id and (key.made_by == OPERATOR.key or isinstance(key, Link))
        return hashlib.sha256(token + b" " + self._operator_token if is_operators_token else token).digest()

    def _list(self, entry: _Entry) -> None:
        key = entry.key
        if key.id.startswith(_DERIVED):
            entry.derived_token = f"{key.id}_{self._digest(key, entry.digest).hex()}"
        self._entries[key.id] = self._by_sandbox.setdefault(key.sandbox_id, {})[key.id] = entry
        if key.expires_at:
            left_s = (key.expires_at - _now()).total_seconds()
            entry.expiry = asyncio.get_running_loop().call_later(left_s, self.end, key.id, "has expired")

    def _forget(self, entry: _Entry) -> None:
        self._unlist(entry)
        self._database.change(entry.key.id, ("DELETE FROM keys WHERE id = ?", [entry.key.id]))

    def _unlist(self, entry: _Entry) -> None:
        key = entry.key
        siblings = self._by_sandbox[key.sandbox_id]
        del self._entries[key.id], siblings[key.id]
        if not siblings:
            del self._by_sandbox[key.sandbox_id]
        if entry.expiry:
            entry.expiry.cancel()

    def _forget_tokens_of_ended_sandboxes(self) -> None:
        """Drop them, but for any still in use, whose client may be owed the reason for the end."""
        for sandbox_id, tokens in list(self._by_sandbox.items()):
            if sandbox_id and not self._is_live(sandbox_id):
                for entry in [one for one in tokens.values() if not one.watchers]:
                    self._forget(entry)


def operator_token(path: Path, chosen: str | None, has_sandboxes: bool) -> str:
    """Return the chosen token, or the last gateway's if it left sandboxes, or else a new one.

    A generated token is stored, since sandboxes that outlive a gateway need their clients.
    """
    with contextlib.suppress(OSError, ValueError):
        if not chosen and has_sandboxes and re.fullmatch("[0-9a-f]{48}", stored := path.read_text()):
            return stored
    path.unlink(missing_ok=True)
    if chosen:
        return chosen
    token = secrets.token_hex(24)
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(token)
    except OSError as error:
        _log.warning("cannot write to %s, so the next start will have another token: %s", path, error.strerror)
    return token


def _fields_of(key: Key) -> dict[str, Any]:
    return {name: getattr(key, name) for name in Key.__struct_fields__}


def _as_link(key: Key, request: LinkRequest) -> Link:
    return Link(**_fields_of(key), port=request.port, embed_in=request.embed_in)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
