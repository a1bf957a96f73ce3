"""A cell that succeeds, or else leaves variables and files as they were."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from firecell._errors import FirecellError
from firecell._execution.record import Record
from firecell._kernels.kernel import STATE_LOST, VARIABLES_KEPT, Kernel
from firecell._models.executions import CellError, Execution, Result, Status, Usage
from firecell._models.stored import UndoneRanges
from firecell._sandbox.lifecycle import Lifecycle
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Purpose

INTERRUPTED_EARLY = CellError(name="KeyboardInterrupt", message="The cell was interrupted before it began.")


async def run_atomically(
    kernel: Kernel,
    continuity: Lifecycle,
    record: Record,
    earlier: Snapshot | None,
    execute: Callable[[], Awaitable[Execution]],
    accept_loss: bool,
    undone: UndoneRanges,
    deaths_told: int,
) -> Execution:
    """`undone` is what the sandbox's facts will say after a rollback. Raises only if the cell has not run.

    `earlier` is the snapshot that another gateway took, if that began the cell.
    """
    interrupts = kernel.interrupts_asked
    # An upload that was answered meanwhile would be undone with the cell.
    async with continuity.barrier.closed(to_readers=False):
        snapshot = earlier or await continuity.take(Purpose.UNDOING, accept_loss)
        try:
            if kernel.interrupts_asked != interrupts and not earlier:
                return not_run(record.id, "interrupted", INTERRUPTED_EARLY, kernel.deaths > deaths_told)
            deaths = record.deaths_before if earlier else kernel.deaths
            record.note_undo(snapshot.as_undo())
            execution = await execute()
            if execution.status == "ok" or kernel.failure:
                return execution
            return await undo(kernel, continuity, snapshot, execution, deaths, deaths_told, undone)
        finally:
            continuity.discard_soon(snapshot)


async def undo(
    kernel: Kernel,
    continuity: Lifecycle,
    snapshot: Snapshot,
    execution: Execution,
    deaths_before: int,
    deaths_told: int,
    undone: UndoneRanges,
) -> Execution:
    assert execution.error
    message = execution.error.message
    was_restarted = execution.error.name == "KernelRestarted"
    try:
        await continuity.roll_back(snapshot, may_refuse=False, undone=undone, lost=snapshot.lost)
        if was_restarted:
            # The restart is still wanted, over the files as they were.
            await kernel.kill()
    except FirecellError as error:
        return replace(execution, error=replace(execution.error, message=f"{message}\nIt was not rolled back: {error}"))
    if not was_restarted:
        kernel.deaths = deaths_before
        if execution.status in ("died", "timeout"):
            message = message.replace(STATE_LOST, "").replace(VARIABLES_KEPT, "").strip()
    return replace(
        execution,
        rolled_back=True,
        state_lost=kernel.deaths > deaths_told or bool(snapshot.lost),
        error=replace(execution.error, message=message),
        results=[_without_handle(result) for result in execution.results],
        files=[],
    )


def not_run(cell_id: str, status: Status, error: CellError, state_lost: bool) -> Execution:
    return Execution(
        id=cell_id,
        execution_count=None,
        status=status,
        stdout="",
        stderr="",
        truncated=False,
        state_lost=state_lost,
        error=error,
        results=[],
        files=[],
        usage=Usage(wall_ms=0, cpu_ms=0, peak_memory_bytes=0),
    )


def _without_handle(result: Result) -> Result:
    return replace(result, table=replace(result.table, handle=None)) if result.table else result
