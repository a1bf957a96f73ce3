"""Remember the host's last cell, so that if its gateway ends the next can tell how it went.

While no host is connected, the cell's time limit is kept here.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from firecell_guest._wire import RECALL, TICKET, Frame, Kind, Link

# Of a cell's first output, and again of its last.
_KEPT_BYTES = 2 * 2**20
_INTERRUPT_GRACE_S = 1.0
_INTERRUPTS = 2
_GAP = Frame(Kind.EVENT, [b'{"type": "message_dropped"}'])


class _Cell:
    def __init__(self, cell_id: str, timeout_s: float) -> None:
        self.id = cell_id
        self.timeout_s = timeout_s
        self.began_at = time.monotonic()
        self.ended_at: float | None = None
        self.is_idle = self.has_replied = self.was_interrupted = self.is_overdue = self.was_killed = False
        self._head: list[Frame] = []
        self._tail: deque[Frame] = deque()
        self._heard_bytes = self._tail_bytes = 0
        self._has_gap = False

    def hear(self, frame: Frame) -> None:
        self._heard_bytes += frame.size
        if self._heard_bytes <= _KEPT_BYTES:
            self._head.append(frame)
            return
        self._tail.append(frame)
        self._tail_bytes += frame.size
        while self._tail_bytes > _KEPT_BYTES:
            self._tail_bytes -= self._tail.popleft().size
            self._has_gap = True

    def frames(self) -> list[Frame]:
        return [*self._head, *([_GAP] if self._has_gap else []), *self._tail]


class WitnessedLink(Link):
    def __init__(
        self, deliver: Callable[[Frame], None], interrupt: Callable[[], None], kill: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(deliver)
        self._interrupt = interrupt
        self._kill = kill
        self._cell: _Cell | None = None
        self._death: Frame | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stopping: asyncio.Task[None] | None = None

    def note_order(self, order: dict[str, Any]) -> None:
        if order["type"] == "cell":
            self._end_cell()
            self._cell = _Cell(order["id"], order["timeout_s"])
            self._timer = asyncio.get_running_loop().call_later(order["timeout_s"], self._on_overdue, self._cell)
        elif order["type"] == "interrupt" and (cell := self._running()):
            cell.was_interrupted = True

    def note_new_kernel(self) -> None:
        self._death = None

    def send(self, kind: Kind, parts: Sequence[bytes]) -> None:
        super().send(kind, parts)
        if kind is Kind.EVENT and b"kernel_ended" in parts[0]:
            self._death = Frame(kind, parts)
            self._end_cell()
        elif (cell := self._running()) and kind is Kind.EVENT:
            cell.hear(Frame(kind, parts))
        elif cell and kind is Kind.MESSAGE and TICKET.encode() not in parts[2]:
            cell.hear(Frame(kind, parts))
            if cell.id.encode() in parts[2]:
                cell.has_replied |= b'"execute_reply"' in parts[1]
                cell.is_idle |= b'"status"' in parts[1] and b'"idle"' in parts[4]
            if cell.is_idle and cell.has_replied:
                self._end_cell()

    async def recall(self) -> dict[str, object] | None:
        """Say again, after a mark, all that is kept of the last cell, and that the kernel has ended if it has."""
        cell = self._cell
        mark = Frame(Kind.MESSAGE, [b"shell", json.dumps({"msg_type": RECALL}).encode(), b"{}", b"{}", b"{}"])
        for frame in (mark, *(cell.frames() if cell else []), *filter(None, [self._death])):
            super().send(frame.kind, frame.parts)
        if cell is None:
            return None
        return {
            "id": cell.id,
            "elapsed_s": (cell.ended_at or time.monotonic()) - cell.began_at,
            "was_interrupted": cell.was_interrupted,
            "is_overdue": cell.is_overdue,
            "was_killed": cell.was_killed,
        }

    def _running(self) -> _Cell | None:
        return self._cell if self._cell and self._cell.ended_at is None else None

    def _end_cell(self) -> None:
        if cell := self._running():
            cell.ended_at = time.monotonic()
        if self._timer:
            self._timer.cancel()

    def _on_overdue(self, cell: _Cell) -> None:
        if not cell.is_idle:
            cell.is_overdue = True
            self._stopping = asyncio.create_task(self._stop(cell))

    async def _stop(self, cell: _Cell) -> None:
        """Do as a host would, whenever there is none."""
        interrupts = 0
        while cell is self._running() and not cell.is_idle:
            if self._stream is not None:
                interrupts = 0
            elif interrupts < _INTERRUPTS:
                interrupts += 1
                self._interrupt()
            # Without room, the news that it has stopped may be stuck behind its output.
            elif self.has_room:
                cell.was_killed = True
                await self._kill()
            await asyncio.sleep(_INTERRUPT_GRACE_S)
