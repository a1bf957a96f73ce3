"""The hook that adds tables and charts to what IPython displays, and how pandas displays its own."""

import contextlib
import sys
from typing import Any

import pandas as pd
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure

from firecell_guest._results.charts import read_figure
from firecell_guest._results.charts.watching import ignoring_errors
from firecell_guest._results.quiet import quietly
from firecell_guest._results.tables.fields import Shown
from firecell_guest._results.tables.from_duckdb import pass_on_interrupt, run_query
from firecell_guest._results.tables.handles import HANDLES
from firecell_guest._results.tables.libraries import is_relation, is_styler, tables_in
from firecell_guest._results.tables.pages import preview
from firecell_guest._wire import CHART_MIME, TABLE_MIME

_Json = dict[str, Any]

# A Styler works through every row to draw any, and its HTML would be too large to send.
_MAX_STYLED_VALUES = 50_000
_DRAWN_ROWS = 20
# A value of more tables than this keeps only its text, so that none is lost.
_MAX_TABLES = 100


class ResultFormatter(DisplayFormatter):
    """A formatter that adds tables and charts. `%matplotlib` would clear a per-type formatter for figures."""

    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> tuple[_Json, _Json]:
        may_add_table = not include or TABLE_MIME in include
        # Drawing the preview, and not the relation, spares a second run of the query, whose rows could differ.
        is_drawn_here = may_add_table and (is_relation(obj) or (is_styler(obj) and obj.data.size > _MAX_STYLED_VALUES))
        if is_drawn_here and (table := _read(obj)):
            return _drawn(table) | {TABLE_MIME: table}, {}
        bundle, metadata = super().format(obj, include, exclude)
        if bundle and may_add_table and not is_drawn_here and (table := _read(obj, bundle.get("text/html", ""))):
            bundle[TABLE_MIME] = table
        if bundle and isinstance(obj, Figure):
            # The cell did nothing wrong: its result stays a picture.
            with ignoring_errors():
                bundle[CHART_MIME] = read_figure(obj)
        return bundle, metadata


def set_pandas_defaults(in_jupyter: bool) -> None:
    """Set the defaults that pandas would have picked, had there been a shell at its import. Changed options stay."""
    # 0 fits a table to the terminal's width.
    defaults = {"display.max_columns": 20 if in_jupyter else 0, "display.encoding": "UTF-8" if in_jupyter else "utf-8"}
    options = sys.modules["pandas._config.config"]._registered_options
    for name, value in defaults.items():
        if pd.get_option(name) == options[name].defval:
            pd.set_option(name, value)
        options[name] = options[name]._replace(defval=value)


def _read(value: object, drawn: str = "") -> _Json | None:
    """Return a table's preview, or None if it is no table or cannot be read, which is no fault of the cell's."""
    try:
        tables = [Shown(run_query(value))] if is_relation(value) else []
        with quietly():
            tables = tables or tables_in(value, drawn)
            if not 0 < len(tables) <= _MAX_TABLES:
                return None
            first, *others = previews = list(map(preview, tables))
            with contextlib.suppress(Exception):
                for table, shown in zip(previews, tables, strict=True):
                    if shown.is_kept:
                        table["handle"] = HANDLES.keep(shown.source, value)
            return first | {"related": others} if others else first
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        # A panic in polars is no Exception.
        pass_on_interrupt(error)
        return None


def _drawn(table: _Json) -> _Json:
    names = [column["name"] for column in table["columns"]]
    rows = [["NULL" if value is None else value for value in row] for row in table["rows"][:_DRAWN_ROWS]]
    frame = pd.DataFrame(rows, columns=names, dtype=object)
    at_least = "at least " if table["total_is_lower_bound"] else ""
    shape = f"{at_least}{table['total_rows']:,} rows x {table['total_columns']:,} columns"
    return {
        "text/plain": f"{frame.to_string(index=False, max_colwidth=50)}\n\n[{shape}]",
        "text/html": f"{frame.to_html(index=False)}\n<p>{shape}</p>",
    }
