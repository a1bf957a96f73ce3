"""A sandbox's lasting facts, each change of which goes through the journal, and the expiry that follows from them."""

import asyncio
import contextlib
import datetime
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from firecell._backends.base import Machine, Shape
from firecell._config.limits import LimitsConfig
from firecell._core.capacity import Capacity, Load
from firecell._core.journal import Journal, SandboxFacts
from firecell._core.kernel import Kernel
from firecell._errors import DiskFull, InvalidRequest, SandboxFailed


class Lifetime:
    def __init__(
        self, facts: SandboxFacts, kernel: Kernel, journal: Journal, limits: LimitsConfig, capacity: Capacity
    ) -> None:
        self.limits = limits
        # The limit that has ended the sandbox, if one has, with its value.
        self.expired_by: dict[str, float] = {}
        self.deaths_told = facts.deaths_told
        self.pause_instead: Callable[[], None] = lambda: None
        self._facts = facts
        self._kernel = kernel
        self._journal = journal
        self._capacity = capacity
        self._expiry: asyncio.TimerHandle | None = None
        # What the journal was last told. It knows nothing of a sandbox that has no owner yet.
        self._told: tuple[SandboxFacts, Machine | None] | None = None
        kernel.on_death_or_revival = self.refresh
        self._set_timer()

    @property
    def facts(self) -> SandboxFacts:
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
            self.change(old_machine)
            raise
        self._kernel.check_not_ended()

    async def admit_machine(self) -> tuple[Shape, contextlib.ExitStack]:
        """The limits of its next machine, and the room for that. A running sandbox has its room already."""
        facts = self._facts
        if not facts.snapshot_id:
            return facts.shape, contextlib.ExitStack()
        if (most_s := self.limits.max.lifetime) and facts.ran_s >= most_s:
            raise InvalidRequest(f"the sandbox has run for all of the operator's `limits.max.lifetime`, {most_s:g} s")
        shape = self.limits.shape_again(facts.shape)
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
        facts = replace(self.facts, **changes)
        now = datetime.datetime.now(datetime.UTC)
        if facts.snapshot_id:
            facts.ran_s, facts.expires_at = self._facts.ran_by_now_s(), None
        else:
            facts.woke_at = now if self._facts.snapshot_id else facts.woke_at
            facts.ttl_s = self.limits.ttl_for(facts.ttl_s)
            is_renewed = "ttl_s" in changes or self._facts.snapshot_id
            ends = [
                now + datetime.timedelta(seconds=facts.ttl_s) if facts.ttl_s else None,
                facts.expires_at if facts.ttl_s and not is_renewed else None,
                self._end_of_life(facts),
            ]
            facts.expires_at = min(filter(None, ends), default=None)
        self._journal.sandbox_changed(facts, machine)
        self._capacity.note(facts)
        self._facts, self._told = facts, (facts, machine)
        self._set_timer()

    def end(self) -> None:
        self._capacity.forget(self._facts.id)
        if self._expiry:
            self._expiry.cancel()
        if self._told:
            self._journal.sandbox_ended(self._facts.id, self._kernel.failure or "", self._facts.tenant)

    def _set_timer(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self._facts.expires_at:
            left = self._facts.expires_at - datetime.datetime.now(datetime.UTC)
            loop = asyncio.get_running_loop()
            self._expiry = loop.call_later(left.total_seconds(), self._expire)

    def _end_of_life(self, facts: SandboxFacts) -> datetime.datetime | None:
        if most_s := self.limits.max.lifetime:
            return (facts.woke_at or facts.created_at) + datetime.timedelta(seconds=most_s - facts.ran_s)
        return None

    def _expire(self) -> None:
        if (most_s := self.limits.max.lifetime) and self._facts.expires_at == self._end_of_life(self._facts):
            self.expired_by = {"lifetime": most_s}
            self._kernel.fail(f"it ran for all of the operator's `limits.max.lifetime`, {most_s:g} s")
        elif self._facts.on_expiry != "destroy":
            self.pause_instead()
        else:
            self.expired_by = {"ttl": self._facts.ttl_s or 0}
            self._kernel.fail("its ttl expired")
