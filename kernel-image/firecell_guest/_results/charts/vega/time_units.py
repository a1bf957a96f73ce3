"""Vega's time units, worked out for times without a zone."""

from typing import Any

import numpy as np

# The units that depend on no count of weeks or of the days of a year.
SIMPLE_UNITS = {"year", "quarter", "month", "date", "day", "hours", "minutes", "seconds"}

# Each part of a time, with NumPy's codes for it and for what it is a part of.
_PARTS = {"date": ("D", "M"), "hours": ("h", "D"), "minutes": ("m", "h"), "seconds": ("s", "m")}
# This is a leap year that starts on a Sunday.
_ANY_YEAR = np.datetime64("2012")


def floored(moments: Any, units: list[str]) -> Any:
    """Keep only these parts of some times. The others are those of the start of 2012."""
    years = moments.astype("M8[Y]")
    months = (moments.astype("M8[M]") - years).astype(np.int64)
    months -= 0 if "month" in units else months % 3 if "quarter" in units else months
    starts = ((years if "year" in units else _ANY_YEAR) + months.astype("m8[M]")).astype("M8[ms]")
    if "day" in units:
        # 1970 began on a Thursday.
        starts += ((moments.astype("M8[D]").astype(np.int64) + 4) % 7).astype("m8[D]")
    for unit in _PARTS.keys() & units:
        part, whole = _PARTS[unit]
        starts += moments.astype(f"M8[{part}]") - moments.astype(f"M8[{whole}]").astype(f"M8[{part}]")
    return starts
