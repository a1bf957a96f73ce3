"""Find out what became of the cells that an earlier gateway left unfinished, so that none runs twice."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from firecell._agent.relay import Recall
from firecell._execution.record import Record
from firecell._kernels.cell import Cell
from firecell._kernels.context import Context
from firecell._kernels.kernel import NOT_STARTED, Outcome
from firecell._models.executions import CellError

OUTCOME_UNKNOWN = Outcome(
    "interrupted",
    CellError(
        name="GatewayRestarted",
        message="The gateway ended during this cell, and the next could not learn how far it got. "
        "It was not run again.",
    ),
)


@dataclass
class RecoveredCells:
    """What a context's agent remembers. It is empty for a context that this process made."""

    recall: Recall = field(default_factory=Recall)
    unknown_ids: set[str] = field(default_factory=set)

    def was_last(self, cell: Cell) -> bool:
        """Whether it is the last cell that the agent was given, whose messages it can replay."""
        return cell.id == self.recall.cell_id

    def may_have_run(self, cell: Cell) -> bool:
        """Whether it may have begun, with no record of its outcome."""
        # A retry is queued as a new cell if the store never had the first try.
        is_retry = cell.key_digest in self.recall.keys and not self.was_last(cell)
        return is_retry or cell.id in self.unknown_ids


async def recover_cells(
    context: Context, was_main_dead: bool, unfinished: Sequence[Record], ended_ids: Collection[str]
) -> RecoveredCells:
    """Compare the agent's memory with the records of one context."""
    recall = await _reconcile_kernel(context, was_main_dead) if context.current_kernel else Recall()
    last, ids = recall.cell_id, [record.id for record in unfinished]
    unknown = set()
    # A full disk can have left the store behind the agent, by any number of cells.
    if last in ids:
        unknown = set(ids[: ids.index(last)])
    elif last is not None and last not in ended_ids:
        unknown = set(ids)
    # The rollback of an atomic cell leaves an agent that has never heard of it.
    unknown.update(one.id for one in unfinished if one.id != last and (one.is_undoable or not one.request()))
    return RecoveredCells(recall, unknown)


async def _reconcile_kernel(context: Context, was_main_dead: bool) -> Recall:
    """Make the host agree with the agent. The last gateway may have ended between storing a start and asking for it."""
    kernel, deaths = context.kernel, context.deaths
    was_dead = was_main_dead if kernel.is_main else not kernel.origin.is_up
    if kernel.death is NOT_STARTED:
        # The agent now reports a death again, if there was one.
        kernel.death = None
    recall = await kernel.relay.recall()
    if was_dead:
        context.deaths = deaths
    if kernel.is_main:
        if was_dead and kernel.is_up:
            kernel.send_environment(kernel.instance.environment)
    elif was_dead:
        kernel.death = kernel.death or NOT_STARTED
    elif not kernel.death:
        await kernel.relay.start_kernel()
    return recall
