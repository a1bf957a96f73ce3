"""The owner of each sandbox, kernel, checkpoint and token. It is only a cache: a worker refuses what is not its own."""

import asyncio
import time
from collections import OrderedDict
from typing import NamedTuple

from firecell._cluster.models import Whereabouts
from firecell._errors import BackendUnavailable, NodeLost
from firecell_gateway._cluster.fleet import Fleet
from firecell_gateway._cluster.worker_client import WorkerClient

_MAX_REMEMBERED = 500_000
_POLL_S = 0.2
# After a lease has run out, for another node to claim what it held.
_CLAIMING_S = 15.0


class Located(NamedTuple):
    """The worker to ask. With `is_final`, no node has the thing, and `worker` is to say so."""

    worker: WorkerClient
    is_final: bool = False
    lost_on: str | None = None


class OwnerDirectory:
    def __init__(self, fleet: Fleet, lease_s: float) -> None:
        self.patience_s = lease_s + _CLAIMING_S
        self._fleet = fleet
        # With the secret of that node's worker, which tells it from a later one.
        self._owners: OrderedDict[str, tuple[str, str]] = OrderedDict()

    def remember(self, subject: str, worker: WorkerClient) -> None:
        self._owners[subject] = worker.node, worker.standing.secret
        if len(self._owners) > _MAX_REMEMBERED:
            self._owners.popitem(last=False)

    def recall(self, subject: str) -> WorkerClient | None:
        node, secret = self._owners.get(subject, (None, None))
        return worker if (worker := self._fleet.worker(node)) and worker.standing.secret == secret else None

    async def find(self, subject: str, may_wake: bool, deadline: float) -> Located:
        found = await (
            self._ask_in_turn(subject, may_wake, deadline) if self._fleet.is_shared else self._ask_all(subject)
        )
        if not found.is_final:
            self.remember(subject, found.worker)
        return found

    async def _ask_in_turn(self, subject: str, may_wake: bool, deadline: float) -> Located:
        """Ask any worker to read the database, and then the owner that it names, which has the last word."""
        worker = self.recall(subject) or self._fleet.any()
        while True:
            try:
                told: Whereabouts = await worker.call("locate", subject=subject, may_wake=may_wake)
            except NodeLost:
                told = Whereabouts(node=None, is_unsettled=True)
            if told.node == worker.node or not (told.node or told.is_unsettled):
                return Located(worker, is_final=told.node is None)
            if told.lacks:
                raise BackendUnavailable(f"{subject} is kept, and waits for a node with the {told.lacks}")
            if time.monotonic() > deadline:
                raise NodeLost(f"the node that has {subject} does not answer this gateway")
            if not (owner := self._fleet.worker(told.node)):
                await asyncio.sleep(_POLL_S)
            worker = owner or self._fleet.any()

    async def _ask_all(self, subject: str) -> Located:
        workers = self._fleet.workers()
        calls = (one.call("locate", subject=subject, may_wake=False) for one in workers)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        for worker, told in zip(workers, answers, strict=True):
            if isinstance(told, Whereabouts) and told.node:
                return Located(worker)
        last = None if self.recall(subject) else self._owners.get(subject)
        return Located(self._fleet.any(), is_final=True, lost_on=last and last[0])
