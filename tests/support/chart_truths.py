"""Compare what an extractor reports with the truth: `right`, `unread` or `wrong`.

Both extractors' answers are first put as Claims. A claim is false if it fits no series of the plot.
"""

import math
import re
from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd

# How a series is drawn, as against what it holds.
STYLE = {"orientation", "stacked", "step"}
# Numbers that a series has only if they were plotted.
EXTRAS = ("base", "y2", "x_error", "y_error", "sizes", "colors")
BOX_FIELDS = ("label", "whisker_low", "q1", "median", "q3", "whisker_high", "outliers")
PEER_BOX_FIELDS = ("label", "min", "first_quartile", "median", "third_quartile", "max", "outliers")


@dataclass
class Claim:
    kinds: tuple[str, ...]
    label: str | None
    plot: int | None
    fields: dict


def judge_firecell(chart, truths):
    """Judge firecell's chart. Leaving something out without saying so is wrong."""
    if chart is None:
        return "wrong"
    claims = []
    for plot, axes in enumerate(chart.axes):
        for series in axes.series:
            fields = msgspec.structs.asdict(series)
            fields["boxes"] = [[getattr(box, name) for name in BOX_FIELDS] for box in series.boxes]
            claims.append(Claim((series.type,), series.label or "", plot, fields))
    verdict = _verdict(claims, truths, tolerance=1e-9)
    admits_gaps = chart.unread or any(axes.unread for axes in chart.axes)
    return "wrong" if verdict == "unread" and not admits_gaps else verdict


def judge_peer(chart, truths):
    """Judge the peer's chart. What it leaves out is unread; it need give no style, and may round to four digits."""
    plots = chart.get("elements", []) if chart.get("type") == "superchart" else [chart]
    return _verdict([claim for plot in plots for claim in _peer_claims(plot)], truths, tolerance=1e-3)


def _verdict(claims, truths, tolerance):
    waiting, is_whole = list(truths), True
    for claim in claims:
        truth = next((truth for truth in waiting if _fits(claim, truth, tolerance)), None)
        if truth is None:
            if claim.plot is not None or not _is_partly_true(claim, truths, tolerance):
                return "wrong"
            is_whole = False
            continue
        waiting = [other for other in waiting if other is not truth]
        is_whole &= truth.fields.keys() - STYLE <= claim.fields.keys() and bool(claim.label or not truth.label)
    return "right" if is_whole and not waiting else "unread"


def _fits(claim, truth, tolerance):
    is_named_so = truth.label is None or claim.label in (None, truth.label)
    if truth.kind not in claim.kinds or claim.plot not in (None, truth.plot) or not is_named_so:
        return False
    if any(claim.fields.get(name) and name not in truth.fields for name in EXTRAS):
        return False
    shared = truth.fields.keys() & claim.fields.keys()
    return all(_same(claim.fields[name], truth.fields[name], tolerance) for name in shared)


def _is_partly_true(claim, truths, tolerance):
    """Accept what is incomplete but not false: boxes without outliers, counts for dates, or regrouped points."""
    for truth in truths:
        if "boxes" in claim.fields and len(claim.fields["boxes"]) == len(truth.fields.get("boxes", [])):
            pairs = zip(claim.fields["boxes"], truth.fields["boxes"], strict=True)
            if all(_same(said[:-1], true[:-1], tolerance) and {*said[-1]} <= {*true[-1]} for said, true in pairs):
                return True
        if isinstance(truth.fields.get("x"), pd.DatetimeIndex) and _same(
            claim.fields.get("y"), truth.fields["y"], tolerance
        ):
            return True
    points = [
        point for truth in truths if "y" in truth.fields for point in zip(*map(truth.fields.get, "xy"), strict=False)
    ]
    claimed = list(zip(claim.fields.get("x", []), claim.fields.get("y", []), strict=True))
    return bool(claimed) and all(any(_same(one, point, tolerance) for point in points) for one in claimed)


def _same(said, true, tolerance):
    if pd.api.types.is_list_like(true):
        is_list = pd.api.types.is_list_like(said) and len(said) == len(true)
        return is_list and all(_same(one, other, tolerance) for one, other in zip(said, true, strict=True))
    if pd.isna(true):
        return said is None or said != said
    if isinstance(true, str | bool):
        return said == true
    try:
        if isinstance(true, pd.Timestamp):
            return not isinstance(said, float | int) and pd.Timestamp(str(said)).tz_localize(None) == true
        return math.isclose(float(said), true, rel_tol=tolerance, abs_tol=1e-12)
    except (TypeError, ValueError):
        return False


def _peer_claims(plot):
    elements = plot.get("elements") or []
    if not elements:
        return
    if plot["type"] in ("line", "scatter"):
        for element in filter(lambda element: element["points"], elements):
            columns = zip("xy", zip(*element["points"], strict=True), strict=True)
            fields = {name: [_on_peer_axis(plot, name, value) for value in column] for name, column in columns}
            yield Claim(("line", "scatter"), _peer_label(element["label"]), None, fields)
    elif plot["type"] == "bar":
        for group, bars in pd.DataFrame(elements).groupby("group", sort=False):
            fields = {"x": list(bars.label), "y": list(bars.value), "counts": list(bars.value)}
            yield Claim(("bar", "histogram"), _peer_label(group), None, fields)
    elif plot["type"] == "pie":
        fields = {"fractions": [one["angle"] / 360 for one in elements]}
        labels = [one["label"] for one in elements]
        yield Claim(("pie",), None, None, {**fields, **({"labels": labels} if any(labels) else {})})
    else:
        boxes = [[{**box, "outliers": sorted(box["outliers"])}[name] for name in PEER_BOX_FIELDS] for box in elements]
        yield Claim(("box",), None, None, {"boxes": boxes})


def _peer_label(label):
    return None if re.fullmatch(r"(Line|Group) \d+|_.*|", label) else label


def _on_peer_axis(plot, name, value):
    """Work out the value from the bare position that the peer gives on some axes, as a reader could."""
    scale = plot[f"{name}_scale"]
    if isinstance(value, str) or np.isnan(value):
        return value
    if scale == "datetime":
        return pd.Timestamp(value, unit="D").round("s")
    names = dict(zip(plot[f"{name}_ticks"], plot[f"{name}_tick_labels"], strict=False))
    return names.get(round(value), value) if scale == "categorical" else value
