"""Compare tables by value: as firecell stores them, or as pandas and polars draw them in HTML or text."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from firecell._eval.compare.findings import Findings, Mismatch, clipped
from firecell._eval.compare.html_parser import HtmlPage, HtmlTable
from firecell._eval.compare.text import compare_text, lines_of
from firecell._eval.results import DiffSide
from firecell._models.tables import Table

Item = TypeVar("Item")
# A label, the stored values and the new ones.
Row = tuple[str, Sequence[Any], Sequence[Any]]

_GAPS = ("...", "..", "…")
_COUNT = r"(\d[\d,_]{0,24})"
_SHAPE = re.compile(
    rf"\[?\b{_COUNT} rows [x\u00d7] {_COUNT} columns\]?|shape: \({_COUNT}(?:, {_COUNT}|,)\)|Length: {_COUNT}, "
)
_NOT_SHOWN = "the rows or columns that the stored table leaves out at its '...'"
_DRAWN_ROWS = 12
_DRAWN_COLUMNS = 8


def compare_tables(old: Table, new: Table, findings: Findings) -> None:
    """Compare the previews of two tables."""
    names = [[column.name for column in table.columns] for table in (old, new)]
    old_types, new_types = (
        [" ".join(filter(None, (one.type, one.dtype, one.timezone))) for one in table.columns] for table in (old, new)
    )
    outline: list[Mismatch] = [
        ("its column names", names[0], names[1]),
        ("the name of its columns", old.column_axis, new.column_axis),
        ("its caption", old.caption, new.caption),
        ("its number of columns", old.total_columns, new.total_columns),
        ("its number of rows", old.total_rows, new.total_rows),
        *zip((f"the type of column {name!r}" for name in names[0]), old_types, new_types, strict=False),
        ("its number of rows shown", len(old.rows), min(len(old.rows), len(new.rows))),
    ]
    if mismatches := [(place, one, other) for place, one, other in outline if one != other]:
        findings.add_mismatches("the table", mismatches)
    else:
        rows = ((f"row {number}", *pair) for number, pair in enumerate(zip(old.rows, new.rows, strict=False), 1))
        compare_rows(names[0], rows, findings.tolerances.same_value, findings)


def compare_rows(names: list[str], rows: Iterable[Row], same: Callable[[Any, Any], bool], findings: Findings) -> None:
    """Compare rows value by value. The first rows that differ are kept for the report."""
    drawn: list[tuple[Row, list[int]]] = []

    def mismatches() -> Iterator[Mismatch]:
        for label, old, new in rows:
            if places := [place for place, pair in enumerate(zip(old, new, strict=False)) if not same(*pair)]:
                drawn.extend([((label, old, new), places)][: _DRAWN_ROWS - len(drawn)])
            for place in places:
                name = _at(names, place)
                yield f"{label}, column {repr(name[:80]) if name else place + 1}", old[place], new[place]

    findings.add_mismatches("the table", mismatches(), (_side(names, drawn, side) for side in (0, 1)))


def _side(names: list[str], drawn: list[tuple[Row, list[int]]], side: int) -> DiffSide:
    differing = sorted({place for _, places in drawn for place in places})
    width = max(len(row[1]) for row, _ in drawn)
    columns = sorted(list(dict.fromkeys([0, *differing, *range(width)]))[:_DRAWN_COLUMNS])
    rows = [["", *(_at(names, place) for place in columns)]]
    rows += [[label, *(str(_at(values[side], place)) for place in columns)] for (label, *values), _ in drawn]
    marks = [
        (number, column)
        for number, (_, places) in enumerate(drawn, 1)
        for column, place in enumerate(columns, 1)
        if place in places
    ]
    return DiffSide(rows=[[clipped(value, 200) for value in row] for row in rows], marks=marks)


def compare_pages(old: HtmlPage, new: HtmlPage, findings: Findings) -> None:
    (old_shape, old_words), (new_shape, new_words) = _take_shape(old.words), _take_shape(new.words)
    if len(old.grids) != len(new.grids):
        findings.add_difference(f"the HTML has {len(new.grids)} tables, where {len(old.grids)} are stored")
    elif old_shape and new_shape and old_shape != new_shape:
        findings.add_mismatches("the table", [("its shape", old_shape, new_shape)])
    else:
        for grids in zip(old.grids, new.grids, strict=True):
            _compare_grids(*grids, (old_shape, new_shape), findings)
        compare_text("the HTML's text", old_words.strip(), new_words.strip(), findings)


def compare_drawn(old: str, new: str, findings: Findings) -> None:
    """Compare tables as text, whose padding depends on their widest value."""
    (old_shape, old), (new_shape, new) = _take_shape(old), _take_shape(new)
    if old_shape and new_shape and old_shape != new_shape:
        findings.add_mismatches("the table", [("its shape", old_shape, new_shape)])
        return
    old_rows, new_rows = (
        [words for line in lines_of(text) if (words := findings.tolerances.masked(line).split())] for text in (old, new)
    )
    is_cut = (bool(old_shape), bool(new_shape))
    rows = _paired(old_rows, new_rows, is_cut, lambda row: all(word in _GAPS for word in row), findings)
    mismatches: list[Mismatch] = [] if rows is not None else [("its number of lines", len(old_rows), len(new_rows))]
    for place, one, other in rows or ():
        cells = _paired(one, other, is_cut, _GAPS.__contains__, findings)
        if cells is None or not all(findings.tolerances.same_text(*pair[1:]) for pair in cells):
            mismatches.append((f"line {place}", " ".join(one), " ".join(other)))
    findings.add_mismatches("the table", mismatches)


def compare_spacing(old: str, new: str, findings: Findings) -> None:
    """Compare the space at the ends of values, which shows only in how a table is set as text."""
    if old.split() == new.split() and lines_of(old) != lines_of(new) and not findings.ignores("styling"):
        compare_text("the space in or around the table's values", old, new, findings)


def _compare_grids(old: HtmlTable, new: HtmlTable, shapes: tuple[list[int], list[int]], findings: Findings) -> None:
    # Without a stated shape, '...' is a value like any other.
    is_cut = (bool(shapes[0]), bool(shapes[1]))
    counts = [shape[0] if shape else len(grid.body) for shape, grid in zip(shapes, (old, new), strict=True)]
    rows = _paired(old.body, new.body, is_cut, _is_gap_row, findings)
    columns = _paired(_columns(old), _columns(new), is_cut, lambda column: column[1], findings)
    if counts[0] != counts[1]:
        findings.add_mismatches("the table", [("its number of rows", counts[0], counts[1])])
    elif rows is None:
        findings.add_mismatches("the table", [("its number of rows shown", len(old.body), len(new.body))])
    elif columns is None or len(old.head) != len(new.head):
        findings.add_mismatches("the table", [("its column names", old.head[:1], new.head[:1])])
    else:
        places = [(one[0], other[0]) for _, one, other in columns]

        def aligned(label: str, one: list[str], other: list[str]) -> Row:
            shown = list(itertools.takewhile(lambda pair: pair[0] < len(one) or pair[1] < len(other), places))
            return label, [_at(one, place) for place, _ in shown], [_at(other, place) for _, place in shown]

        headed = [("the heading", *pair) for pair in zip(old.head, new.head, strict=True)]
        labelled = (*headed, *((f"row {place}", one, other) for place, one, other in rows))
        names = [_at(old.head[0], place) for place, _ in places] if old.head else []
        compare_rows(names, itertools.starmap(aligned, labelled), findings.tolerances.same_text, findings)
        if any(value.endswith(_GAPS) and value not in _GAPS for row in old.body for value in row):
            findings.note_not_compared("the ends of long values, which the stored table cuts")


def _columns(grid: HtmlTable) -> list[tuple[int, bool]]:
    """List each column's place, and whether it only stands for those that were left out."""
    rows = [*grid.head, *grid.body]
    width = max(map(len, rows), default=0)
    return [(place, bool(grid.body) and all(_at(row, place) in _GAPS for row in grid.body)) for place in range(width)]


def _is_gap_row(row: list[str]) -> bool:
    """Recognise the `...` row. Its outer labels may be real, in a table with several levels of them."""
    return bool(row) and row[-1] in _GAPS and all(cell in _GAPS for cell in row[len(row) // 2 :])


def _at(row: Sequence[Item], place: int) -> Item | str:
    return row[place] if place < len(row) else ""


def _paired(
    old: Sequence[Item],
    new: Sequence[Item],
    is_cut: tuple[bool, bool],
    is_gap: Callable[[Item], bool],
    findings: Findings,
) -> list[tuple[str, Item, Item]] | None:
    """Pair the items that both show, each with its place: from the start before a gap, and from the end after it."""
    gaps = [
        [place for place, item in enumerate(items) if is_gap(item)] if cut else []
        for items, cut in zip((old, new), is_cut, strict=True)
    ]
    if any(gaps):
        findings.note_not_compared(_NOT_SHOWN)
    if len(old) == len(new) and gaps[0] == gaps[1]:
        gap = gaps[0][0] if gaps[0] else len(old)
        shown = sorted(set(range(len(old))) - set(gaps[0]))
        return [(_place(place, len(old), gap), old[place], new[place]) for place in shown]
    if not any(gaps) or any(len(found) > 1 for found in gaps):
        return None
    sides = list(zip((old, new), gaps, strict=True))
    head = min(found[0] if found else len(items) for items, found in sides)
    tail = min(len(items) - (found[0] + 1 if found else head) for items, found in sides)
    if head < 1 or tail < 1:
        return None
    places = [*range(head), *range(-tail, 0)]
    return [(_place(place % len(old), len(old), head), old[place], new[place]) for place in places]


def _place(place: int, count: int, gap: int) -> str:
    return str(place + 1) if place < gap else f"{count - place} from the end"


def _take_shape(text: str) -> tuple[list[int], str]:
    if not (found := _SHAPE.search(text)):
        return [], text
    shape = [int(re.sub("[,_]", "", count)) for count in found.groups() if count]
    return shape, text[: found.start()] + text[found.end() :]
