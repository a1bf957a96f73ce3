"""Altair's charts have the values that are known to be right, and agree with what vl-convert draws."""

import importlib
import json
from pathlib import Path

import altair as alt
import msgspec
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firecell_guest._results.charts.vega import child, renderer
from support.chart import chart_of

ROWS = pd.DataFrame(
    {
        "kind": list("aabb"),
        "side": list("uvuv"),
        "n": [1, 2, 4, 9],
        "m": [0.5, 1.5, 2.5, 3.5],
        "day": pd.to_datetime(["2023-03-05 23:30", "2024-01-01 00:00", "2024-03-09 09:00", "2024-03-20 09:00"]),
    }
)
BASE = alt.Chart(ROWS)
BARS = BASE.mark_bar().encode(x="kind", y="sum(n)")
POINTS = BASE.mark_point().encode(x="m", y="n")
M, N = [0.5, 1.5, 2.5, 3.5], [1, 2, 4, 9]


@pytest.fixture(scope="module", autouse=True)
def requests():
    """Run the renderer in this process, and keep what it was asked."""
    asked = []

    def render(request):
        asked.append(request)
        return json.loads(json.dumps(renderer.render(json.loads(json.dumps(request)))))

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[3] / "benchmarks/charts")
        patch.setattr(child, "render", render)
        yield asked


def faults(figure, chart):
    return importlib.import_module("vega").faults(figure.to_dict(), chart)


def plots_of(figure):
    chart = chart_of(figure)
    assert [chart.unread, *(axes.unread for axes in chart.axes)] == [[]] * (len(chart.axes) + 1)
    assert faults(figure, chart) == []
    return chart.axes


def has(actual, expected):
    """Say whether what was read has at least what is expected, with lists of the same length."""
    if isinstance(expected, dict):
        return all(has(actual.get(key), value) for key, value in expected.items())
    if isinstance(expected, list | tuple):
        return actual is not None and len(actual) == len(expected) and all(map(has, actual, expected))
    return actual == (pytest.approx(expected) if isinstance(expected, float) else expected)


def series(*expected):
    return {"series": list(expected)}


SELECTED = alt.selection_point(fields=["kind"], value="a")
CUTOFF = alt.param(value=3)
CASES = {
    "filter": (BARS.transform_filter("datum.n > 2 || datum.n == '1'"), series({"y": [1, 13]})),
    "filter by a parameter": (BARS.add_params(CUTOFF).transform_filter(alt.datum.n < CUTOFF), series({"y": [3]})),
    "fold": (
        BASE.transform_fold(["n", "m"]).mark_line().encode(x="kind", y="sum(value):Q", color="key:N"),
        series({"label": "m", "y": [2, 6], "legend_title": "key"}, {"label": "n", "y": [3, 13]}),
    ),
    "window": (
        BASE.transform_window(total="sum(n)").mark_line().encode(x="m", y="total:Q"),
        series({"y": [1, 3, 7, 16]}),
    ),
    "argmax": (BARS.encode(y=alt.Y("m", aggregate={"argmax": "n"})), series({"y": [1.5, 3.5]})),
    "a tooltip divides an aggregate": (BARS.encode(tooltip="side"), series({"y": N, "stacked": None})),
    "one aggregate is not normalised": (BARS.encode(alt.Y("sum(n)").stack("normalize")), series({"y": [3, 13]})),
    "months of any year": (
        BARS.encode(x="month(day):O"),
        {"x": {"label": "day (month)", "scale": "category"}, **series({"x": ["Jan", "Mar"], "y": [2, 14]})},
    ),
    "months": (BARS.encode(x="yearmonth(day):T"), series({"x": ["2023-03", "2024-01", "2024-03"], "y": [1, 2, 13]})),
    "hours without a zone": (BARS.encode(x="hours(day):O"), series({"x": ["00:00", "09:00", "23:00"]})),
    "hours with a zone are in UTC": (
        BARS.properties(data=ROWS.assign(day=ROWS.day.dt.tz_localize("+02:00"))).encode(x="hours(day):O"),
        series({"x": ["07:00", "21:00", "22:00"]}),
    ),
    "times keep their zone": (
        POINTS.properties(data=ROWS[:1].assign(day=ROWS.day.dt.tz_localize("+02:00"))).encode(x="day"),
        series({"x": ["2023-03-05T23:30:00+02:00"]}),
    ),
    "days of the year": (
        POINTS.encode(x="dayofyear(day)"),
        {"x": {"label": "day (dayofyear)"}, **series({"x": ["64", "1", "69", "80"]})},
    ),
    "a channel that the mark ignores": (BARS.encode(shape="side"), series({"label": None, "y": [3, 13]})),
    "binned colours": (
        POINTS.encode(alt.Color("n").bin(step=5)),
        series({"label": "0 \N{EN DASH} 5", "y": [1, 2, 4]}, {"label": "5 \N{EN DASH} 10", "y": [9]}),
    ),
    "a stack of binned areas": (
        BASE.mark_area().encode(alt.X("n").bin(step=5), y="count()", color="side"),
        series({"x": [2.5, 7.5], "y": [2, 0]}, {"y": [1, 1]}),
    ),
    "trail": (POINTS.mark_trail().encode(size="n"), series({"type": "line", "y": N, "sizes": N})),
    "ordered line": (POINTS.mark_line().encode(order=alt.Order("n", sort="descending")), series({"y": N[::-1]})),
    "hover layer": (POINTS.mark_line() + POINTS.encode(opacity=alt.value(0)), series({"type": "line"})),
    "hover layer by a condition": (
        POINTS.mark_line()
        + POINTS.add_params(hover := alt.selection_point(empty=False)).encode(
            opacity=alt.when(hover).then(alt.value(1)).otherwise(alt.value(0))
        ),
        series({"type": "line"}),
    ),
    "opacity": (
        POINTS.encode(opacity="m", size="n"),
        series({"size_label": "n", "encodings": [{"channel": "opacity", "label": "m", "values": M}]}),
    ),
    "conditional colours": (
        BARS.encode(y="n", color=alt.when(alt.datum.n > 3).then(alt.value("red")).otherwise(alt.value("#00f"))),
        series({"hex_colors": ["#0000ff", "#0000ff", "#ff0000", "#ff0000"]}),
    ),
    "selected colours": (
        POINTS.add_params(SELECTED).encode(color=alt.when(SELECTED).then("side").otherwise(alt.value("grey"))),
        series({"label": None, "y": [4, 9]}, {"label": "u", "y": [1]}, {"label": "v", "y": [2]}),
    ),
    "jitter": (
        POINTS.transform_calculate(shake="random()").encode(x="kind", xOffset="shake:Q"),
        series({"x": list("aabb"), "encodings": None}),
    ),
    "grouped bars": (
        BARS.encode(xOffset="side", color="side"),
        series({"label": "u", "y": [1, 4], "stacked": None}, {"label": "v", "y": [2, 9]}),
    ),
    "sorted by another field": (
        BARS.encode(alt.X("kind", sort={"field": "m", "op": "max", "order": "descending"})),
        series({"x": ["b", "a"]}),
    ),
    "spans of time": (
        BASE.transform_calculate(end="timeOffset('date', datum.day)").mark_bar().encode(x="day", x2="end:T", y="n:O"),
        series({"orientation": "horizontal", "y": ["P1DT0H0M0S"] * 4}),
    ),
    "text that repeats a value": (BARS + BARS.mark_text().encode(text="sum(n)"), series({"labels": None})),
    "text at each point": (POINTS + POINTS.mark_text().encode(text="side"), series({"labels": list("uvuv")})),
    "text elsewhere": (
        POINTS + BASE.mark_text(text="here").encode(x=alt.datum(1), y=alt.value(5)),
        {"annotations": [{"text": "here", "x": 1, "y": None}]},
    ),
    "rules": (POINTS.mark_rule().encode(y2=alt.datum(10)), series({"type": "segments", "y": N, "y2": [10] * 4})),
    "rug": (BASE.mark_tick().encode(x="m"), series({"type": "rug", "x": M, "y": None})),
    "error bars": (BASE.mark_errorbar().encode(x="kind", y="n"), series({"y": [1.0, 4.0], "y2": [2.0, 9.0]})),
    "error band": (
        BASE.mark_errorband(extent="iqr").encode(y="n"),
        {"shapes": [{"type": "span", "y": [1.75, 5.25]}]},
    ),
    "binned cells": (
        BASE.mark_rect().encode(alt.X("n").bin(step=4), alt.Y("m").bin(step=2), color="count()"),
        series({"x_edges": [0, 4, 8, 12], "y_edges": [0, 2, 4], "values": [[2, None, None], [None, 1, 1]]}),
    ),
    "repeated layers": (
        BASE.mark_line()
        .encode(x="m", y=alt.Y(alt.repeat("layer"), type="quantitative"), color=alt.datum(alt.repeat("layer")))
        .repeat(layer=["n", "m"]),
        series({"label": "n", "y": N}, {"label": "m", "y": M}),
    ),
    "longitudes": (
        BASE.mark_circle().encode(longitude="m", latitude="n"),
        {"projection": "geo", **series({"x": M, "y": N})},
    ),
    "points that are off the map": (
        alt.Chart(pd.DataFrame({"east": [-100, 10, -90], "north": [40, 50, 35]}))
        .mark_circle()
        .encode(longitude="east", latitude="north")
        .project("albersUsa"),
        series({"x": [-100, -90]}),
    ),
    "renamed legend and ticks": (
        BARS.encode(
            alt.X("kind").axis(labelExpr="upper(datum.label)"), alt.Color("side").legend(labelExpr="datum.label + '!'")
        ),
        {"x_ticks": [{"label": "A"}, {"label": "B"}], **series({"label": "u!"}, {"label": "v!"})},
    ),
    "titles": (
        POINTS.encode(alt.X("m").axis(None)).properties(title=alt.Title(alt.expr("'a' + 1"), subtitle="b")),
        {"title": "a1", "x": {"label": None}, "annotations": [{"text": "b"}]},
    ),
    "selected interval": (
        POINTS.add_params(alt.selection_interval(encodings=["x"], value={"x": [1, 2]})),
        {"shapes": [{"type": "span", "x": [1, 2]}]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_chart_is_read_whole(name):
    figure, expected = CASES[name]
    (axes,) = plots_of(figure)
    assert has(msgspec.to_builtins(axes), expected), axes


def test_facets_and_repeats_are_plots_in_the_order_shown():
    facets = (
        BARS.transform_filter("datum.n > 1").facet(alt.Facet("side", sort="descending")).resolve_scale(y="independent")
    )
    assert [(axes.title, axes.series[0].y) for axes in plots_of(facets)] == [("side = v", [2, 9]), ("side = u", [4])]
    repeats = POINTS.encode(alt.X(alt.repeat(), type="quantitative")).repeat(["n", "m"])
    assert [(axes.x.label, axes.series[0].x) for axes in plots_of(repeats)] == [("n", N), ("m", M)]


@pytest.mark.parametrize(
    ("figure", "name"),
    [
        (POINTS.transform_sample(2), "random values"),
        (POINTS.transform_calculate(r="random()", n="datum.r + 1"), "random values"),
        (BARS.encode(alt.X("kind").scale(domain=["a"])), "marks outside the scale"),
        (POINTS.transform_lookup("kind", alt.LookupData(alt.UrlData("rows.csv"), "kind", ["n"])), "external data"),
        (POINTS.mark_line(opacity=0, point=True), "marks over a hidden line"),
        (POINTS.mark_tick().encode(alt.Y("n").stack("center")), "stacked tick"),
        (POINTS.mark_image().encode(url="kind"), "image"),
    ],
)
def test_what_the_specification_does_not_settle_is_unread(figure, name):
    (axes,) = chart_of(figure).axes
    assert (axes.series, axes.unread) == ([], [name])


@pytest.mark.parametrize(("channel", "otherwise"), [(alt.Color, "grey"), (alt.Size, 25)])
def test_a_legend_that_names_no_mark_is_unread(channel, otherwise):
    def unread(**options):
        shown = alt.when(alt.datum.n > 99).then(channel("side:N", **options)).otherwise(alt.value(otherwise))
        return chart_of(POINTS.encode(**{channel.__name__.lower(): shown})).axes[0].unread

    assert (unread(), unread(legend=None)) == (["legend"], [])


def test_vega_is_given_no_url_to_load(monkeypatch):
    import vl_convert

    calls, draw = [], vl_convert.vega_to_scenegraph
    monkeypatch.setattr(vl_convert, "vega_to_scenegraph", lambda spec, **how: draw(calls.append(spec) or spec, **how))
    outside = alt.Chart("rows.csv").mark_point().encode(x="m:Q") + POINTS.mark_image(url="picture.png")
    (axes,) = chart_of(POINTS.transform_filter("datum.n > 4") + outside).axes
    assert ([one.y for one in axes.series], axes.unread) == ([[9]], ["external data", "image"])
    assert '"url"' not in json.dumps(calls[0])


def test_everyday_charts_need_no_vega(requests):
    requests.clear()
    for figure in (
        BARS.encode(alt.X("kind", sort="-y"), tooltip=["kind", "sum(n)"]),
        POINTS.encode(color="kind", size="n", column="side").interactive(),
        POINTS.mark_line(point=True).encode(x="day"),
        BARS.encode(alt.X("n").bin(), y="count()", color="side"),
        BARS.encode(x="month(day):O", color="year(day):N"),
        (bars := BARS.encode(alt.X("kind", sort="-y"))) + bars.mark_text().encode(alt.Text("sum(n)", format=",.0f")),
    ):
        plots_of(figure)
    assert requests == []


@st.composite
def everyday_charts(draw):
    count = draw(st.integers(1, 9))
    numbers = st.integers(-5, 40) | st.sampled_from([0.1, 2.5, 0.35, 120.0])

    def column(values):
        return draw(st.lists(values, min_size=count, max_size=count))

    frame = pd.DataFrame(
        {
            "kind": column(st.sampled_from(["b", "a", "C", "10", "9"])),
            "side": column(st.sampled_from(["u", "v"])),
            "rank": column(st.sampled_from([10, 9, 2])),
            "day": pd.to_datetime(column(st.sampled_from(["2024-01-05", "2023-12-31", "2024-02-29"]))),
            "n": pd.Series(column(numbers | st.none()), dtype=float),
            "m": column(numbers),
        }
    )
    mark = draw(st.sampled_from(["bar", "line", "area", "point", "tick", "boxplot", "rect", "trail"]))
    sort = draw(st.sampled_from(["ascending", "descending", None, ["a", "b"], "-y", "x"]))
    places = [{"shorthand": "kind", "sort": sort}, {"shorthand": "rank:O"}]
    places += [{"shorthand": "m", "bin": True}] * (mark != "boxplot")
    places += [{"shorthand": "day"}, {"shorthand": "m"}] * (mark not in ("rect", "boxplot"))
    measure = draw(st.sampled_from(["sum(n)", "mean(n)", "median(m)", "count()", *["n", "m"] * (mark != "rect")]))
    value = {"shorthand": "n" if mark == "boxplot" else "side" if mark == "rect" else measure}
    if mark in ("bar", "area") and measure in ("count()", "m"):
        value["stack"] = draw(st.sampled_from([None, "zero", "center", "normalize" if measure == "count()" else True]))
    x, y = draw(st.permutations([draw(st.sampled_from(places)), value]))
    others = {"color": measure} if mark == "rect" else draw(st.sampled_from([{}, {"color": "side"}, {"color": "kind"}]))
    others |= draw(st.sampled_from([{}, {}, {"column": "rank:O"}, {"facet": "side"}]))
    return alt.Chart(frame, mark=mark).encode(alt.X(**x), alt.Y(**y), **others)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(everyday_charts())
def test_everyday_charts_agree_with_the_picture(figure):
    assert faults(figure, chart_of(figure)) == []


def bars_of(chart):
    return chart.axes[0].series[0]


CORRUPTIONS = {
    "a value": lambda chart: bars_of(chart).y.__setitem__(0, 1.01),
    "a category": lambda chart: bars_of(chart).x.reverse(),
    "the order": lambda chart: (bars_of(chart).x.reverse(), bars_of(chart).y.reverse()),
    "a bar left out": lambda chart: (
        bars_of(chart).x.pop(),
        bars_of(chart).y.pop(),
        setattr(bars_of(chart), "total_points", 1),
    ),
    "a series left out": lambda chart: chart.axes[0].series.pop(),
    "a wrong name": lambda chart: setattr(bars_of(chart), "label", "v"),
    "no name": lambda chart: setattr(bars_of(chart), "label", None),
    "no legend title": lambda chart: [setattr(one, "legend_title", None) for one in chart.axes[0].series],
    "no stack": lambda chart: setattr(bars_of(chart), "stacked", False),
    "an axis title": lambda chart: setattr(chart.axes[0].y, "label", "n"),
    "no title": lambda chart: setattr(chart.axes[0], "title", None),
    "no guide": lambda chart: chart.axes[0].guides.pop(),
    "no text": lambda chart: chart.axes[0].annotations.pop(),
    "a point of a line": lambda chart: chart.axes[0].series[-1].y.__setitem__(1, 3.5),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_the_reference_finds_a_corrupted_chart(name):
    value = alt.Y("mean(m)").title("Sum of n")
    layers = BASE.mark_rule().encode(value), BASE.mark_text(text="note"), BASE.mark_line().encode(value, x="kind")
    figure = alt.layer(BARS.encode(color="side"), *layers, title="Orders")
    chart = chart_of(figure)
    if name == "a value":
        assert faults(figure, chart) == []
    CORRUPTIONS[name](chart)
    assert faults(figure, chart)
