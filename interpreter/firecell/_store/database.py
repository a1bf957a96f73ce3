"""SQLite behind one thread, so that the event loop never waits for the disk."""

import asyncio
import contextlib
import logging
import os
import sqlite3
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from firecell._errors import DiskFull, FirecellError
from firecell._store import schema
from firecell._util.files import sync

Statement = tuple[str, Sequence[object]]

_RETRY_S = 1.0

_log = logging.getLogger("firecell")


class Database:
    """Changes are committed in batches. A batch that fails is kept, and tried again with the next."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection = self._open()
        self._thread = ThreadPoolExecutor(1, "firecell-store")
        self._waiting: dict[Hashable, list[Statement]] = {}
        self._must_sync = False
        self._companions: set[Path] = set()
        self._next: asyncio.Future[str | None] | None = None
        self._latest: asyncio.Future[str | None] | None = None
        self._writer: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._failure: str | None = None
        self._is_closed = False
        self._is_migrating = self._connection.in_transaction

    @property
    def is_behind(self) -> bool:
        return self._failure is not None

    def rows(self, query: str, *values: object) -> list[Any]:
        """For the start, since it waits for the thread."""
        try:
            return self._thread.submit(lambda: self._connection.execute(query, values).fetchall()).result()
        except sqlite3.Error as error:
            raise unreadable(self.path, error) from None

    def keep_migration(self) -> None:
        """Until now an older store has only seemed migrated, so that a refused start leaves it to its own firecell."""
        if self._is_migrating:
            try:
                self._thread.submit(_commit_migration, self._connection).result()
            except sqlite3.Error as error:
                raise unreadable(self.path, error) from None
            self._is_migrating = False
            self._wake()

    def change(self, subject: Hashable, *statements: Statement) -> None:
        """They replace any that are still waiting about the same subject, so a full disk piles nothing up."""
        self._waiting[subject] = list(statements)
        self._wake()

    def sync_with_next(self, paths: Iterable[Path]) -> None:
        """Files that the rows of the next batch refer to."""
        self._companions.update(paths)

    async def written(self) -> None:
        """Wait until every change so far would survive this process, or has failed for now."""
        if self._failure:
            # The cause may have passed, and the next try is a while away.
            self._wake()
        await self._outcome()

    async def synced(self) -> None:
        """Wait until every change so far would survive a power cut."""
        self._must_sync = True
        self._wake()
        if failure := await self._outcome():
            raise DiskFull(f"cannot write to {self.path}: {failure}")

    async def close(self) -> None:
        """Later changes are dropped, and whoever waits for one waits for ever: the next gateway has taken over."""
        self._wake()
        self._is_closed = True
        if self._writer:
            await self._writer
        if self._retry:
            self._retry.cancel()
        await asyncio.wrap_future(self._thread.submit(self._connection.close))
        self._thread.shutdown()

    def _open(self) -> Any:
        return _connect(self.path)

    async def _outcome(self) -> str | None:
        if self._is_closed:
            await asyncio.Event().wait()
        return await asyncio.shield(self._latest) if self._latest else None

    def _wake(self) -> None:
        if not (self._is_closed or self._is_migrating):
            self._latest = self._next = self._next or asyncio.get_running_loop().create_future()
            self._writer = self._writer or asyncio.create_task(self._write_while_needed())

    async def _write_while_needed(self) -> None:
        loop = asyncio.get_running_loop()
        # A cell that has just been queued begins in this turn, and one commit then serves for both.
        await asyncio.sleep(0)
        while outcome := self._next:
            batch, must_sync, companions = self._waiting, self._must_sync, self._companions
            self._next, self._waiting, self._must_sync, self._companions = None, {}, False, set()
            failure = await loop.run_in_executor(self._thread, self._commit, batch, must_sync, companions)
            if failure:
                self._waiting = batch | self._waiting
                self._try_again(failure)
            self._failure = failure
            outcome.set_result(failure)
        self._writer = None

    def _try_again(self, failure: str) -> None:
        if failure != self._failure:
            _log.warning("cannot write to %s, so a crash would lose what happens from now on: %s", self.path, failure)
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self._wake)

    def _commit(self, batch: dict[Hashable, list[Statement]], must_sync: bool, companions: set[Path]) -> str | None:
        connection = self._connection
        try:
            for path in companions:
                with contextlib.suppress(FileNotFoundError):
                    sync(path)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                for statements in batch.values():
                    for statement, values in statements:
                        connection.execute(statement, values)
            if must_sync:
                # It holds this commit and the earlier ones, which SQLite syncs only when it moves them on.
                sync(Path(f"{self.path}-wal"))
                _empty_log_into_file(connection)
        except (sqlite3.Error, OSError) as error:
            return str(error)
        return None


def unreadable(path: Path, cause: object) -> FirecellError:
    return FirecellError(f"cannot open the store {path}: {cause}. Nothing was changed.")


def _empty_log_into_file(connection: sqlite3.Connection) -> None:
    """So that the main file knows every snapshot, should a copy or a clean-up lose the log. It can wait for room."""
    with contextlib.suppress(sqlite3.Error):
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def _commit_migration(connection: sqlite3.Connection) -> None:
    connection.commit()
    _empty_log_into_file(connection)


def _connect(path: Path) -> sqlite3.Connection:
    # A sandbox's `env` may hold secrets. SQLite gives its other files the mode of this one.
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        if (version := schema.version_of(connection)) > len(schema.STEPS):
            known = f"this one knows up to {len(schema.STEPS)}"
            raise sqlite3.NotSupportedError(f"a later firecell wrote it, in version {version}, and {known}")
        for setting in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {setting}").fetchall()
        _empty_log_into_file(connection)
        schema.begin_migration(connection)
        if version == 0:
            _commit_migration(connection)
    except sqlite3.Error as error:
        connection.close()
        raise unreadable(path, error) from None
    return connection
