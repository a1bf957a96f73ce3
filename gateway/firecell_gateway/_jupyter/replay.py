"""What a client has been sent and has not yet confirmed, so that its next connection can repeat just that. No I/O."""

from collections import deque

from firecell._messaging.envelopes import Envelope

WINDOW_BYTES = 4 * 2**20
WINDOW_MESSAGES = 1024


class ReplayWindow:
    """The unconfirmed messages of a session. They are numbered from 1, across connections."""

    def __init__(self) -> None:
        self._confirmed = 0
        self._sent = 0
        self._kept: deque[Envelope] = deque()
        self._kept_bytes = 0

    @property
    def has_room(self) -> bool:
        return self._kept_bytes < WINDOW_BYTES and len(self._kept) < WINDOW_MESSAGES

    def add(self, envelope: Envelope) -> None:
        self._kept.append(envelope)
        self._kept_bytes += envelope.size

    def next_to_send(self) -> tuple[int, Envelope] | None:
        if self._sent - self._confirmed == len(self._kept):
            return None
        self._sent += 1
        return self._sent, self._kept[self._sent - self._confirmed - 1]

    def confirm(self, number: int) -> None:
        """Forget this message and all before it. A number that the client cannot have seen is ignored."""
        while self._confirmed < number <= self._sent:
            self._kept_bytes -= self._kept.popleft().size
            self._confirmed += 1

    def rewind(self) -> None:
        self._sent = self._confirmed
