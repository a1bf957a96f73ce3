"""The conversion of a table's JSON values back to pandas' types. Only `Table.to_pandas` imports this."""

import base64
import datetime
import decimal
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from firecell._models.tables import Column, Table

_PARSERS: dict[str, Callable[[Any], object]] = {
    "binary": lambda text: base64.b64decode(text, validate=True),
    "date": datetime.date.fromisoformat,
    "decimal": decimal.Decimal,
    "float": float,
    "integer": int,
    "list": json.loads,
    "struct": json.loads,
    "time": datetime.time.fromisoformat,
}
# The name comes from a sandbox, and pandas would make much more of one than these.
_PLAIN_DTYPE = re.compile(r"(u?int|U?Int)(8|16|32|64)|[fF]loat(16|32|64)|boolean|string")
_UNIT = re.compile(r"\w+64\[(s|ms|us|ns)\]")
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_OFFSET = re.compile(r"(.+T[\d:.]+)([+-])(\d\d):(\d\d)(?::(\d\d))?")
_DURATION = re.compile(r"(-?)P(\d+)DT(\d+)H(\d+)M(\d+)(?:\.(\d{1,9}))?S")
_UNREADABLE = (ArithmeticError, LookupError, OSError, RecursionError, TypeError, ValueError)


def restore_frame(table: Table) -> pd.DataFrame:
    columns = {
        index: _restore(column, [row[index] for row in table.rows]) for index, column in enumerate(table.columns)
    }
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(table.rows)))
    frame.index += table.offset or 0
    return frame.set_axis([column.name for column in table.columns], axis="columns")


def _restore(column: Column, values: list[Any]) -> "pd.Series[Any]":
    """Convert one column. A value that was cut, or that pandas cannot hold, stays as it came, in an object column."""
    if parse := _PARSERS.get(column.type):
        values = [_parsed(parse, value) for value in values]
    try:
        return _typed(column, values)
    except _UNREADABLE:
        return pd.Series(values, dtype=object)


def _parsed(parse: Callable[[Any], object], value: object) -> object:
    try:
        return None if value is None else parse(value)
    except _UNREADABLE:
        return value


def _typed(column: Column, values: list[Any]) -> "pd.Series[Any]":
    dtype = column.dtype if _PLAIN_DTYPE.fullmatch(column.dtype or "") else None
    unit = match[1] if (match := _UNIT.fullmatch(column.dtype or "")) else None
    match column.type:
        case "integer":
            dtype = dtype or "int64"
            return pd.Series(values, dtype=dtype.replace("ui", "UI").replace("i", "I") if None in values else dtype)
        case "boolean":
            return pd.Series(values, dtype=dtype or ("boolean" if None in values else "bool"))
        case "float":
            return pd.Series(values, dtype=dtype or "float64")
        case "string":
            # The usual type for text differs between versions of pandas.
            return pd.Series(values, dtype=dtype or pd.Series([""]).dtype)
        case "datetime":
            return _datetimes(values, unit, column.timezone)
        case "duration":
            return _durations(values, unit)
        case "category":
            if column.categories and not set(values) <= {None, *column.categories}:
                raise ValueError("a value is none of the categories")
            return pd.Series(pd.Categorical(values, column.categories, column.ordered))
    return pd.Series(values, dtype=object)


def _datetimes(values: list[Any], unit: str | None, zone: str | None) -> "pd.Series[Any]":
    if not zone and any(_OFFSET.fullmatch(value or "") for value in values):
        return pd.Series([pd.Timestamp(value) for value in values])
    unit = unit or ("ns" if any(re.search(r"\.\d{7}", value or "") for value in values) else "us")
    series = pd.Series(np.array([_instant(value) for value in values], dtype=f"datetime64[{unit}]"))
    # With this prefix, pandas would open a file of the sandbox's choice.
    if zone and not zone.startswith("dateutil/"):
        return pd.Series(series.dt.tz_localize("UTC").dt.tz_convert(zone))
    return series.dt.tz_localize("UTC") if zone else series


def _instant(text: str | None) -> np.datetime64 | None:
    """Parse a timestamp with NumPy, which reads years past 9999. Offsets from before standard time have seconds."""
    if text is None:
        return None
    if not (match := _OFFSET.fullmatch(text)):
        return np.datetime64(text)
    local, sign, hours, minutes, seconds = match.groups(default="0")
    offset = np.timedelta64(int(hours) * 3600 + int(minutes) * 60 + int(seconds), "s")
    return np.datetime64(local) - (offset if sign == "+" else -offset)


def _durations(values: list[Any], unit: str | None) -> "pd.Series[Any]":
    counts = [None if value is None else _nanoseconds(value) for value in values]
    unit = unit or ("ns" if any(count and count % 1000 for count in counts) else "us")
    spans = [None if count is None else count // _NANOSECONDS[unit] for count in counts]
    return pd.Series(np.array(spans, dtype=f"timedelta64[{unit}]"))


def _nanoseconds(text: str) -> int:
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError(f"{text!r} is no duration")
    sign, days, hours, minutes, seconds, fraction = match.groups(default="")
    whole = ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)
    return (whole * 10**9 + int(fraction.ljust(9, "0"))) * (-1 if sign else 1)
