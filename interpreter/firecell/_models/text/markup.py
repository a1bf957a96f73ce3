"""The visible text of an HTML fragment, with its tables as Markdown."""

import contextlib
import re
from html.parser import HTMLParser
from typing import NamedTuple

from firecell._models.text.tables import markdown_row, markdown_rule

_UNSEEN = ("script", "style", "template")
_ON_THEIR_OWN_LINE = re.compile(
    "article|aside|blockquote|br|(fig)?caption|d[dlt]|details|div|figure|footer|h[1-6r]|header|li|[ou]l|option|p|pre"
    "|section|summary|table|tr"
)
# Without these, 10<sup>3</sup> would read as 103, and a price that is struck out as the price.
_MARKS = {"sup": ("^(", ")"), "sub": ("_(", ")"), **dict.fromkeys(("s", "del", "strike"), ("~~", "~~"))}
# It stands for a space of preformatted text while other spaces are collapsed.
_KEPT_SPACE = "\0"
# Python's parser is slow on some malformed input.
_MAX_PARSED_CHARS = 100_000
_MAX_PARSED_CHARS_IN_ALL = 2_000_000
# Spans and padding let a few tags ask for a huge grid. Past this, cells are no longer lined up.
_MAX_ADDED_CHARS = 200_000
_CELL_CHARS = 3
_SPAN = re.compile(r"\s*(\d{1,4})")

_Attributes = list[tuple[str, str | None]]


class _Cell(NamedTuple):
    pieces: list[str]
    is_heading: bool
    columns: int
    rows: int


class _TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden_by: str | None = None
        self._is_preformatted = False
        # A table inside another is part of the text of its cell.
        self._depth = 0
        self._rows: list[list[_Cell]] = []
        self._cell: _Cell | None = None
        self._spare_chars = _MAX_ADDED_CHARS

    def handle_starttag(self, tag: str, attrs: _Attributes) -> None:
        self._hidden_by = self._hidden_by or (tag if tag in _UNSEEN else None)
        self._depth += tag == "table"
        self._is_preformatted |= tag == "pre"
        if self._depth <= 1 and tag == "tr":
            self._rows.append([])
            self._cell = None
        elif self._depth <= 1 and tag in ("td", "th"):
            self._cell = _Cell([], tag == "th", _span(attrs, "colspan"), _span(attrs, "rowspan"))
            self._rows = self._rows or [[]]
            self._rows[-1].append(self._cell)
        elif tag == "img":
            self.handle_data(f" [image: {words}] " if (words := dict(attrs).get("alt")) else " [image] ")
        elif tag in _MARKS:
            self.handle_data(_MARKS[tag][0])
        elif _ON_THEIR_OWN_LINE.fullmatch(tag) or tag in ("td", "th"):
            self._add("\n")

    def handle_endtag(self, tag: str) -> None:
        self._hidden_by = None if tag == self._hidden_by else self._hidden_by
        if self._depth <= 1 and tag == "table":
            self.end_table()
        elif self._depth <= 1 and tag in ("td", "th", "tr"):
            self._cell = None
        self._depth = max(0, self._depth - (tag == "table"))
        self._is_preformatted &= tag != "pre"
        if tag in _MARKS:
            self.handle_data(_MARKS[tag][1])
        elif _ON_THEIR_OWN_LINE.fullmatch(tag):
            self._add("\n")

    def handle_data(self, data: str) -> None:
        if not self._hidden_by:
            self._add(data.replace(" ", _KEPT_SPACE) if self._is_preformatted else data.replace("\n", " "))

    def end_table(self) -> None:
        rows = [row for row in self._rows if row]
        self._rows, self._cell = [], None
        grid = self._lined_up(rows)
        width = max(map(len, grid), default=0)
        lines = [
            markdown_row(row + [""] * (width - len(row)) if self._spend(width - len(row)) else row) for row in grid
        ]
        if headings := next((place for place, row in enumerate(rows) if not _is_heading(row)), min(len(rows), 1)):
            lines.insert(headings, markdown_rule(width))
        self.pieces.append("\n" + "\n".join(lines) + "\n")

    def _add(self, text: str) -> None:
        (self._cell.pieces if self._cell else self.pieces).append(text)

    def _lined_up(self, rows: list[list[_Cell]]) -> list[list[str]]:
        """Give each cell its column. A label is repeated wherever it spans, and any other value only downwards."""
        grid: list[dict[int, str]] = [{} for _ in rows]
        for number, row in enumerate(rows):
            place = 0
            for cell in row:
                while place in grid[number]:
                    place += 1
                text = " ".join("".join(cell.pieces).split()).replace("\\", "\\\\").replace("|", "\\|")
                grid[number][place] = text
                height = min(cell.rows, len(rows) - number)
                if self._spend(height * cell.columns - 1, len(text)):
                    for line in grid[number : number + height]:
                        for shift in range(cell.columns):
                            line.setdefault(place + shift, text if cell.is_heading or not shift else "")
        return [
            [line.get(place, "") for place in range(max(line) + 1)]
            if self._spend(max(line) + 1 - len(line))
            else [line[place] for place in sorted(line)]
            for line in grid
        ]

    def _spend(self, cells: int, chars: int = 0) -> bool:
        self._spare_chars -= cells * (chars + _CELL_CHARS)
        return self._spare_chars >= 0


def _span(attributes: _Attributes, name: str) -> int:
    found = _SPAN.match(dict(attributes).get(name) or "")
    return max(1, int(found[1])) if found else 1


def _is_heading(row: list[_Cell]) -> bool:
    return all(cell.is_heading or not "".join(cell.pieces).strip() for cell in row)


def html_to_text(html: str, count: int = 1) -> tuple[str, int]:
    """Return the visible text of one of a cell's `count` fragments, and how many of its characters were not read."""
    most = min(_MAX_PARSED_CHARS, _MAX_PARSED_CHARS_IN_ALL // count)
    reader = _TextExtractor()
    with contextlib.suppress(AssertionError, ValueError):
        reader.feed(html[:most])
        # Text is held back while it could be the start of a character reference.
        reader.feed("<i>")
        reader.end_table()
        lines = (" ".join(line.split()) for line in "".join(reader.pieces).split("\n"))
        text = "\n".join(filter(None, (line.replace(_KEPT_SPACE, " ").rstrip() for line in lines)))
        return text, max(0, len(html) - most)
    return html, 0
