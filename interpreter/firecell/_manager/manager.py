"""The sandboxes of one gateway or one embedding program."""

import asyncio
import contextlib
import dataclasses
import datetime
import logging
import secrets
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from firecell._accounting.capacity import Capacity, Load, check_fits_host
from firecell._accounting.quotas import Quotas
from firecell._audit.auditor import Auditor
from firecell._audit.services import AuditServices
from firecell._audit.trail import AUDIT_FOLDER
from firecell._backends.base import Backend, Machine
from firecell._config import Config
from firecell._config.limits import hard_limits
from firecell._datasources.sources import DataSources
from firecell._egress.policy import EgressPolicy
from firecell._egress.proxy import SharedEgress
from firecell._errors import CapacityExceeded, FirecellError, InvalidRequest, SandboxFailed, SandboxNotFound
from firecell._execution.history import Histories, HistoryStore
from firecell._execution.record import StoredRecord
from firecell._kernels.kernel import Kernel
from firecell._kernels.launcher import rehearse
from firecell._kernels.recovery import AdoptedKernel
from firecell._manager.images import NamedImages
from firecell._manager.pool import Pool
from firecell._models.callers import DEFAULT_TENANT
from firecell._models.checkpoints import ForkRequest
from firecell._models.machines import DatasetVersion, MachineSpec
from firecell._models.network import Contact, Network, RequestedNetwork
from firecell._models.sandboxes import BackendInfo, Limits, OnExpiry, SandboxRequest
from firecell._models.stored import StoredSandbox
from firecell._sandbox.sandbox import LiveSandbox, Services
from firecell._snapshots.checkpoints import Checkpoints
from firecell._snapshots.journal import Journal
from firecell._snapshots.snapshots import Snapshots
from firecell._util import tracing

REMEMBERED_ENDS = 10_000

_log = logging.getLogger("firecell")

OnUnclaimed = Callable[[LiveSandbox], None]


class Manager:
    # Otherwise it shares the copies of data sources with the other programs that use its data directory.
    _has_own_editions = True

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
    ) -> None:
        """Records of executions go in `archive`, or in nameless files under `data_dir` or the temporary folder.

        Checkpoints and paused sandboxes go in `kept_in`, or else in a folder that goes when this process does.
        """
        self.journal = journal = journal or Journal()
        self.config = config = config or Config()
        self.backend = backend
        self.quotas = Quotas(config.quotas)
        self.snapshots = Snapshots(backend, data_dir, kept_in, journal, self.quotas)
        self.checkpoints = Checkpoints(self.snapshots, journal)
        self.data = DataSources(
            config.data,
            data_dir,
            bool(kept_in) and self._has_own_editions,
            self._editions_in_use,
            config.secret_files(),
        )
        self.checkpoints.on_delete = self.data.sweep_soon
        self.capacity = Capacity(config.capacity)
        self._default_shape = config.limits.spec_for(Limits())
        self.egress = SharedEgress(config)
        self.audit = AuditServices(config, data_dir / AUDIT_FOLDER if data_dir and kept_in else None)
        self.egress.listeners.append(self._note_contacts)
        self._services = Services(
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
        self.images = NamedImages(backend.name, data_dir, self._default_shape, pool_size, self._start_spare)
        self._default_ttl_s = config.limits.default.ttl or default_ttl_s
        self._live: dict[str, LiveSandbox] = {}
        self._by_kernel: dict[str, LiveSandbox] = {}
        # The reason for each, and whose it was.
        self._ends: OrderedDict[str, tuple[str | None, str]] = OrderedDict()
        # Each with the future that its client waits for.
        self._starting: dict[asyncio.Task[Any], asyncio.Future[list[LiveSandbox]]] = {}
        self._releasing: set[asyncio.Task[None]] = set()
        self._closed = False

    def backend_info(self) -> BackendInfo:
        return BackendInfo(
            name=self.backend.name,
            soft_limits=self.backend.soft_limits,
            abilities=self.snapshots.abilities(),
            hard_limits=hard_limits(self.backend.soft_limits),
            ceilings=self.config.limits.ceilings(),
        )

    async def create(
        self,
        request: SandboxRequest,
        is_jupyters: bool = False,
        tenant: str = DEFAULT_TENANT,
        if_unclaimed: OnUnclaimed | None = None,
    ) -> LiveSandbox:
        """If the caller is cancelled once the sandbox is listed, it lives on, and `if_unclaimed` is given it."""
        limits = self.config.limits
        limits.check(ttl=request.ttl)
        if request.checkpoint:
            shape = limits.spec_for_saved(self.checkpoints.get(request.checkpoint).shape)
            if request.image not in (None, shape.image_name):
                raise InvalidRequest(f"the checkpoint has the image {shape.image_name}, and takes no other")
        else:
            shape = limits.spec_for(request.limits) if request.limits else self._default_shape
            check_fits_host(self.config, shape.memory_mb)
            shape = self.images.spec_with_image(shape, request.image)
        await self._check_may_pause(request.on_expiry, tenant)
        room = await self._reserve(1, shape, tenant)
        (sandbox,) = await self._make(self._create(request, shape, is_jupyters, tenant), room, if_unclaimed)
        return sandbox

    async def fork(
        self, parent: LiveSandbox, request: ForkRequest, if_unclaimed: OnUnclaimed | None = None
    ) -> list[LiveSandbox]:
        """All of the children, or none."""
        self.config.limits.check(ttl=request.ttl)
        shape = self.config.limits.spec_for_saved(parent.stored().shape)
        if request.count > 1:
            check_fits_host(self.config, shape.memory_mb, request.count)
        await self._check_may_pause(parent.stored().on_expiry, parent.stored().tenant)
        room = await self._reserve(request.count, shape, parent.stored().tenant)
        return await self._make(self._fork(parent, request, shape), room, if_unclaimed)

    def destroy_soon(self, sandbox: LiveSandbox) -> None:
        self._in_background(sandbox.destroy())

    async def adopt(
        self,
        facts: StoredSandbox,
        machine: Machine | None,
        records: Iterable[tuple[int, StoredRecord]] = (),
        was_rescued: bool = False,
    ) -> LiveSandbox:
        """Take in a sandbox that an earlier process left: running in `machine`, or paused.

        One that `was_rescued` expired while there was no gateway, and its custodian saved its files.
        """
        sandbox = self._register(LiveSandbox(facts, AdoptedKernel(machine, facts.shape), self._services))
        # It has then ended, with the reason.
        with contextlib.suppress(SandboxFailed):
            await sandbox.recover(records, facts.is_kernel_dead, was_rescued)
        if machine and (reason := self.data.why_withdrawn(facts.shape.data, facts.tenant)):
            await _put_away(sandbox, reason)
        return sandbox

    def remember_end(self, sandbox_id: str, reason: str | None, tenant: str) -> None:
        self._ends[sandbox_id] = reason, tenant
        if len(self._ends) > REMEMBERED_ENDS:
            self._ends.popitem(last=False)

    def write_off(self, facts: StoredSandbox, reason: str) -> None:
        """A sandbox that an earlier process left, and that cannot be taken in."""
        self.remember_end(facts.id, reason, facts.tenant)
        Auditor(self.audit, lambda: facts).end(reason)

    def is_live(self, sandbox_id: str) -> bool:
        return sandbox_id in self._live

    def tenant_of(self, sandbox_id: str) -> str | None:
        """Also of one that has lately ended."""
        if sandbox := self._live.get(sandbox_id):
            return sandbox.stored().tenant
        return self._ends[sandbox_id][1] if sandbox_id in self._ends else None

    def get(self, sandbox_id: str) -> LiveSandbox:
        if sandbox := self._live.get(sandbox_id):
            return sandbox
        if sandbox_id in self._ends and (reason := self._ends[sandbox_id][0]):
            raise SandboxNotFound(f"sandbox {sandbox_id} has ended: {reason}")
        raise no_such_sandbox(sandbox_id)

    def with_kernel(self, kernel_id: str) -> LiveSandbox | None:
        return self._by_kernel.get(kernel_id)

    def all(self) -> list[LiveSandbox]:
        return list(self._live.values())

    async def stop_starting(self) -> None:
        self._closed = True
        self.data.stop()
        await self.pool.close()
        await self.images.close()

    async def close(self, spare_paused: bool = False) -> None:
        await self.stop_starting()
        doomed = [sandbox for sandbox in self.all() if not (spare_paused and sandbox.is_paused)]
        # The sandboxes first, since a fork may be waiting for its parent's cell.
        await asyncio.gather(*(sandbox.destroy("firecell was shut down") for sandbox in doomed))
        await asyncio.gather(*self._starting, return_exceptions=True)
        await asyncio.gather(*self._releasing)
        await self.backend.close()
        await self.data.close()
        self.snapshots.close()
        await self.audit.close()

    async def _check_may_pause(self, on_expiry: OnExpiry, tenant: str) -> None:
        """At its expiry a sandbox's files are kept even beyond a quota, so none more may count on that."""
        if on_expiry != "destroy":
            self.quotas.check_snapshots_held(tenant)
            await self.journal.make_room(0, tenant)

    async def _reserve(self, count: int, shape: MachineSpec, tenant: str) -> contextlib.ExitStack:
        """The quota first, so that a tenant who is over it takes no place among those who wait."""
        with contextlib.ExitStack() as room:
            room.enter_context(self.quotas.starting(tenant, count, shape.memory_mb))
            room.enter_context(await self.capacity.reserve(Load.of_new(count, shape.memory_mb)))
            if self._closed:
                raise SandboxFailed("firecell is shutting down")
            return room.pop_all()

    async def _make(
        self, work: Coroutine[Any, Any, list[LiveSandbox]], room: contextlib.ExitStack, if_unclaimed: OnUnclaimed | None
    ) -> list[LiveSandbox]:
        async def start_in_room() -> list[LiveSandbox]:
            with room:
                return await work

        starting = asyncio.create_task(start_in_room())
        self._starting[starting] = outcome = asyncio.shield(starting)
        starting.add_done_callback(self._note_started)
        try:
            with tracing.span("firecell.create", {"firecell.backend": self.backend.name}):
                return await outcome
        except asyncio.CancelledError:
            if if_unclaimed and starting.done() and not (starting.cancelled() or starting.exception()):
                for sandbox in starting.result():
                    if_unclaimed(sandbox)
            raise

    async def _create(
        self, request: SandboxRequest, shape: MachineSpec, is_jupyters: bool, tenant: str
    ) -> list[LiveSandbox]:
        if request.network:
            self.egress.operator_policy.check(request.network, tenant)
        if request.checkpoint:
            saved, snapshot = self.checkpoints.use(request.checkpoint)
            saved_policy = EgressPolicy(saved.network, self.egress.operator_policy, tenant)
            saved_policy.check_includes(request.network or Network(), "the checkpoint")
            self.data.check_restorable(saved.shape.data, tenant)
            self.data.pin_for_task(saved.shape.data)
            kernel = await self.snapshots.start_from(snapshot, shape, sandbox_id := _new_id(), is_copy=True)
            sandbox = await self._around(kernel, sandbox_id, shape, saved.env, saved.info.lost_variables)
            # Its parent's policy may have been narrowed meanwhile.
            network = request.network or saved.network
            if saved.network != saved_policy.network:
                network = EgressPolicy(saved.network, self.egress.operator_policy, tenant).intersection(network)
            request = replace(request, network=RequestedNetwork.of(network))
        else:
            if request.data:
                shape = dataclasses.replace(shape, data=await self.data.grant(request.data, tenant))
            spare = self.pool.take() if shape == self._default_shape else self.images.take_spare(shape)
            sandbox = spare or await self._start(shape)
            self.images.keep_spares(shape)
        return await self._hand_over(
            [sandbox], request, None if is_jupyters else self._default_ttl_s, tenant, is_jupyters
        )

    async def _fork(self, parent: LiveSandbox, request: ForkRequest, shape: MachineSpec) -> list[LiveSandbox]:
        facts, (first, *others) = parent.stored(), [_new_id() for _ in range(request.count)]
        self.data.pin_for_task(facts.shape.data)
        taking = parent.snapshot_for_copies(request.accept_loss)
        snapshot, blank = await self.snapshots.with_head_start(taking, shape, first)

        async def copy(sandbox_id: str, blank: Kernel | None = None) -> LiveSandbox:
            kernel = await self.snapshots.start_from(snapshot, shape, sandbox_id, is_copy=True, blank=blank)
            return await self._around(
                kernel, sandbox_id, shape, facts.env, snapshot.lost, parent.stored().ran_by_now_s()
            )

        try:
            outcomes = await asyncio.gather(copy(first, blank), *map(copy, others), return_exceptions=True)
        finally:
            self._in_background(snapshot.discard())
        children = [one for one in outcomes if isinstance(one, LiveSandbox)]
        if failure := next((one for one in outcomes if isinstance(one, BaseException)), None):
            await asyncio.gather(*(child.destroy() for child in children))
            raise failure
        metadata = facts.metadata if request.metadata is None else request.metadata
        ttl_s = request.ttl or (None if facts.has_default_ttl else facts.ttl_s)
        inherited = SandboxRequest(ttl=ttl_s, metadata=metadata, pause_after=facts.pause_after_s)
        inherited.on_expiry, inherited.auto_resume = facts.on_expiry, facts.auto_resume
        # As it is now, and not as it was when the fork began to wait.
        inherited.network = RequestedNetwork.of(parent.stored().network)
        return await self._hand_over(
            children, inherited, facts.ttl_s or self._default_ttl_s, facts.tenant, parent_id=parent.id
        )

    async def _hand_over(
        self,
        sandboxes: list[LiveSandbox],
        request: SandboxRequest,
        default_ttl_s: float | None,
        tenant: str,
        is_jupyters: bool = False,
        parent_id: str | None = None,
    ) -> list[LiveSandbox]:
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
            self._register(sandbox)
            sandbox.auditor.record_created(sandbox.info(), request, parent_id)
            _log.info("sandbox %s started", sandbox.id, extra={"fields": {"sandbox": sandbox.id, "tenant": tenant}})
        return sandboxes

    def _note_contacts(self, facts: StoredSandbox, contacts: list[Contact]) -> None:
        Auditor(self.audit, lambda: facts).record_entry("background", network=contacts)

    def _register(self, sandbox: LiveSandbox) -> LiveSandbox:
        sandbox.on_end = self._forget
        self._live[sandbox.id] = self._by_kernel[sandbox.kernel_id] = sandbox
        self.quotas.hold_sandbox(sandbox.stored())
        return sandbox

    async def _start_spare(self, shape: MachineSpec | None = None) -> LiveSandbox:
        if shortage := self.capacity.host_shortage():
            raise CapacityExceeded(shortage)
        return await self._start(shape or self._default_shape, is_spare=True)

    async def _start(self, shape: MachineSpec, is_spare: bool = False) -> LiveSandbox:
        """A sandbox that belongs to nobody yet."""
        kernel = await self.snapshots.start_blank(shape, sandbox_id := _new_id())
        if is_spare:
            await rehearse(kernel)
        return await self._around(kernel, sandbox_id, shape, {}, [])

    async def _around(
        self,
        kernel: Kernel,
        sandbox_id: str,
        shape: MachineSpec,
        env: dict[str, str],
        lost: list[str],
        ran_s: float = 0,
    ) -> LiveSandbox:
        if kernel.failure:
            await kernel.discard()
            kernel.check_not_ended()
        now = datetime.datetime.now(datetime.UTC)
        facts = StoredSandbox(
            id=sandbox_id, kernel_id=kernel.id, shape=shape, created_at=now, env=env, lost=lost, ran_s=ran_s
        )
        return LiveSandbox(facts, kernel, self._services)

    def _note_started(self, starting: asyncio.Task[list[LiveSandbox]]) -> None:
        if self._starting.pop(starting).cancelled() and not starting.cancelled():
            # Nobody is left to tell, and asyncio would log it.
            starting.exception()

    def _forget(self, sandbox: LiveSandbox) -> None:
        del self._live[sandbox.id], self._by_kernel[sandbox.kernel_id]
        sandbox.auditor.end(sandbox.end_reason)
        self.quotas.release_sandbox(sandbox.stored())
        self.remember_end(sandbox.id, sandbox.end_reason, sandbox.stored().tenant)
        log_end(sandbox.stored(), sandbox.end_reason or "")
        self.destroy_soon(sandbox)
        if sandbox.stored().shape.data:
            self.data.sweep_soon()

    def _editions_in_use(self) -> list[DatasetVersion]:
        holders = [*(sandbox.stored().shape for sandbox in self.all()), *(one.shape for one in self.checkpoints.all())]
        return [edition for shape in holders for edition in shape.data]

    def _in_background(self, release: Coroutine[Any, Any, None]) -> None:
        releasing = asyncio.create_task(release)
        self._releasing.add(releasing)
        releasing.add_done_callback(self._releasing.discard)


async def _put_away(sandbox: LiveSandbox, reason: str) -> None:
    """It may not run on. Paused, it loses nothing if the operator has only made a mistake."""
    if not sandbox.is_running_code:
        with contextlib.suppress(FirecellError):
            await sandbox.pause()
            _log.warning("sandbox %s is paused: %s", sandbox.id, reason)
            return
    await sandbox.destroy(reason)


def log_end(facts: StoredSandbox, reason: str) -> None:
    """What follows a colon may be the guest's own words."""
    cause, _, detail = reason.partition(": ")
    fields = {"sandbox": facts.id, "tenant": facts.tenant, "detail": detail or None}
    _log.info("sandbox %s ended: %s", facts.id, cause, extra={"fields": fields})


def why_culled(idle_limit_s: float) -> str:
    return f"its kernel was idle, with no client, for {idle_limit_s:g} s"


def no_such_sandbox(sandbox_id: str) -> SandboxNotFound:
    return SandboxNotFound(f"there is no sandbox {sandbox_id[:200]!r}")


def _new_id() -> str:
    return f"sb{secrets.token_hex(10)}"
