"""A live sandbox. All that a client sends into one, by any protocol, passes through this class."""

import asyncio
import contextlib
import dataclasses
import datetime
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from firecell._backends.base import Backend, Machine, Shape
from firecell._core.attachment import Attachment
from firecell._core.cell import Cell
from firecell._core.feed import Feed
from firecell._core.files import Changes, Files, list_changes
from firecell._core.history import Histories, History
from firecell._core.inquiries import Inquiries
from firecell._core.kernel import Kernel
from firecell._core.messages import Message
from firecell._core.notebook import notebook_chunks
from firecell._core.record import Progress, Record
from firecell._core.switchboard import Switchboard
from firecell._errors import CapacityExceeded, SandboxFailed
from firecell._models.executions import (
    DEFAULT_TIMEOUT_S,
    EndEvent,
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    StreamName,
    Usage,
)
from firecell._models.parsing import checked_idempotency_key
from firecell._models.sandboxes import Limits, SandboxInfo, SandboxRequest

MAX_WAITING_CELLS = 256

Value = TypeVar("Value")


class LiveSandbox:
    def __init__(self, sandbox_id: str, backend: Backend, machine: Machine, shape: Shape, histories: Histories) -> None:
        self.id = sandbox_id
        self.files = Files(machine, shape.disk_mb)
        self.inquiries = Inquiries(self._start_inquiry, shape.memory_mb)
        self.on_end: Callable[[LiveSandbox], None] = lambda _: None
        self._backend = backend
        self._machine = machine
        self._shape = shape
        self._kernel = Kernel(machine, shape)
        self._kernel.on_failure = self._end
        self._history = History(histories)
        self._deaths_told = 0
        self._turn = asyncio.Lock()
        self._switchboard = Switchboard(self._kernel, self._turn, self.interrupt, self.restart_for_client)
        self._kernel.audience = self._switchboard
        self._jobs: set[asyncio.Task[Any]] = set()
        self._ending: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._expires_at: datetime.datetime | None = None
        self._created_at = datetime.datetime.now(datetime.UTC)
        self._metadata: dict[str, str] = {}

    @classmethod
    async def start(cls, backend: Backend, shape: Shape, histories: Histories) -> "LiveSandbox":
        """Start a sandbox that belongs to nobody yet, and wait until its kernel is ready."""
        sandbox_id = f"sb{secrets.token_hex(10)}"
        sandbox = cls(sandbox_id, backend, await backend.start(shape, hostname=sandbox_id), shape, histories)
        try:
            await sandbox._kernel.wait_until_ready()
        except BaseException:
            await sandbox.destroy("it did not start")
            raise
        return sandbox

    @property
    def end_reason(self) -> str | None:
        return self._kernel.failure

    @property
    def kernel_id(self) -> str:
        return self._kernel.id

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    @property
    def last_activity(self) -> datetime.datetime:
        return self._switchboard.last_activity

    def note_activity(self) -> None:
        self._switchboard.note_activity()

    def assign(self, request: SandboxRequest) -> None:
        self._created_at = datetime.datetime.now(datetime.UTC)
        self._metadata = request.metadata or {}
        self.note_activity()
        self._note_told(self._kernel.deaths)
        self._kernel.set_environment(request.env or {})

    def info(self) -> SandboxInfo:
        return SandboxInfo(
            id=self.id,
            state="running",
            backend=self._backend.name,
            kernel_id=self._kernel.id,
            created_at=self._created_at,
            expires_at=self._expires_at,
            limits=Limits(**dataclasses.asdict(self._shape)),
            soft_limits=self._backend.soft_limits,
            metadata=self._metadata,
        )

    def set_ttl(self, ttl_s: float) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expires_at = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=ttl_s)
        self._expiry = asyncio.get_running_loop().call_later(ttl_s, self._kernel.relay.fail, "its ttl expired")

    def submit(self, request: ExecutionRequest, key: str | None = None) -> ExecutionInfo:
        """Queue a cell, unless one was sent with this idempotency key before. So do `run` and `stream`."""
        return (self._earlier_try(request, key) or self._queue(request, key)).info()

    async def run(self, request: ExecutionRequest, key: str | None = None) -> Execution:
        return await self._deliver(self._earlier_try(request, key) or self._queue(request, key))

    def stream(self, request: ExecutionRequest, key: str | None = None) -> tuple[str, AsyncIterator[Event]]:
        """The execution's id, and its events."""
        if record := self._earlier_try(request, key):
            return record.id, self.follow(record.id)
        # The first reader has a feed of its own, so that neither a record's cap nor a full disk costs it anything.
        record = self._queue(request, key, feed := Feed())
        assert record.progress
        return record.id, self._deliver_events(record, feed.events(record.progress.job))

    def executions(self) -> list[ExecutionInfo]:
        return [record.info() for record in self._history.all()]

    def unfinished(self, execution_id: str) -> ExecutionInfo | None:
        record = self._history.get(execution_id)
        return record.info() if record.progress else None

    async def outcome(self, execution_id: str) -> Execution:
        return await self._deliver(self._history.get(execution_id))

    def follow(self, execution_id: str, skip: int = 0) -> AsyncIterator[Event]:
        record = self._history.get(execution_id)
        return self._deliver_events(record, record.events(skip))

    def output(self, execution_id: str, stream: StreamName) -> AsyncGenerator[bytes]:
        return self._history.get(execution_id).text(stream)

    def notebook(self) -> AsyncGenerator[bytes]:
        ended = [record for record in self._history.all() if not record.progress]
        return notebook_chunks(ended, self._history.forgotten)

    def attach(self, for_browser: bool = False) -> Attachment:
        """A line for whole Jupyter messages. For a browser, a flood of output is cut."""
        return self._switchboard.attach(for_browser)

    def interrupt(self) -> None:
        """Whatever is running, be it a cell of this API or a Jupyter client's."""
        self._kernel.interrupt()
        self._switchboard.visits.interrupt()

    async def restart(self) -> None:
        await asyncio.shield(self._start_job(self._restart(for_client=False)))

    async def restart_for_client(self) -> None:
        """A Jupyter client's restart, which is news to this API's next cell and to no Jupyter client."""
        await asyncio.shield(self._start_job(self._restart(for_client=True)))

    async def destroy(self, reason: str = "it was destroyed") -> None:
        self._kernel.relay.fail(reason)
        if self._ending:
            await asyncio.shield(self._ending)

    def _note_told(self, deaths: int) -> None:
        """Only an answer that a client is still waiting for counts as telling it that variables were lost."""
        self._deaths_told = max(self._deaths_told, deaths)

    async def _deliver(self, record: Record) -> Execution:
        execution = await record.outcome()
        self._note_told(record.deaths_after)
        return execution

    async def _deliver_events(self, record: Record, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            if isinstance(event, EndEvent):
                self._note_told(record.deaths_after)
            yield event

    def _earlier_try(self, request: ExecutionRequest, key: str | None) -> Record | None:
        return self._history.earlier_try(request, checked_idempotency_key(key))

    def _queue(self, request: ExecutionRequest, key: str | None, feed: Feed | None = None) -> Record:
        """It never yields to the loop, so of two requests with one key the second finds the first."""
        self._check_room()

        def emit(event: Event, size: int) -> None:
            record.add(event, self._history.output)
            if feed:
                feed.emit(event, size)

        cell = Cell(emit)
        record = self._history.add(cell.id, request, key)
        job = self._start_job(self._execute_in_turn(cell, record, request, self._deaths_told))
        record.progress = Progress(job)
        job.add_done_callback(record.release)
        job.add_done_callback(self._history.note_ended)
        return record

    def _check_room(self) -> None:
        if len(self._jobs) > MAX_WAITING_CELLS:
            raise CapacityExceeded(f"{MAX_WAITING_CELLS} cells are already waiting in this sandbox")

    def _start_inquiry(self, question: dict[str, object], may_refuse: bool) -> asyncio.Task[Message | SandboxFailed]:
        if may_refuse:
            self._check_room()
        return self._start_job(self._inquire_in_turn(question))

    async def _inquire_in_turn(self, question: dict[str, object]) -> Message | SandboxFailed:
        """A failure is returned, since nobody may be left to catch it."""
        async with self._turn:
            try:
                return await self._kernel.inquire(question)
            except SandboxFailed as failure:
                return failure

    def _start_job(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        """A job goes on, within its limits, when its client goes away."""
        job = asyncio.create_task(work)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        job.add_done_callback(lambda _: self.note_activity())
        return job

    async def _execute_in_turn(
        self, cell: Cell, record: Record, request: ExecutionRequest, deaths_told: int
    ) -> Execution:
        async with self._turn:
            await self._overlook_clients_work()
            record.deaths_before = self._kernel.deaths
            record.begin(self._history.output)
            execution = await self._execute(cell, request, deaths_told)
            record.deaths_after = self._kernel.deaths
            # A clean `exit()` is no error here, and is one in Jupyter.
            record.exited = execution.exited
            record.raised = record.exited or execution.error is not None
            record.end(execution, self._history.output)
        return execution

    async def _overlook_clients_work(self) -> None:
        """The files and the memory that Jupyter clients have used are not the next cell's doing."""
        if self._switchboard.visits.has_run_code:
            self._switchboard.visits.has_run_code = False
            self._machine.meter.begin()
            await self._kernel.measure()
            with contextlib.suppress(SandboxFailed):
                await list_changes(self._kernel.relay)

    async def _execute(self, cell: Cell, request: ExecutionRequest, deaths_told: int) -> Execution:
        started = time.perf_counter()
        self._machine.meter.begin()
        status, error = await self._kernel.execute(cell, request.code, request.timeout or DEFAULT_TIMEOUT_S)
        wall_ms = (time.perf_counter() - started) * 1000
        cpu_ms, peak_memory_bytes = await self._kernel.measure()
        try:
            changes = await list_changes(self._kernel.relay)
        except SandboxFailed:
            changes = Changes([], truncated=status != "died")
        return Execution(
            id=cell.id,
            execution_count=cell.execution_count,
            status=status,
            stdout=cell.output.text("stdout"),
            stderr=cell.output.text("stderr"),
            truncated=cell.output.truncated or changes.truncated,
            state_lost=self._kernel.deaths > deaths_told,
            error=error,
            results=cell.output.results(),
            files=changes.files,
            usage=Usage(wall_ms=round(wall_ms, 1), cpu_ms=round(cpu_ms, 1), peak_memory_bytes=peak_memory_bytes),
            exited=bool(cell.error and cell.error.name == "SystemExit"),
        )

    async def _restart(self, for_client: bool) -> None:
        self._switchboard.restarts_asked += for_client
        try:
            await self._kernel.kill()
        finally:
            self._switchboard.restarts_asked -= for_client
        if not for_client:
            self._note_told(self._kernel.deaths)
        # Otherwise a waiting cell starts the new kernel, and the restart need not wait for it.
        if not self._turn.locked():
            async with self._turn:
                await self._kernel.revive()

    def _end(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._ending = asyncio.create_task(self._release())
        self.on_end(self)

    async def _release(self) -> None:
        # Running and waiting cells now end at once, and each still reads the meter.
        await asyncio.gather(*self._jobs, *filter(None, [self._switchboard.visits.task]), return_exceptions=True)
        self._history.close()
        await self._machine.kill()
