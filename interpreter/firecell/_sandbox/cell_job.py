"""The API's side of the execution pipeline: wake the sandbox, send a cell, and roll an atomic one back if it fails."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from firecell._audit.admission import BEFORE, Admission
from firecell._audit.masking import Masker
from firecell._errors import FirecellError, SandboxFailed, ended_error
from firecell._execution.history import History
from firecell._execution.pipeline import NotRun, Pipeline, empty_execution
from firecell._execution.record import Record
from firecell._execution.recovery import OUTCOME_UNKNOWN, RecoveredCells
from firecell._kernels.cell import Cell
from firecell._kernels.context import Context
from firecell._kernels.kernel import RESTARTED, STATE_LOST, VARIABLES_KEPT, Kernel, Outcome
from firecell._kernels.late_output import LateOutput
from firecell._models.executions import CellError, Execution, ExecutionRequest, Result, Status, Usage
from firecell._models.stored import UndoneRanges
from firecell._models.tables import without_handles
from firecell._sandbox.contexts import ContextService
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.services import Services
from firecell._sandbox.undo import CellUndo, UndoService

_INTERRUPTED_EARLY = CellError(name="KeyboardInterrupt", message="The cell was interrupted before it began.")
_COPY_COUNTS = "Until an atomic cell ends, the memory that it frees or overwrites is still held."
_REMOVED = CellError(name="ContextRemoved", message="The context was removed.")


@dataclass(frozen=True)
class CellDependencies:
    """What the API's cells need of their sandbox."""

    lifecycle: Lifecycle
    contexts: ContextService
    pipeline: Pipeline
    history: History
    services: Services
    undo: UndoService
    # By the id of the context.
    recovered: dict[str, RecoveredCells] = field(default_factory=dict)


class CellJob:
    """One of the API's cells. Once it has been queued it always gets an Execution, even if it cannot be run."""

    is_cell = True

    def __init__(
        self, sandbox: CellDependencies, record: Record, request: ExecutionRequest, cell: Cell, admission: Admission
    ) -> None:
        self.record = record
        self.admission = admission
        self.context: Context = sandbox.contexts.for_cell(record.context)
        self.is_admitted = record.status != "waiting"
        self.masker: Masker | None = cell.output.masker
        self._sandbox = sandbox
        self._lifecycle = sandbox.lifecycle
        self._request = request
        self._cell = cell
        self._timeout_s = sandbox.services.config.limits.timeout_for(request.timeout)
        # Taken as it is queued, so that every cell that was waiting reports a death, and not only the first.
        self._deaths_reported = self.context.deaths_reported
        self._outcome = Outcome("ok", None)
        self._late_output = ""
        self._undo: CellUndo | None = None
        self._deaths_at_snapshot = 0

    def begin(self) -> None:
        if not self.is_admitted:
            self.record.deaths_before = self.context.deaths
        self.record.begin(self._sandbox.history.output)

    @contextlib.asynccontextmanager
    async def prepare(self, denial: CellError | None) -> AsyncIterator[Kernel]:
        if denial:
            raise self._refuse(denial)
        interrupts, is_atomic = self.context.interrupts, bool(self._request.atomic or self.record.is_undoable)
        try:
            # An atomic cell may undo the whole sandbox, so it runs alone.
            async with self._lifecycle.locks.instance(self.context, is_exclusive=is_atomic):
                kernel = await self._sandbox.contexts.kernel_of(self.context)
                await self._audit_clients_effects(kernel)
                self._check_not_interrupted(interrupts)
                async with self._undoable(interrupts) if is_atomic else contextlib.nullcontext():
                    await self._sandbox.pipeline.observer.flush(kernel)
                    yield kernel
        except FirecellError as error:
            raise self._cannot_run(error) from None

    async def run(self) -> None:
        context, cell, request = self.context, self._cell, self._request
        kernel, recovered = context.kernel, self._sandbox.recovered.get(context.id)
        if self.admission.is_reviewed:
            cell.output.hold()
        kernel.count_memory_kills()
        if recovered and recovered.may_have_run(cell):
            self._outcome = OUTCOME_UNKNOWN
            return
        self._late_output, context.late_output = context.late_output.text(), LateOutput(self.masker)
        if recovered and recovered.was_last(cell):
            self._outcome = await kernel.resume_cell(cell, self._timeout_s, recovered.recall)
        else:
            self._outcome = await kernel.execute(cell, request.code, self._timeout_s, request.env, self._before_send)
        if context.is_being_removed and not cell.is_finished:
            self._outcome = Outcome("interrupted", _REMOVED)
        cell.output.flush()

    def result(self) -> tuple[Execution, list[object]]:
        cell, (status, error) = self._cell, self._outcome
        limits = {"timeout": {"timeout": self._timeout_s}, "died": self._lifecycle.expired_by}
        return Execution(
            id=cell.id,
            execution_count=cell.execution_count,
            status=status,
            stdout=cell.output.text("stdout"),
            stderr=cell.output.text("stderr"),
            late_output=self._late_output,
            truncated=cell.output.truncated,
            state_lost=self.has_lost_state(),
            error=error,
            results=cell.output.results(),
            order=cell.output.order(),
            files=[],
            usage=Usage(wall_ms=cell.missed_s * 1000, cpu_ms=0, peak_memory_bytes=0),
            limits_hit=limits.get(status, {}),
            exited=bool(cell.error and cell.error.name == "SystemExit"),
        ), []

    async def finish(self, execution: Execution) -> Execution:
        if self.admission.is_reviewed and not execution.denied:
            self._cell.output.release(execution)
        if self._undo and execution.status != "ok" and self._lifecycle.state.end_reason is None:
            return await self._roll_back(self._undo, execution)
        return execution

    async def _before_send(self) -> None:
        # Its record is in the store before it is sent, so that no crash can make a retry run it twice.
        await self._lifecycle.stored.written()
        if self.context.is_being_removed:
            raise SandboxFailed(_REMOVED.message)

    async def _audit_clients_effects(self, kernel: Kernel) -> None:
        """Record what Jupyter clients have done since the last cell, which is not this cell's doing."""
        if self.context.has_unobserved_effects:
            self.context.has_unobserved_effects = False
            observer = self._sandbox.pipeline.observer
            with observer.watching(kernel) as watch:
                effects = await observer.collect(watch)
            if effects.files or effects.processes or effects.network:
                self._sandbox.pipeline.auditor.record_entry(
                    "background", files=effects.files, processes=effects.processes, network=effects.network
                )

    @contextlib.asynccontextmanager
    async def _undoable(self, interrupts: int) -> AsyncIterator[None]:
        record = self.record
        async with self._sandbox.undo.before_cell(self.context, record, self._request.accept_loss) as undo:
            self._check_not_interrupted(interrupts)
            self._undo = undo
            self._deaths_at_snapshot = record.deaths_before if record.is_undoable else self.context.deaths
            record.set_undo(undo.mark is not None, undo.snapshot.for_atomic_cell() if undo.snapshot else None)
            yield

    async def _roll_back(self, undo: CellUndo, execution: Execution) -> Execution:
        assert execution.error
        message, was_restarted = execution.error.message, execution.error.name == RESTARTED.name
        try:
            losses = await self._sandbox.undo.roll_back_cell(self.context, undo, self._undone())
            if was_restarted:
                # The restart is still wanted, over the files as they were.
                await self.context.kernel.kill()
        except FirecellError as error:
            message = f"{message}\nIt was not rolled back: {error}"
            return replace(execution, error=replace(execution.error, message=message))
        if not was_restarted:
            self.context.deaths = self._deaths_at_snapshot
            if execution.status in ("died", "timeout"):
                message = message.replace(STATE_LOST, "").replace(VARIABLES_KEPT, "").strip()
            if undo.snapshot is None and execution.error.name == "OutOfMemory":
                message = f"{message} {_COPY_COUNTS}"
        return replace(
            execution,
            rolled_back=True,
            processes=[replace(process, is_running=False) for process in execution.processes],
            state_lost=self.has_lost_state(),
            losses=losses,
            error=replace(execution.error, message=message),
            results=[_without_handle(result) for result in execution.results],
            files=[],
        )

    def _check_not_interrupted(self, interrupts: int) -> None:
        if self.context.interrupts != interrupts and not self.record.is_undoable:
            raise NotRun(self._empty("interrupted", _INTERRUPTED_EARLY))

    def _refuse(self, denial: CellError) -> NotRun:
        if self.admission.was_cancelled and (reason := self._lifecycle.state.end_reason):
            return self._cannot_run(ended_error(reason))
        self._mark_undone()
        if self.admission.was_cancelled:
            return NotRun(self._empty("interrupted", denial))
        return NotRun(replace(self._empty("error", denial), denied=BEFORE))

    def _cannot_run(self, cause: FirecellError) -> NotRun:
        self._mark_undone()
        has_ended = self._lifecycle.state.end_reason is not None
        name = "SandboxEnded" if has_ended else type(cause).__name__
        error = CellError(name=name, message=f"The cell was not run: {cause}")
        return NotRun(self._empty("died" if has_ended else "error", error))

    def _mark_undone(self) -> None:
        """Keep a cell that never ran from running in an exported notebook."""
        with contextlib.suppress(FirecellError):
            self._lifecycle.stored.amend(undone=self._undone())

    def _undone(self) -> UndoneRanges:
        kept = [span for span in self._lifecycle.stored.value.undone if span[1] > self._sandbox.history.forgotten]
        return [*kept, (self.record.number, self.record.number + 1)]

    def _empty(self, status: Status, error: CellError) -> Execution:
        return empty_execution(self._cell.id, status, error, self.has_lost_state())

    def has_lost_state(self) -> bool:
        return self.context.deaths > max(self._deaths_reported, self.context.deaths_undone)


def _without_handle(result: Result) -> Result:
    return replace(result, table=without_handles(result.table)) if result.table else result
