"""`firecell audit`: show the audit trail, from a gateway or from this machine's disk."""

import argparse
import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from firecell._audit.store import SqliteAuditStore
from firecell._audit.trail import AUDIT_FOLDER, FILE_NAME, read_page
from firecell._cli.formatting import effects, json_line, quoted, visible
from firecell._config import config_path, load_config
from firecell._errors import FirecellError, InvalidRequest, SandboxNotFound
from firecell._models.audit import AuditEntry, AuditQuery
from firecell._sdk.audit import Audit
from firecell._util.data_dir import data_dir


def main(arguments: argparse.Namespace) -> int:
    is_local = arguments.data_dir or arguments.config
    if arguments.url and is_local:
        raise InvalidRequest("--url asks a gateway, and --data-dir or --config this machine's disk; choose one")
    if not is_local and (arguments.url or os.environ.get("FIRECELL_URL")):
        entries = Audit(arguments.url, ca_file=arguments.ca_file).entries(arguments.sandbox, after=arguments.after)
    else:
        path = load_config(config_path(arguments.config)).audit.path
        entries = _stored(path or data_dir(arguments.data_dir) / AUDIT_FOLDER / FILE_NAME, arguments)
    for entry in entries:
        print(json_line(entry) if arguments.json else "\n".join(_lines(entry)))
    return 0


def _stored(path: Path, arguments: argparse.Namespace) -> Iterator[AuditEntry]:
    if not path.exists():
        raise InvalidRequest(f"there is no audit trail at {path}; pass --data-dir or --config, or set FIRECELL_URL")
    cursor: int | None = min(arguments.after, 2**53)
    try:
        with contextlib.closing(SqliteAuditStore(path, may_write=False)) as store:
            while cursor is not None:
                page = read_page(store, arguments.sandbox, None, AuditQuery(after=cursor))
                if arguments.sandbox is not None and not (page.entries or cursor):
                    raise SandboxNotFound(f"the audit trail has nothing of a sandbox {arguments.sandbox!r}")
                yield from page.entries
                cursor = page.next
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise FirecellError(f"cannot read the audit trail {path}: {error}") from None


def _lines(entry: AuditEntry) -> Iterator[str]:
    words = [f"#{entry.number}", f"{entry.at:%Y-%m-%dT%H:%M:%SZ}", entry.sandbox_id, entry.kind or entry.event]
    if entry.status:
        words.append(entry.status)
    if caller := entry.caller:
        words.append(f"by {caller.tenant}/{caller.key} ({caller.protocol})")
    words += [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in entry.details.items()]
    yield visible("  ".join(words))
    yield from quoted(entry.code or "")
    if entry.error:
        yield f"    error: {visible(entry.error)}"
    for one in entry.decisions:
        yield "    " + visible(f"{one.stage}: {one.decision} by {one.by}" + (f": {one.reason}" if one.reason else ""))
    yield from effects(entry.files, entry.processes, entry.network)
