"""The manager, which starts, lists and ends the sandboxes of one gateway or one embedding program."""

import asyncio
import contextlib
import dataclasses
import datetime
import logging
import secrets
import uuid
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from firecell._accounting.capacity import Capacity, Load, check_fits_host, total_mb
from firecell._accounting.host_disk import HostDisk
from firecell._accounting.quotas import Quotas
from firecell._audit.auditor import Auditor
from firecell._audit.services import AuditServices
from firecell._audit.trail import AUDIT_FOLDER
from firecell._backends.base import Backend, ExactBackend
from firecell._config import Config
from firecell._config.limits import hard_limits
from firecell._datasources.sources import DataSources
from firecell._egress.policy import EgressPolicy
from firecell._egress.proxy import SharedEgress
from firecell._errors import CapacityExceeded, FirecellError, InvalidRequest, SandboxFailed, SandboxNotFound
from firecell._execution.history import Histories, HistoryStore
from firecell._kernels.instance import Instance
from firecell._kernels.launcher import Launcher, warm_up
from firecell._manager.images import NamedImages
from firecell._manager.pool import Pool
from firecell._models import losses
from firecell._models.callers import DEFAULT_TENANT
from firecell._models.checkpoints import Checkpoint, ForkRequest
from firecell._models.machines import DatasetVersion, MachineSpec
from firecell._models.network import Contact, Network, RequestedNetwork
from firecell._models.sandboxes import BackendInfo, Limits, OnExpiry, SandboxRequest
from firecell._models.stored import StoredSandbox
from firecell._sandbox.sandbox import LiveSandbox
from firecell._sandbox.services import Services
from firecell._snapshots.checkpoints import CheckpointRegistry
from firecell._snapshots.journal import Journal
from firecell._snapshots.snapshots import Snapshots
from firecell._snapshots.strategy import RestoreRequest
from firecell._util import data_dir as _data_dir
from firecell._util import tracing
from firecell._util.tasks import TaskScope

REMEMBERED_ENDS = 10_000

_WHY_PROCESS_HAS_NO_ROOT = (
    "the process backend gives no `root`, since its sandboxes share the host's kernel; "
    "use the gvisor or firecracker backend, or put system packages in an image"
)

_log = logging.getLogger("firecell")

OnUnclaimed = Callable[[LiveSandbox], None]


class Scheduler(Protocol):
    """A cluster's part in starting and finding the sandboxes of one node. A single machine has none."""

    def placing(self, manager: "Manager", request: SandboxRequest) -> contextlib.AbstractAsyncContextManager[None]:
        """Surround a create. Entering raises unless the sandbox is to start on this node."""

    async def count_start(self, tenant: str, count: int, spec: MachineSpec) -> contextlib.ExitStack:
        """Count starting sandboxes against the whole cluster's quota, until the result is closed."""

    def on_registered(self, sandbox: LiveSandbox) -> None: ...

    def why_lost(self, sandbox_id: str) -> str | None:
        """Return why the sandbox ended, if the current request says that it was lost with another node."""


class Manager:
    """The registry of live sandboxes, and the owner of the services that they share."""

    def __init__(
        self,
        backend: Backend,
        pool_size: int = 0,
        default_ttl_s: float | None = None,
        data_dir: Path | None = None,
        journal: Journal | None = None,
        kept_in: Path | None = None,
        archive: HistoryStore | None = None,
        config: Config | None = None,
        *,
        scheduler: Scheduler | None = None,
    ) -> None:
        """Set up the shared services, and begin to fill the pool.

        Records of executions go in `archive`, or in nameless files under `data_dir` or the temporary folder.
        Checkpoints and paused sandboxes go in `kept_in`, or else in a folder that goes when this process does.
        """
        self.journal = journal = journal or Journal()
        self.config = config = config or Config()
        self.backend = backend
        self._scheduler = scheduler
        # Starts and teardowns, which go on when their callers have left.
        self._tasks = TaskScope("starting or ending a sandbox", expected=(FirecellError,))
        self.quotas = Quotas(config.quotas)
        self.launcher = Launcher(backend)
        self.audit = AuditServices(config, data_dir / AUDIT_FOLDER if data_dir and kept_in else None)
        mask = self.audit.masker.text if self.audit.masks_outputs else str
        disk = HostDisk(config.capacity, _data_dir.data_dir(data_dir), self._written_bytes)
        self.snapshots = Snapshots(self.launcher, data_dir, kept_in, journal, self.quotas, disk, mask)
        self.checkpoints = CheckpointRegistry(self.snapshots, journal)
        self.data = DataSources(
            config.data,
            data_dir,
            # Embedding programs, and a cluster's nodes on one host, share their data directory's cache.
            bool(kept_in) and scheduler is None,
            self._versions_in_use,
            config.secret_files(),
        )
        self.checkpoints.on_delete = self._on_checkpoint_deleted
        self.capacity = Capacity(config.capacity, disk)
        self._default_spec = self.spec_for(Limits())
        self.egress = SharedEgress(config)
        self.egress.listeners.append(self._audit_contacts)
        self.services = Services(
            Histories(data_dir, archive),
            self.snapshots,
            self.checkpoints,
            journal,
            config,
            self.egress,
            self.capacity,
            self.data,
            self.audit,
        )
        self.pool = Pool(pool_size, self._start_spare)
        pooled_specs = (self._default_spec, config.limits.spec_for(Limits(), root=True))
        self.images = NamedImages(backend.name, data_dir, pooled_specs, pool_size, self._start_spare)
        self._default_ttl_s = config.limits.default.ttl or default_ttl_s
        self._live: dict[str, LiveSandbox] = {}
        self._by_kernel: dict[str, LiveSandbox] = {}
        # The reason and the tenant of each sandbox that has lately ended.
        self._ends: OrderedDict[str, tuple[str | None, str]] = OrderedDict()
        # Each start, with the future that its caller waits for.
        self._starting: dict[asyncio.Task[Any], asyncio.Future[list[LiveSandbox]]] = {}
        self._closed = False

    def backend_info(self) -> BackendInfo:
        return BackendInfo(
            name=self.backend.name,
            soft_limits=self.backend.soft_limits,
            abilities=self.snapshots.abilities(),
            hard_limits=hard_limits(self.backend.soft_limits),
            ceilings=self.config.limits.ceilings(),
        )

    def spec_for(self, asked: Limits, root: bool = False) -> MachineSpec:
        """Return what a new sandbox gets here. Only snapshots of a whole machine can hold a disk."""
        host_mb = self.config.capacity.memory_mb or total_mb()
        return self.config.limits.spec_for(asked, root, isinstance(self.backend, ExactBackend), host_mb)

    async def create(
        self,
        request: SandboxRequest,
        is_jupyters: bool = False,
        tenant: str = DEFAULT_TENANT,
        if_unclaimed: OnUnclaimed | None = None,
    ) -> LiveSandbox:
        """Start a sandbox. If the caller is cancelled once it is listed, it lives on, and goes to `if_unclaimed`."""
        sandboxes: list[LiveSandbox] = []
        try:
            async with self._scheduler.placing(self, request) if self._scheduler else contextlib.nullcontext():
                spec = self._spec_for(request)
                await self._check_may_pause(request.on_expiry, tenant)
                room = await self._reserve(1, spec, tenant)
                sandboxes = await self._run_start(self._create(request, spec, is_jupyters, tenant), room, if_unclaimed)
        except asyncio.CancelledError:
            # It is listed already if the scheduler was telling the cluster of it.
            if sandboxes and if_unclaimed:
                if_unclaimed(sandboxes[0])
            raise
        return sandboxes[0]

    async def fork(
        self, parent: LiveSandbox, request: ForkRequest, if_unclaimed: OnUnclaimed | None = None
    ) -> list[LiveSandbox]:
        """Start copies of a sandbox: all of them, or none."""
        self.config.limits.check(ttl=request.ttl)
        spec = self.config.limits.spec_for_saved(parent.stored().shape)
        if request.count > 1:
            check_fits_host(self.config, spec.memory_mb, request.count)
        await self._check_may_pause(parent.stored().on_expiry, parent.stored().tenant)
        room = await self._reserve(request.count, spec, parent.stored().tenant)
        return await self._run_start(self._fork(parent, request, spec), room, if_unclaimed)

    def register(self, sandbox: LiveSandbox) -> None:
        """List a sandbox, and count it against its tenant's quota, until it ends."""
        if self._scheduler:
            self._scheduler.on_registered(sandbox)
        sandbox.on_end = self._on_end
        self._live[sandbox.id] = self._by_kernel[sandbox.kernel_id] = sandbox
        self.quotas.hold_sandbox(sandbox.stored())

    async def evict(self, sandbox: LiveSandbox, reason: str) -> None:
        """Drop a paused sandbox that moves to another node. Unlike an end, this is neither audited nor remembered."""
        sandbox.on_end = self._unregister
        await sandbox.destroy(reason)

    def destroy_soon(self, sandbox: LiveSandbox) -> None:
        self._tasks.spawn(sandbox.destroy())

    def remember_end(self, sandbox_id: str, reason: str | None, tenant: str) -> None:
        self._ends[sandbox_id] = reason, tenant
        if len(self._ends) > REMEMBERED_ENDS:
            self._ends.popitem(last=False)

    def is_live(self, sandbox_id: str) -> bool:
        return sandbox_id in self._live

    def knows(self, sandbox_id: str) -> bool:
        """Return whether the sandbox is live here, or has lately ended here."""
        return sandbox_id in self._live or sandbox_id in self._ends

    def tenant_of(self, sandbox_id: str) -> str | None:
        """Return the tenant of a sandbox that is live or has lately ended."""
        if sandbox := self._live.get(sandbox_id):
            return sandbox.stored().tenant
        if sandbox_id in self._ends:
            return self._ends[sandbox_id][1]
        # Only a cluster without a database forgets what a lost node had, and that has no other tenant.
        return DEFAULT_TENANT if self._why_lost(sandbox_id) else None

    def get(self, sandbox_id: str) -> LiveSandbox:
        if not (reason := self._why_lost(sandbox_id)):
            if sandbox := self._live.get(sandbox_id):
                return sandbox
            reason = self._ends[sandbox_id][0] if sandbox_id in self._ends else None
        raise SandboxNotFound(f"sandbox {sandbox_id} has ended: {reason}") if reason else no_such_sandbox(sandbox_id)

    def with_kernel(self, kernel_id: str) -> LiveSandbox | None:
        return self._by_kernel.get(kernel_id)

    def all(self) -> list[LiveSandbox]:
        return list(self._live.values())

    async def stop_starting(self) -> None:
        """Refuse new sandboxes, and empty the pools."""
        self._closed = True
        self.data.stop()
        await self.pool.close()
        await self.images.close()

    async def close(self, spare_paused: bool = False) -> None:
        """End the sandboxes, and then the services that they use. A step that fails skips none of the later ones."""
        async with contextlib.AsyncExitStack() as steps:
            # They run from the last to the first.
            steps.push_async_callback(self.audit.close)
            steps.callback(self.snapshots.close)
            steps.push_async_callback(self.data.close)
            steps.push_async_callback(self.backend.close)
            steps.push_async_callback(self._destroy_all, spare_paused)
            steps.push_async_callback(self.stop_starting)

    async def _destroy_all(self, spare_paused: bool) -> None:
        # Starts are not awaited first, since a fork may be waiting for its parent's cell.
        for sandbox in self.all():
            if not (spare_paused and sandbox.is_paused):
                self._tasks.spawn(sandbox.destroy("firecell was shut down"))
        await self._tasks.join()

    def _why_lost(self, sandbox_id: str) -> str | None:
        return self._scheduler.why_lost(sandbox_id) if self._scheduler else None

    def _spec_for(self, request: SandboxRequest) -> MachineSpec:
        limits = self.config.limits
        limits.check(ttl=request.ttl)
        if request.checkpoint:
            spec = limits.spec_for_saved(self.checkpoints.get(request.checkpoint).shape)
            if request.image not in (None, spec.image_name):
                raise InvalidRequest(f"the checkpoint has the image {spec.image_name}, and takes no other")
            if request.root not in (None, spec.root):
                raise InvalidRequest(f"the checkpoint has {'' if spec.root else 'no '}`root`, and so has each copy")
            return spec
        limits.check_root(request.root)
        if request.root and self.backend.name == "process":
            raise InvalidRequest(_WHY_PROCESS_HAS_NO_ROOT)
        is_default = not (request.limits or request.root)
        spec = self._default_spec if is_default else self.spec_for(request.limits or Limits(), bool(request.root))
        check_fits_host(self.config, spec.memory_mb)
        return self.images.spec_with_image(spec, request.image)

    async def _check_may_pause(self, on_expiry: OnExpiry, tenant: str) -> None:
        """Refuse a sandbox that would pause at its expiry, if there is no room for snapshots.

        Its files would be kept even beyond a quota, so no further sandbox may count on that.
        """
        if on_expiry != "destroy":
            self.quotas.check_snapshots_held(tenant)
            await self.journal.make_room(0, tenant)

    async def _reserve(self, count: int, spec: MachineSpec, tenant: str) -> contextlib.ExitStack:
        """Reserve quota and capacity. The quota comes first, so that a tenant over it takes no place in the queue."""
        with contextlib.ExitStack() as room:
            if self._scheduler:
                room.enter_context(await self._scheduler.count_start(tenant, count, spec))
            room.enter_context(self.quotas.starting(tenant, count, spec))
            room.enter_context(await self.capacity.reserve(Load.of_new(count, spec)))
            if self._closed:
                raise SandboxFailed("firecell is shutting down")
            return room.pop_all()

    def _on_checkpoint_deleted(self, checkpoint: Checkpoint) -> None:
        if sandbox := self._live.get(checkpoint.sandbox_id):
            sandbox.undo.forget_checkpoint(checkpoint.id)
        self.data.sweep_soon()

    async def _run_start(
        self, work: Coroutine[Any, Any, list[LiveSandbox]], room: contextlib.ExitStack, if_unclaimed: OnUnclaimed | None
    ) -> list[LiveSandbox]:
        """Run a start in a task of its own, which holds `room` and cleans up even if the caller is cancelled."""

        async def start_in_room() -> list[LiveSandbox]:
            with room:
                return await work

        starting = self._tasks.spawn(start_in_room())
        self._starting[starting] = outcome = asyncio.shield(starting)
        starting.add_done_callback(self._starting.pop)
        try:
            with tracing.span("firecell.create", {"firecell.backend": self.backend.name}):
                return await outcome
        except asyncio.CancelledError:
            if if_unclaimed and starting.done() and not (starting.cancelled() or starting.exception()):
                for sandbox in starting.result():
                    if_unclaimed(sandbox)
            raise

    async def _create(
        self, request: SandboxRequest, spec: MachineSpec, is_jupyters: bool, tenant: str
    ) -> list[LiveSandbox]:
        if request.network:
            self.egress.operator_policy.check(request.network, tenant)
        if request.checkpoint:
            saved, snapshot = self.checkpoints.use(request.checkpoint)
            saved_policy = EgressPolicy(saved.network, self.egress.operator_policy, tenant)
            saved_policy.check_includes(request.network or Network(), "the checkpoint")
            self.data.check_restorable(saved.shape.data, tenant)
            self.data.pin_for_task(saved.shape.data)
            if snapshot.losses and saved.accept_loss is False and not request.accept_loss:
                raise losses.refusal(snapshot.losses)
            accept_loss = bool(request.accept_loss or saved.accept_loss)
            instance = await self.snapshots.restore(
                snapshot, RestoreRequest(spec, sandbox_id := _new_id(), is_copy=True, accept_loss=accept_loss)
            )
            sandbox = await self._sandbox_around(instance, sandbox_id, saved.env, saved.unreported_losses)
            # Its parent's policy may have been narrowed meanwhile.
            network = request.network or saved.network
            if saved.network != saved_policy.network:
                network = EgressPolicy(saved.network, self.egress.operator_policy, tenant).intersection(network)
            request = replace(request, network=RequestedNetwork.of(network))
        else:
            if request.data:
                spec = dataclasses.replace(spec, data=await self.data.grant(request.data, tenant))
            spare = self.pool.take() if spec == self._default_spec else self.images.take_spare(spec)
            sandbox = spare or await self._start_blank(spec)
            self.images.keep_spares(spec)
        return await self._assign([sandbox], request, None if is_jupyters else self._default_ttl_s, tenant, is_jupyters)

    async def _fork(self, parent: LiveSandbox, request: ForkRequest, spec: MachineSpec) -> list[LiveSandbox]:
        stored, (first, *others) = parent.stored(), [_new_id() for _ in range(request.count)]
        self.data.pin_for_task(stored.shape.data)
        taking = parent.snapshot_for_copies(request.accept_loss)
        snapshot, blank = await self.snapshots.with_blank_instance(taking, spec, first)
        inherited_losses = parent.stored().unreported_losses

        async def copy(sandbox_id: str, blank: Instance | None = None) -> LiveSandbox:
            instance = await self.snapshots.restore(
                snapshot, RestoreRequest(spec, sandbox_id, is_copy=True, blank=blank, accept_loss=request.accept_loss)
            )
            return await self._sandbox_around(
                instance, sandbox_id, stored.env, inherited_losses, parent.stored().ran_by_now_s()
            )

        try:
            outcomes = await asyncio.gather(copy(first, blank), *map(copy, others), return_exceptions=True)
        finally:
            self._tasks.spawn(snapshot.discard())
        children = [one for one in outcomes if isinstance(one, LiveSandbox)]
        if failure := next((one for one in outcomes if isinstance(one, BaseException)), None):
            await asyncio.gather(*(child.destroy() for child in children))
            raise failure
        metadata = stored.metadata if request.metadata is None else request.metadata
        ttl_s = request.ttl or (None if stored.has_default_ttl else stored.ttl_s)
        inherited = SandboxRequest(ttl=ttl_s, metadata=metadata, pause_after=stored.pause_after_s)
        inherited.on_expiry, inherited.auto_resume = stored.on_expiry, stored.auto_resume
        # As it is now, and not as it was when the fork began to wait.
        inherited.network = RequestedNetwork.of(parent.stored().network)
        return await self._assign(
            children, inherited, stored.ttl_s or self._default_ttl_s, stored.tenant, parent_id=parent.id
        )

    async def _assign(
        self,
        sandboxes: list[LiveSandbox],
        request: SandboxRequest,
        default_ttl_s: float | None,
        tenant: str,
        is_jupyters: bool = False,
        parent_id: str | None = None,
    ) -> list[LiveSandbox]:
        """Give started sandboxes to their tenant and list them, or else destroy them all."""
        try:
            if self._closed:
                raise SandboxFailed("firecell is shutting down")
            # This is the last moment to give up. Once it is listed, a client that lost its answer may find and use it.
            if (task := asyncio.current_task()) and self._starting[task].cancelled():
                raise SandboxFailed("nobody is waiting for it")
            for sandbox in sandboxes:
                sandbox.assign(request, default_ttl_s, is_jupyters, tenant)
        except BaseException:
            await asyncio.gather(*(sandbox.destroy("it did not start") for sandbox in sandboxes))
            raise
        for sandbox in sandboxes:
            self.register(sandbox)
            sandbox.auditor.record_created(sandbox.info(), request, parent_id)
            _log.info("sandbox %s started", sandbox.id, extra={"fields": {"sandbox": sandbox.id, "tenant": tenant}})
        return sandboxes

    def _audit_contacts(self, stored: StoredSandbox, contacts: list[Contact]) -> None:
        Auditor(self.audit, lambda: stored).record_entry("background", network=contacts)

    async def _start_spare(self, spec: MachineSpec | None = None) -> LiveSandbox:
        if shortage := self.capacity.host_shortage():
            raise CapacityExceeded(shortage)
        return await self._start_blank(spec or self._default_spec, is_spare=True)

    async def _start_blank(self, spec: MachineSpec, is_spare: bool = False) -> LiveSandbox:
        """Start a sandbox that belongs to nobody yet."""
        instance = await self.launcher.start(spec, sandbox_id := _new_id())
        if is_spare:
            await warm_up(instance)
        return await self._sandbox_around(instance, sandbox_id, {}, [])

    async def _sandbox_around(
        self, instance: Instance, sandbox_id: str, env: dict[str, str], inherited_losses: list[str], ran_s: float = 0
    ) -> LiveSandbox:
        """Make a sandbox of an instance. A copy also reports the losses that its original had not yet reported."""
        async with instance.closing_on_error():
            instance.check_not_ended()
            now, kernel_id = datetime.datetime.now(datetime.UTC), str(uuid.uuid4())
            stored = StoredSandbox(
                id=sandbox_id, kernel_id=kernel_id, shape=instance.spec, created_at=now, env=env, ran_s=ran_s
            )
            stored.lost, stored.losses = instance.lost, instance.losses
            stored.unreported_losses = stored.unshown_losses = losses.merged(inherited_losses, instance.losses)
            return LiveSandbox(stored, instance, self.services)

    def _unregister(self, sandbox: LiveSandbox) -> None:
        del self._live[sandbox.id], self._by_kernel[sandbox.kernel_id]
        self.quotas.release_sandbox(sandbox.stored())

    def _on_end(self, sandbox: LiveSandbox) -> None:
        self._unregister(sandbox)
        sandbox.auditor.end(sandbox.end_reason)
        self.remember_end(sandbox.id, sandbox.end_reason, sandbox.stored().tenant)
        log_end(sandbox.stored(), sandbox.end_reason or "")
        # So that `close` waits for its teardown.
        self.destroy_soon(sandbox)
        if sandbox.stored().shape.data:
            self.data.sweep_soon()

    def _written_bytes(self) -> int:
        return sum(sandbox.disk_bytes() for sandbox in self.all())

    def _versions_in_use(self) -> list[DatasetVersion]:
        holders = [*(sandbox.stored().shape for sandbox in self.all()), *(one.shape for one in self.checkpoints.all())]
        return [version for spec in holders for version in spec.data]


def log_end(stored: StoredSandbox, reason: str) -> None:
    """Log a sandbox's end. What follows a colon may be the guest's own words, and so goes in a field."""
    cause, _, detail = reason.partition(": ")
    fields = {"sandbox": stored.id, "tenant": stored.tenant, "detail": detail or None}
    _log.info("sandbox %s ended: %s", stored.id, cause, extra={"fields": fields})


def why_culled(idle_limit_s: float) -> str:
    return f"its kernel was idle, with no client, for {idle_limit_s:g} s"


def no_such_sandbox(sandbox_id: str) -> SandboxNotFound:
    return SandboxNotFound(f"there is no sandbox {sandbox_id[:200]!r}")


def _new_id() -> str:
    return f"sb{secrets.token_hex(10)}"
