"""Keep what background work writes between cells, for the next cell's Execution."""

import contextlib

from msgspec import Raw, Struct

from firecell._agent.messages import Message
from firecell._agent.streams import decode
from firecell._audit.masking import Masker
from firecell._kernels.results import without_colour
from firecell._util.capped import CappedText
from firecell_guest._wire import WireError

_MAX_CHARS = 20_000


class _Content(Struct):
    text: str = ""
    data: dict[str, Raw] = {}


class LateOutput:
    def __init__(self, masker: Masker | None = None) -> None:
        """`masker` is that of the cell which has just ended."""
        self._masker = masker
        self._text = CappedText(_MAX_CHARS)

    def take(self, message: Message) -> None:
        """Keep a message's text. Of a display, that is its `text/plain`."""
        with contextlib.suppress(WireError):
            content = decode(message.content, _Content)
            shown = content.data.get("text/plain")
            self._text.add(f"{decode(shown, str)}\n" if shown else content.text)

    def text(self) -> str:
        text = without_colour(self._text.text())
        return self._masker.within(text) if self._masker else text
