"""An executed notebook's cells, for the report. HTML outputs are redrawn from their text and never passed through."""

import base64
import itertools
import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from firecell._eval.compare.findings import clipped
from firecell._eval.compare.html_parser import HtmlTable, read_html
from firecell._eval.compare.pictures import PICTURE_TYPES
from firecell._eval.reports.chart_previews import previews_of
from firecell._eval.reports.elements import add, cut_middle
from firecell._eval.results import CellResult, Difference, DiffSide, ExecutedCell
from firecell._sources.notebooks import Json
from firecell_guest._wire import CHART_MIME

_MAX_TEXT_CHARS = 10_000
_MAX_ROWS = 30
_MAX_COLUMNS = 30
_MAX_VALUE_CHARS = 200
_ELEMENT_BYTES = 40
_HEADING = re.compile(r"\s*#{1,6} +(.*)\n?")
_LABELS = {"failed": "failed", "allowed_error": "error allowed", "skipped": "skipped", "not_run": "did not run"}
_CAPTIONS = ("Stored", "New", "Where they differ")
# Drawing one takes as long as some megabytes of the page.
_PREVIEW_BYTES = 2**19


class CellRenderer:
    def __init__(self, section: Element, budget_bytes: int, anchor: str) -> None:
        """Each cell's id is `anchor`, a dash and its number."""
        self._anchor = anchor
        self._section = section
        self._budget_bytes = budget_bytes

    def render(self, cells: list[ExecutedCell]) -> None:
        """Add the cells to the section. Those that failed get room first."""
        places = sorted(range(len(cells)), key=lambda place: not _has_failed(cells[place]))
        rendered = {}
        for place in places:
            if self._budget_bytes > 0 and cells[place].source.strip():
                rendered[place] = self._cell(place + 1, cells[place])
        self._section.extend(rendered[place] for place in sorted(rendered))
        if self._budget_bytes <= 0:
            add(self._section, "p", "The rest is only in the executed notebook.", class_="remark")

    def _cell(self, number: int, cell: ExecutedCell) -> Element:
        cell_result = cell.result
        box = Element(
            "div", {"class": f"cell {cell_result.status if cell_result else 'prose'}", "id": f"{self._anchor}-{number}"}
        )
        self._add(box, "div", str(number), "number")
        content = self._add(box, "div", "", "content")
        if cell_result is None:
            heading = _HEADING.match(cell.source) if cell.cell_type == "markdown" else None
            if heading:
                self._add(content, "h3", heading[1])
            self._add(content, "p", cell.source[heading.end() if heading else 0 :].strip())
            return box
        marks = {
            "set-up": cell_result.setup,
            "grading": cell_result.grading,
            "from an earlier run": cell_result.from_earlier_run,
        }
        if label := " · ".join(filter(None, [*filter(marks.get, marks), _LABELS.get(cell_result.status)])):
            self._add(content, "div", label, "label")
        self._add(content, "pre", cell.source.rstrip(), "source")
        self._findings(content, cell_result)
        shown = content
        if cell_result.differences and cell.outputs:
            shown = self._add(content, "details", "", "whole")
            self._add(shown, "summary", "All of the new output")
        for output in cell.outputs:
            if self._budget_bytes > 0:
                self._output(shown, output)
        return box

    def _findings(self, parent: Element, cell_result: CellResult) -> None:
        if cell_result.message and not cell_result.differences:
            self._add(parent, "p", cell_result.message, "problem")
        for difference in cell_result.differences:
            self._difference(parent, difference)
        if cell_result.unchecked:
            self._add(parent, "p", f"It could not be compared: {cell_result.unchecked}.", "problem")
        for what in cell_result.not_compared:
            self._add(parent, "p", f"Not compared: {what}.", "remark")

    def _difference(self, parent: Element, difference: Difference) -> None:
        self._add(parent, "p", difference.summary, "problem")
        sides = difference.sides
        if sides and self._budget_bytes > 0 and (previews := previews_of([side.bundle for side in sides])):
            self._budget_bytes -= _PREVIEW_BYTES
            sides = [DiffSide(bundle=preview) for preview in previews]
            self._add(parent, "p", "These are sketches of the charts' data.", "words")
        if sides := sides if any(map(_is_drawing, sides)) else []:
            columns = self._add(parent, "div", "", "sides")
            for caption, side in zip(_CAPTIONS, sides, strict=False):
                self._side(self._add(columns, "div", "", "side"), caption, side)
        if difference.lines and not any(side.rows for side in sides):
            self._lines(parent, difference.lines)

    def _side(self, parent: Element, caption: str, side: DiffSide) -> None:
        self._add(parent, "div", caption, "caption")
        if side.rows:
            self._table(parent, HtmlTable(side.rows[:1], side.rows[1:]), side.marks)
        elif not self._picture(parent, side.bundle):
            self._display(parent, side.bundle)

    def _lines(self, parent: Element, lines: list[str]) -> None:
        """Draw a diff, with each run of changed lines beside the run that it replaces."""
        columns = self._add(parent, "div", "", "diff")
        for caption in _CAPTIONS[:2]:
            self._add(columns, "div", caption, "caption")
        for is_changed, group in itertools.groupby(lines, lambda line: line[:1] in ("-", "+")):
            run = [line if line[:1] in "-+ " else " …" for line in group]
            halves = ([line[1:] for line in run if line[:1] != other] for other in "+-")
            for pair in itertools.zip_longest(*halves):
                for text, css_class in zip(pair, ("stored", "new"), strict=True):
                    self._add(columns, "pre", text or "", css_class if is_changed and text is not None else "same")

    def _output(self, parent: Element, output: Json) -> None:
        if output["output_type"] == "stream":
            self._add(parent, "pre", output["text"].rstrip(), "stderr" if output["name"] == "stderr" else "output")
        elif output["output_type"] == "error":
            self._add(parent, "pre", "\n".join(output["traceback"]).lstrip("-\n"), "stderr")
        elif not self._picture(parent, output["data"]):
            self._display(parent, output["data"])

    def _display(self, parent: Element, data: Json) -> None:
        page = read_html(data["text/html"]) if "text/html" in data else None
        if page and (page.grids or page.words):
            for grid in page.grids:
                if self._budget_bytes > 0:
                    self._table(parent, grid)
            self._add(parent, "p", page.words, "words")
        elif "application/json" in data:
            self._add(parent, "pre", str(data["application/json"]), "output")
        else:
            text = next((data[mime] for mime in ("text/markdown", "text/latex", "text/plain") if mime in data), "")
            self._add(parent, "pre", text, "output")
            if page or CHART_MIME in data:
                self._add(parent, "p", "Open the executed notebook to see this output.", "words")

    def _table(self, parent: Element, grid: HtmlTable, marks: Sequence[tuple[int, int]] = ()) -> None:
        """Draw a table. A mark is a row, counted from 1, and a place in it."""
        table = self._add(self._add(parent, "div", "", "table"), "table")
        for tag, rows in (("th", grid.head), ("td", grid.body)):
            for number, values in enumerate(rows[:_MAX_ROWS], 1):
                row = self._add(table, "tr")
                for place, value in enumerate(values[:_MAX_COLUMNS]):
                    is_marked = tag == "td" and (number, place) in marks
                    self._add(row, tag, clipped(value, _MAX_VALUE_CHARS), "marked" if is_marked else "")
        if len(grid.body) > _MAX_ROWS or any(len(values) > _MAX_COLUMNS for values in grid.body):
            self._add(parent, "p", f"At most {_MAX_ROWS} rows and {_MAX_COLUMNS} columns are shown.", "words")

    def _picture(self, parent: Element, bundle: Json) -> bool:
        """Draw a bundle's picture, if any. An SVG too goes in an <img>, where it can run and load nothing."""
        if not (mime := next((mime for mime in PICTURE_TYPES if mime in bundle), None)):
            return False
        if len(bundle[mime]) > self._budget_bytes:
            self._add(parent, "p", "This picture is too large for the report.", "words")
            return True
        if mime == "image/svg+xml":
            encoded = base64.b64encode(bundle[mime].encode(errors="replace")).decode()
        else:
            encoded = re.sub("[^A-Za-z0-9+/=]", "", bundle[mime])
        self._budget_bytes -= len(encoded)
        add(self._add(parent, "figure"), "img", src=f"data:{mime};base64,{encoded}", alt="A picture from the cell")
        return True

    def _add(self, parent: Element, tag: str, text: str = "", css_class: str = "") -> Element:
        text = cut_middle(text, _MAX_TEXT_CHARS)
        self._budget_bytes -= len(text) + _ELEMENT_BYTES
        return add(parent, tag, text, **({"class_": css_class} if css_class else {}))


def _is_drawing(side: DiffSide) -> bool:
    """Return whether a side is a table or a picture. Text is better shown by its lines that differ."""
    return bool(side.rows or side.bundle.keys() & set(PICTURE_TYPES) or "<table" in side.bundle.get("text/html", ""))


def _has_failed(cell: ExecutedCell) -> bool:
    return cell.result is not None and (cell.result.status == "failed" or bool(cell.result.unchecked))
