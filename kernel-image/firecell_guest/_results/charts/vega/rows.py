"""The marks of a unit as rows of values, and those values in the user's terms.

Times are what a browser in UTC makes of them. So one without a zone reads as it was written.
"""

import datetime
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Column, Unreadable, floats, objects, round_off
from firecell_guest._results.charts.vega.channels import Spec, is_calendar_time, is_discrete, is_time, time_units

# For each facet, the place of a cell among the others and its heading.
Cell = tuple[tuple[int, str], ...]

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_PERIODS = {"year": "Y", "quarter": "Q", "month": "M"}
_EPOCH = datetime.datetime(1970, 1, 1)


@dataclass
class Rows:
    """A row for each mark, or for each point of a path.

    `values` has a list for each channel, with times in milliseconds. A binned channel has the starts of its bins, and
    their ends are under its name plus `_end`. `drawn` has what else is known of the marks: the `path` that each is on,
    its order along `x` and `y`, and its `text`, `colour`, `opacity` and so on.
    """

    values: dict[str, list[Any]]
    drawn: dict[str, list[Any]] = field(default_factory=dict)
    count: int = 0

    def only(self, places: Sequence[int]) -> "Rows":
        values, drawn = (
            {name: [column[place] for place in places] for name, column in columns.items()}
            for columns in (self.values, self.drawn)
        )
        return Rows(values, drawn, len(places))

    def grouped_by(self, names: Iterable[str]) -> list[list[int]]:
        """Return the places of the rows that agree in those of these channels that they have."""
        keys = [self.values[name] for name in names if name in self.values]
        return list(places_by_key(zip(*keys, strict=True) if keys else [()] * self.count).values())

    def sorted_by(self, keys: list[Any]) -> "Rows":
        if not set(map(type, keys)) <= {int, float}:
            keys = list(map(sort_key, keys))
        return self.only(sorted(range(self.count), key=keys.__getitem__))


def places_by_key(keys: Iterable[Any]) -> dict[Any, list[int]]:
    places: dict[Any, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return places


def sort_key(value: Any) -> tuple[int, Any]:
    return (0, 0) if value is None else (2, value) if isinstance(value, str) else (1, value)


def column_of(rows: Rows, name: str, channel: Spec) -> Column:
    """Return a channel's values as numbers, names, times or periods. A bin stands at its middle."""
    values = rows.values[name]
    if f"{name}_end" in rows.values and not is_time(channel):
        starts, ends = floats(values), floats(rows.values[f"{name}_end"])
        return round_off((starts + ends) / 2, np.maximum(np.abs(starts), np.abs(ends)))
    return in_user_terms(values, channel)


def in_user_terms(values: list[Any], channel: Spec) -> Column:
    if not is_time(channel):
        return objects(map(name_of, values)) if is_discrete(channel) and not channel.get("bin") else floats(values)
    units = time_units(channel)
    if not is_calendar_time(channel):
        return objects(None if value is None else _time_name(value, units) for value in values)
    moments = floats(values).round().astype("M8[ms]")
    if units and units[-1] in _PERIODS:
        return pd.DatetimeIndex(moments).to_period(_PERIODS[units[-1]])
    if (zones := channel.get("zones")) and not units:
        return _in_zones(moments, zones)
    return pd.DatetimeIndex(moments) if np.isnat(moments).any() else moments


def name_of(value: Any) -> str | None:
    """Return what a browser prints for a value."""
    if value is None or isinstance(value, str):
        return value
    return str(value).lower().removesuffix(".0")


def zones_of(rows: Any, channel: Spec) -> list[datetime.datetime]:
    """Return the earliest of a field's times, if it has an offset from UTC, and those at which that offset changes."""
    rows = rows if isinstance(rows, list) else []
    values = filter(None, (row.get(channel.get("field")) for row in rows if isinstance(row, dict)))
    try:
        moments = map(datetime.datetime.fromisoformat, values)
        zoned = sorted(itertools.takewhile(lambda moment: moment.tzinfo, moments))
    except (TypeError, ValueError):
        return []
    return [next(run) for _, run in itertools.groupby(zoned, datetime.datetime.utcoffset)]


def _in_zones(moments: Any, changes: list[datetime.datetime]) -> Column:
    """Give times the offsets that the data has then, so that midnight stays midnight in summer."""
    times = pd.DatetimeIndex(moments, tz="UTC")
    if len(changes) == 1:
        return times.tz_convert(changes[0].tzinfo)
    places = np.searchsorted([1000 * one.timestamp() for one in changes[1:]], moments.astype(np.int64), "right")
    pairs = zip(times.to_pydatetime(), places, strict=True)
    return objects(None if pd.isna(time) else time.astimezone(changes[place].tzinfo) for time, place in pairs)


def constant(value: Any, channel: Spec) -> Any:
    """Return a value that the specification spells out, in the form that rows have."""
    if not is_time(channel) or isinstance(value, int | float):
        return value
    try:
        moment = datetime.datetime.fromisoformat(value) if isinstance(value, str) else _moment(value)
    except (TypeError, ValueError):
        raise Unreadable("date") from None
    return (moment.replace(tzinfo=None) - (moment.utcoffset() or datetime.timedelta()) - _EPOCH).total_seconds() * 1000


def _moment(parts: Spec) -> datetime.datetime:
    if "day" in parts:
        raise Unreadable("date")
    month = parts.get("month", 3 * parts.get("quarter", 1) - 2)
    month = _MONTHS.index(month[:3].title()) + 1 if isinstance(month, str) else month
    clock = {unit: parts.get(unit, 0) for unit in ("hours", "minutes", "seconds", "milliseconds")}
    return datetime.datetime(parts.get("year", 2012), month, parts.get("date", 1)) + datetime.timedelta(**clock)


def _time_name(milliseconds: float, units: list[str]) -> str:
    """Name a time by only these units, such as `Mar` or `Mon 09:00`."""
    moment = _EPOCH + datetime.timedelta(milliseconds=milliseconds)
    names = {
        "year": str(moment.year),
        "quarter": f"Q{(moment.month + 2) // 3}",
        "month": _MONTHS[moment.month - 1],
        "week": f"W{moment:%U}",
        "dayofyear": str(moment.timetuple().tm_yday),
        "day": _DAYS[moment.weekday()],
        "date": f"{moment:%d}",
    }
    clock = f"{moment:%H:%M}" if "hours" in units else f"00:{moment:%M}" if "minutes" in units else ""
    clock += f":{moment:%S}" * ("seconds" in units) + f".{moment:%f}"[:4] * ("milliseconds" in units)
    return " ".join(filter(None, (*map(names.get, units), clock)))
