"""What hooks are shown of a Jupyter client's request and of its output. There is no I/O here."""

import contextlib
import uuid
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from firecell._agent.messages import Message
from firecell._agent.streams import decode
from firecell._kernels.cell import Cell
from firecell._kernels.output import MAX_RESULTS
from firecell._kernels.results import MimeBundle, to_result
from firecell._messaging.envelopes import DISPLAYS, ClientRequest, Envelope
from firecell._models.audit import Submission
from firecell._models.executions import CellError, Result
from firecell_guest._wire import WireError

MAX_HELD_BYTES = 32 * 2**20
CUT_NOTICE = f"output is cut here, because at most {MAX_HELD_BYTES // 2**20} MiB can wait for the operator's hooks"
_OVERHEAD_BYTES = 256
_MAX_ENDING_BYTES = 2**18


class _Cell(Struct):
    code: str
    silent: bool = False
    # Some languages write an empty object as an empty array.
    user_expressions: dict[str, str] | Annotated[list[None], Meta(max_length=0)] | None = None


class _Lookup(Struct):
    code: str
    cursor_pos: int | None = None
    detail_level: int = 0
    omit_sections: list[str] = []


class _Input(Struct):
    value: str


class _Content(Struct):
    """The fields that matter for review, from any kind of kernel message."""

    name: str = ""
    text: str = ""
    data: MimeBundle = {}
    user_expressions: dict[str, "_Content"] = {}
    payload: list["_Content"] = []


def submission_of(request: ClientRequest) -> tuple[ClientRequest, Submission | None]:
    """Extract what a request asks to have evaluated, if anything. Raises WireError.

    The request is encoded again from what was read, so the kernel cannot read it differently from the hooks.
    """
    content, submission_id = request.envelope.content, uuid.uuid4().hex
    details: dict[str, Any] = {"subshell_id": request.header.subshell_id}
    read: Struct
    if request.type == "execute_request":
        cell = decode(content, _Cell)
        read, kind, code = cell, "cell", cell.code
        details |= {"silent": cell.silent, "user_expressions": cell.user_expressions}
        # A hook that reads only the code must not miss them.
        if isinstance(cell.user_expressions, dict):
            code = "\n".join([code, *cell.user_expressions.values()])
    elif request.type in ("complete_request", "inspect_request"):
        read = lookup = decode(content, _Lookup)
        kind, code = "completion" if request.type == "complete_request" else "inspection", lookup.code
    elif request.type == "input_reply":
        read = reply = decode(content, _Input)
        kind, code = "input", reply.value
    else:
        return request, None
    fields = msgspec.to_builtins(read)
    if kind == "cell":
        fields = decode(content, dict[str, Raw]) | fields | {"user_expressions": fields["user_expressions"] or {}}
    rewritten = request._replace(envelope=request.envelope._replace(content=msgspec.json.encode(fields)))
    details = {name: value for name, value in details.items() if value}
    return rewritten, Submission(id=submission_id, kind=kind, code=code, details=details)


@dataclass
class HoldBudget:
    """The bytes left for output that waits for the hooks. The requests of one sandbox share it."""

    left_bytes: int = MAX_HELD_BYTES


class HeldOutput:
    """A request's outcome so far, and those of its messages that wait for the hooks."""

    def __init__(self, budget: HoldBudget) -> None:
        self.held: list[Envelope] = []
        self.is_cut = False
        self._size = 0
        self._budget = budget
        self._ending_budget = HoldBudget(_MAX_ENDING_BYTES)
        self._outcome = Cell(lambda *_: None, "")

    @property
    def execution_count(self) -> int | None:
        return self._outcome.execution_count

    def error(self) -> CellError | None:
        return self._outcome.failure()

    def follow(self, envelope: Envelope) -> None:
        """Update the outcome from a kernel message."""
        if envelope.type in ("execute_input", "execute_reply", "error"):
            self._outcome.take(Message(envelope.type, "", envelope.content))
            # A reply can carry pages, for which there is no use here.
            self._outcome.output.clear(wait=False)

    def hold(self, envelope: Envelope) -> None:
        """Keep a message for review. Past the budget, only the messages that end a request are kept."""
        envelope = envelope._replace(metadata=b"{}", buffers=())
        if not self.is_cut and _cost(envelope) <= self._budget.left_bytes:
            self._budget.left_bytes -= _cost(envelope)
            self._size += _cost(envelope)
            self.held.append(envelope)
            return
        is_reply = envelope.type.endswith("_reply")
        if is_reply and _cost(envelope) > _MAX_ENDING_BYTES // 2:
            error = {"status": "error", "ename": "OutputWithheld", "evalue": CUT_NOTICE, "traceback": []}
            envelope = envelope._replace(
                content=msgspec.json.encode({**error, "execution_count": self.execution_count})
            )
            self.is_cut = True
        if (is_reply or envelope.type == "status") and _cost(envelope) <= self._ending_budget.left_bytes:
            self._ending_budget.left_bytes -= _cost(envelope)
            self.held.append(envelope)
        else:
            self.is_cut = True

    def close(self) -> None:
        self._budget.left_bytes += self._size
        self.held, self._size = [], 0

    def messages(self) -> list[object]:
        return [{"type": one.type, "content": Raw(one.content)} for one in self.held]

    def output(self) -> tuple[str, str, list[Result]]:
        """Return stdout, stderr and the results, including what was cleared or written over."""
        texts: dict[str, list[str]] = {"stdout": [], "stderr": []}
        results: list[Result] = []
        for envelope in self.held:
            with contextlib.suppress(WireError):
                content = decode(envelope.content, _Content)
                if envelope.type == "stream":
                    texts.get(content.name, texts["stdout"]).append(content.text)
                elif envelope.type in DISPLAYS or envelope.type.endswith("_reply"):
                    bundles = [
                        one.data for one in (content, *content.payload, *content.user_expressions.values()) if one.data
                    ]
                    is_value = envelope.type == "execute_result"
                    results += [to_result(one, None, is_value) for one in bundles[: MAX_RESULTS - len(results)]]
        return "".join(texts["stdout"]), "".join(texts["stderr"]), results


def _cost(envelope: Envelope) -> int:
    return envelope.size + _OVERHEAD_BYTES
