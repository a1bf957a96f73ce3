"""Which worker has a thing. A gateway only remembers the answers: a worker refuses what is no longer its own."""

import asyncio
import time
from collections import OrderedDict
from typing import NamedTuple

from firecell._cluster.models import Whereabouts
from firecell._errors import BackendUnavailable, NodeLost
from firecell_gateway._cluster.fleet import Fleet
from firecell_gateway._cluster.worker_client import Member

_MAX_REMEMBERED = 500_000
_LOOK_AGAIN_S = 0.2
# After a lease has run out, for another node to take up what it held.
_TAKING_UP_S = 15.0


class Found(NamedTuple):
    """With `is_final`, no node has it, and `member` is to say so."""

    member: Member
    is_final: bool = False
    lost_on: str | None = None


class Directory:
    def __init__(self, fleet: Fleet, lease_s: float) -> None:
        self.patience_s = lease_s + _TAKING_UP_S
        self._fleet = fleet
        # With the secret of that node's worker, which tells it from a later one.
        self._owners: OrderedDict[str, tuple[str, str]] = OrderedDict()

    def note(self, subject: str, member: Member) -> None:
        self._owners[subject] = member.node, member.standing.secret
        if len(self._owners) > _MAX_REMEMBERED:
            self._owners.popitem(last=False)

    def recall(self, subject: str) -> Member | None:
        node, secret = self._owners.get(subject, (None, None))
        return member if (member := self._fleet.member(node)) and member.standing.secret == secret else None

    async def find(self, subject: str, may_wake: bool, deadline: float) -> Found:
        found = await (
            self._ask_in_turn(subject, may_wake, deadline) if self._fleet.is_shared else self._ask_all(subject)
        )
        if not found.is_final:
            self.note(subject, found.member)
        return found

    async def _ask_in_turn(self, subject: str, may_wake: bool, deadline: float) -> Found:
        """Any worker can read the database, and the owner that it names has the last word."""
        member = self.recall(subject) or self._fleet.any()
        while True:
            try:
                told: Whereabouts = await member.call("locate", subject, may_wake)
            except NodeLost:
                told = Whereabouts(node=None, is_unsettled=True)
            if told.node == member.node or not (told.node or told.is_unsettled):
                return Found(member, is_final=told.node is None)
            if told.lacks:
                raise BackendUnavailable(f"{subject} is kept, and waits for a node with the {told.lacks}")
            if time.monotonic() > deadline:
                raise NodeLost(f"the node that has {subject} does not answer this gateway")
            if not (owner := self._fleet.member(told.node)):
                await asyncio.sleep(_LOOK_AGAIN_S)
            member = owner or self._fleet.any()

    async def _ask_all(self, subject: str) -> Found:
        members = self._fleet.members()
        answers = await asyncio.gather(*(one.call("locate", subject, False) for one in members), return_exceptions=True)
        for member, told in zip(members, answers, strict=True):
            if isinstance(told, Whereabouts) and told.node:
                return Found(member)
        last = None if self.recall(subject) else self._owners.get(subject)
        return Found(self._fleet.any(), is_final=True, lost_on=last and last[0])
