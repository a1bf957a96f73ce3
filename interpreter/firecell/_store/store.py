"""The folder `kept` of a data directory, which one gateway at a time opens, and what the last one left in it."""

import contextlib
import fcntl
import os
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from firecell._errors import FirecellError
from firecell._execution.record import StoredRecord
from firecell._models.stored import StoredCheckpoint, StoredSandbox
from firecell._store.database import Database, SqliteDriver, unreadable

_SANDBOXES = "SELECT id, facts, backend, machine, boot_id, agent_version FROM sandboxes ORDER BY rowid"


class AlreadyLocked(FirecellError):
    pass


class SandboxRow(NamedTuple):
    stored: StoredSandbox
    backend: str
    machine: str | None
    boot_id: str
    agent_version: int
    records: list[tuple[int, StoredRecord]]


class StoreContents(NamedTuple):
    sandboxes: list[SandboxRow]
    checkpoints: list[StoredCheckpoint]
    # The id, reason and tenant of each.
    ends: list[tuple[str, str, str]]


@dataclass(frozen=True)
class Store:
    data_dir: Path
    snapshots: Path
    output: Path
    database: Database

    def contents(self) -> StoreContents:
        """Read every row. This precedes any clean-up, so that damage costs no snapshot and no machine."""
        rows, decode = self.database.rows, msgspec.json.decode
        records = defaultdict(list)
        try:
            for sandbox_id, number, facts in rows(
                "SELECT sandbox_id, number, facts FROM executions ORDER BY sandbox_id, number"
            ):
                records[sandbox_id].append((number, decode(facts, type=StoredRecord)))
            sandboxes = [
                SandboxRow(decode(facts, type=StoredSandbox), backend, machine, boot, agent, records[sandbox_id])
                for sandbox_id, facts, backend, machine, boot, agent in rows(_SANDBOXES)
            ]
            checkpoints = [decode(facts, type=StoredCheckpoint) for (facts,) in rows("SELECT facts FROM checkpoints")]
        except msgspec.DecodeError as error:
            raise unreadable(self.database.path, f"a row is damaged: {error}") from None
        return StoreContents(
            sandboxes, checkpoints, rows("SELECT id, reason, tenant FROM ended_sandboxes ORDER BY rowid")
        )


@contextlib.asynccontextmanager
async def open_store(data_dir: Path, url: str) -> AsyncIterator[Store]:
    """Lock and open a data directory's store. `url` is for the message that a second gateway gets."""
    folder = data_dir / "kept"
    snapshots, output, path = folder / "snapshots", folder / "output", folder / "store.sqlite3"
    _make_private(folder)
    with lock_folder(folder / "gateway.lock", url):
        snapshots.mkdir(mode=0o700, exist_ok=True)
        output.mkdir(mode=0o700, exist_ok=True)
        # With an empty store, every snapshot would be taken for an orphan.
        if any(snapshots.iterdir()) and not (path.exists() and path.stat().st_size):
            raise unreadable(path, f"it is missing or empty, and {snapshots} is not. Restore it, or move {folder} away")
        database = Database(path, SqliteDriver(path))
        try:
            yield Store(data_dir, snapshots, output, database)
        finally:
            await database.close()


@contextlib.contextmanager
def lock_folder(path: Path, url: str) -> Iterator[None]:
    """Hold a lock file, or raise AlreadyLocked. Linux releases the lock when its holder ends, however it does."""
    with open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            other = os.pread(file.fileno(), 500, 0).decode(errors="replace") or "it is just starting"
            raise AlreadyLocked(
                f"another gateway is using {path.parent.parent}: {other}. Stop it, or choose another --data-dir."
            ) from None
        file.truncate(0)
        # A full disk must not keep a gateway from the sandboxes that could be deleted to make room.
        with contextlib.suppress(OSError):
            file.write(f"process {os.getpid()} on {socket.gethostname()}, at {url}".encode())
        yield


def boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (owner := folder.stat().st_uid) != os.geteuid():
        raise FirecellError(f"{folder} belongs to uid {owner}. Run as that user, or choose another --data-dir.")
    folder.chmod(0o700)
