"""The checkpoints of one gateway or one embedding program. They outlive their sandboxes, until they are deleted."""

import contextlib
import datetime
from collections.abc import AsyncGenerator, Callable

from firecell._errors import CapacityExceeded, CheckpointNotFound, DiskFull
from firecell._models.checkpoints import Checkpoint
from firecell._models.network import Network
from firecell._models.stored import StoredCheckpoint, StoredSandbox
from firecell._snapshots.journal import Journal
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.snapshots import Snapshots

MAX_CHECKPOINTS = 10_000


class CheckpointRegistry:
    def __init__(self, snapshots: Snapshots, journal: Journal) -> None:
        self.on_delete: Callable[[Checkpoint], None] = lambda _: None
        self.on_found_by_name: Callable[[list[Checkpoint]], None] = lambda _: None
        self._snapshots = snapshots
        self._journal = journal
        self._known: dict[str, tuple[StoredCheckpoint, Snapshot]] = {}

    def __contains__(self, checkpoint_id: str) -> bool:
        return checkpoint_id in self._known

    def all(self) -> list[StoredCheckpoint]:
        """List them, oldest first."""
        return sorted((stored for stored, _ in self._known.values()), key=lambda stored: stored.info.created_at)

    def of(self, sandbox_id: str | None) -> list[Checkpoint]:
        return [stored.info for stored in self.all() if sandbox_id in (None, stored.info.sandbox_id)]

    def get(self, checkpoint_id: str) -> StoredCheckpoint:
        return self._entry(checkpoint_id)[0]

    def find(self, sandbox_id: str, id_or_name: str) -> Checkpoint:
        newest_first = self.of(sandbox_id)[::-1]
        for checkpoint in sorted(newest_first, key=lambda one: one.id != id_or_name):
            if id_or_name in (checkpoint.id, checkpoint.name):
                return checkpoint
        raise CheckpointNotFound(f"sandbox {sandbox_id} has no checkpoint {id_or_name!r}")

    def use(self, checkpoint_id: str) -> tuple[StoredCheckpoint, Snapshot]:
        """Get a checkpoint to restore, and store the time of this use."""
        stored, snapshot = self._entry(checkpoint_id)
        stored.used_at = datetime.datetime.now(datetime.UTC)
        with contextlib.suppress(DiskFull):
            self._journal.checkpoint_changed(stored)
        return stored, snapshot

    def export(self, checkpoint_id: str) -> AsyncGenerator[bytes]:
        return self._entry(checkpoint_id)[1].home_archive()

    def check_room(self) -> None:
        if len(self._known) >= MAX_CHECKPOINTS:
            raise CapacityExceeded(f"{MAX_CHECKPOINTS:,} checkpoints are already kept; delete some")

    async def add(self, snapshot: Snapshot, name: str | None, sandbox: StoredSandbox, cells_ended: int) -> Checkpoint:
        now = datetime.datetime.now(datetime.UTC)
        if sandbox.deaths > sandbox.deaths_told:
            snapshot.add_unreported_death()
        info = Checkpoint(
            id=snapshot.id,
            name=name,
            sandbox_id=sandbox.id,
            created_at=now,
            size_bytes=snapshot.size_bytes(),
            lost_variables=snapshot.lost,
            tenant=sandbox.tenant,
            losses=snapshot.losses,
        )
        stored = StoredCheckpoint(
            info=info,
            shape=sandbox.shape,
            env=sandbox.env,
            cells_ended=cells_ended,
            undone=sandbox.undone,
            used_at=now,
            network=sandbox.network,
            accept_loss=snapshot.is_loss_accepted,
            unreported_losses=sandbox.unreported_losses,
        )
        self._journal.checkpoint_changed(stored)
        try:
            await self._journal.synced()
        except DiskFull:
            self._journal.checkpoint_deleted(info.id)
            raise
        self._known[info.id] = stored, snapshot
        return info

    def narrow_network(self, sandbox_id: str, narrowed: Callable[[Network], Network]) -> None:
        """Narrow the policy of a sandbox's checkpoints, so that no copy reaches what the sandbox no longer may."""
        before = after = Network()
        for stored, _ in self._known.values():
            if stored.info.sandbox_id == sandbox_id:
                # Most in a row have one policy.
                if stored.network != before:
                    before, after = stored.network, narrowed(stored.network)
                if stored.network != after:
                    stored.network = after
                    self._journal.checkpoint_changed(stored)

    def adopt(self, stored: StoredCheckpoint) -> None:
        """Add a checkpoint that an earlier process kept."""
        info = stored.info
        snapshot = self._snapshots.kept(info.id, info.tenant, info.size_bytes).lacking(info.lost_variables, info.losses)
        info.losses = snapshot.losses
        self._known[info.id] = stored, snapshot

    def release(self, checkpoint_id: str) -> Snapshot:
        """Forget a checkpoint without deleting it, because it has moved to another node."""
        return self._known.pop(checkpoint_id)[1]

    async def delete(self, checkpoint_id: str) -> None:
        stored, snapshot = self._entry(checkpoint_id)
        self._journal.checkpoint_deleted(checkpoint_id)
        del self._known[checkpoint_id]
        # On a full disk it goes all the same, since that makes room.
        with contextlib.suppress(DiskFull):
            await self._journal.synced()
        await snapshot.discard()
        self.on_delete(stored.info)

    def _entry(self, checkpoint_id: str) -> tuple[StoredCheckpoint, Snapshot]:
        if entry := self._known.get(checkpoint_id):
            return entry
        raise no_such_checkpoint(checkpoint_id)


def no_such_checkpoint(checkpoint_id: str) -> CheckpointNotFound:
    return CheckpointNotFound(f"there is no checkpoint {checkpoint_id[:200]!r}")
