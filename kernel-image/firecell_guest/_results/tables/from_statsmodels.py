"""statsmodels' summaries, which are several tables and notes. Most of their numbers are already text."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from firecell_guest._results.tables.fields import Shown, as_objects
from firecell_guest._results.tables.from_numpy import Array
from firecell_guest._results.tables.grids import GridSource, Variable

_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})(\.(?P<decimals>\d{0,17}))?(?P<exponent>[eE][-+]?\d{1,2})?")
_NOT_FINITE = ("nan", "inf", "-inf")


def read_simple_table(table: Any) -> list[Shown]:
    return _arranged(list(_sections(table)), None, [])


def read_summary(summary: Any) -> list[Shown]:
    tables = [shown for table in summary.tables for shown in _sections(table)]
    title = tables[0].caption if tables else None
    return _arranged(tables, title, [summary.extra_txt or ""])


def read_summary2(summary: Any) -> list[Shown]:
    tables = []
    for frame, settings in zip(summary.tables, summary.settings, strict=True):
        has_stubs = bool(settings["index"])
        rows = [list(map(_stripped, row)) for row in frame.itertuples(index=has_stubs, name=None)]
        heading = [[frame.index.name or ""] * has_stubs + list(frame.columns)] if settings["header"] else []
        is_paired = frame.shape[1] % 2 == 0 and all(str(one)[-1:] in ":" for row in rows for one in row[::2])
        # Some summaries use an empty table as a blank line.
        if any(str(one) for row in heading + rows for one in row):
            is_list = is_paired and not (heading or has_stubs)
            tables.append(_pairs(rows) if is_list else _grid(heading, rows, has_stubs))
    return _arranged(tables, summary.title, summary.extra_txt)


def _arranged(tables: list[Shown], title: str | None, notes: Sequence[str]) -> list[Shown]:
    """Lead with the first table that is more than names and values, which is usually that of the coefficients."""
    if not tables:
        return []
    place = next((place for place, table in enumerate(tables) if table.source.total_columns > 2), 0)
    main, *others = [tables[place], *tables[:place], *tables[place + 1 :]]
    if title and main.caption != title:
        others = [one._replace(caption=None) if one.caption == title else one for one in others]
        main = main._replace(caption=f"{title}: {main.caption}" if main.caption else title)
    main = main._replace(notes=[line for note in notes for line in note.splitlines() if line.strip()])
    return [one._replace(origin="statsmodels", display_rows=one.source.total_rows) for one in (main, *others)]


def _sections(table: Any) -> Iterator[Shown]:
    """Split a SimpleTable at each new heading, as a multinomial model has one for each outcome."""
    caption = str(table.title or "").strip() or None
    runs = [(is_heading, list(rows)) for is_heading, rows in itertools.groupby(table, _is_heading)]
    for place, (is_heading, rows) in enumerate(runs):
        if is_heading and place + 1 < len(runs):
            continue
        heading, body = (rows, []) if is_heading else (runs[place - 1][1] if place else [], rows)
        stubs = {tuple(cell.datatype == "stub" for cell in row) for row in body}
        if not heading and all(one and one == (True, False) * (len(one) // 2) for one in stubs):
            shown = _pairs(_data(body))
        else:
            shown = _grid(_data(heading), _data(body), any(one[:1] == (True,) for one in stubs))
        yield shown._replace(caption=caption)


def _is_heading(row: Any) -> bool:
    return bool(row.datatype == "header")


def _data(rows: list[Any]) -> list[list[Any]]:
    return [[_stripped(cell.data) for cell in row] for row in rows]


def _stripped(value: object) -> object:
    return str(value).strip() if isinstance(value, str) else value


def _pairs(rows: list[list[Any]]) -> Shown:
    """List the names and values that a summary sets side by side, one column of them after another."""
    halves = itertools.zip_longest(*(zip(row[::2], row[1::2], strict=True) for row in rows), fillvalue=("", ""))
    pairs: list[tuple[str, object]] = []
    for name, value in itertools.chain.from_iterable(halves):
        if name != "" or (value != "" and not pairs):
            pairs.append((str(name).removesuffix(":"), value))
        elif value != "":
            # A long value runs on to the next line.
            pairs[-1] = (pairs[-1][0], f"{pairs[-1][1]} {value}")
    # A p-value that was rounded to 0.000 is not zero.
    values = [value if (number := _number(value)) == 0 and "." in str(value) else number for _, value in pairs]
    return Shown(_source(["name", "value"], [as_objects([name for name, _ in pairs]), as_objects(values)], True))


def _grid(heading: list[list[Any]], body: list[list[Any]], has_stubs: bool) -> Shown:
    columns = list(itertools.zip_longest(*heading, *body, fillvalue=""))
    names = [".".join(filter(None, map(str, column[: len(heading)]))) for column in columns]
    names = [name or (str(place) if place >= 0 else "index") for place, name in enumerate(names, -has_stubs)]
    cells = [column[len(heading) :] for column in columns]
    arrays = [as_objects(list(map(str, one))) for one in cells[:has_stubs]] + list(map(_typed, cells[has_stubs:]))
    return Shown(_source(names, arrays, has_stubs), decimals=list(map(_decimals, cells)))


def _source(names: list[str], arrays: list[Array], has_stubs: bool) -> GridSource:
    columns = [Variable(name, ("row",), array) for name, array in zip(names, arrays, strict=True)]
    return GridSource({"row": len(arrays[0]) if arrays else 0}, columns[:has_stubs], columns[has_stubs:])


def _typed(cells: Sequence[Any]) -> Array:
    """Convert a column to numbers if every cell that is filled has one."""
    values = [None if isinstance(cell, str) and not cell else _number(cell) for cell in cells]
    if all(isinstance(value, float) for value in values):
        return np.array(values)
    is_numeric = all(value is None or isinstance(value, int | float | np.number) for value in values)
    return as_objects(values if is_numeric else list(cells))


def _number(value: object) -> object:
    if not isinstance(value, str):
        return value
    if found := _NUMBER.fullmatch(value):
        return int(value) if found["decimals"] is None and not found["exponent"] else float(value)
    return float(value) if value in _NOT_FINITE else value


def _decimals(cells: Sequence[Any]) -> int | None:
    """Return the number of decimals that a column was printed with, if that is one number."""
    numbers = [found for cell in cells if isinstance(cell, str) and (found := _NUMBER.fullmatch(cell))]
    counts = {None if found["exponent"] else len(found["decimals"] or "") for found in numbers}
    return (counts.pop() or None) if len(counts) == 1 else None
