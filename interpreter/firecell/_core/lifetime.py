"""A sandbox's lasting facts, each change of which goes through the journal, and the expiry that follows from them."""

import asyncio
import datetime
from typing import Any

from msgspec.structs import replace

from firecell._backends.base import Machine
from firecell._core.journal import Journal, SandboxFacts
from firecell._core.kernel import Kernel


class Lifetime:
    def __init__(self, facts: SandboxFacts, kernel: Kernel, journal: Journal) -> None:
        self.deaths_told = facts.deaths_told
        self._facts = facts
        self._kernel = kernel
        self._journal = journal
        self._expiry: asyncio.TimerHandle | None = None
        self._set_timer()

    @property
    def facts(self) -> SandboxFacts:
        return replace(self._facts, deaths=self._kernel.deaths, deaths_told=self.deaths_told)

    def note_told(self, deaths: int) -> None:
        """Only an answer that a client is still waiting for counts as telling it that variables were lost."""
        self.deaths_told = max(self.deaths_told, deaths)

    def change(self, machine: Machine | None, **changes: Any) -> None:
        """Nothing changes if it raises. A pause stops the ttl, and it starts afresh with the resume."""
        self._kernel.check_not_ended()
        facts = replace(self.facts, **changes)
        if facts.snapshot_id or not facts.ttl_s:
            facts.expires_at = None
        elif "ttl_s" in changes or self._facts.snapshot_id:
            facts.expires_at = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=facts.ttl_s)
        self._journal.sandbox_changed(facts, machine)
        self._facts = facts
        self._set_timer()

    def end(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._journal.sandbox_ended(self._facts.id, self._kernel.failure or "")

    def _set_timer(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self._facts.expires_at:
            left = self._facts.expires_at - datetime.datetime.now(datetime.UTC)
            loop = asyncio.get_running_loop()
            self._expiry = loop.call_later(left.total_seconds(), self._kernel.fail, "its ttl expired")
