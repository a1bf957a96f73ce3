"""E2B's credentials for one sandbox. All derive from one token that the keyring can make again, and end with it."""

import base64
import hashlib
import hmac
import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from firecell._errors import Unauthorized
from firecell._models.callers import Caller
from firecell._sandbox.sandbox import LiveSandbox
from firecell._store.keyring import Keyring

TRAFFIC_HEADER = "e2b-traffic-access-token"

_NAME = "e2b"
# Nobody is told this one. While it lasts, it stands in for those who come to a port with none.
_PUBLIC = "e2b-public-ports"


async def access_token(keyring: Keyring, sandbox: LiveSandbox, maker: Caller) -> str:
    return await _token_named(keyring, _NAME, sandbox, maker)


def traffic_token(access: str) -> str:
    """Derive the traffic token. It is handed on more freely, so it must not give the access token away."""
    return hmac.new(access.encode(), b"traffic", "sha256").hexdigest()


def caller_with_traffic_token(keyring: Keyring, sandbox_id: str, given: str) -> Caller | None:
    tokens = keyring.derived_tokens(sandbox_id)
    return _first_caller(keyring, (token for token in tokens if _are_equal(traffic_token(token), given)))


async def open_ports_to_all(keyring: Keyring, sandbox: LiveSandbox, maker: Caller) -> None:
    await _token_named(keyring, _PUBLIC, sandbox, maker, public_ports=True)


def public_caller(keyring: Keyring, sandbox_id: str) -> Caller | None:
    ids = {key.id for key in keyring.keys(sandbox_id) if key.name == _PUBLIC}
    tokens = keyring.derived_tokens(sandbox_id)
    return _first_caller(keyring, (token for token in tokens if _id_of(token) in ids))


def caller_with_signature(keyring: Keyring, operation: str, query: Mapping[str, str]) -> Caller:
    """Authenticate a signed URL. It names no sandbox, so each token is tried."""
    expiration = query.get("signature_expiration")
    # The parts are joined by colons, so one in the wrong place would let a signature pass for another path.
    if ":" in query.get("username", "") or not (expiration is None or _is_number(expiration)):
        raise Unauthorized("the signature's `username` or `signature_expiration` is not valid")
    start = hashlib.sha256(f"{query.get('path', '')}:{operation}:{query.get('username', '')}:".encode())

    def matches(token: str) -> bool:
        (digest := start.copy()).update((token if expiration is None else f"{token}:{expiration}").encode())
        return _are_equal(f"v1_{base64.b64encode(digest.digest()).decode().rstrip('=')}", query["signature"])

    if not (caller := _first_caller(keyring, filter(matches, keyring.derived_tokens()))):
        raise Unauthorized("the signature is not valid, or its sandbox has ended")
    if expiration is not None and int(expiration) < time.time():
        raise Unauthorized("signature is already expired")
    return caller


async def _token_named(keyring: Keyring, name: str, sandbox: LiveSandbox, maker: Caller, **noted: object) -> str:
    earlier = keyring.derived_tokens(sandbox.id)
    if (token := await keyring.derived_token(name, sandbox.stored().tenant, sandbox.id, maker)) not in earlier:
        sandbox.auditor.record("policy", token_made=_id_of(token), **noted)
    return token


def _id_of(token: str) -> str:
    return token.partition("_")[0]


def _first_caller(keyring: Keyring, tokens: Iterable[str]) -> Caller | None:
    caller = next(filter(None, (keyring.caller_with(token.encode()) for token in tokens)), None)
    return caller and replace(caller, is_third_party=True)


def _are_equal(expected: str, given: str) -> bool:
    return hmac.compare_digest(expected.encode(), given.encode())


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 20
