"""The numbers that Plotly and Vega-Lite leave to the browser, worked out by the rules that each follows there."""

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


def plotly_bins(values: Floats, wanted: int | None, given: dict[str, float]) -> Bins:
    low, high = values.min(), values.max()
    if low == high and "size" not in given:
        raise Unreadable("histogram")
    size = given.get("size") or _round_size((high - low) / wanted if wanted else _rough_size(values))
    start = given["start"] if "start" in given else _plotly_start(values, size)
    return Bins(start, given.get("end", start + size * (1 + math.floor((high - start) / size))), size)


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


def _rough_size(values: Floats) -> float:
    """Choose a bin size that is wide enough for the spread of the data, and no finer than the data are."""
    steps = np.diff(np.sort(values))
    finest = steps[steps > np.ptp(values) / (len(values) - 1) / 1e4].min()
    power = _power_below(finest)
    resolution = power * max(factor for factor in (0.9, 1.9, 4.9, 9.9) if factor <= max(finest / power, 0.9))
    return float(max(resolution, 2 * values.std() / len(values) ** 0.4))


def _round_size(rough: float) -> float:
    power = _power_below(rough)
    return power * next((factor for factor in (2, 5) if factor > rough / power), 10)


def _power_below(number: float) -> float:
    # Not log10, which rounds differently from the browser's quotient.
    return float(10.0 ** math.floor(math.log(number) / math.log(10)))


def _plotly_start(values: Floats, size: float) -> float:
    """Choose a round number below the data, moved if many values would lie on the edges of bins."""
    low, high = float(values.min()), float(values.max())
    start = (math.ceil((low - (high - low) * 1e-4) / size) - 1) * size
    if (values % 1 == 0).all():
        if size < 1:
            return low - size / 2
        return start - 0.5 + (size if start - 0.5 + size < low else 0)

    def on_edge(some: Any) -> Any:
        return np.fmod(1 + (some - start) * 100 / size, 100) < 2

    if on_edge(values + size / 2).mean() < 0.1 and (on_edge(values).mean() > 0.3 or on_edge(low) or on_edge(high)):
        return start + size / 2 if start + size / 2 < low else start - size / 2
    return start


def _vega_size(span: float, most: int) -> float:
    size = 10.0 ** (math.floor(math.log10(span) + 0.5) - math.ceil(math.log(most) / math.log(10)))
    while math.ceil(span / size) > most:
        size *= 10
    for divisor in (5, 2):
        if span / (size / divisor) <= most:
            size /= divisor
    return float(size)
