"""Keep `clear_output` inside one of ipywidgets' `Output` widgets from clearing the rest of its cell, with no I/O."""

import contextlib

from msgspec import Struct, field

from firecell._agent.messages import Message
from firecell._agent.streams import decode
from firecell_guest._wire import WireError

_OUTPUT = ("stream", "display_data", "update_display_data", "execute_result", "clear_output")
_MAX_WIDGETS = 256
_MAX_HELD_BYTES = 16 * 2**20
_BYTES_PER_MESSAGE = 1024


class _State(Struct):
    msg_id: str | None = None


class _Data(Struct):
    state: _State = field(default_factory=_State)


class _CommMessage(Struct):
    comm_id: str
    data: _Data


class OutputWidgets:
    """Filters a cell's messages. A widget's output passes until it is cleared, and then waits for other output."""

    def __init__(self) -> None:
        # By the hashes of their ids, which can be of any length. The innermost is last.
        self._capturing: list[int] = []
        self._held: dict[int, list[Message]] = {}
        self._held_bytes = 0

    def filter(self, message: Message) -> list[Message]:
        """Take in a message of the cell's, and return those that the cell's output gets now."""
        if message.type == "comm_msg" and b'"msg_id"' in message.content:
            self._follow(message.content)
        widget = self._capturing[-1] if self._capturing else None
        if message.type not in _OUTPUT:
            return [message]
        if widget is not None and message.type == "clear_output":
            self._held_bytes -= sum(map(_size, self._held.get(widget, ())))
            self._held[widget] = []
        elif widget in self._held and message.type != "execute_result":
            self._held[widget].append(message._replace(parts=(), buffers=()))
            self._held_bytes += _size(message)
        else:
            return [*self.release(), message]
        return self.release() if self._held_bytes > _MAX_HELD_BYTES or len(self._held) > _MAX_WIDGETS else []

    def release(self) -> list[Message]:
        held, self._held, self._held_bytes = self._held, {}, 0
        return [message for messages in held.values() for message in messages]

    def _follow(self, content: bytes) -> None:
        """Track which widgets capture output. One does from when its state names a request until it names none."""
        with contextlib.suppress(WireError):
            update = decode(content, _CommMessage)
            if (request_id := update.data.state.msg_id) is not None:
                others = [one for one in self._capturing[-_MAX_WIDGETS:] if one != hash(update.comm_id)]
                self._capturing = [*others, hash(update.comm_id)] if request_id else others


def _size(message: Message) -> int:
    return len(message.content) + _BYTES_PER_MESSAGE
