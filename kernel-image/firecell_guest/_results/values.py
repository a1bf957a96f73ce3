"""Single values in strict JSON, exact for any reader."""

import datetime
import decimal
import math

import numpy as np
import pandas as pd

Value = None | bool | int | float | str

_LARGEST_EXACT_INTEGER = 2**53


def to_json(value: object) -> Value:
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if isinstance(value, datetime.timedelta | np.timedelta64):
        value = pd.Timedelta(value)
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return integer_to_json(int(value))
    if isinstance(value, float | np.floating):
        # Through its text, a float32 0.1 stays 0.1.
        return number_to_json(float(str(value)))
    if isinstance(value, decimal.Decimal) and value.is_nan():
        return None
    if isinstance(value, pd.Timedelta) and value < pd.Timedelta(0):
        # pandas would put the sign on the days alone, which ISO 8601 does not allow.
        return f"-{(-value).isoformat()}"
    if isinstance(value, datetime.date | datetime.time | pd.Timedelta):
        return value.isoformat()
    return str(value)


def integer_to_json(number: int) -> Value:
    return number if abs(number) <= _LARGEST_EXACT_INTEGER else str(number)


def number_to_json(number: float) -> Value:
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
