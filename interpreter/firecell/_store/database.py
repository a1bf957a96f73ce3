"""The store's database behind one thread, so that the event loop never waits for the disk."""

import asyncio
import contextlib
import itertools
import os
import sqlite3
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from firecell._errors import DiskFull, FirecellError
from firecell._store import schema
from firecell._util.batching import BatchWriter, why_unsupported
from firecell._util.files import sync

Statement = tuple[str, Sequence[object]]


class Driver(Protocol):
    """A connection to SQLite or to a cluster's PostgreSQL. Its calls block."""

    def rows(self, query: str, *values: object) -> list[Any]: ...

    def commit(self, statements: Iterable[Statement], must_sync: bool) -> None:
        """Run the statements as one transaction. With `must_sync`, it and all before it survive a power cut."""

    def checkpoint(self) -> None:
        """Move the log into the main file, lest a copy or a clean-up lose it. On a full disk this can wait."""

    def close(self) -> None: ...


class Database:
    """The writer of the store's changes, in batches. A batch that fails is kept, and tried again with the next."""

    def __init__(self, path: Path, driver: Driver) -> None:
        """`path` only names the database in messages."""
        self.path = path
        self._driver = driver
        self._thread = ThreadPoolExecutor(1, "firecell-store")
        self._writer = BatchWriter(
            self._commit, f"cannot write to {path}, so a crash would lose what happens from now on"
        )
        self._must_sync = self._must_checkpoint = False
        self._files_to_sync: set[Path] = set()

    @property
    def is_behind(self) -> bool:
        return self._writer.failure is not None

    def rows(self, query: str, *values: object) -> list[Any]:
        """Run a query. It blocks the event loop, and so is only for a gateway's start."""
        try:
            return self._thread.submit(self._driver.rows, query, *values).result()
        except sqlite3.Error as error:
            raise unreadable(self.path, error) from None

    def change(self, subject: Hashable, *statements: Statement) -> None:
        """Queue statements, in place of any about the same subject that are still waiting."""
        self._writer.put(subject, statements)

    def sync_with_next(self, paths: Iterable[Path]) -> None:
        """Have files that the next batch's rows refer to synced before it."""
        self._files_to_sync.update(paths)

    async def written(self) -> None:
        """Wait until every change so far would survive this process, or has failed for now."""
        if self.is_behind:
            # The cause may have passed, and the next try is a while away.
            self._writer.schedule()
        await self._outcome()

    async def synced(self, moves_log: bool = True) -> None:
        """Wait until every change so far would survive a power cut. Raises DiskFull."""
        self._must_sync = True
        self._must_checkpoint |= moves_log
        self._writer.schedule()
        if failure := await self._outcome():
            raise DiskFull(f"cannot write to {self.path}: {failure}")

    async def close(self) -> None:
        """Write what is waiting, and disconnect.

        Later changes are dropped, and whoever waits for one waits for ever: the next gateway has taken over.
        """
        await self._writer.close()
        await asyncio.wrap_future(self._thread.submit(self._driver.close))
        self._thread.shutdown()

    async def _outcome(self) -> str | None:
        if self._writer.is_closed:
            await asyncio.Event().wait()
        return await self._writer.outcome()

    async def _commit(self, batch: dict[Hashable, Sequence[Statement]]) -> None:
        must_sync, must_checkpoint, files = self._must_sync, self._must_checkpoint, self._files_to_sync
        self._must_sync, self._must_checkpoint, self._files_to_sync = False, False, set()

        def commit() -> None:
            for path in files:
                with contextlib.suppress(FileNotFoundError):
                    sync(path)
            self._driver.commit(itertools.chain(*batch.values()), must_sync)
            if must_checkpoint:
                self._driver.checkpoint()

        await asyncio.get_running_loop().run_in_executor(self._thread, commit)


class SqliteDriver:
    def __init__(self, path: Path) -> None:
        """Open the store's file, or make it. One of another version is refused, and left as it is."""
        self._path = path
        # A sandbox's `env` may hold secrets. SQLite gives its other files the mode of this one.
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._connection = connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            ((version,),) = self.rows("PRAGMA user_version")
            if reason := why_unsupported(version, schema.VERSION):
                raise sqlite3.NotSupportedError(reason)
            for setting in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"):
                self.rows(f"PRAGMA {setting}")
            if version == 0:
                connection.executescript(
                    f"BEGIN IMMEDIATE; {schema.TABLES} PRAGMA user_version = {schema.VERSION}; COMMIT;"
                )
            self.checkpoint()
        except sqlite3.Error as error:
            connection.close()
            raise unreadable(path, error) from None

    def rows(self, query: str, *values: object) -> list[Any]:
        return self._connection.execute(query, values).fetchall()

    def commit(self, statements: Iterable[Statement], must_sync: bool) -> None:
        with self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            for statement, values in statements:
                connection.execute(statement, values)
        if must_sync:
            # The log holds this commit and the earlier ones, which SQLite syncs only when it moves them on.
            sync(Path(f"{self._path}-wal"))

    def close(self) -> None:
        self._connection.close()

    def checkpoint(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self.rows("PRAGMA wal_checkpoint(PASSIVE)")


def unreadable(path: Path, cause: object) -> FirecellError:
    return FirecellError(f"cannot open the store {path}: {cause}. Nothing was changed.")
