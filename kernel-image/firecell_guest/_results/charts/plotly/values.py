"""The arrays and text of a Plotly specification, as the numbers, dates and names that plotly.js makes of them."""

import datetime
import math
import re
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pandas as pd

from firecell_guest._results.charts.model import Column, Floats, Unreadable, objects

Array = npt.NDArray[Any]

_DATE = re.compile(
    r"\s*(\d{4}|\d\d)(?:-(\d\d?)(?:-(\d\d?)(?:[ Tt](\d\d?)(?::(\d\d)(?::(\d\d(?:\.\d+)?))?"
    r"([Zz]|[+-]\d\d(?::?\d\d)?)?)?)?)?)?\s*"
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TAG = re.compile(r"</?(b|i|em|strong|sub|sup|span|a|u|s)(\s[^<>]*)?>", re.IGNORECASE)
_LINE_BREAK = re.compile(r"<br(\s[^<>]*|/)?>", re.IGNORECASE)
_ENTITY = re.compile(r"&(#\d{1,6}|#x[\da-fA-F]{1,5}|[a-z]+);")
_ENTITIES = {"mu": "μ", "amp": "&", "lt": "<", "gt": ">", "nbsp": "\xa0", "times": "\xd7", "plusmn": "±", "deg": "°"}
_PLAIN_NUMBERS = {int, float, type(None), np.float64, np.int64}
_SEQUENCES = (list, tuple, np.ndarray)
_TYPE_SAMPLE = 1000


def is_array(value: object) -> bool:
    return isinstance(value, _SEQUENCES) or (isinstance(value, dict) and "bdata" in value)


def array(value: Any) -> Array:
    if isinstance(value, dict):
        # This decodes base64 three times as fast as the standard library.
        flat = np.frombuffer(msgspec.convert(value["bdata"], bytes), dtype=value["dtype"].removesuffix("c"))
        return flat.reshape([int(side) for side in str(value.get("shape", -1)).split(",")])
    if isinstance(value, np.ndarray):
        return value
    if len(value) and is_array(value[0]):
        return _rows([array(row) if is_array(row) else objects([row]) for row in value])
    return objects(value)


def _rows(rows: list[Array]) -> Array:
    table = np.full((len(rows), max(map(len, rows)), *rows[0].shape[1:]), None, dtype=object)
    for whole, row in zip(table, rows, strict=True):
        whole[: len(row)] = row
    return table


def padded(values: Array, count: int) -> Array:
    """Cut an array to a length, or fill it out with gaps."""
    if len(values) >= count:
        return values[:count]
    return np.concatenate([values, np.full(count - len(values), np.nan if values.dtype.kind in "fiu" else None)])


def blanked(values: Array, is_blank: Array) -> Array:
    return np.where(is_blank, np.array(None), values)


def varies(values: Array) -> bool:
    return bool(values.size and (values != values.flat[0]).any())


def has_repeats(values: Column) -> bool:
    return len(pd.unique(values)) < len(values)


def number(value: Any) -> float:
    if isinstance(value, str):
        bare = value.strip("'\"%,$# \t\n").replace(",", "").replace(" ", "")
        return float(bare) if _NUMBER.fullmatch(bare) else math.nan
    try:
        return math.nan if isinstance(value, bool | np.bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def numbers(values: Array) -> Floats:
    if values.dtype.kind == "m":
        raise Unreadable("durations")
    if values.dtype.kind in "fiu" or set(map(type, values.flat)) <= _PLAIN_NUMBERS:
        return values.astype(float, copy=False)
    return np.fromiter(map(number, values.flat), float, values.size).reshape(values.shape)


def spelled(value: Any) -> str | None:
    """Return what a browser prints for a value."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool | np.bool):
        return str(value).lower()
    if pd.isna(value):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, float | np.floating):
        is_positional = value == 0 or 1e-6 <= abs(float(value)) < 1e21
        return np.format_float_positional(float(value), trim="-") if is_positional else str(value).replace("e-0", "e-")
    return str(value)


def plain(value: Any) -> str | None:
    """Return a text as it is shown, without the little HTML that Plotly allows in it."""
    text = spelled(value)
    if text and ("<" in text or "&" in text):
        text = _ENTITY.sub(_character, _TAG.sub("", _LINE_BREAK.sub("\n", text)))
    return text or None


def _character(entity: re.Match[str]) -> str:
    if not (name := entity[1]).startswith("#"):
        return _ENTITIES.get(name, entity[0])
    code = int(name[2:], 16) if name[1] == "x" else int(name[1:])
    return entity[0] if 0xD800 <= code < 0xE000 else chr(code)


def texts(values: Array) -> Array:
    """Return each value as it is shown. An empty string stays, since it can name a category."""
    if values.dtype.kind == "m":
        raise Unreadable("durations")
    if values.dtype == object:
        try:
            joined = "".join(values.tolist())
        except TypeError:
            return objects(map(_name, values))
        if "<" not in joined and "&" not in joined:
            return values
    codes, distinct = pd.factorize(values.astype(object) if values.dtype.kind == "U" else values)
    return objects([*map(_name, distinct), None])[codes]


def _name(value: Any) -> str | None:
    return plain(value) or ("" if isinstance(value, str) else None)


def numbers_or_texts(values: Array) -> Array:
    is_numeric = values.dtype.kind in "fiu" or set(map(type, values)) <= _PLAIN_NUMBERS
    return numbers(values) if is_numeric else texts(values)


def dates(values: Array) -> Array:
    """Return the times on the clock, as Plotly ignores time zones. Numbers are years, or milliseconds since 1970."""
    if values.dtype.kind == "M":
        return values
    kinds = {values.dtype.type} if values.dtype != object else set(map(type, values))
    if kinds <= {str, np.str_} and len(values) and len(set(map(len, values))) == 1:
        first = _DATE.fullmatch(values[0])
        if first and len(first[1]) == 4 and not first[7]:
            try:
                return values.astype("M8[us]")
            except ValueError:
                pass
    if kinds <= {datetime.date, datetime.datetime, pd.Timestamp}:
        try:
            return pd.DatetimeIndex(values).tz_localize(None).to_numpy()
        except (TypeError, ValueError):
            pass
    return np.array([_moment(spelled(value) or "") for value in values], dtype="M8[us]")


def _moment(text: str) -> datetime.datetime | None:
    try:
        if not (parts := _DATE.fullmatch(text)):
            return datetime.datetime(1970, 1, 1) + datetime.timedelta(milliseconds=float(text))
        year, month, day, hour, minute = (int(part or 0) for part in parts.groups()[:5])
        if len(parts[1]) == 2:
            earliest = datetime.date.today().year - 70
            year = earliest + (year - earliest) % 100
        start = datetime.datetime(year, month if parts[2] else 1, day if parts[3] else 1, hour, minute)
        return start + datetime.timedelta(seconds=float(parts[6] or 0))
    except (ValueError, OverflowError):
        return None


def to_milliseconds(moments: Column) -> Floats:
    return np.asarray((np.asarray(moments) - np.datetime64(0, "ms")) / np.timedelta64(1, "ms"), dtype=float)


def to_durations(milliseconds: Floats) -> Array:
    return np.round(milliseconds * 1000).astype("m8[us]")


def to_dates(milliseconds: Floats) -> Array:
    return np.asarray(np.datetime64(0, "us") + to_durations(milliseconds))


def axis_type(values: Array, is_strict: bool) -> str:
    """Return the type that plotly.js gives an axis for these values. A strict axis takes numerals for names."""
    if values.dtype.kind in "fiuM":
        return "date" if values.dtype.kind == "M" else "linear"
    flat = values.ravel()
    sample = (
        flat if len(flat) <= _TYPE_SAMPLE else flat[np.linspace(0, len(flat) - 1, _TYPE_SAMPLE).round().astype(int)]
    )
    if set(map(type, sample)) <= _PLAIN_NUMBERS:
        return "linear"
    moments = numerals = amounts = words = 0
    for text, value in {spelled(value): value for value in dict.fromkeys(sample)}.items():
        if text is not None:
            is_numeral = bool(_NUMBER.fullmatch(text))
            is_amount = is_numeral and not isinstance(value, str) if is_strict else not math.isnan(number(value))
            moments += bool(_DATE.fullmatch(text) and _moment(text))
            numerals, amounts, words = numerals + is_numeral, amounts + is_amount, words + (not is_amount)
    return "date" if moments > 2 * numerals else "category" if words > 2 * amounts else "linear"
