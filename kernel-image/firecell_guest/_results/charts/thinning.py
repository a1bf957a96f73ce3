"""Choosing the points of a long series to keep. Each kept point is a real one, and the extremes are among them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from firecell_guest._results.charts.model import Column, Floats

Places = npt.NDArray[np.intp]


def sample(columns: Iterable[Column], count: int, limit: int) -> Places:
    """Choose evenly spaced points, which keep the density of a cloud."""
    extremes = _extremes(columns)
    return np.union1d(extremes, _spread(count, limit - len(extremes)))


def outline(heights: Column, columns: Iterable[Column], limit: int) -> Places:
    """Choose the lowest point, the highest and the first gap of each stretch, which keep the shape of a curve."""
    count, numbers = len(heights), _as_numbers(heights)
    if numbers is None:
        return sample(columns, count, limit)
    extremes = np.union1d(_extremes(columns), [0, count - 1])
    stretches = max(1, (limit - len(extremes)) // (3 if np.isnan(numbers).any() else 2))
    length = -(-count // stretches)
    rows = np.pad(numbers, (0, -count % length), mode="edge").reshape(-1, length)
    gaps, starts = np.isnan(rows), np.arange(len(rows)) * length
    lowest, highest = _lowest_and_highest(rows, gaps)
    first_gaps = (starts + gaps.argmax(axis=1))[gaps.any(axis=1)]
    return np.unique(np.concatenate([extremes, starts + lowest, starts + highest, first_gaps]))


def grid(values: Floats, limit: int) -> tuple[Places, Places]:
    """Choose evenly spaced rows and columns, and those of the lowest and the highest cell."""
    height, width = values.shape
    rows = min(height, max(int(limit**0.5), limit // width))
    extreme_rows, extreme_columns = np.unravel_index(_extremes([values.ravel()]), values.shape)
    return _with(extreme_rows, height, rows), _with(extreme_columns, width, limit // rows)


def _with(needed: Places, count: int, limit: int) -> Places:
    return np.arange(count) if count <= limit else np.union1d(needed, _spread(count, limit - len(needed)))


def _spread(count: int, limit: int) -> Places:
    return np.linspace(0, count - 1, max(2, limit)).round().astype(np.intp)


def _extremes(columns: Iterable[Column]) -> Places:
    places: set[int] = set()
    for numbers in map(_as_numbers, columns):
        if numbers is not None:
            # An infinity is not drawn, and must not take the place of the highest point that is.
            places.update(_lowest_and_highest(numbers, ~np.isfinite(numbers)))
    return np.array(sorted(places), dtype=np.intp)


def _lowest_and_highest(numbers: Floats, skipped: npt.NDArray[np.bool]) -> tuple[Any, Any]:
    """Find the extremes along the last axis. Copies of a long series cost more than the search, so most need none."""
    if not skipped.any():
        return numbers.argmin(axis=-1), numbers.argmax(axis=-1)
    return np.where(skipped, np.inf, numbers).argmin(axis=-1), np.where(skipped, -np.inf, numbers).argmax(axis=-1)


def _as_numbers(column: Column) -> Floats | None:
    if column.dtype.kind in "mM":
        return np.where(pd.isna(column), np.nan, np.asarray(pd.Index(column).array.view("i8")))
    return np.asarray(column, dtype=float) if column.dtype.kind in "fiu" and column.ndim == 1 else None
