"""What a worker owns on a cluster without a database, where each thing stays on the node that made it."""

from firecell._cluster.forwarding import ForwardedRequest
from firecell._cluster.models import NEEDS_DATABASE, Whereabouts
from firecell._cluster.scheduler import NodeScheduler
from firecell._manager.manager import Manager
from firecell._models.nodes import Drained, DrainRequest
from firecell._store.keyring import Keyring


class Ownership:
    def __init__(self, node: str, manager: Manager, scheduler: NodeScheduler, keyring: Keyring) -> None:
        self._node = node
        self._manager = manager
        self._scheduler = scheduler
        self._keyring = keyring

    def sandbox_id_of(self, subject: str) -> str | None:
        """Return the sandbox to which a kernel, a checkpoint or a token belongs, if that is this worker's."""
        manager = self._manager
        if manager.knows(subject):
            return subject
        if subject in manager.checkpoints:
            return manager.checkpoints.get(subject).info.sandbox_id
        return sandbox.id if (sandbox := manager.with_kernel(subject)) else self._keyring.sandbox_of(subject)

    async def admits(self, subject: str, may_wake: bool, is_cell: bool = False) -> bool:
        """Return whether a request about the subject is to be answered here."""
        return self.sandbox_id_of(subject) is not None

    async def locate(self, subject: str, may_wake: bool) -> Whereabouts:
        return Whereabouts(node=self._node if await self.admits(subject, may_wake) else None)

    async def borrow(self, checkpoint_id: str, forwarded: ForwardedRequest) -> None:
        """List another node's checkpoint here until the request ends."""

    async def drain(self, request: DrainRequest) -> Drained:
        self._scheduler.is_draining = True
        return Drained(moved=[], stayed=dict.fromkeys(self._owned_sandbox_ids(), f"moving it {NEEDS_DATABASE}"))

    def start_upkeep(self) -> None:
        """Start the periodic work, of which there is none without a database."""

    def _owned_sandbox_ids(self) -> list[str]:
        """List the live sandboxes, and ended ones with checkpoints. Those running a cell come last."""
        sandboxes = sorted(self._manager.all(), key=lambda one: one.is_running_code)
        checkpoints = [one.info for one in self._manager.checkpoints.all() if self.sandbox_id_of(one.info.id)]
        ended = [one.sandbox_id for one in checkpoints if not self._manager.is_live(one.sandbox_id)]
        return list(dict.fromkeys([*ended, *(one.id for one in sandboxes)]))
