"""Move a sandbox between its states: pause it, wake it, roll it back and end it. It stays the same to clients."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from firecell._accounting.capacity import Load
from firecell._egress.proxy import EgressProxy
from firecell._errors import DiskFull, FirecellError, InvalidRequest, SandboxFailed, SandboxPaused, VariablesNotCarried
from firecell._kernels.context import ContextSet
from firecell._kernels.instance import Instance
from firecell._kernels.kernel import RESTARTED, sandbox_ended
from firecell._models.machines import MachineSpec
from firecell._models.stored import EVERY_VARIABLE
from firecell._sandbox.activity import Jobs
from firecell._sandbox.locks import Locks
from firecell._sandbox.services import Services
from firecell._sandbox.state import StateMachine, Trigger
from firecell._sandbox.stored_state import StoredState
from firecell._snapshots import transfer
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Scope
from firecell._snapshots.strategy import Purpose, RestoreRequest


class Lifecycle:
    """It holds the sandbox's instance, or its snapshot while it is paused.

    The caller of `take_snapshot`, `pause` and `roll_back` has locked the whole sandbox.
    """

    def __init__(
        self,
        instance: Instance | None,
        state: StateMachine,
        contexts: ContextSet,
        stored: StoredState,
        jobs: Jobs,
        egress: EgressProxy,
        services: Services,
        on_end: Callable[[], None],
    ) -> None:
        self.instance, self.state, self.contexts, self.stored, self.jobs = instance, state, contexts, stored, jobs
        self.egress = egress
        self.locks = Locks(contexts.main)
        # The limit that has ended the sandbox, if one has, with its value.
        self.expired_by: dict[str, float] = {}
        self.keeps_processes = self.has_paused_processes = services.snapshots.strategy.keeps_processes
        self._services = services
        self._on_end = on_end
        self._waking: asyncio.Task[None] | None = None
        value = stored.value
        self._snapshot = services.snapshots.kept(value.snapshot_id, value.tenant) if value.snapshot_id else None
        if instance:
            self._own(instance)

    @contextlib.asynccontextmanager
    async def awake(self, changes_files: bool = False) -> AsyncIterator[Instance]:
        """Wake the sandbox for work that takes no execution lock. It keeps this instance until the block ends."""
        async with self.locks.barrier.enter(changes_files):
            yield await self.wake()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Lock the whole sandbox, or raise SandboxFailed if it has ended by then."""
        async with self.locks.sandbox():
            self.state.check_not_ended()
            yield

    async def wake(self, is_asked_to: bool = False) -> Instance:
        """Resume the sandbox if it is paused. This takes no lock, so a transfer need not wait for a cell."""
        self.stored.renew_if_awaiting_room()
        if self._snapshot:
            self.state.check_not_ended()
            if self._waking is None or self._waking.done():
                if not (is_asked_to or self.stored.value.auto_resume):
                    raise SandboxPaused("the sandbox is paused, and with `auto_resume` off only a resume wakes it")
                self._waking = self.jobs.start(self._restore(self._snapshot))
            await asyncio.shield(self._waking)
        if self.instance is None:
            raise SandboxFailed("the sandbox is paused")
        return self.instance

    async def take_snapshot(self, purpose: Purpose, accept_loss: bool) -> Snapshot:
        main = self.contexts.main
        # A checkpoint or a fork would not know of a death that no cell has reported yet.
        if purpose is not Purpose.UNDO and main.deaths > main.deaths_reported and not accept_loss:
            raise VariablesNotCarried(
                "the kernel has ended or restarted since the last cell, so the variables from before are lost. "
                "To go on without them, run a cell first or set `accept_loss`."
            )
        async with self.locks.barrier.closed(to_readers=self.keeps_processes):
            instance, tenant = await self.wake(), self.stored.value.tenant
            return await self._services.snapshots.take(instance, self.contexts, tenant, purpose, accept_loss)

    async def pause(
        self,
        accept_loss: bool,
        scope: Scope = Scope.WHOLE,
        may_refuse: bool = True,
        is_tenants_wish: bool = True,
        problem: str | None = None,
    ) -> None:
        """Snapshot the sandbox and stop its machine. Nothing ends until the snapshot is stored.

        A loss that the tenant did not ask for is reported to its next cell.
        """
        snapshots, main = self._services.snapshots, self.contexts.main
        async with self.locks.barrier.closed(to_readers=True, may_refuse=may_refuse):
            await self.let_waking_end()
            if (instance := self.instance) is None:
                return
            if scope is Scope.WHOLE:
                self.stored.renew_if_awaiting_room()
            with self.state.during(Trigger.PAUSE):
                tenant = self.stored.value.tenant
                snapshot = await snapshots.take(instance, self.contexts, tenant, Purpose.KEEP, accept_loss, scope)
                lost = [EVERY_VARIABLE] if problem else snapshot.lost
                try:
                    await self.stored.move(None, snapshot_id=snapshot.id, lost=lost, pause_problem=problem)
                except BaseException:
                    await snapshot.discard()
                    raise
            self._snapshot, self.has_paused_processes = snapshot, snapshots.strategy_for(scope).keeps_processes
            if scope is not Scope.WHOLE and not instance.main.death:
                instance.main.mark_dead(RESTARTED)
            if is_tenants_wish and scope is not Scope.WHOLE:
                main.mark_reported(main.deaths)
            elif not is_tenants_wish and snapshot.lost:
                main.deaths += 1
            await self.swap(None)

    async def roll_back(self, snapshot: Snapshot, may_refuse: bool, **changes: Any) -> None:
        """Replace the instance with one from the snapshot, and store `changes` in the same step."""
        async with snapshot.in_use(), self.locks.barrier.closed(to_readers=True, may_refuse=may_refuse):
            await self.let_waking_end()
            await self._restore(snapshot, **changes)

    async def end_processes(self) -> None:
        """End every kernel and process, and leave the files in the machine. If that fails, end the sandbox."""
        assert self.instance
        try:
            for kernel in reversed(list(self.instance.kernels.values())):
                await kernel.kill()
            await self.instance.unless_ended(transfer.end_processes(self.instance))
        except FirecellError as error:
            self.end(f"it could be neither paused nor stopped: {error}")

    def export(self) -> AsyncGenerator[bytes]:
        if self._snapshot is None:
            raise InvalidRequest("the sandbox is not paused; fetch its files as from any that runs")
        return self._snapshot.home_archive()

    def discard_soon(self, snapshot: Snapshot) -> None:
        """Delete a snapshot in the background, once the store no longer names it."""

        async def discard() -> None:
            await self.stored.written()
            await snapshot.discard()

        self.jobs.start(discard())

    def end(self, reason: str) -> None:
        """End the sandbox. Its cells and clients hear of that at once, and its resources are released afterwards."""
        if self.state.end_reason is not None:
            return
        self.state.end(reason)
        is_running = self.instance is not None and self.instance.failure is None
        if self.instance:
            self.instance.stop(reason)
        for context in self.contexts:
            if not (is_running and context.current_kernel):
                context.on_death(sandbox_ended(reason))
        self.egress.abort_connections()
        self.stored.close()
        self._on_end()

    async def kill_machine(self) -> None:
        if self.instance:
            await self.instance.close()

    async def delete_snapshot(self) -> None:
        """Delete the snapshot of a sandbox that ended while paused. It goes on a full disk too, to make room."""
        if self._snapshot:
            with contextlib.suppress(DiskFull):
                await self._services.journal.synced()
            await self._snapshot.discard()

    def on_connection_waiting(self) -> None:
        self.egress.on_connection_waiting()

    def on_freeze(self) -> None:
        self.egress.abort_connections()

    async def let_waking_end(self) -> None:
        if self._waking:
            await asyncio.wait([self._waking])

    async def _restore(self, snapshot: Snapshot, **changes: Any) -> None:
        """Start an instance from a snapshot. The old state is given up only once the new one is stored."""
        snapshots, stored = self._services.snapshots, self.stored.value
        with self.state.during(Trigger.RESTORE):
            self._services.data.check_restorable(stored.shape.data, stored.tenant)
            spec, room = await self._reserve_room()
            with room:
                request = RestoreRequest(spec, stored.id, is_copy=False)
                new = await self.state.unless_ended(snapshots.restore(snapshot, request))
            async with new.closing_on_error():
                new.check_not_ended()
                soft_limits = snapshots.backend.soft_limits
                await self.stored.move(new.machine, snapshot_id=None, shape=spec, soft_limits=soft_limits, **changes)
        paused_in, self._snapshot = self._snapshot, None
        if paused_in:
            self.discard_soon(paused_in)
        await self.swap(new)

    async def _reserve_room(self) -> tuple[MachineSpec, contextlib.ExitStack]:
        """Return the spec of the next machine, and the capacity for it. A running sandbox has its capacity already."""
        stored, limits = self.stored.value, self._services.config.limits
        if self.instance:
            return stored.shape, contextlib.ExitStack()
        if (lifetime_s := limits.max.lifetime) and stored.ran_s >= lifetime_s:
            raise InvalidRequest(
                f"the sandbox has run for all of the operator's `limits.max.lifetime`, {lifetime_s:g} s"
            )
        spec = limits.spec_for_saved(stored.shape)
        reserving = self._services.capacity.reserve(Load(running=1, memory_mb=spec.memory_mb))
        return spec, await self.state.unless_ended(reserving)

    async def swap(self, new: Instance | None) -> None:
        """Hold another instance, or none, and kill the old one."""
        old, self.instance = self.instance, new
        if old:
            old.owner = None
        if new:
            self._own(new)
        self.contexts.bind(new)
        self.egress.attach(new)
        self.stored.refresh()
        if new and new.failure:
            self.end(new.failure)
        if old:
            await old.close()

    def _own(self, instance: Instance) -> None:
        instance.owner = self
        instance.assume_environment(self.stored.value.env)
