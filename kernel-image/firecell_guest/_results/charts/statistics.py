"""The numbers that Vega-Lite leaves to the browser, worked out by the rules that it follows there."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import (
    Column,
    Floats,
    Series,
    Unreadable,
    box_columns,
    direction,
    floats,
    round_off,
)

_MAX_BINS = 1_000_000


@dataclass
class Bins:
    start: float
    stop: float
    size: float

    def __post_init__(self) -> None:
        self.count = math.ceil((self.stop - self.start) / self.size - 1e-6)
        if not 0 < self.count <= _MAX_BINS:
            raise Unreadable("histogram")

    def edges(self) -> Floats:
        return round_off(self.start + self.size * np.arange(self.count + 1.0), abs(self.start) + self.size * self.count)

    def places(self, values: Floats, slack: float) -> Floats:
        """Return the bin of each value. One that is short of an edge by the `slack` of a bin is past it."""
        return np.floor((values - self.start) / self.size + slack)


def boxes(labels: Column, samples: list[Floats], method: Any, reach: float, horizontal: bool) -> Series:
    """Compute a box for each sample. Whiskers end at the last value within `reach` box heights, or at the box."""
    numbers, outliers = [], []
    for sample in samples:
        q1, median, q3 = np.quantile(sample, [0.25, 0.5, 0.75], method=method)
        margin = math.inf if math.isinf(reach) else reach * (q3 - q1) * (1 + 1e-12)
        within = (sample >= q1 - margin) & (sample <= q3 + margin)
        numbers.append((sample[within].min(initial=q1), q1, median, q3, sample[within].max(initial=q3)))
        outliers.append(sample[~within])
    return Series("box", None, box_columns(labels, numbers, outliers), direction(horizontal))


def totals(places: Any, weights: Any, how: str, count: int) -> Floats:
    """Compute one number for each of `count` bins, from the values that `places` puts in them."""
    found = pd.Series(np.asarray(weights)).groupby(np.asarray(places)).agg(how)
    return found.reindex(range(count), fill_value=0 if how in ("size", "sum") else np.nan).to_numpy(dtype=float)


def to_shares(layers: list[Series], whole: float) -> None:
    """Scale the layers of a stack so that at each place they add up to `whole`."""
    if not layers:
        return
    is_binned = layers[0].type == "histogram"
    across, along = ("edges", "counts") if is_binned else ("x", "y")
    if any(layer.columns.keys() - {"colors"} != {across, along} for layer in layers):
        raise Unreadable("normalised stack")
    heights = [pd.Series(floats(layer.columns[along]), layer.columns[across][: layer.size]) for layer in layers]
    stack = pd.concat(heights)
    if (stack < 0).any():
        raise Unreadable("normalised stack")
    sums = stack.groupby(level=0, sort=False).sum().replace(0, 1)
    for layer, own in zip(layers, heights, strict=True):
        layer.columns[along] = floats(own) / floats(sums.reindex(own.index)) * whole


def vega_bins(values: Floats, given: dict[str, Any]) -> Bins:
    if given.keys() - {"maxbins", "step", "extent"}:
        raise Unreadable("histogram")
    low, high = given.get("extent") or (values.min(), values.max())
    size = given.get("step") or _vega_size(high - low or abs(low) or 1, given.get("maxbins", 10))
    slack = 10.0 ** (-1 if size >= 1 else -int(-math.log10(size)) - 2)
    start = math.floor(low / size + slack) * size
    start -= size if low < start else 0
    count = math.ceil((math.ceil(high / size) * size - start) / size)
    return Bins(start, start + max(1, count) * size, size)


def _vega_size(span: float, most: int) -> float:
    size = 10.0 ** (math.floor(math.log10(span) + 0.5) - math.ceil(math.log(most) / math.log(10)))
    while math.ceil(span / size) > most:
        size *= 10
    for divisor in (5, 2):
        if span / (size / divisor) <= most:
            size /= divisor
    return float(size)
