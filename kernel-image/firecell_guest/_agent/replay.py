"""A replay buffer of the host's last cell, so that if its gateway ends the next can tell how it went.

While no host is connected, the cell's time limit is kept here. Time for which its output waits does not count.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from firecell_guest._agent.messages import is_cell_busy, is_cell_idle, is_cell_reply, is_cell_status
from firecell_guest._agent.tasks import start_task
from firecell_guest._wire import REPLAY_MARK, ROUTING_ID_KEY, Frame, Kind
from firecell_guest._wire.relay import RelayLink

# Of a cell's first output, and again of its last.
_KEPT_BYTES = 2 * 2**20
_KEPT_KEYS = 1024
_INTERRUPT_GRACE_S = 1.0
_LAST_INTERRUPT_GRACE_S = 3.0
_INTERRUPTS = 2
_POLL_S = 0.1
_GAP = Frame(Kind.EVENT, [b'{"type": "message_dropped"}'])
_MARK = Frame(Kind.MESSAGE, [b"shell", json.dumps({"msg_type": REPLAY_MARK}).encode(), b"{}", b"{}", b"{}"])


class _ReplayBuffer:
    """One cell's first and last frames, and how far it has come."""

    def __init__(self, cell_id: str, timeout_s: float, key: str | None) -> None:
        self.id = cell_id
        self.key = key
        self.timeout_s = timeout_s
        self.began_at = time.monotonic()
        self.ended_at: float | None = None
        self.waited_s = 0.0
        self.is_idle = self.has_replied = self.was_interrupted = self.is_overdue = False
        self._head: list[Frame] = []
        self._tail: deque[Frame] = deque()
        self._total_bytes = self._tail_bytes = 0
        self._has_gap = False

    def append(self, frame: Frame) -> None:
        self._total_bytes += frame.size
        if self._total_bytes <= _KEPT_BYTES:
            self._head.append(frame)
            return
        self._tail.append(frame)
        self._tail_bytes += frame.size
        while self._tail_bytes > _KEPT_BYTES:
            self._tail_bytes -= self._tail.popleft().size
            self._has_gap = True

    def frames(self) -> list[Frame]:
        return [*self._head, *([_GAP] if self._has_gap else []), *self._tail]


class ReplayingLink(RelayLink):
    """A relay's link that records the running cell, and enforces its timeout while there is no host."""

    def __init__(
        self, deliver: Callable[[Frame], None], interrupt: Callable[[], None], kill: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(deliver)
        self._interrupt = interrupt
        self._kill = kill
        self._cell: _ReplayBuffer | None = None
        self._announced: _ReplayBuffer | None = None
        self._keys: deque[str] = deque(maxlen=_KEPT_KEYS)
        self._kernel_end: Frame | None = None
        self._unreported_end: Frame | None = None
        self._client_cells = 0
        self.on_client_cell: Callable[[], None] = lambda: None
        self._timer: asyncio.TimerHandle | None = None
        self._full_since: float | None = None

    @property
    def is_running_code(self) -> bool:
        return self._running() is not None or self._client_cells > 0

    async def wait_for_room(self) -> None:
        if self.has_room or self._full_since is not None:
            await super().wait_for_room()
            return
        self._full_since = time.monotonic()
        try:
            await super().wait_for_room()
        finally:
            if cell := self._running():
                cell.waited_s += self._waiting_s(cell)
            self._full_since = None

    def note_order(self, order: dict[str, Any]) -> None:
        if order["type"] == "cell":
            self._announced = _ReplayBuffer(order["id"], order["timeout_s"], order.get("key"))
        elif order["type"] == "interrupt" and (cell := self._running()):
            cell.was_interrupted = True

    def note_message(self) -> None:
        """Begin the cell that was announced, if any. It begins only now, since its host may have ended in between."""
        if cell := self._announced:
            self._end_cell()
            self._cell, self._announced = cell, None
            if cell.key:
                self._keys.append(cell.key)
            self._timer = asyncio.get_running_loop().call_later(cell.timeout_s, self._on_overdue, cell)

    def note_new_kernel(self) -> None:
        self._kernel_end = self._unreported_end = None

    def forget_cell(self) -> None:
        """Forget the last cell, which a rollback has undone."""
        self._end_cell()
        self._cell, self._client_cells = None, 0

    def announce_connection(self, is_repeat: bool) -> None:
        """Tell the host of a waiting connection, outside any cell's output. Repeats must not pile up unread."""
        if not is_repeat or (self._stream is not None and self.has_room):
            super().send(Kind.EVENT, [b'{"type": "connection_waiting"}'])

    def start_epoch(self) -> None:
        super().start_epoch()
        self._unreported_end, self._announced = self._kernel_end, None

    def send(self, kind: Kind, parts: Sequence[bytes]) -> None:
        super().send(kind, parts)
        if kind is Kind.MESSAGE:
            self._record(Frame(kind, parts))
        elif kind is Kind.EVENT and b"kernel_ended" in parts[0]:
            self._kernel_end, self._client_cells = Frame(kind, parts), 0
            self._end_cell()
        elif kind is Kind.EVENT and (cell := self._running()):
            cell.append(Frame(kind, parts))

    async def recall(self) -> dict[str, object]:
        """Tell a new host what it has missed, beginning with the kernel's end."""
        if self._unreported_end:
            super().send(Kind.EVENT, self._unreported_end.parts)
        missed: dict[str, object] = {"is_busy_for_client": self._client_cells > 0, "keys": list(self._keys)}
        if cell := self._cell:
            missed["cell_id"] = cell.id
            missed["elapsed_s"] = self._elapsed_s(cell)
            missed["was_interrupted"] = cell.was_interrupted
            missed["is_overdue"] = cell.is_overdue
        return missed

    async def repeat_cell(self) -> None:
        """Send the last cell's frames again, after a mark that tells the host where they start."""
        for frame in (_MARK, *(self._cell.frames() if self._cell else [])):
            super().send(frame.kind, frame.parts)

    def _record(self, frame: Frame) -> None:
        channel, _, parent, *_ = message = frame.parts
        if ROUTING_ID_KEY.encode() in parent:
            if is_cell_status(message):
                self._client_cells += is_cell_busy(message) - is_cell_idle(message)
                self.on_client_cell()
        elif (cell := self._running()) and not (cell.is_idle and channel == b"iopub"):
            cell.append(frame)
            if cell.id.encode() in parent:
                cell.has_replied |= is_cell_reply(message)
                cell.is_idle |= is_cell_idle(message)
            if cell.is_idle and cell.has_replied:
                self._end_cell()

    def _running(self) -> _ReplayBuffer | None:
        return self._cell if self._cell and self._cell.ended_at is None else None

    def _waiting_s(self, cell: _ReplayBuffer) -> float:
        if self._full_since is None or cell.ended_at:
            return 0.0
        return time.monotonic() - max(self._full_since, cell.began_at)

    def _elapsed_s(self, cell: _ReplayBuffer) -> float:
        waited_s = cell.waited_s + self._waiting_s(cell)
        return max(0.0, (cell.ended_at or time.monotonic()) - cell.began_at - waited_s)

    def _end_cell(self) -> None:
        if cell := self._running():
            cell.ended_at = time.monotonic()
        if self._timer:
            self._timer.cancel()

    def _on_overdue(self, cell: _ReplayBuffer) -> None:
        if (left_s := cell.timeout_s - self._elapsed_s(cell)) > 0:
            self._timer = asyncio.get_running_loop().call_later(max(left_s, _POLL_S), self._on_overdue, cell)
        elif not cell.is_idle:
            cell.is_overdue = True
            start_task(self._stop(cell))

    async def _stop(self, cell: _ReplayBuffer) -> None:
        """Interrupt and then kill an overdue cell as a host would, whenever there is none."""
        interrupts = 0
        while cell is self._running() and not cell.is_idle:
            if self._stream is not None:
                interrupts = 0
            elif interrupts < _INTERRUPTS:
                interrupts += 1
                self._interrupt()
            # Without room, the news that it has stopped may be stuck behind its output.
            elif self.has_room:
                await self._kill()
            await asyncio.sleep(_LAST_INTERRUPT_GRACE_S if interrupts == _INTERRUPTS else _INTERRUPT_GRACE_S)
