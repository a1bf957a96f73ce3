"""The traces that share one pair of Plotly axes, as series."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts import statistics
from firecell_guest._results.charts.model import (
    Column,
    Floats,
    Series,
    Unreadable,
    box_columns,
    category_names,
    direction,
    floats,
    objects,
)
from firecell_guest._results.charts.plotly.values import array, is_array, numbers, on_scale, plain

Trace = dict[str, Any]

_STEPS = {"hv": "post", "vh": "pre", "hvh": "mid"}
_TOTALS = {"count": "size", "sum": "sum", "avg": "mean", "min": "min", "max": "max"}
_CLEAR = re.compile(r"rgba\(.*, ?0\)")
_GIVEN_BOX = ("lowerfence", "q1", "median", "q3", "upperfence")


def read_pie(trace: Trace) -> Series:
    values = numbers(trace["values"]) if "values" in trace else np.ones(len(array(trace["labels"])))
    labels = category_names(array(trace["labels"]) if "labels" in trace else range(len(values)))
    count = min(len(labels), len(values))
    sums = pd.Series(values[:count]).groupby(labels[:count], sort=False).sum(min_count=1)
    sums = sums[sums >= 0]
    columns: dict[str, Column] = {"labels": sums.index, "fractions": floats(sums / sums.sum()), "values": floats(sums)}
    return Series("pie", plain(trace.get("name")), columns)


def is_horizontal(trace: Trace) -> bool:
    if "orientation" in trace:
        return bool(trace["orientation"] == "h")
    lone = {"histogram": "y", "bar": "x", "box": "x"}.get(trace["type"])
    return trace.keys() & {"x", "y"} == {lone} and "q1" not in trace


class TraceReader:
    def __init__(self, layout: dict[str, Any], everything: list[Trace], traces: list[Trace], scales: dict[str, str]):
        self._layout = layout
        self._everything = everything
        self._traces = traces
        self._scales = scales
        self.unread: set[str] = set()

    def read(self, trace: Trace) -> Series:
        readers: dict[str, Callable[[Trace], Series]] = {
            "scatter": self._points,
            "scattergl": self._points,
            "bar": self._bars,
            "histogram": self._histogram,
            "box": self._boxes,
            "heatmap": self._heatmap,
        }
        if trace["type"] not in readers:
            raise Unreadable(trace["type"])
        series = readers[trace["type"]](trace)
        # Plotly Express numbers the frames of an image, and shows that nowhere.
        series.label = None if (trace["type"], trace.get("name")) == ("heatmap", "0") else plain(trace.get("name"))
        if "text" in trace:
            self.unread.add("text")
        return series

    def _column(self, trace: Trace, name: str, count: int) -> Column:
        if name in trace:
            return on_scale(array(trace[name]), self._scales[name])
        start = trace.get(f"{name}0", 0)
        if self._scales[name] not in ("linear", "log"):
            raise Unreadable(trace["type"])
        return floats(start + trace.get(f"d{name}", 1) * np.arange(count))

    def _coordinates(self, trace: Trace) -> dict[str, Column]:
        count = min((array(trace[name]).shape[-1] for name in "xy" if name in trace), default=0)
        columns = {name: self._column(trace, name, count)[:count] for name in "xy"}
        for name in "xy":
            if (distances := _distances(trace.get(f"error_{name}", {}), columns[name])) is not None:
                columns[f"{name}_error"] = distances
        return columns

    def _points(self, trace: Trace) -> Series:
        columns, fill = self._coordinates(trace), trace.get("fill", "none")
        traits = {"step": _STEPS.get(trace.get("line", {}).get("shape"))}
        if group := trace.get("stackgroup"):
            layers = [other for other in self._traces if other.get("stackgroup") == group]
            if any(layer.get("groupnorm") for layer in layers):
                raise Unreadable("normalised stack")
            return _turned("area", columns, is_horizontal(trace), {**traits, "stacked": len(layers) > 1})
        if fill != "none":
            return self._filled(trace, columns, traits)
        mode = trace.get("mode", "lines")
        if "lines" in mode:
            return Series("line", None, columns, traits)
        if "markers" not in mode:
            raise Unreadable("text")
        marker, count = trace.get("marker", {}), len(columns["x"])
        if is_array(marker.get("size")):
            columns["sizes"] = _padded(numbers(marker["size"]), count)
        if is_array(marker.get("color")):
            if np.isnan(colors := numbers(marker["color"])).all():
                self.unread.add("point colours")
            else:
                columns["colors"] = _padded(colors, count)
        return Series("scatter", None, columns, {"color_label": self._color_label(marker)})

    def _filled(self, trace: Trace, columns: dict[str, Column], traits: dict[str, Any]) -> Series:
        fill = trace["fill"]
        if fill in ("toself", "tonext"):
            raise Unreadable("shape")
        across, along = "yx" if fill.endswith("x") else "xy"
        place = next(place for place, other in enumerate(self._traces) if other is trace)
        earlier = [other for other in self._traces[:place] if other["type"] == trace["type"]]
        if fill.startswith("tonext") and earlier:
            below = self._coordinates(earlier[-1])
            if not np.array_equal(below[across], columns[across]) or earlier[-1].get("stackgroup"):
                self.unread.add("area")
                return Series("line", None, columns, traits)
            columns["y2"] = below[along]
        return _turned("area", columns, across == "y", traits)

    def _bars(self, trace: Trace) -> Series:
        horizontal = is_horizontal(trace)
        along = "x" if horizontal else "y"
        scale, traits = self._scales[along], self._stacking(trace)
        if scale == "category" or (scale == "datetime" and "base" not in trace):
            raise Unreadable("bar")
        columns = self._coordinates(trace)
        count = len(columns["x"])
        # Bars of one trace that share a place stand on each other, even in a group.
        if self._layout.get("barmode") != "overlay" and pd.Index(columns["y" if horizontal else "x"]).has_duplicates:
            traits["stacked"] = True
        if "base" in trace:
            bases = array(trace["base"]) if is_array(trace["base"]) else objects([trace["base"]] * count)
            columns["base"], traits["stacked"] = on_scale(bases, scale)[:count], False
        if scale == "datetime":
            columns[along] = pd.to_timedelta(numbers(trace[along])[:count], unit="ms")
        marker = trace.get("marker", {})
        if is_array(marker.get("color")) and not np.isnan(colors := numbers(marker["color"])).all():
            columns["colors"], traits["color_label"] = _padded(colors, count), self._color_label(marker)
        return _turned("bar", columns, horizontal, traits)

    def _stacking(self, trace: Trace) -> dict[str, Any]:
        bars = [other for other in self._traces if other["type"] in ("bar", "histogram")]
        beside = [other for other in bars if other.get("offsetgroup") == trace.get("offsetgroup")]
        return {"stacked": self._layout.get("barmode") in ("stack", "relative") and len(beside) > 1}

    def _histogram(self, trace: Trace) -> Series:
        horizontal = is_horizontal(trace)
        across, along = "yx" if horizontal else "xy"
        scale, traits = self._scales[across], {**direction(horizontal), **self._stacking(trace)}
        if scale not in ("linear", "category"):
            raise Unreadable("histogram")
        values = on_scale(array(trace[across]), scale)
        if scale == "category":
            if trace.get(f"{across}bins"):
                raise Unreadable("histogram")
            places, labels = pd.factorize(np.asarray(values))
            heights = _heights(trace, along, places, np.ones(len(labels)))
            return Series("bar", None, {"x": labels, "y": heights}, traits)
        bins = self._bins(trace, across)
        counts = _heights(trace, along, bins.places(floats(values), 1e-9), np.full(bins.count, bins.size))
        return Series("histogram", None, {"edges": bins.edges(), "counts": counts}, traits)

    def _bins(self, trace: Trace, across: str) -> statistics.Bins:
        if self._layout.get("barmode") == "overlay" and not trace.get("bingroup"):
            group = [trace]
        else:
            neighbours = [one for one in self._traces if one["type"] == "histogram"]
            names = {one["bingroup"] for one in neighbours if one.get("bingroup")}
            if len(names) > 1:
                raise Unreadable("histogram")
            group = [
                one for one in self._everything if one.get("bingroup") in names or any(one is n for n in neighbours)
            ]
        values = np.concatenate([numbers(one["y" if is_horizontal(one) else "x"]) for one in group])
        given = {name: value for one in reversed(group) for name, value in one.get(f"{across}bins", {}).items()}
        wanted = next(filter(None, (one.get(f"nbins{across}") for one in group)), None)
        return statistics.plotly_bins(values[np.isfinite(values)], wanted, given)

    def _boxes(self, trace: Trace) -> Series:
        horizontal = is_horizontal(trace)
        across, along = "yx" if horizontal else "xy"
        if trace.get("boxpoints") == "all" and _CLEAR.fullmatch(trace.get("line", {}).get("color", "")):
            # A strip plot is the points of a box that cannot be seen.
            values = self._column(trace, along, 0)
            return Series("scatter", None, {across: self._box_places(trace, across, len(values)), along: values})
        is_usual = trace.get("quartilemethod", "linear") == "linear" and trace.get("sizemode") != "sd"
        if not is_usual or self._scales[along] not in ("linear", "log"):
            raise Unreadable("box")
        if trace.get("boxmean"):
            self.unread.add("means")
        if "q1" in trace:
            if along in trace or not trace.keys() >= set(_GIVEN_BOX):
                raise Unreadable("box")
            five = np.column_stack([numbers(trace[name]) for name in _GIVEN_BOX])
            columns = box_columns(self._column(trace, across, len(five)), five, [np.empty(0)] * len(five))
            return Series("box", None, columns, direction(horizontal))
        values = numbers(trace[along])
        places = self._box_places(trace, across, len(values))
        samples = pd.Series(values, index=places)[np.isfinite(values)].groupby(level=0, sort=False)
        labels = pd.Index([label for label, _ in samples])
        reach = math.inf if trace.get("boxpoints") is False else 1.5
        if trace.get("boxpoints") == "all":
            self.unread.add("points")
        return statistics.boxes(labels, [floats(sample) for _, sample in samples], "hazen", reach, horizontal)

    def _box_places(self, trace: Trace, across: str, count: int) -> Column:
        # Plotly Express puts a lone box at a blank name.
        name = str(trace.get(f"{across}0", trace.get("name", ""))).strip()
        return self._column(trace, across, 0) if across in trace else objects([name] * count)

    def _heatmap(self, trace: Trace) -> Series:
        values, traits = numbers(trace["z"]), {"color_label": self._color_label(trace)}
        if values.ndim == 1:
            cells = pd.Series(values, index=[self._column(trace, name, 0) for name in "yx"]).unstack(sort=False)
            return Series("heatmap", None, {"x": cells.columns, "y": cells.index, "values": floats(cells)}, traits)
        columns: dict[str, Column] = {"values": values.T if trace.get("transpose") else values}
        for name, count in zip("yx", columns["values"].shape, strict=True):
            places = self._column(trace, name, count)
            if len(places) == count + 1 and self._scales[name] == "linear":
                places = (floats(places[1:]) + floats(places[:-1])) / 2
            if len(places) != count:
                raise Unreadable("heatmap")
            columns[name] = places
        return Series("heatmap", None, columns, traits)

    def _color_label(self, coloured: dict[str, Any]) -> str | None:
        return plain(self._layout.get(coloured.get("coloraxis", ""), coloured).get("colorbar", {}).get("title"))


def _turned(kind: str, columns: dict[str, Column], horizontal: bool, traits: dict[str, Any]) -> Series:
    swaps = {"x": "y", "y": "x", "x_error": "y_error", "y_error": "x_error"} if horizontal else {}
    turned = {swaps.get(name, name): column for name, column in columns.items()}
    return Series(kind, None, turned, {**traits, **direction(horizontal)})


def _padded(values: Floats, count: int) -> Floats:
    return np.pad(values[:count], (0, max(0, count - len(values))), constant_values=np.nan)


def _distances(errors: dict[str, Any], values: Column) -> Floats | None:
    kind = errors.get("type", "data" if "array" in errors else "percent")
    name = "array" if kind == "data" else "value"
    if not errors.get("visible", errors.keys() & {"array", "value"} or kind == "sqrt"):
        return None
    below = name if errors.get("symmetric", f"{name}minus" not in errors) else f"{name}minus"
    if kind == "data":
        return np.column_stack([_padded(numbers(errors.get(side, [])), len(values)) for side in (below, name)])
    sizes = np.abs(floats(values))
    if kind == "sqrt":
        return np.column_stack([np.sqrt(sizes)] * 2)
    unit = sizes / 100 if kind == "percent" else np.ones(len(values))
    return np.column_stack([unit * errors.get(side, 10) for side in (below, name)])


def _heights(trace: Trace, along: str, places: Any, widths: Floats) -> Floats:
    how = _TOTALS[trace.get("histfunc", "count") if along in trace else "count"]
    heights = statistics.totals(places, places if how == "size" else numbers(trace[along]), how, len(widths))
    norm, cumulative = trace.get("histnorm", ""), trace.get("cumulative", {})
    if cumulative.get("enabled") and (len(cumulative) > 1 or "density" in norm or how not in ("size", "sum")):
        raise Unreadable("histogram")
    if norm.startswith(("percent", "probability")):
        heights = heights / np.nansum(heights) * (100 if norm == "percent" else 1)
    if "density" in norm:
        heights = heights / widths
    return heights.cumsum() if cumulative.get("enabled") else heights
