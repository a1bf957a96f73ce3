"""Bound the output for one client, who may be slow or away and must hold up nothing. There is no I/O here."""

from collections import deque

import msgspec

from firecell._messaging.envelopes import COMMS, DISPLAYS, Envelope, StreamContent, notice

_REMEMBERED_CELLS = 64


class OutputCut:
    """A stretch of output that a client does not get. Each cell that it touches gets one notice."""

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._notified_cells: deque[int] = deque(maxlen=_REMEMBERED_CELLS)

    @property
    def is_on(self) -> bool:
        return bool(self._notified_cells)

    def drop(self, envelope: Envelope) -> Envelope | None:
        """Drop a message. Return a notice in its place if it is the first that its cell loses."""
        if (cell := hash(envelope.parent_header)) in self._notified_cells:
            return None
        self._notified_cells.append(cell)
        return notice(envelope, self._reason)

    def end(self) -> None:
        self._notified_cells.clear()


TEXT_BYTES_PER_S = 10**6
DISPLAYS_PER_S = 1000
BURST_S = 3.0

_TOO_FAST = (
    f"output is cut here, because it came faster than {TEXT_BYTES_PER_S // 10**6} MB of text "
    f"or {DISPLAYS_PER_S:,} displays a second; write it to a file instead"
)


class Throttle:
    """A rate limit that keeps a flood of output from freezing a browser.

    Jupyter's server has one only for its own kernels. Each output spends the time that it is worth, and up to BURST_S
    can be saved.
    """

    def __init__(self) -> None:
        self._saved_s = BURST_S
        self._counted_at = 0.0
        self._cut = OutputCut(_TOO_FAST)

    def admit(self, envelope: Envelope, now: float) -> Envelope | None:
        """Return the message, a notice in its place, or nothing."""
        self._saved_s = min(BURST_S, self._saved_s + now - self._counted_at)
        self._counted_at = now
        if envelope.type == "execute_input":
            self._saved_s = BURST_S
            self._cut.end()
        if envelope.type == "stream":
            cost_s = len(envelope.content) / TEXT_BYTES_PER_S
        elif envelope.type in DISPLAYS and envelope.type != "execute_result":
            cost_s = 1 / DISPLAYS_PER_S
        elif envelope.type == "clear_output":
            # In a flood it would erase the notice.
            cost_s = 0.0
        else:
            return envelope
        self._saved_s -= cost_s
        # A cut lasts until the flood itself slows down. Otherwise an endless one would still fill the page.
        if self._saved_s < (1.0 if self._cut.is_on else 0.0):
            self._saved_s = max(0.0, self._saved_s)
            return self._cut.drop(envelope)
        self._cut.end()
        return envelope


MAX_OUTPUT_BYTES = 32 * 2**20
MAX_BYTES = MAX_OUTPUT_BYTES + 18 * 2**20

_OVERHEAD_BYTES = 512
_MAX_MERGED_BYTES = 2**16
_OUTPUT = {"stream", "clear_output", *COMMS, *DISPLAYS}
_FELL_BEHIND = "output is cut here, because this client fell behind or was away"


class Backlog:
    """The messages that wait for a client. Output is dropped first, so that those which end a cell still fit."""

    def __init__(self, max_output_bytes: int = MAX_OUTPUT_BYTES, max_bytes: int = MAX_BYTES) -> None:
        self.size = 0
        self._max_output_bytes = max_output_bytes
        self._max_bytes = max_bytes
        self._waiting: deque[Envelope] = deque()
        self._cut = OutputCut(_FELL_BEHIND)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, envelope: Envelope) -> bool:
        """Queue a message. Return False if not even dropping output makes room."""
        if envelope.type in _OUTPUT:
            # A cut lasts until half is free, or a slow reader would get a notice between every two lines.
            room = self._max_output_bytes // (2 if self._cut.is_on else 1)
            if not self._waiting or self.size + _weight(envelope) <= room:
                self._cut.end()
            elif notice := self._cut.drop(envelope):
                envelope = notice
            else:
                return True
        if self.size + _weight(envelope) > self._max_bytes:
            return False
        self._waiting.append(envelope)
        self.size += _weight(envelope)
        return True

    def take(self) -> Envelope:
        envelope = self._waiting.popleft()
        self.size -= _weight(envelope)
        return envelope

    def take_merged(self) -> Envelope:
        """Take the next message, joining the pieces of a stream that wait in a row."""
        first = self.take()
        if not (self._waiting and (stream := _short_stream(first))):
            return first
        texts, room = [stream.text], _MAX_MERGED_BYTES
        while room > 0 and self._waiting and self._waiting[0].parent_header == first.parent_header:
            following = _short_stream(self._waiting[0])
            if not following or following.name != stream.name:
                break
            texts.append(following.text)
            room -= len(self.take().content)
        return first._replace(content=msgspec.json.encode(StreamContent(stream.name, "".join(texts))))

    def clear(self) -> None:
        self._waiting.clear()
        self.size = 0


def _weight(envelope: Envelope) -> int:
    return envelope.size + _OVERHEAD_BYTES + 64 * len(envelope.buffers)


def _short_stream(envelope: Envelope) -> StreamContent | None:
    if envelope.type != "stream" or len(envelope.content) > _MAX_MERGED_BYTES:
        return None
    try:
        return msgspec.json.decode(envelope.content, type=StreamContent)
    except msgspec.DecodeError:
        return None
