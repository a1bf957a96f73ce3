"""The visible text of an HTML fragment."""

import contextlib
import re
from html.parser import HTMLParser

_UNSEEN = ("script", "style", "template")
_ON_THEIR_OWN_LINE = re.compile("br|div|h[1-6]|li|p|pre|table|tr")
# Python's parser is slow on some malformed input.
_MAX_PARSED_CHARS = 100_000


class _TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden_by: str | None = None

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden_by = self._hidden_by or (tag if tag in _UNSEEN else None)
        self.pieces.append("\n" if _ON_THEIR_OWN_LINE.fullmatch(tag) else " | " if tag in ("td", "th") else "")

    def handle_endtag(self, tag: str) -> None:
        self._hidden_by = None if tag == self._hidden_by else self._hidden_by
        self.pieces.append("\n" if _ON_THEIR_OWN_LINE.fullmatch(tag) else "")

    def handle_data(self, data: str) -> None:
        if not self._hidden_by:
            self.pieces.append(data.replace("\n", " "))


def html_to_text(html: str) -> tuple[str, int]:
    """Return the visible text, and how many characters of the source were not read."""
    reader = _TextExtractor()
    with contextlib.suppress(AssertionError, ValueError):
        reader.feed(html[:_MAX_PARSED_CHARS])
        # Text is held back while it could be the start of a character reference.
        reader.feed("<i>")
        lines = (" ".join(line.split()) for line in "".join(reader.pieces).split("\n"))
        return "\n".join(filter(None, lines)), max(0, len(html) - _MAX_PARSED_CHARS)
    return html, 0
