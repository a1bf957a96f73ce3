"""Route messages between Jupyter clients and one kernel: replies and prompts to whoever asked, and iopub to all."""

import itertools
import uuid
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec import Struct

from firecell._agent.messages import Message
from firecell._agent.streams import decode
from firecell._errors import CapacityExceeded, FirecellError, SandboxFailed, ended_error
from firecell._execution.pipeline import Pipeline
from firecell._jupyter.client import AttachedClient
from firecell._jupyter.interceptor import RequestInterceptor
from firecell._jupyter.prompts import Prompts
from firecell._jupyter.scheduler import FENCE, MAX_WAITING, MAX_WAITING_BYTES, PendingRequest, RequestScheduler
from firecell._kernels.context import Context
from firecell._kernels.kernel import Kernel
from firecell._messaging.envelopes import (
    MAX_MESSAGE_BYTES,
    ClientRequest,
    Envelope,
    Header,
    host_message,
    notice_content,
    read_from_kernel,
    read_request,
    with_parent_id,
)
from firecell._models.executions import CellError
from firecell._models.text.notices import loss_notice
from firecell._util.tasks import TaskScope
from firecell_guest._wire import WireError

MAX_CLIENTS = 64
MAX_ON_CONTROL = 64

_LOST = f"a message from the kernel is left out, because it is malformed or over {MAX_MESSAGE_BYTES // 2**20} MiB"


class _Content(Struct):
    execution_state: str = ""
    status: str = ""
    restart: bool = False


class SandboxControl(NamedTuple):
    """What the router can ask of its sandbox."""

    wake: Callable[[], Awaitable[object]]
    interrupt: Callable[[], None]
    restart: Callable[[], Awaitable[None]]
    note_activity: Callable[[], None]
    end_reason: Callable[[], str | None]
    on_first_client: Callable[[], None]
    take_losses: Callable[[], list[str]]


class ClientRouter:
    """The clients of one context. It answers in the kernel's place for requests that the kernel never finishes."""

    def __init__(
        self, context: Context, sandbox: SandboxControl, pipeline: Pipeline, timeout_s: float | None, tasks: TaskScope
    ) -> None:
        """`timeout_s` is the operator's ceiling. A person's cell has no default limit."""
        self._interceptor = RequestInterceptor(context, pipeline, self)
        self._prompts = Prompts(context, self._interceptor, tasks)
        self.scheduler = RequestScheduler(context, self, self._interceptor.run_request, timeout_s, tasks)
        self._context = context
        self._sandbox = sandbox
        self._clients: dict[str, AttachedClient] = {}
        self._numbers = itertools.count()
        self._session = str(uuid.uuid4())
        self._on_control: dict[str, ClientRequest] = {}
        context.subscriber = self

    def attach(self, for_browser: bool) -> AttachedClient:
        if reason := self._sandbox.end_reason():
            raise ended_error(reason)
        if len(self._clients) >= MAX_CLIENTS:
            raise CapacityExceeded(f"{MAX_CLIENTS} clients are already attached to this kernel")
        if not self._clients:
            self._sandbox.on_first_client()
        client = AttachedClient(self._submit, self._detach, for_browser)
        self._clients[client.key] = client
        return client

    async def wake(self) -> None:
        """Wake the sandbox for the requests that wait, or else refuse them and raise SandboxFailed."""
        try:
            await self._sandbox.wake()
        except FirecellError as error:
            for request in self.scheduler.withdraw(lambda _: True):
                self._refuse(request, f"the sandbox cannot be woken: {error}")
            raise SandboxFailed(str(error)) from None

    def on_interrupt(self) -> None:
        self.scheduler.interrupt()

    def on_message(self, message: Message) -> None:
        """Route a message from the kernel."""
        if not (self._clients or message.routing_id):
            return
        try:
            if read := read_from_kernel(message.parts, self._session):
                self._route(*read, message.routing_id)
        except WireError:
            self.on_message_lost()

    def on_message_lost(self) -> None:
        """Tell the running request's client that a message was dropped."""
        if pending := next(iter(self.scheduler.pending.values()), None):
            self._publish(pending.request, "stream", notice_content(_LOST))

    def on_death(self, death: CellError) -> None:
        """Fail every unfinished request, and tell clients that the kernel is restarting or dead."""
        self._prompts.withdraw()
        for pending in self.scheduler.abandon():
            self._fail(pending, death.name, death.message)
        for request in self._on_control.values():
            self._reply(request, {"status": "error", **_error(death.name, death.message)})
        self._on_control.clear()
        # The rest were written for variables and widgets that are gone. Nor may any restart a failing kernel for ever.
        end_reason = self._sandbox.end_reason()
        cannot_start = bool(end_reason or ((kernel := self._context.current_kernel) and kernel.is_starting))
        for request in self.scheduler.withdraw(lambda one: cannot_start or one.type != "kernel_info_request"):
            self._answer(request, {"status": "aborted"})
        # JupyterLab takes `restarting` for a crash, so a restart that a client asked for is not announced.
        if end_reason or not self._context.restarts_for_clients:
            status = {"execution_state": "dead" if end_reason else "restarting"}
            for client in list(self._clients.values()):
                client.deliver(host_message(self._session, "iopub", "status", b"{}", status))
                if end_reason:
                    client.end(f"the sandbox ended: {end_reason}")
        self._session = str(uuid.uuid4())

    def deliver(self, envelope: Envelope, parent_id: str, routing_id: str) -> None:
        """Send a message to the client that `routing_id` names, or to all if it is on iopub."""
        owner = _owner(routing_id)
        if envelope.type == "input_request":
            self._prompts.open(owner, routing_id, envelope)
        if envelope.channel == "iopub":
            self._broadcast(envelope, parent_id, owner)
        elif client := self._clients.get(owner):
            client.deliver(envelope)
        else:
            self._prompts.give_up(owner)

    def notify(self, request: ClientRequest, text: str) -> None:
        """Print a notice under a cell."""
        if request.type == "execute_request" and not request.is_silent:
            self._publish(request, "stream", notice_content(text))

    def deny(self, request: ClientRequest, error: CellError, has_begun: bool) -> None:
        """Answer a request with a hook's denial, and abort the cells behind it."""
        if not has_begun:
            self._publish(request, "status", {"execution_state": "busy"})
        self._fail(PendingRequest(request), error.name, error.message)
        self._abort_cells_behind(request)

    async def _submit(self, client: AttachedClient, envelope: Envelope) -> None:
        request = self._interceptor.classify(read_request(envelope, f"{client.key}.{next(self._numbers)}"))
        if request.type != "kernel_info_request":
            self._sandbox.note_activity()
        if request.refusal:
            self._refuse(request, request.refusal)
        elif request.type == "interrupt_request":
            self._sandbox.interrupt()
            self._answer(request, {"status": "ok"})
        elif request.type == "shutdown_request":
            await self._shut_down(request)
        elif request.type == "input_reply":
            self._prompts.answer(client.key, request)
        elif envelope.channel == "control" and (kernel := self._context.current_kernel) and kernel.is_up:
            await self._send_on_control(request, kernel)
        elif self.scheduler.has_room_for(request):
            self.scheduler.add(request)
        else:
            self._refuse(request, f"{MAX_WAITING} messages or {MAX_WAITING_BYTES // 2**20} MiB are already waiting")

    async def _send_on_control(self, request: ClientRequest, kernel: Kernel) -> None:
        """Send a control request without the execution lock, as the kernel answers on another thread."""
        unanswered_bytes = sum(one.envelope.size for one in self._on_control.values())
        if len(self._on_control) >= MAX_ON_CONTROL or unanswered_bytes > MAX_MESSAGE_BYTES:
            self._refuse(request, "too many requests on control are still unanswered")
        else:
            self._on_control[request.routing_id] = request
            await kernel.relay.wait_for_room()
            kernel.relay.send_message(request.envelope.parts)

    async def _shut_down(self, request: ClientRequest) -> None:
        """Answer a `shutdown_request` by replacing the kernel. Only its owner may destroy the sandbox."""
        try:
            content = {"status": "ok", "restart": decode(request.envelope.content, _Content).restart}
        except WireError as error:
            self._refuse(request, str(error))
            return
        await self._sandbox.restart()
        self._publish(request, "shutdown_reply", content)
        self._answer(request, content)

    def _detach(self, client: AttachedClient) -> None:
        del self._clients[client.key]
        self._prompts.give_up(client.key)

    def _route(self, envelope: Envelope, parent: Header, routing_id: str) -> None:
        is_watched = envelope.type in ("status", "execute_reply")
        content = decode(envelope.content, _Content) if is_watched else _Content()
        state = content.execution_state if envelope.type == "status" else ""
        if state == "idle" or envelope.channel == "control":
            self._on_control.pop(routing_id, None)
        pending = self.scheduler.pending.get(routing_id)
        self.scheduler.observe(routing_id, envelope.type, state, parent.msg_type)
        if state == "idle":
            self._prompts.withdraw(routing_id)
        # Clients do not see the host's own requests, and only the host says that a kernel is dead.
        is_hosts = _owner(routing_id) == FENCE or (not routing_id and parent.msg_type != "execute_request")
        if envelope.type != "status" or (state in ("busy", "idle") and not is_hosts):
            for shown in self._interceptor.filter_output(envelope, routing_id):
                self.deliver(shown, parent.msg_id, routing_id)
        if pending and pending.request.type == "execute_request":
            self._sandbox.note_activity()
            is_shown = not pending.request.is_silent and _owner(routing_id) in self._clients
            if state == "busy" and is_shown and (lost := self._sandbox.take_losses()):
                self.notify(pending.request, loss_notice(lost))
            if content.status == "error":
                self._abort_cells_behind(pending.request)

    def _broadcast(self, envelope: Envelope, parent_id: str, owner: str) -> None:
        # Two clients may pick the same id, and neither must take the other's output or `idle` for its own.
        same_id = self.scheduler.routing_ids_for(parent_id)
        for key, client in list(self._clients.items()):
            is_confusing = key != owner and any(_owner(routing_id) == key for routing_id in same_id)
            client.deliver(with_parent_id(envelope, f"other-{parent_id}") if is_confusing else envelope)

    def _abort_cells_behind(self, failed: ClientRequest) -> None:
        def is_behind(request: ClientRequest) -> bool:
            is_a_cell = request.type == "execute_request" and request.header.subshell_id == failed.header.subshell_id
            return is_a_cell and _owner(request.routing_id) == _owner(failed.routing_id)

        if failed.stops_on_error:
            for request in self.scheduler.withdraw(is_behind):
                self._answer(request, {"status": "aborted"})

    def on_unanswered(self, pending: PendingRequest) -> None:
        self._fail(pending, "NoReply", "The kernel did not answer this request.")
        self._abort_cells_behind(pending.request)

    def on_overdue(self, pending: PendingRequest) -> None:
        notice = f"the cell is stopped at the operator's `limits.max.timeout` of {self.scheduler.timeout_s:g} s"
        self._publish(pending.request, "stream", notice_content(notice))

    def _fail(self, pending: PendingRequest, name: str, message: str) -> None:
        """Send whichever of the error, the reply and `idle` the client still lacks."""
        request, error = pending.request, _error(name, message)
        pending.failure = CellError(name=name, message=message)
        if _owner(request.routing_id) == FENCE:
            return
        if self._interceptor.is_holding(request.routing_id):
            pending.is_idle = pending.has_replied = False
        if request.type == "execute_request" and not pending.is_idle:
            self._publish(request, "error", error)
        if not pending.has_replied:
            self._reply(request, {"status": "error", **error})
        if not pending.is_idle:
            self._publish(request, "status", {"execution_state": "idle"})

    def _refuse(self, request: ClientRequest, reason: str) -> None:
        self._answer(request, {"status": "error", **_error("Refused", f"firecell refused this message: {reason}")})

    def _answer(self, request: ClientRequest, content: dict[str, object]) -> None:
        """Send the status messages and the reply for a request that the kernel is never given."""
        if client := self._clients.get(_owner(request.routing_id)):

            def publish(kind: str, published: object) -> None:
                client.deliver(host_message(self._session, "iopub", kind, request.parent, published))

            publish("status", {"execution_state": "busy"})
            if content["status"] == "error":
                publish("error", {name: value for name, value in content.items() if name != "status"})
            self._reply(request, content)
            publish("status", {"execution_state": "idle"})

    def _reply(self, request: ClientRequest, content: dict[str, object]) -> None:
        client = self._clients.get(_owner(request.routing_id))
        if client and request.type.endswith("_request"):
            channel = "control" if request.envelope.channel == "control" else "shell"
            kind = f"{request.type.removesuffix('_request')}_reply"
            if kind == "execute_reply":
                content = {"execution_count": None, **content}
            client.deliver(host_message(self._session, channel, kind, request.parent, content))

    def _publish(self, request: ClientRequest, kind: str, content: object) -> None:
        envelope = host_message(self._session, "iopub", kind, request.parent, content)
        self._broadcast(envelope, request.header.msg_id, _owner(request.routing_id))


def _owner(routing_id: str) -> str:
    return routing_id.partition(".")[0]


def _error(name: str, message: str) -> dict[str, object]:
    return {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}
