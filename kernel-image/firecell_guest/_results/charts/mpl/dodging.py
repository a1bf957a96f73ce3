"""Series of bars or boxes that the cell moved aside from their positions, so that they stand side by side in groups."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from firecell_guest._results.charts.mpl import notes


class Dodge(NamedTuple):
    """How far a series is from the middle of its groups, and how far apart a group's outer members are."""

    offset: float
    extent: float
    # Whether the groups are plain to see where no ticks name them.
    is_plain: bool


class _Row(NamedTuple):
    """A series by the centres of its first two elements."""

    owner: int
    is_horizontal: bool
    centres: list[float]
    width: float = 0
    color: object = None


def find_dodges(containers: Iterable[Any], boxes: Iterable[notes.Boxes]) -> dict[int, Dodge]:
    """Return by its id the dodge of each container of bars, or note on boxes, that starts beside its neighbour."""
    box_rows = (_Row(id(one), one.horizontal, one.places[:2].tolist()) for one in boxes if len(one.places))
    dodges: dict[int, Dodge] = {}
    for run in (*_runs(map(_bar_row, containers)), *_runs(box_rows)):
        starts = [row.centres[0] for row in run]
        low, high = min(starts), max(starts)
        if high > low:
            # Each box has a tick with its own position, until the cell names the groups.
            is_plain = any(row.width and len(row.centres) > 1 for row in run)
            dodges |= {row.owner: Dodge(row.centres[0] - (low + high) / 2, high - low, is_plain) for row in run}
    return dodges


def _bar_row(bars: Any) -> _Row:
    is_horizontal = bars.orientation == "horizontal"
    sides = [(bar.get_y(), bar.get_height()) if is_horizontal else (bar.get_x(), bar.get_width()) for bar in bars[:2]]
    centres = [start + width / 2 for start, width in sides]
    return _Row(id(bars), is_horizontal, centres, abs(sides[0][1]), bars[0].get_facecolor())


def _runs(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    run: list[_Row] = []
    for row in rows:
        if run and not _continues(run, row):
            yield run
            run = []
        run.append(row)
    if run:
        yield run


def _continues(run: list[_Row], row: _Row) -> bool:
    first, step = run[0], abs(row.centres[0] - run[-1].centres[0])
    if row.is_horizontal != first.is_horizontal or abs(row.width - first.width) > 1e-6 * first.width:
        return False
    if len(first.centres) > 1:
        return step < max(1.7 * row.width, abs(first.centres[1] - first.centres[0]) / 2)
    # Where bars are drawn one at a time, the next group starts after a wider gap, or with the first colour again.
    first_step = abs(run[1].centres[0] - first.centres[0]) if len(run) > 1 else 0
    is_next = first_step and (step > 1.01 * first_step or first.color == row.color != run[1].color)
    return step < 1.7 * row.width and not is_next
