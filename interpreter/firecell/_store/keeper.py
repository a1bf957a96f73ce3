"""Write down each change to a sandbox, a checkpoint or a record, and have running machines kept."""

import asyncio
import contextlib
import os
from pathlib import Path

import msgspec

from firecell._backends.base import Backend, LastingBackend, Machine
from firecell._core.journal import CheckpointFacts, Journal, SandboxFacts
from firecell._core.record import Record
from firecell._errors import DiskFull
from firecell._store.store import REMEMBERED_ENDS, Store, boot_id

_PUT_SANDBOX = """
    INSERT INTO sandboxes VALUES (?1, ?2, ?3, ?4, ?5)
    ON CONFLICT (id) DO UPDATE SET facts = ?2, backend = ?3, machine = ?4, boot_id = ?5
"""
# The cells of a sandbox end after it does.
_PUT_EXECUTION = "INSERT OR REPLACE INTO executions SELECT id, ?2, ?3 FROM sandboxes WHERE id = ?1"
_FORGET_OLD_ENDS = "DELETE FROM ended_sandboxes WHERE rowid <= (SELECT max(rowid) FROM ended_sandboxes) - ?"


class Keeper(Journal):
    def __init__(self, store: Store, backend: Backend, quota_mb: int | None) -> None:
        self.output_folder = store.output
        self._snapshots = store.snapshots
        self._database = store.database
        self._backend_name = backend.name
        self._lasting = backend if isinstance(backend, LastingBackend) else None
        self._quota_mb = quota_mb
        self._boot_id = boot_id()

    def sandbox_changed(self, facts: SandboxFacts, machine: Machine | None) -> None:
        key = None
        if machine and self._lasting:
            handover = self._lasting.handover(machine)
            handover.keep(facts.expires_at.timestamp() if facts.expires_at else None)
            key = handover.key
        row = (facts.id, _json(facts), self._backend_name, key, self._boot_id)
        self._database.change(facts.id, (_PUT_SANDBOX, row))

    def sandbox_ended(self, sandbox_id: str, reason: str) -> None:
        self._database.change(
            sandbox_id,
            ("DELETE FROM sandboxes WHERE id = ?", [sandbox_id]),
            ("INSERT OR REPLACE INTO ended_sandboxes VALUES (?, ?)", [sandbox_id, reason]),
            (_FORGET_OLD_ENDS, [REMEMBERED_ENDS]),
        )

    def checkpoint_changed(self, facts: CheckpointFacts) -> None:
        row = (facts.info.id, _json(facts))
        self._database.change(facts.info.id, ("INSERT OR REPLACE INTO checkpoints VALUES (?, ?)", row))

    def checkpoint_deleted(self, checkpoint_id: str) -> None:
        self._database.change(checkpoint_id, ("DELETE FROM checkpoints WHERE id = ?", [checkpoint_id]))

    def record_changed(self, sandbox_id: str, record: Record) -> None:
        row = (sandbox_id, record.number, _json(record.facts()))
        self._database.change(record.id, (_PUT_EXECUTION, row))

    def record_forgotten(self, sandbox_id: str, record: Record) -> None:
        statement = "DELETE FROM executions WHERE sandbox_id = ? AND number = ?"
        self._database.change(record.id, (statement, [sandbox_id, record.number]))

    async def written(self) -> None:
        await self._database.written()

    async def synced(self) -> None:
        await self._database.synced()

    async def make_room(self, size_bytes: int) -> None:
        """Only its owner may delete a checkpoint or a paused sandbox, so past the quota it is the newcomer that goes."""
        if self._quota_mb is None:
            return
        used_bytes = await asyncio.to_thread(_bytes_under, self._snapshots)
        if used_bytes > self._quota_mb * 2**20:
            raise DiskFull(
                f"this snapshot of {size_bytes / 2**20:,.1f} MiB would bring the gateway's to "
                f"{used_bytes / 2**20:,.1f} MiB, and their quota is {self._quota_mb:,} MiB. The sandbox is as it was. "
                "Delete checkpoints or paused sandboxes, or raise --snapshot-quota."
            )


def _json(facts: msgspec.Struct) -> str:
    return msgspec.json.encode(facts).decode()


def _bytes_under(top: Path) -> int:
    """Other snapshots come and go meanwhile. What is in a folder `shared` is links to the image."""
    total = 0
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name != "shared"]
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(folder, name)).st_blocks * 512
    return total
