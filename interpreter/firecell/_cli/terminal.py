"""Show a cell's output to a person. Text from a sandbox never reaches the terminal as a control sequence."""

import errno
import json
import os
import re
import sys
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from firecell._errors import SandboxFailed
from firecell._kernels.results import without_colour
from firecell._models.executions import EndEvent, Event, Execution, Result, ResultEvent, TextEvent
from firecell._models.tables import Table, Value
from firecell._models.text.charts import chart_text
from firecell._models.text.fitting import format_value
from firecell._models.text.notices import limit_lines, network_lines
from firecell_guest._wire import WIDGET_MIME

_SHOWN_ROWS = 20
_CELL_WIDTH = 40
_PIPED_WIDTH = 160
_CHART_CHARS = 700
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_NUMERIC_TYPES = ("integer", "float", "decimal")


def printable(text: str) -> str:
    return _CONTROLS.sub("\ufffd", without_colour(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise the error. rich would exit with 1, which here means that a cell failed."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


class CellPrinter:
    def __init__(self) -> None:
        self._console = _Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, soft_wrap=False)
        self._line_is_open = False
        self._shown: set[int] = set()

    def follow(self, heading: str | None, events: Iterable[Event]) -> Execution:
        if heading:
            self._print(f"\n── {heading}", "bold")
        for event in events:
            if isinstance(event, TextEvent):
                print(printable(event.text), end="", file=getattr(sys, event.stream), flush=True)
                if event.stream == "stdout":
                    self._line_is_open = not event.text.endswith("\n")
            elif isinstance(event, ResultEvent) and WIDGET_MIME not in event.result.mime:
                self._show(event.result)
            elif isinstance(event, EndEvent):
                self._finish(event.execution)
                return event.execution
        raise SandboxFailed("the cell's output stopped before its end")

    def _show(self, result: Result) -> None:
        self._shown.add(hash(result.text))
        # An array or a summary reads better as its library prints it.
        if result.table and not result.table.origin:
            self._show_table(result.table)
        elif result.chart:
            self._print(chart_text(result.chart, _CHART_CHARS))
        elif result.kind == "json":
            self._print(json.dumps(result.mime["application/json"], ensure_ascii=False))
        else:
            self._print(result.mime.get("text/markdown") or result.text)

    def _show_table(self, table: Table) -> None:
        rows = [[_cell(value) for value in row] for row in table.rows[:_SHOWN_ROWS]]
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False)
        room = self._console.width
        for place, column in enumerate(table.columns):
            name = _cell(column.name)
            room -= 3 + min(_CELL_WIDTH, max(text.cell_len for text in (name, *(row[place] for row in rows))))
            # Leaving out whole columns, and saying so, beats squeezing all of them until none can be read.
            if room < 0 and place:
                break
            numeric = column.type in _NUMERIC_TYPES
            grid.add_column(name, justify="right" if numeric else "left", no_wrap=True, max_width=_CELL_WIDTH)
        for row in rows:
            grid.add_row(*row[: len(grid.columns)])
        self._end_line()
        self._console.print(grid)
        shape = f"{table.total_rows:,} rows x {table.total_columns:,} columns"
        whole = (len(rows), len(grid.columns)) == (table.total_rows, table.total_columns)
        self._print(shape if whole else f"{shape}; the first {len(rows)} x {len(grid.columns)} are shown", "dim")

    def _finish(self, execution: Execution) -> None:
        # Updates to a display, and the last state of a widget, come only with the end.
        for result in execution.results:
            if result.text if WIDGET_MIME in result.mime else hash(result.text) not in self._shown:
                self._show(result)
        self._end_line()
        if execution.late_output:
            note(f"written before this cell began: {execution.late_output.rstrip()}")
        if error := execution.error:
            summary = f"{error.name}: {error.message}"
            note(error.traceback if summary in error.traceback else f"{error.traceback}\n{summary}".lstrip())
        for line in limit_lines(execution.limits_hit):
            note(line)
        for line in network_lines(execution):
            note(line)
        if execution.truncated:
            note("some of this cell's output, or of its list of files, was past the limits and was cut")

    def _print(self, text: str, style: str = "") -> None:
        self._end_line()
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def _end_line(self) -> None:
        if self._line_is_open:
            self._line_is_open = False
            print(flush=True)


def _cell(value: Value) -> Text:
    return Text(" ".join(printable(format_value(value)).splitlines()))
