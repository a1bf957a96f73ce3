"""Take a sandbox's checkpoints, and roll it back to one."""

from firecell._audit.auditor import Auditor
from firecell._models.checkpoints import Checkpoint, CheckpointRequest
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.services import Services
from firecell._snapshots.strategy import Purpose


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
        snapshot = await lifecycle.take_snapshot(Purpose.KEEP, request.accept_loss)
        try:
            checkpoint = await checkpoints.add(snapshot, request.name, lifecycle.stored.value, position)
        except BaseException:
            await snapshot.discard()
            raise
        # The policy may have changed while it was being stored.
        checkpoints.narrow_network(checkpoint.sandbox_id, lifecycle.egress.policy.intersection)
        self._auditor.record("checkpoint", checkpoint=checkpoint.id)
        return checkpoint

    async def roll_back(self, id_or_name: str, position: int) -> None:
        """Restore a checkpoint. The cells and the deaths since then no longer count."""
        lifecycle, checkpoints = self._lifecycle, self._services.checkpoints
        main = lifecycle.contexts.main
        saved, snapshot = checkpoints.use(checkpoints.find(lifecycle.stored.value.id, id_or_name).id)
        undone, lost = [*saved.undone, (saved.cells_ended, position)], saved.info.lost_variables
        await lifecycle.roll_back(snapshot, may_refuse=True, undone=undone, lost=lost, pause_problem=None)
        main.deaths_undone = main.deaths
        main.mark_reported(main.deaths)
        self._auditor.record("rollback", checkpoint=saved.info.id)
