"""What only shows between the marks of one plot: whose error bars are whose, what is stacked, what is one series."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Column, Series
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.marks import Mark


def attach_errors(errors: notes.Errors, marks: list[Mark]) -> bool:
    """Give the errors to the latest series that has just their points. Return whether there is one."""
    for mark in reversed(marks):
        is_free = not mark.series.columns.keys() & errors.distances.keys()
        if is_free and mark.points is not None and mark.points.shape == errors.points.shape:
            gaps = np.isnan(mark.points + errors.points).any(axis=1)
            if np.allclose(mark.points[~gaps], errors.points[~gaps], rtol=1e-12, atol=1e-12) and not gaps.all():
                # The values of a bar are its `y`, whichever way it points.
                is_turned = mark.series.traits.get("orientation") == "horizontal"
                turned = {"x_error": "y_error", "y_error": "x_error"} if is_turned else {}
                mark.series.columns.update({turned.get(name, name): one for name, one in errors.distances.items()})
                return True
    return False


def find_stacks(marks: list[Mark]) -> list[Mark]:
    """Mark as stacked the bars that stand on earlier ones. Return those that float."""
    tips: dict[tuple[bool, float], list[tuple[float, Series]]] = defaultdict(list)
    floating = []
    for mark in marks:
        if mark.bases is None or mark.points is None:
            continue
        horizontal = mark.series.traits["orientation"] == "horizontal"
        points = (mark.points[:, ::-1] if horizontal else mark.points).tolist()
        places = [(horizontal, round(place, 9)) for place, _ in points]
        supports = [
            [series for tip, series in tips[place] if math.isclose(tip, base)]
            for place, base in zip(places, mark.bases.tolist(), strict=True)
            if base and not math.isnan(base)
        ]
        if not all(supports):
            floating.append(mark)
        elif supports:
            for series in {mark.series, *(series for some in supports for series in some)}:
                series.traits["stacked"] = True
        for place, (_, tip) in zip(places, points, strict=True):
            tips[place].append((tip, mark.series))
    return floating


def regroup(marks: list[Mark], rename: Callable[[str | None], str | None]) -> list[Series]:
    """Make one series for each group that the user asked for, however many artists draw it."""
    parts: dict[Hashable, list[Series]] = defaultdict(list)
    for mark in marks:
        for series in _split(mark, rename):
            key = (mark.source_data.call, series.type, series.label) if mark.source_data.call else series
            parts[key].append(series)
    return [_joined(some) for some in parts.values()]


def _split(mark: Mark, rename: Callable[[str | None], str | None]) -> Iterator[Series]:
    groups, shown, series = mark.source_data.groups, mark.source_data.shown, mark.series
    if groups is None or len(groups) != series.size:
        yield series
        return
    codes, labels = pd.factorize(np.asarray(groups))
    for code, label in enumerate(labels):
        yield series.only((codes == code) & (True if shown is None else np.asarray(shown)), rename(label))


def _joined(parts: list[Series]) -> Series:
    first = parts[0]
    if len(parts) == 1:
        return first
    columns: dict[str, Column] = {}
    for name in dict.fromkeys(name for part in parts for name in part.columns):
        # A bar of a single observation has no error.
        pieces = [part.columns.get(name, np.full((part.size, 2), np.nan)) for part in parts]
        is_index = isinstance(pieces[0], pd.Index)
        columns[name] = pd.Index(pieces[0]).append(pieces[1:]) if is_index else np.concatenate(pieces)  # type: ignore[arg-type]
    return Series(first.type, first.label, columns, first.traits, first.titles)
