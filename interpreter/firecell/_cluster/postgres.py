"""Connections to PostgreSQL, and the store's driver on one of them."""

import asyncio
import contextlib
import functools
import itertools
import os
import re
import select
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import psycopg

from firecell._config.gateway import ClusterConfig
from firecell._errors import FirecellError
from firecell._store.database import Statement

Value = TypeVar("Value")
Connection: TypeAlias = psycopg.Connection[Any]

_CONNECT_S = 5


class DatabaseFailed(FirecellError, OSError):
    code = "database-failed"
    status = 503


class Postgres:
    """One connection, which is made again after a failure. Its calls block."""

    def __init__(self, settings: ClusterConfig) -> None:
        self._settings = settings
        self._connection: Connection | None = None

    @contextlib.contextmanager
    def connected(self) -> Iterator[Connection]:
        try:
            # A server that has restarted or ended the session has said so, and an idle one says nothing.
            if self._connection and (self._connection.closed or _is_readable(self._connection)):
                self.close()
            self._connection = self._connection or self._connect()
            yield self._connection
        except psycopg.Error as error:
            self.close()
            raise DatabaseFailed(f"the cluster's database failed: {str(error).partition(chr(10))[0]}") from error

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.connected() as connection:
            return list(execute(connection, query, *values))

    def commit(self, statements: Iterable[Statement], must_sync: bool) -> None:
        """Commit in one round trip: a pipeline is one transaction, whose locks wait for no client."""
        with self.connected() as connection, connection.pipeline():
            if not must_sync:
                connection.execute("SELECT set_config('synchronous_commit', 'off', true)")
            for statement, values in statements:
                execute(connection, statement, *values)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> Connection:
        settings = self._settings
        assert settings.database
        lease_ms = round(settings.lease * 1000)
        connection = psycopg.connect(
            settings.database,
            password=os.environ.get(settings.password_env or "", "").strip() or None,
            autocommit=True,
            cursor_factory=psycopg.RawCursor,
            connect_timeout=_CONNECT_S,
            tcp_user_timeout=lease_ms // 2,
            application_name="firecell",
        )
        # Neither a worker that freezes in a transaction nor a host that vanishes may keep others from its locks.
        connection.execute(
            f"SET idle_in_transaction_session_timeout = {lease_ms}; SET statement_timeout = 60000; "
            f"SET tcp_user_timeout = {lease_ms}; SET tcp_keepalives_idle = 2; SET tcp_keepalives_interval = 2"
        )
        return connection


class AsyncPostgres:
    """A connection behind a thread of its own."""

    def __init__(self, settings: ClusterConfig) -> None:
        self._postgres = Postgres(settings)
        self._thread = ThreadPoolExecutor(1, "firecell-postgres")
        self._is_closed = False

    async def rows(self, query: str, *values: object) -> list[Any]:
        return await self._on_thread(lambda: self._postgres.rows(query, *values))

    async def transaction(self, work: Callable[[Connection], Value]) -> Value:
        def run() -> Value:
            with self._postgres.connected() as connection, connection.transaction():
                return work(connection)

        return await self._on_thread(run)

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.wrap_future(self._thread.submit(self._postgres.close))
        self._thread.shutdown()

    async def _on_thread(self, work: Callable[[], Value]) -> Value:
        # Gateways and other workers can call on a worker until its process ends.
        if self._is_closed:
            raise DatabaseFailed("the connection to the cluster's database is closed, as its owner is stopping")
        return await asyncio.wrap_future(self._thread.submit(work))


class FencedDriver:
    """The store's driver on a cluster. No batch is committed once this worker's lease has ended."""

    def __init__(self, settings: ClusterConfig, fence: int) -> None:
        self._postgres = Postgres(settings)
        self._fence = fence

    def rows(self, query: str, *values: object) -> list[Any]:
        return self._postgres.rows(query, *values)

    def commit(self, statements: Iterable[Statement], must_sync: bool) -> None:
        self._postgres.commit([("SELECT hold_lease(?)", [self._fence]), *statements], must_sync)

    def checkpoint(self) -> None:
        """PostgreSQL does that by itself."""

    def close(self) -> None:
        self._postgres.close()


def execute(connection: Connection, statement: str, *values: object) -> psycopg.Cursor[Any]:
    """Run a statement that has SQLite's placeholders."""
    return connection.execute(_numbered(statement), _without_nul(values))


@functools.cache
def _numbered(statement: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", statement)


def _without_nul(values: Sequence[object]) -> list[object]:
    """Replace NUL, which PostgreSQL's text cannot hold and a guest's last words may."""
    return [value.replace("\0", "\ufffd") if isinstance(value, str) else value for value in values]


def _is_readable(connection: Connection) -> bool:
    watch = select.poll()
    watch.register(connection.fileno(), select.POLLIN)
    return bool(watch.poll(0))
