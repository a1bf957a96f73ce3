"""Buffer the events of one cell for one reader, who may be slow or gone and must hold up nothing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from firecell._models.executions import EndEvent, Event, Execution, TextEvent
from firecell._util.tasks import Notifier

MAX_BACKLOG_BYTES = 20 * 2**20
_EVENT_OVERHEAD_BYTES = 256
_SKIPPED_NOTICE = "\n[firecell: live output cut here, because its reader fell behind; the end event has the outcome]\n"


class EventBuffer:
    def __init__(self) -> None:
        self._backlog: deque[tuple[Event, int]] = deque()
        self._backlog_bytes = 0
        self._skipping = False
        self._changed = Notifier()

    def emit(self, event: Event, size: int) -> None:
        if self._skipping:
            return
        if self._backlog_bytes + size > MAX_BACKLOG_BYTES:
            self._skipping = True
            event, size = TextEvent(stream="stderr", text=_SKIPPED_NOTICE), 0
        self._backlog.append((event, size + _EVENT_OVERHEAD_BYTES))
        self._backlog_bytes += size + _EVENT_OVERHEAD_BYTES
        self._changed.notify()

    async def events(self, job: asyncio.Future[Execution]) -> AsyncIterator[Event]:
        job.add_done_callback(self._changed.notify)
        while self._backlog or not job.done():
            if self._backlog:
                event, size = self._backlog.popleft()
                self._backlog_bytes -= size
                yield event
            else:
                await self._changed.wait_for(lambda: self._backlog or job.done())
        yield EndEvent(execution=job.result())
