"""What a chart says is drawn, as one claim for each mark."""

import datetime
import functools
import re
from dataclasses import dataclass, field

import pandas as pd

KINDS = {
    "scatter": ("symbol", "rect", "text"),
    "rug": ("symbol", "rect", "rule"),
    "line": ("line", "trail"),
    "area": ("area",),
    "segments": ("rule", "line"),
    **dict.fromkeys(("bar", "histogram", "heatmap"), ("rect",)),
}
MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
DAYS = ["Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"]


@dataclass
class Claim:
    """`places` has for each axis `at` and a value, `span` and two, or `height`, a value and whether it is stacked."""

    kinds: tuple
    places: dict
    label: str | None = None
    further: dict = field(default_factory=dict)
    # A mark of this kind may be drawn many times over, or not at all.
    is_repeatable: bool = False
    is_optional: bool = False


def of_series(series):
    if series.type == "box":
        return [claim for box in series.boxes for claim in _of_box(series, box)]
    if series.type == "heatmap":
        return list(_of_heatmap(series))
    count = max(len(series.x), len(series.y), len(series.counts), len(series.fractions))
    columns = {name: getattr(series, name) for name in ("colors", "sizes", "hex_colors", "labels", "fractions")}
    columns |= {"values": series.values, **{one.channel: one.values for one in series.encodings}}
    claims = []
    for at in range(count):
        further = {name: column[at] for name, column in columns.items() if column}
        kinds = ("arc",) if series.type == "pie" else KINDS[series.type]
        is_empty_bin = series.type == "histogram" and not series.counts[at]
        claims.append(Claim(kinds, _places(series, at), series.label, further, is_optional=is_empty_bin))
    return claims


def of_the_rest(axes):
    for guide in axes.guides:
        yield Claim(("rule",), {guide.axis: ("at", guide.value)}, guide.label, is_repeatable=True)
    for shape in axes.shapes:
        places = {axis: ("span", *ends) for axis, ends in (("x", shape.x), ("y", shape.y)) if ends}
        yield Claim(("rect", "area", "brush"), places, shape.label, is_repeatable=True)
    for note in axes.annotations:
        places = {axis: ("at", at) for axis, at in (("x", note.x), ("y", note.y)) if at is not None}
        yield Claim(("text", "title"), places, further={"labels": note.text}, is_repeatable=True)


def _places(series, at):
    across, along = "yx" if series.orientation == "horizontal" else "xy"
    if series.type == "histogram":
        return {across: ("span", *series.edges[at : at + 2]), along: ("height", series.counts[at], series.stacked)}
    if series.type == "segments":
        return {"x": ("span", series.x[at], series.x2[at]), "y": ("span", series.y[at], series.y2[at])}
    if series.type in ("bar", "area"):
        value = ("height", series.y[at], series.stacked)
        if series.y2:
            value = ("span", series.y[at], series.y2[at])
        elif series.base:
            base, length = series.base[at], series.y[at]
            is_time = isinstance(length, str)
            value = ("span", base, milliseconds(base) + pd.Timedelta(length).value / 1e6 if is_time else base + length)
        place = ("at", series.x[at])
        if series.widths:
            place = ("span", series.x[at] - series.widths[at] / 2, series.x[at] + series.widths[at] / 2)
        return {across: place, along: value}
    how = "either" if series.stacked else "at"
    return {axis: (how, column[at]) for axis, column in (("x", series.x), ("y", series.y)) if column}


def _of_box(series, box):
    across, along = "yx" if series.orientation == "horizontal" else "xy"
    parts = [("rect", ("span", box.q1, box.q3)), ("rect median", ("at", box.median))]
    parts += [("rule", ("from", box.whisker_low, box.q1)), ("rule", ("from", box.whisker_high, box.q3))]
    parts += [("symbol", ("at", value)) for value in box.outliers]
    return [
        Claim(tuple(kind.split()), {across: ("at", box.label), along: place}, series.label) for kind, place in parts
    ]


def _of_heatmap(series):
    def place(centres, edges, at):
        return ("span", *edges[at : at + 2]) if edges else ("at", centres[at])

    for down, row in enumerate(series.values):
        for across, value in enumerate(row):
            if value is not None:
                places = {"x": place(series.x, series.x_edges, across), "y": place(series.y, series.y_edges, down)}
                yield Claim(("rect",), places, further={"cell": value})


@functools.cache
def milliseconds(name):
    """Return the time that a name stands for. Vega puts a time without a year in 2012, which starts on a Sunday."""
    if not isinstance(name, str):
        return name
    if re.fullmatch(r"[12]\d{3}(-\d\d|Q\d)?", name):
        return pd.Period(name).start_time.timestamp() * 1000
    if re.match(r"\d{4}-\d\d-\d\d", name):
        return pd.Timestamp(name).timestamp() * 1000
    year, month, later = 2012, 1, datetime.timedelta()
    for word in name.split():
        if word in MONTHS or re.fullmatch(r"Q\d", word):
            month = MONTHS.index(word) + 1 if word in MONTHS else 3 * int(word[1]) - 2
        elif word in DAYS:
            later += datetime.timedelta(DAYS.index(word))
        elif re.fullmatch(r"W\d\d", word):
            start = datetime.date(year, 1, 1)
            later += datetime.timedelta(7 * (int(word[1:]) - 1) + (6 - start.weekday()))
        elif re.fullmatch(r"\d\d:\d\d(:\d\d)?", word):
            later += pd.Timedelta(word if word.count(":") == 2 else f"{word}:00")
        elif (word.isdigit() and len(word) <= 3) or re.fullmatch(r"[12]\d{3}", word):
            year, later = (int(word), later) if len(word) == 4 else (year, later + datetime.timedelta(int(word) - 1))
        else:
            return None
    return (pd.Timestamp(year, month, 1) + later).timestamp() * 1000
