"""A live sandbox: it puts its parts together, and is where every protocol reaches them."""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from firecell._audit.auditor import Auditor
from firecell._backends.base import Machine
from firecell._config.limits import hard_limits, soft_limits_of
from firecell._egress.proxy import EgressProxy
from firecell._errors import DiskFull, FirecellError
from firecell._execution.effects import Observer
from firecell._execution.pipeline import Pipeline
from firecell._execution.record import StoredRecord
from firecell._jupyter.client import AttachedClient
from firecell._jupyter.router import ClientRouter, SandboxControl
from firecell._kernels.context import ContextSet
from firecell._kernels.instance import Instance
from firecell._models.callers import Caller
from firecell._models.checkpoints import Checkpoint, CheckpointRequest
from firecell._models.contexts import MAIN_CONTEXT
from firecell._models.losses import or_named
from firecell._models.network import Network
from firecell._models.sandboxes import Limits, SandboxInfo, SandboxRequest
from firecell._models.stored import StoredSandbox
from firecell._sandbox.activity import ActivityTracker, Jobs
from firecell._sandbox.auto_pause import AutoPause
from firecell._sandbox.commands.channel import CommandChannel
from firecell._sandbox.commands.monitor import CommandDependencies
from firecell._sandbox.commands.service import CommandService
from firecell._sandbox.contexts import ContextService
from firecell._sandbox.executions import ExecutionService
from firecell._sandbox.expiry import Expiry
from firecell._sandbox.files import FileService
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.ports import PortConnector
from firecell._sandbox.queries import QueryService
from firecell._sandbox.services import Services
from firecell._sandbox.state import State, StateMachine, Trigger
from firecell._sandbox.stored_state import StoredState
from firecell._sandbox.undo import UndoService
from firecell._sandbox.usage import UsageLog
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Scope
from firecell._snapshots.strategy import Purpose
from firecell._util.tasks import TaskScope

Value = TypeVar("Value")


class LiveSandbox:
    """A checkpoint, a rollback, a fork and a pause each queue among the cells, and go on if their client goes away."""

    def __init__(self, stored: StoredSandbox, instance: Instance | None, services: Services) -> None:
        """It starts nothing until `assign` or `recover`. Without an instance, `stored` names a snapshot."""
        self.id, self.kernel_id, self._tenant = stored.id, stored.kernel_id, stored.tenant
        # Whoever lists the sandbox sets this: first the pool, and then the manager.
        self.on_end: Callable[[LiveSandbox], None] = lambda _: None
        self.longest_timeout_s = services.config.limits.max.timeout
        self._services = services
        self._teardown: asyncio.Task[None] | None = None
        # A refusal is no news if its client has gone.
        self._tasks = TaskScope(f"a task of sandbox {self.id}", expected=(FirecellError,))
        self._state = state = StateMachine(State.UNCLAIMED if instance else State.PAUSED)
        self._requests = ActivityTracker(on_use=lambda: self._expiry.renew_default_ttl())
        self._jobs = jobs = Jobs(self._tasks, self._requests)
        self.has_worked = jobs.first_ended

        contexts = ContextSet(stored, instance, on_change=lambda: self._stored.refresh())
        self._stored: StoredState = StoredState(
            stored, state, contexts, services, lambda *new: self._expiry.follow(*new)
        )
        self._egress = egress = EgressProxy(instance, self.stored, services.egress)
        self.auditor = auditor = Auditor(services.audit, self.stored)
        self._lifecycle = lifecycle = Lifecycle(
            instance, state, contexts, self._stored, jobs, egress, auditor, services, self._on_end
        )
        self._auto_pause = AutoPause(lifecycle, auditor, self.stop_code)
        self._expiry: Expiry = Expiry(lifecycle, self._auto_pause, self._requests, services.config.limits)

        self.undo = UndoService(lifecycle, auditor, services)
        pipeline = Pipeline(auditor, Observer(egress.contacts))
        self.contexts = ContextService(lifecycle, auditor)
        self.executions = ExecutionService(lifecycle, self.contexts, pipeline, self.undo, services)
        self.queries = QueryService(lifecycle, self.contexts, auditor)
        self.files = FileService(lifecycle.awake, stored.shape.disk_mb, auditor)
        self.roots_files = FileService(lifecycle.awake, stored.shape.disk_mb, auditor, as_root=True)
        self.ports = PortConnector(lifecycle, auditor, services.config)
        self.usage = UsageLog(lifecycle)
        dependencies = CommandDependencies(CommandChannel(lifecycle), auditor, lambda: self.is_running_code)
        self.commands = CommandService(dependencies, services.config.limits, self._tasks)
        control = SandboxControl(
            wake=lifecycle.wake,
            interrupt=lambda: self.contexts.interrupt(MAIN_CONTEXT),
            restart=self.restart_for_client,
            note_activity=self.note_activity,
            end_reason=lambda: self.end_reason,
            on_first_client=self.executions.losses.drop_old_news,
            take_losses=self.executions.losses.take_for_jupyter,
        )
        self._router = ClientRouter(contexts.main, control, pipeline, self.longest_timeout_s, self._tasks)

    @property
    def end_reason(self) -> str | None:
        return self._state.end_reason

    @property
    def is_paused(self) -> bool:
        return self._state.is_paused

    @property
    def is_busy(self) -> bool:
        """Whether any work holds an execution lock."""
        return self._lifecycle.contexts.is_busy

    @property
    def is_running_code(self) -> bool:
        """Whether a cell or a Jupyter client's request runs or waits."""
        return self._router.scheduler.running is not None or self.executions.has_unfinished()

    @property
    def last_activity(self) -> datetime.datetime:
        return self._requests.last_activity

    def stored(self) -> StoredSandbox:
        return self._stored.value

    def disk_bytes(self) -> int:
        return instance.disk_bytes() if (instance := self._lifecycle.instance) else 0

    def info(self) -> SandboxInfo:
        stored, snapshots = self.stored(), self._services.snapshots
        soft_limits = snapshots.backend.soft_limits if stored.soft_limits is None else stored.soft_limits
        return SandboxInfo(
            id=self.id,
            state="paused" if self.is_paused else "running",
            backend=snapshots.backend.name,
            kernel_id=stored.kernel_id,
            created_at=stored.created_at,
            expires_at=self._expiry.expires_at,
            limits=Limits(**stored.shape.limits()),
            soft_limits=soft_limits,
            hard_limits=hard_limits(soft_limits),
            ceilings=self._services.config.limits.ceilings(),
            metadata=stored.metadata,
            pause_after=stored.pause_after_s,
            on_expiry=stored.on_expiry,
            auto_resume=stored.auto_resume,
            abilities=snapshots.abilities(),
            lost_variables=stored.lost,
            tenant=stored.tenant,
            network=stored.network,
            node=self._services.journal.node,
            data=[version.name for version in stored.shape.data],
            image=stored.shape.image_name,
            pause_problem=stored.pause_problem,
            is_frozen=stored.freeze is not None,
            frozen_until=stored.freeze.until if stored.freeze else None,
            losses=or_named(stored.losses, stored.lost),
            root=stored.shape.root,
        )

    def assign(self, request: SandboxRequest, default_ttl_s: float | None, is_jupyters: bool, tenant: str) -> None:
        """Give a new sandbox to a tenant. From now on the journal knows of it."""
        instance, main = self._lifecycle.instance, self._lifecycle.contexts.main
        assert instance
        self._state.apply(Trigger.CLAIM)
        main.mark_reported(main.deaths)
        self._stored.change(
            instance.machine,
            created_at=(now := datetime.datetime.now(datetime.UTC)),
            env=(env := instance.environment | (request.env or {})),
            metadata=request.metadata or {},
            ttl_s=request.ttl or default_ttl_s,
            has_default_ttl=request.ttl is None,
            pause_after_s=request.pause_after,
            on_expiry=request.on_expiry,
            auto_resume=request.auto_resume,
            is_jupyters=is_jupyters,
            soft_limits=soft_limits_of(instance.spec, self._services.snapshots.backend.soft_limits),
            tenant=tenant,
            network=request.network.policy() if request.network else Network(),
        )
        self._tenant, self._requests.last_request_at = tenant, now
        instance.update_environment(env, request.env or {})
        self._egress.apply_policy()
        self.note_activity()
        self._allow_auto_pause()

    async def recover(
        self, machine: Machine | None, records: Iterable[tuple[int, StoredRecord]], was_dead: bool, was_rescued: bool
    ) -> None:
        """Carry on from an earlier gateway, with its records and the cells that it had not finished.

        `was_dead` is the stored `is_kernel_dead`. One that `was_rescued` expired meanwhile, and kept only its files.
        """
        self._state.apply(Trigger.CLAIM)
        self.executions.load(records)
        self._egress.apply_policy()
        self._lifecycle.take_over(machine)
        if active_until := self.stored().active_until:
            self._requests.last_activity = min(self.last_activity, active_until)
        if was_rescued:
            await self.executions.abandon_unfinished()
            self.auditor.record("pause", keep_memory=False, lost_variables=self.stored().lost, problem="no-gateway")
        await self.executions.recover(was_dead)
        self.commands.recover()
        for job in self._jobs:
            self._requests.add_work(job, is_tenants=True)
        self._allow_auto_pause()

    def note_activity(self) -> None:
        self._requests.note_activity()

    def note_request(self, caller: Caller, work: asyncio.Task[Any] | None = None) -> None:
        """Count a request until its `work` is done. Only the tenant, who could set a ttl, renews a default one."""
        if not caller.is_third_party:
            self._requests.note(caller.tenant == self._tenant and not caller.sandbox_id, work)

    def note_message(self, caller: Caller) -> None:
        """Count a Jupyter client's message as a request, until the kernel has handled it."""
        self.note_request(caller, self._router.scheduler.running)

    def set_idle_limit(self, limit_s: float | None, active_until: datetime.datetime) -> None:
        """Store when an idle kernel is culled, so that the shim can do it while no gateway runs."""
        self._stored.amend(idle_limit_s=limit_s, active_until=active_until)

    def set_ttl(self, ttl_s: float) -> None:
        self._services.config.limits.check(ttl=ttl_s)
        self._stored.amend(ttl_s=ttl_s, has_default_ttl=False)
        self.auditor.record("policy", ttl=ttl_s)

    def set_host_mask(self, mask: str) -> None:
        self._stored.amend(host_mask=mask)
        self.auditor.record("policy", host_mask=mask)

    async def set_network(self, network: Network, may_widen: bool) -> SandboxInfo:
        """Change the network policy. It takes no lock, and holds at once for a running cell's connections too."""
        if not may_widen:
            self._egress.policy.check_includes(network, "the sandbox, which this token can only narrow")
        self._services.egress.operator_policy.check(network, self._tenant)
        self._stored.amend(network=network)
        self.auditor.record("policy", network=network)
        self._egress.apply_policy()
        self._services.checkpoints.narrow_network(self.id, self._egress.policy.intersection)
        # Not even a power cut may bring the old policy back.
        try:
            await self._services.journal.synced()
        except DiskFull:
            raise DiskFull("the policy is in force, but the host's disk has no room to store it") from None
        return self.info()

    def attach(self, for_browser: bool = False) -> AttachedClient:
        """Connect a Jupyter client to the main context. For a browser, a flood of output is cut."""
        return self._router.attach(for_browser)

    def interrupt(self) -> None:
        """Interrupt whatever is running in any context, be it the API's cell or a Jupyter client's."""
        for context in self._lifecycle.contexts:
            self.contexts.interrupt(context.id)

    async def stop_code(self, by_force: bool) -> None:
        """Interrupt all running code or, `by_force`, kill the kernels that run it."""
        if self.is_running_code:
            self.interrupt()
            for context in reversed(self._lifecycle.contexts.listed()) if by_force else ():
                has_client = context.is_main and self._router.scheduler.running
                if has_client or self.executions.has_unfinished(context.id):
                    await self.contexts.kill(context)

    async def restart(self) -> None:
        await self.contexts.restart(MAIN_CONTEXT)

    async def restart_for_client(self) -> None:
        await self.contexts.restart(MAIN_CONTEXT, for_client=True)

    async def checkpoint(self, request: CheckpointRequest) -> Checkpoint:
        return await self._run_exclusively(lambda: self.undo.checkpoint(request, self.executions.next_position()))

    async def roll_back(self, id_or_name: str) -> None:
        await self._run_exclusively(lambda: self.undo.roll_back(id_or_name, self.executions.next_position()))

    async def snapshot_for_copies(self, accept_loss: bool) -> Snapshot:
        """Take the snapshot for a fork. The caller must wait for it, and discard it."""
        return await self._run_exclusively(lambda: self._lifecycle.take_snapshot(Purpose.FORK, accept_loss))

    async def pause(
        self, accept_loss: bool = False, keep_memory: bool = True, is_for_a_move: bool = False
    ) -> SandboxInfo:
        """Store a snapshot, and freeze or kill the machine. With `keep_memory=False`, only files are kept.

        A machine cannot go along to another node, so a pause that `is_for_a_move` is refused if it needs one.
        """

        async def work() -> SandboxInfo:
            scope = Scope.WHOLE if keep_memory else Scope.FILES
            await self._lifecycle.pause(
                accept_loss, scope, may_freeze=keep_memory, must_be_whole=is_for_a_move and not accept_loss
            )
            self.auditor.record("pause", **({} if keep_memory else {"keep_memory": False}))
            return self.info()

        return await self._run_exclusively(work)

    async def pause_by_force(self) -> None:
        """Stop its code and keep what can be kept, as at its expiry."""
        await self._jobs.run(self._auto_pause.by_force(lambda: not self.is_paused, self._expiry.is_expired))

    async def release(self, reason: str) -> None:
        """Give back the memory of a frozen sandbox, whatever its snapshot lacks."""
        await self._lifecycle.release(reason)

    async def resume(self) -> SandboxInfo:
        async with self._lifecycle.locks.barrier.enter(changes_files=False):
            await self._lifecycle.wake(is_asked_to=True)
        self._state.check_not_ended()
        return self.info()

    def export(self) -> AsyncGenerator[bytes]:
        """Read the home of a paused sandbox as a tar archive, without waking it."""
        archive = self._lifecycle.export()
        self.auditor.record("download", path="", is_archive=True)
        return archive

    async def destroy(self, reason: str = "it was destroyed") -> None:
        """End the sandbox, and wait until all that it held is released."""
        self.auditor.remember_destroyer()
        self._lifecycle.end(reason)
        if self._teardown:
            await asyncio.shield(self._teardown)

    async def _run_exclusively(self, work: Callable[[], Awaitable[Value]]) -> Value:
        async def job() -> Value:
            async with self._lifecycle.exclusive():
                return await work()

        self._jobs.check_room()
        return await self._jobs.run(job())

    def _allow_auto_pause(self) -> None:
        self._expiry.may_pause = True
        if after_s := self.stored().pause_after_s:
            self._tasks.spawn(self._state.unless_ended(self._auto_pause.whenever_idle(after_s)))

    def _on_end(self) -> None:
        self._expiry.cancel()
        self.has_worked.set()
        self.commands.abort_streams()
        self._teardown = self._tasks.spawn(self._tear_down())
        self.on_end(self)

    async def _tear_down(self) -> None:
        """Release all that the sandbox held. The machine goes first, and each step runs even if another has failed."""
        steps = [
            self._lifecycle.kill_machine,
            # Running and waiting cells now end at once, but for any hooks that must still hear of them.
            self._tasks.join,
            self._egress.close,
            self.executions.close,
            self._lifecycle.delete_snapshot,
        ]
        async with contextlib.AsyncExitStack() as stack:
            for step in reversed(steps):
                stack.push_async_callback(step)
