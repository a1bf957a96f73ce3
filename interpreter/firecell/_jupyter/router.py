"""Connect Jupyter clients to one kernel: replies and prompts go to whoever asked, and iopub goes to all."""

import asyncio
import datetime
import itertools
import uuid
from collections.abc import Awaitable, Callable

from msgspec import Struct

from firecell._agent.messages import Message
from firecell._agent.streams import decode
from firecell._audit.auditor import Auditor
from firecell._errors import CapacityExceeded, SandboxFailed
from firecell._execution.effects import Observer
from firecell._jupyter.client import AttachedClient
from firecell._jupyter.interceptor import RequestInterceptor
from firecell._jupyter.prompts import Prompts
from firecell._jupyter.scheduler import FENCE, MAX_WAITING, MAX_WAITING_BYTES, PendingRequest, RequestScheduler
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
from firecell_guest._wire import WireError

MAX_ATTACHMENTS = 64
MAX_ON_CONTROL = 64

_LOST = f"a message from the kernel is left out, because it is malformed or over {MAX_MESSAGE_BYTES // 2**20} MiB"


class _Content(Struct):
    execution_state: str = ""
    status: str = ""
    restart: bool = False


class ClientRouter:
    def __init__(
        self,
        kernel: Kernel,
        turn: asyncio.Lock,
        interrupt: Callable[[], None],
        restart: Callable[[], Awaitable[None]],
        overseer: Auditor,
        observer: Observer,
    ) -> None:
        self._escort = RequestInterceptor(overseer, observer, self)
        self._prompts = Prompts(kernel, self._escort)
        self.scheduler = RequestScheduler(kernel, turn, self._on_unanswered, self._on_overdue, self._escort.run_request)
        self.last_activity = datetime.datetime.now(datetime.UTC)
        # JupyterLab takes `restarting` for a crash, so a restart that a client asked for is not announced.
        self.restarts_asked = 0
        self._kernel = kernel
        self._interrupt = interrupt
        self._restart = restart
        self._attachments: dict[str, AttachedClient] = {}
        self._numbers = itertools.count()
        self._session = str(uuid.uuid4())
        self._on_control: dict[str, ClientRequest] = {}

    def attach(self, for_browser: bool) -> AttachedClient:
        if self._kernel.failure:
            raise SandboxFailed(f"the sandbox ended: {self._kernel.failure}")
        if len(self._attachments) >= MAX_ATTACHMENTS:
            raise CapacityExceeded(f"{MAX_ATTACHMENTS} clients are already attached to this kernel")
        attachment = AttachedClient(self._submit, self._detach, for_browser)
        self._attachments[attachment.key] = attachment
        return attachment

    def note_activity(self) -> None:
        self.last_activity = datetime.datetime.now(datetime.UTC)

    def on_message(self, message: Message) -> None:
        if not (self._attachments or message.ticket):
            return
        try:
            if read := read_from_kernel(message.parts, self._session):
                self._route(*read, message.ticket)
        except WireError:
            self.on_message_lost()

    def on_message_lost(self) -> None:
        if errand := next(iter(self.scheduler.pending.values()), None):
            self._publish(errand.request, "stream", notice_content(_LOST))

    def on_death(self, death: CellError) -> None:
        self._prompts.withdraw()
        for errand in self.scheduler.abandon():
            self._fail(errand, death.name, death.message)
        for request in self._on_control.values():
            self._reply(request, {"status": "error", **_error(death.name, death.message)})
        self._on_control.clear()
        # The rest were written for variables and widgets that are gone. And none must start a hopeless kernel for ever.
        is_hopeless = bool(self._kernel.failure) or self._kernel.is_starting
        for request in self.scheduler.withdraw(lambda one: is_hopeless or one.type != "kernel_info_request"):
            self._answer(request, {"status": "aborted"})
        if self._kernel.failure or not self.restarts_asked:
            status = {"execution_state": "dead" if self._kernel.failure else "restarting"}
            for attachment in list(self._attachments.values()):
                attachment.deliver(host_message(self._session, "iopub", "status", b"{}", status))
                if self._kernel.failure:
                    attachment.end(f"the sandbox ended: {self._kernel.failure}")
        self._session = str(uuid.uuid4())

    def deliver(self, envelope: Envelope, parent_id: str, ticket: str) -> None:
        owner = _owner(ticket)
        if envelope.type == "input_request":
            self._prompts.open(owner, ticket, envelope)
        if envelope.channel == "iopub":
            self._broadcast(envelope, parent_id, owner)
        elif attachment := self._attachments.get(owner):
            attachment.deliver(envelope)
        else:
            self._prompts.give_up(owner)

    def notify(self, request: ClientRequest, text: str) -> None:
        if request.type == "execute_request" and not request.is_silent:
            self._publish(request, "stream", notice_content(text))

    def deny(self, request: ClientRequest, error: CellError, has_begun: bool) -> None:
        if not has_begun:
            self._publish(request, "status", {"execution_state": "busy"})
        self._fail(PendingRequest(request), error.name, error.message)
        self._abort_cells_behind(request)

    def refuse_waiting(self, reason: str) -> None:
        for request in self.scheduler.withdraw(lambda _: True):
            self._refuse(request, reason)

    async def _submit(self, attachment: AttachedClient, envelope: Envelope) -> None:
        request = self._escort.receive(read_request(envelope, f"{attachment.key}.{next(self._numbers)}"))
        if request.type != "kernel_info_request":
            self.note_activity()
        if request.refusal:
            self._refuse(request, request.refusal)
        elif request.type == "interrupt_request":
            self._interrupt()
            self._answer(request, {"status": "ok"})
        elif request.type == "shutdown_request":
            await self._shut_down(request)
        elif request.type == "input_reply":
            self._prompts.answer(attachment.key, request)
        elif envelope.channel == "control" and self._kernel.is_up:
            await self._pass_on_control(request)
        elif self.scheduler.has_room_for(request):
            self.scheduler.add(request)
        else:
            self._refuse(request, f"{MAX_WAITING} messages or {MAX_WAITING_BYTES // 2**20} MiB are already waiting")

    async def _pass_on_control(self, request: ClientRequest) -> None:
        """The kernel answers these on a thread of their own, so they need no turn."""
        unanswered_bytes = sum(one.envelope.size for one in self._on_control.values())
        if len(self._on_control) >= MAX_ON_CONTROL or unanswered_bytes > MAX_MESSAGE_BYTES:
            self._refuse(request, "too many requests on control are still unanswered")
        else:
            self._on_control[request.ticket] = request
            await self._pass_on(request)

    async def _pass_on(self, request: ClientRequest) -> None:
        await self._kernel.relay.room()
        self._kernel.relay.send_message(request.envelope.parts)

    async def _shut_down(self, request: ClientRequest) -> None:
        """The kernel ends. The sandbox and its files are for their owner to destroy."""
        try:
            content = {"status": "ok", "restart": decode(request.envelope.content, _Content).restart}
        except WireError as error:
            self._refuse(request, str(error))
            return
        await self._restart()
        self._publish(request, "shutdown_reply", content)
        self._answer(request, content)

    def _detach(self, attachment: AttachedClient) -> None:
        del self._attachments[attachment.key]
        self._prompts.give_up(attachment.key)

    def _route(self, envelope: Envelope, parent: Header, ticket: str) -> None:
        is_watched = envelope.type in ("status", "execute_reply")
        content = decode(envelope.content, _Content) if is_watched else _Content()
        state = content.execution_state if envelope.type == "status" else ""
        if state == "idle" or envelope.channel == "control":
            self._on_control.pop(ticket, None)
        errand = self.scheduler.pending.get(ticket)
        self.scheduler.note(ticket, envelope.type, state, parent.msg_type)
        if state == "idle":
            self._prompts.withdraw(ticket)
        # The host's own questions are no client's business, and only the host says that a kernel is dead.
        is_hosts = _owner(ticket) == FENCE or (not ticket and parent.msg_type != "execute_request")
        if envelope.type != "status" or (state in ("busy", "idle") and not is_hosts):
            for passing in self._escort.filter_output(envelope, ticket):
                self.deliver(passing, parent.msg_id, ticket)
        if errand and errand.request.type == "execute_request":
            self.note_activity()
            if content.status == "error":
                self._abort_cells_behind(errand.request)

    def _broadcast(self, envelope: Envelope, parent_id: str, owner: str) -> None:
        # Two clients may pick the same id, and neither must take the other's output or `idle` for its own.
        namesakes = self.scheduler.tickets_named(parent_id)
        for key, attachment in list(self._attachments.items()):
            is_confusing = key != owner and any(_owner(ticket) == key for ticket in namesakes)
            attachment.deliver(with_parent_id(envelope, f"other-{parent_id}") if is_confusing else envelope)

    def _abort_cells_behind(self, failed: ClientRequest) -> None:
        def is_behind(request: ClientRequest) -> bool:
            is_a_cell = request.type == "execute_request" and request.header.subshell_id == failed.header.subshell_id
            return is_a_cell and _owner(request.ticket) == _owner(failed.ticket)

        if failed.stops_on_error:
            for request in self.scheduler.withdraw(is_behind):
                self._answer(request, {"status": "aborted"})

    def _on_unanswered(self, errand: PendingRequest) -> None:
        self._fail(errand, "NoReply", "The kernel did not answer this request.")
        self._abort_cells_behind(errand.request)

    def _on_overdue(self, errand: PendingRequest) -> None:
        notice = f"the cell is stopped at the operator's `limits.max.timeout` of {self.scheduler.timeout_s:g} s"
        self._publish(errand.request, "stream", notice_content(notice))

    def _fail(self, errand: PendingRequest, name: str, message: str) -> None:
        request, error = errand.request, _error(name, message)
        errand.failure = CellError(name=name, message=message)
        if _owner(request.ticket) == FENCE:
            return
        if self._escort.is_holding(request.ticket):
            errand.is_idle = errand.has_replied = False
        if request.type == "execute_request" and not errand.is_idle:
            self._publish(request, "error", error)
        if not errand.has_replied:
            self._reply(request, {"status": "error", **error})
        if not errand.is_idle:
            self._publish(request, "status", {"execution_state": "idle"})

    def _refuse(self, request: ClientRequest, reason: str) -> None:
        self._answer(request, {"status": "error", **_error("Refused", f"firecell refused this message: {reason}")})

    def _answer(self, request: ClientRequest, content: dict[str, object]) -> None:
        """Do all that a kernel would for a request that it is never given."""
        if attachment := self._attachments.get(_owner(request.ticket)):

            def say(kind: str, said: object) -> None:
                attachment.deliver(host_message(self._session, "iopub", kind, request.parent, said))

            say("status", {"execution_state": "busy"})
            if content["status"] == "error":
                say("error", {name: value for name, value in content.items() if name != "status"})
            self._reply(request, content)
            say("status", {"execution_state": "idle"})

    def _reply(self, request: ClientRequest, content: dict[str, object]) -> None:
        attachment = self._attachments.get(_owner(request.ticket))
        if attachment and request.type.endswith("_request"):
            channel = "control" if request.envelope.channel == "control" else "shell"
            kind = f"{request.type.removesuffix('_request')}_reply"
            if kind == "execute_reply":
                content = {"execution_count": None, **content}
            attachment.deliver(host_message(self._session, channel, kind, request.parent, content))

    def _publish(self, request: ClientRequest, kind: str, content: object) -> None:
        envelope = host_message(self._session, "iopub", kind, request.parent, content)
        self._broadcast(envelope, request.header.msg_id, _owner(request.ticket))


def _owner(ticket: str) -> str:
    return ticket.partition(".")[0]


def _error(name: str, message: str) -> dict[str, object]:
    return {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}
