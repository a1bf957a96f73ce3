"""Text that belongs to a series: the values written on its bars, cells and slices, and a label at each point."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from firecell_guest._results.charts.model import Floats, floats, objects
from firecell_guest._results.charts.mpl import ticks
from firecell_guest._results.charts.mpl.marks import Mark
from firecell_guest._results.charts.mpl.texts import Caption

_MAX_NEIGHBOURS = 20
_MAX_POINTS_FOR_A_CAPTION = 100
_MAX_SLICES = 1_000


def without_repeats(captions: list[Caption], marks: list[Mark]) -> list[Caption]:
    """Drop the text that only repeats the value at which it stands, and make labels of a text at each point."""
    if not (captions and marks):
        return captions
    placed = [one for one in captions if not one.has_arrow and one.place.keys() == {"x", "y"}]
    index = _Index([one for one in placed if np.isfinite(one.place["x"] + one.place["y"])])
    used: set[Caption] = set()
    for mark in marks if index.captions else ():
        if mark.series.type == "pie" and mark.series.size <= _MAX_SLICES:
            used.update(_on_slices(mark, index))
        elif mark.centres:
            used.update(_in_cells(mark, index.captions))
        elif levels := mark.series.traits.get("levels"):
            texts = {text.get_text() for piece in mark.pieces for text in getattr(piece, "labelTexts", ())}
            spelled = {text for text in texts if any(ticks.spells(text, level) for level in levels)}
            used.update(one for one in index.captions if one.text in spelled)
        elif mark.points is not None and len(mark.points) <= _MAX_POINTS_FOR_A_CAPTION * len(placed):
            used.update(_at_points(mark, mark.points, index, used))
    return [one for one in captions if one not in used]


class _Index:
    """Captions by their position on either axis."""

    def __init__(self, captions: list[Caption]) -> None:
        self.captions = captions
        self.positions = {name: floats([one.place[name] for one in captions]) for name in "xy"}
        self._sorted = {name: [captions[at] for at in np.argsort(self.positions[name], kind="stable")] for name in "xy"}

    def near(self, axis: str, position: float, reach: float) -> list[Caption]:
        ordered = self._sorted[axis]
        first = bisect.bisect_left(ordered, position - reach, key=lambda one: one.place[axis])
        return [one for one in ordered[first : first + _MAX_NEIGHBOURS] if one.place[axis] <= position + reach]


def _on_slices(mark: Mark, index: _Index) -> Iterator[Caption]:
    labels, values, shares = (mark.series.columns[name] for name in ("labels", "values", "fractions"))
    for order, (wedge, value, share) in enumerate(zip(mark.elements, values, shares, strict=True)):
        angles = np.degrees(np.arctan2(index.positions["y"] - wedge.center[1], index.positions["x"] - wedge.center[0]))
        for place in np.flatnonzero(np.abs((angles - (wedge.theta1 + wedge.theta2) / 2 + 180) % 360 - 180) < 1e-3):
            one = index.captions[place]
            if one.slice_label and one.slice_label == labels[order]:
                np.asarray(labels)[order] = one.text
            numbers = (share,) if "%" in one.text else (value, 100 * share)
            if one.text == labels[order] or any(ticks.spells(one.text, number) for number in numbers):
                yield one


def _in_cells(mark: Mark, captions: list[Caption]) -> Iterator[Caption]:
    columns, rows = ({at: place for place, at in enumerate(mark.centres[name].tolist())} for name in "xy")
    values = np.asarray(mark.series.columns["values"])
    for one in captions:
        row, column = rows.get(one.place["y"]), columns.get(one.place["x"])
        if row is not None and column is not None and ticks.spells(one.text, values[row, column]):
            yield one


def _at_points(mark: Mark, points: Floats, index: _Index, used: set[Caption]) -> set[Caption]:
    series = mark.series
    across, along = ("y", "x") if series.traits.get("orientation") == "horizontal" else ("x", "y")
    places, tips = (points[:, "xy".index(name)].tolist() for name in (across, along))
    values = series.columns["counts" if series.type == "histogram" else "y"]
    repeats: set[Caption] = set()
    labels: dict[int, list[Caption]] = defaultdict(list)
    for point, (place, tip) in enumerate(zip(places, tips, strict=True)):
        reach = 1e-12 * abs(place) + (0 if mark.widths is None else mark.widths[point] / 2)
        # A bar's label is at its tip or in its middle.
        spots = [tip] if mark.bases is None else [tip, (tip + mark.bases[point]) / 2]
        for one in index.near(across, place, reach):
            if values.dtype.kind == "f" and ticks.spells(one.text, values[point]):
                repeats.add(one)
            elif one not in used and any(abs(one.place[along] - spot) <= 1e-11 * abs(tip) for spot in spots):
                labels[point].append(one)
    found = [some[0] for some in labels.values() if len(some) == 1]
    if len(set(found)) < len(places) or series.type == "histogram" or "labels" in series.columns:
        return repeats
    series.columns["labels"] = objects(one.text for one in found)
    return repeats | set(found)
