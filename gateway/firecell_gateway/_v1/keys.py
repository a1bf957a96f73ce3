"""Tenants' keys, and tokens for a single sandbox."""

from firecell._models.keys import Key, KeyQuery, KeyRequest, NewKey, TokenRequest
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import SANDBOX, Call, Route, open_to

_KEYS = "/v1/keys"
_TOKENS = f"{SANDBOX}/tokens"


async def make_key(call: Call) -> NewKey:
    call.response.set_header("Cache-Control", "no-store")
    return await call.keyring.make_key(call.request)


async def list_keys(call: Call) -> list[Key]:
    return [key for key in call.keyring.keys(None) if call.query.tenant in (None, key.tenant)]


async def revoke_key(call: Call) -> None:
    await call.keyring.revoke(call.path["key"], None)


async def make_token(call: Call) -> NewKey:
    call.response.set_header("Cache-Control", "no-store")
    sandbox = call.sandbox
    token = await call.keyring.make_token(call.request, sandbox.stored().tenant, sandbox.id, call.caller)
    sandbox.auditor.record("policy", token_made=token.id)
    return token


async def list_tokens(call: Call) -> list[Key]:
    return call.keyring.keys(call.sandbox.id)


async def revoke_token(call: Call) -> None:
    await call.keyring.revoke(call.path["key"], (sandbox := call.sandbox).id)
    sandbox.auditor.record("policy", token_revoked=call.path["key"])


ROUTES = [
    Route("POST", _KEYS, "Make a key for a tenant", make_key, 201, KeyRequest, NewKey),
    Route("GET", _KEYS, "List the tenants' keys", list_keys, reply=list[Key], query=KeyQuery),
    Route("DELETE", f"{_KEYS}/{{key}}", "Revoke a key, and the tokens that it made", revoke_key, 204),
    *open_to(
        Audience.TENANT,
        Route("POST", _TOKENS, "Make a token for this sandbox alone", make_token, 201, TokenRequest, NewKey),
        Route("GET", _TOKENS, "List a sandbox's tokens", list_tokens, reply=list[Key]),
        Route("DELETE", f"{_TOKENS}/{{key}}", "Revoke a sandbox's token", revoke_token, 204),
    ),
]
