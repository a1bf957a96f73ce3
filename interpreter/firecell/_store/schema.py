"""The store's tables, in SQLite and in a cluster's PostgreSQL. A change to them needs a new version and a migration."""

VERSION = 2

# `facts` are JSON. A field that is added to them has a default, and needs no new version.
TABLES = """
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        facts TEXT NOT NULL,
        backend TEXT NOT NULL,
        machine TEXT,
        boot_id TEXT NOT NULL,
        agent_version INTEGER NOT NULL
    );
    CREATE TABLE ended_sandboxes (id TEXT PRIMARY KEY, reason TEXT NOT NULL, tenant TEXT NOT NULL DEFAULT 'default');
    CREATE TABLE checkpoints (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE executions (
        sandbox_id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        number INTEGER NOT NULL,
        facts TEXT NOT NULL,
        PRIMARY KEY (sandbox_id, number)
    );
    CREATE TABLE keys (id TEXT PRIMARY KEY, digest BLOB NOT NULL, facts TEXT NOT NULL);
"""
