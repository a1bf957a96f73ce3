"""A live sandbox. All that a client sends into one, by any protocol, passes through this class."""

import asyncio
import dataclasses
import datetime
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from firecell._backends.base import Backend, Machine, Shape
from firecell._core.cell import Cell
from firecell._core.feed import Feed
from firecell._core.files import Changes, Files, list_changes
from firecell._core.kernel import Kernel
from firecell._errors import CapacityExceeded, SandboxFailed
from firecell._models.executions import DEFAULT_TIMEOUT_S, EndEvent, Event, Execution, ExecutionRequest, Usage
from firecell._models.sandboxes import Limits, SandboxInfo, SandboxRequest

MAX_WAITING_CELLS = 256

Value = TypeVar("Value")
_Emit = Callable[[Event, int], None]


class LiveSandbox:
    def __init__(self, sandbox_id: str, backend: Backend, machine: Machine, shape: Shape) -> None:
        self.id = sandbox_id
        self.files = Files(machine, shape.disk_mb)
        self.on_end: Callable[[LiveSandbox], None] = lambda _: None
        self._backend = backend
        self._machine = machine
        self._shape = shape
        self._kernel = Kernel(machine, shape)
        self._kernel.on_failure = self._end
        self._deaths_told = 0
        self._turn = asyncio.Lock()
        self._jobs: set[asyncio.Task[Any]] = set()
        self._ending: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._expires_at: datetime.datetime | None = None
        self._created_at = datetime.datetime.now(datetime.UTC)
        self._metadata: dict[str, str] = {}

    @classmethod
    async def start(cls, backend: Backend, shape: Shape) -> "LiveSandbox":
        """Start a sandbox that belongs to nobody yet, and wait until its kernel is ready."""
        sandbox_id = f"sb{secrets.token_hex(10)}"
        sandbox = cls(sandbox_id, backend, await backend.start(shape, hostname=sandbox_id), shape)
        try:
            await sandbox._kernel.wait_until_ready()
        except BaseException:
            await sandbox.destroy("it did not start")
            raise
        return sandbox

    @property
    def end_reason(self) -> str | None:
        return self._kernel.failure

    def assign(self, request: SandboxRequest) -> None:
        self._created_at = datetime.datetime.now(datetime.UTC)
        self._metadata = request.metadata or {}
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

    async def run(self, request: ExecutionRequest) -> Execution:
        deaths, execution = await asyncio.shield(self._submit(request, lambda event, size: None))
        self._note_told(deaths)
        return execution

    def stream(self, request: ExecutionRequest) -> AsyncIterator[Event]:
        feed = Feed()
        job = self._submit(request, feed.emit)

        async def events() -> AsyncIterator[Event]:
            async for event in feed.events(until=job):
                yield event
            deaths, execution = job.result()
            self._note_told(deaths)
            yield EndEvent(execution=execution)

        return events()

    def interrupt(self) -> None:
        self._kernel.interrupt()

    async def restart(self) -> None:
        await asyncio.shield(self._start_job(self._restart()))

    async def destroy(self, reason: str = "it was destroyed") -> None:
        self._kernel.relay.fail(reason)
        if self._ending:
            await asyncio.shield(self._ending)

    def _note_told(self, deaths: int) -> None:
        """Only an answer that a client is still waiting for counts as telling it that variables were lost."""
        self._deaths_told = max(self._deaths_told, deaths)

    def _submit(self, request: ExecutionRequest, emit: _Emit) -> asyncio.Task[tuple[int, Execution]]:
        if len(self._jobs) > MAX_WAITING_CELLS:
            raise CapacityExceeded(f"{MAX_WAITING_CELLS} cells are already waiting in this sandbox")
        return self._start_job(self._execute(request, emit, self._deaths_told))

    def _start_job(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        """A job goes on, within its limits, when its client goes away."""
        job = asyncio.create_task(work)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    async def _execute(self, request: ExecutionRequest, emit: _Emit, deaths_told: int) -> tuple[int, Execution]:
        """Also returns how many kernels had died by the cell's end."""
        async with self._turn:
            cell = Cell(emit)
            started = time.perf_counter()
            self._machine.meter.begin()
            status, error = await self._kernel.execute(cell, request.code, request.timeout or DEFAULT_TIMEOUT_S)
            wall_ms = (time.perf_counter() - started) * 1000
            cpu_ms, peak_memory_bytes = await self._kernel.measure()
            try:
                changes = await list_changes(self._kernel.relay)
            except SandboxFailed:
                changes = Changes([], truncated=status != "died")
        deaths = self._kernel.deaths
        return deaths, Execution(
            id=cell.id,
            execution_count=cell.execution_count,
            status=status,
            stdout=cell.output.text("stdout"),
            stderr=cell.output.text("stderr"),
            truncated=cell.output.truncated or changes.truncated,
            state_lost=deaths > deaths_told,
            error=error,
            results=cell.output.results(),
            files=changes.files,
            usage=Usage(wall_ms=round(wall_ms, 1), cpu_ms=round(cpu_ms, 1), peak_memory_bytes=peak_memory_bytes),
        )

    async def _restart(self) -> None:
        await self._kernel.kill()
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
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await self._machine.kill()
