"""A table as Markdown, in as many rows and columns as there is room for."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from firecell._models.tables import Table, Value
from firecell._models.text.fitting import fit_text, notice
from firecell._models.text.parts import GAP, Part, share_room, text_part
from firecell._models.text.table_cells import SHORT_CELL_CHARS, name_cell, value_cells

# What pandas shows of a long frame.
_DEFAULT_ROWS = 10
_DEFAULT_COLUMNS = 20
# Columns give way until this many rows fit.
_WANTED_ROWS = 5
_COUNTED_TYPES = 3
_TYPE_NAMES = {"binary": "binary as base64"}


class _View(NamedTuple):
    """How much of a table to show. In a short view, long values are cut and floats are rounded."""

    height: int
    width: int
    is_short: bool = True


def table_text(table: Table, room: int | None = None) -> str:
    """Render a table, its related tables and its notes: the default view, or as much of that as fits in `room`."""
    tables = [table, *table.related]
    notes = "\n".join(note for one in tables for note in one.notes)
    parts = [Part(_markdown(one, _default_view(one)), functools.partial(_fitted, one)) for one in tables]
    parts += [text_part(notes)] if notes else []
    whole = GAP.join(part.whole for part in parts)
    if room is None or len(whole) <= room:
        return whole
    first, *others = parts
    # The first table has a summary's coefficients, so it may take two thirds, and whatever the others do not need.
    text = first.within(max(room * 2 // 3, room - len(whole) + len(first.whole)))
    if not others or (left := room - len(text) - len(GAP)) < 1:
        return text
    return GAP.join([text, *share_room(others, left)])


def prefers_own_text(table: Table, text: str) -> bool:
    """Tell whether an array reads better as `text`, its library's own, which has no heading and no row of labels."""
    return table.origin == "numpy" or (table.origin == "xarray" and len(table_text(table)) > 2 * len(text))


def markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown_rule(width: int) -> str:
    return "|---" * width + "|"


def _default_view(table: Table) -> _View:
    """Show all that the preview holds, or the two ends of a table that its own library would not show whole."""
    held, asked = len(table.rows) + len(table.last_rows), table.display_rows or _DEFAULT_ROWS
    if table.offset is not None or table.total_rows <= max(len(table.rows), asked):
        return _View(held, len(table.columns), is_short=False)
    width = table.index_columns + (table.display_columns or _DEFAULT_COLUMNS)
    return _View(min(held, asked), min(len(table.columns), width))


def _fitted(table: Table, room: int) -> str:
    height, width, _ = _default_view(table)
    # Every value takes at least 4 characters, so there is no point in trying more.
    height, width = min(height, room // 4), min(width, room // 4)

    def fits(rows: int, columns: int) -> bool:
        return rows * columns <= room // 4 and len(_markdown(table, _View(rows, columns))) <= room

    for least in sorted({min(height, _WANTED_ROWS), min(height, 1)}, reverse=True):
        columns = _most(width, lambda count: fits(least, count))  # noqa: B023
        # More rows are of no use with only their labels.
        if columns > (max(0, min(table.index_columns, width - 1)) if least > 1 else 0):
            rows = max(least, _most(height, lambda count: fits(count, columns)))  # noqa: B023
            return _markdown(table, _View(rows, columns))
    return fit_text(f"{_heading(table)}\n{notice('its rows are cut')}", room, head_share=1)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    # All may fit where one less does not, since that needs a notice.
    return limit if fits(limit) else bisect.bisect_left(range(1, limit), True, key=lambda count: not fits(count))


def _shows_both_ends(table: Table) -> bool:
    """Tell whether a table is cut in the middle, as its library would. A total or a new column is usually the last."""
    return bool(table.last_rows or table.display_rows)


def _ends(table: Table, height: int) -> tuple[list[list[Value]], list[list[Value]]]:
    """Choose `height` rows, half from the table's start and half from its end, as far as the preview has them."""
    first, last = table.rows, table.last_rows
    if _shows_both_ends(table) and len(first) + len(last) == table.total_rows:
        first = last = first + last
    if height == table.total_rows:
        return first[:height], []
    tail = min(len(last), max(height // 2, height - len(first)))
    return first[: height - tail], last[len(last) - tail :]


def _heading(table: Table) -> str:
    at_least = "at least " if table.total_is_lower_bound else ""
    return f"Table: {at_least}{table.total_rows:,} rows x {table.total_columns:,} columns"


def _types(types: list[str]) -> str:
    runs = [(_TYPE_NAMES.get(name, name), len(list(run))) for name, run in itertools.groupby(types)]
    return ", ".join(f"{n} x {name}" if n >= _COUNTED_TYPES else ", ".join([name] * n) for name, n in runs)


def _places(table: Table, width: int) -> tuple[range, range]:
    """Choose `width` columns, from the start and from the end."""
    count = len(table.columns)
    has_ends = _shows_both_ends(table) and width < count == table.total_columns
    tail = max(0, width - table.index_columns) // 2 if has_ends else 0
    return range(width - tail), range(count - tail, count)


def _markdown(table: Table, view: _View) -> str:
    (head, tail), (left, right) = _ends(table, view.height), _places(table, view.width)
    columns = [table.columns[place] for place in (*left, *right)]
    values = [[row[place] for row in head + tail] for place in (*left, *right)]
    cells = [value_cells(column, one, view.is_short) for column, one in zip(columns, values, strict=True)]

    def with_gap(texts: Sequence[str]) -> list[str]:
        return [*texts[: len(left)], *["…"] * bool(right), *texts[len(left) :]]

    lines = [_heading(table) + (f" ({_types(with_gap([column.type for column in columns]))})" if columns else "")]
    if table.caption:
        lines.append(f"Caption: {name_cell(table.caption)}")
    if any(table.column_axis):
        levels = (name_cell(name, view.is_short) if name else "(unnamed)" for name in table.column_axis)
        lines.append(f"Columns are values of: {', '.join(levels)}")
    if columns:
        header = with_gap([name_cell(column.name, view.is_short) for column in columns])
        body = [with_gap(row) for row in zip(*(texts for texts, _ in cells), strict=True)]
        if table.has_row_numbers and body:
            numbers = (*range(len(head)), *range(table.total_rows - len(tail), table.total_rows))
            header, body = ["", *header], [[str(number), *row] for number, row in zip(numbers, body, strict=True)]
        if tail:
            body.insert(len(head), ["…"] * len(header))
        lines += ["", markdown_row(header), markdown_rule(len(header)), *map(markdown_row, body)]
    cuts = []
    if (missing := table.total_rows - len(head) - len(tail)) > 0:
        cuts.append(f"{missing:,} {'middle' if tail else 'more'} rows")
    if (missing := table.total_columns - len(columns)) > 0:
        cuts.append(f"{missing:,} {'middle' if right else 'more'} columns")
    texts = [column.name for column in columns] + [one for column in values for one in column if isinstance(one, str)]
    was_cut = table.cut_values or table.last_rows
    if any((view.is_short and len(text) > SHORT_CELL_CHARS) or (was_cut and text.endswith("…")) for text in texts):
        cuts.append("values ending in …")
    remarks = ["floats rounded"] * any(is_rounded for _, is_rounded in cells) + [f"{', '.join(cuts)} cut"] * bool(cuts)
    return "\n".join([*lines, "", notice("; ".join(remarks))] if remarks else lines)
