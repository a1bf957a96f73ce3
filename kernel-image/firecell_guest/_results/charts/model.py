"""A chart as every reader gives it: whole, in the user's terms, and not yet JSON."""

from dataclasses import dataclass, field
from typing import Any, Union

import numpy as np
import numpy.typing as npt
import pandas as pd

Floats = npt.NDArray[np.float64]
# Numbers, names, times or durations. Only an index can hold a time zone or periods.
Column = Union[npt.NDArray[Any], "pd.Index[Any]"]

BOX_NUMBERS = ("whisker_low", "q1", "median", "q3", "whisker_high")
GRID_TYPES = ("heatmap", "contour", "surface")


class Unreadable(Exception):
    """A part of the picture that cannot be read. The one argument names it."""


@dataclass(eq=False)
class Series:
    """One series. `columns` have an entry for each point, bin, box or violin. `traits` hold for the series as a whole.

    A histogram has one more of `edges`. A grid's `values` are a row for each of `y`. An error is a row of two. A
    violin's `values` and `widths` are arrays. A column that the host's model has no field for becomes an encoding,
    whose label is in `titles`. A contour's `levels` are a list in `traits`.
    """

    type: str
    label: str | None
    columns: dict[str, Column]
    traits: dict[str, Any] = field(default_factory=dict)
    titles: dict[str, str | None] = field(default_factory=dict)

    @property
    def size(self) -> int:
        if self.type in GRID_TYPES:
            return self.columns["values"].size
        return min(map(len, self.columns.values()))

    def only(self, places: npt.NDArray[Any], label: str | None) -> "Series":
        columns = {name: one[places] for name, one in self.columns.items()}
        return Series(self.type, label, columns, dict(self.traits), self.titles)


@dataclass(eq=False)
class Annotations:
    """Some pieces of text. `places` has their coordinates, on each of the axes `x`, `y` and `z` that places them."""

    texts: list[str]
    places: dict[str, Column] = field(default_factory=dict)


@dataclass(eq=False)
class Shape:
    """A span, rectangle, ellipse, line, arrow or polygon. `places` has its `x`, `y` and any `z`; a span has one."""

    type: str
    label: str | None
    places: dict[str, Column]
    color: object = None
    hex_color: str | None = None


@dataclass
class Axis:
    label: str | None = None
    scale: str = "linear"
    unit: str | None = None
    ticks_differ: bool = False


@dataclass
class Plot:
    title: str | None = None
    x: Axis = field(default_factory=Axis)
    y: Axis = field(default_factory=Axis)
    series: list[Series] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)
    twin_of: int | None = None
    # By axis, `x` or `y`: the places of its ticks, and their labels.
    ticks: dict[str, tuple[Column, list[str]]] = field(default_factory=dict)
    annotations: list[Annotations] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    projection: str | None = None
    z: Axis | None = None
    inset_of: int | None = None


@dataclass
class Chart:
    title: str | None
    plots: list[Plot]
    unread: set[str] = field(default_factory=set)
    annotations: list[Annotations] = field(default_factory=list)


def floats(values: Any) -> Floats:
    """Copy values as floats, with NaN for whatever is masked or missing."""
    if isinstance(values, pd.Series | pd.Index):
        return values.to_numpy(dtype=float, na_value=np.nan, copy=True)
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(float), np.nan)
    return np.array(values, dtype=float)


def objects(values: Any) -> npt.NDArray[Any]:
    """Make an array of one dimension, even if the values are sequences."""
    return np.fromiter(values, dtype=object)


def names(values: Any) -> npt.NDArray[Any]:
    return objects(None if value is None else str(value) for value in values)


def category_names(values: Any) -> npt.NDArray[Any]:
    """Return the names that a browser would print for values."""
    return objects(map(_category_name, values))


def _category_name(value: Any) -> str | None:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.ndarray):
        return f"({', '.join(map(str, value))})"
    if pd.isna(value):
        return None
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def round_off(values: Floats, magnitude: Any = None) -> Floats:
    """Round away the error of arithmetic on numbers of this `magnitude`, so that 0.3 - 0.1 is 0.2."""
    largest = np.abs(values if magnitude is None else magnitude)
    digits = 14 - np.ceil(np.log10(np.where(np.isfinite(largest) & (largest > 0), largest, 1)))
    # Powers of ten are exact only in this range.
    scale = 10.0 ** np.clip(digits, 0, 22)
    return np.where((digits >= 0) & (digits <= 22), np.round(values * scale) / scale, values)


def difference(high: Floats, low: Floats) -> Floats:
    return np.where(low == 0, high, round_off(high - low, np.maximum(np.abs(high), np.abs(low))))


def direction(horizontal: bool) -> dict[str, Any]:
    return {"orientation": "horizontal" if horizontal else "vertical"}


def guide(axis: str, value: Column, label: str | None = None) -> Series:
    """Make a guide line. It is named and counted as series are, and set apart from them only in the JSON."""
    return Series("guide", label, {"value": value}, {"axis": axis})


def box_columns(labels: Column, numbers: Any, outliers: list[Floats]) -> dict[str, Column]:
    """Make the columns of a box series. `numbers` has a row of five for each box."""
    five = dict(zip(BOX_NUMBERS, floats(numbers).reshape(-1, 5).T, strict=True))
    counts = np.array([len(some) for some in outliers])
    return {"label": labels, **five, "outliers": objects(outliers), "total_outliers": counts}


def violin_columns(labels: Column, values: list[Column], widths: list[Floats]) -> dict[str, Column]:
    """Make the columns of a violin series, from each violin's widths in any unit."""
    shares = [one / np.nanmax(one) if np.any(one) else one for one in widths]
    return {"label": labels, "values": objects(values), "widths": objects(shares)}
