"""Plotly's boxes and violins, with the statistics that plotly.js works out for them."""

import math

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import (
    BOX_NUMBERS,
    Column,
    Floats,
    Series,
    Unreadable,
    box_columns,
    direction,
    objects,
    violin_columns,
)
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.labels import skip_labels
from firecell_guest._results.charts.plotly.points import are_markers_hidden, is_line_clear
from firecell_guest._results.charts.plotly.styles import is_clear
from firecell_guest._results.charts.plotly.subplots import Figure, Subplot
from firecell_guest._results.charts.plotly.values import Array, number, padded

# A density is summed over at most this many points in a bandwidth, which keeps its error below a thousandth.
_POINTS_IN_BANDWIDTH = 12
_MAX_KERNEL_TERMS = 5_000_000


def read_boxes(trace: Trace, subplot: Subplot) -> list[Series]:
    is_given = all(name in trace for name in ("q1", "median", "q3"))
    labels, samples = _given_samples(trace, subplot) if is_given else _samples(trace, subplot)
    mode = trace.get("boxpoints", "all" if is_given else "outliers")
    dots = [_dots(trace, subplot, labels, samples)] if mode == "all" and not are_markers_hidden(trace) else []
    if not samples or _is_body_clear(trace):
        # A strip plot or a rug is the points of a box that cannot be seen.
        trace.skip("boxmean", "notched", "quartilemethod")
        if mode and mode != "all" and samples:
            raise Unreadable("box")
        return [_in_given_order(one, trace, subplot) for one in dots if not is_given]
    if trace.get("sizemode") == "sd":
        raise Unreadable("box")
    five = _given_numbers(trace, samples) if is_given else np.array([_five_numbers(one, trace) for one in samples])
    outliers = [
        one[(one < low) | (one > high)] if mode else one[:0] for one, (low, *_, high) in zip(samples, five, strict=True)
    ]
    if not mode and not is_given:
        five[:, 0], five[:, 4] = [one[0] for one in samples], [one[-1] for one in samples]
    if not trace.get("showwhiskers", True):
        five[:, [0, 4]] = np.nan
    columns = box_columns(labels, five, outliers)
    _add_means_and_notches(columns, trace, subplot, samples)
    return [Series("box", None, columns, direction(trace.is_horizontal)), *dots]


def _is_body_clear(trace: Trace) -> bool:
    return is_line_clear(trace) and is_clear(trace.peek("fillcolor"))


def _add_means_and_notches(columns: dict[str, Column], trace: Trace, subplot: Subplot, samples: list[Floats]) -> None:
    _, q1, median, q3, _ = (np.asarray(columns[name]) for name in BOX_NUMBERS)
    if kind := trace.get("boxmean", "mean" in trace and ("sd" if "sd" in trace else True)):
        found = [one.mean() if len(one) else middle for one, middle in zip(samples, (q1 + q3) / 2, strict=True)]
        columns["mean"] = _given_or(trace, "mean", np.array(found))
        subplot.plot.unread |= {"standard deviations"} if kind == "sd" else set()
    if trace.get("notched", "notchspan" in trace or ("notchwidth" in trace and "q1" not in trace)):
        reach = _given_or(trace, "notchspan", 1.57 * (q3 - q1) / np.sqrt([len(one) or math.inf for one in samples]))
        columns["notch_low"], columns["notch_high"] = median - reach, median + reach
    trace.skip("mean", "sd", "sdmultiple", "notchspan", "quartilemethod")


def _given_or(trace: Trace, name: str, found: Floats) -> Floats:
    given = padded(trace.numbers(name), len(found))
    return np.where(np.isnan(given), found, given)


def read_violins(trace: Trace, subplot: Subplot) -> list[Series]:
    labels, samples = _samples(trace, subplot)
    if not samples:
        return []
    five = np.array([_five_numbers(one, trace) for one in samples])
    curves = [_density(one, q3 - q1, trace) for one, (_, q1, _, q3, _) in zip(samples, five, strict=True)]
    columns = violin_columns(labels, [at for at, _ in curves], [widths for _, widths in curves])
    if trace.get("box.visible", bool(trace.under("box."))):
        columns |= dict(zip(("low", "q1", "median", "q3", "high"), five.T, strict=True))
    if trace.get("meanline.visible", bool(trace.under("meanline."))):
        columns["mean"] = np.array([one.mean() for one in samples])
    if trace.get("scalemode") == "count" and "width" not in trace:
        subplot.plot.unread.add("violin sizes")
    violins = [] if _is_body_clear(trace) else [Series("violin", None, columns, direction(trace.is_horizontal))]
    if not (mode := trace.get("points", "outliers")) or are_markers_hidden(trace):
        return violins
    if mode != "all":
        samples = [one[(one < low) | (one > high)] for one, (low, *_, high) in zip(samples, five, strict=True)]
    return [*violins, _dots(trace, subplot, labels, samples)]


def _points(trace: Trace, subplot: Subplot) -> tuple[Array, Floats]:
    """Return the position and the value of each point. Without positions of its own, a trace has only one."""
    across, along = trace.sides
    skip_labels(trace)
    trace.skip("x0", "y0", "dx", "dy")
    if not subplot.scales[along].is_numeric or trace.array(along).ndim != 1:
        raise Unreadable(trace.type)
    amounts, scale = trace.numbers(along), subplot.scales[across]
    if trace.has_array(across):
        places = scale.coordinates(trace, across, 0)[: len(amounts)]
        return places, amounts[: len(places)]
    name = trace.get(f"{across}0", trace.peek("name", ""))
    if f"{across}0" not in trace and scale.is_numeric and math.isnan(number(name)):
        name = subplot.figure.once(_ranks, subplot.figure, trace.type)[trace]
    # Plotly Express puts a lone box at a blank name.
    return scale.column(objects([name.strip() if isinstance(name, str) else name])), amounts


def _ranks(figure: Figure, kind: str) -> dict[Trace, int]:
    return {trace: rank for rank, trace in enumerate(one for one in figure.traces if one.is_drawn and one.type == kind)}


def _samples(trace: Trace, subplot: Subplot) -> tuple[Array, list[Floats]]:
    """Return each position, and its values in rising order."""
    places, amounts = _points(trace, subplot)
    is_drawn = np.isfinite(amounts)
    if len(places) == 1:
        return (places, [np.sort(amounts[is_drawn])]) if is_drawn.any() else (places[:0], [])
    codes, labels = pd.factorize(places[is_drawn])
    order = np.argsort(codes.astype(np.int16) if len(labels) < 2**15 else codes, kind="stable")
    ends = np.cumsum(np.bincount(codes + 1, minlength=len(labels) + 1))
    return np.asarray(labels), [np.sort(one) for one in np.split(amounts[is_drawn][order], ends)[1:-1]]


def _given_samples(trace: Trace, subplot: Subplot) -> tuple[Array, list[Floats]]:
    across, along = trace.sides
    skip_labels(trace)
    count = min(len(trace.array(name)) for name in ("q1", "median", "q3"))
    labels, rows = subplot.scales[across].coordinates(trace, across, count)[:count], trace.numbers(along)
    if not subplot.scales[along].is_numeric or (rows.size and rows.ndim != 2):
        raise Unreadable("box")
    rows = rows if rows.size else np.empty((count, 0))
    return labels[: len(rows)], [np.sort(row[np.isfinite(row)]) for row in rows[: len(labels)]]


def _given_numbers(trace: Trace, samples: list[Floats]) -> Floats:
    low, q1, median, q3, high = (
        padded(trace.numbers(name), len(samples)) for name in ("lowerfence", "q1", "median", "q3", "upperfence")
    )
    if not ((q1 <= median) & (median <= q3)).all():
        raise Unreadable("box")
    lowest, highest = np.array([_fences(*box) for box in zip(samples, q1, q3, strict=True)]).T
    return np.column_stack([np.where(low <= q1, low, lowest), q1, median, q3, np.where(high >= q3, high, highest)])


def _five_numbers(sample: Floats, trace: Trace) -> tuple[float, ...]:
    method, count = trace.get("quartilemethod", "linear"), len(sample)
    if (method, count) == ("exclusive", 1):
        raise Unreadable(trace.type)
    if method == "linear" or count % 2 == 0:
        q1, q3 = _quantile(sample, 0.25), _quantile(sample, 0.75)
    else:
        half = count // 2 + (method == "inclusive")
        q1, q3 = _quantile(sample[:half], 0.5), _quantile(sample[-half:], 0.5)
    low, high = _fences(sample, q1, q3)
    return low, q1, _quantile(sample, 0.5), q3, high


def _quantile(sample: Floats, share: float) -> float:
    """Return a quantile of sorted values by Hazen's rule."""
    place = min(max(share * len(sample) - 0.5, 0), len(sample) - 1)
    return float(place % 1 * sample[math.ceil(place)] + (1 - place % 1) * sample[math.floor(place)])


def _fences(sample: Floats, q1: float, q3: float) -> tuple[float, float]:
    """Return the last values within one and a half box heights of the box, or the box's own ends."""
    if not len(sample):
        return q1, q3
    slack = 1e-9 * ((sample[-1] - sample[0]) / (len(sample) - 1) if len(sample) > 1 else 1)
    low = min(int(sample.searchsorted(2.5 * q1 - 1.5 * q3 - slack)), len(sample) - 1)
    high = max(int(sample.searchsorted(2.5 * q3 - 1.5 * q1 + slack, "right")) - 1, 0)
    return min(q1, sample[low]), max(q3, sample[high])


def _density(sample: Floats, box_height: float, trace: Trace) -> tuple[Floats, Floats]:
    """Return the values at which a violin's outline is drawn, and its Gaussian density at each, in any unit."""
    low, high = sample[0], sample[-1]
    bandwidth, span = trace.get("bandwidth"), trace.numbers("span")
    mode = trace.get("spanmode", "manual" if span.size else "soft")
    if bandwidth:
        bandwidth = max(bandwidth, (high - low) / 1e4)
    elif low == high:
        return sample[:1], np.ones(1)
    else:
        silverman = 1.059 * min(sample.std(ddof=1), box_height / 1.349) * len(sample) ** -0.2
        bandwidth = max(silverman, (high - low) / 100)
    ends = np.array([low, high]) + (0 if mode == "hard" else np.array([-2, 2]) * bandwidth)
    if mode == "manual":
        ends = _given_or(trace, "span", ends)
    count = math.ceil((ends[1] - ends[0]) / (bandwidth / 3))
    points, weights = _condensed(sample, bandwidth / _POINTS_IN_BANDWIDTH)
    if not 0 < count * len(points) <= _MAX_KERNEL_TERMS:
        raise Unreadable("violin")
    at = np.linspace(ends[0], ends[1], count + 1)
    return at, (np.exp(-0.5 * np.square((at[:, None] - points) / bandwidth)) * weights).sum(axis=1)


def _condensed(sample: Floats, step: float) -> tuple[Floats, Floats]:
    """Replace each run of sorted values within one `step` by their mean, weighted by their number."""
    if len(sample) * step <= sample[-1] - sample[0] or sample[0] == sample[-1]:
        return sample, np.ones(len(sample))
    starts = np.unique(sample.searchsorted(np.arange(sample[0], sample[-1], step)))
    starts = starts[starts < len(sample)]
    counts = np.diff(starts, append=len(sample))
    return np.add.reduceat(sample, starts) / counts, counts.astype(float)


def _dots(trace: Trace, subplot: Subplot, labels: Array, samples: list[Floats]) -> Series:
    across, along = trace.sides
    places = {across: np.repeat(labels, [len(one) for one in samples]), along: np.concatenate([[], *samples])}
    return Series("scatter", None, {name: places[name] for name in "xy"})


def _in_given_order(dots: Series, trace: Trace, subplot: Subplot) -> Series:
    across, along = trace.sides
    places, amounts = _points(trace, subplot)
    if str(trace.get("marker.symbol")).startswith("line-") and not trace.has_array(across):
        return Series("rug", None, {along: amounts[np.isfinite(amounts)]})
    is_drawn = np.isfinite(amounts) & pd.notna(places)
    dots.columns |= {across: np.broadcast_to(places, len(amounts))[is_drawn], along: amounts[is_drawn]}
    return dots
