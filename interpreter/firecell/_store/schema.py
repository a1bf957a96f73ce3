"""The store's tables. A released step never changes: a new version is one more step."""

import sqlite3

# `facts` are JSON. A field that is added to them has a default, and needs no step.
STEPS = [
    """
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        facts TEXT NOT NULL,
        backend TEXT NOT NULL,
        machine TEXT,
        boot_id TEXT NOT NULL,
        agent_version INTEGER NOT NULL
    );
    CREATE TABLE ended_sandboxes (id TEXT PRIMARY KEY, reason TEXT NOT NULL);
    CREATE TABLE checkpoints (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE executions (
        sandbox_id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        number INTEGER NOT NULL,
        facts TEXT NOT NULL,
        PRIMARY KEY (sandbox_id, number)
    );
    """,
    """
    ALTER TABLE ended_sandboxes ADD COLUMN tenant TEXT NOT NULL DEFAULT 'default';
    CREATE TABLE keys (id TEXT PRIMARY KEY, digest BLOB NOT NULL, facts TEXT NOT NULL);
    """,
]


def version_of(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    return version


def begin_migration(connection: sqlite3.Connection) -> None:
    """Any steps that the store lacks are one transaction, which is left open."""
    if steps := STEPS[version_of(connection) :]:
        connection.executescript(f"BEGIN IMMEDIATE; {' '.join(steps)} PRAGMA user_version = {len(STEPS)};")
