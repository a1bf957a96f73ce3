"""A stretch of output that a client does not get, declared once under each cell that it touches."""

from collections import deque

from firecell._core.envelopes import Envelope, notice

_REMEMBERED_CELLS = 64


class Cut:
    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._declared_under: deque[int] = deque(maxlen=_REMEMBERED_CELLS)

    @property
    def is_on(self) -> bool:
        return bool(self._declared_under)

    def swallow(self, envelope: Envelope) -> Envelope | None:
        """A notice, if this is the first that its cell loses."""
        if (cell := hash(envelope.parent_header)) in self._declared_under:
            return None
        self._declared_under.append(cell)
        return notice(envelope, self._reason)

    def end(self) -> None:
        self._declared_under.clear()
