"""A chart in strict JSON, small enough for the host to accept."""

import bisect
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts import thinning
from firecell_guest._results.charts.model import GRID_TYPES, Chart, Column, Plot, Series, Shape
from firecell_guest._results.values import to_json

MAX_POINTS_IN_SERIES = 10_000
MAX_NUMBERS_IN_CHART = 400_000
MAX_SERIES_IN_CHART = 1_000
MAX_SHAPES_IN_CHART = 1_000
MAX_ANNOTATIONS_IN_CHART = 2_500
MAX_PLOTS_WITH_TICKS = 36
_MAX_TEXT_CHARS = 1_000
_MAX_OUTLINE_POINTS = 200

# What things cost in numbers, as the host counts a message's items and bytes.
_PAIR_COST = 6
_BOX_COST = 12
_CHARS_IN_NUMBER = 20
_HEIGHTS = ("y", "counts", "fractions", "median")
_CURVE_TYPES = ("line", "area", "bar", "pie", "box")
# The columns that the host's model has fields for.
_FIELDS = {
    *("labels", "x", "y", "z", "x2", "y2", "base", "widths", "x_error", "y_error", "values", "fractions", "sizes"),
    *("colors", "hex_colors", "edges", "counts", "x_edges", "y_edges", "boxes", "violins"),
}


def encode_chart(chart: Chart, max_numbers: int = MAX_NUMBERS_IN_CHART) -> dict[str, Any]:
    _keep_within_counts(chart)
    marks = [mark for plot in chart.plots for mark in plot.series]
    marks += [Series("shape", None, shape.places) for plot in chart.plots for shape in plot.shapes]
    limit = _point_limit(marks, max_numbers)
    axes = [
        {
            "title": plot.title,
            "x": vars(plot.x),
            "y": vars(plot.y),
            "z": plot.z and vars(plot.z),
            "projection": plot.projection,
            "series": [_encode_series(series, limit) for series in plot.series if series.type != "guide"],
            "guides": [_encode_guide(series) for series in plot.series if series.type == "guide"],
            "annotations": _encode_annotations(plot),
            "shapes": [_encode_shape(shape, limit) for shape in plot.shapes],
            "unread": sorted(plot.unread),
            "twin_of": plot.twin_of,
            "inset_of": plot.inset_of,
            **(_encode_ticks(plot) if len(chart.plots) <= MAX_PLOTS_WITH_TICKS else {}),
        }
        for plot in chart.plots
    ]
    annotations = _encode_annotations(chart)
    return {"title": chart.title, "axes": axes, "annotations": annotations, "unread": sorted(chart.unread)}


def _keep_within_counts(chart: Chart) -> None:
    """Drop the series, shapes and annotations that are past the chart's limits, and count them as unread."""
    rooms = {"series": MAX_SERIES_IN_CHART, "shapes": MAX_SHAPES_IN_CHART, "annotations": MAX_ANNOTATIONS_IN_CHART}

    def take(kind: str, count: int, unread: set[str]) -> int:
        if count > (taken := min(count, rooms[kind])):
            unread.add(f"{count - taken:,} more {kind}")
        rooms[kind] -= taken
        return taken

    for plot in chart.plots:
        filled = sorted((series for series in plot.series if series.size), key=lambda series: series.type == "guide")
        plot.series = filled[: take("series", len(filled), plot.unread)]
        plot.shapes = plot.shapes[: take("shapes", len(plot.shapes), plot.unread)]
    owners: list[Chart | Plot] = [chart, *chart.plots]
    for owner in owners:
        left = take("annotations", sum(len(some.texts) for some in owner.annotations), owner.unread)
        for some in owner.annotations:
            some.texts = some.texts[:left]
            left -= len(some.texts)


def _encode_annotations(owner: Chart | Plot) -> list[dict[str, Any]]:
    encoded: list[dict[str, Any]] = []
    for some in owner.annotations:
        texts = [text if len(text) <= _MAX_TEXT_CHARS else f"{text[:_MAX_TEXT_CHARS]}…" for text in some.texts]
        encoded += _rows({"text": texts, **{axis: _values(at[: len(texts)]) for axis, at in some.places.items()}})
    return encoded


def _encode_shape(shape: Shape, limit: int) -> dict[str, Any]:
    count, limit = min(map(len, shape.places.values())), min(limit, _MAX_OUTLINE_POINTS)
    kept = thinning.sample(shape.places.values(), count, limit) if count > max(limit, 4) else slice(None)
    places = {axis: _values(at[kept]) for axis, at in shape.places.items()}
    colours = {"color": _value(shape.color), "hex_color": shape.hex_color}
    return {"type": shape.type, "label": shape.label, "total_points": count, **places, **colours}


def _rows(fields: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


def _encode_ticks(plot: Plot) -> dict[str, Any]:
    return {
        f"{axis}_ticks": [{"value": value, "label": label} for value, label in zip(_values(at), labels, strict=True)]
        for axis, (at, labels) in plot.ticks.items()
        if labels
    }


def _point_limit(everything: list[Series], max_numbers: int) -> int:
    """Return the most points that any series may have. Short series leave their share to long ones."""
    loads = [(series.size, _point_cost(series)) for series in everything]
    loads += [(sum(map(len, series.columns["outliers"])), 1) for series in everything if series.type == "box"]
    violins = (series for series in everything if series.type == "violin")
    loads += [(sum(map(len, series.columns["values"])), 2) for series in violins]
    limits = range(1, MAX_POINTS_IN_SERIES + 1)
    return bisect.bisect(limits, max_numbers, key=lambda limit: sum(min(size, limit) * cost for size, cost in loads))


def _point_cost(series: Series) -> int:
    if series.type in GRID_TYPES:
        return 1 + -(-_PAIR_COST // len(series.columns["x"]))
    columns = series.columns.values()
    texts = [column[0] for column in columns if isinstance(column[0], str)]
    cost = sum(_PAIR_COST if column.ndim == 2 else 1 for column in columns)
    cost += _BOX_COST * (series.type in ("box", "violin"))
    return cost + sum(len(text) // _CHARS_IN_NUMBER + text.count(",") for text in texts)


def _encode_series(series: Series, limit: int) -> dict[str, Any]:
    columns = series.columns if series.size <= limit else _thinned(series, limit)
    if series.type == "box":
        fields = {"boxes": _encode_boxes(columns, limit)}
    elif series.type == "violin":
        fields = {"violins": _encode_violins(columns, limit)}
    else:
        fields = {name: (_errors if name.endswith("_error") else _values)(one) for name, one in columns.items()}
    if others := [name for name in fields if name not in _FIELDS]:
        encodings = [{"channel": one, "label": series.titles.get(one), "values": fields.pop(one)} for one in others]
        fields["encodings"] = encodings
    traits = {name: trait for name, trait in series.traits.items() if trait}
    if "levels" in traits:
        traits["levels"] = _values(np.array(traits["levels"][:_MAX_OUTLINE_POINTS]))
    return {"type": series.type, "label": series.label, "total_points": series.size, **traits, **fields}


def _encode_guide(guide: Series) -> dict[str, Any]:
    return {**guide.traits, "value": _values(guide.columns["value"])[0], "label": guide.label}


def _thinned(series: Series, limit: int) -> dict[str, Column]:
    columns = series.columns
    if series.type in GRID_TYPES:
        values = np.asarray(columns["values"])
        down, across = thinning.grid(values, limit)
        return {"x": columns["x"][across], "y": columns["y"][down], "values": values[np.ix_(down, across)]}
    heights = next((columns[name] for name in _HEIGHTS if name in columns), None)
    if heights is None or series.type not in (*_CURVE_TYPES, "histogram"):
        return series.only(thinning.sample(columns.values(), series.size, limit), None).columns
    if series.type == "histogram":
        # Merged bins would have heights that are not in the picture, so a run of dropped bins is one gap.
        kept = thinning.outline(heights, [heights], limit // 2)
        edges = np.union1d(kept, kept + 1)
        counts = np.where(np.isin(edges[:-1], kept), heights[edges[:-1]], np.nan)
        return {"edges": columns["edges"][edges], "counts": counts}
    return series.only(thinning.outline(heights, columns.values(), limit), None).columns


def _encode_boxes(columns: dict[str, Column], limit: int) -> list[dict[str, Any]]:
    fields = {name: _values(column) for name, column in columns.items() if name != "outliers"}
    fields["label"] = [None if label == "" else label for label in fields["label"]]
    outliers = [np.sort(some) for some in columns["outliers"]]
    share = limit // len(outliers) if sum(map(len, outliers)) > limit else limit
    fields["outliers"] = [
        _values(some if len(some) <= share else some[thinning.sample([some], len(some), share)]) for some in outliers
    ]
    return _rows(fields)


def _encode_violins(columns: dict[str, Column], limit: int) -> list[dict[str, Any]]:
    fields = {name: _values(column) for name, column in columns.items() if name not in ("values", "widths")}
    fields["label"] = [None if label == "" else label for label in fields["label"]]
    share = min(limit // len(fields["label"]), _MAX_OUTLINE_POINTS)
    kept = [thinning.sample([one], len(one), share) if len(one) > share else slice(None) for one in columns["widths"]]
    for name in ("values", "widths"):
        fields[name] = [_values(one[places]) for one, places in zip(columns[name], kept, strict=True)]
    return _rows(fields)


def _errors(pairs: Column) -> list[Any]:
    below, above = np.asarray(pairs).T
    # Equal distances may have been worked out from the two ends of a bar, each with its own rounding.
    if below.dtype.kind == "f" and np.allclose(below, above, rtol=1e-10, atol=0, equal_nan=True):
        return _values(below)
    sides = _values(below), _values(above)
    return sides[0] if sides[0] == sides[1] else [list(pair) for pair in zip(*sides, strict=True)]


def _values(column: Column) -> list[Any]:
    if column.ndim == 2:
        return [_values(row) for row in column]
    if isinstance(column, pd.PeriodIndex):
        # Which day of a week or a month was meant is unknown, so none is claimed.
        is_long = ((column[:1].end_time - column[:1].start_time) > pd.Timedelta(days=1)).any()
        return _values(column.astype(str) if is_long else column.start_time)
    if isinstance(column.dtype, np.dtype):
        array = np.asarray(column)
        if array.dtype.kind in "iu":
            return list(array.tolist())
        if array.dtype.kind == "f":
            numbers: list[Any] = array.tolist()
            for place in np.flatnonzero(~np.isfinite(array)):
                numbers[place] = to_json(numbers[place])
            return numbers
        if array.dtype.kind == "M" and (array == array.astype("M8[s]")).all():
            return list(np.datetime_as_string(array, unit="s").tolist())
    return [value if type(value) is str else _value(value) for value in column]


def _value(value: object) -> object:
    encoded = to_json(value)
    return str(encoded) if isinstance(encoded, bool) else encoded
