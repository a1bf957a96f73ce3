"""One axis of a Plotly figure: its type, the values on it, and the names that its ticks give them."""

import functools
import math
import re
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Axis, Column, Plot, Series, Unreadable, objects
from firecell_guest._results.charts.plotly import values
from firecell_guest._results.charts.plotly.attributes import Attributes, Trace
from firecell_guest._results.charts.plotly.values import Array, number, numbers, plain, texts

_MAX_TICKS = 100
_TYPES = ("linear", "log", "date", "category", "multicategory")
_GRIDS = ("heatmap", "contour")
_SYMBOLS = re.compile(r"[^\w.+-]")


class Scale:
    """`users` are the traces on the axis, each with the name of its attribute that lies along it.

    `sharers` are those on it or on an axis that matches it, since such axes have the same categories.
    """

    def __init__(self, options: Attributes, users: list[tuple[Trace, str]], numerals: str | None) -> None:
        self.options, self.users, self.sharers = options, users, users
        self.type = options.get("type") if options.get("type") in _TYPES else self._detect(numerals)
        self.is_categorical = self.type.endswith("category")
        self.is_numeric = self.type in ("linear", "log")
        self._has_positions = False

    def _detect(self, numerals: str | None) -> str:
        is_strict = self.options.get("autotypenumbers", numerals) == "strict"
        for trace, name in self.users:
            is_box = trace.type in ("box", "violin")
            if (own := trace.array(name)).size:
                if trace.type == "histogram" and name == trace.sides[1]:
                    return "linear"
                is_nested = own.ndim == 2 and trace.type not in ("surface", "carpet")
                is_samples = is_box and name == trace.sides[1]
                return "multicategory" if is_nested and not is_samples else values.axis_type(own, is_strict)
            if trace.peek(f"{name}0"):
                return values.axis_type(objects([trace.peek(f"{name}0")]), is_strict)
            if is_box and name == trace.sides[0] and "q1" not in trace and f"{name}0" not in trace:
                boxes = (other for other, _ in self.users if other.type in ("box", "violin"))
                places = [box.array(name)[0] if box.array(name).size else box.peek("name", "text") for box in boxes]
                return values.axis_type(objects(places), is_strict)
        return "linear"

    def column(self, given: Array) -> Array:
        """Return a trace's values in the terms of this axis."""
        if self.is_categorical:
            names = self._names(given)
            return objects(map(self._aliases.get, names, names)) if self._aliases else names
        if given.ndim != 1:
            raise Unreadable("nested values")
        return values.dates(given) if self.type == "date" else numbers(given)

    def _names(self, given: Array) -> Array:
        if given.ndim == 1:
            return texts(given)
        if self.type != "multicategory":
            raise Unreadable("nested values")
        pairs = zip(texts(given[0]), texts(given[1]), strict=True)
        return objects(None if None in pair else f"({pair[0]}, {pair[1]})" for pair in pairs)

    def coordinates(self, trace: Trace, name: str, count: int) -> Array:
        """Return a trace's values along this axis, or the `count` that it gives as a start and a step."""
        start, step = trace.get(f"{name}0", 0), trace.get(f"d{name}", 1)
        if trace.has_array(name):
            return self.column(trace.array(name))
        if self.type == "date":
            first = values.to_milliseconds(values.dates(objects([start or "1970"])))
            return values.to_dates(first + step * np.arange(count))
        if self.is_categorical:
            # Any other trace makes a new category of its start, and goes on past the end of the axis.
            if trace.type not in _GRIDS:
                raise Unreadable(trace.type)
            return self.places([self._position(start) + step * place for place in range(count)])
        return np.asarray(number(start) + step * np.arange(count, dtype=float))

    def places(self, given: list[Any], shifts: Any = (), are_exponents: bool = False) -> Array:
        """Return places that the layout gives. Among categories a number is a position, and may be between two."""
        if not self.is_categorical:
            column = self.column(objects(given))
            return 10.0**column if are_exponents and self.type == "log" else column
        if not any(shifts) and all(isinstance(one, str) and math.isnan(number(one)) for one in given):
            return self.column(objects(given))
        positions = [self._position(one) + shift for one, shift in zip(given, shifts or [0] * len(given), strict=True)]
        names = self.categories()
        if all(one % 1 == 0 and 0 <= one < len(names) for one in positions):
            return names[[int(one) for one in positions]]
        self._has_positions = True
        return np.array(positions, dtype=float)

    def _position(self, place: Any) -> float:
        if not math.isnan(position := number(place)):
            return position
        return (self._order or {}).get(plain(place), math.nan)

    def categories(self) -> Array:
        """Return the categories in the order in which they are drawn."""
        if self._order is None:
            raise Unreadable("sorted categories")
        return objects(self._aliases.get(name, name) for name in self._order)

    @functools.cached_property
    def _order(self) -> dict[str | None, int] | None:
        listed = self.options.array("categoryarray")
        how = self.options.get("categoryorder", "array" if listed.size else "trace")
        if self.type != "category" or how not in ("trace", "array", "category ascending", "category descending"):
            return None
        found = list(listed) if how == "array" else []
        for trace, name in self.sharers:
            if trace.is_drawn and trace.has_array(name):
                found += list(pd.unique(trace.array(name)))
            elif trace.is_drawn and trace.type in ("box", "violin"):
                found.append(trace.peek(f"{name}0", trace.peek("name", f"trace {trace.index}")))
            elif trace.is_drawn and trace.type not in _GRIDS:
                return None
        found = [one for one in found if not pd.isna(one)]
        if how.startswith("category"):
            if len({isinstance(one, str) for one in found}) > 1:
                return None
            found.sort(reverse=how.endswith("descending"))
        return {name: place for place, name in enumerate(dict.fromkeys(texts(objects(found))))}

    @functools.cached_property
    def _own_ticks(self) -> list[tuple[Any, str]]:
        """The places and the labels of the ticks that the user wrote, if they are shown."""
        at, labels = self.options.array("tickvals"), self.options.array("ticktext")
        if not (self._shows_ticks and self.options.get("tickmode", "array") == "array"):
            return []
        return [(place, plain(label) or "") for place, label in zip(at, labels, strict=False)]

    @property
    def _shows_ticks(self) -> bool:
        return self._is_visible and bool(self.options.get("showticklabels", True))

    @functools.cached_property
    def _aliases(self) -> dict[Any, str]:
        """What the ticks call some categories. It is empty if that would make two of them one."""
        given = self.options.peek("labelalias", {})
        if self.type != "category" or not (given or self._own_ticks) or self._order is None:
            return {}
        names = list(self._order)
        aliases = {name: given[name] for name in names if name in given}
        for place, label in self._own_ticks:
            position = self._order.get(plain(place), number(place))
            if position % 1 == 0 and 0 <= position < len(names) and label:
                aliases[names[int(position)]] = given.get(label, label)
        aliases = {name: plain(label) or "" for name, label in aliases.items()}
        if len(set(map(aliases.get, names, names))) < len(names):
            return {}
        self.options.skip("labelalias")
        return aliases

    def axis(self) -> Axis:
        title = self.options.text("title.text")
        currency = "$" * (self._shows_ticks and self.is_numeric and "$" in self.options.get("tickformat", ""))
        unit = " ".join(filter(None, (self._affix("prefix"), currency, self._affix("suffix")))) or None
        scale = "category" if self.is_categorical else "datetime" if self.type == "date" else self.type
        return Axis(title if self._is_visible else None, scale, unit)

    @functools.cached_property
    def _is_visible(self) -> bool:
        is_of_funnels = all(trace.type == "funnel" and name == trace.sides[1] for trace, name in self.users)
        return bool(self.options.get("visible", not (self.users and is_of_funnels)))

    def _affix(self, name: str) -> str:
        text = self.options.text(f"tick{name}") or ""
        return text.strip() if self._shows_ticks and self.options.get(f"showtick{name}") != "none" else ""

    def add_ticks(self, plot: Plot, name: str) -> None:
        """Give a plot the ticks that say more than its values. If all of its marks are at names, those replace them."""
        axis: Axis = getattr(plot, name)
        ticks = self._own_ticks
        if self.is_categorical:
            has_spare = self.options.has_array("categoryarray") and self._order and self._has_spare_categories()
            if not (ticks or has_spare or self._has_positions):
                return
            if self._order is None:
                raise Unreadable("tick labels")
            ticks = [(self._order.get(plain(place), number(place)), label) for place, label in ticks]
            ticks = ticks or list(enumerate(self.categories()))
            at = np.array([place for place, _ in ticks], dtype=float)
        elif ticks:
            at = self.column(objects(place for place, _ in ticks))
            spellings = [number(_SYMBOLS.sub("", label)) for _, label in ticks]
            axis.ticks_differ = self.is_numeric and not np.array_equal(spellings, at)
            if axis.ticks_differ and self.type == "linear" and _name_marks(plot, name, at, [one for _, one in ticks]):
                axis.scale, axis.ticks_differ = "category", False
        else:
            return
        if len(ticks) > _MAX_TICKS or name == "z":
            if axis.scale != "category" or self._has_positions or (self.is_categorical and not self._aliases):
                raise Unreadable("tick labels")
        else:
            plot.ticks[name] = at, [label for _, label in ticks]

    def _has_spare_categories(self) -> bool:
        used = {one for trace, name in self.users if trace.is_drawn for one in texts(pd.unique(trace.array(name)))}
        return self._shows_ticks and bool(used) and not used.issuperset(self._order or ())


def _name_marks(plot: Plot, axis: str, at: Array, labels: list[str]) -> bool:
    """Replace the positions of all of a plot's series with the labels of their ticks, if each of them has its own."""
    names = dict(zip(at.tolist(), labels, strict=True))
    marks = [(series, _position_column(series, axis)) for series in plot.series if series.type != "guide"]
    if not marks or len(set(labels)) < len(labels) or "" in labels:
        return False
    if not all(name and np.isin(series.columns[name], at).all() for series, name in marks):
        return False
    for series, name in marks:
        column: Column = series.columns[name]
        series.columns[name] = objects(map(names.get, column.tolist()))
        series.columns.pop(f"{name}_edges", None)
    return True


def _position_column(series: Series, axis: str) -> str:
    """Return the column of a series that holds positions along an axis, or nothing if it has amounts there."""
    if "orientation" not in series.traits:
        return axis if axis in series.columns and f"{axis}_error" not in series.columns else ""
    is_across = (series.traits["orientation"] == "vertical") == (axis == "x")
    return next((name for name in ("x", "label") if is_across and name in series.columns), "")
