"""The tables in PostgreSQL: the store's, the audit trail's, and those that only a cluster needs."""

import re
from typing import Any

import psycopg

from firecell._audit.store import AUDIT_TABLES
from firecell._store import schema
from firecell._util.batching import why_unsupported

# A change to these tables needs a new version and a migration.
_VERSION = 1
_TABLES = r"""
    CREATE TABLE leases (fence BIGSERIAL PRIMARY KEY, node TEXT NOT NULL, until TIMESTAMPTZ NOT NULL);
    CREATE FUNCTION hold_lease(held BIGINT) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        PERFORM FROM leases WHERE fence = held AND until > clock_timestamp() FOR KEY SHARE;
        IF NOT FOUND THEN RAISE 'the lease with the fencing number % has ended', held; END IF;
    END $$;

    CREATE TABLE holdings (
        rowid BIGSERIAL,
        id TEXT PRIMARY KEY,
        kernel_id TEXT UNIQUE,
        sandbox_id TEXT NOT NULL,
        snapshot_id TEXT,
        tenant TEXT NOT NULL,
        memory_mb BIGINT NOT NULL,
        backend TEXT NOT NULL,
        image TEXT NOT NULL,
        fence BIGINT REFERENCES leases,
        free_at TIMESTAMPTZ NOT NULL DEFAULT now()
    );
    CREATE INDEX ON holdings (sandbox_id);
    CREATE INDEX ON holdings (snapshot_id);
    CREATE INDEX ON holdings (tenant);
    CREATE INDEX ON holdings (fence);

    CREATE TABLE starts (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        sandboxes INTEGER NOT NULL,
        memory_mb BIGINT NOT NULL,
        fence BIGINT NOT NULL REFERENCES leases ON DELETE CASCADE
    );
    CREATE TABLE snapshots (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        size_mb BIGINT NOT NULL,
        fence BIGINT,
        is_garbage BOOLEAN NOT NULL DEFAULT false
    );
    CREATE INDEX ON snapshots (tenant);
    CREATE INDEX ON snapshots (fence);
    CREATE INDEX ON snapshots (id) WHERE is_garbage;

    CREATE INDEX ON ended_sandboxes (rowid);
    ALTER TABLE keys ADD COLUMN owner TEXT GENERATED ALWAYS AS (substring(facts FROM '"sandbox_id":"(\w+)"')) STORED;
    CREATE INDEX ON keys (owner);
"""
# A part of its own, so that workers of an earlier release can go on using the tables.
_DISKS = """
    ALTER TABLE holdings ADD COLUMN disk_mb BIGINT NOT NULL DEFAULT 0;
    ALTER TABLE starts ADD COLUMN disk_mb BIGINT NOT NULL DEFAULT 0;
"""
# The indexes and triggers of the audit trail's tables.
_AUDIT_INDEXES = """
    CREATE INDEX ON entries (sandbox_id, number);
    CREATE INDEX ON entries (tenant, number);
    CREATE INDEX ON entries (written_at);
    CREATE FUNCTION count_size() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO sizes VALUES (coalesce(new.tenant, old.tenant), coalesce(new.size, 0) - coalesce(old.size, 0))
        ON CONFLICT (tenant) DO UPDATE SET size = sizes.size + excluded.size;
        RETURN NULL;
    END $$;
    CREATE TRIGGER counted AFTER INSERT OR UPDATE OR DELETE ON entries FOR EACH ROW EXECUTE FUNCTION count_size();
"""

LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('firecell ' || $1, 0))"


def create_tables(connection: psycopg.Connection[Any]) -> None:
    """Make the tables in one transaction, unless they are there. Workers that start together wait for one another."""
    audit_tables = AUDIT_TABLES.format(
        numbered="BIGSERIAL PRIMARY KEY", real="DOUBLE PRECISION", blob="BYTEA", long="BIGINT"
    )
    parts = [
        ("store", schema.VERSION, _in_dialect(schema.TABLES)),
        ("cluster", _VERSION, _TABLES + audit_tables + _AUDIT_INDEXES),
        ("disks", 1, _DISKS),
    ]
    with connection.transaction():
        connection.execute("SET LOCAL statement_timeout = 0")
        connection.execute(LOCK, ["schema"])
        connection.execute("CREATE TABLE IF NOT EXISTS versions (part TEXT PRIMARY KEY, version INTEGER NOT NULL)")
        found = dict(connection.execute("SELECT part, version FROM versions").fetchall())
        for part, version, tables in parts:
            if reason := why_unsupported(found.get(part, 0), version, f"{part} version"):
                raise psycopg.NotSupportedError(reason)
            if part not in found:
                connection.execute(tables)
                connection.execute("INSERT INTO versions VALUES ($1, $2)", [part, version])


def _in_dialect(tables: str) -> str:
    """Translate the store's tables. SQLite numbers the rows of every table, and the store's queries order by that."""
    return re.sub(r"(CREATE TABLE \w+ \()", r"\1rowid BIGSERIAL, ", tables).replace(" BLOB", " BYTEA")
