"""What a kernel has said about one cell, with no I/O."""

import uuid
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, field

from firecell._core.capped import cap_text
from firecell._core.door import decode
from firecell._core.messages import Message
from firecell._core.output import Output
from firecell._core.results import without_colour
from firecell._models.executions import CellError, Event, StreamName
from firecell_guest._wire import WireError

_MAX_ERROR_CHARS = 100_000


class _Stream(Struct):
    name: StreamName
    text: str


class _Transient(Struct):
    display_id: str | None = None


class _Display(Struct):
    data: dict[str, Any]
    transient: _Transient = field(default_factory=_Transient)


class _Payload(Struct):
    source: str = ""
    data: dict[str, Any] = {}


class _Content(Struct):
    """The fields that matter of every other kind of message."""

    execution_state: str = ""
    execution_count: int | None = None
    wait: bool = False
    status: Literal["ok", "error", "aborted"] = "ok"
    ename: str = "Error"
    evalue: str = ""
    traceback: list[str] = []
    payload: list[_Payload] = []


class Cell:
    def __init__(self, emit: Callable[[Event, int], None]) -> None:
        self.id = uuid.uuid4().hex
        self.output = Output(emit)
        self.execution_count: int | None = None
        self.started = False
        self.replied = False
        self.idle = False
        self.asked_to_exit = False
        self.error: CellError | None = None
        self._shown_error: CellError | None = None

    def take(self, message: Message) -> None:
        """Take in a message whose parent is this cell."""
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
                show = self.output.update if message.type == "update_display_data" else self.output.display
                show(display.data, display.transient.display_id, len(message.content))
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
                self._take_reply(decode(message.content, _Content), len(message.content))

    def _take_reply(self, reply: _Content, size: int) -> None:
        self.replied = True
        if reply.status != "ok":
            self.error = self._to_error(reply)
        for payload in reply.payload:
            self.asked_to_exit |= payload.source == "ask_exit"
            # This is how the answer to `len?` comes.
            if payload.source == "page":
                self.output.display(payload.data, None, size)

    def failure(self) -> CellError | None:
        """The reply says whether the cell failed. When a repr raises, only the error on iopub says how."""
        if self.error is None or (self.error.name != "NoneType" and self.error.traceback):
            return self.error
        return self._shown_error or self.error

    def _to_error(self, content: _Content) -> CellError:
        texts = [without_colour(text) for text in (content.ename, content.evalue, "\n".join(content.traceback))]
        if max(map(len, texts)) > _MAX_ERROR_CHARS:
            self.output.note_loss()
        name, message, traceback = (cap_text(text, _MAX_ERROR_CHARS) for text in texts)
        return CellError(name=name, message=message, traceback=traceback)
