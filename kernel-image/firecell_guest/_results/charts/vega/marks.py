"""The rows of one unit as series, guides and shapes, whichever way the rows were worked out."""

import functools
import math
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import (
    Column,
    Floats,
    Plot,
    Series,
    Shape,
    Unreadable,
    box_columns,
    difference,
    direction,
    floats,
    guide,
    objects,
)
from firecell_guest._results.charts.vega import grids
from firecell_guest._results.charts.vega.channels import Spec, is_discrete, is_measure, is_time
from firecell_guest._results.charts.vega.legends import Group, Legend
from firecell_guest._results.charts.vega.rows import Rows, column_of
from firecell_guest._results.charts.vega.units import POINTS, Unit

_STEPS = {"step": "mid", "step-before": "pre", "step-after": "post"}


def position(unit: Unit, rows: Rows, name: str) -> Column:
    """Return the marks' places on an axis. They are null if it does not place them."""
    return column_of(rows, name, unit.channels[name]) if name in unit.channels else objects([None] * rows.count)


def in_axis_order(unit: Unit, rows: Rows, name: str) -> Rows:
    if name not in unit.channels:
        return rows
    is_ranked = is_discrete(unit.channels[name]) and name in rows.drawn and not unit.channels[name].get("bin")
    return rows.sorted_by(rows.drawn[name] if is_ranked else rows.values[name])


def shares(unit: Unit, rows: Rows) -> list[Any]:
    """Return each value as a share of its stack."""
    values = floats(rows.values[unit.along])
    if (values < 0).any():
        raise Unreadable("normalised stack")
    for places in _stacks(unit, rows):
        values[places] /= np.nansum(values[places]) or np.nan
    return list(values.tolist())


def _with_values(rows: Rows, name: str) -> Rows:
    """Drop the marks that lack a value, as the error of a single sample does."""
    columns = [rows.values[name + end] for end in ("", "2", "Error", "Error2") if name + end in rows.values]
    return rows.only([at for at in range(rows.count) if all(one[at] is not None for one in columns)])


def _stacks(unit: Unit, rows: Rows) -> list[list[int]]:
    return rows.grouped_by([unit.across, f"{unit.across}Offset"])


class MarkReader:
    def __init__(self, legend: Legend, plot: Plot) -> None:
        self._legend, self._unit, self._plot = legend, legend.unit, plot
        self._channels, self._across, self._along = self._unit.channels, self._unit.across, self._unit.along
        # All groups have the bins of the whole unit.
        self._edges = functools.cache(functools.partial(grids.edges_of, legend.rows, self._across))

    def read(self) -> None:
        unit, rows = self._unit, self._legend.rows
        if unit.type != "arc" and self._channels.keys() & {"theta", "radius"}:
            raise Unreadable(f"{unit.type} in polar coordinates")
        if unit.type == "arc":
            self._plot.series.append(self._pie(_with_values(rows, "theta")))
        elif self._is_grid():
            self._plot.series.append(grids.heatmap(self._legend, self._plot.unread))
        else:
            is_off_zero = unit.stack == "center" and unit.type not in ("bar", "area")
            self._is_stacked = is_off_zero or (bool(unit.stack) and len(_stacks(unit, rows)) < rows.count)
            read = getattr(self, f"_{'point' if unit.type in (*POINTS, 'text') else unit.type}")
            parts = [part for group in self._legend.groups() for part in read(group)]
            self._plot.series += [part for part in parts if isinstance(part, Series)]
            self._plot.shapes += [part for part in parts if isinstance(part, Shape)]

    def _has_range(self, name: str) -> bool:
        return name in self._channels and f"{name}2" in self._legend.rows.values

    def _is_grid(self) -> bool:
        if self._unit.type not in ("rect", "bar") or self._has_range("x") or self._has_range("y"):
            return self._unit.type == "rect" and grids.is_prebinned_grid(self._unit)
        return self._unit.type == "rect" or not any(is_measure(self._channels.get(name)) for name in "xy")

    def _at(self, rows: Rows, name: str) -> Column:
        return position(self._unit, rows, name)

    def _series(self, kind: str, group: Group, rows: Rows, columns: dict[str, Column], **traits: Any) -> list[Series]:
        return [self._legend.describe(Series(kind, None, columns, traits), rows, group.label)]

    def _point(self, group: Group) -> list[Series]:
        columns = {name: self._at(group.rows, name) for name in "xy" if name in self._channels}
        if not columns and not self._channels:
            raise Unreadable(self._unit.type)
        if self._unit.type == "text":
            columns["labels"] = objects(group.rows.drawn["text"])
        if len(columns.keys() & {"x", "y"}) == 1 and self._unit.type != "text":
            return self._series("rug", group, group.rows, columns)
        columns = {**{name: self._at(group.rows, name) for name in "xy" if name not in columns}, **columns}
        return self._series("scatter", group, group.rows, columns, stacked=self._is_stacked)

    def _path(self, group: Group) -> tuple[Rows, dict[str, Any]]:
        unit, rows, across = self._unit, group.rows, self._across
        interpolation = str(unit.mark.get("interpolate"))
        step = _STEPS.get(interpolation)
        is_ordered = not unit.stack and unit.type != "errorband" and "order" in unit.encoding
        if not is_ordered and unit.mark.get("order", True) and across in self._channels:
            if not is_discrete(self._channels[across]):
                places = [place for place, at in enumerate(rows.values[across]) if at is not None]
                # Vega draws such a path downwards, or in whichever way its axis was reversed.
                is_backwards = unit.is_horizontal != _is_reversed(self._channels[across])
                rows = rows.only(places[::-1] if is_backwards else places)
                step = {"pre": "post", "post": "pre"}.get(step or "", step) if is_backwards else step
            rows = in_axis_order(unit, rows, across)
        if interpolation.endswith("closed") and unit.type != "area":
            rows = rows.only([*range(rows.count), 0])
        return rows, {"step": step, "stacked": self._is_stacked}

    def _line(self, group: Group) -> list[Series]:
        if self._has_range("x") or self._has_range("y"):
            return self._rule(group)
        rows, traits = self._path(group)
        return self._series("line", group, rows, {name: self._at(rows, name) for name in "xy"}, **traits)

    _trail = _line

    def _area(self, group: Group) -> list[Series] | list[Shape]:
        rows, traits = self._path(group)
        if self._along not in self._channels or self._has_range(self._across):
            raise Unreadable(self._unit.type)
        low, high = self._ends(rows)
        if self._across not in self._channels:
            if high is None:
                raise Unreadable(self._unit.type)
            return (
                self._shapes(group, rows, {self._along: (low, high)}) if _with_values(rows, self._along).count else []
            )
        columns = {"x": self._at(rows, self._across), "y": low, **({} if high is None else {"y2": high})}
        return self._series("area", group, rows, columns, **traits, **direction(self._unit.is_horizontal))

    _errorband = _area

    def _ends(self, rows: Rows) -> tuple[Column, Column | None]:
        """Return the values, or the two ends of their ranges."""
        along, values = self._along, rows.values
        if f"{along}Error" in values:
            middle, above = floats(values[along]), floats(values[f"{along}Error"])
            below = floats(values[f"{along}Error2"]) if f"{along}Error2" in values else -above
            ends = Rows({along: list((middle + below).tolist())}), Rows({along: list((middle + above).tolist())})
            return self._at(ends[0], along), self._at(ends[1], along)
        return self._at(rows, along), self._at(rows, f"{along}2") if self._has_range(along) else None

    def _errorbar(self, group: Group) -> list[Series]:
        rows = _with_values(in_axis_order(self._unit, group.rows, self._across), self._along)
        (low, high), at = self._ends(rows), self._at(rows, self._across)
        assert high is not None
        columns = {self._across: at, f"{self._across}2": at, self._along: low, f"{self._along}2": high}
        return self._series("segments", group, rows, columns)

    def _rule(self, group: Group) -> list[Series]:
        rows, placed = group.rows, group.rows.values.keys() & {"x", "y", "x2", "y2"}
        if placed in ({"x"}, {"y"}) and not self._legend.further(rows):
            (name,) = placed
            values = self._at(rows.only([places[0] for places in rows.grouped_by([name])]), name)
            return [guide(name, values[place : place + 1], group.label) for place in range(len(values))]
        if placed in ({"x"}, {"y"}):
            return self._series("rug", group, rows, {name: self._at(rows, name) for name in placed})
        if not placed or any(name in self._unit.encoding and name not in placed for name in ("x2", "y2")):
            raise Unreadable("rule")
        columns = {name: self._at(rows, name) for name in "xy"}
        for name in "xy":
            columns[f"{name}2"] = self._at(rows, f"{name}2") if f"{name}2" in placed else columns[name]
        if placed == {"x", "y"}:
            if not is_measure(self._channels[self._along]) or self._is_stacked:
                raise Unreadable("rule")
            columns[self._along] = np.zeros(rows.count)
        return self._series("segments", group, rows, columns)

    def _rect(self, group: Group) -> list[Series] | list[Shape]:
        rows = group.rows
        ranges = [name for name in "xy" if self._has_range(name)]
        if len(ranges) == 1 and self._channels.keys() >= {"x", "y"}:
            return self._bar(group)
        return self._shapes(group, rows, {name: (self._at(rows, name), self._at(rows, f"{name}2")) for name in ranges})

    def _shapes(self, group: Group, rows: Rows, ends: dict[str, tuple[Column, Column]]) -> list[Shape]:
        self._plot.unread.update(self._legend.left_out(rows, "shapes"))
        bounds = [
            {
                name: pd.Index(low[place : place + 1]).append(pd.Index(high[place : place + 1]))
                for name, (low, high) in ends.items()
            }
            for place, *_ in rows.grouped_by(name + end for name in ends for end in ("", "2", "Error"))
        ]
        return [Shape("span" if len(ends) == 1 else "rectangle", group.label, dict(one)) for one in bounds]

    def _bar(self, group: Group) -> list[Series] | list[Shape]:
        across, along = self._across, self._along
        is_binned = bool(self._channels.get(across, {}).get("bin")) and not is_time(self._channels[across])
        if self._has_range(along) and self._has_range(across) and not is_binned:
            return self._rect(group)
        if along not in self._channels or (f"{along}2" in self._unit.encoding) != self._has_range(along):
            raise Unreadable("bar")
        rows = in_axis_order(self._unit, group.rows, across)
        traits = {**direction(self._unit.is_horizontal), "stacked": self._is_stacked}
        ends = next((name for name in (f"{across}2", f"{across}_end") if name in rows.values), None)
        is_plain = is_binned and not self._has_range(along) and not self._legend.further(rows)
        if is_plain and ends and (bins := grids.histogram(self._unit, rows, ends, self._edges(ends))):
            return self._series("histogram", group, rows, bins, **traits)
        columns = {"x": self._at(rows, across), "y": self._at(rows, along)}
        if is_binned and ends:
            starts, stops = floats(rows.values[across]), floats(rows.values[ends])
            columns["x"], widths = (starts + stops) / 2, difference(stops, starts)
            columns.update({"widths": widths} if len(set(widths)) > 1 else {})
        if self._has_range(along):
            columns["base"], columns["y"] = columns["y"], self._lengths(rows)
        elif not is_measure(self._channels[along]):
            raise Unreadable("bar")
        return self._series("bar", group, rows, columns, **traits)

    def _lengths(self, rows: Rows) -> Column:
        channel = self._channels[self._along]
        if is_discrete(channel):
            raise Unreadable("bar")
        lengths = difference(floats(rows.values[f"{self._along}2"]), floats(rows.values[self._along]))
        return pd.to_timedelta(lengths, unit="ms") if is_time(channel) else lengths

    def _boxplot(self, group: Group) -> list[Series]:
        mark = self._unit.mark
        if not is_measure(self._channels.get(self._along)):
            raise Unreadable("boxplot")
        rows = in_axis_order(self._unit, group.rows, self._across)
        boxes = rows.grouped_by(self._channels.keys() - {self._along})
        firsts, values = rows.only([places[0] for places in boxes]), floats(rows.values[self._along])
        numbers, outliers = zip(*(_box(values[places], mark.get("extent", 1.5)) for places in boxes), strict=True)
        drawn = [some if mark.get("outliers", True) is not False else some[:0] for some in outliers]
        self._plot.unread.update(self._legend.left_out(firsts, "boxes"))
        traits = {**direction(self._unit.is_horizontal), "legend_title": group.label and self._legend.title}
        return [Series("box", group.label, box_columns(self._at(firsts, self._across), numbers, drawn), traits)]

    def _pie(self, rows: Rows) -> Series:
        theta = self._channels.get("theta", {})
        is_whole = is_measure(theta) and theta.get("stack", True) and not (theta.get("scale") or {}).keys() - {"range"}
        is_whole = is_whole and (self._unit.can_stack or rows.count == 1)
        if not is_whole or self._channels.keys() & {"theta2", "x", "y"} or (floats(rows.values["theta"]) < 0).any():
            raise Unreadable("arc")
        values = floats(rows.values["theta"])
        columns = {"labels": objects(self._legend.labels(rows)), "fractions": values / values.sum(), "values": values}
        return self._legend.describe(Series("pie", None, dict(columns), {"legend_title": self._legend.title}), rows)


def _is_reversed(channel: Spec) -> bool:
    return bool((channel.get("scale") or {}).get("reverse")) != (channel.get("sort") == "descending")


def _box(sample: Floats, extent: float | str) -> tuple[list[float], Floats]:
    """Return a box's five numbers and its outliers. Whiskers end at the last value within `extent` box heights."""
    sample = np.sort(sample)
    q1, median, q3 = np.interp(np.array([0.25, 0.5, 0.75]) * (len(sample) - 1), np.arange(len(sample)), sample)
    reach = math.inf if isinstance(extent, str) else extent * (q3 - q1)
    within = (sample >= q1 - reach) & (sample <= q3 + reach)
    return [sample[within].min(initial=q1), q1, median, q3, sample[within].max(initial=q3)], sample[~within]
