"""A bounded window of a table, as JSON."""

from typing import Any

from firecell_guest._results.tables.cells import cells_of, clip
from firecell_guest._results.tables.fields import Field, Shown, TableSource
from firecell_guest._results.tables.from_duckdb import RelationSource
from firecell_guest._results.tables.types import MAX_NAME_CHARS, describe

PREVIEW_ROWS = 100
PREVIEW_COLUMNS = 100
_PREVIEW_CELL_CHARS = 1000
_LAST_ROWS = 5
_MAX_LAST_ROWS = 900
_MAX_LAST_CHARS = 500_000
_MAX_NOTE_CHARS = 10_000

_PAGE_COLUMNS = 500
_PAGE_CELL_CHARS = 100_000
# These keep any page within what one message carries, and within what the host will decode.
_MAX_VALUES = 200_000
_MAX_CHARS = 2_000_000
_ROWS_AT_ONCE = 100


def preview(shown: Shown) -> dict[str, Any]:
    source = shown.source
    height, width = shown.preview_shape or (PREVIEW_ROWS, PREVIEW_COLUMNS)
    columns = slice(0, source.index_columns + width)
    held = source.first if isinstance(source, RelationSource) else source
    table = _window(source, held, slice(0, height), columns, _PREVIEW_CELL_CHARS)
    # A query's last rows would take running it to its end.
    if held is source and (count := _last_count(shown, len(table["rows"]))):
        table["last_rows"] = _last_rows(source, count, columns) or _last_rows(source, min(count, _LAST_ROWS), columns)
    for column, decimals in zip(table["columns"], shown.decimals, strict=False):
        column |= {"decimals": decimals} if decimals and column["type"] == "float" else {}
    details = {
        "caption": clip(shown.caption, _MAX_NOTE_CHARS),
        "column_axis": [clip(name, MAX_NAME_CHARS) for name in shown.column_axis],
        "notes": [clip(note, _MAX_NOTE_CHARS) for note in shown.notes],
        "origin": shown.origin,
        "has_row_numbers": shown.has_row_numbers,
        "display_rows": shown.display_rows,
        "display_columns": shown.display_columns,
    }
    return table | {name: value for name, value in details.items() if value}


def _last_rows(source: TableSource, count: int, columns: slice) -> list[list[Any]]:
    """Return the last `count` rows, or none if they are too large."""
    fields = source.read(slice(source.total_rows - count, source.total_rows), columns)
    rows, _ = _rows(fields, count, _PREVIEW_CELL_CHARS, _MAX_LAST_CHARS)
    return rows if len(rows) == count else []


def _last_count(shown: Shown, first: int) -> int:
    """Count the rows that the table's own display would have past the first."""
    asked = shown.display_rows or 0
    return min(max(_LAST_ROWS, asked // 2, asked - first), _MAX_LAST_ROWS, shown.source.total_rows - first)


def page(source: TableSource, offset: int, limit: int, column_offset: int) -> dict[str, Any]:
    width = max(1, min(source.total_columns - column_offset, _PAGE_COLUMNS))
    rows = slice(offset, offset + min(limit, _MAX_VALUES // width))
    cell_chars = min(_PAGE_CELL_CHARS, _MAX_CHARS // width)
    return _window(source, source, rows, slice(column_offset, column_offset + width), cell_chars) | {"offset": offset}


def _window(source: TableSource, held: TableSource, wanted: slice, columns: slice, cell_chars: int) -> dict[str, Any]:
    fields = held.read(wanted, columns)
    count = len(fields[0].values) if fields else len(range(source.total_rows)[wanted])
    rows, cut_values = _rows(fields, count, cell_chars, _MAX_CHARS)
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


def _rows(fields: list[Field], count: int, cell_chars: int, max_chars: int) -> tuple[list[list[Any]], int]:
    """Convert as many rows as fit in `max_chars`. Return them, and the number of values that were cut."""
    rows: list[list[Any]] = []
    chars = cut_values = 0
    for start in range(0, count, _ROWS_AT_ONCE):
        is_whole = count <= _ROWS_AT_ONCE
        pieces = (field.values if is_whole else field.values[start : start + _ROWS_AT_ONCE] for field in fields)
        cells = [cells_of(piece, cell_chars) for piece in pieces]
        block = zip(*cells, strict=True) if cells else [()] * min(_ROWS_AT_ONCE, count - start)
        if not any(str in map(type, column) for column in cells):
            rows += map(list, block)
            continue
        for row in block:
            lengths = [len(value) for value in row if isinstance(value, str)]
            is_cut = max(lengths, default=0) > cell_chars
            chars += sum(min(length, cell_chars) for length in lengths) if is_cut else sum(lengths)
            if chars > max_chars and rows:
                return rows, cut_values
            cut_values += sum(length > cell_chars for length in lengths) if is_cut else 0
            rows.append([clip(value, cell_chars) for value in row] if is_cut else list(row))
    return rows, cut_values
