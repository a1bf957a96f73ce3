"""What the operator's hooks and masking make of the outcome of one of the API's cells."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from firecell._audit.admission import AFTER, BEFORE, Admission
from firecell._kernels.kernel import Kernel
from firecell._kernels.output import Output
from firecell._models.executions import CellError, Execution
from firecell._sandbox.cell_job import not_run

# Results are masked as they come. So is text, but a carriage return can put a secret together afterwards.
_MASKED_AT_THE_END = ("stdout", "stderr", "late_output", "error", "files", "processes", "network")


async def reviewed(case: Admission, output: Output, run: Callable[[], Awaitable[Execution]]) -> Execution:
    """A cell whose output is withheld has failed, so an atomic one is then undone."""
    if case.is_reviewed:
        output.detain()
    execution = case.with_earlier_effects(await run())
    if case.is_reviewed:
        # It is no part of this cell, so a hook may well not look at it.
        execution = replace(execution, late_output="")
    if masker := output.masker:
        execution = replace(execution, **{name: masker.within(getattr(execution, name)) for name in _MASKED_AT_THE_END})
    if denial := await case.review(execution):
        status = "error" if execution.status == "ok" else execution.status
        blank = not_run(execution.id, status, denial, execution.state_lost)
        return replace(blank, execution_count=execution.execution_count, usage=execution.usage, denied=AFTER)
    if case.is_reviewed:
        output.release(execution)
    return execution


def refused(cell_id: str, case: Admission, denial: CellError, kernel: Kernel, deaths_told: int) -> Execution:
    state_lost = kernel.deaths > deaths_told
    if not case.was_cancelled:
        return replace(not_run(cell_id, "error", denial, state_lost), denied=BEFORE)
    if kernel.failure:
        error = CellError(name="SandboxEnded", message=f"The cell was not run: the sandbox ended: {kernel.failure}")
        return not_run(cell_id, "died", error, state_lost)
    return not_run(cell_id, "interrupted", denial, state_lost)
