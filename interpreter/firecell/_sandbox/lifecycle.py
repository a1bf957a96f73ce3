"""One sandbox across machines: it is saved, paused, woken and rolled back, and stays the same to its clients."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any

from firecell._backends.base import Machine
from firecell._datasources.sources import DataSources
from firecell._errors import FirecellError, InvalidRequest, SandboxPaused, VariablesNotCarried
from firecell._kernels.context import move_contexts
from firecell._kernels.kernel import Kernel
from firecell._models.stored import EVERY_VARIABLE
from firecell._sandbox.locks import Barrier, ExecutionLock, ReadersWriterLock
from firecell._sandbox.stored_state import Lifetime
from firecell._snapshots import transfer
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Purpose, Scope, Snapshots

StartJob = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_log = logging.getLogger("firecell")


class Lifecycle:
    """The caller of `take`, `pause` and `roll_back` holds the turn, and has the floor alone."""

    def __init__(
        self,
        kernel: Kernel,
        lifetime: Lifetime,
        snapshots: Snapshots,
        data: DataSources,
        turn: ExecutionLock,
        start_job: StartJob,
    ) -> None:
        self.barrier, self.floor = Barrier(), ReadersWriterLock()
        self._kernel = kernel
        self._lifetime = lifetime
        self._snapshots = snapshots
        self._data = data
        self._turn = turn
        self._start_job = start_job
        self._paused = snapshots.kept(name, lifetime.facts.tenant) if (name := lifetime.facts.snapshot_id) else None
        self.has_paused_processes = snapshots.are_exact
        self._woken = asyncio.Event()
        self._waking: asyncio.Task[None] | None = None
        self._idle_watch: asyncio.Task[None] | None = None

    @property
    def is_paused(self) -> bool:
        return self._paused is not None

    @contextlib.asynccontextmanager
    async def awake(self, changes_files: bool = False) -> AsyncIterator[Machine]:
        """For work that takes no turn. The machine stays the sandbox's until the block ends."""
        async with self.barrier.enter(changes_files):
            await self.wake()
            yield self._kernel.machine

    async def resume(self) -> None:
        async with self.barrier.enter(changes_files=False):
            await self.wake(is_asked_to=True)

    async def wake(self, is_asked_to: bool = False) -> None:
        """It needs no turn, so that a transfer does not wait for the cell that woke the sandbox."""
        self._lifetime.note_waking()
        if self._paused:
            self._kernel.check_not_ended()
            if self._waking is None or self._waking.done():
                if not (is_asked_to or self._lifetime.facts.auto_resume):
                    raise SandboxPaused("the sandbox is paused, and with `auto_resume` off only a resume wakes it")
                self._waking = self._start_job(self._replace_machine(self._paused))
            await asyncio.shield(self._waking)

    async def until_awake(self) -> None:
        """Wait for something else to wake it."""
        while self._paused:
            self._woken.clear()
            await self._woken.wait()

    async def take(self, purpose: Purpose, accept_loss: bool) -> Snapshot:
        # An exact snapshot breaks every stream.
        async with self.barrier.closed(to_readers=self._snapshots.are_exact):
            await self.wake()
            facts = self._lifetime.facts
            return await self._snapshots.take(self._kernel, facts.shape, purpose, accept_loss, facts.tenant)

    async def take_for_later(self, purpose: Purpose, accept_loss: bool) -> Snapshot:
        """A checkpoint or a copy would not know of a death that no cell has reported yet."""
        if self._kernel.deaths > self._lifetime.deaths_told and not accept_loss:
            raise VariablesNotCarried(
                "the kernel has ended or restarted since the last cell, so the variables from before are lost. "
                "To go on without them, run a cell first or set `accept_loss`."
            )
        return await self.take(purpose, accept_loss)

    async def pause(
        self,
        accept_loss: bool,
        scope: Scope = Scope.WHOLE,
        may_refuse: bool = True,
        is_tenants_wish: bool = True,
        problem: str | None = None,
    ) -> None:
        """Nothing ends until the snapshot is stored. A loss that the tenant did not wish is news to its next cell."""
        kernel, is_whole = self._kernel, scope is Scope.WHOLE
        async with self.barrier.closed(to_readers=True, may_refuse=may_refuse):
            await self._let_waking_end()
            if self._paused:
                return
            facts = self._lifetime.facts
            snapshot = await self._snapshots.take(
                kernel, facts.shape, Purpose.KEEPING, accept_loss, facts.tenant, scope
            )
            lost = [EVERY_VARIABLE] if problem else snapshot.lost
            try:
                await self._lifetime.move(None, snapshot_id=snapshot.id, lost=lost, pause_problem=problem)
            except BaseException:
                await snapshot.discard()
                raise
            self._paused, self.has_paused_processes = snapshot, is_whole and self._snapshots.are_exact
            if not is_whole:
                kernel.note_left_behind()
            if is_tenants_wish and not is_whole:
                self._lifetime.note_told(kernel.deaths)
            elif not is_tenants_wish and snapshot.lost:
                kernel.deaths += 1
            self._lifetime.refresh()
            move_contexts(kernel, None)
            await kernel.move_to(None)

    async def end_processes(self) -> None:
        """The files stay in the machine."""
        try:
            for kernel in (*self._kernel.listed_contexts(), self._kernel):
                await kernel.kill()
            await self._kernel.unless_ended(transfer.end_processes(self._kernel))
        except FirecellError as error:
            self._kernel.fail(f"it could be neither paused nor stopped: {error}")

    async def roll_back(self, snapshot: Snapshot, may_refuse: bool, **changes: Any) -> None:
        async with snapshot.in_use(), self.barrier.closed(to_readers=True, may_refuse=may_refuse):
            await self._let_waking_end()
            await self._replace_machine(snapshot, **changes)

    def discard_soon(self, snapshot: Snapshot) -> None:
        """No answer need wait for it."""

        async def discard() -> None:
            await self._lifetime.written()
            await snapshot.discard()

        self._start_job(discard())

    def export(self) -> AsyncGenerator[bytes]:
        if self._paused is None:
            raise InvalidRequest("the sandbox is not paused; fetch its files as from any that runs")
        return self._paused.home_archive()

    def watch_idleness(self) -> None:
        if (after_s := self._lifetime.facts.pause_after_s) and self._idle_watch is None:
            self.barrier.left_at = time.monotonic()
            self._idle_watch = asyncio.create_task(self._pause_whenever_idle(after_s))

    async def release(self) -> None:
        """Once the sandbox has ended, and its jobs too."""
        if self._idle_watch:
            self._idle_watch.cancel()
        await self._kernel.discard()
        if self._paused:
            await self._lifetime.sync_end()
            await self._paused.discard()

    async def _let_waking_end(self) -> None:
        if self._waking:
            await asyncio.wait([self._waking])

    async def _replace_machine(self, snapshot: Snapshot, **changes: Any) -> None:
        """The old state is given up only once the new machine runs."""
        facts = self._lifetime.facts
        self._data.check_restorable(facts.shape.data, facts.tenant)
        shape, room = await self._lifetime.admit_machine()
        with room:
            starting = self._snapshots.start_from(snapshot, shape, facts.id, is_copy=False)
            new = await self._kernel.unless_ended(starting)
        changes |= {"shape": shape, "soft_limits": self._snapshots.backend.soft_limits}
        try:
            new.check_not_ended()
            await self._lifetime.move(new.machine, snapshot_id=None, **changes)
        except BaseException:
            await new.discard()
            raise
        paused, self._paused = self._paused, None
        self._woken.set()
        move_contexts(self._kernel, new)
        await self._kernel.move_to(new)
        self._lifetime.refresh()
        if paused:
            self.discard_soon(paused)

    async def _pause_whenever_idle(self, after_s: float) -> None:
        tried_at = 0.0
        while not self._kernel.failure:
            used_at = max(self._turn.released_at, self.barrier.left_at)
            if (left_s := used_at + after_s - time.monotonic()) > 0:
                await asyncio.sleep(left_s)
            elif self._paused or self._turn.locked() or self.barrier.is_in_use or used_at <= tried_at:
                await asyncio.sleep(after_s)
            else:
                await asyncio.wait([self._start_job(self._try_to_pause())])
                # After a failure, another try is pointless until something has run.
                tried_at = self._turn.released_at

    async def _try_to_pause(self) -> None:
        async with self._turn, self.floor.exclusive():
            try:
                if not self._lifetime.facts.is_awaiting_room:
                    await self.pause(accept_loss=False)
            except FirecellError as error:
                sandbox_id = self._lifetime.facts.id
                fields = {"sandbox": sandbox_id, "problem": error.code, "detail": str(error)}
                _log.warning("sandbox %s is idle, and stays running", sandbox_id, extra={"fields": fields})
