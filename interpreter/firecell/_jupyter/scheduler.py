"""Queue Jupyter clients' requests on the host, and run them in batches between the API's cells.

A batch holds the execution lock, so the kernel then works only for clients, and an API cell's time limit, interrupt,
usage and file changes are its own. A batch begins with one request, and takes in what must run beside it: widget
messages, which a cell may be awaiting, and requests to subshells.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._errors import SandboxFailed
from firecell._kernels.context import Context
from firecell._messaging.envelopes import COMMS, ClientRequest, Envelope, read_request
from firecell._models.executions import CellError
from firecell._util.tasks import TaskScope

# The owner in the routing ids of the requests that the host itself sends to end a batch.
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
    """A request that has left the queue and is not finished.

    `failure` is set if the host answers it in the kernel's place.
    """

    request: ClientRequest
    is_busy: bool = False
    has_started: bool = False
    is_idle: bool = False
    has_replied: bool = False
    is_sent: bool = False
    is_reviewed: bool = False
    failure: CellError | None = None
    ended: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    sent_at: float = field(default_factory=_now)

    @property
    def is_done(self) -> bool:
        needs_reply = self.is_reviewed or self.request.type == "execute_request"
        return self.is_idle and (self.has_replied or not needs_reply)


# Runs a request that has a submission. It calls the first function to send that, or the second to drop it.
RunRequest = Callable[[PendingRequest, Callable[[], None], Callable[[], None]], Coroutine[Any, Any, None]]


class SchedulerListener(Protocol):
    """What the scheduler needs of the router."""

    async def wake(self) -> None: ...

    def on_unanswered(self, pending: PendingRequest) -> None: ...

    def on_overdue(self, pending: PendingRequest) -> None: ...


class RequestScheduler:
    """The queue of one context's client requests, and the task that sends them in order."""

    def __init__(
        self,
        context: Context,
        listener: SchedulerListener,
        run_request: RunRequest,
        timeout_s: float | None,
        tasks: TaskScope,
    ) -> None:
        self.timeout_s = timeout_s
        self.waiting: list[ClientRequest] = []
        self.pending: dict[str, PendingRequest] = {}
        self._task: asyncio.Task[None] | None = None
        self._context = context
        self._tasks = tasks
        self._listener = listener
        self._run_request = run_request
        self._intercepted: dict[asyncio.Task[None], PendingRequest] = {}
        self._waiting_bytes = 0
        self._waiting_by_id: dict[str, set[str]] = {}
        # What has gone to the kernel in this batch, and may be queued there.
        self._sent = self._sent_bytes = 0
        self._needs_fence = False
        self._busy_comms: set[str] = set()
        self._interrupt_is_due = False
        self._changed = asyncio.Event()

    @property
    def running(self) -> asyncio.Task[None] | None:
        """The task that sends the requests, while any runs or waits."""
        return self._task if self._task and not self._task.done() else None

    def has_room_for(self, request: ClientRequest) -> bool:
        return len(self.waiting) < MAX_WAITING and self._waiting_bytes + request.envelope.size <= MAX_WAITING_BYTES

    def add(self, request: ClientRequest) -> None:
        self.waiting.append(request)
        self._waiting_bytes += request.envelope.size
        self._waiting_by_id.setdefault(request.header.msg_id, set()).add(request.routing_id)
        self._changed.set()
        if not self.running:
            self._task = self._tasks.spawn(self._run_batches())

    def withdraw(self, is_wanted: Callable[[ClientRequest], bool]) -> list[ClientRequest]:
        """Take the matching requests out of the queue, and return them."""
        taken = [request for request in self.waiting if is_wanted(request)]
        routing_ids = {request.routing_id for request in taken}
        self.waiting = [request for request in self.waiting if request.routing_id not in routing_ids]
        for request in taken:
            self._unindex(request)
        return taken

    def routing_ids_for(self, message_id: str) -> list[str]:
        """Return the routing ids of the unfinished requests that have this `msg_id`."""
        running = [routing_id for routing_id, one in self.pending.items() if one.request.header.msg_id == message_id]
        return [*running, *self._waiting_by_id.get(message_id, ())]

    def abandon(self) -> list[PendingRequest]:
        """End and return all pending requests, because the kernel will say no more about them."""
        abandoned = list(self.pending.values())
        for pending in abandoned:
            self._end(pending)
        self._busy_comms.clear()
        self._needs_fence = False
        self._changed.set()
        return abandoned

    def interrupt(self) -> None:
        """Interrupt the running request, or the next cell to start if none has started yet."""
        # The kernel ignores the signal until it has begun.
        if self._busy_comms or any(one.has_started and not one.is_idle for one in self.pending.values()):
            self._context.kernel.send_interrupt()
        else:
            self._interrupt_is_due = bool(self.pending)

    def observe(self, routing_id: str, kind: str, state: str, parent_type: str) -> None:
        """Update a pending request from a kernel message. `state` is a status message's."""
        if parent_type in COMMS and state == "busy" and self.pending and len(self._busy_comms) < MAX_WAITING:
            self._busy_comms.add(routing_id)
        elif state == "idle":
            self._busy_comms.discard(routing_id)
        if (pending := self.pending.get(routing_id)) is None or not pending.is_sent:
            return
        request = pending.request
        announces_input = request.type == "execute_request" and not request.is_silent
        if kind == "execute_input" or (state == "busy" and not announces_input):
            pending.has_started = True
            if self._interrupt_is_due and request.type == "execute_request":
                self._interrupt_is_due = False
                self._context.kernel.send_interrupt()
        pending.is_busy |= state == "busy"
        pending.is_idle |= state == "idle"
        pending.has_replied |= kind.endswith("_reply")
        if pending.is_done:
            self._end(pending)
        if state or pending.is_done:
            self._changed.set()

    def _end(self, pending: PendingRequest) -> bool:
        """Finish a pending request. Return False if it had already ended."""
        if self.pending.pop(pending.request.routing_id, None) is None:
            return False
        pending.ended.set_result(None)
        return True

    def _unindex(self, request: ClientRequest) -> None:
        self._waiting_bytes -= request.envelope.size
        same_id = self._waiting_by_id[request.header.msg_id]
        same_id.remove(request.routing_id)
        if not same_id:
            del self._waiting_by_id[request.header.msg_id]

    async def _run_batches(self) -> None:
        with contextlib.suppress(SandboxFailed):
            while self.waiting:
                async with self._context.lock:
                    await self._listener.wake()
                    await (kernel := self._context.kernel).ensure_started()
                    await kernel.relay.wait_for_room()
                    if self.waiting and kernel.is_up:
                        await self._run_batch()
                await kernel.wait_for_kills()

    async def _run_batch(self) -> None:
        self._sent = self._sent_bytes = 0
        self._interrupt_is_due = False
        self._context.kernel.count_memory_kills()
        self._unindex(self.waiting[0])
        self._dispatch(self.waiting.pop(0))
        while self.pending or self._intercepted:
            self._dispatch_concurrent()
            await self._wait_for_change()
        if self._needs_fence:
            # A widget message may or may not get a status. Once a request behind it is answered, it has been handled.
            self._dispatch(_fence())
            while self.pending:
                await self._wait_for_change()
        self.abandon()

    def _dispatch_concurrent(self) -> None:
        """Dispatch the waiting requests that may run beside the current cell."""
        running = self.pending.values()
        if not self._context.kernel.is_up or not any(one.request.type == "execute_request" for one in running):
            return
        shell_is_free = all(
            one.request.header.subshell_id or one.request.envelope.channel != "shell" for one in running
        )
        chosen = set()
        # Nothing overtakes a request that is with the hooks, or whose effects are still being noted.
        blocked = {
            one.request.header.subshell_id for one in self._intercepted.values() if not one.is_sent or one.ended.done()
        }
        is_overtaking = comms_are_held = False
        for request in self.waiting:
            if request.submission and len(self._intercepted) >= MAX_SUBMISSIONS_AT_ONCE:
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
                chosen.add(request.routing_id)
                self._dispatch(request)
                if request.submission:
                    blocked.add(request.header.subshell_id)
        if chosen:
            self.withdraw(lambda request: request.routing_id in chosen)

    def _dispatch(self, request: ClientRequest) -> None:
        pending = PendingRequest(request)
        if request.type in COMMS:
            self._needs_fence = True
        else:
            self.pending[request.routing_id] = pending
        self._sent += 1
        self._sent_bytes += request.envelope.size
        if request.submission:
            work = self._run_request(pending, lambda: self._send(pending), lambda: self._drop(pending))
            self._intercepted[task := self._tasks.spawn(work, context=request.context)] = pending
            task.add_done_callback(self._on_intercepted)
        else:
            self._send(pending)

    def _drop(self, pending: PendingRequest) -> None:
        self._end(pending)
        self._interrupt_is_due = False

    def _on_intercepted(self, task: asyncio.Task[None]) -> None:
        pending = self._intercepted.pop(task)
        self._changed.set()
        if not task.cancelled() and task.exception():
            self._end(pending)
            self._listener.on_unanswered(pending)

    def _send(self, pending: PendingRequest) -> None:
        request, pending.is_sent, pending.sent_at = pending.request, True, _now()
        self._changed.set()
        if request.type in COMMS or request.type == "execute_request":
            self._context.has_unobserved_effects = True
            self._context.kernel.output_budget.renew()
        self._context.kernel.relay.send_message(request.envelope.parts)

    async def _wait_for_change(self) -> None:
        """Wait for progress, and fail or stop the requests that are overdue."""
        sent = [one for one in self.pending.values() if one.is_sent]
        if overdue := [one for one in sent if one.is_idle]:
            wait_s: float | None = _LATE_REPLY_S
        elif not sent or self._busy_comms or any(one.is_busy for one in sent):
            wait_s = None
        else:
            # ipykernel drops in silence what it cannot parse.
            overdue, wait_s = sent, AGENT_TIMEOUT_S
        if self.timeout_s and (oldest := next((one for one in sent if not one.is_idle), None)):
            left_s = oldest.sent_at + self.timeout_s - _now()
            if left_s <= 0:
                await self._stop(oldest)
                return
            if wait_s is None or left_s < wait_s:
                overdue, wait_s = [], left_s
        self._changed.clear()
        try:
            async with asyncio.timeout(wait_s):
                await self._changed.wait()
        except TimeoutError:
            for pending in overdue:
                if self._end(pending):
                    self._listener.on_unanswered(pending)

    async def _stop(self, pending: PendingRequest) -> None:
        self._listener.on_overdue(pending)
        await self._context.kernel.stop_client_cell(
            lambda: pending.is_idle or pending.request.routing_id not in self.pending
        )


def _fence() -> ClientRequest:
    header = msgspec.json.encode({"msg_id": uuid.uuid4().hex, "msg_type": "kernel_info_request"})
    return read_request(Envelope("shell", header, b"{}", b"{}", b"{}"), f"{FENCE}.{uuid.uuid4().hex}")
