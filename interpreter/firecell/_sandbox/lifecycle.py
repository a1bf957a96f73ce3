"""Move a sandbox between its states: pause it, wake it, roll it back and end it. It stays the same to clients."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from firecell._accounting.capacity import Load
from firecell._audit.auditor import Auditor
from firecell._backends.base import FreezingBackend, Machine
from firecell._config.limits import soft_limits_of
from firecell._egress.proxy import EgressProxy
from firecell._errors import DiskFull, FirecellError, InvalidRequest, SandboxFailed, SandboxPaused, VariablesNotCarried
from firecell._kernels.context import ContextSet
from firecell._kernels.instance import Instance
from firecell._kernels.kernel import RESTARTED, sandbox_ended
from firecell._models import losses
from firecell._models.machines import MachineSpec
from firecell._models.stored import EVERY_VARIABLE
from firecell._sandbox.activity import Jobs
from firecell._sandbox.frozen_machine import FrozenMachine
from firecell._sandbox.locks import Locks
from firecell._sandbox.services import Services
from firecell._sandbox.state import StateMachine, Trigger
from firecell._sandbox.stored_state import StoredState
from firecell._snapshots import transfer
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Scope
from firecell._snapshots.strategy import Purpose, RestoreRequest

# For the work that has woken a frozen sandbox, before its snapshot is deleted.
_HEAD_START_S = 0.05


class Lifecycle:
    """It holds the sandbox's instance, or while it is paused its snapshot and perhaps its frozen machine.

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
        auditor: Auditor,
        services: Services,
        on_end: Callable[[], None],
    ) -> None:
        self.instance, self.state, self.contexts, self.stored, self.jobs = instance, state, contexts, stored, jobs
        self.egress = egress
        self.locks = Locks(contexts.main)
        # The limit that has ended the sandbox, if one has, with its value.
        self.expired_by: dict[str, float] = {}
        self.keeps_processes = self.has_paused_processes = services.snapshots.strategy.keeps_processes
        self._auditor = auditor
        self._services = services
        self._frozen: FrozenMachine | None = None
        self._on_end = on_end
        self._waking: asyncio.Task[None] | None = None
        self._tidying: asyncio.Task[None] | None = None
        value = stored.value
        self._snapshot: Snapshot | None = None
        if value.snapshot_id:
            self._snapshot = services.snapshots.kept(value.snapshot_id, value.tenant).lacking(value.lost, value.losses)
        if instance:
            self._own(instance)

    @property
    def is_frozen(self) -> bool:
        """Whether it is paused and still has its machine, so that a resume will be exact."""
        return self._frozen is not None

    def take_over(self, machine: Machine | None) -> None:
        """Carry on with an earlier gateway's machine, which may have been left halfway through a freeze or a thaw."""
        backend = self._services.snapshots.backend
        self.stored.change(machine)
        if machine and self.stored.value.freeze:
            self._frozen = FrozenMachine(machine, None, self.stored, self._services, self._begin_release)
            self.has_paused_processes = True
            self._frozen.watch()
        elif machine and isinstance(backend, FreezingBackend) and (freezer := backend.freezer(machine)).is_frozen:
            freezer.thaw()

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
                self._waking = self.jobs.start(self._resume(self._snapshot))
            await asyncio.shield(self._waking)
        if self.instance is None:
            raise SandboxFailed("the sandbox is paused")
        return self.instance

    async def take_snapshot(self, purpose: Purpose, accept_loss: bool) -> Snapshot:
        async with self.locks.barrier.closed(to_readers=self.keeps_processes):
            instance, tenant = await self.wake(), self.stored.value.tenant
            await self._let_tidying_end()
            return await self._services.snapshots.take(instance, self.contexts, tenant, purpose, accept_loss)

    async def pause(
        self,
        accept_loss: bool = False,
        scope: Scope = Scope.WHOLE,
        may_refuse: bool = True,
        is_tenants_wish: bool = True,
        problem: str | None = None,
        may_freeze: bool = True,
        must_be_whole: bool = False,
    ) -> None:
        """Store a snapshot, and freeze or kill the machine. Nothing ends until the snapshot is stored.

        With `accept_loss`, a frozen machine may be released although the snapshot lacks something. With
        `must_be_whole`, such a pause is refused. A `problem` says why only the files are stored.
        """
        snapshots, main = self._services.snapshots, self.contexts.main
        async with self.locks.barrier.closed(to_readers=True, may_refuse=may_refuse):
            await self.let_waking_end()
            await self._let_tidying_end()
            if (instance := self.instance) is None:
                if must_be_whole and self.stored.value.needs_its_machine:
                    raise _would_lose(self.stored.value.losses)
                if self._frozen and accept_loss:
                    self._frozen.watch(accept_loss=True)
                return
            if scope is Scope.WHOLE:
                self.stored.renew_if_awaiting_room()
            with self.state.during(Trigger.PAUSE):
                tenant = self.stored.value.tenant
                snapshot = await snapshots.take(instance, self.contexts, tenant, Purpose.KEEP, accept_loss, scope)
                if problem:
                    snapshot.lacking([EVERY_VARIABLE], [losses.phrase_for(EVERY_VARIABLE, problem)])
                changes = {"snapshot_id": snapshot.id, "pause_problem": problem, **_lacks(snapshot)}
                may_release = accept_loss or not snapshot.losses
                try:
                    if must_be_whole and snapshot.losses:
                        raise _would_lose(snapshot.losses)
                    if may_freeze and self._is_worth_freezing(may_release):
                        self._frozen = await self._freeze(instance, may_release, changes)
                    else:
                        await self.stored.move(None, **changes)
                except BaseException:
                    await snapshot.discard()
                    raise
            self._snapshot = snapshot
            self.has_paused_processes = self.is_frozen or snapshots.strategy_for(scope).keeps_processes
            if self._frozen:
                self._hold(None)
                self._frozen.watch()
                return
            if (scope is not Scope.WHOLE or EVERY_VARIABLE in snapshot.lost) and not instance.main.death:
                instance.main.mark_dead(RESTARTED)
            if is_tenants_wish and scope is not Scope.WHOLE:
                main.mark_reported(main.deaths)
            await self._swap(None)

    async def roll_back(self, snapshot: Snapshot, may_refuse: bool, **changes: Any) -> None:
        """Replace the instance with one from the snapshot, and store `changes` in the same step."""
        async with snapshot.in_use(), self.locks.barrier.closed(to_readers=True, may_refuse=may_refuse):
            await self.let_waking_end()
            assert not self._frozen
            await self._restore(snapshot, **changes)

    async def release(self, reason: str) -> None:
        """Kill the frozen machine, if there is one. The sandbox stays paused, and will resume from its snapshot."""
        await self.let_waking_end()
        if self._frozen and self.state.end_reason is None:
            await asyncio.shield(self._begin_release(reason))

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
        if self._frozen:
            self._frozen.close()
        for context in self.contexts:
            if not (is_running and context.current_kernel):
                context.on_death(sandbox_ended(reason))
        self.egress.abort_connections()
        self.stored.close()
        self._on_end()

    async def kill_machine(self) -> None:
        if self.instance:
            await self.instance.close()
        elif self._frozen:
            await self._frozen.kill()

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

    async def _let_tidying_end(self) -> None:
        """Wait until the snapshot of the last pause is deleted, since the next may need its room."""
        if self._tidying:
            await asyncio.wait([self._tidying])

    def _is_worth_freezing(self, may_release: bool) -> bool:
        capacity = self._services.config.capacity
        has_time = capacity.max_frozen_for != 0 and not (may_release and capacity.frozen_for == 0)
        return has_time and isinstance(self._services.snapshots.backend, FreezingBackend)

    async def _freeze(self, instance: Instance, may_release: bool, changes: dict[str, Any]) -> FrozenMachine:
        """Freeze the machine, and store the pause. It runs on if that fails."""
        await instance.main.ensure_started()
        # Once this is answered, the agent has let go of the processes that it held for the snapshot.
        await instance.main.relay.await_kernel()
        frozen = FrozenMachine(instance.machine, instance, self.stored, self._services, self._begin_release)
        try:
            await self.stored.move(instance.machine, freeze=await frozen.freeze(may_release), **changes)
        except BaseException:
            frozen.thaw()
            raise
        return frozen

    def _begin_release(self, reason: str) -> asyncio.Task[None]:
        """A crash at any step is safe: a machine that the store does not name is killed, and a missing one is gone."""
        frozen, self._frozen, self.has_paused_processes = self._frozen, None, False
        assert frozen
        frozen.close()
        killing = self.jobs.start(frozen.kill())
        # A cluster's node that has lost its lease can store nothing.
        with contextlib.suppress(FirecellError):
            self.stored.change(None, freeze=None)
        if EVERY_VARIABLE in self.stored.value.lost:
            self.contexts.main.on_death(RESTARTED)
        self._auditor.record_entry("release", details={"reason": reason})
        return killing

    async def _resume(self, snapshot: Snapshot) -> None:
        if not (self._frozen and await self._thaw(snapshot)):
            await self._restore(snapshot)

    async def _thaw(self, snapshot: Snapshot) -> bool:
        """Let the frozen machine run again. Return False if it is gone by the time that there is room for it to run."""
        stored = self.stored.value
        self._services.data.check_restorable(stored.shape.data, stored.tenant)
        if self._spec_for_waking() != stored.shape and not stored.needs_its_machine:
            # Only a new machine can have the operator's new ceilings.
            await self._begin_release("limits")
        with await self.state.unless_ended(self._services.capacity.reserve(Load(running=1))) as room:
            if (frozen := self._frozen) is None:
                return False
            with frozen.claimed():
                if not await frozen.has_its_kernels():
                    self.state.check_not_ended()
                    await self._begin_release("died")
                    return False
                with self.state.during(Trigger.RESTORE):
                    room.close()
                    await self.stored.move(
                        frozen.machine, snapshot_id=None, freeze=None, lost=[], losses=[], pause_problem=None
                    )
        self._frozen = self._snapshot = None
        snapshot.on_discard()
        self._tidying = self.jobs.start(self._tidy_after_thaw(snapshot))
        self._hold(frozen.thaw(), is_thawed=True)
        return True

    async def _tidy_after_thaw(self, snapshot: Snapshot) -> None:
        await asyncio.sleep(_HEAD_START_S)
        with contextlib.suppress(DiskFull):
            await self._services.journal.synced()
        await snapshot.discard()

    async def _restore(self, snapshot: Snapshot, **changes: Any) -> None:
        """Start an instance from a snapshot. The old state is given up only once the new one is stored."""
        snapshots, stored = self._services.snapshots, self.stored.value
        with self.state.during(Trigger.RESTORE):
            self._services.data.check_restorable(stored.shape.data, stored.tenant)
            spec, room = await self._reserve_room(snapshot)
            with room:
                request = RestoreRequest(spec, stored.id, is_copy=False)
                new = await self.state.unless_ended(snapshots.restore(snapshot, request))
            async with new.closing_on_error():
                new.check_not_ended()
                soft_limits = soft_limits_of(spec, snapshots.backend.soft_limits)
                changes |= _lacks(new) | losses.to_report(self.stored.value, new.losses)
                await self.stored.move(new.machine, snapshot_id=None, shape=spec, soft_limits=soft_limits, **changes)
        paused_in, self._snapshot = self._snapshot, None
        if paused_in:
            self.discard_soon(paused_in)
        await self._swap(new)

    async def _reserve_room(self, snapshot: Snapshot) -> tuple[MachineSpec, contextlib.AbstractContextManager[object]]:
        """Return the spec of the next machine, and the capacity for it."""
        if old := self.instance:
            # It has its capacity already, but for a moment there are two disks.
            copied_bytes = min(old.spec.host_disk_mb * 2**20, snapshot.size_bytes())
            return self.stored.value.shape, self._services.capacity.disk.holding(copied_bytes - old.unwritten_bytes())
        spec = self._spec_for_waking()
        reserving = self._services.capacity.reserve(Load.of_waking(spec))
        return spec, await self.state.unless_ended(reserving)

    def _spec_for_waking(self) -> MachineSpec:
        """Raise InvalidRequest if the operator's limits do not let the sandbox run again."""
        stored, limits = self.stored.value, self._services.config.limits
        if (lifetime_s := limits.max.lifetime) and stored.ran_by_now_s() >= lifetime_s:
            raise InvalidRequest(
                f"the sandbox has run for all of the operator's `limits.max.lifetime`, {lifetime_s:g} s"
            )
        return limits.spec_for_saved(stored.shape)

    async def _swap(self, new: Instance | None) -> None:
        """Hold another instance, or none, and kill the old one."""
        old = self.instance
        self._hold(new)
        if old:
            await old.close()

    def _hold(self, new: Instance | None, is_thawed: bool = False) -> None:
        old, self.instance = self.instance, new
        if old:
            old.owner = None
        if new and is_thawed:
            new.owner = self
            for context in self.contexts.listed():
                self.contexts.add(context, new.kernels[context.id])
        else:
            if new:
                self._own(new)
            self.contexts.bind(new)
        self.egress.attach(new)
        self.stored.refresh()
        if new and new.failure:
            self.end(new.failure)

    def _own(self, instance: Instance) -> None:
        instance.owner = self
        instance.assume_environment(self.stored.value.env)


def _lacks(copy: Snapshot | Instance) -> dict[str, Any]:
    return {"lost": copy.lost, "losses": copy.losses}


def _would_lose(phrases: list[str]) -> VariablesNotCarried:
    return VariablesNotCarried(f"without `accept_loss` it stays, since it would lose {'; '.join(phrases)}")
