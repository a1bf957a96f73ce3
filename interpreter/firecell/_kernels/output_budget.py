"""Enforce a sandbox's `output_mb`. What a cell writes past it reaches nobody, by any protocol."""

from msgspec import Struct

from firecell._agent.messages import Message
from firecell._agent.streams import decode
from firecell._messaging.envelopes import DISPLAYS, Envelope, host_message, notice_content
from firecell_guest._wire import WireError

_COUNTED = DISPLAYS | {"stream", "error", "comm_open", "comm_msg", "comm_close"}
# Metadata, content and buffers.
_FIRST_COUNTED_PART = 3


class _Stream(Struct):
    name: str
    text: str


class OutputBudget:
    def __init__(self, limit_mb: int | None) -> None:
        self._limit_mb = limit_mb
        self.renew()

    def renew(self) -> None:
        self.is_spent = False
        self._left_bytes = self._left_for_errors = (self._limit_mb or 0) * 2**20

    def admit(self, message: Message) -> list[Message]:
        """Return the message, or as much of it as fits and a notice, or nothing."""
        if self._limit_mb is None or message.type not in _COUNTED:
            return [message]
        size = sum(map(len, message.parts[_FIRST_COUNTED_PART:]))
        # Errors have as much again, so that a cell that was cut still shows how it failed.
        if message.type == "error" and self._left_for_errors > 0:
            self._left_for_errors -= size
            return [message]
        if self.is_spent:
            return []
        if size <= self._left_bytes:
            self._left_bytes -= size
            return [message]
        self.is_spent = True
        notice = notice_content(f"output is cut here, at the limit `output_mb` of {self._limit_mb:,} MiB")
        return [_as_stream(message, content) for content in (*self._start_of(message, size), notice)]

    def _start_of(self, message: Message, size: int) -> list[_Stream]:
        try:
            stream = decode(message.content, _Stream)
        except WireError:
            return []
        kept = _Stream(stream.name, stream.text[: len(stream.text) * self._left_bytes // size])
        return [kept] if message.type == "stream" and kept.text else []


def _as_stream(in_place_of: Message, content: object) -> Message:
    stream = host_message("", "iopub", "stream", Envelope.from_parts(in_place_of.parts).parent_header, content)
    return in_place_of._replace(type="stream", content=stream.content, truncated=True, buffers=(), parts=stream.parts)
