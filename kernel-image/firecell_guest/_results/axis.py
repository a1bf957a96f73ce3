"""Turn positions on a matplotlib axis back into the user's terms: numbers, dates or category names."""

import datetime
import math
from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib import dates, ticker
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryConverter

from firecell_guest._results.values import Value, number_to_json, to_json


class AxisReader:
    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        converter = axis.get_converter()
        # pandas draws a regular time series at the ordinals of its periods.
        self._period = getattr(axis, "freq", None) if type(converter).__name__ == "PeriodConverter" else None
        self._is_date = isinstance(converter, dates.DateConverter | dates._SwitchableDateConverter)
        self._names = _category_names(axis) if isinstance(converter, StrCategoryConverter) else {}
        self._tick_names = {} if self._period or self._is_date else _tick_names(axis)
        self._gave_names = False

    def describe(self) -> dict[str, Any]:
        if self._period or self._is_date:
            scale = "datetime"
        else:
            scale = "category" if self._gave_names or self._names else self._axis.get_scale()
        return {"label": self._axis.get_label_text() or None, "scale": scale}

    def values(self, positions: Iterable[float]) -> list[Value]:
        return [self._value(float(position)) for position in positions]

    def names(self, positions: Iterable[float], reach: float) -> list[Value] | None:
        """The name within `reach` of each position, or None unless every position has one."""
        known = self._names or self._tick_names
        names: list[Value] = []
        for position in positions:
            if not math.isfinite(position) or abs(position - round(position)) > reach or round(position) not in known:
                return None
            names.append(known[round(position)])
        self._gave_names |= bool(names)
        return names or None

    def index_values(self, index: "pd.Index[Any]") -> list[Value] | None:
        """A pandas index in place of the periods or positions that stand for it, or None if it was drawn as it is."""
        if isinstance(index, pd.DatetimeIndex) and self._period:
            return [to_json(moment) for moment in index]
        if self._period or self._is_date or index.inferred_type not in ("string", "categorical", "mixed"):
            return None
        self._gave_names = True
        return [str(name) for name in index]

    def _value(self, position: float) -> Value:
        if not math.isfinite(position):
            return number_to_json(position)
        if self._period:
            return pd.Period(ordinal=round(position), freq=self._period).start_time.isoformat()
        if self._is_date:
            zone = self._axis.get_units()
            moment: datetime.datetime = dates.num2date(position, zone or datetime.UTC)
            return (moment if zone else moment.replace(tzinfo=None)).isoformat()
        return self._names.get(position, position)


def _category_names(axis: Axis) -> dict[float, str]:
    return {position: str(name) for name, position in axis.get_units()._mapping.items()}


def _tick_names(axis: Axis) -> dict[float, str]:
    """Names given with `set_ticklabels`, which is how pandas labels bars."""
    locator, formatter = axis.get_major_locator(), axis.get_major_formatter()
    if not isinstance(locator, ticker.FixedLocator) or not isinstance(
        formatter, ticker.FixedFormatter | ticker.FuncFormatter
    ):
        return {}
    labels = (
        (float(place), formatter(place, order))
        for order, place in enumerate(locator.tick_values(*axis.get_view_interval()))
    )
    return {place: label for place, label in labels if label}
