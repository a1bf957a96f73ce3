"""A worker's storage: its own folder and, on a cluster that has them, the database and the bucket that all share."""

import asyncio
import contextlib
import itertools
import shutil
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

from firecell._cluster.bucket import Bucket
from firecell._cluster.lease import Lease
from firecell._cluster.ledger import Ledger
from firecell._cluster.postgres import FencedDriver
from firecell._config import Config
from firecell._store.database import Database
from firecell._store.store import AlreadyLocked, Store, StoreContents, lock_folder


class SharedStorage(NamedTuple):
    lease: Lease
    ledger: Ledger
    database: Database
    bucket: Bucket


class _SharedStore(Store):
    def contents(self) -> StoreContents:
        """Return nothing, since a new lease owns nothing."""
        return StoreContents([], [], [])


@contextlib.contextmanager
def own_folder(data_dir: Path, url: str) -> Iterator[Path]:
    """Lock the first node's folder that is free, since several nodes can be on one host."""
    for number in itertools.count():
        (folder := data_dir / "nodes" / str(number)).mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(lock_folder(folder / "worker.lock", url))
            except AlreadyLocked:
                continue
            yield folder
            return


@contextlib.asynccontextmanager
async def open_shared_storage(config: Config, node: str, folder: Path) -> AsyncIterator[tuple[Store, SharedStorage]]:
    assert config.cluster.s3
    # An earlier worker's copies belong to a lease that has ended.
    await asyncio.to_thread(shutil.rmtree, copies := folder / "copies", ignore_errors=True)
    for path in (copies, snapshots := copies / "snapshots", output := copies / "output"):
        path.mkdir(mode=0o700)
    bucket = await asyncio.to_thread(Bucket, config.cluster.s3, folder / "shared")
    async with contextlib.AsyncExitStack() as held:
        await (lease := Lease(config.cluster)).take(node)
        held.push_async_callback(lease.give_up)
        held.push_async_callback((ledger := Ledger(config, lease.fence)).postgres.close)
        database = Database(Path("PostgreSQL"), FencedDriver(config.cluster, lease.fence))
        held.push_async_callback(database.close)
        yield _SharedStore(folder, snapshots, output, database), SharedStorage(lease, ledger, database, bucket)
