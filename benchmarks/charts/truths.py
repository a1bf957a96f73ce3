"""Compare a chart with the series that its plot is known to have: `right`, `unread` or `wrong`."""

import math

import msgspec
import pandas as pd

# Numbers that a series has only if they were plotted.
EXTRAS = ("base", "y2", "x_error", "y_error", "sizes", "colors")
BOX_FIELDS = ("label", "whisker_low", "q1", "median", "q3", "whisker_high", "outliers")


def judge(chart, truths):
    """Judge a chart. Leaving something out without saying so is wrong."""
    waiting = list(truths)
    for plot, axes in enumerate(chart.axes):
        for series in axes.series:
            truth = next((truth for truth in waiting if truth.plot == plot and _fits(series, truth)), None)
            if truth is None:
                return "wrong"
            waiting = [other for other in waiting if other is not truth]
    if chart.unread or any(axes.unread for axes in chart.axes):
        return "unread"
    return "wrong" if waiting else "right"


def _fits(series, truth):
    fields = msgspec.structs.asdict(series)
    fields["boxes"] = [[getattr(box, name) for name in BOX_FIELDS] for box in series.boxes]
    if truth.kind != series.type or truth.label not in (None, series.label):
        return False
    if any(fields[name] and name not in truth.fields for name in EXTRAS):
        return False
    return all(_same(fields[name], true) for name, true in truth.fields.items())


def _same(said, true):
    if pd.api.types.is_list_like(true):
        is_list = pd.api.types.is_list_like(said) and len(said) == len(true)
        return is_list and all(_same(one, other) for one, other in zip(said, true, strict=True))
    if pd.isna(true):
        return said is None
    if isinstance(true, str | bool):
        return said == true
    try:
        if isinstance(true, pd.Timestamp):
            return isinstance(said, str) and pd.Timestamp(said).tz_localize(None) == true
        return math.isclose(float(said), true, rel_tol=1e-9, abs_tol=1e-12)
    except (TypeError, ValueError):
        return False
