"""The timer that ends or pauses a sandbox at its ttl or at the operator's `lifetime`."""

import asyncio
import contextlib
import datetime

from firecell._config.limits import LimitsConfig
from firecell._errors import SandboxFailed
from firecell._models.stored import StoredSandbox
from firecell._sandbox.activity import ActivityTracker
from firecell._sandbox.auto_pause import AutoPause
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.stored_state import ttl_step_s

# For a pause at expiry that has failed.
_SOONEST_RETRY_S, _LATEST_RETRY_S = 1.0, 60.0


class Expiry:
    def __init__(
        self, lifecycle: Lifecycle, auto_pause: AutoPause, requests: ActivityTracker, limits: LimitsConfig
    ) -> None:
        self._stored = lifecycle.stored.value
        # The true deadline. That of a default ttl is stored a little later, so that few requests cost a write.
        self.expires_at = self._stored.expires_at
        # Off while a sandbox is being recovered, so that a pause queues behind the cell that is running.
        self.may_pause = False
        self._lifecycle = lifecycle
        self._auto_pause = auto_pause
        self._requests = requests
        self._limits = limits
        self._timer: asyncio.TimerHandle | None = None
        self._pausing: asyncio.Task[None] | None = None

    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= _now()

    def follow(self, stored: StoredSandbox, is_renewed: bool) -> None:
        """Take in a change of the stored state."""
        self._stored = stored
        if is_renewed or not (self.expires_at and stored.expires_at) or stored.expires_at < self.expires_at:
            self.expires_at = stored.expires_at
        self._set_timer()

    def renew_default_ttl(self) -> None:
        stored = self._stored
        if not (stored.has_default_ttl and stored.ttl_s and stored.expires_at and self.expires_at and self._timer):
            return
        if stored.is_awaiting_room:
            return
        self.expires_at = max(self.expires_at, self._within_ceilings(_now() + datetime.timedelta(seconds=stored.ttl_s)))
        if self.expires_at > stored.expires_at:
            with contextlib.suppress(SandboxFailed):
                self._lifecycle.stored.amend(
                    expires_at=self.expires_at + datetime.timedelta(seconds=ttl_step_s(stored))
                )

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self, wait_s: float | None = None) -> None:
        """Check often, since the loop's clock skips stalls and a request that is under way renews the ttl."""
        self.cancel()
        if self.expires_at and self._lifecycle.state.end_reason is None:
            left_s = (self.expires_at - _now()).total_seconds()
            if wait_s is None and self._stored.is_awaiting_room:
                wait_s = min(max(_SOONEST_RETRY_S, -left_s / 4), _LATEST_RETRY_S)
            elif wait_s is None:
                wait_s = min(left_s, ttl_step_s(self._stored))
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._check)

    def _check(self) -> None:
        if self._requests.is_serving_tenant:
            self.renew_default_ttl()
        stored, lifecycle, now = self._stored, self._lifecycle, _now()
        assert self.expires_at
        if now < self.expires_at:
            self._set_timer()
        elif (lifetime_s := self._limits.max.lifetime) and now >= (stored.life_ends_at or now):
            lifecycle.expired_by = {"lifetime": lifetime_s}
            lifecycle.end(f"it ran for all of the operator's `limits.max.lifetime`, {lifetime_s:g} s")
        elif stored.is_awaiting_room and now >= (stored.held_until() or now):
            lifecycle.end(f"its ttl expired, and for a day it could not be paused: {stored.pause_problem}")
        elif self._lets_others_finish(now):
            self._set_timer(ttl_step_s(stored))
        elif stored.on_expiry != "destroy":
            if self.may_pause and (self._pausing is None or self._pausing.done()):
                self._pausing = lifecycle.jobs.start(self._auto_pause.by_force(self.is_expired, self.is_expired))
            self._set_timer(None if stored.is_awaiting_room else _SOONEST_RETRY_S)
        else:
            lifecycle.expired_by = {"ttl": stored.ttl_s or 0}
            lifecycle.end("its ttl expired")

    def _lets_others_finish(self, now: datetime.datetime) -> bool:
        """Whether a client that cannot renew a default ttl is still at work. It gets at most one more ttl to finish."""
        stored = self._stored
        if not (stored.has_default_ttl and stored.ttl_s and self.expires_at) or stored.is_awaiting_room:
            return False
        latest = self._within_ceilings(self.expires_at + datetime.timedelta(seconds=stored.ttl_s))
        return now < latest and self._requests.is_finishing_others()

    def _within_ceilings(self, wanted: datetime.datetime) -> datetime.datetime:
        max_s = self._limits.max.ttl
        ceiling = self._requests.last_request_at + datetime.timedelta(seconds=max_s) if max_s else None
        return min(filter(None, (wanted, ceiling, self._stored.life_ends_at)))


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
