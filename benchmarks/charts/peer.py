"""What e2b-charts reads from a matplotlib figure, in firecell's chart model, so that one judge checks both."""

import contextlib
import itertools

from firecell import Axes, Axis, Box, Chart, Series, Tick

_BOX_FIELDS = {"whisker_low": "min", "q1": "first_quartile", "median": "median", "q3": "third_quartile"}


def peer_charts(figure):
    """Return its chart, or two with bars and boxes upright and lying, since it does not say which they are."""
    from e2b_charts import chart_figure_to_dict

    # Its server hides a failure, and sends the picture alone.
    with contextlib.suppress(Exception):
        if read := chart_figure_to_dict(figure):
            plots = read["elements"] if read["type"] == "superchart" else [read]
            title = read["title"] if read["type"] == "superchart" else None
            can_lie = any(one["type"] in ("bar", "box_and_whisker") for one in plots)
            ways = ("vertical", "horizontal")[: 1 + can_lie]
            return [Chart(title=title, axes=[_plot(one, way) for one in plots]) for way in ways]
    return [Chart(title=None, axes=[], unread=["figure"])]


def _plot(plot, orientation):
    axes = {name: Axis(label=plot.get(f"{name}_label"), scale="linear") for name in "xy"}
    ticks = [Tick(value=None, label=label) for label in plot.get("x_tick_labels") or []]
    series = list(_series(plot["type"], plot.get("elements") or [], orientation))
    return Axes(title=plot["title"], **axes, series=series, x_ticks=ticks, unread=[] if series else ["plot"])


def _series(kind, elements, orientation):
    if kind in ("line", "scatter"):
        for element in filter(lambda element: element["points"], elements):
            x, y = ([_plain(value) for value in column] for column in zip(*element["points"], strict=True))
            yield Series(type=kind, label=element["label"], x=x, y=y)
    elif kind == "bar":
        for group, bars in itertools.groupby(elements, lambda bar: bar["group"]):
            x, y = map(list, zip(*((bar["label"], _plain(bar["value"])) for bar in bars), strict=True))
            yield Series(type=kind, label=group, x=x, y=y, orientation=orientation)
    elif kind == "pie":
        labels, fractions = [one["label"] for one in elements], [float(one["angle"]) / 360 for one in elements]
        yield Series(type=kind, label=None, labels=labels, fractions=fractions)
    elif kind == "box_and_whisker":
        yield Series(type="box", label=None, boxes=list(map(_box, elements)), orientation=orientation)


def _box(box):
    numbers = {ours: _plain(box[theirs]) for ours, theirs in {**_BOX_FIELDS, "whisker_high": "max"}.items()}
    outliers = list(map(_plain, box["outliers"]))
    return Box(label=box["label"], **numbers, outliers=outliers, total_outliers=len(outliers))


def _plain(value):
    return value if isinstance(value, str) else float(value)
