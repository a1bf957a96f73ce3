"""The audit trail of one gateway or one embedding program. Entries are masked and stored in batches, on a thread."""

import asyncio
import contextlib
import json
import logging
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from firecell._audit.env_masking import EnvMasker
from firecell._audit.masking import Masker
from firecell._audit.store import AuditRow, AuditStore, SqliteAuditStore
from firecell._config.audit import AuditConfig
from firecell._errors import FirecellError
from firecell._models.audit import AuditEntry, AuditPage, AuditQuery
from firecell._util.batching import BatchWriter
from firecell._util.worker_thread import WorkerThread

AUDIT_FOLDER = "audit"
FILE_NAME = "audit.sqlite3"
MAX_IN_MEMORY_MB = 32

_MAX_UNWRITTEN_BYTES = 64 * 2**20
_MAX_PAGE_BYTES = 8 * 2**20
_SWEEP_S = 600.0
_AWAITED_S = 2.0
_MAX_WORD_CHARS = 2001
_FROM_OUTSIDE = ("details", "code", "error", "decisions", "files", "processes", "network")

Value = TypeVar("Value")
_Pending = tuple[AuditEntry, EnvMasker | None]

_log = logging.getLogger("firecell")


class AuditTrail:
    def __init__(self, config: AuditConfig, masker: Masker, folder: Path | None) -> None:
        """Keep the trail at the operator's path, or else in `folder`, or else in memory."""
        self.config = config
        # It is called with each entry, even if the trail is off.
        self.on_put: Callable[[AuditEntry], None] = lambda _: None
        self.open_store: Callable[[], AuditStore] = lambda: SqliteAuditStore(self._path)
        self._masker = masker
        self._path = config.path or (folder and folder / FILE_NAME)
        self._max_bytes = (config.max_size_mb if self._path else min(config.max_size_mb, MAX_IN_MEMORY_MB)) * 2**20
        self._worker: WorkerThread | None = None
        self._writer: BatchWriter[str, _Pending] = BatchWriter(
            lambda batch: self._run(lambda: self._commit(batch)),
            f"cannot write to the audit trail {self._path}, and will try again",
            idle_s=_SWEEP_S,
        )
        self._awaited: dict[asyncio.Event, str] = {}
        # Only the worker thread touches these.
        self._store: AuditStore | None = None
        self._unwritten: dict[str, AuditRow] = {}

    async def open(self) -> None:
        """Open the file, so that a fault shows at the start. A full disk must not prevent a gateway's recovery."""
        if self.config.enabled and self._path:
            try:
                await self._use(lambda _: None)
            except FirecellError as error:
                if self.config.required or isinstance(error.__cause__, sqlite3.NotSupportedError):
                    raise
            self._writer.schedule()

    def put(self, key: str, entry: AuditEntry, env: EnvMasker | None = None) -> None:
        """Add an entry, or replace the one with the same key in its place. `env` is its sandbox's masker."""
        self.on_put(entry)
        if self.config.enabled:
            self._writer.put(key, (entry, env))

    async def written(self) -> bool:
        """Wait until every entry so far would survive this process. Return False if they cannot be written."""
        return not (self._path and await self._writer.outcome())

    @contextlib.contextmanager
    def expecting(self, sandbox_id: str) -> Iterator[None]:
        """Make readers wait a moment for the rest of an entry, whose cell a client has already seen end."""
        self._awaited[done := asyncio.Event()] = sandbox_id
        try:
            yield
        finally:
            del self._awaited[done]
            done.set()

    async def get(self, key: str) -> AuditEntry | None:
        with contextlib.suppress(FirecellError, msgspec.DecodeError):
            if self.config.enabled and (stored := await self._use(lambda store: store.get(key))):
                return msgspec.json.decode(stored, type=AuditEntry)
        return None

    async def page(self, sandbox_id: str | None, tenant: str | None, query: AuditQuery) -> AuditPage:
        """Read a page of entries. None stands for any sandbox, or any tenant."""
        if not self.config.enabled:
            return AuditPage(entries=[], next=None)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AWAITED_S):
                for done in [done for done, owner in self._awaited.items() if owner == sandbox_id]:
                    await done.wait()
        # An empty batch still removes what has grown too old.
        self._writer.schedule()
        await self._writer.outcome()
        return await self._use(lambda store: read_page(store, sandbox_id, tenant, query))

    async def close(self) -> None:
        await self._writer.close()
        if worker := self._worker:
            self._worker = None
            await worker.run(self._close_store)
            worker.stop()

    async def _use(self, job: Callable[[AuditStore], Value]) -> Value:
        try:
            return await self._run(lambda: job(self._opened()))
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise FirecellError(f"cannot use the audit trail {self._path}: {error}") from error

    async def _run(self, job: Callable[[], Value]) -> Value:
        self._worker = self._worker or WorkerThread("firecell-audit")
        return await self._worker.run(job)

    def _opened(self) -> AuditStore:
        self._store = self._store or self.open_store()
        return self._store

    def _close_store(self) -> None:
        if self._store:
            self._store.close()
        self._store = None

    def _commit(self, batch: dict[str, _Pending]) -> None:
        """Write a batch, on the worker thread. It is emptied, since `_unwritten` keeps what is tried again."""
        failure = None
        for key in list(batch):
            entry, env = batch.pop(key)
            try:
                self._unwritten[key] = AuditRow(key, entry.sandbox_id, entry.tenant, _encode(self._masked(entry, env)))
            except Exception as error:
                _log.error("an entry cannot be encoded, and is missing from the audit trail")
                failure = error
        try:
            self._opened().put(self._unwritten.values(), self.config.max_age_days * 86_400, self._max_bytes)
        except Exception:
            self._bound_unwritten()
            raise
        self._unwritten = {}
        if failure:
            raise failure

    def _masked(self, entry: AuditEntry, env: EnvMasker | None) -> AuditEntry:
        """Mask an entry. The operator's secrets go first, or a tenant's value could break one up."""
        entry = replace(entry, **{name: self._masker.within(getattr(entry, name)) for name in _FROM_OUTSIDE})
        entry = entry if env is None else env.entry(entry)
        # A mask can be longer than what it replaces, and a word past the limit would make the entry unreadable.
        processes = [replace(one, command=list(map(_within_limit, one.command))) for one in entry.processes]
        return replace(entry, processes=processes)

    def _bound_unwritten(self) -> None:
        size, count = sum(len(row.entry) for row in self._unwritten.values()), len(self._unwritten)
        while size > _MAX_UNWRITTEN_BYTES:
            size -= len(self._unwritten.popitem()[1].entry)
        if lost := count - len(self._unwritten):
            _log.error("%d entries are missing from the audit trail, which cannot be written", lost)


def read_page(store: AuditStore, sandbox_id: str | None, tenant: str | None, query: AuditQuery) -> AuditPage:
    entries: list[AuditEntry] = []
    size = 0
    with contextlib.closing(store.select(sandbox_id, tenant, query.after)) as rows:
        for number, encoded in rows:
            if len(entries) >= query.limit or size > _MAX_PAGE_BYTES:
                return AuditPage(entries=entries, next=entries[-1].number)
            entries.append(replace(msgspec.json.decode(encoded, type=AuditEntry), number=number))
            size += len(encoded)
    return AuditPage(entries=entries, next=None)


def _within_limit(word: str) -> str:
    return word if len(word) <= _MAX_WORD_CHARS else f"{word[: _MAX_WORD_CHARS - 1]}…"


def _encode(entry: AuditEntry) -> bytes:
    try:
        return msgspec.json.encode(entry)
    except UnicodeEncodeError:
        # A reason can quote a path with a lone surrogate.
        return json.dumps(msgspec.to_builtins(entry), ensure_ascii=False).encode(errors="replace")
