"""Count the hosts that a sandbox contacts, and hand each count on once: to the running cell, or else to a listener."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from firecell._models.network import Contact

# For each outcome apart, so that a flood of refusals cannot hide what was reached.
MAX_LISTED = 100
OTHER_HOSTS = "(others)"
_REPORT_S = 5.0


class ContactKey(NamedTuple):
    host: str
    port: int
    outcome: str
    reason: str | None = None
    upstream: str | None = None


class ContactCounter:
    """Totals by host and outcome. Every few seconds, `report` gets those made outside `begin` and `end`."""

    def __init__(self, report: Callable[[list[Contact]], None]) -> None:
        self._report = report
        # These count too, each for a command that is running.
        self.copies: set[ContactCounter] = set()
        self._counts: dict[ContactKey, Contact] = {}
        self._listed: Counter[str] = Counter()
        self._is_claimed = False
        self._timer: asyncio.TimerHandle | None = None

    def begin(self) -> None:
        """Claim the contacts from now until `end`, which returns them."""
        self.flush()
        self._is_claimed = True

    def end(self) -> list[Contact]:
        self._is_claimed = False
        return self._take()

    def flush(self) -> None:
        if contacts := self._take():
            self._report(contacts)

    def count(self, key: ContactKey, connections: int = 0, sent: int = 0, received: int = 0) -> None:
        for copy in self.copies:
            copy.count(key, connections, sent, received)
        if key not in self._counts and self._listed[key.outcome] >= MAX_LISTED:
            key = ContactKey(OTHER_HOSTS, 0, key.outcome)
        if (contact := self._counts.get(key)) is None:
            contact = self._counts[key] = Contact(**key._asdict(), connections=0)
            self._listed[key.outcome] += 1
        contact.connections += connections
        contact.bytes_sent += sent
        contact.bytes_received += received
        if not (self._is_claimed or self._timer):
            self._timer = asyncio.get_running_loop().call_later(_REPORT_S, self.flush)

    def _take(self) -> list[Contact]:
        if self._timer:
            self._timer.cancel()
        contacts, self._counts, self._timer = list(self._counts.values()), {}, None
        self._listed.clear()
        return contacts
