"""The points at which a store must learn of changes to sandboxes and checkpoints."""

from firecell._backends.base import Machine
from firecell._models.stored import StoredCheckpoint, StoredSandbox
from firecell._snapshots.snapshot import RemoteStorage, Snapshot


class Journal:
    """The receiver of changes that must outlast the process. This base class, an embedding program's, keeps none.

    Each change is told before the old state is given up, and an error cancels it.
    """

    # Which of a cluster's nodes this is.
    node: str | None = None
    remote: RemoteStorage | None = None

    def trouble(self) -> str | None:
        """Return `disk-full` or `store-behind` while changes cannot be kept."""
        return None

    def sandbox_changed(self, stored: StoredSandbox, machine: Machine | None) -> None: ...

    def sandbox_ended(self, sandbox_id: str, reason: str, tenant: str) -> None:
        """Record a sandbox's end. It must not raise."""

    def checkpoint_changed(self, stored: StoredCheckpoint) -> None: ...

    def checkpoint_deleted(self, checkpoint_id: str) -> None: ...

    async def written(self) -> None:
        """Wait until what was told so far would survive this process. A full disk is no error."""

    async def synced(self) -> None:
        """Wait until what was told so far would survive a power cut. Raises DiskFull."""

    async def log_synced(self) -> None:
        """Wait as `synced` does, but leave it to the next `synced` to move the log into the store's main file."""
        await self.synced()

    async def make_room(self, size_bytes: int, tenant: str) -> None:
        """Check that a snapshot just written may be kept, or raise DiskFull. A size of 0 stands for none."""

    async def upload(self, snapshot: Snapshot, tenant: str, may_pass_quota: bool) -> None:
        """Copy a sealed snapshot to the `remote` storage."""
