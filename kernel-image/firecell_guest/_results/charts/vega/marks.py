"""One Vega-Lite mark as series, one for each group of rows that its legend tells apart."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts import statistics
from firecell_guest._results.charts.model import Column, Series, Unreadable, direction, floats, guide, names, objects
from firecell_guest._results.charts.vega import fields
from firecell_guest._results.charts.vega.fields import Spec, is_discrete, is_measure

_TYPES = {
    **dict.fromkeys(("point", "circle", "square", "tick"), "scatter"),
    **dict.fromkeys(("line", "trail"), "line"),
    "bar": "bar",
    "area": "area",
    "errorband": "area",
    "arc": "pie",
    "rect": "heatmap",
    "boxplot": "box",
}
_STEPS = {"step": "mid", "step-before": "pre", "step-after": "post"}
_GROUPINGS = ("color", "fill", "stroke", "shape", "strokeDash", "opacity", "detail", "xOffset", "yOffset")


def read_marks(unit: Spec, frame: pd.DataFrame, whole: pd.DataFrame) -> list[Series]:
    name = fields.mark_of(unit)["type"]
    if name == "rule":
        return _guides(unit, frame, whole)
    if name not in _TYPES:
        raise Unreadable(name)
    return _VegaMarkReader(unit, frame, whole).read()


def _guides(unit: Spec, frame: pd.DataFrame, whole: pd.DataFrame) -> list[Series]:
    channels = fields.channels_of(unit)
    placed = unit["encoding"].keys() & {"x", "y", "x2", "y2"}
    name = "".join(placed)
    if name not in ("x", "y") or channels.keys() - {name, "tooltip"} or unit["encoding"][name].get("bin"):
        raise Unreadable("guide line")
    if name in channels:
        values = fields.in_user_terms(fields.evaluate(channels, frame, whole)[name].dropna(), channels[name])
    elif isinstance(datum := unit["encoding"][name].get("datum"), int | float):
        values = floats([datum])
    else:
        raise Unreadable("guide line")
    distinct = pd.Index(values).unique()
    return [guide(name, distinct[place : place + 1]) for place in range(len(distinct))]


class _VegaMarkReader:
    def __init__(self, unit: Spec, frame: pd.DataFrame, whole: pd.DataFrame) -> None:
        self._mark, self._channels = fields.mark_of(unit), fields.channels_of(unit)
        self._type, self._whole = _TYPES[self._mark["type"]], whole
        self._horizontal = self._type != "scatter" and self._is_horizontal()
        self._across, self._along = "yx" if self._horizontal else "xy"
        binned = {name for name, channel in self._channels.items() if channel.get("bin")}
        imputes = any(channel.get("impute") for channel in self._channels.values())
        if imputes or binned - ({self._across} if self._type == "bar" else set()):
            raise Unreadable(self._mark["type"])
        if self._mark["type"] == "errorband" and f"{self._along}2" not in self._channels:
            raise Unreadable("errorband")
        self._table = fields.evaluate(self._channels, frame, whole)
        for name in self._channels.keys() & {"x", "y"}:
            domain = (self._channels[name].get("scale") or {}).get("domain")
            if is_discrete(self._channels[name]) and isinstance(domain, list) and set(self._table[name]) - set(domain):
                raise Unreadable("marks outside the scale")

    def read(self) -> list[Series]:
        if self._type == "pie":
            return [self._pie()]
        if self._type == "heatmap":
            return [self._heatmap()]
        groups = list(self._groups())
        everything = []
        for label, rows in groups:
            series = self._boxes(rows) if self._type == "box" else self._points(rows)
            series.label = label
            if self._type in ("bar", "area"):
                # Bars of one group that share a place also stand on each other.
                repeats = series.type == "bar" and pd.Index(series.columns["x"]).has_duplicates
                is_stacked = self._stacks() and (len(groups) > 1 or repeats)
                series.traits.update(direction(self._horizontal), stacked=is_stacked)
            everything.append(series)
        if self._channels.get(self._along, {}).get("stack") == "normalize":
            if self._type not in ("bar", "area") or not self._stacks():
                raise Unreadable("normalised stack")
            statistics.to_shares(everything, 1)
        return everything

    def _is_horizontal(self) -> bool:
        x, y = self._channels.get("x"), self._channels.get("y")
        if "orient" in self._mark:
            return bool(self._mark["orient"] == "horizontal")
        if self._channels.keys() & {"x2", "y2"}:
            return "x2" in self._channels
        if x and y and is_measure(x) and is_measure(y):
            return "aggregate" in x and "aggregate" not in y
        return is_measure(x)

    def _stacks(self) -> bool:
        stack = self._channels[self._along].get("stack", True)
        return bool(stack) and not self._channels.keys() & {f"{self._across}Offset", f"{self._along}2"}

    def _groups(self) -> Iterator[tuple[str | None, pd.DataFrame]]:
        channels, is_path = self._channels, self._type in ("line", "area")
        # A colour that only repeats the categories is mere colouring.
        repeated = None if is_path or self._type == "scatter" else channels.get(self._across, {}).get("field")
        by_field = {
            channels[name].get("field"): name
            for name in reversed((*_GROUPINGS, *(["size"] if is_path else [])))
            if name in channels and (is_path or not is_measure(channels[name])) and "aggregate" not in channels[name]
        }
        keys = [name for field, name in reversed(by_field.items()) if field != repeated]
        if not keys:
            yield None, self._table
            return
        for _, rows in self._table.groupby(keys, dropna=False):
            yield ", ".join(str(self._column(rows[:1], name)[0]) for name in keys), rows

    def _column(self, rows: pd.DataFrame, name: str) -> Column:
        if name not in self._channels:
            return objects([None] * len(rows))
        return fields.in_user_terms(rows[name], self._channels[name if name[-1] != "2" else name[0]])

    def _ordered(self, rows: pd.DataFrame) -> pd.DataFrame:
        if self._type == "line" and "order" in self._channels:
            is_ascending = self._channels["order"].get("sort") != "descending"
            return rows.sort_values("order", kind="stable", ascending=is_ascending)
        if self._type == "scatter" or self._across not in self._channels:
            return rows
        return _sorted(rows, self._across, self._channels[self._across])

    def _points(self, rows: pd.DataFrame) -> Series:
        channels, across, along = self._channels, self._across, self._along
        if channels.get(across, {}).get("bin"):
            edges = fields.bins_of(self._whole, channels[across]).edges()
            if rows[across].dropna().duplicated().any():
                raise Unreadable("histogram")
            counts = statistics.totals(rows[across], rows[along], "sum", len(edges) - 1)
            if channels[along].get("aggregate") not in ("count", "sum"):
                counts[~np.isin(np.arange(len(counts)), rows[across])] = np.nan
            return Series("histogram", None, {"edges": edges, "counts": counts})
        rows = self._ordered(rows)
        x, y = (across, along) if self._type in ("bar", "area") else "xy"
        columns = {"x": self._column(rows, x), "y": self._column(rows, y)}
        traits: dict[str, Any] = {"step": _STEPS.get(self._mark.get("interpolate", ""))}
        if self._type == "area" and f"{y}2" in channels:
            columns["y2"] = self._column(rows, f"{y}2")
        elif self._type == "bar" and f"{y}2" in channels and f"{x}2" not in channels:
            columns["base"], columns["y"] = columns["y"], pd.Index(rows[f"{y}2"] - rows[y])
        elif self._type == "bar" and (f"{x}2" in channels or not is_measure(channels.get(y))):
            raise Unreadable("bar")
        if self._type == "scatter" and "size" in channels:
            columns["sizes"] = self._column(rows, "size")
        if self._type in ("scatter", "bar") and is_measure(channels.get("color")):
            columns["colors"], traits["color_label"] = self._column(rows, "color"), fields.title_of(channels["color"])
        return Series(self._type, None, columns, traits)

    def _boxes(self, rows: pd.DataFrame) -> Series:
        rows = self._ordered(rows.dropna(subset=[self._along]))
        places, labels = pd.factorize(pd.Index(self._column(rows, self._across)), use_na_sentinel=False)
        samples = [floats(rows[self._along])[places == place] for place in range(len(labels))]
        extent = self._mark.get("extent", 1.5)
        reach = math.inf if extent == "min-max" else extent
        return statistics.boxes(labels, samples, "linear", reach, self._horizontal)

    def _pie(self) -> Series:
        theta = self._channels.get("theta", {})
        if not is_measure(theta) or self._channels.keys() & {"theta2", "radius"} or theta.get("scale"):
            raise Unreadable("arc")
        rows = self._table.dropna(subset=["theta"])
        values = floats(rows["theta"])
        if (values < 0).any() or not theta.get("stack", True):
            raise Unreadable("arc")
        labels = names(self._column(rows, "color"))
        return Series("pie", None, {"labels": labels, "fractions": values / values.sum(), "values": values})

    def _heatmap(self) -> Series:
        channels = self._channels
        are_cells = all(is_discrete(channels[name]) or "timeUnit" in channels[name] for name in "xy")
        if not (are_cells and is_measure(channels.get("color"))) or self._table.duplicated(["x", "y"]).any():
            raise Unreadable("rect")
        x, y = (_sorted(self._table.drop_duplicates(name), name, channels[name]) for name in "xy")
        cells = self._table.pivot(index="y", columns="x", values="color").reindex(index=y["y"], columns=x["x"])
        columns = {"x": self._column(x, "x"), "y": self._column(y, "y"), "values": floats(cells)}
        return Series("heatmap", None, columns, {"color_label": fields.title_of(channels["color"])})


def _sorted(rows: pd.DataFrame, name: str, channel: Spec) -> pd.DataFrame:
    order = channel.get("sort", "ascending")
    if isinstance(order, list):
        ranks = {value: rank for rank, value in enumerate(order)}
        return rows.sort_values(name, key=lambda column: column.map(ranks), kind="stable")
    if order in ("ascending", "descending"):
        return rows.sort_values(name, ascending=order == "ascending", kind="stable")
    if isinstance(order, str) and order.removeprefix("-") in rows:
        return rows.sort_values(order.removeprefix("-"), ascending=not order.startswith("-"), kind="stable")
    return rows
