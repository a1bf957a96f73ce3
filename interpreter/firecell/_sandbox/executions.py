"""The API's cells in one sandbox: queue them, and deliver their outcomes from their records."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable

from firecell._audit.admission import Admission
from firecell._errors import ContextNotFound, ExecutionNotFound
from firecell._execution.event_buffer import EventBuffer
from firecell._execution.history import History
from firecell._execution.notebook import notebook_chunks
from firecell._execution.pipeline import Pipeline, empty_execution
from firecell._execution.record import Progress, Record, StoredRecord
from firecell._execution.recovery import recover_cells
from firecell._kernels.cell import Cell
from firecell._kernels.context import Context
from firecell._models.audit import Submission
from firecell._models.contexts import MAIN_CONTEXT
from firecell._models.executions import (
    CellError,
    EndEvent,
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    StreamName,
)
from firecell._models.parsing import checked_idempotency_key
from firecell._sandbox.cell_job import CellDependencies, CellJob
from firecell._sandbox.contexts import ContextService
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.loss_reports import LossReports
from firecell._sandbox.services import Services
from firecell._sandbox.undo import UndoService

_EXPIRED_ALONE = CellError(
    name="SandboxExpired",
    message="The ttl ran out while no gateway was running, and the cell's outcome is lost. Only files were kept.",
)


class ExecutionService:
    """`submit`, `run` and `stream` each queue a cell, unless one was sent with the same idempotency key before."""

    def __init__(
        self, lifecycle: Lifecycle, contexts: ContextService, pipeline: Pipeline, undo: UndoService, services: Services
    ) -> None:
        self._lifecycle = lifecycle
        self._contexts = contexts
        self._pipeline = pipeline
        self._auditor = pipeline.auditor
        self._services = services
        self.losses = LossReports(lifecycle.stored, services.audit)
        self._history = History(services.histories, lifecycle.stored.value.id)
        self._undo = undo
        self._dependencies = CellDependencies(lifecycle, contexts, pipeline, self._history, services, undo)
        # The wait for a cell that a Jupyter client of an earlier gateway sent.
        self._earlier_client: asyncio.Task[None] | None = None

    def submit(self, request: ExecutionRequest, key: str | None = None) -> ExecutionInfo:
        return (self._find_by_key(request, key) or self._queue(request, key)).info()

    async def run(self, request: ExecutionRequest, key: str | None = None) -> Execution:
        return await self._deliver(self._find_by_key(request, key) or self._queue(request, key))

    def stream(self, request: ExecutionRequest, key: str | None = None) -> tuple[str, AsyncIterator[Event]]:
        """Return the execution's id, and its events."""
        if record := self._find_by_key(request, key):
            return record.id, self.follow(record.id)
        # The first reader has a buffer of its own, so that neither a record's cap nor a full disk costs it anything.
        record = self._queue(request, key, buffer := EventBuffer())
        assert record.progress
        return record.id, self._deliver_events(record, buffer.events(record.progress.job))

    def all(self) -> list[ExecutionInfo]:
        held = self._auditor.held()
        return [record.info(record.id in held) for record in self._history.all()]

    def unfinished(self, execution_id: str) -> ExecutionInfo | None:
        record = self._history.get(execution_id)
        return record.info(record.id in self._auditor.held()) if record.progress else None

    async def outcome(self, execution_id: str) -> Execution:
        return await self._deliver(self._history.get(execution_id))

    def follow(self, execution_id: str, skip: int = 0) -> AsyncIterator[Event]:
        record = self._history.get(execution_id)
        return self._deliver_events(record, record.events(skip))

    def output(self, execution_id: str, stream: StreamName) -> AsyncGenerator[bytes]:
        return self._history.get(execution_id).text(stream)

    def notebook(self) -> AsyncGenerator[bytes]:
        ended = [record for record in self._history.all() if not record.progress]
        return notebook_chunks(ended, self._history.forgotten, self._lifecycle.stored.value.undone)

    def withdraw(self, execution_id: str) -> None:
        """Interrupt this cell if it runs, and keep it from running if it waits. No other is touched."""
        with contextlib.suppress(ExecutionNotFound, ContextNotFound):
            if (record := self._history.get(execution_id)).status == "waiting":
                self._auditor.withdraw(execution_id)
            elif record.status == "running":
                self._contexts.interrupt(record.context)

    def has_unfinished(self, context_id: str | None = None) -> bool:
        """Whether a cell runs or waits in this context, or in any."""
        if self._earlier_client and not self._earlier_client.done() and context_id in (None, MAIN_CONTEXT):
            return True
        return any(context_id in (None, record.context) for record in self._unfinished())

    def next_position(self) -> int:
        """Return the place in the history of the main context's next cell."""
        waiting = (record.number for record in self._unfinished() if record.context == MAIN_CONTEXT)
        return next(waiting, self._history.forgotten + len(self._history.all()))

    def load(self, records: Iterable[tuple[int, StoredRecord]]) -> None:
        self._history.recover(records)

    async def abandon_unfinished(self) -> None:
        """End the cells of a sandbox whose machine expired while no gateway ran."""
        for record in self._unfinished():
            admission = await self._reopen_admission(record)
            admission.close("interrupted", _EXPIRED_ALONE)
            record.end(empty_execution(record.id, "interrupted", _EXPIRED_ALONE, state_lost=True), self._history.output)
            self._history.note_ended(record)

    async def recover(self, was_main_dead: bool) -> None:
        """Queue again the cells that an earlier gateway left unfinished. Each learns whether it has run already."""
        lifecycle, unfinished = self._lifecycle, self._unfinished()
        admissions = [await self._reopen_admission(record) for record in unfinished]
        ended_ids = {record.id for record in self._history.all() if record.has_ended}
        for context in lifecycle.contexts.listed():
            own = [record for record in unfinished if record.context == context.id]
            recovered = await recover_cells(context, was_main_dead, own, ended_ids)
            self._dependencies.recovered[context.id] = recovered
        lifecycle.stored.refresh()
        if lifecycle.stored.value.rolling_back_to:
            async with lifecycle.exclusive():
                await self._undo.finish_rollback(self.next_position())
        if self._dependencies.recovered[MAIN_CONTEXT].recall.is_busy_for_client:
            self._earlier_client = lifecycle.jobs.start(self._wait_for_client(lifecycle.contexts.main))
        for record, admission in zip(unfinished, admissions, strict=True):
            self._start(record, record.request() or ExecutionRequest(code=""), admission, None)

    async def close(self) -> None:
        """Drop the records, once every job has ended."""
        # The jobs' callbacks still use the history.
        await asyncio.sleep(0)
        self._history.close()

    def _find_by_key(self, request: ExecutionRequest, key: str | None) -> Record | None:
        return self._history.find_by_key(request, checked_idempotency_key(key))

    def _queue(self, request: ExecutionRequest, key: str | None, buffer: EventBuffer | None = None) -> Record:
        """Add a cell. This never yields to the loop, so of two requests with one key the second finds the first."""
        lifecycle = self._lifecycle
        self._services.config.limits.check(timeout=request.timeout)
        lifecycle.jobs.check_room()
        self._contexts.check_known(request.context_id)
        record = self._history.add(uuid.uuid4().hex, request, key)
        admission = self._open_admission(record, request)
        if lifecycle.jobs or lifecycle.contexts.is_busy:
            admission.record_waiting()
        self._start(record, request, admission, buffer)
        return record

    def _start(
        self, record: Record, request: ExecutionRequest, admission: Admission, buffer: EventBuffer | None
    ) -> None:
        def emit(event: Event, size: int) -> None:
            record.add(event, self._history.output)
            if buffer:
                buffer.emit(event, size)

        cell = Cell(emit, record.id)
        cell.key_digest = self._history.key_digest(record)
        if request.mask or self._services.audit.masks_outputs:
            cell.output.masker = self._services.audit.masker
        task = self._lifecycle.jobs.start(self._execute(CellJob(self._dependencies, record, request, cell, admission)))
        record.progress = Progress(task)
        task.add_done_callback(record.release)
        task.add_done_callback(self._history.note_ended)

    async def _execute(self, job: CellJob) -> Execution:
        record = job.record
        async with job.context.lock:
            execution = await self._pipeline.execute(job)
            execution = self.losses.add_to(execution, record, job.masker, job.has_lost_state())
            record.deaths_after = job.context.deaths
            # A clean `exit()` is no error here, and is one in Jupyter.
            record.exited = execution.exited
            record.raised = record.exited or execution.error is not None
            record.end(execution, self._history.output)
            self._lifecycle.stored.refresh()
        return execution

    async def _deliver(self, record: Record) -> Execution:
        execution = await record.outcome()
        await self._mark_reported(record)
        return execution

    async def _deliver_events(self, record: Record, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            if isinstance(event, EndEvent):
                await self._mark_reported(record)
            yield event

    async def _mark_reported(self, record: Record) -> None:
        """Wait until the outcome is in the store. Otherwise the next gateway could give the client another."""
        if context := self._lifecycle.contexts.get(record.context):
            context.mark_reported(record.deaths_after)
        self.losses.mark_reported(record)
        await self._lifecycle.stored.written()

    def _open_admission(self, record: Record, request: ExecutionRequest) -> Admission:
        details: dict[str, object] = {
            name: value for name in ("timeout", "atomic") if (value := getattr(request, name))
        }
        # The values of its variables may be secret, so they are left out, and masked from now on.
        self._auditor.env_masker.remember(request.env)
        if request.env:
            details["env"] = sorted(request.env)
        if not (context := self._contexts.for_cell(request.context_id)).is_main:
            details |= {"context": context.id, "language": context.language}
        return self._auditor.open_admission(Submission(id=record.id, kind="cell", code=request.code, details=details))

    async def _reopen_admission(self, record: Record) -> Admission:
        admission = self._open_admission(record, record.request() or ExecutionRequest(code=""))
        await admission.recover()
        return admission

    async def _wait_for_client(self, context: Context) -> None:
        """Hold the lock until that cell has ended. Its time limit starts again."""
        context.has_unobserved_effects = True
        async with context.lock:
            self._lifecycle.state.check_not_ended()
            await context.kernel.wait_until_idle(self._services.config.limits.max.timeout)

    def _unfinished(self) -> list[Record]:
        return [record for record in self._history.all() if not record.has_ended]
