"""The lasting facts of sandboxes and checkpoints, and the points at which a store must learn of them."""

from firecell._backends.base import Machine
from firecell._models.stored import StoredCheckpoint, StoredSandbox
from firecell._snapshots.snapshot import RemoteStorage, Snapshot


class Journal:
    """This one keeps nothing. Each change is told before the old state is given up, and an error calls it off."""

    # Which of a cluster's nodes this is.
    node: str | None = None
    remote: RemoteStorage | None = None

    def trouble(self) -> str | None:
        """`disk-full` or `store-behind`, while changes cannot be kept."""
        return None

    def sandbox_changed(self, facts: StoredSandbox, machine: Machine | None) -> None: ...

    def sandbox_ended(self, sandbox_id: str, reason: str, tenant: str) -> None:
        """It must not raise."""

    def checkpoint_changed(self, facts: StoredCheckpoint) -> None: ...

    def checkpoint_deleted(self, checkpoint_id: str) -> None: ...

    async def written(self) -> None:
        """Wait until what was told so far would survive this process. A full disk is no error."""

    async def synced(self) -> None:
        """Wait until what was told so far would survive a power cut. Raises DiskFull."""

    async def make_room(self, size_bytes: int, tenant: str) -> None:
        """A snapshot of this size has been written, and is about to be kept. 0 stands for none. Raises DiskFull."""

    async def upload(self, snapshot: Snapshot, tenant: str, may_pass_quota: bool) -> None:
        """Put a sealed snapshot `elsewhere` too."""
