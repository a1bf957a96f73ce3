"""What a cell displayed, in E2B's terms."""

import ast
import contextlib
import json
import warnings
from typing import Any

from firecell._errors import FirecellError
from firecell._models.executions import Result
from firecell._models.tables import PageQuery, Table
from firecell._sandbox.queries import QueryService
from firecell_gateway._e2b.charts import Json, chart_of

_FIELDS = {
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
# For the rest of one cell's tables. Nobody has asked for them, and each is held in memory.
_MAX_FETCHED_VALUES = 500_000
_MAX_FETCHED_CHARS = 32 * 2**20
_PAGE_ROWS = 10_000
_MAX_LITERAL_CHARS = 30_000


def result_of(result: Result) -> Json:
    line: Json = {"type": "result", "is_main_result": result.is_value}
    line |= {_FIELDS[mime]: value for mime, value in result.mime.items() if mime in _FIELDS}
    if extra := {mime: value for mime, value in result.mime.items() if mime not in (*_FIELDS, "text/plain")}:
        line["extra"] = extra
    if "text/plain" in result.mime:
        text = result.text
        line["text"] = text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
        if result.is_value and "json" not in line and (value := _collection_in(text)) is not None:
            line["json"] = value
    if result.chart:
        line["chart"] = chart_of(result.chart)
    if (frame := _frame_of(result)) and not frame.truncated and _has_distinct_names(frame):
        line["data"] = _by_column(frame)
    return line


def lacks_data(result: Result) -> bool:
    """Say whether a result's table is only a preview, which must not pass for the whole."""
    return bool((frame := _frame_of(result)) and frame.truncated)


def _frame_of(result: Result) -> Table | None:
    """Return a result's table if it is a data frame, since E2B gives `data` for nothing else."""
    return result.table if result.table and not result.table.origin else None


class TableFetcher:
    """A reader of one cell's whole tables, within a budget. They can be asked for once the cell has ended."""

    def __init__(self, queries: QueryService) -> None:
        self._queries = queries
        self._values_left = _MAX_FETCHED_VALUES
        self._chars_left = _MAX_FETCHED_CHARS

    async def data_of(self, table: Table) -> Json | None:
        size = max(table.total_rows, 1) * table.total_columns
        if not table.handle or table.total_is_lower_bound or size > self._values_left:
            return None
        self._values_left -= size
        data: Json = {}
        row = column = 0
        with contextlib.suppress(FirecellError):
            while column < table.total_columns and self._chars_left > 0:
                query = PageQuery(offset=row, column_offset=column, limit=_PAGE_ROWS)
                page = await self._queries.page(table.handle, query)
                # Even an empty page counts, so that no table is endless.
                self._chars_left -= max(len(repr((page.columns, page.rows))), 2**16)
                if page.cut_values or not page.columns or (not page.rows and row < table.total_rows):
                    return None
                for name, values in _by_column(page, skip=max(0, table.index_columns - column)).items():
                    data.setdefault(name, []).extend(values)
                if (row := row + len(page.rows)) >= table.total_rows:
                    row, column = 0, column + len(page.columns)
        has_all_columns = column >= table.total_columns and len(data) == table.total_columns - table.index_columns
        return data if has_all_columns and all(len(values) == table.total_rows for values in data.values()) else None


def _has_distinct_names(table: Table) -> bool:
    names = [column.name for column in table.columns[table.index_columns :]]
    return len(set(names)) == len(names)


def _by_column(table: Table, skip: int | None = None) -> Json:
    columns = list(enumerate(table.columns))[table.index_columns if skip is None else skip :]
    return {column.name: [row[place] for row in table.rows] for place, column in columns}


def _collection_in(text: str) -> Any:
    """Parse the list or the dict that Python prints so, if JSON can hold it."""
    if len(text) > _MAX_LITERAL_CHARS or not text.startswith(("[", "{")):
        return None
    with (
        contextlib.suppress(ValueError, TypeError, OverflowError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    return None
