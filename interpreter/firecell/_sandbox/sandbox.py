"""A live sandbox. All that a client sends into one, by any protocol, passes through this class."""

import asyncio
import contextlib
import datetime
import logging
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, TypeVar

from firecell._accounting.capacity import Capacity
from firecell._agent.messages import Message
from firecell._audit.admission import Admission
from firecell._audit.auditor import Auditor
from firecell._audit.services import AuditServices
from firecell._config import Config
from firecell._config.limits import hard_limits
from firecell._datasources.sources import DataSources
from firecell._egress.proxy import EgressProxy, SharedEgress
from firecell._errors import (
    CapacityExceeded,
    ContextNotFound,
    DiskFull,
    ExecutionNotFound,
    FirecellError,
    SandboxFailed,
)
from firecell._execution.effects import Observer
from firecell._execution.event_buffer import EventBuffer
from firecell._execution.history import Histories, History
from firecell._execution.notebook import notebook_chunks
from firecell._execution.record import Progress, Record, StoredRecord
from firecell._jupyter.client import AttachedClient
from firecell._jupyter.router import ClientRouter
from firecell._kernels.cell import Cell
from firecell._kernels.context import ContextKernel
from firecell._kernels.kernel import Kernel
from firecell._kernels.recovery import AdoptedKernel
from firecell._models.audit import Submission
from firecell._models.callers import Caller
from firecell._models.checkpoints import Checkpoint, CheckpointRequest
from firecell._models.contexts import DEFAULT_CONTEXT
from firecell._models.executions import (
    CellError,
    EndEvent,
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    StreamName,
)
from firecell._models.network import Network
from firecell._models.parsing import checked_idempotency_key
from firecell._models.sandboxes import Limits, SandboxInfo, SandboxRequest
from firecell._models.stored import StoredSandbox
from firecell._sandbox.auto_pause import Expiry
from firecell._sandbox.cell_job import not_run
from firecell._sandbox.commands.channel import CommandChannel
from firecell._sandbox.commands.monitor import CommandDependencies
from firecell._sandbox.commands.service import CommandService
from firecell._sandbox.contexts import Contexts
from firecell._sandbox.executions import Runner
from firecell._sandbox.files import Files
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.locks import ExecutionLock
from firecell._sandbox.ports import PortConnector
from firecell._sandbox.queries import Queries
from firecell._sandbox.stored_state import Lifetime
from firecell._sandbox.usage import UsageLog
from firecell._snapshots.checkpoints import Checkpoints
from firecell._snapshots.journal import Journal
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Purpose, Scope, Snapshots

MAX_WAITING_CELLS = 256
_EXPIRED_ALONE = CellError(
    name="SandboxExpired",
    message="The ttl ran out while no gateway was running, and the cell's outcome is lost. Only files were kept.",
)

Value = TypeVar("Value")


class Services(NamedTuple):
    """What the sandboxes of one gateway or one embedding program share."""

    histories: Histories
    snapshots: Snapshots
    checkpoints: Checkpoints
    journal: Journal
    config: Config
    outside: SharedEgress
    capacity: Capacity
    data: DataSources
    oversight: AuditServices


class LiveSandbox:
    def __init__(self, facts: StoredSandbox, kernel: Kernel, services: Services) -> None:
        """It starts nothing. The kernel has no machine if the facts name a snapshot."""
        self.id, self._tenant = facts.id, facts.tenant
        self.on_end: Callable[[LiveSandbox], None] = lambda _: None
        self._services = services
        self._kernel = kernel
        kernel.id, kernel.deaths, kernel.environment = facts.kernel_id, facts.deaths, facts.env
        kernel.on_failure, kernel.wake = self._end, self._wake_for_client
        for further in facts.contexts:
            ContextKernel(kernel, further).enlist(is_connected=not facts.snapshot_id)
        for other in kernel.contexts.values():
            other.environment = facts.env
        self._history = History(services.histories, facts.id)
        self._turn = ExecutionLock()
        self._jobs: set[asyncio.Task[Any]] = set()
        # Set once its first job has ended, or it has.
        self.has_worked = asyncio.Event()
        self._ending: asyncio.Task[None] | None = None
        self._earlier_visit: asyncio.Task[None] | None = None
        self._lifetime = Lifetime(facts, kernel, services.journal, services.config.limits, services.capacity)
        self._expiring: asyncio.Task[None] | None = None
        self.usage = UsageLog(kernel, self._lifetime)
        self._continuity = Lifecycle(
            kernel, self._lifetime, services.snapshots, services.data, self._turn, self._start_job
        )
        self._continuity.watch_idleness()
        self._outlet = kernel.way_out = EgressProxy(kernel, self.stored, services.outside)
        self.auditor, observer = Auditor(services.oversight, self.stored), Observer(kernel, self._outlet.contacts)
        self._switchboard = kernel.audience = ClientRouter(
            kernel, self._turn, self._interrupt_first, self.restart_for_client, self.auditor, observer
        )
        self._switchboard.scheduler.timeout_s = services.config.limits.max.timeout
        self._runner = Runner(
            kernel,
            self._turn,
            self._switchboard.scheduler,
            self._history,
            self._lifetime,
            self._continuity,
            services.snapshots,
            self.auditor,
            observer,
        )
        self.contexts = Contexts(
            kernel,
            self._lifetime,
            self._continuity,
            self.auditor,
            self._start_job,
            self._interrupt_first,
            self.restart,
        )
        self.files = Files(self._continuity.awake, facts.shape.disk_mb, self.auditor)
        self.ports = PortConnector(self._continuity, self.auditor, services.config)
        self.queries = Queries(self._start_inquiry, facts.shape.memory_mb, self.auditor)
        line = CommandChannel(kernel, self._continuity, services.snapshots.are_exact)
        self.commands = CommandService(
            CommandDependencies(
                line, self.auditor, self._outlet.contacts, self._turn, lambda: self.is_running_code, self.stored
            ),
            services.config.limits,
        )

    @property
    def end_reason(self) -> str | None:
        return self._kernel.failure

    @property
    def kernel_id(self) -> str:
        return self._kernel.id

    @property
    def is_busy(self) -> bool:
        return self._turn.locked() or self.contexts.is_busy

    @property
    def is_running_code(self) -> bool:
        """A cell or a Jupyter client's request has its turn, or is waiting for it."""
        return self._has_unfinished_code()

    def _has_unfinished_code(self, context_id: str | None = None) -> bool:
        has_client = any(task and not task.done() for task in (self._switchboard.scheduler.task, self._earlier_visit))
        return has_client or any(not one.has_ended and context_id in (None, one.context) for one in self._history.all())

    @property
    def is_paused(self) -> bool:
        return self._continuity.is_paused

    @property
    def longest_timeout_s(self) -> float | None:
        return self._services.config.limits.max.timeout

    @property
    def last_activity(self) -> datetime.datetime:
        return self._switchboard.last_activity

    def note_activity(self) -> None:
        self._switchboard.note_activity()

    def note_request(self, caller: Caller, work: asyncio.Task[Any] | None = None) -> None:
        """It lasts until its `work` is done. Only the tenant, who could as well set a ttl, renews a default one."""
        if not caller.is_visitor:
            self._lifetime.requests.note(caller.tenant == self._tenant and not caller.sandbox_id, work)

    def note_message(self, caller: Caller) -> None:
        """A Jupyter client's, which lasts until the kernel has seen to it."""
        visit = self._switchboard.scheduler.task
        self.note_request(caller, visit if visit and not visit.done() else None)

    def set_idle_limit(self, limit_s: float | None, active_until: datetime.datetime) -> None:
        """For the time when no gateway runs."""
        self._lifetime.amend(idle_limit_s=limit_s, active_until=active_until)

    def assign(self, request: SandboxRequest, default_ttl_s: float | None, is_jupyters: bool, tenant: str) -> None:
        """Give it to an owner. From now on the journal knows of it."""
        self._lifetime.note_told(self._kernel.deaths)
        self._lifetime.change(
            self._kernel.machine,
            created_at=datetime.datetime.now(datetime.UTC),
            env=self._kernel.environment | (request.env or {}),
            metadata=request.metadata or {},
            ttl_s=request.ttl or default_ttl_s,
            has_default_ttl=request.ttl is None,
            pause_after_s=request.pause_after,
            on_expiry=request.on_expiry,
            auto_resume=request.auto_resume,
            is_jupyters=is_jupyters,
            soft_limits=self._services.snapshots.backend.soft_limits,
            tenant=tenant,
            network=request.network.policy() if request.network else Network(),
        )
        self._tenant, self._lifetime.requests.last_request_at = tenant, self.stored().created_at
        self._lifetime.pause_instead = self._begin_pause_at_expiry
        self._kernel.set_environment(request.env or {})
        self._outlet.apply_policy()
        self._continuity.watch_idleness()
        self.note_activity()

    async def recover(self, stored: Iterable[tuple[int, StoredRecord]], was_dead: bool, was_rescued: bool) -> None:
        """Carry on from an earlier gateway, with its records and the cells that it had not finished."""
        kernel = self._kernel
        assert isinstance(kernel, AdoptedKernel)
        self._history.take_up(stored)
        self._outlet.apply_policy()
        self._lifetime.change(None if self.is_paused else kernel.machine)
        if active_until := self.stored().active_until:
            self._switchboard.last_activity = min(self.last_activity, active_until)
        if was_rescued:
            await self._end_unfinished_cells()
            self.auditor.record("pause", keep_memory=False, lost_variables=self.stored().lost, problem="no-gateway")
        unfinished = [record for record in self._history.all() if not record.has_ended]
        resumed = []
        for record in unfinished:
            case = self._open_case(record, request := record.request() or ExecutionRequest(code=""))
            await case.recover()
            resumed.append((record, request, case))
        ended = {record.id for record in self._history.all() if record.has_ended}
        await kernel.catch_up([record for record in unfinished if record.context == DEFAULT_CONTEXT], ended, was_dead)
        if was_dead and kernel.is_up:
            kernel.set_environment(kernel.environment)
        await self.contexts.take_up(unfinished, ended)
        self._lifetime.refresh()
        if kernel.is_busy_for_client:
            self._switchboard.scheduler.has_run_code = True
            timeout_s = self._switchboard.scheduler.timeout_s
            self._earlier_visit = self._start_job(self._wait_for_client(kernel, timeout_s))
        self.commands.recover()
        for record, request, case in resumed:
            self._start_cell(record, request, case, None)
        for job in self._jobs:
            self._lifetime.requests.add_work(job, is_tenants=True)
        # Only now, so that the pause comes after the cell that is running.
        self._lifetime.pause_instead = self._begin_pause_at_expiry

    def stored(self) -> StoredSandbox:
        return self._lifetime.facts

    def info(self) -> SandboxInfo:
        facts, snapshots = self.stored(), self._services.snapshots
        soft_limits = snapshots.backend.soft_limits if facts.soft_limits is None else facts.soft_limits
        return SandboxInfo(
            id=self.id,
            state="paused" if self.is_paused else "running",
            backend=snapshots.backend.name,
            kernel_id=facts.kernel_id,
            created_at=facts.created_at,
            expires_at=self._lifetime.expires_at,
            limits=Limits(**facts.shape.limits()),
            soft_limits=soft_limits,
            hard_limits=hard_limits(soft_limits),
            ceilings=self._services.config.limits.ceilings(),
            metadata=facts.metadata,
            pause_after=facts.pause_after_s,
            on_expiry=facts.on_expiry,
            auto_resume=facts.auto_resume,
            abilities=snapshots.abilities(),
            lost_variables=facts.lost,
            tenant=facts.tenant,
            network=facts.network,
            node=self._services.journal.node,
            data=[edition.name for edition in facts.shape.data],
            image=facts.shape.image_name,
            pause_problem=facts.pause_problem,
        )

    def set_ttl(self, ttl_s: float) -> None:
        self._services.config.limits.check(ttl=ttl_s)
        self._lifetime.amend(ttl_s=ttl_s, has_default_ttl=False)
        self.auditor.record("policy", ttl=ttl_s)

    def set_host_mask(self, mask: str) -> None:
        self._lifetime.amend(host_mask=mask)
        self.auditor.record("policy", host_mask=mask)

    async def set_network(self, network: Network, may_widen: bool) -> SandboxInfo:
        """It takes no turn: it holds at once, for a running cell and its open connections too."""
        if not may_widen:
            self._outlet.policy.check_includes(network, "the sandbox, which this token can only narrow")
        self._services.outside.operator_policy.check(network, self.stored().tenant)
        self._lifetime.amend(network=network)
        self.auditor.record("policy", network=network)
        self._outlet.apply_policy()
        self._services.checkpoints.narrow_network(self.id, self._outlet.policy.intersection)
        # Not even a power cut may bring the old policy back.
        try:
            await self._services.journal.synced()
        except DiskFull:
            raise DiskFull("the policy is in force, but the host's disk has no room to store it") from None
        return self.info()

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
        record = self._queue(request, key, feed := EventBuffer())
        assert record.progress
        return record.id, self._deliver_events(record, feed.events(record.progress.job))

    @property
    def executions(self) -> "LiveSandbox":
        return self

    def all(self) -> list[ExecutionInfo]:
        held = self.auditor.held()
        return [record.info(record.id in held) for record in self._history.all()]

    def unfinished(self, execution_id: str) -> ExecutionInfo | None:
        record = self._history.get(execution_id)
        return record.info(record.id in self.auditor.held()) if record.progress else None

    async def outcome(self, execution_id: str) -> Execution:
        return await self._deliver(self._history.get(execution_id))

    def follow(self, execution_id: str, skip: int = 0) -> AsyncIterator[Event]:
        record = self._history.get(execution_id)
        return self._deliver_events(record, record.events(skip))

    def output(self, execution_id: str, stream: StreamName) -> AsyncGenerator[bytes]:
        return self._history.get(execution_id).text(stream)

    def notebook(self) -> AsyncGenerator[bytes]:
        ended = [record for record in self._history.all() if not record.progress]
        return notebook_chunks(ended, self._history.forgotten, self.stored().undone)

    def attach(self, for_browser: bool = False) -> AttachedClient:
        """A line for whole Jupyter messages. For a browser, a flood of output is cut."""
        return self._switchboard.attach(for_browser)

    def interrupt(self) -> None:
        """Whatever is running in any context, be it a cell of this API or a Jupyter client's."""
        for context_id in (DEFAULT_CONTEXT, *self._kernel.contexts):
            self.contexts.interrupt(context_id)

    def _interrupt_first(self) -> None:
        self.auditor.interrupt()
        self._kernel.interrupts_asked += 1
        self._kernel.interrupt()
        self._switchboard.scheduler.interrupt()

    def withdraw(self, execution_id: str) -> None:
        """Interrupt this cell if it runs, and keep it from running if it waits. No other is touched."""
        with contextlib.suppress(ExecutionNotFound, ContextNotFound):
            if (record := self._history.get(execution_id)).status == "waiting":
                self.auditor.withdraw(execution_id)
            elif record.status == "running":
                self.contexts.interrupt(record.context)

    async def stop_code(self, by_force: bool) -> None:
        """Interrupt what is running, or end its kernel."""
        if self.is_running_code:
            self.interrupt()
            if by_force:
                await self.contexts.end_running_cells()
                if self._has_unfinished_code(DEFAULT_CONTEXT):
                    async with self._continuity.awake():
                        await self._kernel.kill()

    async def restart(self) -> None:
        await asyncio.shield(self._start_job(self._restart(for_client=False)))

    async def restart_for_client(self) -> None:
        """A Jupyter client's restart, which is news to this API's next cell and to no Jupyter client."""
        await asyncio.shield(self._start_job(self._restart(for_client=True)))

    async def checkpoint(self, request: CheckpointRequest) -> Checkpoint:
        """Like the three below, it takes its turn among the cells, and goes on if its client goes away."""
        return await self._in_turn(lambda: self._checkpoint(request))

    async def roll_back(self, id_or_name: str) -> None:
        await self._in_turn(lambda: self._roll_back(id_or_name))

    async def pause(
        self, accept_loss: bool = False, keep_memory: bool = True, is_tenants_wish: bool = True
    ) -> SandboxInfo:
        return await self._in_turn(lambda: self._pause(accept_loss, keep_memory, is_tenants_wish))

    async def pause_by_force(self) -> None:
        """As at its expiry: its code is stopped, and what can be kept is."""
        await asyncio.shield(self._start_forced_pause(lambda: not self.is_paused))

    async def snapshot_for_copies(self, accept_loss: bool) -> Snapshot:
        """The caller must wait for it, and discard it."""
        return await self._in_turn(lambda: self._continuity.take_for_later(Purpose.COPYING, accept_loss))

    async def resume(self) -> SandboxInfo:
        await self._continuity.resume()
        self._kernel.check_not_ended()
        return self.info()

    def export(self) -> AsyncGenerator[bytes]:
        """The home of a paused sandbox as a tar archive, without waking it."""
        archive = self._continuity.export()
        self.auditor.record("download", path="", is_archive=True)
        return archive

    async def destroy(self, reason: str = "it was destroyed") -> None:
        self.auditor.remember_destroyer()
        self._kernel.fail(reason)
        if self._ending:
            await asyncio.shield(self._ending)

    async def _in_turn(self, work: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
        self._check_room()
        return await asyncio.shield(self._start_job(self._when_due(work)))

    async def _when_due(self, work: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
        async with self._turn, self._continuity.floor.exclusive():
            self._kernel.check_not_ended()
            return await work()

    async def _wait_for_client(self, kernel: AdoptedKernel, timeout_s: float | None) -> None:
        async with self._turn:
            kernel.check_not_ended()
            await kernel.wait_for_client(timeout_s)

    async def _checkpoint(self, request: CheckpointRequest) -> Checkpoint:
        self._services.checkpoints.check_room()
        snapshot = await self._continuity.take_for_later(Purpose.KEEPING, request.accept_loss)
        try:
            checkpoint = await self._services.checkpoints.add(
                snapshot, request.name, self.stored(), self._runner.cells_ended()
            )
        except BaseException:
            await snapshot.discard()
            raise
        # The policy may have changed while it was being stored.
        self._services.checkpoints.narrow_network(self.id, self._outlet.policy.intersection)
        self.auditor.record("checkpoint", checkpoint=checkpoint.id)
        return checkpoint

    async def _pause(self, accept_loss: bool, keep_memory: bool, is_tenants_wish: bool) -> SandboxInfo:
        scope = Scope.WHOLE if keep_memory else Scope.FILES
        await self._continuity.pause(accept_loss, scope, is_tenants_wish=is_tenants_wish)
        self.auditor.record("pause", **({} if keep_memory else {"keep_memory": False}))
        return self.info()

    def _begin_pause_at_expiry(self) -> None:
        if self._expiring is None or self._expiring.done():
            self._expiring = self._start_forced_pause(lambda: self._lifetime.is_expired)

    def _start_forced_pause(self, is_due: Callable[[], bool]) -> asyncio.Task[None]:
        expiry = Expiry(self._lifetime, self._continuity, self.auditor, self.stop_code, self._when_due, is_due)
        return self._start_job(expiry.pause())

    async def _end_unfinished_cells(self) -> None:
        for record in [record for record in self._history.all() if not record.has_ended]:
            case = self._open_case(record, record.request() or ExecutionRequest(code=""))
            await case.recover()
            case.close("interrupted", _EXPIRED_ALONE)
            record.end(not_run(record.id, "interrupted", _EXPIRED_ALONE, state_lost=True), self._history.output)
            self._history.note_ended(record)

    async def _roll_back(self, id_or_name: str) -> None:
        checkpoints = self._services.checkpoints
        checkpoint_id = checkpoints.find(self.id, id_or_name).id
        await self._runner.roll_back(*checkpoints.use(checkpoint_id))
        self.auditor.record("rollback", checkpoint=checkpoint_id)

    async def _wake_for_client(self) -> None:
        try:
            await self._continuity.wake()
        except FirecellError as error:
            self._switchboard.refuse_waiting(f"the sandbox cannot be woken: {error}")
            raise SandboxFailed(str(error)) from None

    async def _deliver(self, record: Record) -> Execution:
        execution = await record.outcome()
        await self._note_told(record)
        return execution

    async def _deliver_events(self, record: Record, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            if isinstance(event, EndEvent):
                await self._note_told(record)
            yield event

    async def _note_told(self, record: Record) -> None:
        """An outcome is in the store before a client has it, or the next gateway could give another."""
        self.contexts.note_told(record.context, record.deaths_after)
        await self._lifetime.written()

    def _earlier_try(self, request: ExecutionRequest, key: str | None) -> Record | None:
        return self._history.earlier_try(request, checked_idempotency_key(key))

    def _queue(self, request: ExecutionRequest, key: str | None, feed: EventBuffer | None = None) -> Record:
        """It never yields to the loop, so of two requests with one key the second finds the first."""
        self._services.config.limits.check(timeout=request.timeout)
        self._check_room()
        self.contexts.check_known(request.context_id)
        case = self._open_case(record := self._history.add(uuid.uuid4().hex, request, key), request)
        if self._jobs or self.is_busy:
            case.record_waiting()
        self._start_cell(record, request, case, feed)
        return record

    def _open_case(self, record: Record, request: ExecutionRequest) -> Admission:
        details = {name: value for name in ("timeout", "atomic") if (value := getattr(request, name))}
        details |= self.contexts.details_of(request)
        return self.auditor.open_admission(Submission(id=record.id, kind="cell", code=request.code, details=details))

    def _start_cell(self, record: Record, request: ExecutionRequest, case: Admission, feed: EventBuffer | None) -> None:
        def emit(event: Event, size: int) -> None:
            record.add(event, self._history.output)
            if feed:
                feed.emit(event, size)

        cell = Cell(emit, record.id)
        cell.key_digest = self._history.key_digest(record)
        if request.mask or self._services.oversight.masks_outputs:
            cell.output.masker = self._services.oversight.masker
        runner, deaths_told = self._runner, self._lifetime.deaths_told
        if further := self.contexts.further_kernel(record.context):
            runner, deaths_told = runner.beside(further, self.contexts), further.deaths_told
        job = self._start_job(runner.execute_in_turn(cell, case, record, request, deaths_told))
        record.progress = Progress(job)
        job.add_done_callback(record.release)
        job.add_done_callback(self._history.note_ended)

    def _check_room(self) -> None:
        if len(self._jobs) > MAX_WAITING_CELLS:
            raise CapacityExceeded(f"{MAX_WAITING_CELLS} cells are already waiting in this sandbox")

    def _start_inquiry(self, question: dict[str, object], may_refuse: bool) -> asyncio.Task[Message | FirecellError]:
        if may_refuse:
            self._check_room()
        return self._start_job(self._inquire_in_turn(question))

    async def _inquire_in_turn(self, question: dict[str, object]) -> Message | FirecellError:
        """A failure is returned, since nobody may be left to catch it."""
        try:
            if further := self.contexts.holder_of(str(question.get("handle"))):
                async with self.contexts.in_turn(further):
                    await self.contexts.make_ready(further)
                    return await further.inquire(question)
            async with self._turn:
                await self._continuity.wake()
                return await self._kernel.inquire(question)
        except FirecellError as failure:
            return failure

    def _start_job(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        """A job goes on, within its limits, when its client goes away."""
        job = asyncio.create_task(work)
        self._jobs.add(job)
        self._lifetime.requests.add_child_job(job)
        job.add_done_callback(self._jobs.discard)
        job.add_done_callback(lambda _: self.note_activity())
        job.add_done_callback(lambda _: self.has_worked.set())
        job.add_done_callback(_log_unforeseen)
        return job

    async def _restart(self, for_client: bool) -> None:
        self.auditor.record("restart")
        self._switchboard.restarts_asked += for_client
        try:
            async with self._continuity.awake():
                await self._kernel.kill()
        finally:
            self._switchboard.restarts_asked -= for_client
        if not for_client:
            self._lifetime.note_told(self._kernel.deaths)
        # Otherwise a waiting cell starts the new kernel, and the restart need not wait for it.
        if not self._turn.locked():
            async with self._turn:
                await self._kernel.revive()

    def _end(self) -> None:
        self._lifetime.end()
        self.has_worked.set()
        self._outlet.abort_connections()
        self._ending = asyncio.create_task(self._release())
        self.on_end(self)

    async def _release(self) -> None:
        await self.commands.close()
        # Running and waiting cells now end at once, and each still reads the meter.
        while busy := [task for task in (*self._jobs, self._switchboard.scheduler.task) if task and not task.done()]:
            await asyncio.wait(busy)
        # The jobs' callbacks still use the history.
        await asyncio.sleep(0)
        await self._outlet.close()
        self._history.close()
        await self._continuity.release()


def _log_unforeseen(job: asyncio.Task[Any]) -> None:
    """A refusal is no news if its client has gone."""
    if not job.cancelled() and (error := job.exception()) and not isinstance(error, FirecellError):
        logging.getLogger("firecell").error("a sandbox's job failed", exc_info=error)
