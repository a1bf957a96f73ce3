"""See Jupyter clients' requests past the hooks and into the audit trail, and their output on its way back."""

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
from firecell._jupyter.review import CUT, HeldOutput, HoldBudget, submission_of
from firecell._jupyter.scheduler import PendingRequest
from firecell._messaging.envelopes import COMMS, DISPLAYS, ClientRequest, Envelope, notice
from firecell._models.executions import CellError, Execution, Status, Usage
from firecell._util import tracing
from firecell_guest._wire import WireError

_OUTPUT = {"stream", "error", "clear_output", "debug_event", *DISPLAYS, *COMMS}
_UNINSPECTED: dict[str, Channel] = {"debug_request": "debugger", "debug_event": "debugger"}
_UNINSPECTED |= dict.fromkeys(COMMS, "comms")
_REPLIES = {"cell": "execute_reply", "completion": "complete_reply", "inspection": "inspect_reply"}
_HELD = "waiting for the operator's approval"
_PROMPT = "[firecell: the prompt is withheld] "


class Clients(Protocol):
    def deliver(self, envelope: Envelope, parent_id: str, ticket: str) -> None: ...

    def notify(self, request: ClientRequest, text: str) -> None: ...

    def deny(self, request: ClientRequest, error: CellError, has_begun: bool) -> None: ...


class _Content(Struct):
    execution_state: str = ""
    output: object = False
    password: object = False


class _Passage(NamedTuple):
    transcript: HeldOutput
    is_reviewed: bool


class RequestInterceptor:
    def __init__(self, overseer: Auditor, observer: Observer, clients: Clients) -> None:
        oversight = overseer.services
        self._overseer = overseer
        self._observer = observer
        self._clients = clients
        self._hooks = oversight.hooks
        reviewed = {kind for hook in oversight.hooks.after for kind in hook.kinds or _REPLIES if kind in _REPLIES}
        self._reviews_cells = "cell" in reviewed
        self._only_after_review = {_REPLIES[kind] for kind in reviewed} | (_OUTPUT if self._reviews_cells else set())
        self._room = HoldBudget()
        self._masker = MessageMasker(oversight.masker) if oversight.masks_outputs and oversight.masker else None
        self._passages: dict[str, _Passage] = {}

    def receive(self, request: ClientRequest) -> ClientRequest:
        """Mark it as refused, or as something to evaluate, if it is either."""
        if request.refusal:
            return request
        try:
            if refusal := self._refusal(request):
                return request._replace(refusal=refusal)
            request, submission = submission_of(request)
        except WireError as error:
            return request._replace(refusal=str(error))
        return request._replace(submission=submission, context=contextvars.copy_context())

    def is_holding(self, ticket: str) -> bool:
        return ticket in self._passages and self._passages[ticket].is_reviewed

    def filter_output(self, envelope: Envelope, ticket: str) -> list[Envelope]:
        """What clients get now of a message from the kernel."""
        passage = self._passages.get(ticket)
        if passage:
            passage.transcript.follow(envelope)
        masked = self._masker.masked(envelope, ticket) if self._masker else [envelope]
        return [shown for one in masked if (shown := self._unless_detained(one, passage))]

    async def run_request(self, errand: PendingRequest, send: Callable[[], None], drop: Callable[[], None]) -> None:
        request = errand.request
        assert request.submission
        case = self._overseer.open_admission(request.submission)
        case.on_hold = lambda: self._clients.notify(request, _HELD)
        errand.ended.add_done_callback(lambda _: case.cancel("its kernel ended"))
        with tracing.span("firecell.execution", case.span_attributes()) as span:
            denial = await case.admit()
            if errand.ended.done():
                status = case.close("interrupted", errand.failure)
            elif denial:
                drop()
                self._clients.deny(request, denial, has_begun=False)
                status = case.close("interrupted", denial)
            else:
                with contextlib.closing(HeldOutput(self._room)) as transcript:
                    status = await self._run(errand, case, transcript, send)
            span.set({"firecell.status": status})

    async def admit_input(self, request: ClientRequest, prompt: Envelope, answered: asyncio.Future[None]) -> bool:
        """`answered` is done once the prompt no longer waits for this reply."""
        assert request.submission
        is_password = False
        with contextlib.suppress(WireError):
            is_password = bool(decode(prompt.content, _Content).password)
        case = self._overseer.open_admission(request.submission, keeps_code=not is_password)
        answered.add_done_callback(lambda _: case.cancel("its prompt is no longer waiting"))
        denial = await case.admit()
        case.close("interrupted" if denial or answered.done() else "ok")
        if denial and not answered.done():
            self._clients.deliver(notice(prompt, f"this input is refused. {denial.message}"), "", request.ticket)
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

    def _unless_detained(self, envelope: Envelope, passage: _Passage | None) -> Envelope | None:
        if not self._hooks.after or envelope.type == "execute_input":
            return envelope
        if (channel := _UNINSPECTED.get(envelope.type)) and not self._hooks.refuses(channel):
            return envelope
        if envelope.type == "input_request" and (self._reviews_cells or (passage and passage.is_reviewed)):
            content = {"prompt": _PROMPT, "password": bool(decode(envelope.content, _Content).password)}
            return envelope._replace(content=msgspec.json.encode(content))
        if not (passage and passage.is_reviewed):
            # No hook has seen a thread's output or a late reply, nor yet the output of the API's cells.
            return None if envelope.type in self._only_after_review else envelope
        if envelope.type == "status" and decode(envelope.content, _Content).execution_state == "busy":
            return envelope
        passage.transcript.hold(envelope)
        return None

    async def _run(
        self, errand: PendingRequest, case: Admission, transcript: HeldOutput, send: Callable[[], None]
    ) -> str:
        request, errand.is_reviewed = errand.request, case.is_reviewed
        is_cell, started = request.type == "execute_request", time.perf_counter()
        self._passages[request.ticket] = _Passage(transcript, case.is_reviewed)
        try:
            if is_cell:
                self._observer.begin()
            send()
            await errand.ended
        finally:
            del self._passages[request.ticket]
        wall_ms = (time.perf_counter() - started) * 1000
        with self._overseer.services.trail.expecting(case.sandbox_id):
            effects = await self._observer.end() if is_cell else Effects()
        execution = _execution(errand, transcript, effects, wall_ms)
        denial = await case.review(execution, transcript.messages())
        # The client of a request that failed has had its answer from the host.
        if case.is_reviewed and not errand.failure:
            if denial:
                self._clients.deny(request, denial, has_begun=True)
            else:
                self._release(request, transcript)
        return case.close(execution.status)

    def _release(self, request: ClientRequest, transcript: HeldOutput) -> None:
        is_cut = transcript.is_cut
        for envelope in transcript.held:
            if is_cut and envelope.type == "status":
                is_cut = False
                self._clients.notify(request, CUT)
            self._clients.deliver(envelope, request.header.msg_id, request.ticket)


def _execution(errand: PendingRequest, transcript: HeldOutput, effects: Effects, wall_ms: float) -> Execution:
    assert errand.request.submission
    error = errand.failure or transcript.error()
    status: Status = "error" if error else "ok"
    if error and error.name in ("KeyboardInterrupt", "KernelRestarted"):
        status = "interrupted"
    elif errand.failure and errand.failure.name != "NoReply":
        status = "died"
    stdout, stderr, results = transcript.output()
    return Execution(
        id=errand.request.submission.id,
        execution_count=transcript.execution_count,
        status=status,
        stdout=stdout,
        stderr=stderr,
        truncated=transcript.is_cut or effects.truncated,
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
