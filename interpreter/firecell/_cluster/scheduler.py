"""A worker's manager, which makes a sandbox only where Ray has placed it, and within the whole cluster's quotas."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from firecell._cluster.forwarding import NotPlaced, current_forwarded
from firecell._cluster.models import Wanted
from firecell._cluster.placement import Placer
from firecell._cluster.shared_storage import Commons
from firecell._errors import CapacityExceeded, QuotaExceeded, SandboxNotFound
from firecell._manager.manager import Manager, OnUnclaimed
from firecell._models.callers import DEFAULT_TENANT
from firecell._models.checkpoints import Checkpoint
from firecell._models.machines import MachineSpec
from firecell._models.names import DEFAULT_IMAGE
from firecell._models.nodes import NODE_LOST
from firecell._models.sandboxes import Limits, SandboxRequest
from firecell._sandbox.sandbox import LiveSandbox


class NodeManager(Manager):
    _has_own_editions = False

    def __init__(self, commons: Commons | None, placer: Placer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.on_register: Callable[[LiveSandbox], object] = lambda _: None
        self.checkpoints.on_found_by_name = _note_newest
        self.is_draining = False
        self._commons = commons
        self._placer = placer

    def image_names(self) -> list[str]:
        return [DEFAULT_IMAGE, *self.images.names()]

    def wanted_for(self, shape: MachineSpec) -> Wanted:
        """What a snapshot from here needs."""
        return Wanted(memory_mb=shape.memory_mb, image=shape.image_name, backend=self.backend.name)

    async def create(
        self,
        request: SandboxRequest,
        is_jupyters: bool = False,
        tenant: str = DEFAULT_TENANT,
        if_unclaimed: OnUnclaimed | None = None,
    ) -> LiveSandbox:
        visit = current_forwarded.get()
        assert visit
        wanted = self._wanted(request)
        if not visit.meta.is_placed:
            visit.reply_meta.wanted = wanted
            raise NotPlaced("the sandbox has yet to be placed")
        sandbox = None
        try:
            if self.is_draining and not wanted.is_bound and wanted.image in self.image_names():
                raise CapacityExceeded("there is no room: the node that was chosen has begun to drain; try again")
            async with self._placer.starting(wanted.memory_mb, str(self.journal.node)):
                sandbox = await super().create(request, is_jupyters, tenant, if_unclaimed)
        except asyncio.CancelledError:
            # It may be listed already, while Ray is being told of it.
            if sandbox and if_unclaimed:
                if_unclaimed(sandbox)
            raise
        except CapacityExceeded as error:
            visit.reply_meta.is_full = not isinstance(error, QuotaExceeded)
            raise
        return sandbox

    def has(self, sandbox_id: str) -> bool:
        """Or has lately seen it end."""
        return super().tenant_of(sandbox_id) is not None

    def tenant_of(self, sandbox_id: str) -> str | None:
        # Without a database, there is no other tenant.
        return super().tenant_of(sandbox_id) or (DEFAULT_TENANT if _lost_on(sandbox_id) else None)

    def get(self, sandbox_id: str) -> LiveSandbox:
        if node := _lost_on(sandbox_id):
            raise SandboxNotFound(
                f"sandbox {sandbox_id} has ended: {NODE_LOST}: {node} stopped answering. "
                "Only with `cluster.database` and `cluster.s3` do checkpoints outlast their node."
            )
        return super().get(sandbox_id)

    async def let_go(self, sandbox: LiveSandbox) -> None:
        """A paused one that is to be another node's, and so has not ended."""

        def forget(_: LiveSandbox) -> None:
            del self._live[sandbox.id], self._by_kernel[sandbox.kernel_id]
            self.quotas.release_sandbox(sandbox.stored())

        sandbox.on_end = forget
        await sandbox.destroy("it has moved to another node; send the request again")

    def _wanted(self, request: SandboxRequest) -> Wanted:
        limits = self.config.limits
        limits.check(ttl=request.ttl)
        if not request.checkpoint:
            memory_mb = limits.spec_for(request.limits or Limits()).memory_mb
            return Wanted(memory_mb=memory_mb, image=request.image or DEFAULT_IMAGE)
        saved, _ = self.checkpoints.use(request.checkpoint)
        wanted = self.wanted_for(limits.spec_for_saved(saved.shape))
        return replace(wanted, checkpoint=request.checkpoint, is_bound=not self._commons or bool(saved.shape.data))

    async def _reserve(self, count: int, shape: MachineSpec, tenant: str) -> contextlib.ExitStack:
        if not (self._commons and self._commons.ledger.bounds_sandboxes(tenant)):
            return await super()._reserve(count, shape, tenant)
        _, ledger, database, _ = self._commons
        counting = asyncio.create_task(
            ledger.count_start(start := secrets.token_hex(10), tenant, count, shape.memory_mb)
        )

        def uncount(_: object = None) -> None:
            if not counting.done():
                counting.add_done_callback(uncount)
            elif not isinstance(counting.exception(), QuotaExceeded):
                database.change(start, ("DELETE FROM starts WHERE id = ?", [start]))

        with contextlib.ExitStack() as room:
            room.callback(uncount)
            await asyncio.shield(counting)
            room.enter_context(await super()._reserve(count, shape, tenant))
            return room.pop_all()

    def _register(self, sandbox: LiveSandbox) -> LiveSandbox:
        self.on_register(sandbox)
        if visit := current_forwarded.get():
            visit.reply_meta.made += [sandbox.id, sandbox.kernel_id]
        return super()._register(sandbox)


def _note_newest(oldest_first: list[Checkpoint]) -> None:
    if visit := current_forwarded.get():
        visit.reply_meta.named_at = oldest_first[-1].created_at.timestamp() if oldest_first else 0


def _lost_on(sandbox_id: str) -> str | None:
    visit = current_forwarded.get()
    return visit.meta.lost_on if visit and visit.meta.subject == sandbox_id else None
