"""Plotly's histograms of one and two dimensions: which traces share their bins, and what falls in each."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Column, Floats, Series, Unreadable, direction, objects
from firecell_guest._results.charts.plotly import bins, values
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.grids import finish_grid
from firecell_guest._results.charts.plotly.labels import or_unread, point_labels, skip_labels
from firecell_guest._results.charts.plotly.scales import Scale
from firecell_guest._results.charts.plotly.subplots import Figure, Subplot, axis_ids

_TOTALS = {"avg": "mean", "min": "min", "max": "max"}
_OPTIONS = [f"{name}bins.{option}" for name in "xy" for option in ("start", "end", "size")]
_OPTIONS += ["nbinsx", "nbinsy", "bingroup", "xbingroup", "ybingroup"]
_MAX_CELLS = 4_000_000


@dataclass
class _Binned:
    """The bin of each of a trace's values. Bins have `edges`, or else are the categories `names`."""

    places: Floats
    widths: Floats
    edges: Column | None = None
    names: Column | None = None


def read_histogram(trace: Trace, subplot: Subplot) -> list[Series]:
    across, along = trace.sides
    is_cumulative = trace.get("cumulative.enabled")
    trace.skip(*_OPTIONS, "cumulative.currentbin", along)
    if not trace.array(across).size:
        return []
    binned = _bin(trace, across, subplot, is_cumulative)
    heights = _heights(trace, along, binned.places, np.ones(len(binned.widths)) if is_cumulative else binned.widths)
    if is_cumulative:
        heights = _accumulated(trace, np.nan_to_num(heights))
    if binned.edges is None:
        series = Series("bar", None, {"x": np.asarray(binned.names), "y": heights}, direction(across == "y"))
    else:
        series = Series("histogram", None, {"edges": binned.edges, "counts": heights}, direction(across == "y"))
    with or_unread(subplot.plot, "text"):
        own: dict[str, Column] = {along: heights, "value": heights, across: np.zeros(len(heights), dtype="M8[s]")}
        if (
            trace.get("textposition") != "none"
            and point_labels(trace, subplot, (len(heights),), own, False) is not None
        ):
            raise Unreadable("text")
    skip_labels(trace)
    return [series]


def read_histogram_2d(trace: Trace, subplot: Subplot) -> list[Series]:
    trace.skip(*_OPTIONS, "z", "marker.color")
    if not (count := min(trace.array(name).shape[-1] for name in "xy")):
        return []
    x, y = (_bin(trace, name, subplot, True) for name in "xy")
    if len(x.widths) * len(y.widths) > _MAX_CELLS:
        raise Unreadable(trace.type)
    across = np.where((x.places >= 0) & (x.places < len(x.widths)), x.places, np.nan)
    cells = y.places[:count] * len(x.widths) + across[:count]
    heights = _heights(trace, "z" if "z" in trace else "marker.color", cells, np.outer(y.widths, x.widths).ravel())
    columns: dict[str, Column] = {"values": heights.reshape(len(y.widths), -1)}
    for name, binned in (("x", x), ("y", y)):
        if binned.edges is None:
            columns[name] = np.asarray(binned.names)
        else:
            columns[name] = binned.edges[:-1] + np.diff(binned.edges) / 2
            columns |= {f"{name}_edges": binned.edges} if trace.type == "histogram2d" else {}
    return [finish_grid(columns, trace, subplot)]


def _bin(trace: Trace, name: str, subplot: Subplot, is_ordered: bool) -> _Binned:
    scale = subplot.scales[name]
    group = subplot.figure.once(_groups, subplot.figure)[trace, name]
    if scale.is_categorical:
        if any(group.option(option) is not None for option in ("start", "end")) or group.option("size") not in (
            None,
            1,
        ):
            raise Unreadable(trace.type)
        return _by_category(trace, name, scale, group if is_ordered else None)
    if scale.type == "log":
        raise Unreadable(trace.type)
    edges, step = group.edges(trace, name)
    shown = values.to_dates(edges) if scale.type == "date" else edges
    widths = np.diff(edges) if step.is_months else np.full(len(edges) - 1, step.size)
    return _Binned(step.places(group.sample(trace, name), edges), widths, edges=shown)


def _by_category(trace: Trace, name: str, scale: Scale, group: "_Group | None") -> _Binned:
    """Count by category. With a `group`, the bins are all those from its first category to its last, in order."""
    places, names = pd.factorize(scale.column(trace.array(name)))
    if group:
        if trace.type == "histogram2dcontour" or trace.peek("cumulative.currentbin", "include") != "include":
            raise Unreadable(trace.type)
        try:
            order = pd.Index(scale.categories())
        except Unreadable:
            if trace.type == "histogram":
                raise
        else:
            everyone = np.concatenate([scale.column(one.array(at)) for one, at in group.members])
            used = np.flatnonzero(order.isin(everyone))
            order = order[used[0] : used[-1] + 1]
            places, names = np.append(order.get_indexer(pd.Index(names)), -1)[places], objects(order)
    return _Binned(places.astype(float), np.ones(len(names)), names=names)


def _heights(trace: Trace, weighted_by: str, places: Floats, widths: Floats) -> Floats:
    how = trace.get("histfunc", "count")
    inside = (places >= 0) & (places < len(widths))
    if how == "count" or not trace.has_array(weighted_by):
        heights = np.bincount(places[inside].astype(np.intp), minlength=len(widths)).astype(float)
    else:
        weights = values.padded(trace.numbers(weighted_by), len(places))
        inside &= np.isfinite(weights)
        at, weights = places[inside].astype(np.intp), weights[inside]
        if how == "sum":
            heights = np.bincount(at, weights, len(widths)).astype(float)
        else:
            heights = pd.Series(weights).groupby(at).agg(_TOTALS[how]).reindex(range(len(widths))).to_numpy()
    if norm := trace.get("histnorm"):
        heights = np.nan_to_num(heights)
        with np.errstate(all="ignore"):
            heights = heights if norm == "density" else heights / heights.sum() * (100 if norm == "percent" else 1)
        heights = heights / widths if "density" in norm else heights
    return heights


def _accumulated(trace: Trace, heights: Floats) -> Floats:
    way = -1 if trace.get("cumulative.direction") == "decreasing" else 1
    sums = heights[::way].cumsum()
    before = np.concatenate([[0], sums[:-1]])
    current = trace.get("cumulative.currentbin", "include")
    return np.asarray(sums if current == "include" else before if current == "exclude" else (before + sums) / 2)[::way]


class _Group:
    """Traces that have bins of one size, on one grid. Each is a member with the axis along which it is binned."""

    def __init__(self, figure: Figure, scale: Scale) -> None:
        self.members: list[tuple[Trace, str]] = []
        self._figure, self._scale, self._is_date = figure, scale, scale.type == "date"
        self._samples: dict[tuple[Trace, str], Floats] = {}

    def option(self, name: str) -> Any:
        paths = ((trace, f"nbins{at}" if name == "nbins" else f"{at}bins.{name}") for trace, at in self.members)
        return next((trace[path] for trace, path in paths if path in trace), None)

    def sample(self, trace: Trace, name: str) -> Floats:
        if (trace, name) not in self._samples:
            self._samples[trace, name] = self._amounts(trace.array(name))
        return self._samples[trace, name]

    def _amounts(self, given: values.Array) -> Floats:
        column = self._scale.column(given)
        return values.to_milliseconds(column) if self._is_date else column

    def _amount(self, given: Any) -> float | None:
        return None if given is None or math.isnan(amount := self._amounts(objects([given]))[0]) else float(amount)

    @functools.cached_property
    def _all(self) -> Floats:
        samples = [self.sample(*member) for member in self.members]
        return samples[0] if len(samples) == 1 else np.concatenate(samples)

    @functools.cached_property
    def _automatic(self) -> tuple[float, float, bins.Step]:
        types = {trace.type for trace, _ in self.members}
        given = bins.given_step(self.option("size"), self._is_date)
        start, end, step = bins.automatic_bins(
            self._all, given, self.option("nbins"), self._is_date, types != {"histogram"}
        )
        if "histogram2dcontour" in types:
            # Empty bins all around let the contours close.
            start, end = start if given else step.after(start, -1), step.after(end)
        last = self.members[-1][0]
        if last.peek("cumulative.enabled") and last.peek("cumulative.currentbin", "include") != "include":
            is_falling = last.peek("cumulative.direction") == "decreasing"
            start, end = (step.after(start, -1), end) if is_falling else (start, step.after(end))
        return start, end, step

    @functools.cached_property
    def _is_lone_value(self) -> bool:
        trace = self.members[0][0]
        is_overlaid = self._figure.layout.get("barmode") == "overlay" and trace.type == "histogram"
        is_free = is_overlaid and not trace.peek("bingroup") and not self.option("size")
        return is_free and np.nanmin(self._all) == np.nanmax(self._all)

    def _around_lone_value(self) -> tuple[Floats, bins.Step]:
        """Return one bin that is as narrow as the narrowest of the histograms that it overlays."""
        trace, name = self.members[0]
        groups = self._figure.once(_groups, self._figure)
        beside = [
            group
            for (other, at), group in groups.items()
            if at == name and other.type == "histogram" and other.is_drawn and axis_ids(other) == axis_ids(trace)
        ]
        steps = [group._automatic[2] for group in beside if not group._is_lone_value]
        has_ends = any(self.option(one) is not None for one in ("start", "end"))
        if (
            has_ends
            or any(step.is_months for step in steps)
            or trace.peek("cumulative.currentbin", "include") != "include"
        ):
            raise Unreadable("histogram")
        middles = np.array([np.nanmin(group._all) for group in beside])
        size = min(step.size for step in steps) if steps else bins.least_gap(middles)
        return np.nanmin(self._all) + np.array([-size, size]) / 2, bins.Step(size)

    def edges(self, trace: Trace, name: str) -> tuple[Floats, bins.Step]:
        """Return a member's edges. If any member sets an end, the others reach only as far as their own values."""
        if self._is_lone_value:
            return self._around_lone_value()
        start, end, step = self._automatic
        own_start, own_end = (self._amount(trace.peek(f"{name}bins.{one}")) for one in ("start", "end"))
        if (origin := self._amount(self.option("start"))) is not None:
            start = origin
            if own_start != origin:
                low = float(np.nanmin(self.sample(trace, name))) if own_start is None else own_start
                start = step.first_from(low - (step.after(low) - low) * 1e-4, origin)
                start = step.after(start, -1) if start > low else start
        if self.option("end") is not None:
            end = float(np.nanmax(self.sample(trace, name))) if own_end is None else own_end
        return step.edges(start, end), step


def _groups(figure: Figure) -> dict[tuple[Trace, str], _Group]:
    """Find each histogram's group. Bars that stand beside or on each other share one, whatever their `bingroup`."""
    mode = figure.layout.get("barmode", "group")
    listed = [trace for trace in figure.traces if trace.type.startswith("histogram") and trace.get("visible", True)]
    neighbours: dict[Any, list[Trace]] = {}
    for trace in listed:
        if trace.type == "histogram" and mode != "overlay" and trace.array(across := trace.sides[0]).size:
            leaders = {name: figure.leader_of(axis) for name, axis in axis_ids(trace).items()}
            is_aligned = mode == "group" and trace.peek("alignmentgroup")
            neighbours.setdefault(leaders[across] if is_aligned else (*leaders.values(), across), []).append(trace)
    names = {
        (trace, trace.sides[0]): traces[0].peek("bingroup") or (key,)
        for key, traces in neighbours.items()
        for trace in traces * (len(traces) > 1)
    }
    lone = [trace for traces in neighbours.values() if len(traces) == 1 for trace in traces]
    for trace in [trace for trace in listed if trace.type != "histogram" or mode == "overlay"] + lone:
        group = trace.peek("bingroup")
        if trace.type != "histogram":
            names |= {(trace, at): trace.peek(f"{at}bingroup") or (group and f"{group}__{at}") for at in "xy"}
        elif trace.array(trace.sides[0]).size:
            names[trace, trace.sides[0]] = group
    groups: dict[Any, _Group] = {}
    found = {}
    for (trace, at), name in names.items():
        scale = figure.scale(axis_ids(trace)[at])
        found[trace, at] = groups.setdefault((name or (trace, at), scale.type), _Group(figure, scale))
        found[trace, at].members.append((trace, at))
    return found
