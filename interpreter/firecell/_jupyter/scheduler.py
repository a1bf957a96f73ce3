"""Clients' requests wait on the host, and take turns with the API's cells.

A visit is one turn, in which the kernel works only for clients. So an API cell's time limit, interrupt, usage and
file changes are its own. A visit begins with one request, and takes in what must run beside it: widget messages, which
a cell may be awaiting, and requests to subshells.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import msgspec

from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._errors import SandboxFailed
from firecell._kernels.kernel import Kernel
from firecell._messaging.envelopes import COMMS, ClientRequest, Envelope, read_request
from firecell._models.executions import CellError

# It owns the tickets of the requests that the host sends to see a visit out.
FENCE = "fence"
MAX_WAITING = 4096
MAX_WAITING_BYTES = 64 * 2**20
# The host keeps the outcome of each, and a client can name any number of subshells.
MAX_SUBMISSIONS_AT_ONCE = 64

# `idle` and the reply travel on different sockets, and an interrupt that lands in ipykernel's own code loses the reply.
_LATE_REPLY_S = 2.0


def _now() -> float:
    return asyncio.get_running_loop().time()


@dataclass(eq=False)
class PendingRequest:
    """A request whose turn has come. `failure` is set if the host answers it in the kernel's place."""

    request: ClientRequest
    is_busy: bool = False
    has_started: bool = False
    is_idle: bool = False
    has_replied: bool = False
    is_sent: bool = False
    is_reviewed: bool = False
    failure: CellError | None = None
    ended: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    given_at: float = field(default_factory=_now)

    @property
    def is_done(self) -> bool:
        needs_reply = self.is_reviewed or self.request.type == "execute_request"
        return self.is_idle and (self.has_replied or not needs_reply)


# It is given an errand with a submission, and calls one of two functions: to send it, or to drop it.
SeeThrough = Callable[[PendingRequest, Callable[[], None], Callable[[], None]], Coroutine[Any, Any, None]]


class RequestScheduler:
    def __init__(
        self,
        kernel: Kernel,
        turn: asyncio.Lock,
        on_unanswered: Callable[[PendingRequest], None],
        on_overdue: Callable[[PendingRequest], None],
        see_through: SeeThrough,
    ) -> None:
        # The operator's ceiling. A person's cell has no default limit.
        self.timeout_s: float | None = None
        self.has_run_code = False
        self.waiting: list[ClientRequest] = []
        self.pending: dict[str, PendingRequest] = {}
        self.task: asyncio.Task[None] | None = None
        self._kernel = kernel
        self._turn = turn
        self._on_unanswered = on_unanswered
        self._see_through = see_through
        self._escorts: dict[asyncio.Task[None], PendingRequest] = {}
        self._on_overdue = on_overdue
        self._waiting_bytes = 0
        self._waiting_by_id: dict[str, set[str]] = {}
        # What has gone to the kernel in this visit, and may be queued there.
        self._sent = self._sent_bytes = 0
        self._needs_fence = False
        self._busy_comms: set[str] = set()
        self._interrupt_is_due = False
        self._changed = asyncio.Event()

    def has_room_for(self, request: ClientRequest) -> bool:
        return len(self.waiting) < MAX_WAITING and self._waiting_bytes + request.envelope.size <= MAX_WAITING_BYTES

    def add(self, request: ClientRequest) -> None:
        self.waiting.append(request)
        self._waiting_bytes += request.envelope.size
        self._waiting_by_id.setdefault(request.header.msg_id, set()).add(request.ticket)
        self._changed.set()
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._visit_while_needed())

    def withdraw(self, is_wanted: Callable[[ClientRequest], bool]) -> list[ClientRequest]:
        """Take waiting requests out of the queue."""
        taken = [request for request in self.waiting if is_wanted(request)]
        tickets = {request.ticket for request in taken}
        self.waiting = [request for request in self.waiting if request.ticket not in tickets]
        for request in taken:
            self._uncount(request)
        return taken

    def tickets_named(self, message_id: str) -> list[str]:
        """Of the unfinished requests whose clients gave them this id."""
        running = [ticket for ticket, one in self.pending.items() if one.request.header.msg_id == message_id]
        return [*running, *self._waiting_by_id.get(message_id, ())]

    def abandon(self) -> list[PendingRequest]:
        """The kernel will say no more about what it was given."""
        errands = list(self.pending.values())
        for errand in errands:
            self._end(errand)
        self._busy_comms.clear()
        self._needs_fence = False
        self._changed.set()
        return errands

    def interrupt(self) -> None:
        # The kernel ignores the signal until it has begun.
        if self._busy_comms or any(one.has_started and not one.is_idle for one in self.pending.values()):
            self._kernel.send_interrupt()
        else:
            self._interrupt_is_due = bool(self.pending)

    def note(self, ticket: str, kind: str, state: str, parent_type: str) -> None:
        """Follow a message from the kernel. `state` is a status message's."""
        if parent_type in COMMS and state == "busy" and self.pending and len(self._busy_comms) < MAX_WAITING:
            self._busy_comms.add(ticket)
        elif state == "idle":
            self._busy_comms.discard(ticket)
        if (errand := self.pending.get(ticket)) is None or not errand.is_sent:
            return
        request = errand.request
        announces_input = request.type == "execute_request" and not request.is_silent
        if kind == "execute_input" or (state == "busy" and not announces_input):
            errand.has_started = True
            if self._interrupt_is_due and request.type == "execute_request":
                self._interrupt_is_due = False
                self._kernel.send_interrupt()
        errand.is_busy |= state == "busy"
        errand.is_idle |= state == "idle"
        errand.has_replied |= kind.endswith("_reply")
        if errand.is_done:
            self._end(errand)
        if state or errand.is_done:
            self._changed.set()

    def _end(self, errand: PendingRequest) -> bool:
        """False if it had already ended."""
        if self.pending.pop(errand.request.ticket, None) is None:
            return False
        errand.ended.set_result(None)
        return True

    def _uncount(self, request: ClientRequest) -> None:
        self._waiting_bytes -= request.envelope.size
        namesakes = self._waiting_by_id[request.header.msg_id]
        namesakes.remove(request.ticket)
        if not namesakes:
            del self._waiting_by_id[request.header.msg_id]

    async def _visit_while_needed(self) -> None:
        with contextlib.suppress(SandboxFailed):
            while self.waiting:
                async with self._turn:
                    await self._kernel.revive()
                    await self._kernel.relay.room()
                    if self.waiting and self._kernel.is_up:
                        await self._visit()
                await self._kernel.wait_for_kills()

    async def _visit(self) -> None:
        self._sent = self._sent_bytes = 0
        self._interrupt_is_due = False
        self._kernel.count_memory_kills()
        self._uncount(self.waiting[0])
        self._give(self.waiting.pop(0))
        while self.pending or self._escorts:
            self._give_companions()
            await self._wait_for_news()
        if self._needs_fence:
            # A widget message may or may not get a status. Once a request behind it is answered, it has been handled.
            self._give(_fence())
            while self.pending:
                await self._wait_for_news()
        self.abandon()

    def _give_companions(self) -> None:
        errands = self.pending.values()
        if not self._kernel.is_up or not any(one.request.type == "execute_request" for one in errands):
            return
        shell_is_free = all(
            one.request.header.subshell_id or one.request.envelope.channel != "shell" for one in errands
        )
        chosen = set()
        # Nothing overtakes a request that is with the hooks, or whose effects are still being noted.
        blocked = {
            one.request.header.subshell_id for one in self._escorts.values() if not one.is_sent or one.ended.done()
        }
        is_overtaking = comms_are_held = False
        for request in self.waiting:
            if request.submission and len(self._escorts) >= MAX_SUBMISSIONS_AT_ONCE:
                blocked.add(request.header.subshell_id)
            if request.header.subshell_id in blocked and request.envelope.channel == "shell":
                may_go = False
            elif request.type in COMMS:
                # The cell that is waiting before a `comm_open` may be the one that registers its target.
                comms_are_held |= is_overtaking and request.type == "comm_open"
                may_go = not comms_are_held
            elif request.header.subshell_id or request.envelope.channel != "shell":
                may_go = True
            else:
                may_go, shell_is_free = shell_is_free, False
            if not may_go:
                is_overtaking = True
            elif self._sent < MAX_WAITING and self._sent_bytes < MAX_WAITING_BYTES:
                chosen.add(request.ticket)
                self._give(request)
                if request.submission:
                    blocked.add(request.header.subshell_id)
        if chosen:
            self.withdraw(lambda request: request.ticket in chosen)

    def _give(self, request: ClientRequest) -> None:
        errand = PendingRequest(request)
        if request.type in COMMS:
            self._needs_fence = True
        else:
            self.pending[request.ticket] = errand
        self._sent += 1
        self._sent_bytes += request.envelope.size
        if request.submission:
            work = self._see_through(errand, lambda: self._send(errand), lambda: self._drop(errand))
            self._escorts[escort := asyncio.create_task(work, context=request.context)] = errand
            escort.add_done_callback(self._on_escorted)
        else:
            self._send(errand)

    def _drop(self, errand: PendingRequest) -> None:
        self._end(errand)
        self._interrupt_is_due = False

    def _on_escorted(self, escort: asyncio.Task[None]) -> None:
        errand = self._escorts.pop(escort)
        self._changed.set()
        if not escort.cancelled() and (error := escort.exception()):
            logging.getLogger("firecell").error("a Jupyter client's request failed", exc_info=error)
            self._end(errand)
            self._on_unanswered(errand)

    def _send(self, errand: PendingRequest) -> None:
        request, errand.is_sent, errand.given_at = errand.request, True, _now()
        self._changed.set()
        if request.type in COMMS or request.type == "execute_request":
            self.has_run_code = True
            self._kernel.ration.renew()
        self._kernel.relay.send_message(request.envelope.parts)

    async def _wait_for_news(self) -> None:
        errands = [one for one in self.pending.values() if one.is_sent]
        if overdue := [one for one in errands if one.is_idle]:
            patience_s: float | None = _LATE_REPLY_S
        elif not errands or self._busy_comms or any(one.is_busy for one in errands):
            patience_s = None
        else:
            # ipykernel drops in silence what it cannot parse.
            overdue, patience_s = errands, AGENT_TIMEOUT_S
        if self.timeout_s and (oldest := next((one for one in errands if not one.is_idle), None)):
            left_s = oldest.given_at + self.timeout_s - _now()
            if left_s <= 0:
                await self._stop(oldest)
                return
            if patience_s is None or left_s < patience_s:
                overdue, patience_s = [], left_s
        self._changed.clear()
        try:
            async with asyncio.timeout(patience_s):
                await self._changed.wait()
        except TimeoutError:
            for errand in overdue:
                if self._end(errand):
                    self._on_unanswered(errand)

    async def _stop(self, errand: PendingRequest) -> None:
        self._on_overdue(errand)
        await self._kernel.stop_unless(lambda: errand.is_idle or errand.request.ticket not in self.pending)


def _fence() -> ClientRequest:
    header = msgspec.json.encode({"msg_id": uuid.uuid4().hex, "msg_type": "kernel_info_request"})
    return read_request(Envelope("shell", header, b"{}", b"{}", b"{}"), f"{FENCE}.{uuid.uuid4().hex}")
