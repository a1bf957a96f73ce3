"""Text marks, which are labels of the marks that they stand at, or else annotations."""

from typing import Any

import numpy as np

from firecell_guest._results.charts.model import Annotations, Plot, Series, objects
from firecell_guest._results.charts.vega.channels import source_of
from firecell_guest._results.charts.vega.legends import Legend
from firecell_guest._results.charts.vega.marks import MarkReader, position
from firecell_guest._results.charts.vega.rows import Rows, places_by_key


def read_text(text: Legend, others: list[Legend], plot: Plot) -> None:
    """Read a unit of text. `others` are the units that have been read into the plot."""
    unit, rows = text.unit, text.rows
    beneath = [other for other in others if _is_at(text, other)]
    if any(_repeats(text, other, "text") for other in beneath):
        return
    # Text often takes a colour that tells nothing new, or that only sets it off from its background.
    channels = [name for name in (*text.named, *text.per_mark) if not name.startswith("detail")]
    own = source_of(unit.channels.get("text", {}))
    news = [name for name in channels if source_of(unit.channels[name]) != own]
    news = [name for name in news if not any(_repeats(text, other, name) for other in beneath)]
    if unit.channels.keys() & {"theta", "radius"}:
        if not (beneath and _label_slices(rows, plot)):
            plot.unread.add("text")
    elif news or not _label_points(text, plot):
        if news or (unit.stack and rows.count > 1):
            MarkReader(text, plot).read()
        else:
            _annotate(text, plot)


def _placing(legend: Legend) -> list[str]:
    return [name for name in ("x", "y", "theta") if name in legend.unit.channels]


def _is_at(text: Legend, other: Legend) -> bool:
    names = _placing(text)
    if not names or names != _placing(other):
        return False
    return _points(text.rows, names) <= _points(other.rows, names)


def _points(rows: Rows, names: list[str]) -> set[tuple[Any, ...]]:
    return set(zip(*(rows.values[name] for name in names), strict=True))


def _repeats(text: Legend, other: Legend, name: str) -> bool:
    """Say whether a channel of some text has only what the marks beneath it show already."""
    if name not in text.rows.values:
        return False
    names = _placing(text)
    own = _points(text.rows, [*names, name])
    channels = [one for one, channel in other.unit.channels.items() if not one.startswith("detail")]
    # A normalised stack is reported as shares, which its text may not be.
    channels = [one for one in channels if other.unit.stack != "normalize" or one != other.unit.along]
    same = [one for one in channels if source_of(other.unit.channels[one]) == source_of(text.unit.channels[name])]
    return any(own <= _points(other.rows, [*names, one]) for one in same)


def _label_points(text: Legend, plot: Plot) -> bool:
    """Give each text to the one point that it stands at, if that labels whole series and leaves no text over."""
    if _placing(text) != ["x", "y"]:
        return False
    owners: dict[tuple[Any, Any], list[tuple[Series, int]]] = {}
    for series in plot.series:
        if series.type in ("scatter", "bar", "line") and not series.columns.keys() & {"labels", "base"}:
            axes = "yx" if series.traits.get("orientation") == "horizontal" else "xy"
            for place, point in enumerate(zip(*(series.columns[name] for name in axes), strict=True)):
                owners.setdefault(point, []).append((series, place))
    points = places_by_key(zip(*(position(text.unit, text.rows, name) for name in "xy"), strict=True))
    found = [owners.get(point, []) for point in points]
    if any(len(marks) != len(texts) for marks, texts in zip(found, points.values(), strict=True)):
        return False
    if any(len({id(series) for series, _ in marks}) > 1 for marks in found):
        return False
    if sum(series.size for series in {marks[0][0] for marks in found}) != text.rows.count:
        return False
    for marks, texts in zip(found, points.values(), strict=True):
        for (series, place), row in zip(marks, texts, strict=True):
            labels: Any = series.columns.setdefault("labels", objects([None] * series.size))
            labels[place] = text.rows.drawn["text"][row]
    return True


def _label_slices(rows: Rows, plot: Plot) -> bool:
    for series in plot.series:
        if series.type == "pie" and np.array_equal(series.columns["values"], rows.values.get("theta", [])):
            is_named = any(label is not None for label in series.columns["labels"])
            series.columns["text" if is_named else "labels"] = objects(rows.drawn["text"])
            return True
    return False


def _annotate(text: Legend, plot: Plot) -> None:
    rows, names = text.rows, _placing(text)
    # A constant is drawn once for each row of the data.
    keys = zip(rows.drawn["text"], *(rows.values[name] for name in names), strict=True)
    rows = rows.only([places[0] for places in places_by_key(keys).values()])
    plot.annotations.append(Annotations(rows.drawn["text"], {name: position(text.unit, rows, name) for name in names}))
