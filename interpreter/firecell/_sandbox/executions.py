"""Run one of the API's cells, from its turn to its Execution, and keep count of those that were undone."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import KW_ONLY, dataclass

from firecell._audit.admission import Admission
from firecell._audit.auditor import Auditor
from firecell._errors import FirecellError
from firecell._execution.effects import Observer
from firecell._execution.history import History
from firecell._execution.limits_hit import limits_in
from firecell._execution.pipeline import refused, reviewed
from firecell._execution.record import Record
from firecell._jupyter.scheduler import RequestScheduler
from firecell._kernels.cell import Cell
from firecell._kernels.context import ContextKernel, check_can_start
from firecell._kernels.kernel import Kernel
from firecell._models.contexts import DEFAULT_CONTEXT, HOME
from firecell._models.executions import CellError, Execution, ExecutionRequest, Status, Usage
from firecell._models.stored import StoredCheckpoint, UndoneRanges
from firecell._sandbox.cell_job import INTERRUPTED_EARLY, not_run, run_atomically
from firecell._sandbox.contexts import Contexts
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.locks import ExecutionLock
from firecell._sandbox.stored_state import Lifetime
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Snapshots
from firecell._util import tracing


@dataclass
class Runner:
    _kernel: Kernel
    _turn: ExecutionLock
    _visits: RequestScheduler
    _history: History
    _lifetime: Lifetime
    _continuity: Lifecycle
    _snapshots: Snapshots
    _overseer: Auditor
    _observer: Observer
    _deaths_undone: int = 0

    async def execute_in_turn(
        self, cell: Cell, case: Admission, record: Record, request: ExecutionRequest, deaths_told: int
    ) -> Execution:
        async with self._turn:
            with tracing.span("firecell.execution", case.span_attributes()) as span:
                execution = await self._oversee(cell, case, record, request, max(deaths_told, self._deaths_undone))
                status = case.close(execution.status, execution.error, rolled_back=execution.rolled_back)
                span.set({"firecell.status": status})
            record.deaths_after = self._kernel.deaths
            # A clean `exit()` is no error here, and is one in Jupyter.
            record.exited = execution.exited
            record.raised = record.exited or execution.error is not None
            record.end(execution, self._history.output)
            self._lifetime.refresh()
        return execution

    async def roll_back(self, saved: StoredCheckpoint, snapshot: Snapshot) -> None:
        """The caller holds the turn. Cells since the checkpoint no longer count, and nor do deaths."""
        undone = [*saved.undone, (saved.cells_ended, self.cells_ended())]
        lost = saved.info.lost_variables
        await self._continuity.roll_back(snapshot, may_refuse=True, undone=undone, lost=lost, pause_problem=None)
        self._deaths_undone = self._kernel.deaths
        self._lifetime.note_told(self._kernel.deaths)

    def cells_ended(self) -> int:
        """The place in the history of the first kernel's next cell."""
        records = self._history.all()
        unfinished = (one.number for one in records if not one.has_ended and one.context == DEFAULT_CONTEXT)
        return next(unfinished, self._history.forgotten + len(records))

    def beside(self, kernel: ContextKernel, contexts: Contexts) -> "FurtherRunner":
        shared = (self._visits, self._history, self._lifetime, self._continuity, self._snapshots, self._overseer)
        observer = self._observer.beside(kernel)
        return FurtherRunner(
            kernel, contexts.turn_of(kernel), *shared, observer, _contexts=contexts, _first_turn=self._turn
        )

    def _undone_with(self, record: Record) -> UndoneRanges:
        return [
            *(span for span in self._lifetime.facts.undone if span[1] > self._history.forgotten),
            (record.number, record.number + 1),
        ]

    async def _oversee(
        self, cell: Cell, case: Admission, record: Record, request: ExecutionRequest, deaths_told: int
    ) -> Execution:
        # One that an earlier gateway began has been admitted.
        is_new = record.status == "waiting"
        denial = await case.ask_hooks() if is_new else None
        if is_new:
            record.deaths_before = self._kernel.deaths
        record.begin(self._history.output)
        if is_new and (denial := denial or await case.record_start()):
            with contextlib.suppress(FirecellError):
                self._lifetime.amend(undone=self._undone_with(record))
            return refused(cell.id, case, denial, self._kernel, deaths_told)
        return await self._attempt(cell, case, record, request, deaths_told)

    async def _attempt(
        self, cell: Cell, case: Admission, record: Record, request: ExecutionRequest, deaths_told: int
    ) -> Execution:
        """A cell that has been queued always gets an Execution, even if it cannot be run."""
        kernel, run = self._kernel, functools.partial(self._execute, cell, request, deaths_told)
        execute = functools.partial(reviewed, case, cell.output, run)
        try:
            interrupts, is_atomic = kernel.interrupts_asked, bool(request.atomic or record.undo)
            async with self._footing(request, is_atomic):
                if kernel.interrupts_asked != interrupts and not record.undo:
                    return not_run(cell.id, "interrupted", INTERRUPTED_EARLY, kernel.deaths > deaths_told)
                if not is_atomic:
                    return await execute()
                undone = self._undone_with(record)
                earlier = self._snapshots.of_undo(record.undo) if record.undo else None
                return await run_atomically(
                    kernel, self._continuity, record, earlier, execute, request.accept_loss, undone, deaths_told
                )
        except FirecellError as error:
            with contextlib.suppress(FirecellError):
                self._lifetime.amend(undone=self._undone_with(record))
            name = "SandboxEnded" if kernel.failure else type(error).__name__
            cause = CellError(name=name, message=f"The cell was not run: {error}")
            return not_run(cell.id, "died" if kernel.failure else "error", cause, kernel.deaths > deaths_told)

    @contextlib.asynccontextmanager
    async def _footing(self, request: ExecutionRequest, is_atomic: bool) -> AsyncIterator[None]:
        """What a cell needs besides its turn. An atomic one may undo the whole sandbox, so it runs alone."""
        async with self._continuity.floor.exclusive() if is_atomic else contextlib.nullcontext():
            await self._continuity.wake()
            await self._overlook_clients_work()
            if request.env:
                # An earlier firecell's kernel would pass over the variables in silence.
                await check_can_start(self._kernel.machine, "python", HOME)
            yield

    async def _overlook_clients_work(self) -> None:
        """The files and the memory that Jupyter clients have used are not the next cell's doing."""
        if self._visits.has_run_code:
            self._visits.has_run_code = False
            self._observer.begin()
            effects = await self._observer.end()
            if effects.files or effects.processes or effects.network:
                self._overseer.record_entry(
                    "background", files=effects.files, processes=effects.processes, network=effects.network
                )

    def _limits_hit(
        self, status: Status, error: CellError | None, usage: Usage, timeout_s: float, reported: Iterable[str]
    ) -> dict[str, int | float]:
        kernel, shape = self._kernel, self._lifetime.facts.shape
        seen = {"memory_mb": kernel.has_hit_memory_limit(), "output_mb": kernel.ration.is_spent}
        names = {*reported, *limits_in(shape, error, usage), *filter(seen.get, seen)}
        hit = {name: getattr(shape, name) for name in sorted(names)}
        if status == "timeout":
            hit["timeout"] = timeout_s
        return hit | self._lifetime.expired_by if status == "died" else hit

    async def _execute(self, cell: Cell, request: ExecutionRequest, deaths_told: int) -> Execution:
        await self._observer.pass_over_others()
        started = time.perf_counter()
        self._observer.begin()
        self._kernel.count_memory_kills()
        timeout_s = self._lifetime.limits.timeout_for(request.timeout)
        more = {"firecell_env": request.env} if request.env else {}
        # Its record is in the store before it is sent, so that no crash can make a retry run it twice.
        status, error = await self._kernel.execute(cell, request.code, timeout_s, self._lifetime.written, **more)
        cell.output.flush()
        wall_ms = (time.perf_counter() - started + cell.missed_s) * 1000
        effects = await self._observer.end()
        usage = Usage(
            wall_ms=round(wall_ms, 1), cpu_ms=round(effects.cpu_ms, 1), peak_memory_bytes=effects.peak_memory_bytes
        )
        has_ended_sandbox = status == "died" and self._kernel.failure is not None
        return Execution(
            id=cell.id,
            execution_count=cell.execution_count,
            status=status,
            stdout=cell.output.text("stdout"),
            stderr=cell.output.text("stderr"),
            late_output=cell.late_output,
            truncated=cell.output.truncated or (effects.truncated and not has_ended_sandbox),
            state_lost=self._kernel.deaths > deaths_told,
            error=error,
            results=cell.output.results(),
            files=effects.files,
            network=effects.network,
            processes=effects.processes,
            processes_omitted=effects.processes_omitted,
            usage=usage,
            limits_hit=self._limits_hit(status, error, usage, timeout_s, effects.limits_hit),
            exited=bool(cell.error and cell.error.name == "SystemExit"),
        )


@dataclass
class FurtherRunner(Runner):
    """For a further context, whose cells run beside those of the others."""

    _kernel: ContextKernel
    _: KW_ONLY
    _contexts: Contexts
    _first_turn: ExecutionLock

    @contextlib.asynccontextmanager
    async def _footing(self, request: ExecutionRequest, is_atomic: bool) -> AsyncIterator[None]:
        continuity = self._continuity
        async with contextlib.AsyncExitStack() as held:
            for part in (self._first_turn, continuity.floor.exclusive()) if is_atomic else (continuity.floor.shared(),):
                await held.enter_async_context(part)
            # Passing the gate keeps the sandbox from counting as idle. An atomic cell closes it instead.
            await (continuity.wake() if is_atomic else held.enter_async_context(continuity.awake()))
            await self._contexts.make_ready(self._kernel)
            yield
