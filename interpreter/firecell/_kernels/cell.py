"""Collect the messages of one cell into its output and its error, with no I/O."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from firecell._agent.messages import Message
from firecell._agent.streams import decode
from firecell._kernels.output import Output
from firecell._kernels.results import MimeBundle, without_colour
from firecell._kernels.widgets import OutputWidgets
from firecell._models.executions import MAX_CODE_CHARS, CellError, Event, StreamName
from firecell._util.capped import cap_text
from firecell_guest._wire import WireError

_MAX_ERROR_CHARS = 100_000
_MAX_WIDGET_CHARS = 1000


class _Stream(Struct):
    name: StreamName
    text: str


class _Transient(Struct):
    display_id: str | int | None = None


class _Display(Struct):
    data: MimeBundle
    metadata: Raw = Raw(b"{}")
    transient: _Transient = field(default_factory=_Transient)


class _Payload(Struct):
    source: str = ""
    data: MimeBundle = {}


class _Content(Struct):
    """The fields that matter of every other kind of message."""

    execution_state: str = ""
    execution_count: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    wait: bool = False
    status: Literal["ok", "error", "aborted", "abort"] = "ok"
    ename: str = "Error"
    evalue: str = ""
    traceback: list[str] = []
    payload: Annotated[list[_Payload], Meta(max_length=16)] = []
    firecell_line: int | None = None
    firecell_widgets: dict[str, Annotated[str, Meta(max_length=_MAX_WIDGET_CHARS)]] = {}


class Cell:
    def __init__(self, emit: Callable[[Event, int], None], cell_id: str) -> None:
        self.id = cell_id
        # The digest of its idempotency key. The agent remembers it, in case the store cannot.
        self.key_digest: str | None = None
        self._widgets = OutputWidgets()
        self.output = Output(emit, before_end=self._complete_widgets)
        self.execution_count: int | None = None
        # How long it ran under an earlier gateway, or under none.
        self.missed_s = 0.0
        self.started = False
        self.replied = False
        self.idle = False
        self.error: CellError | None = None
        self._shown_error: CellError | None = None
        self._error_line: int | None = None
        self._widget_texts: dict[str, str] | None = None

    @property
    def is_finished(self) -> bool:
        return self.replied and self.idle

    def take(self, message: Message) -> None:
        """Take in a message whose parent is this cell."""
        self._take_all(self._widgets.filter(message))

    def _complete_widgets(self) -> None:
        self._take_all(self._widgets.release())
        self.output.update_widgets(self._widget_texts)

    def _take_all(self, messages: list[Message]) -> None:
        for message in messages:
            try:
                self._fold(message)
            except WireError:
                self.output.note_loss()
            if message.truncated:
                self.output.note_loss()

    def _fold(self, message: Message) -> None:
        match message.type:
            case "stream":
                stream = decode(message.content, _Stream)
                self.output.write(stream.name, stream.text)
            case "display_data" | "execute_result" | "update_display_data":
                display = decode(message.content, _Display)
                if message.type == "update_display_data":
                    self.output.update(display.data, display.transient.display_id, display.metadata)
                else:
                    is_value = message.type == "execute_result"
                    self.output.display(display.data, display.transient.display_id, display.metadata, is_value)
            case "clear_output":
                self.output.clear(decode(message.content, _Content).wait)
            case "execute_input":
                self.started = True
                self.execution_count = decode(message.content, _Content).execution_count
            case "status":
                self.idle = decode(message.content, _Content).execution_state == "idle"
            case "error":
                self._shown_error = self._to_error(decode(message.content, _Content))
            case "execute_reply":
                self._take_reply(decode(message.content, _Content))

    def _take_reply(self, reply: _Content) -> None:
        self.replied = True
        self._widget_texts = reply.firecell_widgets
        if 0 < (reply.firecell_line or 0) <= MAX_CODE_CHARS:
            self._error_line = reply.firecell_line
        if reply.status != "ok":
            self.error = self._to_error(reply)
        for payload in reply.payload:
            # This is how the answer to `len?` comes.
            if payload.source == "page":
                self.output.display(payload.data, None)

    def failure(self) -> CellError | None:
        """Return the cell's error. When a repr or a figure fails, only iopub has it, and the reply may even say ok."""
        error = self.error
        if error is None or error.name == "NoneType" or not error.traceback:
            error = self._shown_error or error
        is_clean_exit = error and error.name == "SystemExit" and error.message in ("", "0", "None")
        return None if is_clean_exit or error is None else replace(error, line=self._error_line)

    def _to_error(self, content: _Content) -> CellError:
        texts = [without_colour(text) for text in (content.ename, content.evalue, "\n".join(content.traceback))]
        if max(map(len, texts)) > _MAX_ERROR_CHARS:
            self.output.note_loss()
        name, message, traceback = (cap_text(text, _MAX_ERROR_CHARS) for text in texts)
        return CellError(name=name, message=message, traceback=traceback)
