"""Positions on a matplotlib axis, turned back into the user's terms: numbers, dates or category names."""

import math
import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates, ticker
from matplotlib.axis import Axis as DrawnAxis
from matplotlib.category import StrCategoryConverter

from firecell_guest._results.charts.model import Axis, Column, Floats, Unreadable, floats, names, objects, round_off

_MICROSECONDS_PER_DAY = 86_400e6
_NUMBER = re.compile(r"[$€£¥]?([-+]?\d*\.?\d+(?:e[-+]?\d+)?) ?(?!st$|nd$|rd$|th$)(\D*)")
_SLACK = 1e-6
_MAX_TICKS, _MAX_TICK_CHARS = 100, 100
_DIGIT = re.compile(r"\d")
_UNITS = {"%": 0.01, "K": 1e3, "M": 1e6, "B": 1e9}


class AxisReader:
    def __init__(self, axis: DrawnAxis) -> None:
        self._axis = axis
        # A twin or a shared axis may have been given plain positions, and shows its sibling's dates or names.
        self._siblings = siblings = [axis, *axis._get_shared_axis()]  # type: ignore[attr-defined]
        source = next((one for one in siblings if one.get_converter()), axis)
        converter, self._units = source.get_converter(), source.get_units()
        # pandas draws a regular time series at the ordinals of its periods.
        is_period = type(converter).__name__ == "PeriodConverter"
        self._period = next(filter(None, (getattr(one, "freq", None) for one in siblings)), None) if is_period else None
        has_date_ticks = isinstance(axis.get_major_formatter(), dates.DateFormatter | dates.ConciseDateFormatter)
        date_converters = dates.DateConverter | dates._SwitchableDateConverter
        self.is_date = not self._period and (isinstance(converter, date_converters) or has_date_ticks)
        self.categories = _categories(self._units) if isinstance(converter, StrCategoryConverter) else {}
        self._names = {} if self._period or self.is_date else self._shown_names()
        self._scale = "datetime" if self._period or self.is_date else "category" if self.categories else None
        self._misses_names = False

    @property
    def is_period(self) -> bool:
        return bool(self._period)

    @property
    def has_unused_names(self) -> bool:
        """Whether the picture names places that a series gives only as numbers."""
        return self._misses_names or (bool(self._names) and self._scale is None)

    def describe(self) -> Axis:
        """Return the label and the scale. Call it last, as the series decide whether tick labels are categories."""
        shared = {one.get_label_text() for one in self._siblings} - {""}
        label = self._axis.get_label_text() or (shared.pop() if len(shared) == 1 else None)
        return Axis(label, self._scale or self._axis.get_scale())

    def ticks(self) -> tuple[Column, list[str]]:
        """Return the major ticks in view, as they were last drawn. The user's formatter is not called again."""
        low, high = sorted(self._axis.get_view_interval())
        drawn: dict[float, str] = {}
        # The list keeps the spare ticks of earlier drawings, after those of the last.
        for tick in vars(self._axis).get("majorTicks", [])[: len(self._axis.get_majorticklocs())]:
            if (label := tick.label1.get_text()) and low <= tick.get_loc() <= high:
                drawn.setdefault(tick.get_loc(), label[:_MAX_TICK_CHARS])
        places = sorted(drawn)[:_MAX_TICKS]
        positions = floats(places)
        return self.measures(positions if self.is_date else round_off(positions)), [drawn[place] for place in places]

    def points(self, positions: Floats) -> Column:
        """Convert positions to names if all have one, and otherwise as `measures` does."""
        named = self._named(positions)
        if named is None and self._names and len(positions):
            self._misses_names = True
            if self.categories:
                return objects(self._names.get(position, position) for position in positions.tolist())
        return self.measures(positions) if named is None else named

    def measures(self, positions: Floats) -> Column:
        """Convert positions that are never categories, such as the edges of bins."""
        if self._period:
            ordinals = np.where(np.isfinite(positions), positions.round(), pd.NaT.value).astype(np.int64)
            return pd.PeriodIndex.from_ordinals(ordinals, freq=self._period)
        if not self.is_date:
            return positions
        moments = np.datetime64(dates.get_epoch(), "us") + durations(positions, positions)
        return pd.DatetimeIndex(moments, tz="UTC").tz_convert(self._units) if self._units else moments

    def places(self, positions: Floats) -> Column:
        """Convert the positions of bars and boxes, which in a group stand beside their category's tick."""
        ticks = np.array(sorted(self._names))
        if len(ticks) and len(positions):
            spacing = min(np.diff(ticks), default=1)
            is_in_step = len(ticks) == len(positions) and np.ptp(positions - ticks) < 1e-9
            homes = ticks if is_in_step else nearest(ticks, positions)
            # Two that share the nearest tick may be on a number line that is labelled only here and there.
            are_apart = self.categories or len(set(homes)) == len(set(positions))
            if are_apart and np.abs(positions - homes).max() < (spacing if is_in_step else min(spacing, 1) / 2):
                positions = homes
        return self.points(positions if self.is_date else round_off(positions))

    def level(self, position: float) -> Column:
        """Convert the position at which a guide line crosses. Between two categories, that has no name."""
        if self._scale != "category":
            return self.measures(floats([position]))
        if position not in self._names:
            raise Unreadable("guide line")
        return objects([self._names[position]])

    def index_values(self, index: Column, drawn: Column, always_named: bool) -> Column:
        """Return a pandas index in place of `drawn`, if that holds only periods or positions that stand for it."""
        index = pd.Index(index)
        if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
            self._scale, self._misses_names = "datetime", False
            return index
        if isinstance(index, pd.TimedeltaIndex):
            return index
        if index.inferred_type in ("date", "datetime"):
            return self.index_values(pd.to_datetime(index), drawn, always_named)
        is_named = drawn.dtype == object and all(isinstance(value, str) for value in drawn)
        is_numbered = index.dtype.kind in "iuf" and not isinstance(index, pd.CategoricalIndex)
        if is_named or (is_numbered and not always_named):
            return drawn
        self._scale, self._misses_names = "category", False
        return names(f"({', '.join(map(str, key))})" if isinstance(key, tuple) else key for key in index)

    def _named(self, positions: Floats) -> Column | None:
        if not self._names:
            return None
        drawn = positions[~np.isnan(positions)]
        if not len(drawn) or not np.isin(drawn, list(self._names)).all():
            return None
        self._scale = "category"
        return objects(map(self._names.get, positions.tolist()))

    def _shown_names(self) -> dict[float, str]:
        ticks = _tick_names(self._axis)
        return ticks if self.categories.keys() <= ticks.keys() else self.categories


def durations(days: Floats, magnitude: Floats) -> Any:
    """Convert days to durations. Days are exact to about a microsecond, so what is that near a millisecond is one."""
    exact = days * _MICROSECONDS_PER_DAY
    rounded = np.round(exact, -3)
    slack = 2 * np.spacing(np.abs(magnitude)) * _MICROSECONDS_PER_DAY
    return np.where(np.abs(exact - rounded) <= slack, rounded, exact.round()).astype("m8[us]")


def nearest(slots: Floats, positions: Floats) -> Floats:
    slots = np.sort(slots)
    return slots[np.searchsorted((slots[1:] + slots[:-1]) / 2, positions)]


def _categories(units: Any) -> dict[float, str]:
    return {position: str(name) for name, position in units._mapping.items()}


def _tick_names(axis: DrawnAxis) -> dict[float, str]:
    """Return the names that the user gave to ticks. A label that spells out its position, in any unit, is none."""
    formatter = axis.get_major_formatter()
    lookup = getattr(getattr(formatter, "func", None), "func", None)
    is_listed = isinstance(formatter, ticker.FixedFormatter) or getattr(lookup, "__name__", "") == "_format_with_dict"
    if axis.get_scale() != "linear" or not (is_listed or isinstance(formatter, ticker.FuncFormatter)):
        return {}
    places = floats(axis.get_majorticklocs()).tolist()
    if is_listed:
        labels = {place: str(formatter(place, order)) for order, place in enumerate(places)}
    else:
        # The user's own function may have effects, so it is not called: these are the labels that it last drew.
        drawn = zip(places, vars(axis).get("majorTicks", []), strict=False)
        labels = {place: tick.label1.get_text() for place, tick in drawn if tick.get_loc() == place}
        if any(map(_DIGIT.search, labels.values())):
            return {}
    named = {place: label for place, label in labels.items() if label}
    misses = [_miss(label, place) for place, label in named.items()]
    # Some labels may be rounded. If all are, they more likely count cells, as 1 and 2 do at 0.5 and 1.5.
    return {} if max(misses, default=0) < 0.5 + _SLACK and min(misses, default=0) < _SLACK else named


def _miss(label: str, place: float) -> float:
    """Return how far the number in a label is from its position, in units of its last digit."""
    match = _NUMBER.fullmatch(label.replace(",", "").replace("\N{MINUS SIGN}", "-"))
    if not match:
        return math.inf
    last_digit = 10.0 ** -len(match[1].partition(".")[2].partition("e")[0])
    return min(abs(place / unit - float(match[1])) for unit in (1, _UNITS.get(match[2].upper(), 1))) / last_digit
