"""Tenants' keys, and tokens for a single sandbox."""

import datetime
from typing import Annotated

from msgspec import Meta, Struct

_MAX_KEY_TTL_S = 10 * 366 * 86_400

# `$` alone would also match before a last newline.
TenantName = Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9._-]{0,62}$(?!\n)")]

_Label = Annotated[str, Meta(max_length=200, description="A note of what it is for.")]
_KeyTtl = Annotated[float, Meta(gt=0, le=_MAX_KEY_TTL_S, description="Seconds from now until it expires.")]


class TokenRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    name: _Label | None = None
    ttl: _KeyTtl | None = None


class KeyRequest(TokenRequest, kw_only=True, forbid_unknown_fields=True):
    tenant: TenantName


class KeyQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    tenant: TenantName | None = None


class Key(Struct, kw_only=True):
    """A tenant's key or, with `sandbox_id`, a token for that sandbox. `made_by` is a key's id, or `operator`."""

    id: str
    tenant: str
    name: str | None
    sandbox_id: str | None
    made_by: str
    created_at: datetime.datetime
    expires_at: datetime.datetime | None


class NewKey(Key, kw_only=True):
    """A key that was just made. `token` is the secret to send as the bearer token, and is shown only this once."""

    token: str

    def __repr__(self) -> str:
        return f"NewKey(id={self.id!r}, tenant={self.tenant!r}, sandbox_id={self.sandbox_id!r}, token=...)"
