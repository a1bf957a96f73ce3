"""Keep a flood of output from freezing a browser. Jupyter's server does this only for its own kernels."""

from firecell._core.cut import Cut
from firecell._core.envelopes import DISPLAYS, Envelope

TEXT_BYTES_PER_S = 10**6
DISPLAYS_PER_S = 1000
BURST_S = 3.0

_TOO_FAST = (
    f"output is cut here, because it came faster than {TEXT_BYTES_PER_S // 10**6} MB of text "
    f"or {DISPLAYS_PER_S:,} displays a second; write it to a file instead"
)


class Throttle:
    """Each output spends the time that it is worth, and up to BURST_S can be saved."""

    def __init__(self) -> None:
        self._saved_s = BURST_S
        self._counted_at = 0.0
        self._cut = Cut(_TOO_FAST)

    def admit(self, envelope: Envelope, now: float) -> Envelope | None:
        """The message, a notice in its place, or nothing."""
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
            return self._cut.swallow(envelope)
        self._cut.end()
        return envelope
