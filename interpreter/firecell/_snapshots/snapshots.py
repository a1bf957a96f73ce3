"""The two operations under checkpoints, atomic cells, forks and pauses: take a snapshot, and restore one."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Collection
from enum import Enum
from pathlib import Path

from firecell._accounting.host_disk import HostDisk
from firecell._accounting.quotas import Quotas
from firecell._backends.base import ExactBackend
from firecell._errors import SnapshotUnusable, VariablesNotCarried
from firecell._kernels.context import Context, ContextSet
from firecell._kernels.instance import Instance
from firecell._kernels.launcher import Launcher
from firecell._models import losses
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Abilities
from firecell._models.stored import EVERY_VARIABLE, StoredSandbox
from firecell._snapshots import manifest, pending, scratch
from firecell._snapshots.carried import CarriedStrategy, FilesStrategy
from firecell._snapshots.exact import ExactStrategy
from firecell._snapshots.journal import Journal
from firecell._snapshots.snapshot import AtomicSnapshot, Snapshot
from firecell._snapshots.strategy import Purpose, RestoreRequest, SaveRequest, Strategy, translating_disk_errors
from firecell._util.data_dir import data_dir
from firecell._util.files import sync

_CARRIED = ("files", "variables")
_IN_MEMORY = (*_CARRIED, "unpicklable_variables", "table_handles")
_EVERYTHING = (*_CARRIED, "unpicklable_variables", "processes", "threads", "table_handles")


class Scope(Enum):
    WHOLE = "memory and files"
    FILES = "files alone"
    LAST_RESORT = "the files that can be read, even beyond a quota"


class Snapshots:
    """It picks the strategy, and does all that is the same for each: folders, checksums, quotas and uploads."""

    def __init__(
        self,
        launcher: Launcher,
        chosen_data_dir: Path | None,
        kept_in: Path | None,
        journal: Journal,
        quotas: Quotas,
        disk: HostDisk,
        mask: Callable[[str], str] = str,
    ) -> None:
        """Without `kept_in`, no snapshot outlives this process. `mask` is applied to each loss."""
        self.mask = mask
        self.backend = backend = launcher.backend
        self._launcher = launcher
        self._files = FilesStrategy(launcher, chosen_data_dir)
        self.strategy: Strategy = CarriedStrategy(launcher, chosen_data_dir)
        self._by_kind: dict[str, Strategy] = {one.kind: one for one in (self._files, self.strategy)}
        self._data_dir = chosen_data_dir
        if isinstance(backend, ExactBackend):
            self.strategy = self._by_kind[ExactStrategy.kind] = ExactStrategy(backend, launcher)
            # The backend links a snapshot's files, which must be on the file system of its own.
            self._data_dir = data_dir(chosen_data_dir)
        self._kept_in = kept_in
        self._journal = journal
        self._quotas = quotas
        self._disk = disk
        self._scratch: scratch.ScratchFolder | None = None

    def abilities(self) -> Abilities:
        is_exact = self.strategy.keeps_processes
        return Abilities(
            snapshots=self.strategy.kind,
            keeps=list(_EVERYTHING if is_exact else _CARRIED),
            rollback_keeps=list(_EVERYTHING if is_exact else _IN_MEMORY),
            pause_keeps=list(_EVERYTHING),
        )

    def strategy_for(self, scope: Scope) -> Strategy:
        return self.strategy if scope is Scope.WHOLE else self._files

    def named(self, snapshot_id: str) -> Snapshot:
        assert self._kept_in
        return Snapshot(self._kept_in / snapshot_id)

    def kept(self, snapshot_id: str, tenant: str, size_bytes: int | None = None) -> Snapshot:
        """Open a snapshot that an earlier process kept, and count it against its tenant's quota."""
        snapshot = self.named(snapshot_id)
        snapshot.remote = self._journal.remote
        snapshot.on_discard = self._quotas.hold_snapshot(tenant, size_bytes or snapshot.size_bytes())
        return snapshot

    def of_atomic_cell(self, stored: AtomicSnapshot) -> Snapshot:
        return Snapshot(self.named(stored.snapshot_id).folder, stored.manifest).lacking(stored.lost, stored.losses)

    def check_undoable(self, context: Context, accept_loss: bool) -> None:
        """Refuse an atomic cell whose rollback would empty the very context that it runs in."""
        if context.language == "python" or self.strategy.keeps_processes or accept_loss:
            return
        if context.stored().has_state:
            raise VariablesNotCarried(
                f"a rollback would lose {losses.phrase_for(f'{context.id}:{EVERY_VARIABLE}')}, since those of "
                f"{context.language} cannot be saved. Run it without `atomic`, or with `accept_loss`."
            )

    def sweep(self, keep: Collection[str]) -> None:
        """Remove all other snapshots that an earlier process kept, or had half written."""
        for folder in self._kept_in.glob("*") if self._kept_in else ():
            if folder.name not in keep:
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()
            self._scratch = None

    async def take(
        self,
        instance: Instance,
        contexts: ContextSet,
        tenant: str,
        purpose: Purpose,
        accept_loss: bool,
        scope: Scope = Scope.WHOLE,
    ) -> Snapshot:
        """Save an instance in which no cell and no transfer runs. It runs on, whatever happens.

        The snapshot names what it lacks. Only a fork is refused for that, unless `accept_loss` is set.
        """
        is_last_resort = scope is Scope.LAST_RESORT
        if purpose is Purpose.KEEP and not is_last_resort:
            self._quotas.check_snapshot(tenant, size_bytes=1)
        strategy = self.strategy_for(scope)
        machine_bytes = instance.spec.memory_mb * 2**20 + instance.disk_bytes() if strategy.keeps_processes else 0
        # The last resort of a sandbox that is about to end may take the room that was kept for its disk.
        own_bytes = instance.unwritten_bytes() if is_last_resort else 0

        def check_room(size_bytes: int) -> None:
            self._disk.check_room(size_bytes - own_bytes)

        with translating_disk_errors():
            folder = self._root(purpose) / f"cp{secrets.token_hex(10)}.partial"
            folder.mkdir(mode=pending.MODE, parents=True)
            try:
                request = SaveRequest(instance, contexts, folder, purpose, check_room, accept_loss, is_last_resort)
                with self._disk.holding(machine_bytes):
                    snapshot = await strategy.save(request)
                snapshot.losses, snapshot.is_loss_accepted = list(map(self.mask, snapshot.losses)), accept_loss
                if purpose is Purpose.FORK:
                    _check_fit_to_copy(snapshot, contexts.main)
                if purpose is Purpose.KEEP:
                    await self._keep(snapshot, instance, tenant, may_pass_quota=is_last_resort)
                else:
                    instance.check_not_ended()
            except BaseException:
                for path in (folder, folder.with_suffix("")):
                    await scratch.remove(path)
                raise
        return snapshot

    async def restore(self, snapshot: Snapshot, request: RestoreRequest) -> Instance:
        """Start an instance, whose `lost` and `losses` name all that it lacks of the saved one."""
        async with snapshot.in_use():
            found = await snapshot.checked_manifest()
            strategy = self._by_kind.get(found.kind)
            if strategy is None or (strategy.keeps_processes and found.backend != self.backend.name):
                raise SnapshotUnusable(
                    f"the snapshot is the {found.backend} backend's, and this is {self.backend.name}"
                )
            try:
                instance = await strategy.restore(snapshot, found, request)
            except VariablesNotCarried as error:
                raise VariablesNotCarried(self.mask(str(error))) from None
        instance.lost = sorted({*snapshot.lost, *instance.lost})
        instance.losses = losses.merged(snapshot.losses, map(self.mask, instance.losses))
        return instance

    async def with_blank_instance(
        self, taking: Awaitable[Snapshot], spec: MachineSpec, hostname: str
    ) -> tuple[Snapshot, Instance | None]:
        """Wait for a snapshot, and meanwhile start the blank instance that its restore will need, if any."""
        if self.strategy.keeps_processes:
            return await taking, None
        snapshot, started = await asyncio.gather(taking, self._launcher.start(spec, hostname), return_exceptions=True)
        blank = started if isinstance(started, Instance) else None
        if isinstance(snapshot, BaseException):
            if blank:
                await blank.close()
            raise snapshot
        return snapshot, blank

    async def seal_rescued(self, snapshot_id: str, sandbox: StoredSandbox) -> None:
        """Make a snapshot of the files that a shim saved while no gateway ran."""
        folder = self.named(snapshot_id).folder
        (folder / manifest.MANIFEST).unlink(missing_ok=True)
        await asyncio.to_thread(manifest.seal, folder, self._files.describe(folder, sandbox.shape, sandbox.contexts))

    async def _keep(self, snapshot: Snapshot, instance: Instance, tenant: str, may_pass_quota: bool) -> None:
        """Seal a snapshot, give it its lasting name, and count it against the tenant's quota."""

        def check_quota() -> None:
            if not may_pass_quota:
                self._quotas.check_snapshot(tenant, size_bytes)

        await asyncio.to_thread(manifest.seal, snapshot.folder, sealed := await snapshot.checked_manifest())
        size_bytes = snapshot.size_bytes()
        # First, since making room deletes checkpoints.
        check_quota()
        if not may_pass_quota:
            await self._journal.make_room(size_bytes, tenant)
        snapshot.folder = snapshot.folder.rename(snapshot.folder.with_suffix(""))
        await asyncio.to_thread(sync, snapshot.folder.parent)
        snapshot.note_sealed(sealed)
        instance.check_not_ended()
        # Again, since the tenant's other sandboxes may have taken the room meanwhile.
        check_quota()
        await self._journal.upload(snapshot, tenant, may_pass_quota)
        snapshot.on_discard = self._quotas.hold_snapshot(tenant, size_bytes)

    def _root(self, purpose: Purpose) -> Path:
        if self._kept_in and purpose is not Purpose.FORK:
            return self._kept_in
        if self._scratch is None:
            parent = self._data_dir / "run" if self._data_dir else Path(tempfile.gettempdir())
            self._scratch = scratch.ScratchFolder(parent)
        return self._scratch.path


def _check_fit_to_copy(snapshot: Snapshot, main: Context) -> None:
    if main.deaths > main.deaths_reported:
        snapshot.add_unreported_death()
    if snapshot.losses and not snapshot.is_loss_accepted:
        raise losses.refusal(snapshot.losses)
