"""Turn positions on a matplotlib axis back into the user's terms: numbers, dates or category names."""

import contextlib
import datetime
import math
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
from matplotlib import dates, ticker
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryConverter

from firecell_guest._results.values import Value, number_to_json, to_json

Positions = npt.NDArray[np.float64]

_MS_PER_DAY = 86_400_000


class AxisReader:
    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        converter = axis.get_converter()
        # pandas draws a regular time series at the ordinals of its periods.
        self._period = getattr(axis, "freq", None) if type(converter).__name__ == "PeriodConverter" else None
        self._is_date = not self._period and isinstance(converter, dates.DateConverter | dates._SwitchableDateConverter)
        self._categories = _categories(axis) if isinstance(converter, StrCategoryConverter) else {}
        self._names = {} if self._period or self._is_date else self._categories or _tick_names(axis)
        self._scale = "datetime" if self._period or self._is_date else "category" if self._categories else None

    def describe(self) -> dict[str, Any]:
        """Call it last: whether tick labels count as categories depends on the series that were read."""
        return {"label": self._axis.get_label_text() or None, "scale": self._scale or self._axis.get_scale()}

    def points(self, positions: Positions) -> list[Value]:
        return self._named(positions) or [self._value(position) for position in positions.tolist()]

    def bar_places(self, places: Positions) -> list[Value]:
        # Bars in a group stand beside their category's tick, all of one series at the same distance from it.
        ticks = np.array(sorted(self._names))
        if len(ticks) == len(places) > 0:
            offsets = places - ticks
            if np.allclose(offsets, offsets[0]) and abs(offsets[0]) < min(np.diff(ticks), default=1):
                places = ticks
        # Rounding undoes the error that matplotlib made when it turned each centre into an edge.
        if self._is_date:
            return self.points(np.round(places * _MS_PER_DAY) / _MS_PER_DAY)
        return self._named(np.round(places)) or self.points(np.array([float(f"{place:.15g}") for place in places]))

    def bar_lengths(self, lengths: Positions) -> list[Value]:
        if self._is_date:
            return [to_json(length) for length in pd.to_timedelta(np.round(lengths * _MS_PER_DAY), unit="ms")]
        return [number_to_json(length) for length in lengths.tolist()]

    def index_values(self, index: "pd.Index[Any]", drawn: list[Value], as_bars: bool) -> list[Value]:
        """A pandas index in place of `drawn`, where that holds only the periods or positions that stand for it."""
        if isinstance(index, pd.DatetimeIndex) and not self._is_date:
            self._scale = "datetime"
            return [to_json(moment) for moment in index]
        if isinstance(index, pd.TimedeltaIndex):
            return [to_json(span) for span in index]
        is_named = all(isinstance(value, str) for value in drawn)
        if is_named or not (as_bars or index.inferred_type in ("string", "categorical", "mixed")):
            return drawn
        self._scale = "category"
        return [str(name) for name in index]

    def _named(self, positions: Positions) -> list[Value] | None:
        if not len(positions) or not all(position in self._names for position in positions.tolist()):
            return None
        self._scale = "category"
        return [self._names[position] for position in positions.tolist()]

    def _value(self, position: float) -> Value:
        if not math.isfinite(position):
            return number_to_json(position)
        if self._period:
            period = pd.Period(ordinal=round(position), freq=self._period)
            # Which day of a week or month was meant is lost, so none is claimed.
            is_long = period.end_time - period.start_time > pd.Timedelta(days=1)
            return str(period) if is_long else period.start_time.isoformat()
        if self._is_date:
            zone = self._axis.get_units()
            moment: datetime.datetime = dates.num2date(position, zone or datetime.UTC)
            return (moment if zone else moment.replace(tzinfo=None)).isoformat()
        return self._categories.get(position, position)


def _categories(axis: Axis) -> dict[float, str]:
    return {position: str(name) for name, position in axis.get_units()._mapping.items()}


def _tick_names(axis: Axis) -> dict[float, str]:
    """Names given with `set_ticklabels`. Labels that only spell out their own positions are no names."""
    locator, formatter = axis.get_major_locator(), axis.get_major_formatter()
    lookup = getattr(getattr(formatter, "func", None), "func", None)
    is_listed = isinstance(formatter, ticker.FixedFormatter) or getattr(lookup, "__name__", "") == "_format_with_dict"
    if not (isinstance(locator, ticker.FixedLocator) and is_listed and axis.get_scale() == "linear"):
        return {}
    labels = {float(place): formatter(place, order) for order, place in enumerate(locator())}
    names = {place: label for place, label in labels.items() if label}
    with contextlib.suppress(ValueError):
        if all(float(label) == place for place, label in names.items()):
            return {}
    return names
