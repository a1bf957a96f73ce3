"""A table as Markdown, in as many rows and columns as there is room for."""

import bisect
import json
from collections.abc import Callable

from firecell._models.tables import Table, Value
from firecell._models.text.fitting import fit_text, notice

_SHORT_CELL_CHARS = 60
# Columns give way until this many rows fit.
_WANTED_ROWS = 5
_ESCAPES = str.maketrans({"|": "\\|", "\\": "\\\\", "\n": "\\n", "\r": "\\r"})


def table_text(table: Table, room: int | None = None) -> str:
    """Render a table as Markdown in `room` characters. Without `room`, render all that it holds."""
    height, width = len(table.rows), len(table.columns)
    if room is None:
        return _markdown(table, height, width, None)
    # Every value takes at least 3 characters, so there is no point in trying more.
    height, width = min(height, room // 3), min(width, room // 3)
    if height * width <= room // 3 and len(whole := _markdown(table, height, width, None)) <= room:
        return whole
    for least in sorted({min(height, _WANTED_ROWS), min(height, 1)}, reverse=True):
        if text := _widest(table, least, height, width, room):
            return text
    return fit_text(f"{_heading(table)}\n{notice('its rows are cut')}", room, head_share=1)


def _widest(table: Table, least_rows: int, height: int, width: int, room: int) -> str | None:
    def text(rows: int, columns: int) -> str:
        return _markdown(table, rows, columns, _SHORT_CELL_CHARS)

    columns = _most(width, lambda count: len(text(least_rows, count)) <= room)
    rows = _most(height, lambda count: len(text(count, columns)) <= room)
    return chosen if columns and len(chosen := text(max(rows, least_rows), columns)) <= room else None


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def _heading(table: Table) -> str:
    at_least = "at least " if table.total_is_lower_bound else ""
    return f"Table: {at_least}{table.total_rows:,} rows x {table.total_columns:,} columns"


def _markdown(table: Table, height: int, width: int, cell_chars: int | None) -> str:
    columns = table.columns[:width]
    grid = [
        [column.name for column in columns],
        *([_value_text(one) for one in row[:width]] for row in table.rows[:height]),
    ]
    lines = [_heading(table)]
    if columns:
        lines[0] += f" ({', '.join(column.type for column in columns)})"
        header, *rows = (f"| {' | '.join(_cell(text, cell_chars) for text in row)} |" for row in grid)
        lines += ["", header, "|---" * width + "|", *rows]
    cuts = []
    if height < table.total_rows:
        cuts.append(f"{table.total_rows - height:,} more rows")
    if width < table.total_columns:
        cuts.append(f"{table.total_columns - width:,} more columns")
    if table.cut_values or (cell_chars and any(len(text) > cell_chars for row in grid for text in row)):
        cuts.append("values ending in …")
    return "\n".join([*lines, "", notice(f"{', '.join(cuts)} cut")] if cuts else lines)


def _value_text(value: Value) -> str:
    """Format a value, quoting a string that would be mistaken for a missing value."""
    return value if isinstance(value, str) and value not in ("", "null") else json.dumps(value)


def _cell(text: str, limit: int | None) -> str:
    return (text[: limit - 1] + "…" if limit and len(text) > limit else text).translate(_ESCAPES)
