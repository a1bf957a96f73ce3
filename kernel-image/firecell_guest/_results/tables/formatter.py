"""The hook that adds a table's preview to what IPython displays."""

import contextlib
from typing import Any

import pandas as pd
from IPython.core.formatters import DisplayFormatter

from firecell_guest._results.quiet import quietly
from firecell_guest._results.tables.fields import TableSource
from firecell_guest._results.tables.from_duckdb import pass_on_interrupt, run_query
from firecell_guest._results.tables.handles import HANDLES
from firecell_guest._results.tables.libraries import is_relation, is_styler, snapshot_of
from firecell_guest._results.tables.pages import preview
from firecell_guest._wire import TABLE_MIME

_Json = dict[str, Any]

# A Styler works through every row to draw any, and its HTML would be too large to send.
_MAX_STYLED_VALUES = 50_000
_DRAWN_ROWS = 20


class TableFormatter(DisplayFormatter):
    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> tuple[_Json, _Json]:
        if include and TABLE_MIME not in include:
            return self._as_ipython_does(obj, include, exclude)
        # Drawing the preview, and not the relation, spares a second run of the query, whose rows could differ.
        is_drawn_here = is_relation(obj) or (is_styler(obj) and obj.data.size > _MAX_STYLED_VALUES)
        if is_drawn_here and (table := _read(obj)):
            return _drawn(table) | {TABLE_MIME: table}, {}
        bundle, metadata = self._as_ipython_does(obj, include, exclude)
        if bundle and not is_drawn_here and (table := _read(obj)):
            bundle[TABLE_MIME] = table
        return bundle, metadata

    def _as_ipython_does(self, obj: object, include: Any, exclude: Any) -> tuple[_Json, _Json]:
        return super().format(obj, include, exclude)  # type: ignore[no-untyped-call, no-any-return]


def _read(value: object) -> _Json | None:
    """Return a table's preview, or None if it is no table or cannot be read, which is no fault of the cell's."""
    try:
        source: TableSource | None = run_query(value) if is_relation(value) else None
        with quietly():
            if (source := source or snapshot_of(value)) is None:
                return None
            table = preview(source)
            with contextlib.suppress(Exception):
                table["handle"] = HANDLES.keep(source, value)
            return table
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
