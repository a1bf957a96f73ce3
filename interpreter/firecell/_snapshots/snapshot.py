"""One snapshot's folder, which stays for as long as anything is being started from it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import BinaryIO, Protocol, Self

from msgspec import Struct

from firecell._errors import SnapshotUnusable
from firecell._models.losses import EARLIER_KERNEL, merged, or_named
from firecell._models.stored import EVERY_VARIABLE
from firecell._snapshots import manifest, scratch
from firecell._snapshots.manifest import Manifest
from firecell_guest._wire.chunks import HOME_ARCHIVE

_CHUNK_BYTES = 2**20


class AtomicSnapshot(Struct):
    """What another gateway needs of a running atomic cell's snapshot, to roll the cell back."""

    snapshot_id: str
    manifest: Manifest
    lost: list[str]
    losses: list[str] = []


class RemoteStorage(Protocol):
    """Storage off this host that has a snapshot, whose folder is then only a cache."""

    async def fetch(self, folder: Path) -> None:
        """Download the snapshot, unless the folder is there."""

    def discard(self, snapshot_id: str) -> None: ...


class Snapshot:
    def __init__(self, folder: Path, unsealed: Manifest | None = None) -> None:
        """A snapshot for an atomic cell or a fork is `unsealed`: its manifest is in memory, with no checksums."""
        self.folder = folder
        # The names of the variables that it lacks, and a phrase for each thing that it lacks, those too.
        self.lost: list[str] = []
        self.losses: list[str] = []
        # Whoever asked for it has accepted those losses, for every copy of it.
        self.is_loss_accepted = False
        self.on_discard: Callable[[], None] = lambda: None
        self.remote: RemoteStorage | None = None
        self._unsealed = unsealed
        self._checked: tuple[object, Manifest] | None = None
        self._users = 0
        self._is_discarded = False

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def is_sealed(self) -> bool:
        return self._unsealed is None

    def lacking(self, lost: list[str], losses: list[str]) -> Self:
        """Note what a snapshot of an earlier process lacks, from the row that names it."""
        self.lost, self.losses = lost, or_named(losses, lost)
        return self

    def add_unreported_death(self) -> None:
        """Note that the kernel before the saved one has ended, though no cell has said so yet."""
        if EVERY_VARIABLE not in self.lost:
            self.lost = [EVERY_VARIABLE, *self.lost]
            self.losses = merged([EARLIER_KERNEL], self.losses)

    def for_atomic_cell(self) -> AtomicSnapshot:
        assert self._unsealed
        return AtomicSnapshot(self.id, self._unsealed, self.lost, self.losses)

    def size_bytes(self) -> int:
        return sum(file.stat().st_blocks * 512 for file in manifest.own_files(self.folder))

    def note_sealed(self, sealed: Manifest) -> None:
        self._unsealed, self._checked = None, (self._stamps(), sealed)

    async def checked_manifest(self) -> Manifest:
        """Return the manifest. The checksums are computed again only if a file's size or time has changed."""
        if self._unsealed:
            return self._unsealed
        if self.remote:
            await self.remote.fetch(self.folder)
        stamps = self._stamps()
        if self._checked is None or self._checked[0] != stamps:
            self._checked = stamps, await asyncio.to_thread(manifest.read_checked, self.folder)
        return self._checked[1]

    def home_archive(self) -> AsyncGenerator[bytes]:
        """Read the tar archive of the home. It is not checked, since it is the last resort when all else is damaged."""
        if self.remote and not self.folder.exists():
            return self._fetched_home_archive(self.remote)
        try:
            return _chunks((self.folder / HOME_ARCHIVE).open("rb"))
        except OSError as error:
            raise SnapshotUnusable(f"the snapshot's archive of files cannot be read: {error.strerror}") from None

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._is_discarded:
                await self.discard()

    async def discard(self) -> None:
        """Delete it, once nothing is being restored from it."""
        self._is_discarded = True
        self.on_discard()
        if remote := self.remote:
            self.remote = None
            remote.discard(self.id)
        if not self._users:
            await scratch.remove(self.folder)

    async def _fetched_home_archive(self, remote: RemoteStorage) -> AsyncGenerator[bytes]:
        await remote.fetch(self.folder)
        async with contextlib.aclosing(self.home_archive()) as chunks:
            async for chunk in chunks:
                yield chunk

    def _stamps(self) -> object:
        return [(file, (status := file.stat()).st_size, status.st_mtime_ns) for file in manifest.own_files(self.folder)]


async def _chunks(file: BinaryIO) -> AsyncGenerator[bytes]:
    with file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
