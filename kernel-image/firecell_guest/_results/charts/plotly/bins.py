"""The bins and the contour levels that plotly.js chooses, by its rules. Dates are milliseconds since 1970."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from firecell_guest._results.charts.model import Floats, Unreadable, round_off
from firecell_guest._results.charts.plotly.values import number, spelled

DAY = 86_400_000
_YEAR = 365.25 * DAY
_YEAR_2000 = 946_684_800_000
_MAX_BINS = 1_000_000
_DECIMAL = (2, 5, 10)
_OF_24 = (1, 2, 3, 6, 12)
_OF_60 = (1, 2, 5, 10, 15, 30)
_TIME_UNITS = ((DAY, (1, 2, 3, 7, 14)), (3_600_000, _OF_24), (60_000, _OF_60), (1_000, _OF_60))


@dataclass(frozen=True)
class Step:
    """The size of a bin, in the axis's unit or in calendar months."""

    size: float
    is_months: bool = False

    def after(self, start: float, times: int = 1) -> float:
        if self.is_months:
            return float(self._months_on(start, np.array([times]))[0])
        change, scale = self.size * times, 1 / self.size
        end = (scale * start + scale * change) / scale if scale > 1 else start + change
        # The browser rounds a sum that has more digits than its terms, which can move a value to another bin.
        end_digits, *term_digits = (len(spelled(float(one)) or "") for one in (end, start, change))
        return float(f"{end:.12g}") if end_digits > 16 and end_digits >= sum(term_digits) and abs(end) < 1e12 else end

    def _months_on(self, start: float, times: Any) -> Floats:
        # Days count from three days on, so that the end of one month leads to the end of another.
        shifted = start + 3 * DAY
        month = np.datetime64(math.floor(shifted), "ms").astype("M8[M]")
        into_month = shifted - month.astype("M8[ms]").astype(float)
        return np.asarray((month + times * int(self.size)).astype("M8[ms]").astype(float) + into_month - 3 * DAY)

    def first_from(self, low: float, origin: float) -> float:
        """Return the first whole number of steps from `origin` that is not below `low`."""
        if not self.is_months:
            return math.ceil((low - origin) / self.size) * self.size + origin
        near = round((low - origin) / (self.size * _YEAR / 12))
        candidates = self._months_on(origin, np.arange(near - 2, near + 3))
        return float(candidates[candidates >= low][0])

    def edges(self, start: float, end: float) -> Floats:
        least = self.size * (28 * DAY if self.is_months else 1)
        count = math.ceil((end - start) / least - 1e-6)
        if not 0 < count <= _MAX_BINS:
            raise Unreadable("histogram")
        if not self.is_months:
            return round_off(start + self.size * np.arange(count + 1.0), abs(start) + self.size * count)
        edges = self._months_on(start, np.arange(count + 1))
        return edges[: np.searchsorted(edges, end - least / 1e6) + 1]

    def places(self, values: Floats, edges: Floats) -> Floats:
        """Return the bin of each value. One that is a rounding error short of an edge is past it."""
        if self.is_months:
            return np.where(np.isnan(values), np.nan, np.searchsorted(edges, values, side="right") - 1)
        return np.asarray(np.floor((values - edges[0]) / self.size + 1e-9))


def given_step(size: Any, is_date: bool) -> Step | None:
    if not size:
        return None
    if is_date and isinstance(size, str) and size[0] == "M" and size[1:].isdigit():
        return Step(int(size[1:]), is_months=True)
    return Step(number(size) if number(size) > 0 else DAY if is_date else 1)


def automatic_bins(
    values: Floats, step: Step | None, wanted: int | None, is_date: bool, is_2d: bool
) -> tuple[float, float, Step]:
    """Return the start, the end and the size of the bins for some values. Gaps among them are NaN."""
    finite = values if np.isfinite(values.sum()) else values[np.isfinite(values)]
    low, high = float(finite.min()), float(finite.max())
    origin = _YEAR_2000 if is_date else 0
    if step is None:
        rough = (high - low) / wanted if wanted else _rough_size(finite, len(values), 0.25 if is_2d else 0.4)
        step = _round_time(rough) if is_date else Step(round_size(rough))
        # Bins of days start on a Sunday.
        origin += DAY * (is_date and not step.is_months and 2 * rough > DAY)
    start = step.after(step.first_from(low - (high - low) * 1e-4, origin), -1)
    if step.is_months:
        start = _off_the_first(finite, start, step)
        return start, step.first_from(high + 1e-3, start), step
    start = _off_the_edges(finite, start, step.size, is_date)
    return start, start + step.size * (1 + math.floor((high - start) / step.size)), step


def _rough_size(values: Floats, count: int, exponent: float) -> float:
    """Choose a bin size that is wide enough for the spread of the data, and no finer than the data are.

    The `count` includes gaps.
    """
    spread = 2 * values.std() / count**exponent
    if len(values) > 1_000 and least_gap(values[:1_000], np.ptp(values) / (len(values) - 1)) < spread:
        return float(spread)
    finest = least_gap(values)
    power = _power_below(finest)
    return float(max(spread, power * max(one for one in (0.9, 1.9, 4.9, 9.9) if one <= max(finest / power, 0.9))))


def least_gap(values: Floats, mean_gap: float | None = None) -> float:
    """Return the least distance between two values that differ by more than a rounding error."""
    gaps = np.diff(np.sort(values))
    gaps = gaps[gaps > (mean_gap or gaps.sum() / max(len(gaps), 1)) / 1e4]
    return float(gaps.min()) if gaps.size else math.inf if mean_gap else 1


def round_size(rough: float) -> float:
    if not rough > 0:
        return 1
    power = _power_below(rough)
    return power * _next_above(rough / power, _DECIMAL)


def _round_time(rough: float) -> Step:
    if 2 * rough > _YEAR:
        return Step(round(12 * round_size(rough / _YEAR)), is_months=True)
    if 2 * rough > _YEAR / 12:
        return Step(_next_above(rough / (_YEAR / 12), _OF_24), is_months=True)
    sizes = (unit * _next_above(rough / unit, choices) for unit, choices in _TIME_UNITS if 2 * rough > unit)
    return Step(next(sizes, round_size(rough)))


def _next_above(value: float, choices: tuple[int, ...]) -> int:
    return next((choice for choice in choices if choice > value), choices[-1])


def _power_below(value: float) -> float:
    # Not log10, which rounds differently from the browser's quotient.
    return float(10.0 ** math.floor(math.log(value) / math.log(10)))


def _off_the_edges(values: Floats, start: float, size: float, is_date: bool) -> float:
    """Move the start of the bins if many values would lie on their edges."""
    low, high = float(values.min()), float(values.max())
    if not is_date and low % 1 == 0 and (values == np.floor(values)).all():
        if size < 1:
            return low - size / 2
        return start - 0.5 + (size if start - 0.5 + size < low else 0)

    def on_edge(some: Any) -> Any:
        hundredths = 1 + (some - start) * 100 / size
        return hundredths - 100 * np.trunc(hundredths / 100) < 2

    is_crowded = on_edge(low) or on_edge(high) or np.count_nonzero(on_edge(values)) > 0.3 * len(values)
    if is_crowded and np.count_nonzero(on_edge(values + size / 2)) < 0.1 * len(values):
        return start + size / 2 if start + size / 2 < low else start - size / 2
    return start


def _off_the_first(values: Floats, start: float, step: Step) -> float:
    """Move the start of bins of months, so that whole days, months or years lie inside them."""
    days = values[values % DAY == 0].astype("M8[ms]")
    whole_years, whole_months, whole_days = ((days == days.astype(f"M8[{unit}]")).sum() / len(values) for unit in "YMD")
    if whole_days <= 0.8:
        return start
    if whole_years > 0.8 and step.size % 12 == 0:
        start = Step(6, is_months=True).after(start, -1) + 1.5 * DAY
    elif whole_months > 0.8:
        start = Step(1, is_months=True).after(start, -1) + 15.5 * DAY
    else:
        start -= DAY / 2
    return following if (following := step.after(start)) <= values.min() else start


def automatic_levels(low: float, high: float, wanted: int) -> tuple[float, float, float]:
    """Return the first contour level, the last, and the distance between two."""
    size, margin = round_size((high - low) / wanted), (high - low) * 1e-4
    start, end = math.ceil((low - margin) / size) * size, math.floor((high + margin) / size) * size
    start, end = start + size * (start == low), end - size * (end == high)
    return (start, end, size) if start <= end else ((start + end) / 2, (start + end) / 2, size)
