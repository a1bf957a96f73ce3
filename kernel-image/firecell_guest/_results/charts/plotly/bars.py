"""Plotly's bars, funnels, waterfalls and candlesticks, and the stacks that bars and histograms make."""

from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Column, Floats, Series, Unreadable, floats, objects, round_off
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.labels import or_unread, point_labels, skip_labels
from firecell_guest._results.charts.plotly.points import add_errors, angles, are_markers_hidden, turned
from firecell_guest._results.charts.plotly.styles import add_styles
from firecell_guest._results.charts.plotly.subplots import Subplot
from firecell_guest._results.charts.plotly.values import blanked, has_repeats, numbers, padded, to_durations, varies

_PRICES = ("open", "high", "low", "close")
_BARS = ("bar", "histogram")
_STACKED_TYPES = {"bar": "bar", "histogram": "bar", "funnel": "funnel", "barpolar": "barpolar"}


def read_bars(trace: Trace, subplot: Subplot) -> list[Series]:
    across, along = ("x", "y") if trace.type == "barpolar" else trace.sides
    scale = subplot.scales[along]
    if scale.is_categorical or (scale.type == "date" and ("base" not in trace or trace.type != "bar")):
        raise Unreadable(trace.type)
    places = subplot.coordinates(trace)
    series = Series("bar", None, dict(places))
    if trace.type == "barpolar":
        series.columns["x"] = angles(trace, subplot, places["x"])
    if trace.type == "waterfall":
        series.columns["base"], series.columns[along] = _floating(trace, floats(places[along]))
    elif "base" in trace:
        bases = scale.column(_for_each(trace, "base", series.size))
        series.columns["base"] = np.nan_to_num(bases) if scale.is_numeric else bases
    if scale.type == "date":
        series.columns[along] = to_durations(_lengths(trace, along)[: series.size])
    _add_widths(series, trace, subplot, across)
    add_errors(series, trace, subplot)
    add_styles(series, trace, subplot)
    own = {**places, "label": places[across]}
    _add_labels(
        series, trace, subplot, own if subplot.figure.layout.get("barnorm") else {**own, "value": places[along]}
    )
    # Plotly draws no bar for a missing name, or for one that the axis cannot place.
    if (is_lost := pd.isna(series.columns[across])).any():
        series = series.only(~is_lost, None)
    return [turned(series, "bar", across == "y")]


def _for_each(trace: Trace, path: str, count: int) -> Any:
    return padded(trace.array(path), count) if trace.has_array(path) else objects([trace[path]] * count)


def _lengths(trace: Trace, along: str) -> Floats:
    lengths = trace.numbers(along)
    if np.isnan(lengths).all():
        raise Unreadable("dates as lengths")
    return lengths


def _floating(trace: Trace, amounts: Floats) -> tuple[Floats, Floats]:
    """Return where each bar of a waterfall starts, and how long it is."""
    starts, lengths, total = np.zeros(len(amounts)), np.nan_to_num(amounts), 0.0
    for place, measure in enumerate(padded(trace.array("measure"), len(amounts))):
        if measure in ("total", "t"):
            lengths[place] = total
        elif measure not in ("absolute", "a"):
            starts[place] = total
        total = starts[place] + lengths[place]
    reach = np.abs(lengths).max(initial=0)
    return round_off(starts, reach) + trace.get("base", 0), round_off(lengths, reach)


def _add_widths(series: Series, trace: Trace, subplot: Subplot, across: str) -> None:
    if "width" not in trace:
        return
    widths = numbers(_for_each(trace, "width", series.size))
    if not varies(widths) and subplot.figure.once(_single_widths, subplot, trace.type) <= {*widths[:1]}:
        return
    scale = subplot.scales[across]
    if trace.type == "barpolar" and scale.is_numeric:
        widths = floats(angles(trace, subplot, widths))
    series.columns["widths"] = to_durations(widths) if scale.type == "date" else widths
    if "offset" in trace and scale.type == "linear" and trace.type != "barpolar":
        # Widths reach to both sides of a position, but an offset is that of a bar's edge.
        series.columns[across] = series.columns[across] + numbers(_for_each(trace, "offset", series.size)) + widths / 2


def _single_widths(subplot: Subplot, kind: str) -> set[float]:
    return {
        one["width"] for one in subplot.traces if one.type == kind and "width" in one and not one.has_array("width")
    }


def _add_labels(series: Series, trace: Trace, subplot: Subplot, own: dict[str, Column]) -> None:
    where = _for_each(trace, "textposition", series.size) if "textposition" in trace else objects([])
    is_hidden = trace.type == "barpolar" or (where.size and (where == "none").all())
    if is_hidden or ("text" not in trace.get("textinfo", "text") and not trace.peek("texttemplate")):
        skip_labels(trace)
        return
    with or_unread(subplot.plot, "text"):
        if (labels := point_labels(trace, subplot, (series.size,), own, trace.type == "bar")) is not None:
            series.columns["labels"] = blanked(labels, where == "none") if where.size else labels


def read_candlesticks(trace: Trace, subplot: Subplot) -> list[Series]:
    prices = {name: trace.numbers(name) for name in _PRICES}
    columns = {"x": subplot.scales["x"].coordinates(trace, "x", len(prices["open"])), **prices}
    count = min(map(len, columns.values()))
    skip_labels(trace)
    return [Series("candlestick", None, {name: column[:count] for name, column in columns.items()})]


def arrange_bars(subplot: Subplot, read: dict[Trace, list[Series]]) -> None:
    """Mark the bars that stand on others, scale normalised stacks, and drop the bars that cannot be seen.

    `read` has the series of each trace that could be read, and is changed in place.
    """
    layout = subplot.figure.layout
    modes = {"bar": layout.get("barmode", "group"), "funnel": layout.get("funnelmode", "stack")}
    if subplot.name:
        modes["barpolar"] = layout.part(subplot.name).get("barmode", "stack")
    norm = layout.get("barnorm")
    stacks: dict[Any, list[Trace]] = {}
    for trace in subplot.traces:
        if kind := _STACKED_TYPES.get(trace.type):
            # Bars that stand side by side are normalised as if they were a stack.
            is_piled = modes[kind] != "overlay" and (modes[kind] != "group" or norm) and "base" not in trace
            stacks.setdefault((kind, trace.sides, trace.get("offsetgroup") or None) if is_piled else trace, []).append(
                trace
            )
    for traces in stacks.values():
        mode = modes[_STACKED_TYPES[traces[0].type]]
        layers = [series for trace in traces for series in read.get(trace, [])]
        is_free = mode == "overlay" or "base" in traces[0] or (mode == "group" and "offset" in traces[0])
        for layer in layers:
            is_split = layer.type == "bar" and not is_free and has_repeats(layer.columns["x"])
            layer.traits["stacked"] = (len(traces) > 1 and mode != "group") or is_split
        hidden = [trace for trace in traces if trace.get("opacity") == 0 or are_markers_hidden(trace)]
        is_raised = hidden and len(traces) > 1 and mode != "group"
        try:
            if norm and traces[0].type in _BARS:
                if (
                    is_free
                    or len(layers) < len(traces)
                    or (mode == "group" and not _are_plain(traces, layers, subplot))
                ):
                    raise Unreadable("normalised stack")
                _normalise(layers, mode == "relative", 100 if norm == "percent" else 1)
            if is_raised:
                if len(layers) < len(traces):
                    raise Unreadable("stack")
                _raise_on_bases(layers, mode == "relative")
        except Unreadable as unreadable:
            subplot.plot.unread.add(str(unreadable))
            hidden = traces
        for trace in hidden:
            if any("labels" in series.columns for series in read.pop(trace, [])):
                subplot.plot.unread.add("text")


def _are_plain(traces: list[Trace], layers: list[Series], subplot: Subplot) -> bool:
    """Tell whether bars that stand side by side have one piece each, and all of them or none an `offsetgroup`."""
    is_mixed = len({bool(trace.get("offsetgroup")) for trace in subplot.traces if trace.type in _BARS}) > 1
    return not (is_mixed or any(one.traits["stacked"] for one in layers) or any("offset" in one for one in traces))


def _pieces(layers: list[Series], are_signs_apart: bool) -> tuple[Floats, Any, Any]:
    """Return the heights of all the pieces of a stack, a number for the pile of each, and where each layer ends."""
    if len({layer.type for layer in layers}) > 1 or any(_heights(layer).dtype.kind != "f" for layer in layers):
        raise Unreadable("stack")
    heights = np.concatenate([_heights(layer) for layer in layers])
    at = np.concatenate([layer.columns.get("edges", layer.columns.get("x", []))[: layer.size] for layer in layers])
    piles = 2 * (pd.factorize(at)[0] + 1) + ((heights < 0) & are_signs_apart)
    return heights, piles, np.cumsum([layer.size for layer in layers])[:-1]


def _heights(layer: Series) -> Column:
    return layer.columns["counts" if layer.type == "histogram" else "y"]


def _normalise(layers: list[Series], are_signs_apart: bool, whole: float) -> None:
    if any("y_error" in layer.columns for layer in layers):
        raise Unreadable("normalised stack")
    heights, piles, ends = _pieces(layers, are_signs_apart)
    totals = np.abs(np.bincount(piles, np.nan_to_num(heights)))[piles]
    if ((totals == 0) & (np.nan_to_num(heights) != 0)).any():
        raise Unreadable("normalised stack")
    for layer, shares in zip(layers, np.split(heights / np.where(totals, totals, 1) * whole, ends), strict=True):
        layer.columns["counts" if layer.type == "histogram" else "y"] = shares


def _raise_on_bases(layers: list[Series], are_signs_apart: bool) -> None:
    """Give each layer of a stack the height at which it starts, since one below it cannot be seen."""
    if layers[0].type == "histogram":
        raise Unreadable("stack")
    heights, piles, ends = _pieces(layers, are_signs_apart)
    heights = np.nan_to_num(heights)
    tops = floats(pd.Series(heights).groupby(piles).cumsum())
    for layer, bases in zip(layers, np.split(round_off(tops - heights, np.abs(tops).max()), ends), strict=True):
        layer.columns["base"], layer.traits["stacked"] = bases, False
