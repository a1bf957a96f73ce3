"""Read HTML as tables of text, and the words around them."""

import contextlib
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

MAX_HTML_CHARS = 2_000_000
_MAX_CELLS = 200_000
# Some releases of Python's parser read malformed input again for each tag that follows it.
_MAX_TAG_STARTS_IN_A_TAG = 200
# The paragraph is that of a table's shape, which is there only if it is cut.
_TABLE_PARTS = ("table", "thead", "tbody", "tr", "td", "th", "p")
_LAYOUT = ("rowspan", "colspan", "halign", "valign")


@dataclass
class HtmlTable:
    """A table's texts. A cell that spans rows or columns is repeated in each."""

    head: list[list[str]] = field(default_factory=list)
    body: list[list[str]] = field(default_factory=list)


@dataclass
class HtmlPage:
    """The content of an HTML output.

    `markup` has the tags, but for those that only lay a table out, scripts, style sheets and oddly spaced cells.
    """

    grids: list[HtmlTable] = field(default_factory=list)
    words: str = ""
    markup: list[str] = field(default_factory=list)


def read_html(html: str) -> HtmlPage | None:
    """Parse HTML, or return None if it is too large or too malformed."""
    if len(html) > MAX_HTML_CHARS or any(part.count("<") > _MAX_TAG_STARTS_IN_A_TAG for part in html.split(">")):
        return None
    reader = _PageParser()
    with contextlib.suppress(AssertionError, ValueError):
        # The last tags end what is still open, and release text that could be the start of a character reference.
        reader.feed(f"{html}<i></table>")
        reader.page.words = " ".join("".join(reader.words).split())
        return None if reader.rawdata else reader.page
    return None


class _PageParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.page = HtmlPage()
        self.words: list[str] = []
        self._hidden_by: str | None = None
        self._depth = 0
        self._in_head = False
        self._row: list[str] | None = None
        self._cell: list[str] | None = None
        self._spans = (1, 1)
        # By column: the text of a cell above, and how many more rows it covers.
        self._hanging: dict[int, tuple[str, int]] = {}
        self._room = _MAX_CELLS

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        told = [f' {name}="{value or ""}"' for name, value in sorted(attrs, key=str) if name not in _LAYOUT]
        if told or tag not in _TABLE_PARTS:
            self.page.markup.append(f"<{tag}{''.join(told)}>")
        if tag in ("script", "style"):
            self._hidden_by = tag
        elif tag == "table":
            self._depth += 1
            if self._depth == 1:
                self.page.grids.append(HtmlTable())
                self._hanging, self._in_head = {}, False
        elif self._depth == 1 and tag in ("thead", "tbody", "tr"):
            self._end_row()
            self._in_head = self._in_head if tag == "tr" else tag == "thead"
        elif self._depth == 1 and tag in ("td", "th"):
            self._end_cell()
            self._row, self._cell = self._row or [], []
            self._spans = (_span(dict(attrs).get("rowspan")), _span(dict(attrs).get("colspan")))
        elif tag in ("br", "p", "div", "li", "td", "th"):
            self.handle_data(" ")

    def handle_endtag(self, tag: str) -> None:
        if tag == self._hidden_by:
            self._hidden_by = None
        elif self._depth == 1 and tag in ("td", "th"):
            self._end_cell()
        elif self._depth == 1 and tag in ("tr", "thead", "table"):
            self._end_row()
            self._in_head &= tag == "tr"
        if tag == "table":
            self._depth = max(0, self._depth - 1)

    def handle_data(self, data: str) -> None:
        if self._hidden_by:
            self.page.markup += [line.strip() for line in data.splitlines() if line.strip()]
        else:
            (self.words if self._cell is None else self._cell).append(data)

    def _end_cell(self) -> None:
        if self._cell is not None and self._row is not None:
            text, (rows, columns) = " ".join("".join(self._cell).split()), self._spans
            if (written := "".join(self._cell)) != text:
                self.page.markup.append(re.sub(r"\s", "·", written))
            self._cell = None
            for _ in range(columns):
                self._fill_from_above(self._row)
                self._place(self._row, text, rows)

    def _end_row(self) -> None:
        self._end_cell()
        if self._row is not None:
            self._fill_from_above(self._row)
            grid = self.page.grids[-1]
            (grid.head if self._in_head else grid.body).append(self._row)
            self._row = None

    def _fill_from_above(self, row: list[str]) -> None:
        while hanging := self._hanging.pop(len(row), None):
            self._place(row, *hanging)

    def _place(self, row: list[str], text: str, rows: int) -> None:
        # By length too, or one long text that spans many cells would be compared once for each.
        self._room -= 1 + len(text) // 100
        if self._room < 0:
            raise ValueError("too many cells")
        if rows > 1:
            self._hanging[len(row)] = (text, rows - 1)
        row.append(text)


def _span(text: str | None) -> int:
    return max(1, int(text)) if text and text.isdecimal() and len(text) < 10 else 1
