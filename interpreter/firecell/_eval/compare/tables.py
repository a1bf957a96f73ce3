"""Compare tables by value: as firecell stores them, or as pandas and polars draw them in HTML or text."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from firecell._eval.compare.findings import Findings
from firecell._eval.compare.markup import Grid, Page
from firecell._eval.compare.masking import MASKED, mask_addresses
from firecell._eval.compare.numbers import same_scalar, same_text
from firecell._eval.compare.text import compare_text, lines_of
from firecell._models.tables import Table, Value

Item = TypeVar("Item")
_Mismatch = tuple[str, object, object]

_GAPS = ("...", "..", "…")
_MISSING = ("NaN", "nan", "None", "NaT", "<NA>", "null")
_COUNT = r"(\d[\d,_]{0,24})"
_SHAPE = re.compile(
    rf"\[?\b{_COUNT} rows [x\u00d7] {_COUNT} columns\]?|shape: \({_COUNT}(?:, {_COUNT}|,)\)|Length: {_COUNT}, "
)
# What pandas calls a type changes between its versions.
_DTYPE = re.compile(r"(?:^|, )dtype: .{1,80}$", re.MULTILINE)
_NOT_SHOWN = "the rows or columns that the stored table or the new one leaves out at its '...'"


def compare_tables(old: Table, new: Table, tolerance: float, findings: Findings) -> None:
    names = [[column.name for column in table.columns] for table in (old, new)]
    outline: list[_Mismatch] = [
        ("its column names", names[0], names[1]),
        ("its number of columns", old.total_columns, new.total_columns),
        ("its number of rows", old.total_rows, new.total_rows),
    ]
    mismatches = [(place, one, other) for place, one, other in outline if one != other]
    if names[0] == names[1]:
        mismatches += [
            (f"row {number}, column {name!r}", one, other)
            for number, rows in enumerate(zip(old.rows, new.rows, strict=False), 1)
            for name, one, other in zip(names[0], *rows, strict=True)
            if not _same_value(one, other, tolerance, findings)
        ]
    if not mismatches and len(new.rows) < len(old.rows):
        mismatches.append(("its number of rows shown", len(old.rows), len(new.rows)))
    findings.differ_in_values("the table", mismatches)
    if old.truncated or new.truncated:
        kept = f"{len(old.rows):,} x {len(old.columns):,}" + (" with long values cut" if old.cut_values else "")
        findings.note(f"the part of a {old.total_rows:,} x {old.total_columns:,} table past its first {kept}")


def compare_pages(old: Page, new: Page, tolerance: float, findings: Findings) -> None:
    (old_shape, old_words), (new_shape, new_words) = _take_shape(old.words), _take_shape(new.words)
    if len(old.grids) != len(new.grids):
        findings.differ(f"the HTML has {len(new.grids)} tables, where {len(old.grids)} are stored")
    elif old_shape and new_shape and old_shape != new_shape:
        findings.differ_in_values("the table", [("its shape", old_shape, new_shape)])
    else:
        for grids in zip(old.grids, new.grids, strict=True):
            _compare_grids(*grids, (old_shape, new_shape), tolerance, findings)
        compare_text("the HTML's text", old_words.strip(), new_words.strip(), tolerance, findings)


def compare_drawn(old: str, new: str, tolerance: float, findings: Findings) -> None:
    """Tables as text, whose padding depends on their widest value."""
    (old_shape, old), (new_shape, new) = _take_shape(old), _take_shape(new)
    if old_shape and new_shape and old_shape != new_shape:
        findings.differ_in_values("the table", [("its shape", old_shape, new_shape)])
        return
    old_rows, new_rows = (
        [words for line in lines_of(_DTYPE.sub("", text)) if (words := line.split())] for text in (old, new)
    )
    is_cut = (bool(old_shape), bool(new_shape))
    rows = _paired(old_rows, new_rows, is_cut, lambda row: all(word in _GAPS for word in row), findings)
    mismatches: list[_Mismatch] = [] if rows is not None else [("its number of lines", len(old_rows), len(new_rows))]
    for place, one, other in rows or ():
        cells = _paired(one, other, is_cut, _GAPS.__contains__, findings)
        if cells is None or not all(_same_cell(*pair[1:], tolerance, findings) for pair in cells):
            mismatches.append((f"line {place}", " ".join(one), " ".join(other)))
    findings.differ_in_values("the table", mismatches)


def _compare_grids(
    old: Grid, new: Grid, shapes: tuple[list[int], list[int]], tolerance: float, findings: Findings
) -> None:
    # Without a stated shape, '...' is a value like any other.
    is_cut = (bool(shapes[0]), bool(shapes[1]))
    counts = [shape[0] if shape else len(grid.body) for shape, grid in zip(shapes, (old, new), strict=True)]
    rows = _paired(old.body, new.body, is_cut, _is_gap_row, findings)
    columns = _paired(_columns(old), _columns(new), is_cut, lambda column: column[1], findings)
    mismatches: list[_Mismatch] = []
    if counts[0] != counts[1]:
        mismatches.append(("its number of rows", counts[0], counts[1]))
    elif rows is None:
        mismatches.append(("its number of rows shown", len(old.body), len(new.body)))
    elif columns is None or len(old.head) != len(new.head):
        mismatches.append(("its column names", old.head[:1], new.head[:1]))
    else:
        places = [(one[0], other[0]) for _, one, other in columns]
        headed = [("the heading", *pair) for pair in zip(old.head, new.head, strict=True)]
        for label, one, other in (*headed, *((f"row {place}", one, other) for place, one, other in rows)):
            for old_place, new_place in places:
                if old_place >= len(one) and new_place >= len(other):
                    break
                cells = _at(one, old_place), _at(other, new_place)
                if not _same_cell(*cells, tolerance, findings):
                    name = _at(old.head[0], old_place) if old.head else ""
                    mismatches.append((f"{label}, column {repr(name[:80]) if name else old_place + 1}", *cells))
    findings.differ_in_values("the table", mismatches)


def _columns(grid: Grid) -> list[tuple[int, bool]]:
    """Each column's place, and whether it only stands for those that were left out."""
    rows = [*grid.head, *grid.body]
    width = max(map(len, rows), default=0)
    return [(place, bool(grid.body) and all(_at(row, place) in _GAPS for row in grid.body)) for place in range(width)]


def _is_gap_row(row: list[str]) -> bool:
    """Its outer labels may be real, in a table with several levels of them."""
    return bool(row) and row[-1] in _GAPS and all(cell in _GAPS for cell in row[len(row) // 2 :])


def _at(row: list[str], place: int) -> str:
    return row[place] if place < len(row) else ""


def _paired(
    old: Sequence[Item],
    new: Sequence[Item],
    is_cut: tuple[bool, bool],
    is_gap: Callable[[Item], bool],
    findings: Findings,
) -> list[tuple[str, Item, Item]] | None:
    """The items that both show, each with its place: counted from the start before a gap, and from the end after it."""
    gaps = [
        [place for place, item in enumerate(items) if is_gap(item)] if cut else []
        for items, cut in zip((old, new), is_cut, strict=True)
    ]
    if any(gaps):
        findings.note(_NOT_SHOWN)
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


def _same_cell(old: str, new: str, tolerance: float, findings: Findings) -> bool:
    if old.endswith(_GAPS) and old not in _GAPS:
        findings.note("the ends of long values, which the stored table cuts")
    is_same = same_text(old, new, tolerance, by_value=True) or (old in _MISSING and new in _MISSING)
    return is_same or _masks_alike(old, new, findings)


def _same_value(old: Value, new: Value, tolerance: float, findings: Findings) -> bool:
    are_texts = isinstance(old, str) and isinstance(new, str)
    return same_scalar(old, new, tolerance) or (are_texts and _masks_alike(str(old), str(new), findings))


def _masks_alike(old: str, new: str, findings: Findings) -> bool:
    """Only an object's address: in a table, a duration is data."""
    if is_alike := mask_addresses(old) == mask_addresses(new):
        findings.note(MASKED)
    return is_alike
