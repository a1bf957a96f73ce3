"""The two operations under checkpoints, atomic cells, forks and pauses: take a snapshot, and start from one."""

import asyncio
import contextlib
import errno
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Collection, Iterator
from enum import Enum
from pathlib import Path

from msgspec.structs import replace

from firecell._accounting.quotas import Quotas
from firecell._backends.base import Backend, ExactBackend, Machine, PrefetchingBackend
from firecell._errors import DiskFull, SandboxFailed, SnapshotUnusable, VariablesNotCarried
from firecell._kernels.kernel import Kernel
from firecell._kernels.launcher import run_first_cells
from firecell._models.machines import MachineSpec
from firecell._models.sandboxes import Abilities
from firecell._models.stored import StoredContext, StoredSandbox
from firecell._sandbox.files import list_changes
from firecell._snapshots import carried, manifest, scratch, transfer
from firecell._snapshots.journal import Journal
from firecell._snapshots.manifest import MACHINE_FOLDER, MANIFEST, Manifest
from firecell._snapshots.scratch import Scratch
from firecell._snapshots.snapshot import AtomicSnapshot, Snapshot
from firecell._util import data_dir as _data_dir
from firecell._util.files import sync

# Each trial finds one variable that does not load.
_MAX_ATTEMPTS = 20
_NAMED_VARIABLES = 20
# More at once would only make each slower, and could fill the template's socket.
_CONCURRENT_STARTS = 8


class Purpose(Enum):
    KEEPING = "for a user, so sealed and tried"
    UNDOING = "for an atomic cell, so tried"
    COPYING = "for a fork, whose children are the trial"


class Scope(Enum):
    WHOLE = "memory and files"
    FILES = "files alone"
    LAST_RESORT = "the files that can be read, even beyond a quota"


class Snapshots:
    def __init__(
        self, backend: Backend, data_dir: Path | None, kept_in: Path | None, journal: Journal, quotas: Quotas
    ) -> None:
        """Without `kept_in`, no snapshot outlives this process."""
        self.backend = backend
        self._exact = backend if isinstance(backend, ExactBackend) else None
        self._prefetching = backend if isinstance(backend, PrefetchingBackend) else None
        # An exact backend links a snapshot's files, which must be on the file system of its own.
        self._data_dir = _data_dir.data_dir(data_dir) if self._exact else data_dir
        self._kept_in = kept_in
        self._journal = journal
        self._quotas = quotas
        self._scratch: Scratch | None = None
        self._start_slots = asyncio.Semaphore(_CONCURRENT_STARTS)

    @property
    def are_exact(self) -> bool:
        return self._exact is not None

    def abilities(self) -> Abilities:
        more = ["unpicklable_variables", "processes", "threads", "table_handles"] if self._exact else []
        return Abilities(snapshots="exact" if self._exact else "carried", keeps=["files", "variables", *more])

    def named(self, snapshot_id: str) -> Snapshot:
        assert self._kept_in
        return Snapshot(self._kept_in / snapshot_id)

    def kept(self, snapshot_id: str, tenant: str, size_bytes: int | None = None) -> Snapshot:
        """One that an earlier process kept for a tenant."""
        snapshot = self.named(snapshot_id)
        snapshot.remote = self._journal.remote
        snapshot.on_discard = self._quotas.hold_snapshot(tenant, size_bytes or snapshot.size_bytes())
        return snapshot

    def of_undo(self, undo: AtomicSnapshot) -> Snapshot:
        return Snapshot(self.named(undo.snapshot_id).folder, undo.manifest, undo.lost)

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
        kernel: Kernel,
        shape: MachineSpec,
        purpose: Purpose,
        accept_loss: bool,
        tenant: str,
        scope: Scope = Scope.WHOLE,
    ) -> Snapshot:
        """Of a sandbox in which no cell and no transfer runs. It runs on, whatever happens."""
        is_bounded = purpose is Purpose.KEEPING and scope is not Scope.LAST_RESORT
        if is_bounded:
            self._quotas.check_snapshot(tenant, size_bytes=1)
        if scope is Scope.WHOLE:
            await kernel.revive()
        name = f"cp{secrets.token_hex(10)}"
        with _explaining_disk_errors():
            folder = self._root(purpose) / f"{name}.partial"
            folder.mkdir(mode=0o700, parents=True)
            try:
                if scope is not Scope.WHOLE:
                    snapshot = await self._save_files(kernel, shape, folder, scope)
                elif self._exact:
                    snapshot = await self._save_exactly(self._exact, kernel, shape, folder, purpose)
                else:
                    self._hold_image(shape, folder)
                    snapshot = await self._carry(kernel, shape, folder, purpose, accept_loss)
                if purpose is Purpose.KEEPING:
                    await asyncio.to_thread(manifest.seal, folder, sealed := await snapshot.checked_manifest())
                    if is_bounded:
                        # First, since making room deletes checkpoints.
                        self._quotas.check_snapshot(tenant, snapshot.size_bytes())
                        await self._journal.make_room(snapshot.size_bytes(), tenant)
                    snapshot.folder = folder = folder.rename(folder.with_name(name))
                    await asyncio.to_thread(sync, folder.parent)
                    snapshot.note_sealed(sealed)
                kernel.check_not_ended()
                if purpose is Purpose.KEEPING:
                    size_bytes = snapshot.size_bytes()
                    if is_bounded:
                        self._quotas.check_snapshot(tenant, size_bytes)
                    await self._journal.upload(snapshot, tenant, may_pass_quota=not is_bounded)
                    snapshot.on_discard = self._quotas.hold_snapshot(tenant, size_bytes)
            except BaseException:
                await scratch.remove(folder)
                raise
        return snapshot

    async def seal_rescued(self, snapshot_id: str, facts: StoredSandbox) -> None:
        """Make a snapshot of the files that a custodian has saved."""
        folder = self.named(snapshot_id).folder
        (folder / MANIFEST).unlink(missing_ok=True)
        self._hold_image(facts.shape, folder)
        await asyncio.to_thread(manifest.seal, folder, self._manifest_of_files(facts.contexts))

    async def start_blank(self, shape: MachineSpec, hostname: str) -> Kernel:
        await self.backend.prepare(shape)
        if self._prefetching:
            await self._prefetching.record_working_set(shape, run_first_cells)
        async with self._start_slots, _starting(await self.backend.start(shape, hostname), shape) as kernel:
            # A restored machine's kernel has just answered, as it took its new identity.
            if not self._exact:
                await kernel.wait_until_ready()
        return kernel

    async def with_head_start(
        self, taking: Awaitable[Snapshot], shape: MachineSpec, hostname: str
    ) -> tuple[Snapshot, Kernel | None]:
        """The blank sandbox that a carried snapshot needs can start while that is being taken."""
        if self._exact:
            return await taking, None
        snapshot, started = await asyncio.gather(taking, self.start_blank(shape, hostname), return_exceptions=True)
        blank = started if isinstance(started, Kernel) else None
        if isinstance(snapshot, BaseException):
            if blank:
                await blank.discard()
            raise snapshot
        return snapshot, blank

    async def start_from(
        self, snapshot: Snapshot, shape: MachineSpec, hostname: str, is_copy: bool, blank: Kernel | None = None
    ) -> Kernel:
        async with snapshot.in_use():
            kernel, refused = await self._start_from(snapshot, shape, hostname, is_copy, blank)
        if refused:
            await kernel.discard()
            if snapshot.is_sealed:
                # It loaded when it was taken, and nobody can delete the variable now.
                name, reason = next(iter(refused.items()))
                remedy = "Have the sandbox's packages changed since? Its files can still be exported."
                raise SnapshotUnusable(f"the snapshot's variable `{name}` is refused: {reason}. {remedy}")
            raise _not_carried(refused)
        return kernel

    async def _start_from(
        self, snapshot: Snapshot, shape: MachineSpec, hostname: str, is_copy: bool, blank: Kernel | None = None
    ) -> tuple[Kernel, dict[str, str]]:
        """With the variable that did not load, if any."""
        facts = await snapshot.checked_manifest()
        if facts.kind == "exact":
            return await self._restore_exactly(snapshot, facts, shape, hostname, is_copy), {}
        kernel = blank or await self.start_blank(shape, hostname)
        try:
            with _explaining_disk_errors():
                refused = await _load(kernel, snapshot.folder, facts, is_copy)
                refused = refused or await carried.load(kernel, snapshot.folder, facts, is_copy)
            # The files that it starts with are no cell's doing.
            await list_changes(kernel.relay)
        except BaseException:
            await kernel.discard()
            raise
        return kernel, refused

    async def _restore_exactly(
        self, snapshot: Snapshot, facts: Manifest, shape: MachineSpec, hostname: str, is_copy: bool
    ) -> Kernel:
        if self._exact is None or facts.backend != self.backend.name:
            raise SnapshotUnusable(f"the snapshot is the {facts.backend} backend's, and this is {self.backend.name}")
        async with self._start_slots:
            try:
                machine = await self._exact.restore(snapshot.folder / MACHINE_FOLDER, shape, hostname, is_copy)
            except SandboxFailed as error:
                raise SnapshotUnusable(str(error)) from None
            async with _starting(machine, shape) as kernel:
                # The kernel may have ended just before the snapshot, and the new epoch has dropped that news.
                await kernel.relay.call("start_kernel", type(None))
                await carried.reconnect(kernel, facts)
                await list_changes(kernel.relay)
        return kernel

    async def _save_exactly(
        self, backend: ExactBackend, kernel: Kernel, shape: MachineSpec, folder: Path, purpose: Purpose
    ) -> Snapshot:
        if purpose is Purpose.KEEPING:
            await kernel.unless_ended(transfer.save_home(kernel, shape, folder))
        (folder / MACHINE_FOLDER).mkdir()
        relays = [one.relay for one in (kernel, *kernel.listed_contexts())]
        for relay in relays:
            # Once this is answered, the agent has all that was sent to it.
            await relay.call("await_kernel", type(None))
        contexts = [one.facts() for one in kernel.listed_contexts()]
        for relay in relays:
            await relay.hang_up()
        if kernel.way_out:
            kernel.way_out.abort_connections()
        try:
            await backend.save(kernel.machine, folder / MACHINE_FOLDER)
        finally:
            for relay in relays:
                relay.connect()
        return Snapshot(folder, Manifest(kind="exact", backend=backend.name, contexts=contexts))

    async def _carry(
        self, kernel: Kernel, shape: MachineSpec, folder: Path, purpose: Purpose, accept_loss: bool
    ) -> Snapshot:
        lost: list[str] = []
        for _ in range(_MAX_ATTEMPTS):
            contexts, further = await carried.save(kernel, folder, lost)
            report = await kernel.while_alive(transfer.save(kernel, shape, folder, lost))
            facts = Manifest(kind="carried", backend=self.backend.name, python=report.python, contexts=contexts)
            snapshot, refused = Snapshot(folder, facts, lost), report.refused | further.refused
            # Some objects pickle and then do not load, which must come out while the sandbox still has them.
            if not (refused or (report.is_plain and further.is_plain)) and (
                accept_loss or purpose is not Purpose.COPYING
            ):
                trial, refused = await kernel.unless_ended(self._start_from(snapshot, shape, "trial", is_copy=True))
                await trial.discard()
            if not refused:
                return snapshot
            if not accept_loss:
                break
            lost = sorted({*lost, *refused})
        raise _not_carried(refused)

    async def _save_files(self, kernel: Kernel, shape: MachineSpec, folder: Path, scope: Scope) -> Snapshot:
        self._hold_image(shape, folder)
        is_whole = await kernel.unless_ended(transfer.save_files(kernel, shape, folder, scope is Scope.LAST_RESORT))
        if not is_whole and scope is Scope.FILES:
            # An earlier firecell's agent sends the other folders only behind the variables.
            await kernel.revive()
            await self._carry(kernel, shape, folder, Purpose.COPYING, accept_loss=True)
            (folder / transfer.VARIABLES).unlink()
            await scratch.remove(folder / carried.FOLDER)
        return Snapshot(folder, self._manifest_of_files([one.facts() for one in kernel.listed_contexts()]))

    def _manifest_of_files(self, contexts: list[StoredContext]) -> Manifest:
        """A context that had variables wakes with news of their loss."""
        emptied = [replace(one, is_up=False, has_state=False, deaths=one.deaths + one.has_state) for one in contexts]
        return Manifest(kind="files", backend=self.backend.name, contexts=emptied)

    def _hold_image(self, shape: MachineSpec, folder: Path) -> None:
        """Carried state is loaded into a new sandbox, whose build must outlast a rebuild."""
        if shape.image:
            from firecell._images import collection, store

            collection.pin_for_snapshot(store.ImageStore(_data_dir.data_dir(self._data_dir)), shape.image.id, folder)

    def _root(self, purpose: Purpose) -> Path:
        if self._kept_in and purpose is not Purpose.COPYING:
            return self._kept_in
        if self._scratch is None:
            self._scratch = Scratch(self._data_dir / "run" if self._data_dir else Path(tempfile.gettempdir()))
        return self._scratch.path


async def _load(kernel: Kernel, folder: Path, facts: Manifest, is_copy: bool) -> dict[str, str]:
    """Into a blank sandbox. Returns the variable that did not load, if any."""
    if facts.kind == "files":
        await kernel.while_alive(transfer.load_files(kernel, folder))
        # Its first use starts another, as after a restart: with the sandbox's `env`, and over these files.
        await kernel.kill()
        return {}
    report = await kernel.while_alive(transfer.load(kernel, folder, facts.python, is_copy))
    if report.wants_new_kernel:
        await kernel.kill()
        await kernel.revive()
        report = await kernel.while_alive(transfer.load(kernel, folder, facts.python, is_copy, has_files=False))
    return report.refused


@contextlib.asynccontextmanager
async def _starting(machine: Machine, shape: MachineSpec) -> AsyncIterator[Kernel]:
    kernel = Kernel(machine, shape)
    try:
        yield kernel
    except BaseException:
        await kernel.discard()
        raise


@contextlib.contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFull("the host's disk has no room for the snapshot; the sandbox is as it was") from None
        raise SandboxFailed(f"the host cannot use a snapshot's folder: {error.strerror or error}") from None


def _not_carried(refused: dict[str, str]) -> VariablesNotCarried:
    named = [f"`{name}` ({reason})" for name, reason in list(refused.items())[:_NAMED_VARIABLES]]
    more = f" and {len(refused) - len(named):,} more" if len(refused) > len(named) else ""
    remedy = "Nothing was changed. Delete what is named, or set `accept_loss` to go on without it."
    return VariablesNotCarried(f"this backend cannot carry {', '.join(named)}{more}. {remedy}")
