"""A bounded window of a table, as JSON."""

from typing import Any

from firecell_guest._results.tables.cells import cells_of, clip
from firecell_guest._results.tables.fields import TableSource
from firecell_guest._results.tables.from_duckdb import RelationSource
from firecell_guest._results.tables.types import describe

PREVIEW_ROWS = 100
PREVIEW_COLUMNS = 100
_PREVIEW_CELL_CHARS = 1000

_PAGE_COLUMNS = 500
_PAGE_CELL_CHARS = 100_000
# These keep any page within what one message carries, and within what the host will decode.
_MAX_VALUES = 200_000
_MAX_CHARS = 2_000_000
_ROWS_AT_ONCE = 100


def preview(source: TableSource) -> dict[str, Any]:
    columns = slice(0, source.index_columns + PREVIEW_COLUMNS)
    held = source.first if isinstance(source, RelationSource) else source
    return _window(source, held, slice(0, PREVIEW_ROWS), columns, _PREVIEW_CELL_CHARS)


def page(source: TableSource, offset: int, limit: int, column_offset: int) -> dict[str, Any]:
    width = max(1, min(source.total_columns - column_offset, _PAGE_COLUMNS))
    rows = slice(offset, offset + min(limit, _MAX_VALUES // width))
    cell_chars = min(_PAGE_CELL_CHARS, _MAX_CHARS // width)
    return _window(source, source, rows, slice(column_offset, column_offset + width), cell_chars) | {"offset": offset}


def _window(source: TableSource, held: TableSource, wanted: slice, columns: slice, cell_chars: int) -> dict[str, Any]:
    fields = held.read(wanted, columns)
    count = len(fields[0].values) if fields else len(range(source.total_rows)[wanted])
    rows: list[list[Any]] = []
    chars = cut_values = 0
    for place in range(count):
        if place % _ROWS_AT_ONCE == 0:
            is_whole = count <= _ROWS_AT_ONCE
            pieces = (field.values if is_whole else field.values[place : place + _ROWS_AT_ONCE] for field in fields)
            cells = [cells_of(piece, cell_chars) for piece in pieces]
        row = [column[place % _ROWS_AT_ONCE] for column in cells]
        lengths = [len(value) for value in row if isinstance(value, str)]
        chars += sum(min(length, cell_chars) for length in lengths)
        if chars > _MAX_CHARS and rows:
            break
        cut_values += sum(length > cell_chars for length in lengths)
        rows.append([clip(value, cell_chars) for value in row])
    is_uncounted = isinstance(source, RelationSource) and not source.is_counted
    return {
        "columns": [describe(field) for field in fields],
        "rows": rows,
        "total_rows": max(source.total_rows, wanted.start + count) if is_uncounted and count else source.total_rows,
        "total_columns": source.total_columns,
        "index_columns": len(range(source.index_columns)[columns]),
        "truncated": bool(cut_values) or (len(rows), len(fields)) != (source.total_rows, source.total_columns),
        "cut_values": cut_values,
        "total_is_lower_bound": is_uncounted,
    }
