"""Apply hooks, masking and the audit trail to Jupyter clients' requests and to their output."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable

import msgspec
from msgspec import Struct

from firecell._agent.streams import decode
from firecell._config.hooks import Channel
from firecell._execution.pipeline import Pipeline
from firecell._jupyter.client_job import ClientJob, ClientOutput
from firecell._jupyter.masking import MessageMasker
from firecell._jupyter.review import HeldOutput, HoldBudget, submission_of
from firecell._jupyter.scheduler import PendingRequest
from firecell._kernels.context import Context
from firecell._messaging.envelopes import COMMS, DISPLAYS, ClientRequest, Envelope, notice
from firecell_guest._wire import WireError

_OUTPUT = {"stream", "error", "clear_output", "debug_event", *DISPLAYS, *COMMS}
_UNINSPECTED: dict[str, Channel] = {"debug_request": "debugger", "debug_event": "debugger"}
_UNINSPECTED |= dict.fromkeys(COMMS, "comms")
_REPLIES = {"cell": "execute_reply", "completion": "complete_reply", "inspection": "inspect_reply"}
_AWAITING_APPROVAL = "waiting for the operator's approval"
_PROMPT = "[firecell: the prompt is withheld] "


class _Content(Struct):
    execution_state: str = ""
    output: object = False
    password: object = False


class RequestInterceptor:
    """The step between one kernel and its clients at which hooks can deny code and withhold output."""

    def __init__(self, context: Context, pipeline: Pipeline, clients: ClientOutput) -> None:
        services = pipeline.auditor.services
        self._context = context
        self._pipeline = pipeline
        self._auditor = pipeline.auditor
        self._clients = clients
        self._hooks = services.hooks
        reviewed = {kind for hook in services.hooks.after for kind in hook.kinds or _REPLIES if kind in _REPLIES}
        self._reviews_cells = "cell" in reviewed
        self._only_after_review = {_REPLIES[kind] for kind in reviewed} | (_OUTPUT if self._reviews_cells else set())
        self._hold_budget = HoldBudget()
        self._masker = MessageMasker(services.masker) if services.masks_outputs and services.masker else None
        self._jobs: dict[str, ClientJob] = {}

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
        return (job := self._jobs.get(routing_id)) is not None and job.is_running and job.pending.is_reviewed

    def filter_output(self, envelope: Envelope, routing_id: str) -> list[Envelope]:
        """Return what clients get now of a kernel message, once it is masked and any review allows it."""
        if running := job if (job := self._jobs.get(routing_id)) and job.is_running else None:
            running.output.follow(envelope)
        masked = self._masker.masked(envelope, routing_id) if self._masker else [envelope]
        return [shown for one in masked if (shown := self._unless_held(one, running))]

    async def run_request(self, pending: PendingRequest, send: Callable[[], None], drop: Callable[[], None]) -> None:
        """Take a request through the execution pipeline."""
        request = pending.request
        assert request.submission
        admission = self._auditor.open_admission(request.submission)
        admission.on_hold = lambda: self._clients.notify(request, _AWAITING_APPROVAL)
        pending.ended.add_done_callback(lambda _: admission.cancel("its kernel ended"))
        with contextlib.closing(HeldOutput(self._hold_budget)) as output:
            job = ClientJob(pending, admission, self._context.kernel, output, self._clients, send, drop)
            self._jobs[request.routing_id] = job
            try:
                await self._pipeline.execute(job)
            finally:
                del self._jobs[request.routing_id]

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

    def _unless_held(self, envelope: Envelope, running: ClientJob | None) -> Envelope | None:
        if not self._hooks.after or envelope.type == "execute_input":
            return envelope
        if (channel := _UNINSPECTED.get(envelope.type)) and not self._hooks.refuses(channel):
            return envelope
        if envelope.type == "input_request" and (self._reviews_cells or (running and running.pending.is_reviewed)):
            content = {"prompt": _PROMPT, "password": bool(decode(envelope.content, _Content).password)}
            return envelope._replace(content=msgspec.json.encode(content))
        if not (running and running.pending.is_reviewed):
            # No hook has seen a thread's output or a late reply, nor yet the output of the API's cells.
            return None if envelope.type in self._only_after_review else envelope
        if envelope.type == "status" and decode(envelope.content, _Content).execution_state == "busy":
            return envelope
        running.output.hold(envelope)
        return None
