"""A column's values in strict JSON."""

import base64
import datetime
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from firecell_guest._results.tables.fields import Objects
from firecell_guest._results.values import Value, integer_to_json, number_to_json, to_json

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# DuckDB's infinite dates and times are the ends of their integers.
_ENDLESS = {"date32[day]": 2**31 - 1}
_NUMBERS_AT_ONCE = 64
_BRACKETS: dict[type, tuple[str, str]] = {list: ("[", "]"), tuple: ("(", ")"), set: ("{", "}"), dict: ("{", "}")}


def cells_of(values: "pa.ChunkedArray | Objects", enough_chars: int) -> list[Value]:
    """Convert a column's values. A collection's text may stop past `enough_chars`, so that a huge one is cheap."""
    if isinstance(values, np.ndarray):
        return [_from_object(value, enough_chars) for value in values]
    return [cell for chunk in values.chunks for cell in _from_array(chunk, enough_chars)]


def clip(value: Value, max_chars: int) -> Value:
    return value[: max_chars - 1] + "…" if isinstance(value, str) and len(value) > max_chars else value


def _from_array(array: pa.Array, enough_chars: int) -> list[Value]:
    kind = array.type
    if pa.types.is_large_string(kind) or pa.types.is_string(kind) or pa.types.is_boolean(kind):
        return list(array.to_pylist())
    if pa.types.is_float64(kind):
        values = array.to_pylist()
        # The sum is finite only if they all are.
        if not array.null_count and math.isfinite(sum(values)):
            return list(values)
        return [None if value is None else number_to_json(value) for value in values]
    if pa.types.is_integer(kind):
        return [value and integer_to_json(value) for value in array.to_pylist()]
    if pa.types.is_floating(kind):
        return [to_json(value) for value in array.to_numpy(zero_copy_only=False)]
    return [_from_scalar(scalar, enough_chars) for scalar in array]


def _from_scalar(scalar: pa.Scalar, enough_chars: int) -> Value:
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.DictionaryScalar | pa.UnionScalar):
        return _from_scalar(scalar.value, enough_chars)
    if isinstance(scalar, pa.ListScalar | pa.StructScalar):
        return _join_up_to(_json_pieces(scalar, enough_chars), enough_chars)
    if pa.types.is_duration(kind):
        return iso_duration(scalar.value * _NANOSECONDS[kind.unit])
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _moment(scalar)
    if pa.types.is_time64(kind) and kind.unit == "ns" and scalar.value % 1000:
        return str(np.datetime64(scalar.value, "ns")).partition("T")[2]
    if pa.types.is_decimal(kind):
        return format(scalar.as_py(), "f")
    if pa.types.is_float32(kind):
        return to_json(np.float32(scalar.as_py()))
    return _from_object(scalar.as_py(), enough_chars)


def _moment(scalar: pa.Scalar) -> Value:
    try:
        return to_json(scalar.as_py())
    except (OverflowError, ValueError):
        # Python's years end at 9999.
        if abs(scalar.value) >= _ENDLESS.get(str(scalar.type), 2**63 - 1):
            return "Infinity" if scalar.value > 0 else "-Infinity"
        if pa.types.is_date(scalar.type):
            return str(np.datetime64(scalar.value, "D" if pa.types.is_date32(scalar.type) else "ms").astype("M8[D]"))
        return str(np.datetime64(scalar.value, scalar.type.unit)) + ("+00:00" if scalar.type.tz else "")


def iso_duration(nanoseconds: int) -> str:
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    decimals = f".{fraction:09}".rstrip("0") if fraction else ""
    return f"{'-' if nanoseconds < 0 else ''}P{days}DT{hours}H{minutes}M{seconds}{decimals}S"


def _json_pieces(scalar: pa.Scalar, enough_chars: int) -> Iterator[str]:
    if scalar.is_valid and isinstance(scalar, pa.ListScalar):
        yield "["
        for place, item in enumerate(scalar.values):
            yield ", " if place else ""
            yield from _json_pieces(item, enough_chars)
        yield "]"
    elif scalar.is_valid and isinstance(scalar, pa.StructScalar):
        yield "{"
        for place, member in enumerate(scalar.type):
            yield f"{', ' if place else ''}{json.dumps(member.name, ensure_ascii=False)}: "
            yield from _json_pieces(scalar[place], enough_chars)
        yield "}"
    else:
        yield json.dumps(_from_scalar(scalar, enough_chars), ensure_ascii=False)


def _join_up_to(pieces: Iterator[str], enough_chars: int) -> str:
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (enough_chars := enough_chars - len(piece)) < 0:
            break
    return "".join(taken)


def _from_object(value: object, enough_chars: int) -> Value:
    try:
        if isinstance(value, bytes):
            return base64.b64encode(value[:enough_chars]).decode()
        if isinstance(value, pa.MonthDayNano):
            return f"P{value.months}M{value.days}DT{value.nanoseconds / 10**9:.9f}".rstrip("0").rstrip(".") + "S"
        if isinstance(value, datetime.timedelta) and not isinstance(value, pd.Timedelta):
            return iso_duration(value // datetime.timedelta(microseconds=1) * 1000)
        if type(value) in _BRACKETS or _is_array(value):
            return _join_up_to(_literal_pieces(value), enough_chars)
        return to_json(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _is_array(value: object) -> bool:
    return value.ndim > 0 if type(value) is np.ndarray else isinstance(value, pd.api.extensions.ExtensionArray)


def _literal_pieces(value: Any) -> Iterator[str]:
    """Write a value as Python does, but an array as a list, since its own text rounds and leaves out the middle."""
    kind = type(value)
    if kind is str or kind is int or kind is float:
        yield repr(value)
    elif kind is np.ndarray and value.ndim == 1 and (value.dtype == float or value.dtype.kind in "biu"):
        yield "["
        for start in range(0, len(value), _NUMBERS_AT_ONCE):
            yield (", " if start else "") + str(value[start : start + _NUMBERS_AT_ONCE].tolist())[1:-1]
        yield "]"
    elif _is_array(value) or (kind in _BRACKETS and value):
        opening, closing = _BRACKETS.get(kind, _BRACKETS[list])
        yield opening
        for place, item in enumerate(value):
            yield ", " if place else ""
            yield from _literal_pieces(item)
            if kind is dict:
                yield ": "
                yield from _literal_pieces(value[item])
        yield f",{closing}" if kind is tuple and len(value) == 1 else closing
    elif isinstance(value, np.str_ | np.datetime64 | np.timedelta64):
        yield repr(str(value))
    else:
        yield str(value) if isinstance(value, np.number | np.bool_) else repr(value)
