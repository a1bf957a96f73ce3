"""A chart in E2B's terms, which have one kind of series to a plot."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from firecell._models.charts import Axes, Axis, Chart, Coordinate, Series, Tick

Json = dict[str, Any]

_TYPES = {
    "line": "line",
    "area": "line",
    "scatter": "scatter",
    "bar": "bar",
    "histogram": "bar",
    "pie": "pie",
    "box": "box_and_whisker",
}
# A plot keeps its kind when these are drawn over it.
_ACCESSORIES = ("segments", "rug")
_SCALES = {"linear", "log", "datetime", "symlog", "logit", "function", "functionlog", "asinh"}
_UNIT = re.compile(r"(?<=\s)\(([^()]*)\)|\[([^\[\]]*)\]")
# Each bar repeats the name of its series, so a small chart could become gigabytes.
_MAX_REPEATED_CHARS = 2**22


def chart_of(chart: Chart) -> Json:
    bars = (series for axes in chart.axes for series in axes.series if _TYPES.get(series.type) == "bar")
    repeated = sum(len(series.label or "") * len(series.counts or series.y) for series in bars)
    # E2B's clients take each plot for a subplot, which an inset or a secondary axis is not.
    subplots = (axes for axes in chart.axes if axes.inset_of is None and (axes.series or axes.twin_of is None))
    plots = [_plot(axes) for axes in subplots] if repeated <= _MAX_REPEATED_CHARS else []
    if len(plots) == 1:
        return plots[0] | {"title": plots[0]["title"] or chart.title}
    return {"type": "superchart" if plots else "unknown", "title": chart.title, "elements": plots}


def _plot(axes: Axes) -> Json:
    axes = replace(axes, series=[series for series in axes.series if series.type not in _ACCESSORIES])
    kinds = {"unknown" if axes.projection else _TYPES.get(series.type, "unknown") for series in axes.series}
    plot: Json = {"type": kinds.pop() if len(kinds) == 1 else "unknown", "title": axes.title, "elements": []}
    match plot["type"]:
        case "line" | "scatter":
            names = _names(axes, "Line" if plot["type"] == "line" else "Group")
            plot["elements"] = [{"label": name, "points": _points(series)} for name, series in names]
            return (
                plot | _labels(axes.x, axes.y) | _ticks("x", axes.x, axes.x_ticks) | _ticks("y", axes.y, axes.y_ticks)
            )
        case "bar":
            plot["elements"] = [bar for name, series in _names(axes, "Group") for bar in _bars(name, series)]
        case "box_and_whisker":
            plot["elements"] = [box for series in axes.series for box in _boxes(series)]
        case "pie":
            return plot | {"elements": [piece for series in axes.series for piece in _slices(series)]}
        case _:
            return plot
    is_horizontal = axes.series[0].orientation == "horizontal"
    return plot | (_labels(axes.y, axes.x) if is_horizontal else _labels(axes.x, axes.y))


def _names(axes: Axes, word: str) -> list[tuple[str, Series]]:
    return [(series.label or f"{word} {number}", series) for number, series in enumerate(axes.series)]


def _labels(x: Axis, y: Axis) -> Json:
    return {"x_label": x.label, "y_label": y.label, "x_unit": _unit(x.label), "y_unit": _unit(y.label)}


def _unit(label: str | None) -> str | None:
    found = _UNIT.search(label or "")
    return found[1] or found[2] if found else None


def _ticks(name: str, axis: Axis, ticks: list[Tick]) -> Json:
    scale = "categorical" if axis.scale == "category" else axis.scale if axis.scale in _SCALES else "unknown"
    return {
        f"{name}_ticks": [_number(tick.value) for tick in ticks],
        f"{name}_tick_labels": [tick.label for tick in ticks],
        f"{name}_scale": scale,
    }


def _points(series: Series) -> list[tuple[Coordinate, Coordinate]]:
    x, y = (series.y, series.x) if series.orientation == "horizontal" else (series.x, series.y)
    return list(zip(map(_number, x), map(_number, y), strict=True))


def _bars(group: str, series: Series) -> Iterator[Json]:
    if series.type == "histogram":
        labels = [f"{_text(low)} to {_text(high)}" for low, high in itertools.pairwise(series.edges)]
    else:
        labels = list(map(_text, series.x))
    for label, value in zip(labels, series.counts or series.y, strict=False):
        yield {"label": label, "group": group, "value": _number(value)}


def _boxes(series: Series) -> Iterator[Json]:
    for box in series.boxes:
        yield {
            "label": _text(box.label),
            "min": _number(box.whisker_low),
            "first_quartile": _number(box.q1),
            "median": _number(box.median),
            "third_quartile": _number(box.q3),
            "max": _number(box.whisker_high),
            "outliers": list(map(_number, box.outliers)),
        }


def _slices(series: Series) -> Iterator[Json]:
    """Describe a pie's slices. Its size is not read, so each has the radius that matplotlib gives by default."""
    for label, fraction in itertools.zip_longest(series.labels, series.fractions):
        angle = round(360.0 * fraction, 4) if isinstance(fraction, int | float) and 0 <= fraction <= 1 else None
        yield {"label": label or "", "angle": angle, "radius": 1.0}


def _number(value: Coordinate) -> Coordinate:
    return float(value) if isinstance(value, int) else value


def _text(value: Coordinate) -> str:
    return "" if value is None else value if isinstance(value, str) else f"{value:.12g}"
