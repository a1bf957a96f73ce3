"""The scheduler of a worker's manager: a sandbox starts only where Ray has placed it, within the cluster's quotas."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from firecell._cluster.forwarding import NotPlaced, current_forwarded
from firecell._cluster.models import Requirements
from firecell._cluster.placement import Placer
from firecell._cluster.shared_storage import SharedStorage
from firecell._errors import CapacityExceeded, QuotaExceeded
from firecell._manager.manager import Manager
from firecell._models.checkpoints import Checkpoint
from firecell._models.machines import MachineSpec
from firecell._models.names import DEFAULT_IMAGE
from firecell._models.nodes import NODE_LOST
from firecell._models.sandboxes import Limits, SandboxRequest
from firecell._sandbox.sandbox import LiveSandbox
from firecell._util.tasks import TaskScope


class NodeScheduler:
    def __init__(self, node: str, storage: SharedStorage | None, placer: Placer, tasks: TaskScope) -> None:
        self.is_draining = False
        # It hears of each sandbox that is listed, be it new or from another node.
        self.listener: Callable[[LiveSandbox], object] = lambda _: None
        self._node = node
        self._storage = storage
        self._placer = placer
        self._tasks = tasks

    @contextlib.asynccontextmanager
    async def placing(self, manager: Manager, request: SandboxRequest) -> AsyncIterator[None]:
        """Raise NotPlaced, with what the sandbox needs, unless Ray has already chosen this node."""
        forwarded = current_forwarded.get()
        assert forwarded
        wanted = self._requirements(manager, request)
        if not forwarded.meta.is_placed:
            forwarded.reply_meta.wanted = wanted
            raise NotPlaced("the sandbox has yet to be placed")
        try:
            if self.is_draining and not wanted.is_bound and wanted.image in image_names(manager):
                raise CapacityExceeded("there is no room: the node that was chosen has begun to drain; try again")
            async with self._placer.starting(wanted.memory_mb, self._node):
                yield
        except CapacityExceeded as error:
            forwarded.reply_meta.is_full = not isinstance(error, QuotaExceeded)
            raise

    async def count_start(self, tenant: str, count: int, spec: MachineSpec) -> contextlib.ExitStack:
        if not (self._storage and self._storage.ledger.bounds_sandboxes(tenant)):
            return contextlib.ExitStack()
        _, ledger, database, _ = self._storage
        counting = self._tasks.spawn(ledger.count_start(start := secrets.token_hex(10), tenant, count, spec))

        def uncount(_: object = None) -> None:
            if not counting.done():
                counting.add_done_callback(uncount)
            elif counting.cancelled() or not isinstance(counting.exception(), QuotaExceeded):
                database.change(start, ("DELETE FROM starts WHERE id = ?", [start]))

        with contextlib.ExitStack() as counted:
            counted.callback(uncount)
            await asyncio.shield(counting)
            return counted.pop_all()

    def on_registered(self, sandbox: LiveSandbox) -> None:
        self.listener(sandbox)
        if forwarded := current_forwarded.get():
            forwarded.reply_meta.made += [sandbox.id, sandbox.kernel_id]

    def why_lost(self, sandbox_id: str) -> str | None:
        forwarded = current_forwarded.get()
        if not (forwarded and forwarded.meta.subject == sandbox_id and forwarded.meta.lost_on):
            return None
        return (
            f"{NODE_LOST}: {forwarded.meta.lost_on} stopped answering. "
            "Only with `cluster.database` and `cluster.s3` do checkpoints outlast their node."
        )

    def _requirements(self, manager: Manager, request: SandboxRequest) -> Requirements:
        limits = manager.config.limits
        limits.check(ttl=request.ttl)
        limits.check_root(request.root)
        if not request.checkpoint:
            memory_mb = manager.spec_for(request.limits or Limits(), root=bool(request.root)).memory_mb
            return Requirements(memory_mb=memory_mb, image=request.image or DEFAULT_IMAGE)
        saved, _ = manager.checkpoints.use(request.checkpoint)
        wanted = requirements_of(manager, limits.spec_for_saved(saved.shape))
        return replace(wanted, checkpoint=request.checkpoint, is_bound=not self._storage or bool(saved.shape.data))


def image_names(manager: Manager) -> list[str]:
    return [DEFAULT_IMAGE, *manager.images.names()]


def requirements_of(manager: Manager, spec: MachineSpec) -> Requirements:
    """Return what a node needs in order to restore a snapshot of this manager's."""
    return Requirements(memory_mb=spec.memory_mb, image=spec.image_name, backend=manager.backend.name)


def report_newest(oldest_first: list[Checkpoint]) -> None:
    """Tell the gateway the time of this node's newest checkpoint of a name, so that it can choose among nodes."""
    if forwarded := current_forwarded.get():
        forwarded.reply_meta.named_at = oldest_first[-1].created_at.timestamp() if oldest_first else 0
