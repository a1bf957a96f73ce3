"""Keep a flood of output from freezing a browser. Jupyter's server does this only for its own kernels."""

from firecell._core.envelopes import DISPLAYS, Envelope, notice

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
        self._is_cutting = False

    def admit(self, envelope: Envelope, now: float) -> Envelope | None:
        """The message, a notice in its place, or nothing."""
        self._saved_s = min(BURST_S, self._saved_s + now - self._counted_at)
        self._counted_at = now
        if envelope.type == "execute_input":
            self._saved_s, self._is_cutting = BURST_S, False
        if envelope.type == "stream":
            cost_s = len(envelope.content) / TEXT_BYTES_PER_S
        elif envelope.type in DISPLAYS and envelope.type != "execute_result":
            cost_s = 1 / DISPLAYS_PER_S
        else:
            return envelope
        if self._is_cutting:
            # Until the flood itself slows down. Otherwise an endless one would still fill the page.
            self._saved_s = max(0.0, self._saved_s - cost_s)
            self._is_cutting = self._saved_s < 1.0
            return None if self._is_cutting else envelope
        if cost_s > self._saved_s:
            self._saved_s, self._is_cutting = 0.0, True
            return notice(envelope, _TOO_FAST)
        self._saved_s -= cost_s
        return envelope
