"""Positions on a matplotlib axis, turned back into the user's terms: numbers, dates or category names."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axis import Axis as DrawnAxis
from matplotlib.category import StrCategoryConverter
from matplotlib.projections.polar import ThetaAxis

from firecell_guest._results.charts.model import Axis, Column, Floats, floats, names, objects, round_off
from firecell_guest._results.charts.mpl import ticks
from firecell_guest._results.charts.mpl.dodging import Dodge
from firecell_guest._results.charts.mpl.styles import shown_text

_MICROSECONDS_PER_DAY = 86_400e6
_MAX_TICKS, _MAX_TICK_CHARS = 100, 100


class AxisReader:
    def __init__(self, axis: DrawnAxis) -> None:
        self._axis = axis
        # A twin or a shared axis may have been given plain positions, and shows its sibling's dates or names.
        self._siblings = siblings = [axis, *(one for one in axis._get_shared_axis() if one is not axis)]  # type: ignore[attr-defined]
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
        self._is_indexed = self._misses_names = False

    @property
    def is_period(self) -> bool:
        return bool(self._period)

    @property
    def needs_ticks(self) -> bool:
        """Whether the tick labels say something that the series do not."""
        formatter = self._axis.get_major_formatter()
        if self._names and (self._scale == "category" or self._is_indexed):
            are_renamed = any(self._names.get(place) != label for place, label in self._labels.items())
            return bool(self._labels) and (self._misses_names or are_renamed)
        is_spelled = ticks.is_faithful(formatter) or ticks.spell_positions(self._major_labels)
        return not (is_spelled and ticks.spell_positions(self._minor_labels))

    @property
    def has_all_ticks(self) -> bool:
        return len(self._labels) <= _MAX_TICKS

    def describe(self) -> Axis:
        """Return the label and the scale. Call it last, as the series decide whether tick labels are categories."""
        # Plots that share a scale may show different things, so a label serves only its own row or column.
        in_line = (one for one in self._siblings if one.label.get_text() and _are_in_line(self._axis, one))
        shared = set(map(label_of, in_line)) - {None} if self._axis.axes.axison else set()
        label = label_of(self._axis) or (shared.pop() if len(shared) == 1 else None)
        return Axis(label, self._scale or self._axis.get_scale(), ticks_differ=self.needs_ticks)

    def ticks(self) -> tuple[Column, list[str]]:
        places = sorted(self._labels)[:_MAX_TICKS]
        positions, labels = floats(places), [self._labels[place][:_MAX_TICK_CHARS] for place in places]
        return self.measures(positions if self.is_date else round_off(positions)), labels

    @cached_property
    def _labels(self) -> dict[float, str]:
        return self._minor_labels | self._major_labels

    @cached_property
    def _major_labels(self) -> dict[float, str]:
        """The labels on this axis, or on the one that shows them for all that share it."""
        formatter = self._axis.get_major_formatter()
        sharing = (one for one in self._siblings if one.get_major_formatter() is formatter)
        return next(filter(None, map(ticks.drawn_labels, sharing)), {})

    @cached_property
    def _minor_labels(self) -> dict[float, str]:
        return {} if ticks.is_faithful(self._axis.get_minor_formatter()) else ticks.drawn_labels(self._axis, minor=True)

    def points(self, positions: Floats) -> Column:
        """Convert positions to names if all have one, and otherwise as `measures` does."""
        named = self._named(positions)
        if named is None and self.categories:
            return self.spots(positions)
        self._misses_names |= named is None and bool(self._names) and bool(len(positions))
        return self.measures(positions) if named is None else named

    def spots(self, positions: Floats) -> Column:
        """Convert the positions of what is drawn among the series. Between categories, a position stays a number."""
        if self._scale != "category" or not self._names:
            return self.measures(positions)
        return objects(self._names.get(position, position) for position in self._snapped(positions).tolist())

    def measures(self, positions: Floats) -> Column:
        """Convert positions that are never categories, such as the edges of bins."""
        if self._period:
            ordinals = np.where(np.isfinite(positions), positions.round(), pd.NaT.value).astype(np.int64)
            return pd.PeriodIndex.from_ordinals(ordinals, freq=self._period)
        if not self.is_date:
            return positions
        moments = np.datetime64(dates.get_epoch(), "us") + durations(positions, positions)
        return pd.DatetimeIndex(moments, tz="UTC").tz_convert(self._units) if self._units else moments

    def places(self, positions: Floats, width: float = 0) -> Column:
        """Convert the positions of bars and boxes, which in a group stand beside their category's tick."""
        ticks, spacing = self._named_ticks, self._spacing
        if len(ticks) and len(positions):
            is_in_step = len(ticks) == len(positions) and np.ptp(positions - ticks) < 1e-9
            homes = ticks if is_in_step else nearest(ticks, positions)
            # Two that share the nearest tick may be on a number line that is labelled only here and there.
            are_apart = self.categories or len(set(homes)) == len(set(positions))
            # A bar that covers the next tick is not beside its own.
            reach = max(spacing - width / 2, spacing / 2 + 1e-9) if is_in_step else min(spacing, 1) / 2
            if are_apart and np.abs(positions - homes).max() < reach:
                positions = homes
        return self.points(positions if self.is_date else round_off(positions))

    def group_places(self, centres: Floats, dodge: Dodge | None) -> Column | None:
        """Convert the positions of a dodged series, if each of its groups is at one name or at a whole number."""
        if not dodge or self.is_date or self._period or dodge.extent > self._spacing * (1 - 1e-6):
            return None
        if not (self._names or dodge.is_plain):
            return None
        middles = centres - dodge.offset
        homes = nearest(self._named_ticks, middles) if self._names else middles.round() + 0.0
        reach = min(dodge.extent / 2, self._spacing / 2 - 2e-9) if self._names else 0
        return self.points(homes) if np.abs(homes - middles).max() < reach + 1e-9 else None

    @cached_property
    def _named_ticks(self) -> Floats:
        return floats(sorted(self._names))

    @cached_property
    def _spacing(self) -> float:
        return float(min(np.diff(self._named_ticks), default=1))

    def level(self, position: float) -> Column:
        """Convert the position at which a guide line crosses."""
        return self.spots(floats([position]))

    def index_values(self, index: Column, drawn: Column, always_named: bool) -> Column:
        """Return a pandas index in place of `drawn`, if that holds only periods or positions that stand for it."""
        index = pd.Index(index)
        if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
            self._scale, self._is_indexed = "datetime", True
            self._misses_names = not all(name[:4].isdigit() for name in self._names.values())
            return index
        if isinstance(index, pd.TimedeltaIndex):
            self._scale, self._is_indexed = None, True
            return index
        if index.inferred_type in ("date", "datetime"):
            return self.index_values(pd.to_datetime(index), drawn, always_named)
        is_named = drawn.dtype == object and all(isinstance(value, str) for value in drawn)
        is_numbered = index.dtype.kind in "iuf" and not isinstance(index, pd.CategoricalIndex)
        if is_named or (is_numbered and not always_named):
            return drawn
        self._scale, self._is_indexed = "category", True
        keys = names(f"({', '.join(map(str, key))})" if isinstance(key, tuple) else key for key in index)
        self._misses_names = not isinstance(index, pd.MultiIndex) and not set(self._names.values()) <= set(keys)
        return keys

    def _named(self, positions: Floats) -> Column | None:
        if not self._names:
            return None
        positions = self._snapped(positions)
        drawn = positions[~np.isnan(positions)]
        if not len(drawn) or not all(map(self._names.__contains__, drawn.tolist())):
            return None
        self._scale = "category"
        return objects(map(self._names.get, positions.tolist()))

    def _snapped(self, positions: Floats) -> Floats:
        """Move onto its tick each position that misses it only by rounding, as an angle in degrees does."""
        if isinstance(self._axis, ThetaAxis):
            # A radar chart is closed by coming round to its first angle.
            positions = np.where(
                np.isclose(positions, self._named_ticks[0] + 2 * np.pi), self._named_ticks[0], positions
            )
        homes = nearest(self._named_ticks, positions)
        return np.where(np.abs(homes - positions) <= 1e-12 * np.abs(homes), homes, positions)

    def _shown_names(self) -> dict[float, str]:
        formatter = self._axis.get_major_formatter()
        sharing = (one for one in self._siblings if one.get_major_formatter() is formatter)
        # A function's names are known only from the axis that drew them.
        sources = [self._axis] if ticks.is_listed(formatter) else sharing
        given = next(filter(None, map(ticks.given_names, sources)), {}) or ticks.given_names(self._axis, minor=True)
        return given if self.categories.keys() <= given.keys() else self.categories


def _are_in_line(axis: Any, other: Any) -> bool:
    (start, end), (other_start, other_end) = (
        getattr(one.axes._position, f"interval{axis.axis_name}", (0, 1)) for one in (axis, other)
    )
    return bool(start < other_end and other_start < end)


def label_of(axis: Any) -> str | None:
    """Return an axis's label, if it is drawn."""
    # The axes of `axisartist` hide their own axis, and draw others in its place.
    stand_ins = [one for one in getattr(axis.axes, "_axislines", {}).values() if getattr(one, "axis", None) is axis]
    if stand_ins and not axis.get_visible():
        return next(filter(None, (shown_text(one.label) for one in stand_ins if one.get_visible())), None)
    return shown_text(axis.label) if ticks.is_drawn(axis) else None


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
