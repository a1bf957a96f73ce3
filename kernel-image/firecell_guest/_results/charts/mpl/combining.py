"""What only shows between the marks of one plot: whose error bars are whose, what is stacked, what is one series."""

import bisect
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import GRID_TYPES, Column, Floats, Series, objects
from firecell_guest._results.charts.mpl import notes, styles
from firecell_guest._results.charts.mpl.marks import Mark

_TIP = operator.itemgetter(0)
# A palette has at least this many colours before it starts again.
_SHORTEST_PALETTE = 6


class PointIndex:
    """Marks by their first and last points, by how many they have, and by their last artist."""

    def __init__(self) -> None:
        self._marks: dict[Hashable, list[Mark]] = defaultdict(list)

    def add(self, marks: list[Mark]) -> None:
        for mark in marks:
            if mark.points is not None and len(mark.points):
                self._marks[_key(mark.points)].append(mark)
                self._marks[len(mark.points)].append(mark)
                self._marks[mark.pieces[-1]].append(mark)

    def find(self, points: Floats, previous: Any = None) -> Iterator[Mark]:
        """Yield the marks that have just these points, apart from gaps: that of `previous`, and then the latest."""
        key, gap = _key(points), (len(points), None)
        keys = [previous, len(points)] if key == gap else [previous, key, gap]
        return (mark for one in keys for mark in reversed(self._marks.get(one, ())) if _has_points(mark, points))


def _key(points: Floats) -> Hashable:
    ends = [*points[:1].ravel().tolist(), *points[-1:].ravel().tolist()]
    return len(points), tuple(round(one, 6) for one in ends) if math.isfinite(sum(ends)) else None


def attach_errors(errors: notes.Errors, marks: Iterator[Mark], label: str | None) -> Mark | None:
    """Give the errors to the first of these series that has none yet and no other name, and return it."""
    for mark in marks:
        is_free = not mark.series.columns.keys() & errors.distances.keys() and label in (None, mark.series.label)
        if is_free and mark.series.type != "histogram":
            # The values of a bar are its `y`, whichever way it points.
            is_turned = mark.series.traits.get("orientation") == "horizontal"
            axes = {"x": "y", "y": "x"} if is_turned else {"x": "x", "y": "y"}
            mark.series.columns |= {axes[name[0]] + name[1:]: one for name, one in errors.distances.items()}
            return mark
    return None


def _has_points(mark: Mark, points: Floats) -> bool:
    if mark.points is None or mark.points.shape != points.shape:
        return False
    gaps = np.isnan(mark.points + points).any(axis=1)
    return bool(np.allclose(mark.points[~gaps], points[~gaps], rtol=1e-12, atol=1e-12) and not gaps.all())


def find_stacks(marks: list[Mark], axes: Any) -> set[Mark]:
    """Mark as stacked the bars that stand on earlier ones. Return those that float.

    Bars in the background's colour that only lift others, as in a waterfall chart, are hidden.
    """
    tips: dict[tuple[bool, float], list[tuple[float, Mark]]] = defaultdict(list)
    lifts: set[Mark] = set()
    floating: set[Mark] = set()
    for mark in marks:
        if mark.bases is None or mark.points is None or mark.series.type != "bar":
            continue
        horizontal = mark.series.traits["orientation"] == "horizontal"
        points = (mark.points[:, ::-1] if horizontal else mark.points).tolist()
        places = [(horizontal, round(place, 9)) for place, _ in points]
        supports = [
            _ending_at(tips[place], base)
            for place, base in zip(places, mark.bases.tolist(), strict=True)
            if base and not math.isnan(base)
        ]
        for lift in {one for some in supports for one in some} & lifts:
            lift.shown = np.zeros(lift.series.size, dtype=bool)
        # A stack starts at zero, so what stands on floating bars floats too.
        below = [[one for one in some if one not in lifts and one not in floating] for some in supports]
        if not all(below):
            floating.add(mark)
            mark.series.traits["stacked"] = False
        elif below:
            for one in {mark, *(some[-1] for some in below)}:
                one.series.traits["stacked"] = True
        has_errors = "y_error" in mark.series.columns
        if mark.elements is not None and not (supports or has_errors) and styles.blends_in(mark.style, axes):
            lifts.add(mark)
        shown = itertools.repeat(True) if mark.shown is None else mark.shown
        for place, (_, tip) in itertools.compress(zip(places, points, strict=True), shown):
            if not math.isnan(tip):
                bisect.insort(tips[place], (tip, mark), key=_TIP)
    return floating


def _ending_at(tips: list[tuple[float, Mark]], base: float) -> list[Mark]:
    slack = 1e-9 * abs(base)
    first, last = bisect.bisect_left(tips, base - slack, key=_TIP), bisect.bisect_right(tips, base + slack, key=_TIP)
    return [mark for _, mark in tips[first:last]]


def split_groups(mark: Mark, rename: Callable[[str | None], str | None]) -> Iterator[Mark]:
    """Yield the visible part of each group that one artist draws."""
    groups, size = mark.source_data.groups, mark.series.size
    if groups is None or len(groups) != size:
        yield mark if mark.shown is None else mark.only(mark.shown, mark.series.label)
        return
    shown = np.ones(size, dtype=bool)
    for some in (mark.shown, mark.source_data.shown):
        shown &= True if some is None else np.asarray(some)
    codes, labels = pd.factorize(np.asarray(groups))
    for code, label in enumerate(labels):
        yield mark.only((codes == code) & shown, rename(label))


def add_styles(mark: Mark) -> Iterator[Mark]:
    """Give a series a column for each property in which its elements differ, unless its data already explain that."""
    series, columns = mark.series, {} if mark.series.type in GRID_TYPES else styles.varying(mark.style)
    if series.type in ("box", "violin"):
        # These have no such columns. Those that look alike are a group, and a look for each only tells them apart.
        codes, looks = pd.factorize(objects(zip(*columns.values(), strict=True)))
        is_grouped = 1 < len(looks) < series.size
        yield from (mark.only(codes == code, series.label) for code in range(len(looks))) if is_grouped else [mark]
        return
    if mark.source_data.colors is not None:
        columns = {name: one for name, one in columns.items() if name not in ("hex_colors", "edge_color")}
    if series.type == "pie" and len(set(columns.get("hex_colors", ()))) == series.size:
        del columns["hex_colors"]
    series.columns |= columns
    yield mark


def join_calls(marks: list[Mark]) -> list[Series]:
    """Make one series for each group that the user asked for, however many artists draw it."""
    parts: dict[Hashable, list[Mark]] = defaultdict(list)
    for mark in marks:
        series, call = mark.series, mark.source_data.call
        parts[(call, series.type, series.label) if call else series].append(mark)
    for some in parts.values():
        _keep_highlights(some)
    return [_joined([mark.series for mark in some]) for some in parts.values()]


def _keep_highlights(parts: list[Mark]) -> None:
    """Give bars that are drawn one by one their colours, unless those only tell them apart."""
    if len(parts) < 3 or not all(one.series.type == "bar" and "color" in one.style for one in parts):
        return
    colors = [one.style["color"][0] for one in parts]
    count = len(set(colors))
    is_palette = count >= _SHORTEST_PALETTE and colors[count:] == colors[:-count]
    if 1 < count < len(colors) and not is_palette:
        for one in parts:
            if "colors" not in one.series.columns:
                one.series.columns["hex_colors"] = styles.hex_colors(np.resize(one.style["color"], one.series.size))


def _joined(parts: list[Series]) -> Series:
    first = parts[0]
    if len(parts) == 1:
        return first
    columns: dict[str, Column] = {}
    for name in dict.fromkeys(name for part in parts for name in part.columns):
        # A bar of a single observation has no error.
        like = next(part.columns[name] for part in parts if name in part.columns)
        gap = np.nan if like.dtype.kind == "f" else None
        pieces = [part.columns.get(name, np.full((part.size, *like.shape[1:]), gap)) for part in parts]
        is_index = isinstance(pieces[0], pd.Index)
        columns[name] = pd.Index(pieces[0]).append(pieces[1:]) if is_index else np.concatenate(pieces)  # type: ignore[arg-type]
    return Series(first.type, first.label, columns, first.traits, first.titles)
