"""A gateway's journal, which stores each change to a sandbox, checkpoint or record, and has the shim keep machines."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import msgspec

from firecell._backends.base import Backend, Machine, ReattachableBackend
from firecell._errors import DiskFull, SandboxFailed
from firecell._execution.record import Record
from firecell._manager.manager import REMEMBERED_ENDS
from firecell._models.stored import StoredCheckpoint, StoredSandbox
from firecell._snapshots import pending
from firecell._snapshots.journal import Journal
from firecell._snapshots.manifest import MANIFEST
from firecell._snapshots.snapshot import Snapshot
from firecell._store.database import Statement
from firecell._store.rescued import rescue_order
from firecell._store.store import Store, boot_id
from firecell._util.files import sync
from firecell_guest._wire import VERSION

# A cluster runs these on PostgreSQL, so they keep to what both understand.
_PUT_SANDBOX = """
    INSERT INTO sandboxes (id, facts, backend, machine, boot_id, agent_version) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
    ON CONFLICT (id) DO UPDATE SET facts = ?2, backend = ?3, machine = ?4, boot_id = ?5, agent_version = ?6
"""
# The cells of a sandbox end after it does.
_PUT_EXECUTION = """
    INSERT INTO executions (sandbox_id, number, facts) SELECT id, ?2, ?3 FROM sandboxes WHERE id = ?1
    ON CONFLICT (sandbox_id, number) DO UPDATE SET facts = ?3
"""
_PUT_CHECKPOINT = "INSERT INTO checkpoints (id, facts) VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET facts = ?2"
_PUT_END = """
    INSERT INTO ended_sandboxes (id, reason, tenant) VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET reason = ?2
"""
_FORGET_OLD_ENDS = "DELETE FROM ended_sandboxes WHERE rowid <= (SELECT max(rowid) FROM ended_sandboxes) - ?"
_FULL_BELOW_BYTES = 2**20


class StoreJournal(Journal):
    def __init__(self, store: Store, backend: Backend, quota_mb: int | None, keeps_machines: bool = True) -> None:
        """Without `keeps_machines`, the shim is given none to keep, and so ends them all with this process."""
        self.output_folder = store.output
        self._snapshots = store.snapshots
        self.database = store.database
        self._backend_name = backend.name
        self._reattachable = backend if keeps_machines and isinstance(backend, ReattachableBackend) else None
        self._quota_mb = quota_mb
        self._sizes: dict[str, int] = {}
        # Frees that many bytes, of that tenant's or of anybody's, or says that it cannot.
        self.collect: Callable[[int, str | None], Awaitable[bool]] | None = None
        self._boot_id = boot_id()
        self._unsynced_output: dict[str, set[str]] = {}
        self._staying_paused: set[str] = set()
        self._paused_in: dict[str, str] = {}
        # The snapshots that rows have named since the last sync.
        self._newly_named: set[str] = set()

    def note_snapshot_of(self, sandbox_id: str, snapshot_id: str | None) -> None:
        """Note the snapshot that a sandbox's row names. One that it named before is given up."""
        if (before := self._paused_in.pop(sandbox_id, None)) and before != snapshot_id:
            self._give_up(before)
        if snapshot_id:
            self._paused_in[sandbox_id] = snapshot_id
            self._newly_named.add(snapshot_id)

    def keep_paused(self, sandbox_ids: Iterable[str]) -> None:
        """Refuse to let these sandboxes resume. One woken while the gateway stops would lose its snapshot."""
        self._staying_paused.update(sandbox_ids)

    def trouble(self) -> str | None:
        disk = os.statvfs(self._snapshots)
        # A file system that makes inodes as it needs them has none in all.
        if disk.f_bavail * disk.f_frsize < _FULL_BELOW_BYTES or (disk.f_files and not disk.f_favail):
            return "disk-full"
        return "store-behind" if self.database.is_behind else None

    def sandbox_changed(self, stored: StoredSandbox, machine: Machine | None) -> None:
        if not stored.snapshot_id and stored.id in self._staying_paused:
            raise SandboxFailed("firecell is shutting down, and the sandbox stays paused")
        names = self._unsynced_output.setdefault(stored.id, set())
        if stored.snapshot_id and names:
            self.database.sync_with_next([self.output_folder, *(self.output_folder / name for name in names)])
            names.clear()
        key = None
        if machine and self._reattachable:
            handover = self._reattachable.handover(machine)
            ends = [stored.freeze.until] if stored.freeze else [stored.expires_at, stored.culled_at()]
            key, deadline = handover.key, min((end.timestamp() for end in ends if end), default=None)
            handover.keep(deadline, rescue_order(stored, key, self._snapshots), is_frozen=bool(stored.freeze))
        row = (stored.id, _json(stored), self._backend_name, key, self._boot_id, VERSION)
        self.note_snapshot_of(stored.id, stored.snapshot_id)
        self.database.change(stored.id, (_PUT_SANDBOX, row))

    def sandbox_ended(self, sandbox_id: str, reason: str, tenant: str) -> None:
        self.note_snapshot_of(sandbox_id, None)
        self.forget(sandbox_id)
        self.database.change(sandbox_id, *end_statements(sandbox_id, reason, tenant))

    def forget(self, sandbox_id: str) -> None:
        """Drop what is kept in memory about a sandbox, and leave its rows."""
        self._unsynced_output.pop(sandbox_id, None)
        self._paused_in.pop(sandbox_id, None)

    def checkpoint_changed(self, stored: StoredCheckpoint) -> None:
        row = (stored.info.id, _json(stored))
        self._newly_named.add(stored.info.id)
        self.database.change(stored.info.id, (_PUT_CHECKPOINT, row))

    def checkpoint_deleted(self, checkpoint_id: str) -> None:
        self._give_up(checkpoint_id)
        self.database.change(checkpoint_id, ("DELETE FROM checkpoints WHERE id = ?", [checkpoint_id]))

    def record_changed(self, sandbox_id: str, record: Record) -> None:
        stored = record.stored()
        if (names := self._unsynced_output.get(sandbox_id)) is not None:
            names.update(stored.file_names())
        row = (sandbox_id, record.number, _json(stored))
        self.database.change(record.id, (_PUT_EXECUTION, row))

    def record_forgotten(self, sandbox_id: str, record: Record) -> None:
        statement = "DELETE FROM executions WHERE sandbox_id = ? AND number = ?"
        self.database.change(record.id, (statement, [sandbox_id, record.number]))

    async def written(self) -> None:
        await self.database.written()

    async def synced(self) -> None:
        named = set(self._newly_named)
        await self.database.synced()
        # Some may have been given up meanwhile.
        named &= self._newly_named
        self._newly_named -= named
        for folder in [folder for name in named if pending.unmark(folder := self._snapshots / name)]:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(sync, folder)

    async def log_synced(self) -> None:
        await self.database.synced(moves_log=False)

    async def make_room(self, size_bytes: int, tenant: str) -> None:
        self._sizes = await asyncio.to_thread(_sizes_under, self._snapshots, self._sizes)
        used_bytes = sum(self._sizes.values())
        quota_mb, origin = self._quota_mb, ""
        if quota_mb is None:
            quota_mb = (used_bytes + shutil.disk_usage(self._snapshots).free) // 2 // 2**20
            origin = ", half of the room that the disk has for them"
        excess_bytes = used_bytes - quota_mb * 2**20
        # Only a quota that the operator has chosen lets one tenant displace another's.
        payer = tenant if self._quota_mb is None else None
        if excess_bytes > 0 and not (self.collect and await self.collect(excess_bytes, payer)):
            if not size_bytes:
                raise DiskFull(
                    f"the gateway's snapshots take {used_bytes / 2**20:,.1f} MiB, and their quota is {quota_mb:,} "
                    f"MiB{origin}. Until some are deleted, no sandbox is started that would pause at its expiry."
                )
            raise DiskFull(
                f"this snapshot of {size_bytes / 2**20:,.1f} MiB would bring the gateway's to "
                f"{used_bytes / 2**20:,.1f} MiB, and their quota is {quota_mb:,} MiB{origin}. "
                "The sandbox is as it was. Delete checkpoints or paused sandboxes, or raise --snapshot-quota."
            )

    def _give_up(self, snapshot_id: str) -> None:
        self._newly_named.discard(snapshot_id)
        pending.mark(self._snapshots / snapshot_id)


def end_statements(sandbox_id: str, reason: str, tenant: str) -> list[Statement]:
    # It can quote a path, and SQLite takes no lone surrogate.
    reason = reason.encode(errors="replace").decode()
    return [
        ("DELETE FROM sandboxes WHERE id = ?", [sandbox_id]),
        (_PUT_END, [sandbox_id, reason, tenant]),
        (_FORGET_OLD_ENDS, [REMEMBERED_ENDS]),
    ]


def _json(stored: msgspec.Struct) -> str:
    return msgspec.json.encode(stored).decode()


def _sizes_under(top: Path, known: dict[str, int]) -> dict[str, int]:
    """Measure each snapshot that has a manifest, which those of atomic cells do not.

    Snapshots come and go meanwhile, but never change, so the `known` sizes are reused.
    """
    sizes = {}
    for folder in top.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if folder.name in known or (folder / MANIFEST).exists():
                sizes[folder.name] = known.get(folder.name) or Snapshot(folder).size_bytes()
    return sizes
