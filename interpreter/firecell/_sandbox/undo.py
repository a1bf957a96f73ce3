"""Checkpoints, atomic cells and their rollbacks. A mark in the same machine is tried first, and then a snapshot."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from firecell._agent.protocol import RolledBack
from firecell._audit.auditor import Auditor
from firecell._errors import FirecellError, SandboxFailed
from firecell._execution.record import Record
from firecell._kernels.context import Context
from firecell._kernels.instance import Instance
from firecell._models import losses
from firecell._models.checkpoints import Checkpoint, CheckpointRequest
from firecell._models.stored import EVERY_VARIABLE, UndoneRanges
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.services import Services
from firecell._sandbox.state import Trigger
from firecell._snapshots import marks
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.strategy import Purpose


class CellUndo(NamedTuple):
    """The ways back from an atomic cell. It has both if its mark may have to make way for the cell's memory."""

    mark: str | None
    snapshot: Snapshot | None


class UndoService:
    """The caller of each method has locked the whole sandbox."""

    def __init__(self, lifecycle: Lifecycle, auditor: Auditor, services: Services) -> None:
        self._lifecycle = lifecycle
        self._auditor = auditor
        self._services = services

    async def checkpoint(self, request: CheckpointRequest, position: int) -> Checkpoint:
        """Take a checkpoint. `position` is that of the next cell in the history."""
        lifecycle, checkpoints = self._lifecycle, self._services.checkpoints
        checkpoints.check_room()
        async with lifecycle.locks.barrier.closed(to_readers=False):
            snapshot = await lifecycle.take_snapshot(Purpose.KEEP, request.accept_loss)
            instance, main = await lifecycle.wake(), lifecycle.contexts.main
            try:
                # After an unreported death, a rollback must say that the variables are lost, as the snapshot does.
                if main.deaths <= main.deaths_reported:
                    await marks.mark_checkpoint(instance, snapshot.id, is_dispensable=not snapshot.losses)
                checkpoint = await checkpoints.add(snapshot, request.name, lifecycle.stored.value, position)
            except BaseException:
                marks.forget(instance, snapshot.id)
                await snapshot.discard()
                raise
        # The policy may have changed while it was being stored.
        checkpoints.narrow_network(checkpoint.sandbox_id, lifecycle.egress.policy.intersection)
        self._auditor.record("checkpoint", checkpoint=checkpoint.id)
        return checkpoint

    def forget_checkpoint(self, checkpoint_id: str) -> None:
        """Free a deleted checkpoint's mark. This needs no lock."""
        if self._lifecycle.instance:
            marks.forget(self._lifecycle.instance, checkpoint_id)

    async def roll_back(self, id_or_name: str, position: int) -> None:
        """Restore a checkpoint. The cells and the deaths since then no longer count."""
        lifecycle, checkpoints = self._lifecycle, self._services.checkpoints
        main = lifecycle.contexts.main
        saved, snapshot = checkpoints.use(checkpoints.find(lifecycle.stored.value.id, id_or_name).id)
        changes = {"undone": [*saved.undone, (saved.cells_ended, position)], "pause_problem": None}
        async with snapshot.in_use(), lifecycle.locks.barrier.closed(to_readers=True):
            if not await self._roll_back_to_mark(snapshot, changes):
                await lifecycle.roll_back(snapshot, may_refuse=True, rolling_back_to=None, **changes)
        main.deaths_undone = main.deaths
        main.mark_reported(main.deaths)
        self._auditor.record("rollback", checkpoint=saved.info.id)

    async def finish_rollback(self, position: int) -> None:
        """Finish a rollback in the middle of which an earlier gateway ended. Its files may be half restored."""
        if checkpoint_id := self._lifecycle.stored.value.rolling_back_to:
            try:
                await self.roll_back(checkpoint_id, position)
            except FirecellError as error:
                self._note_broken_rollback(error)

    @contextlib.asynccontextmanager
    async def before_cell(self, context: Context, record: Record, accept_loss: bool) -> AsyncIterator[CellUndo]:
        """Keep a way back from an atomic cell, or open the one that an earlier gateway kept."""
        lifecycle, snapshots = self._lifecycle, self._services.snapshots
        # An upload that was answered meanwhile would be undone with the cell.
        async with lifecycle.locks.barrier.closed(to_readers=False):
            instance, has_mark, snapshot = context.kernel.instance, record.has_mark, None
            try:
                if record.is_undoable:
                    snapshot = snapshots.of_atomic_cell(record.undo) if record.undo else None
                else:
                    snapshots.check_undoable(context, accept_loss)
                    marked = await marks.mark_cell(context.kernel, record.id) if context.language == "python" else None
                    if not (has_mark := marked is not None and marked.is_made):
                        snapshot = await lifecycle.take_snapshot(Purpose.UNDO, accept_loss)
                        if marked is not None:
                            has_mark = await marks.mark_cell_beside(snapshot, context.kernel, record.id)
                yield CellUndo(record.id if has_mark else None, snapshot)
            finally:
                if has_mark:
                    lifecycle.jobs.start(self._forget_once_stored(instance, record.id))
                if snapshot:
                    lifecycle.discard_soon(snapshot)

    async def roll_back_cell(self, context: Context, undo: CellUndo, undone: UndoneRanges) -> list[str]:
        """Undo an atomic cell, and return what that has lost or ended."""
        lifecycle = self._lifecycle
        async with lifecycle.locks.barrier.closed(to_readers=True, may_refuse=False):
            if mark := undo.mark:
                try:
                    with lifecycle.state.during(Trigger.RESTORE):
                        outcome = await marks.roll_back_cell(context.kernel, mark)
                    lifecycle.stored.amend(undone=undone)
                    return _phrases(outcome)
                except SandboxFailed:
                    if undo.snapshot is None:
                        raise
            assert undo.snapshot
            await lifecycle.roll_back(undo.snapshot, may_refuse=False, undone=undone)
        return []

    async def _roll_back_to_mark(self, snapshot: Snapshot, changes: dict[str, Any]) -> bool:
        """Roll back within the machine. Return False if it has no mark of this checkpoint, or that has failed."""
        lifecycle, stored = self._lifecycle, self._lifecycle.stored
        await lifecycle.let_waking_end()
        if lifecycle.is_frozen:
            await lifecycle.wake(is_asked_to=True)
        if (instance := lifecycle.instance) is None or not marks.has_marks(instance):
            return False
        self._services.data.check_restorable(stored.value.shape.data, stored.value.tenant)
        contexts, unfinished = (await snapshot.checked_manifest()).contexts, stored.value.rolling_back_to
        stored.amend(rolling_back_to=snapshot.id)
        await stored.written()
        try:
            with lifecycle.state.during(Trigger.RESTORE):
                outcome = await marks.roll_back_checkpoint(instance, snapshot.id, contexts)
        except marks.MarkGone:
            stored.amend(rolling_back_to=unfinished)
            return False
        except SandboxFailed as error:
            self._note_broken_rollback(error)
            return False
        lifecycle.contexts.bind(instance)
        # Only Python's kernels are frozen.
        lost = [f"{one.id}:{EVERY_VARIABLE}" for one in contexts if one.id not in outcome.revived]
        lost = [name for name in lost if name in snapshot.lost]
        named = losses.merged(map(losses.phrase_for, lost), map(self._services.snapshots.mask, _phrases(outcome)))
        stored.amend(rolling_back_to=None, lost=lost, losses=named, **losses.to_report(stored.value, named), **changes)
        await stored.written()
        return True

    def _note_broken_rollback(self, error: FirecellError) -> None:
        stored = self._lifecycle.stored
        broken = self._services.snapshots.mask(f"perhaps some files (a rollback was not completed: {error})")
        stored.amend(rolling_back_to=None, **losses.to_report(stored.value, [broken]))

    async def _forget_once_stored(self, instance: Instance, mark: str) -> None:
        await self._lifecycle.stored.written()
        marks.forget(instance, mark)


def _phrases(outcome: RolledBack) -> list[str]:
    return [*outcome.losses, *(phrase + losses.STARTED_LATER for phrase in outcome.ended)]
