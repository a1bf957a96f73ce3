"""What is kept of one execution: a few fields in memory, and its code, events and outcome on disk."""

import asyncio
import datetime
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from firecell._errors import ExecutionNotFound
from firecell._execution.spool import Extent, Segment, Spool, StoredExtent
from firecell._models.contexts import MAIN_CONTEXT
from firecell._models.executions import (
    ClearEvent,
    EndEvent,
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    StreamName,
    TextEvent,
)
from firecell._snapshots.snapshot import AtomicSnapshot

MAX_EVENT_BYTES = 64 * 2**20
_PREVIEW_CHARS = 200
_READ_BYTES = 2**18
_CUT_NOTICE = "\n[firecell: the record of this cell's output is cut here, for lack of room]\n"

_PLAIN_FIELDS = (
    "options",
    "undo",
    "has_mark",
    "status",
    "execution_count",
    "raised",
    "exited",
    "deaths_before",
    "deaths_after",
    "losses_after",
    "context",
)

_decode_event = msgspec.json.Decoder(Event).decode
_decode_text = msgspec.json.Decoder(TextEvent).decode


class StoredRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A record as it is stored. `options` are the request's fields but its code, until the cell has ended."""

    id: str
    key: str | None = None
    fingerprint: bytes = b""
    created_at: datetime.datetime
    options: dict[str, Any] | None = None
    undo: AtomicSnapshot | None = None
    has_mark: bool = False
    status: str
    execution_count: int | None = None
    raised: bool = False
    exited: bool = False
    deaths_before: int = 0
    deaths_after: int = 0
    losses_after: int = 0
    code: StoredExtent | None = None
    events: StoredExtent | None = None
    cleared_at: int = 0
    is_cut: bool = False
    outcome: StoredExtent | None = None
    context: str = MAIN_CONTEXT

    def file_names(self) -> set[str]:
        return {place[0] for place in (self.code, self.events, self.outcome) if place}


@dataclass
class Progress:
    """The state of a cell that has not ended. A reader that holds it gets the outcome, even if that is not stored."""

    job: asyncio.Task[Execution]
    segment: Segment | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True, eq=False)
class Record:
    id: str
    number: int
    key: str | None
    fingerprint: bytes
    created_at: datetime.datetime
    code: Extent | None
    options: dict[str, Any] | None
    on_change: Callable[["Record"], None]
    progress: Progress | None = None
    undo: AtomicSnapshot | None = None
    # The agent has a mark with this record's id.
    has_mark: bool = False
    status: str = "waiting"
    execution_count: int | None = None
    raised: bool = False
    exited: bool = False
    # How many of the sandbox's kernels had died when the cell began, and when it ended.
    deaths_before: int = 0
    deaths_after: int = 0
    # What the sandbox's `losses_told` is once a client has this cell's outcome.
    losses_after: int = 0
    context: str = MAIN_CONTEXT
    _events: Extent | None = None
    _cleared_at: int = 0
    _is_cut: bool = False
    _outcome: Extent | None = None

    @classmethod
    def of(
        cls, number: int, stored: StoredRecord, code: Spool, output: Spool, on_change: Callable[["Record"], None]
    ) -> "Record":
        record = cls(
            stored.id,
            number,
            stored.key,
            stored.fingerprint,
            stored.created_at,
            code.find(stored.code),
            None,
            on_change,
        )
        for name in _PLAIN_FIELDS:
            setattr(record, name, getattr(stored, name))
        record._events, record._cleared_at, record._is_cut = (
            output.find(stored.events),
            stored.cleared_at,
            stored.is_cut,
        )
        record._outcome = output.find(stored.outcome)
        return record

    def stored(self) -> StoredRecord:
        return StoredRecord(
            id=self.id,
            key=self.key,
            fingerprint=self.fingerprint,
            created_at=self.created_at,
            code=self.code and self.code.place(),
            events=self._events and self._events.place(),
            cleared_at=self._cleared_at,
            is_cut=self._is_cut,
            outcome=self._outcome and self._outcome.place(),
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        )

    @property
    def has_ended(self) -> bool:
        return self.status not in ("waiting", "running")

    def request(self) -> ExecutionRequest | None:
        """Rebuild the request of a cell that has not ended. Return None if its code is not kept."""
        code = self.code and self.code.read()
        if code is None or self.options is None:
            return None
        return msgspec.convert({**self.options, "code": code.decode(errors="replace")}, ExecutionRequest)

    def begin(self, spool: Spool) -> None:
        assert self.progress
        self.status = "running"
        if segment := spool.begin_run():
            self.progress.segment = segment
            self._events = Extent(weakref.ref(segment), segment.size, segment.size)
        self.on_change(self)

    @property
    def is_undoable(self) -> bool:
        return self.has_mark or self.undo is not None

    def set_undo(self, has_mark: bool, snapshot: AtomicSnapshot | None) -> None:
        self.has_mark, self.undo = has_mark, snapshot
        self.on_change(self)

    def add(self, event: Event, spool: Spool) -> None:
        if self._is_cut or not (self.progress and self._events):
            return
        line = msgspec.json.encode(event) + b"\n"
        fits = self._events.end - self._events.start + len(line) <= MAX_EVENT_BYTES
        if fits and (stored := spool.append(line, self.progress.segment)):
            self._events = self._events._replace(end=stored.end)
            if isinstance(event, ClearEvent):
                self._cleared_at = stored.end
        else:
            self._is_cut = True
        self.progress.changed.set()

    def end(self, execution: Execution, spool: Spool) -> None:
        self.status, self.execution_count = execution.status, execution.execution_count
        segment = self.progress.segment if self.progress else spool.begin_run()
        self._outcome = spool.append(msgspec.json.encode(execution), segment)
        spool.end_run(segment)
        self.options, self.undo, self.has_mark = None, None, False
        self.on_change(self)

    def release(self, _: object) -> None:
        """Drop the finished job, so that the record holds none of the cell's output in memory."""
        if self.progress:
            self.progress.changed.set()
        self.progress = None

    def info(self, is_held: bool = False) -> ExecutionInfo:
        start = (self.code and self.code.read(4 * _PREVIEW_CHARS)) or b""
        return ExecutionInfo(
            id=self.id,
            status=self.status,
            execution_count=self.execution_count,
            created_at=self.created_at,
            idempotency_key=self.key,
            preview=start.decode(errors="ignore")[:_PREVIEW_CHARS],
            is_held=is_held,
            context=self.context,
        )

    def stored_outcome(self) -> Execution | None:
        stored = self._outcome and self._outcome.read()
        return msgspec.json.decode(stored, type=Execution) if stored else None

    async def outcome(self) -> Execution:
        """Wait for the cell's end, and return its outcome."""
        if self.progress:
            return await asyncio.shield(self.progress.job)
        if execution := self.stored_outcome():
            return execution
        raise self._dropped()

    def events(self, skip: int) -> AsyncGenerator[Event]:
        """Yield every event after the first `skip`, live until the cell ends. The end event is never skipped."""
        progress = self.progress
        segment = self._outcome and self._outcome.segment()
        if not (progress or segment):
            raise self._dropped()
        return self._follow(progress, segment, skip)

    def text(self, stream: StreamName) -> AsyncGenerator[bytes]:
        """Yield all that the cell has written so far, since it last cleared its output."""
        segment = self._events and self._events.segment()
        if not segment and self.status != "waiting":
            raise self._dropped()
        return self._read_text(segment, stream)

    async def _follow(self, progress: Progress | None, segment: Segment | None, skip: int) -> AsyncGenerator[Event]:
        position = 0
        while True:
            segment = progress.segment if progress else segment
            if segment and self._events and position < self._events.end:
                start, position = max(position, self._events.start), self._events.end
                async for lines in _read_lines(segment, start, position):
                    unseen, skip = lines[skip:], max(0, skip - len(lines))
                    for line in unseen:
                        yield _decode_event(line)
            elif progress and not progress.job.done():
                progress.changed.clear()
                await progress.changed.wait()
            else:
                break
        if self._is_cut or not segment:
            yield TextEvent(stream="stderr", text=_CUT_NOTICE)
        yield EndEvent(execution=progress.job.result() if progress else await self.outcome())

    async def _read_text(self, segment: Segment | None, stream: StreamName) -> AsyncGenerator[bytes]:
        is_cut = self._is_cut
        if segment and self._events:
            async for lines in _read_lines(segment, max(self._events.start, self._cleared_at), self._events.end):
                # Results can be large, and need not be decoded to be passed over.
                events = (_decode_text(line) for line in lines if line.startswith(b'{"type":"text"'))
                yield "".join(one.text for one in events if one.stream == stream).encode()
        if is_cut:
            yield _CUT_NOTICE.encode()

    def _dropped(self) -> ExecutionNotFound:
        return ExecutionNotFound(f"execution {self.id} ran, with status {self.status}, but its output is not kept")


async def _read_lines(segment: Segment, start: int, end: int) -> AsyncIterator[list[bytes]]:
    unfinished: list[bytes] = []
    for position in range(start, end, _READ_BYTES):
        *lines, rest = segment.read(position, min(end, position + _READ_BYTES)).split(b"\n")
        if lines:
            lines[0], unfinished = b"".join([*unfinished, lines[0]]), []
            yield lines
        unfinished.append(rest)
        await asyncio.sleep(0)
