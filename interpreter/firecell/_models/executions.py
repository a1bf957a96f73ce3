"""A cell: the request to run it, what it emits while it runs, and its outcome."""

import base64
import datetime
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from firecell._models.charts import Chart
from firecell._models.contexts import MAIN_CONTEXT, ContextId, Language, canonical_language
from firecell._models.network import Contact
from firecell._models.sandboxes import Environment
from firecell._models.tables import Table

DEFAULT_TIMEOUT_S = 300.0
DEFAULT_TEXT_CHARS = 8000
MAX_CODE_CHARS = 1_000_000
MAX_FILE_CHANGES = 1000
MAX_PROCESSES = 200
_BUDGET = f"With `Accept: text/plain`, the most characters in the reply. The default is {DEFAULT_TEXT_CHARS}."

Status = Literal["ok", "error", "timeout", "interrupted", "died"]
StreamName = Literal["stdout", "stderr"]
STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
OutputKind = Literal["stdout", "stderr", "results"]
Timeout = Annotated[float, Meta(gt=0, le=86_400, description="Seconds from the cell's start.")]


class ExecutionRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    code: Annotated[str, Meta(max_length=MAX_CODE_CHARS)]
    timeout: Timeout | None = None
    language: Annotated[Language, Meta(description="Run it in this language's default context.")] | None = None
    atomic: Annotated[bool, Meta(description="Undo all that the cell did in the sandbox, unless it succeeds.")] = False
    accept_loss: Annotated[bool, Meta(description="Run an atomic cell even if its rollback empties its context.")] = (
        False
    )
    mask: Annotated[bool, Meta(description="Mask the operator's secrets and patterns in the output.")] = False
    context: Annotated[ContextId, Meta(description="Run it in the context with this id.")] | None = None
    env: Annotated[Environment, Meta(description="Variables for this cell alone.")] | None = None

    def __post_init__(self) -> None:
        if self.accept_loss and not self.atomic:
            raise ValueError("`accept_loss` is only for `atomic` cells")
        if self.language and self.context:
            raise ValueError("a `context` has its `language`, so give only one of the two")

    @property
    def context_id(self) -> str:
        return self.context or canonical_language(self.language)


class Result(Struct, kw_only=True, omit_defaults=True):
    """Something that a cell displayed. `kind` is table, chart, image, html, markdown, json or text.

    `is_value` marks the value of the cell's last expression. `metadata` is Jupyter's, such as a picture's width.
    A display that can be updated has a `display_id`, and `is_update` marks new content for an earlier cell's.
    """

    kind: str
    text: str
    mime: dict[str, Any]
    table: Table | None = None
    chart: Chart | None = None
    is_value: bool = False
    metadata: dict[str, Any] = {}
    display_id: str | None = None
    is_update: bool = False

    @property
    def png(self) -> bytes | None:
        encoded = self.mime.get("image/png")
        return None if encoded is None else base64.b64decode(encoded)


class CellError(Struct, kw_only=True):
    """The error that ended a cell. `line` is the innermost line of the cell that was running, counted from 1."""

    name: str
    message: str
    traceback: str = ""
    line: int | None = None


class FileChange(Struct, kw_only=True):
    """A file that was changed. `path` is relative to the sandbox's home. `mime` is a guess from the name."""

    path: str
    change: Literal["created", "modified", "deleted"]
    size: Annotated[int, Meta(ge=0)]
    mime: str = "application/octet-stream"


class Process(Struct, kw_only=True):
    """A process that a cell started, as the sandbox reported it.

    `command` is empty for a fork that ran no other program, and may be cut short.
    """

    pid: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    command: Annotated[list[Annotated[str, Meta(max_length=2001)]], Meta(max_length=64)]
    is_running: Annotated[bool, Meta(description="It was still running when the cell ended.")] = False


class Usage(Struct, kw_only=True):
    wall_ms: float
    cpu_ms: float
    peak_memory_bytes: int


class OutputSpan(Struct, kw_only=True):
    """The next stretch of an Execution's `stdout`, `stderr` or `results`."""

    kind: OutputKind
    length: Annotated[int, Meta(ge=0, description="A number of Unicode code points, or of results.")]


class Execution(Struct, kw_only=True):
    """The outcome of a cell.

    `state_lost` says that something was lost during it, or since the last one. That is what `losses` names, or if it
    is empty, all variables, since the kernel was replaced.
    """

    id: str
    execution_count: int | None
    status: Status
    stdout: str
    stderr: str
    truncated: bool
    state_lost: bool
    error: CellError | None
    results: list[Result]
    files: list[FileChange]
    usage: Usage
    exited: Annotated[bool, Meta(description="It was ended by `exit()` or `sys.exit()`.")] = False
    rolled_back: Annotated[bool, Meta(description="The cell was atomic, failed, and was undone.")] = False
    network: list[Contact] = []
    processes: list[Process] = []
    processes_omitted: Annotated[int, Meta(description="How many more were seen than are listed.")] = 0
    denied: Annotated[str | None, Meta(description="`before`: it was not run. `after`: its output is withheld.")] = None
    limits_hit: Annotated[dict[str, int | float], Meta(description="The limits that it met, with their values.")] = {}
    late_output: Annotated[str, Meta(description="What background work wrote since the last cell ended.")] = ""
    losses: Annotated[list[str], Meta(description="What a rollback, a resume or a copy did not bring back.")] = []
    order: Annotated[list[OutputSpan], Meta(description="How `stdout`, `stderr` and `results` took turns.")] = []

    def outputs(self) -> Iterator["TextEvent | ResultEvent"]:
        """Yield the text and the results in the order in which they came. What `order` does not cover comes last."""
        starts: dict[OutputKind, int] = {"stdout": 0, "stderr": 0, "results": 0}
        rest = [OutputSpan(kind=kind, length=len(getattr(self, kind))) for kind in starts]
        for span in (*self.order, *rest):
            start, starts[span.kind] = starts[span.kind], starts[span.kind] + span.length
            if span.kind == "results":
                yield from (ResultEvent(result=result) for result in self.results[start : start + span.length])
            elif text := getattr(self, span.kind)[start : start + span.length]:
                yield TextEvent(stream=span.kind, text=text)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def to_text(self, max_chars: int = DEFAULT_TEXT_CHARS) -> str:
        """Render the outcome for a language model, in at most `max_chars` characters. Every cut is declared."""
        from firecell._models.text.executions import render

        return render(self, max_chars)


class ExecutionInfo(Struct, kw_only=True):
    """A cell that was sent. `status` is waiting, running or its Execution's, and `preview` is its code's start."""

    id: str
    status: str
    execution_count: int | None
    created_at: datetime.datetime
    idempotency_key: str | None
    preview: str
    is_held: Annotated[bool, Meta(description="It, or its output, waits for the operator's approval.")] = False
    context: str = MAIN_CONTEXT


class TextQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    max_chars: Annotated[int, Meta(ge=0, le=10**9, description=_BUDGET)] | None = None


class FetchQuery(TextQuery, kw_only=True, forbid_unknown_fields=True):
    wait: Annotated[bool, Meta(description="Answer only once the cell has ended.")] = False


class FollowQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    skip: Annotated[int, Meta(ge=0, description="How many events the reader already has.")] = 0


class OutputQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    stream: StreamName = "stdout"


class TextEvent(Struct, kw_only=True, tag="text"):
    stream: StreamName
    text: str


class ResultEvent(Struct, kw_only=True, tag="result"):
    result: Result


class ClearEvent(Struct, tag="clear"):
    """The withdrawal of all the cell's output so far."""


class EndEvent(Struct, kw_only=True, tag="end"):
    """The end of a cell. It is always the last event and holds the whole outcome, so a reader may ignore the others."""

    execution: Execution


Event = TextEvent | ResultEvent | ClearEvent | EndEvent
