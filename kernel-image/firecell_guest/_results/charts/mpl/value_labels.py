"""Text that belongs to a series: the values written on its bars, cells and slices, and a label at each point."""

import bisect
import re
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
# As a share of the longest bar.
_MARGIN = 0.06
_PARTS = re.compile(r"[\n()]")


def without_repeats(captions: list[Caption], marks: list[Mark]) -> list[Caption]:
    """Drop the text that only repeats the value at which it stands, and make labels of a text at each point."""
    if not (captions and marks):
        return captions
    placed = [one for one in captions if not one.has_arrow and one.place.keys() == {"x", "y"}]
    index = _Index([one for one in placed if np.isfinite(one.place["x"] + one.place["y"])])
    used: set[Caption] = set()
    beside: dict[Mark, list[tuple[int, Caption]]] = {}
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
            beside[mark] = list(_beside_points(mark, mark.points, index))
    repeats = {mark: {one for point, one in some if _repeats(mark, point, one)} for mark, some in beside.items()}
    spelling = set().union(*repeats.values())
    for mark, some in beside.items():
        # Where the other points have other numbers, a text that is its point's value is so by chance.
        others = [(point, one) for point, one in some if one not in used and one not in spelling]
        if others and (labels := _labels(mark, others, [pair for pair in some if pair[1] in repeats[mark]])):
            mark.series.columns["labels"] = objects(one.text for one in labels)
            used.update(labels)
    return [one for one in captions if one not in used and one not in spelling]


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
            parts = [one.text] if one.text == labels[order] else filter(str.strip, _PARTS.split(one.text))
            if all(part.strip() == str(labels[order]).strip() or _is_of_slice(part, value, share) for part in parts):
                yield one


def _is_of_slice(text: str, value: float, share: float) -> bool:
    return any(ticks.spells(text, number) for number in ((share,) if "%" in text else (value, 100 * share)))


def _in_cells(mark: Mark, captions: list[Caption]) -> list[Caption]:
    """Return the texts that give their cell's value. If other cells have other numbers, they do so by chance."""
    columns, rows = ({at: place for place, at in enumerate(mark.centres[name].tolist())} for name in "xy")
    values = np.asarray(mark.series.columns["values"])
    repeats, others = [], 0
    for one in captions:
        row, column = rows.get(one.place["y"]), columns.get(one.place["x"])
        if row is not None and column is not None:
            if ticks.spells(one.text, values[row, column]):
                repeats.append(one)
            elif np.isfinite(values[row, column]):
                others += ticks.number_in(one.text) is not None
    return [] if others else repeats


def _axes_of(mark: Mark) -> tuple[str, str]:
    return ("y", "x") if mark.series.traits.get("orientation") == "horizontal" else ("x", "y")


def _beside_points(mark: Mark, points: Floats, index: _Index) -> Iterator[tuple[int, Caption]]:
    """Yield each point with each caption that is above or below it."""
    across, _ = _axes_of(mark)
    for point, place in enumerate(points[:, "xy".index(across)].tolist()):
        reach = 1e-12 * abs(place) + (0 if mark.widths is None else mark.widths[point] / 2)
        for one in index.near(across, place, reach):
            yield point, one


def _repeats(mark: Mark, point: int, caption: Caption) -> bool:
    values = mark.series.columns["counts" if mark.series.type == "histogram" else "y"]
    # pandas draws a gap as a bar of no length, and labels it so.
    return values.dtype.kind == "f" and ticks.spells(caption.text, 0 if np.isnan(values[point]) else values[point])


def _labels(mark: Mark, others: list[tuple[int, Caption]], repeats: list[tuple[int, Caption]]) -> list[Caption]:
    """Return a caption for each point, if each has its own. One that repeats its point's value comes last."""
    if mark.points is None or mark.series.type == "histogram" or "labels" in mark.series.columns:
        return []
    _, along = _axes_of(mark)
    tips = mark.points[:, "xy".index(along)]
    # A bar's label is in its middle, at its tip or a little past that.
    is_free = mark.bases is not None and len(tips) > 1 and not mark.series.traits.get("stacked")
    margin = _MARGIN * np.nanmax(np.abs(tips)) if is_free and not np.any(mark.bases) else 0
    # Where points have their value and another text too, the values are a set of their own.
    if not {point for point, _ in repeats}.isdisjoint(point for point, _ in others):
        repeats = []
    found: dict[int, list[Caption]] = {}
    for pairs in (repeats, others):
        at_point = defaultdict(list)
        for point, one in pairs:
            tip, place = tips[point], one.place[along]
            spots = [tip] if mark.bases is None else [tip, (tip + mark.bases[point]) / 2]
            is_past = 0 < (place - tip) * (-1 if tip < 0 else 1) <= margin
            if is_past or any(abs(place - spot) <= 1e-11 * abs(tip) for spot in spots):
                at_point[point].append(one)
        found |= at_point
    labels = [some[0] for _, some in sorted(found.items()) if len(some) == 1]
    return labels if len(set(labels)) == len(tips) and not set(labels) <= {one for _, one in repeats} else []
