"""A sandbox's stored state. Every change of it goes through here to the journal."""

import contextlib
import datetime
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from firecell._backends.base import Machine
from firecell._errors import DiskFull, SandboxFailed
from firecell._kernels.context import ContextSet
from firecell._models.stored import StoredSandbox
from firecell._sandbox.services import Services
from firecell._sandbox.state import StateMachine

# A default ttl is stored one step ahead, and so at most once in a step.
_STEPS_IN_A_TTL = 20
_SHORTEST_STEP_S, _LONGEST_STEP_S = 0.05, 10.0


class StoredState:
    """The journal learns of the sandbox at the first `change`, when that gets a tenant."""

    def __init__(
        self,
        stored: StoredSandbox,
        state: StateMachine,
        contexts: ContextSet,
        services: Services,
        on_change: Callable[[StoredSandbox, bool], None],
    ) -> None:
        """`on_change` gets each new value, and whether its ttl began afresh."""
        self._stored = stored
        self._state = state
        self._contexts = contexts
        self._journal, self._capacity, self._limits = services.journal, services.capacity, services.config.limits
        self._on_change = on_change
        self._is_journalled = False
        self._machine: Machine | None = None
        # What has been amended since the last `move` began.
        self._amended: dict[str, Any] = {}

    @property
    def value(self) -> StoredSandbox:
        main = self._contexts.main
        kernel = main.current_kernel
        return replace(
            self._stored,
            deaths=main.deaths,
            deaths_told=main.deaths_reported,
            # Until a new kernel has its `env`, the next gateway must not take it for ready.
            is_kernel_dead=bool(kernel and (kernel.death or kernel.is_starting)),
            contexts=self._contexts.stored(),
        )

    def refresh(self) -> None:
        """Tell the journal if the contexts have changed."""
        if self._is_journalled and self._stored != self.value:
            with contextlib.suppress(SandboxFailed):
                self.amend()

    def amend(self, **changes: Any) -> None:
        """Change fields, and leave the machine as it is."""
        assert self._is_journalled
        self.change(self._machine, **changes)
        self._amended |= changes

    def renew_if_awaiting_room(self) -> None:
        """Give a fresh ttl to a sandbox that expired and could not be paused, now that something uses it."""
        if self._stored.is_awaiting_room:
            self.amend(ttl_s=self._stored.ttl_s)

    async def move(self, machine: Machine | None, **changes: Any) -> None:
        """Store a pause, a resume or a new machine. After this, the old machine or snapshot may be given up."""
        before, old_machine, self._amended = self._stored, self._machine, {}
        self.change(machine, **changes)
        try:
            if before.freeze:
                await self._journal.log_synced()
            elif before.snapshot_id or self._stored.snapshot_id:
                await self._journal.synced()
            else:
                await self._journal.written()
        except DiskFull:
            # Only the move is taken back. A new ttl or a narrower policy that came meanwhile still holds.
            self._stored = before
            self.change(old_machine, **self._amended)
            raise
        self._state.check_not_ended()

    def change(self, machine: Machine | None, **changes: Any) -> None:
        """Change fields and the machine, or nothing if this raises. A pause stops the ttl, and a resume renews it."""
        self._state.check_not_ended()
        old, new, now = self._stored, replace(self.value, **changes), datetime.datetime.now(datetime.UTC)
        is_renewed = bool("ttl_s" in changes or old.snapshot_id)
        if old.snapshot_id or new.snapshot_id:
            new.ran_s, new.woke_at = old.ran_by_now_s(), now
        if new.snapshot_id:
            new.expires_at = None
        else:
            if old.snapshot_id:
                new.active_until = now
            new.ttl_s, new.life_ends_at = self._limits.ttl_for(new.ttl_s), self._end_of_life(new)
            lead_s = ttl_step_s(new) if new.has_default_ttl and not is_renewed else 0
            ends = [
                now + datetime.timedelta(seconds=new.ttl_s + lead_s) if new.ttl_s else None,
                new.expires_at if new.ttl_s and not is_renewed else None,
                new.life_ends_at,
            ]
            new.expires_at = min(filter(None, ends), default=None)
        new.is_awaiting_room &= not (is_renewed or new.snapshot_id)
        self._journal.sandbox_changed(new, machine)
        self._capacity.count(new)
        self._stored, self._machine, self._is_journalled = new, machine, True
        self._on_change(new, is_renewed)

    async def written(self) -> None:
        await self._journal.written()

    def close(self) -> None:
        """Give back the sandbox's capacity, and store its end."""
        self._capacity.release(self._stored.id)
        if self._is_journalled:
            self._journal.sandbox_ended(self._stored.id, self._state.end_reason or "", self._stored.tenant)

    def _end_of_life(self, stored: StoredSandbox) -> datetime.datetime | None:
        if lifetime_s := self._limits.max.lifetime:
            return (stored.woke_at or stored.created_at) + datetime.timedelta(seconds=lifetime_s - stored.ran_s)
        return None


def ttl_step_s(stored: StoredSandbox) -> float:
    return min(max((stored.ttl_s or math.inf) / _STEPS_IN_A_TTL, _SHORTEST_STEP_S), _LONGEST_STEP_S)
