"""The audit trail's tables, and their store in SQLite, whose file several processes may share."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from firecell._util.batching import why_unsupported

VERSION = 1
_LOCKED_S = 5.0
# Roughly what a row takes besides its entry, in the table and its indexes.
ROW_BYTES = 256

# The fields are the types in which SQLite and PostgreSQL differ. `entry` is JSON: a field that is added to it has a
# default, and needs no new version.
AUDIT_TABLES = """
    CREATE TABLE IF NOT EXISTS entries (
        number {numbered},
        key TEXT NOT NULL UNIQUE,
        sandbox_id TEXT NOT NULL,
        tenant TEXT NOT NULL,
        written_at {real} NOT NULL,
        size INTEGER NOT NULL,
        entry {blob} NOT NULL
    );
    CREATE TABLE IF NOT EXISTS sizes (tenant TEXT PRIMARY KEY, size {long} NOT NULL);
"""
_SCHEMA = f"""
    {AUDIT_TABLES.format(numbered="INTEGER PRIMARY KEY AUTOINCREMENT", real="REAL", blob="BLOB", long="INTEGER")}
    CREATE INDEX IF NOT EXISTS by_sandbox ON entries (sandbox_id);
    CREATE INDEX IF NOT EXISTS by_tenant ON entries (tenant);
    CREATE INDEX IF NOT EXISTS by_age ON entries (written_at);
    CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
        INSERT INTO sizes VALUES (new.tenant, new.size) ON CONFLICT (tenant) DO UPDATE SET size = size + new.size;
    END;
    CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE ON entries BEGIN
        UPDATE sizes SET size = size + new.size - old.size WHERE tenant = old.tenant;
    END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
        UPDATE sizes SET size = size - old.size WHERE tenant = old.tenant;
    END;
    PRAGMA user_version = {VERSION};
"""
_UPDATE = "UPDATE entries SET written_at = ?, size = ?, entry = ? WHERE key = ?"
_INSERT = "INSERT INTO entries (written_at, size, entry, key, sandbox_id, tenant) VALUES (?, ?, ?, ?, ?, ?)"
# So that one tenant's flood costs no other its entries.
_REMOVE_FROM_THE_LARGEST = """
    DELETE FROM entries WHERE number = (
        SELECT min(number) FROM entries WHERE tenant = (SELECT tenant FROM sizes ORDER BY size DESC LIMIT 1)
    )
"""


class AuditRow(NamedTuple):
    """An encoded entry. It replaces any with the same `key`, and takes its number."""

    key: str
    sandbox_id: str
    tenant: str
    entry: bytes


class AuditStore(Protocol):
    """The database behind an audit trail. Every call blocks, and may raise sqlite3.Error or OSError."""

    def put(self, rows: Iterable[AuditRow], max_age_s: float, max_bytes: int) -> None:
        """Write the rows, and remove the entries that are past the limits."""

    def get(self, key: str) -> bytes | None: ...

    def select(self, sandbox_id: str | None, tenant: str | None, after: int) -> Generator[tuple[int, bytes]]:
        """Yield entries with their numbers, in order. None stands for any sandbox, or any tenant."""

    def close(self) -> None: ...


class SqliteAuditStore:
    def __init__(self, path: Path | None, may_write: bool = True) -> None:
        """Open the file, or with no path a database in memory."""
        if path and may_write:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its other files the mode of this one. Closing a file would drop this process's locks on it.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        address = f"{path.absolute().as_uri()}?mode={'rw' if may_write else 'ro'}" if path else ":memory:"
        self._connection = connection = sqlite3.connect(address, timeout=_LOCKED_S, isolation_level=None, uri=True)
        try:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if reason := why_unsupported(version, VERSION):
                raise sqlite3.NotSupportedError(reason)
            if may_write:
                self._prepare(is_new=version == 0)
        except sqlite3.Error:
            connection.close()
            raise

    def put(self, rows: Iterable[AuditRow], max_age_s: float, max_bytes: int) -> None:
        connection, now = self._connection, time.time()
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for row in rows:
                values = (now, len(row.entry) + ROW_BYTES, row.entry, row.key)
                if not connection.execute(_UPDATE, values).rowcount:
                    connection.execute(_INSERT, (*values, row.sandbox_id, row.tenant))
            connection.execute("DELETE FROM entries WHERE written_at < ?", [now - max_age_s])
            while connection.execute("SELECT total(size) FROM sizes").fetchone()[0] > max_bytes:
                if not connection.execute(_REMOVE_FROM_THE_LARGEST).rowcount:
                    break

    def get(self, key: str) -> bytes | None:
        row = self._connection.execute("SELECT entry FROM entries WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def close(self) -> None:
        self._connection.close()

    def select(self, sandbox_id: str | None, tenant: str | None, after: int) -> Generator[tuple[int, bytes]]:
        # The plus keeps SQLite from choosing the tenant's index over the sandbox's.
        tests = {"number >": after, "sandbox_id =": sandbox_id, f"{'+' if sandbox_id else ''}tenant =": tenant}
        tests = {test: value for test, value in tests.items() if value is not None}
        query = f"SELECT number, entry FROM entries WHERE {' AND '.join(f'{test} ?' for test in tests)} ORDER BY number"
        with contextlib.closing(self._connection.execute(query, list(tests.values()))) as rows:
            yield from rows

    def _prepare(self, is_new: bool) -> None:
        for setting in ("journal_mode = WAL", "synchronous = NORMAL", "secure_delete = ON"):
            self._connection.execute(f"PRAGMA {setting}").fetchall()
        if is_new:
            self._connection.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} COMMIT;")
