"""A sandbox's lasting facts, each change of which goes through the journal, and the expiry that follows from them."""

import asyncio
import contextlib
import datetime
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from firecell._accounting.capacity import Capacity, Load
from firecell._backends.base import Machine
from firecell._config.limits import LimitsConfig
from firecell._errors import DiskFull, InvalidRequest, SandboxFailed
from firecell._kernels.kernel import Kernel
from firecell._models.machines import MachineSpec
from firecell._models.stored import StoredSandbox
from firecell._sandbox.activity import RequestTracker
from firecell._snapshots.journal import Journal

# A default ttl is stored one step ahead, and so at most once in a step.
_STEPS_IN_A_TTL = 20
_SHORTEST_STEP_S, _LONGEST_STEP_S = 0.05, 10.0
# For a pause at expiry that has failed.
_SOONEST_RETRY_S, _LATEST_RETRY_S = 1.0, 60.0


class Lifetime:
    def __init__(
        self, facts: StoredSandbox, kernel: Kernel, journal: Journal, limits: LimitsConfig, capacity: Capacity
    ) -> None:
        self.limits = limits
        # The limit that has ended the sandbox, if one has, with its value.
        self.expired_by: dict[str, float] = {}
        self.deaths_told = facts.deaths_told
        self.expires_at = facts.expires_at
        self.requests = RequestTracker(self._renew_default_ttl)
        self.pause_instead: Callable[[], None] = lambda: None
        self._facts = facts
        self._kernel = kernel
        self._journal = journal
        self._capacity = capacity
        self._expiry: asyncio.TimerHandle | None = None
        # What the journal was last told. It knows nothing of a sandbox that has no owner yet.
        self._told: tuple[StoredSandbox, Machine | None] | None = None
        kernel.on_death_or_revival = self.refresh

    @property
    def facts(self) -> StoredSandbox:
        kernel = self._kernel
        contexts = [one.facts() for one in kernel.listed_contexts()]
        return replace(
            self._facts,
            deaths=kernel.deaths,
            deaths_told=self.deaths_told,
            # Until a new one has its `env`, the next gateway must not take it for ready.
            is_kernel_dead=kernel.is_dead or kernel.is_starting,
            contexts=contexts,
        )

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= _now()

    def note_told(self, deaths: int) -> None:
        """Only an answer that a client is still waiting for counts as telling it that variables were lost."""
        self.deaths_told = max(self.deaths_told, deaths)
        self.refresh()

    def refresh(self) -> None:
        """Tell the journal, if the facts that are counted elsewhere have changed."""
        if self._told and self._told[0] != self.facts:
            with contextlib.suppress(SandboxFailed):
                self.amend()

    def amend(self, **changes: Any) -> None:
        """A change that leaves the machine as it is."""
        assert self._told
        self.change(self._told[1], **changes)

    async def move(self, machine: Machine | None, **changes: Any) -> None:
        """A change of machine. Once it has returned, the old machine or snapshot may be given up."""
        assert self._told
        before, old_machine = self._told
        self.change(machine, **changes)
        try:
            await (self._journal.synced() if before.snapshot_id or machine is None else self._journal.written())
        except DiskFull:
            # The policy may have been narrowed meanwhile.
            self._facts = replace(before, network=self._facts.network)
            self.expires_at = None
            self.change(old_machine)
            raise
        self._kernel.check_not_ended()

    async def admit_machine(self) -> tuple[MachineSpec, contextlib.ExitStack]:
        """The limits of its next machine, and the room for that. A running sandbox has its room already."""
        facts = self._facts
        if not facts.snapshot_id:
            return facts.shape, contextlib.ExitStack()
        if (most_s := self.limits.max.lifetime) and facts.ran_s >= most_s:
            raise InvalidRequest(f"the sandbox has run for all of the operator's `limits.max.lifetime`, {most_s:g} s")
        shape = self.limits.spec_for_saved(facts.shape)
        reserving = self._capacity.reserve(Load(running=1, memory_mb=shape.memory_mb))
        return shape, await self._kernel.unless_ended(reserving)

    async def written(self) -> None:
        await self._journal.written()

    async def sync_end(self) -> None:
        """Before a paused sandbox's snapshot goes. It goes on a full disk too, since that makes room."""
        with contextlib.suppress(DiskFull):
            await self._journal.synced()

    def change(self, machine: Machine | None, **changes: Any) -> None:
        """Nothing changes if it raises. A pause stops the ttl, and it starts afresh with the resume."""
        self._kernel.check_not_ended()
        facts, now = replace(self.facts, **changes), _now()
        is_renewed = bool("ttl_s" in changes or self._facts.snapshot_id)
        if facts.snapshot_id:
            facts.ran_s, facts.expires_at = self._facts.ran_by_now_s(), None
        else:
            if self._facts.snapshot_id:
                facts.woke_at = facts.active_until = now
            facts.ttl_s, facts.life_ends_at = self.limits.ttl_for(facts.ttl_s), self._end_of_life(facts)
            lead_s = _step_s(facts) if facts.has_default_ttl and not is_renewed else 0
            ends = [
                now + datetime.timedelta(seconds=facts.ttl_s + lead_s) if facts.ttl_s else None,
                facts.expires_at if facts.ttl_s and not is_renewed else None,
                facts.life_ends_at,
            ]
            facts.expires_at = min(filter(None, ends), default=None)
        facts.is_awaiting_room &= not (is_renewed or facts.snapshot_id)
        self._journal.sandbox_changed(facts, machine)
        self._capacity.count(facts)
        self._facts, self._told = facts, (facts, machine)
        if is_renewed or not (self.expires_at and facts.expires_at) or facts.expires_at < self.expires_at:
            self.expires_at = facts.expires_at
        self._set_timer()

    def note_waking(self) -> None:
        """One that could not be paused gets a fresh ttl from whatever would have woken it."""
        if self._facts.is_awaiting_room:
            self.amend(ttl_s=self._facts.ttl_s)

    def end(self) -> None:
        self._capacity.release(self._facts.id)
        if self._expiry:
            self._expiry.cancel()
        if self._told:
            self._journal.sandbox_ended(self._facts.id, self._kernel.failure or "", self._facts.tenant)

    def _renew_default_ttl(self) -> None:
        facts = self._facts
        if not (facts.has_default_ttl and facts.ttl_s and facts.expires_at and self.expires_at and self._told):
            return
        if facts.is_awaiting_room or self._kernel.failure:
            return
        self.expires_at = max(self.expires_at, self._within_ceilings(_now() + datetime.timedelta(seconds=facts.ttl_s)))
        if self.expires_at > facts.expires_at:
            with contextlib.suppress(SandboxFailed):
                self.amend(expires_at=self.expires_at + datetime.timedelta(seconds=_step_s(facts)))

    def _within_ceilings(self, wanted: datetime.datetime) -> datetime.datetime:
        most_s = self.limits.max.ttl
        ceiling = self.requests.last_request_at + datetime.timedelta(seconds=most_s) if most_s else None
        return min(filter(None, (wanted, ceiling, self._facts.life_ends_at)))

    def _set_timer(self, wait_s: float | None = None) -> None:
        """It looks often, since the loop's clock skips stalls and a request that is under way renews the ttl."""
        if self._expiry:
            self._expiry.cancel()
        if self.expires_at and not self._kernel.failure:
            left_s = (self.expires_at - _now()).total_seconds()
            if wait_s is None and self._facts.is_awaiting_room:
                wait_s = min(max(_SOONEST_RETRY_S, -left_s / 4), _LATEST_RETRY_S)
            elif wait_s is None:
                wait_s = min(left_s, _step_s(self._facts))
            self._expiry = asyncio.get_running_loop().call_later(wait_s, self._look)

    def _end_of_life(self, facts: StoredSandbox) -> datetime.datetime | None:
        if most_s := self.limits.max.lifetime:
            return (facts.woke_at or facts.created_at) + datetime.timedelta(seconds=most_s - facts.ran_s)
        return None

    def _look(self) -> None:
        if self.requests.is_serving_tenant:
            self._renew_default_ttl()
        facts, now = self._facts, _now()
        assert self.expires_at
        if now < self.expires_at:
            self._set_timer()
        elif (most_s := self.limits.max.lifetime) and now >= (facts.life_ends_at or now):
            self.expired_by = {"lifetime": most_s}
            self._kernel.fail(f"it ran for all of the operator's `limits.max.lifetime`, {most_s:g} s")
        elif facts.is_awaiting_room and now >= (facts.held_until() or now):
            self._kernel.fail(f"its ttl expired, and for a day it could not be paused: {facts.pause_problem}")
        elif self._lets_others_finish(now):
            self._set_timer(_step_s(facts))
        elif facts.on_expiry != "destroy":
            self.pause_instead()
            self._set_timer(None if facts.is_awaiting_room else _SOONEST_RETRY_S)
        else:
            self.expired_by = {"ttl": facts.ttl_s or 0}
            self._kernel.fail("its ttl expired")

    def _lets_others_finish(self, now: datetime.datetime) -> bool:
        """Those who cannot renew a default ttl, such as a sandbox token's holder, get at most one more to finish in."""
        facts = self._facts
        if not (facts.has_default_ttl and facts.ttl_s and self.expires_at) or facts.is_awaiting_room:
            return False
        latest = self._within_ceilings(self.expires_at + datetime.timedelta(seconds=facts.ttl_s))
        return now < latest and self.requests.is_finishing_others()


def _step_s(facts: StoredSandbox) -> float:
    return min(max((facts.ttl_s or math.inf) / _STEPS_IN_A_TTL, _SHORTEST_STEP_S), _LONGEST_STEP_S)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
