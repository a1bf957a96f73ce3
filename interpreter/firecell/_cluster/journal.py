"""A worker's journal: the store's, with Ray's reservations and, given a database, ownership and the bucket."""

import asyncio
import contextlib
import logging
from pathlib import Path

from firecell._backends.base import Backend, Machine
from firecell._cluster.placement import Placer
from firecell._cluster.shared_storage import SharedStorage
from firecell._errors import FirecellError, SnapshotUnusable
from firecell._execution.record import Record
from firecell._models.machines import MachineSpec
from firecell._models.stored import StoredCheckpoint, StoredSandbox
from firecell._snapshots.snapshot import Snapshot
from firecell._store.journal import StoreJournal
from firecell._store.store import Store
from firecell._util.tasks import TaskScope

_HOLD = """
    INSERT INTO holdings (id, kernel_id, sandbox_id, snapshot_id, tenant, memory_mb, backend, image, fence, disk_mb)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) ON CONFLICT (id) DO UPDATE SET snapshot_id = ?4, memory_mb = ?6
"""

_log = logging.getLogger("firecell")


class NodeJournal(StoreJournal):
    """A journal that also reserves each running sandbox's memory in Ray."""

    def __init__(self, store: Store, backend: Backend, quota_mb: int | None, placer: Placer, node: str) -> None:
        super().__init__(store, backend, quota_mb, keeps_machines=False)
        self._placer = placer
        self.node = self._node = node

    def sandbox_changed(self, stored: StoredSandbox, machine: Machine | None) -> None:
        super().sandbox_changed(stored, machine)
        # A frozen machine that can be released makes way when the node is given a sandbox.
        if stored.snapshot_id and not stored.needs_its_machine:
            self._placer.unpin(stored.id)
        else:
            self._placer.pin(stored.id, stored.shape.memory_mb, self._node)

    def sandbox_ended(self, sandbox_id: str, reason: str, tenant: str) -> None:
        super().sandbox_ended(sandbox_id, reason, tenant)
        self._placer.unpin(sandbox_id)


class SharedJournal(NodeJournal):
    """A journal that also writes ownership, and keeps snapshots in the bucket.

    A snapshot is in the bucket before a row names it. The node's folder is only a copy.
    """

    def __init__(
        self,
        store: Store,
        backend: Backend,
        quota_mb: int | None,
        placer: Placer,
        node: str,
        storage: SharedStorage,
        tasks: TaskScope,
    ) -> None:
        super().__init__(store, backend, quota_mb, placer, node)
        self.remote = self
        # The sandboxes, checkpoints and snapshots that are here for a moment, and are not this worker's to write.
        self.foreign: set[str] = set()
        self._lease, self._ledger, _, self._bucket = storage
        self._snapshots_folder = store.snapshots
        self._backend = backend
        self._tasks = tasks
        self._snapshot_of: dict[str, str | None] = {}
        self._output_of: dict[str, set[str]] = {}
        self._uploads: set[asyncio.Task[None]] = set()
        self._fetches: dict[Path, asyncio.Task[None]] = {}

    def on_claimed(self, stored: StoredSandbox, output: set[str]) -> None:
        self._snapshot_of[stored.id], self._output_of[stored.id] = stored.snapshot_id, output

    def sandbox_changed(self, stored: StoredSandbox, machine: Machine | None) -> None:
        self._lease.check()
        super().sandbox_changed(stored, machine)
        if self._snapshot_of.get(stored.id, "") != stored.snapshot_id:
            self._snapshot_of[stored.id] = stored.snapshot_id
            self._hold(stored.id, stored.kernel_id, stored.id, stored.snapshot_id, stored.tenant, stored.shape)
            if stored.snapshot_id:
                self._uploads.add(upload := self._tasks.spawn(self._put_output(stored.id, stored.snapshot_id)))
                upload.add_done_callback(self._uploads.discard)

    def sandbox_ended(self, sandbox_id: str, reason: str, tenant: str) -> None:
        self._snapshot_of.pop(sandbox_id, None)
        self._output_of.pop(sandbox_id, None)
        if sandbox_id in self.foreign:
            self.forget(sandbox_id)
        else:
            super().sandbox_ended(sandbox_id, reason, tenant)
            self._drop(sandbox_id)
            self.database.change(("tokens", sandbox_id), ("DELETE FROM keys WHERE owner = ?", [sandbox_id]))

    def checkpoint_changed(self, stored: StoredCheckpoint) -> None:
        if (info := stored.info).id not in self.foreign:
            super().checkpoint_changed(stored)
            self._hold(info.id, None, info.sandbox_id, info.id, info.tenant, stored.shape)

    def checkpoint_deleted(self, checkpoint_id: str) -> None:
        if checkpoint_id not in self.foreign:
            super().checkpoint_deleted(checkpoint_id)
            self._drop(checkpoint_id)

    def record_changed(self, sandbox_id: str, record: Record) -> None:
        super().record_changed(sandbox_id, record)
        if record.has_ended and sandbox_id in self._snapshot_of:
            self._output_of.setdefault(sandbox_id, set()).update(record.stored().file_names())

    async def synced(self) -> None:
        """Wait for the database, and first for paused sandboxes' output to be in the bucket."""
        if uploads := list(self._uploads):
            await asyncio.wait(uploads)
        await super().synced()

    async def upload(self, snapshot: Snapshot, tenant: str, may_pass_quota: bool) -> None:
        files = [path for path in snapshot.folder.rglob("*") if path.is_file()]
        try:
            await self._ledger.count_snapshot(snapshot.id, tenant, snapshot.size_bytes(), may_pass_quota)
            await asyncio.to_thread(self._bucket.put, _name_of(snapshot.id), snapshot.folder, files)
        except BaseException:
            self.discard(snapshot.id)
            raise
        snapshot.remote = self

    async def fetch(self, folder: Path) -> None:
        if not folder.exists():  # noqa: ASYNC240
            if folder not in self._fetches:
                self._fetches[folder] = self._tasks.spawn(self._fetch(folder))
            await asyncio.shield(self._fetches[folder])

    def discard(self, snapshot_id: str) -> None:
        if snapshot_id not in self.foreign:
            statement = "UPDATE snapshots SET is_garbage = true WHERE id = ?"
            self.database.change(("snapshot", snapshot_id), (statement, [snapshot_id]))

    async def fetch_output(self, snapshot_id: str) -> None:
        def fetch() -> None:
            if self._bucket.get(
                f"{_name_of(snapshot_id)}/output", folder := self._snapshots_folder / f"{snapshot_id}.output"
            ):
                for path in folder.iterdir():
                    path.rename(self.output_folder / path.name)
                folder.rmdir()

        with contextlib.suppress(SnapshotUnusable):
            await asyncio.to_thread(fetch)

    async def delete_garbage(self) -> None:
        """Delete the discarded snapshots of this worker, and of any that was lost."""
        mine = "SELECT id FROM snapshots WHERE is_garbage AND (fence = ? OR fence NOT IN (SELECT fence FROM leases))"
        for (snapshot_id,) in await self._ledger.postgres.rows(f"{mine} LIMIT 100", self._ledger.fence):
            await asyncio.to_thread(self._bucket.delete, _name_of(snapshot_id))
            await self._ledger.postgres.rows("DELETE FROM snapshots WHERE id = ? RETURNING id", snapshot_id)

    async def _fetch(self, folder: Path) -> None:
        try:
            if not await asyncio.to_thread(self._bucket.get, _name_of(folder.name), folder):
                raise SnapshotUnusable("the snapshot is not in the cluster's bucket")
        finally:
            del self._fetches[folder]

    async def _put_output(self, sandbox_id: str, snapshot_id: str) -> None:
        def put(names: set[str]) -> None:
            if files := [path for name in names if (path := self.output_folder / name).exists()]:
                self._bucket.put(f"{_name_of(snapshot_id)}/output", self.output_folder, files)

        try:
            await asyncio.to_thread(put, set(self._output_of.get(sandbox_id, ())))
        except FirecellError as error:
            _log.warning("the output of sandbox %s will not follow it to another node: %s", sandbox_id, error)

    def _hold(
        self,
        subject: str,
        kernel_id: str | None,
        sandbox_id: str,
        snapshot_id: str | None,
        tenant: str,
        shape: MachineSpec,
    ) -> None:
        needs = (shape.memory_mb, self._backend.name, shape.image_name)
        row = (subject, kernel_id, sandbox_id, snapshot_id, tenant, *needs, self._ledger.fence, shape.host_disk_mb)
        self.database.change(("holding", subject), (_HOLD, row))

    def _drop(self, subject: str) -> None:
        self.database.change(("holding", subject), ("DELETE FROM holdings WHERE id = ?", [subject]))


def _name_of(snapshot_id: str) -> str:
    return f"snapshots/{snapshot_id}"
