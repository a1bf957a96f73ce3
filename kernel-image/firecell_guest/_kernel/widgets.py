"""The last state of the widgets that a cell displayed, as text. A display has only the text of their first."""

import contextlib
import html
import sys
from collections import deque
from typing import Any

from firecell_guest._results.quiet import quietly
from firecell_guest._wire import WIDGET_MIME

# The host keeps only the first and the last of a cell's results.
_FIRST, _LAST = 100, 1000
_MAX_CHARS = 500


class ShownWidgets:
    def __init__(self) -> None:
        self._first: list[tuple[str, Any]] = []
        self._last: deque[tuple[str, Any]] = deque(maxlen=_LAST)

    def note(self, bundle: Any) -> None:
        """Remember the widget that a display shows, if it shows one."""
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            model_id = bundle[WIDGET_MIME]["model_id"]
            widget = sys.modules["ipywidgets.widgets.widget"]._instances[model_id]
            (self._first if len(self._first) < _FIRST else self._last).append((model_id, widget))

    def take_texts(self) -> dict[str, str]:
        """Describe the widgets by their ids, and forget them. A closed one shows nothing, so its text is empty."""
        widgets = dict([*self._first, *self._last])
        self._first.clear()
        self._last.clear()
        texts = {}
        for model_id, widget in widgets.items():
            with contextlib.suppress(Exception, KeyboardInterrupt), quietly():
                text = "" if widget.comm is None else _describe(widget)
                texts[model_id] = text if len(text) <= _MAX_CHARS else text[:_MAX_CHARS] + "…"
        return texts


def _describe(widget: Any) -> str:
    if type(widget).__name__ != "TqdmHBox":
        return repr(widget)
    # An open bar is ahead of its widget, which it updates only now and then. A closed one may be gone.
    with contextlib.suppress(AttributeError, ReferenceError):
        if not widget.pbar.disable:
            return repr(widget)
    left, bar, right = widget.children
    words = html.unescape(f"{left.value} {right.value}").split()
    return " ".join(words) + (" (stopped early)" if bar.bar_style == "danger" else "")


SHOWN_WIDGETS = ShownWidgets()
