"""Authenticate a request, check that the route is open to its caller, and apply the caller's rate limit."""

import math
import time
from dataclasses import dataclass
from enum import IntEnum
from urllib.parse import urlsplit

from tornado.httputil import HTTPServerRequest

from firecell._config import Config
from firecell._errors import FirecellError, Forbidden, RateLimited, Unauthorized
from firecell._ingress.access import IngressAccess
from firecell._models.callers import Caller
from firecell._store.keyring import Keyring

KEY_ENDED = "the key or token was revoked, or has expired"


class ForeignOrigin(FirecellError):
    code = "foreign-origin"
    status = 403


class Audience(IntEnum):
    """The least privileged caller that a route admits. Each value admits the callers of those after it."""

    ANYONE = 0
    SANDBOX_TOKEN = 1
    TENANT = 2
    OPERATOR = 3


def check_audience(caller: Caller, audience: Audience) -> None:
    if audience is Audience.OPERATOR and not caller.is_operator:
        raise Forbidden("only the operator's token may do this")
    if audience is Audience.TENANT and caller.sandbox_id:
        raise Forbidden("a sandbox's token may not do this; it takes the key of the sandbox's owner")


@dataclass
class TokenBucket:
    """A rate limit with bursts, which starts full."""

    per_second: float
    size: float
    _spent: float = 0.0
    _counted_at: float = 0.0

    def take(self, now: float) -> float:
        """Take a token and return 0, or return the seconds until there is one."""
        self._spent = max(0.0, self._spent - (now - self._counted_at) * self.per_second)
        self._counted_at = now
        if (lacking := self._spent + 1 - self.size) > 0:
            return lacking / self.per_second
        self._spent += 1
        return 0.0


class AccessControl:
    """A gateway's keys, links and rate limits."""

    def __init__(self, keyring: Keyring, config: Config) -> None:
        self.keyring = keyring
        self.ingress = IngressAccess(keyring, config.ports)
        self._quotas = config.quotas
        self._buckets: dict[tuple[str, bool, bool], TokenBucket | None] = {}

    def caller_with(self, token: bytes, advice: str) -> Caller:
        if caller := self.keyring.caller_with(token):
            return caller
        raise Unauthorized(advice)

    def same_origin_caller(self, request: HTTPServerRequest, token_from_query: bytes = b"") -> Caller:
        """Authenticate a request that a browser may have sent, as Jupyter does. Another origin's page is refused."""
        origin = request.headers.get("Origin")
        if origin is not None and _host_of(origin) != request.headers.get("Host", "").lower():
            raise ForeignOrigin("a page from another origin may not use this gateway")
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        from_header = given.strip().encode() if scheme.lower() in ("token", "bearer") else b""
        return self.caller_with(
            from_header or token_from_query,
            "send the gateway's token as `Authorization: token TOKEN`; for Jupyter, set JUPYTER_GATEWAY_AUTH_TOKEN",
        )

    def count_request(self, caller: Caller) -> None:
        """Apply the tenant's rate limit.

        Sandbox tokens and link holders have buckets of their own, so that neither can shut out those above it.
        """
        if caller.is_operator:
            return
        group = (caller.tenant, caller.sandbox_id is None, caller.is_third_party)
        if group not in self._buckets:
            self._buckets[group] = self._new_bucket(caller.tenant)
        if (bucket := self._buckets[group]) and (wait_s := bucket.take(time.monotonic())):
            raise RateLimited(
                f"tenant {caller.tenant} has a quota of {bucket.per_second:g} for `requests_per_second`. "
                "Nothing was done.",
                retry_after=math.ceil(wait_s),
            )

    def _new_bucket(self, tenant: str) -> TokenBucket | None:
        quota = self._quotas.of(tenant)
        if rate := quota.requests_per_second:
            return TokenBucket(rate, quota.request_burst or max(1.0, 10 * rate))
        return None


def _host_of(origin: str) -> str | None:
    try:
        return urlsplit(origin).netloc.lower() or None
    except ValueError:
        return None
