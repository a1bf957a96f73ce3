"""Apply hooks, masking and the audit trail to Jupyter clients' requests and to their output."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct

from firecell._agent.streams import decode
from firecell._audit.admission import Admission
from firecell._audit.auditor import Auditor
from firecell._config.hooks import Channel
from firecell._execution.effects import Effects, Observer
from firecell._jupyter.masking import MessageMasker
from firecell._jupyter.review import CUT_NOTICE, HeldOutput, HoldBudget, submission_of
from firecell._jupyter.scheduler import PendingRequest
from firecell._messaging.envelopes import COMMS, DISPLAYS, ClientRequest, Envelope, notice
from firecell._models.executions import CellError, Execution, Status, Usage
from firecell._util import tracing
from firecell_guest._wire import WireError

_OUTPUT = {"stream", "error", "clear_output", "debug_event", *DISPLAYS, *COMMS}
_UNINSPECTED: dict[str, Channel] = {"debug_request": "debugger", "debug_event": "debugger"}
_UNINSPECTED |= dict.fromkeys(COMMS, "comms")
_REPLIES = {"cell": "execute_reply", "completion": "complete_reply", "inspection": "inspect_reply"}
_AWAITING_APPROVAL = "waiting for the operator's approval"
_PROMPT = "[firecell: the prompt is withheld] "


class ClientOutput(Protocol):
    """How the interceptor answers clients. The router implements it."""

    def deliver(self, envelope: Envelope, parent_id: str, routing_id: str) -> None: ...

    def notify(self, request: ClientRequest, text: str) -> None: ...

    def deny(self, request: ClientRequest, error: CellError, has_begun: bool) -> None: ...


class _Content(Struct):
    execution_state: str = ""
    output: object = False
    password: object = False


class _Running(NamedTuple):
    output: HeldOutput
    is_reviewed: bool


class RequestInterceptor:
    """The step between one kernel and its clients at which hooks can deny code and withhold output."""

    def __init__(self, auditor: Auditor, observer: Observer, clients: ClientOutput) -> None:
        services = auditor.services
        self._auditor = auditor
        self._observer = observer
        self._clients = clients
        self._hooks = services.hooks
        reviewed = {kind for hook in services.hooks.after for kind in hook.kinds or _REPLIES if kind in _REPLIES}
        self._reviews_cells = "cell" in reviewed
        self._only_after_review = {_REPLIES[kind] for kind in reviewed} | (_OUTPUT if self._reviews_cells else set())
        self._hold_budget = HoldBudget()
        self._masker = MessageMasker(services.masker) if services.masks_outputs and services.masker else None
        self._running: dict[str, _Running] = {}

    def classify(self, request: ClientRequest) -> ClientRequest:
        """Return the request with its refusal, or with the submission that hooks must see, if any."""
        if request.refusal:
            return request
        try:
            if refusal := self._refusal(request):
                return request._replace(refusal=refusal)
            request, submission = submission_of(request)
        except WireError as error:
            return request._replace(refusal=str(error))
        return request._replace(submission=submission, context=contextvars.copy_context())

    def is_holding(self, routing_id: str) -> bool:
        """Say whether this request's output is held for review."""
        return routing_id in self._running and self._running[routing_id].is_reviewed

    def filter_output(self, envelope: Envelope, routing_id: str) -> list[Envelope]:
        """Return what clients get now of a kernel message, once it is masked and any review allows it."""
        running = self._running.get(routing_id)
        if running:
            running.output.follow(envelope)
        masked = self._masker.masked(envelope, routing_id) if self._masker else [envelope]
        return [shown for one in masked if (shown := self._unless_held(one, running))]

    async def run_request(self, pending: PendingRequest, send: Callable[[], None], drop: Callable[[], None]) -> None:
        """Admit a request, send it, review its output and complete its audit entry."""
        request = pending.request
        assert request.submission
        admission = self._auditor.open_admission(request.submission)
        admission.on_hold = lambda: self._clients.notify(request, _AWAITING_APPROVAL)
        pending.ended.add_done_callback(lambda _: admission.cancel("its kernel ended"))
        with tracing.span("firecell.execution", admission.span_attributes()) as span:
            denial = await admission.admit()
            if pending.ended.done():
                status = admission.close("interrupted", pending.failure)
            elif denial:
                drop()
                self._clients.deny(request, denial, has_begun=False)
                status = admission.close("interrupted", denial)
            else:
                with contextlib.closing(HeldOutput(self._hold_budget)) as output:
                    status = await self._run(pending, admission, output, send)
            span.set({"firecell.status": status})

    async def admit_input(self, request: ClientRequest, prompt: Envelope, answered: asyncio.Future[None]) -> bool:
        """Ask the hooks about a reply to `input()`. `answered` is done once the prompt stops waiting for it."""
        assert request.submission
        is_password = False
        with contextlib.suppress(WireError):
            is_password = bool(decode(prompt.content, _Content).password)
        admission = self._auditor.open_admission(request.submission, keeps_code=not is_password)
        answered.add_done_callback(lambda _: admission.cancel("its prompt is no longer waiting"))
        denial = await admission.admit()
        admission.close("interrupted" if denial or answered.done() else "ok")
        if denial and not answered.done():
            self._clients.deliver(notice(prompt, f"this input is refused. {denial.message}"), "", request.routing_id)
        return denial is None

    def _refusal(self, request: ClientRequest) -> str | None:
        if (channel := _UNINSPECTED.get(request.type)) and self._hooks.refuses(channel):
            return f'hooks cannot inspect it, and the operator\'s `hooks.allow_uninspected` lacks "{channel}"'
        if request.type == "usage_request" and self._hooks.before:
            return "the kernel would import `psutil` for it, which an uploaded file can replace unseen by the hooks"
        asks_history = request.type == "history_request" and self._reviews_cells
        if asks_history and decode(request.envelope.content, _Content).output:
            return "the history's `output` could hold what the operator's hooks have withheld"
        return None

    def _unless_held(self, envelope: Envelope, running: _Running | None) -> Envelope | None:
        if not self._hooks.after or envelope.type == "execute_input":
            return envelope
        if (channel := _UNINSPECTED.get(envelope.type)) and not self._hooks.refuses(channel):
            return envelope
        if envelope.type == "input_request" and (self._reviews_cells or (running and running.is_reviewed)):
            content = {"prompt": _PROMPT, "password": bool(decode(envelope.content, _Content).password)}
            return envelope._replace(content=msgspec.json.encode(content))
        if not (running and running.is_reviewed):
            # No hook has seen a thread's output or a late reply, nor yet the output of the API's cells.
            return None if envelope.type in self._only_after_review else envelope
        if envelope.type == "status" and decode(envelope.content, _Content).execution_state == "busy":
            return envelope
        running.output.hold(envelope)
        return None

    async def _run(
        self, pending: PendingRequest, admission: Admission, output: HeldOutput, send: Callable[[], None]
    ) -> str:
        request, pending.is_reviewed = pending.request, admission.is_reviewed
        is_cell, started = request.type == "execute_request", time.perf_counter()
        self._running[request.routing_id] = _Running(output, admission.is_reviewed)
        try:
            if is_cell:
                self._observer.begin()
            send()
            await pending.ended
        finally:
            del self._running[request.routing_id]
        wall_ms = (time.perf_counter() - started) * 1000
        with self._auditor.services.trail.expecting(admission.sandbox_id):
            effects = await self._observer.end() if is_cell else Effects()
        execution = _execution(pending, output, effects, wall_ms)
        denial = await admission.review(execution, output.messages())
        # The client of a request that failed has had its answer from the host.
        if admission.is_reviewed and not pending.failure:
            if denial:
                self._clients.deny(request, denial, has_begun=True)
            else:
                self._release(request, output)
        return admission.close(execution.status)

    def _release(self, request: ClientRequest, output: HeldOutput) -> None:
        is_cut = output.is_cut
        for envelope in output.held:
            if is_cut and envelope.type == "status":
                is_cut = False
                self._clients.notify(request, CUT_NOTICE)
            self._clients.deliver(envelope, request.header.msg_id, request.routing_id)


def _execution(pending: PendingRequest, output: HeldOutput, effects: Effects, wall_ms: float) -> Execution:
    assert pending.request.submission
    error = pending.failure or output.error()
    status: Status = "error" if error else "ok"
    if error and error.name in ("KeyboardInterrupt", "KernelRestarted"):
        status = "interrupted"
    elif pending.failure and pending.failure.name != "NoReply":
        status = "died"
    stdout, stderr, results = output.output()
    return Execution(
        id=pending.request.submission.id,
        execution_count=output.execution_count,
        status=status,
        stdout=stdout,
        stderr=stderr,
        truncated=output.is_cut or effects.truncated,
        state_lost=status == "died",
        error=error,
        results=results,
        files=effects.files,
        usage=Usage(
            wall_ms=round(wall_ms, 1), cpu_ms=round(effects.cpu_ms, 1), peak_memory_bytes=effects.peak_memory_bytes
        ),
        network=effects.network,
        processes=effects.processes,
        processes_omitted=effects.processes_omitted,
    )
