"""The records of a sandbox's executions, oldest first, within its own bounds and those of its gateway."""

import datetime
import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import msgspec

from firecell._errors import ExecutionNotFound, IdempotencyKeyReused
from firecell._execution.record import Record, StoredRecord
from firecell._execution.spool import Spool, SpoolDisk
from firecell._models.executions import ExecutionRequest

MAX_RECORDS = 10_000
MAX_RECORDS_IN_ALL = 100_000
MAX_OUTPUT_BYTES = 256 * 2**20
MAX_CODE_BYTES = 32 * 2**20


class HistoryStore(Protocol):
    """Where records are kept for the next gateway."""

    output_folder: Path

    def record_changed(self, sandbox_id: str, record: Record) -> None: ...

    def record_forgotten(self, sandbox_id: str, record: Record) -> None: ...


class Histories:
    """What the histories of one gateway or one embedding program share."""

    def __init__(self, folder: Path | None, store: HistoryStore | None = None) -> None:
        self.disk = SpoolDisk(store.output_folder, is_persistent=True) if store else SpoolDisk(folder)
        self.store = store
        self.members: set[History] = set()
        self.records = 0

    def make_room(self) -> None:
        if self.records >= MAX_RECORDS_IN_ALL:
            max(self.members, key=lambda history: history.ended).forget_oldest()


class History:
    def __init__(self, shared: Histories, sandbox_id: str) -> None:
        self.output = Spool(shared.disk, MAX_OUTPUT_BYTES)
        self.ended = 0
        self.forgotten = 0
        # Apart from the output, so that a flood does not cost the notebook its first cells.
        self._code = Spool(shared.disk, MAX_CODE_BYTES)
        self._shared = shared
        self._sandbox_id = sandbox_id
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._by_key: dict[str, Record] = {}

    def all(self) -> list[Record]:
        return list(self._records.values())

    def get(self, execution_id: str) -> Record:
        if record := self._records.get(execution_id):
            return record
        unless = f", or it is one of the {self.forgotten:,} that are no longer kept" if self.forgotten else ""
        raise ExecutionNotFound(f"this sandbox has no execution {execution_id[:100]!r}{unless}")

    def find_by_key(self, request: ExecutionRequest, key: str | None) -> Record | None:
        record = self._by_key.get(key) if key else None
        if record and record.fingerprint != _fingerprint(request):
            raise IdempotencyKeyReused(f"the Idempotency-Key {key!r} was used for another request, {record.id}")
        return record

    def key_digest(self, record: Record) -> str | None:
        """Hash its idempotency key with the sandbox's id, since a fork's agent remembers its parent's keys."""
        return record.key and hashlib.sha256(f"{self._sandbox_id} {record.key}".encode()).hexdigest()[:32]

    def add(self, execution_id: str, request: ExecutionRequest, key: str | None) -> Record:
        self._shared.members.add(self)
        if len(self._records) >= MAX_RECORDS:
            self.forget_oldest()
        self._shared.make_room()
        segment = self._code.begin_run()
        code = self._code.append(request.code.encode(), segment)
        self._code.end_run(segment)
        now = datetime.datetime.now(datetime.UTC)
        number, fingerprint = self.forgotten + len(self._records), _fingerprint(request) if key else b""
        record = Record(execution_id, number, key, fingerprint, now, code, _options(request), self._note_change)
        record.context = request.context_id
        self._list(record)
        self._note_change(record)
        return record

    def recover(self, stored: Iterable[tuple[int, StoredRecord]]) -> None:
        """Fill a new history with an earlier gateway's records, oldest first."""
        for number, one in stored:
            self._shared.members.add(self)
            self._list(record := Record.of(number, one, self._code, self.output, self._note_change))
            self.ended += record.has_ended
            self.forgotten = number + 1 - len(self._records)

    def note_ended(self, _: object) -> None:
        self.ended += 1

    def forget_oldest(self) -> None:
        """Drop the oldest record of a cell that has ended."""
        if self.ended:
            record = next(one for one in self._records.values() if one.has_ended or not one.progress)
            del self._records[record.id]
            self._by_key.pop(record.key or "", None)
            self.ended -= 1
            self.forgotten += 1
            self._shared.records -= 1
            if self._shared.store:
                self._shared.store.record_forgotten(self._sandbox_id, record)

    def close(self) -> None:
        self._shared.members.discard(self)
        self._shared.records -= len(self._records)
        self._records.clear()
        self._by_key.clear()
        self.output.close()
        self._code.close()

    def _list(self, record: Record) -> None:
        self._records[record.id] = record
        self._shared.records += 1
        if record.key:
            self._by_key[record.key] = record

    def _note_change(self, record: Record) -> None:
        if self._shared.store:
            self._shared.store.record_changed(self._sandbox_id, record)


def _options(request: ExecutionRequest) -> dict[str, Any]:
    """Return the fields that differ from their defaults, so that those which a later firecell adds change nothing."""
    defaults = msgspec.to_builtins(ExecutionRequest(code=request.code))
    return {name: value for name, value in msgspec.to_builtins(request).items() if value != defaults.get(name)}


def _fingerprint(request: ExecutionRequest) -> bytes:
    """Hash the parsed request, so that the order of fields and the spacing of a retry do not matter."""
    return hashlib.sha256(msgspec.json.encode([request.code, _options(request)], order="sorted")).digest()
