"""Whose a request is, whether the route is open to them, and whether they have asked too often."""

import math
import time
from dataclasses import dataclass
from enum import IntEnum

from firecell._config import Config
from firecell._errors import Forbidden, RateLimited, Unauthorized
from firecell._ingress.access import IngressAccess
from firecell._models.callers import Caller
from firecell._store.keyring import Keyring

KEY_ENDED = "the key or token was revoked, or has expired"


class Audience(IntEnum):
    """The least that a route asks for. Each includes those below it."""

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
    """A token bucket, which starts full."""

    per_second: float
    size: float
    _spent: float = 0.0
    _counted_at: float = 0.0

    def take(self, now: float) -> float:
        """0 if there was room, or else the seconds until there is."""
        self._spent = max(0.0, self._spent - (now - self._counted_at) * self.per_second)
        self._counted_at = now
        if (lacking := self._spent + 1 - self.size) > 0:
            return lacking / self.per_second
        self._spent += 1
        return 0.0


class AccessControl:
    def __init__(self, keyring: Keyring, config: Config) -> None:
        self.keyring = keyring
        self.ingress = IngressAccess(keyring, config.ports)
        self._quotas = config.quotas
        self._buckets: dict[tuple[str, bool, bool], TokenBucket | None] = {}

    def caller_with(self, token: bytes, advice: str) -> Caller:
        if caller := self.keyring.caller_with(token):
            return caller
        raise Unauthorized(advice)

    def count_request(self, caller: Caller) -> None:
        """Sandbox tokens and visitors are counted apart, so that no holder can shut out those above it."""
        if caller.is_operator:
            return
        group = (caller.tenant, caller.sandbox_id is None, caller.is_visitor)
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
