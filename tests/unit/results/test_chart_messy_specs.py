"""Plotly and Altair charts of messy data, and the labels and time units that are worked out without Vega."""

import json

import altair as alt
import pandas as pd
import plotly.express as px
import pytest

from firecell_guest._results.charts.vega import child, plain, renderer
from support.chart import chart_of, series_of

DAYS = pd.to_datetime(["1969-08-17 23:30", "2024-02-29 09:05", "2023-12-31 09:05", "2024-02-01 00:00"])
ROWS = pd.DataFrame({"kind": list("cabd"), "n": [2.25, 12345.678, -0.004, -7], "m": [1, 2, 3, 4], "day": DAYS})
BASE = alt.Chart(ROWS)
BARS = BASE.mark_bar().encode(alt.X("kind", sort="-y"), y="m")


@pytest.fixture(autouse=True)
def _vega_in_this_process(monkeypatch):
    monkeypatch.setattr(child, "render", lambda request: json.loads(json.dumps(renderer.render(request))))


def read_both_ways(figure, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(child, "render")
        (quick,) = series_of(figure)
    monkeypatch.setattr(plain, "evaluate", lambda *_: plain._require(False))
    assert series_of(figure) == [quick]
    return quick


@pytest.mark.parametrize(
    ("form", "labels"),
    [
        ("", ["\N{MINUS SIGN}7", "\N{MINUS SIGN}0.004", "12345.678", "2.25"]),
        ("$,.1f", ["\N{MINUS SIGN}$7.0", "$0.0", "$12,345.7", "$2.3"]),
    ],
)
def test_labels_over_sorted_bars_are_written_as_vega_writes_them(form, labels, monkeypatch):
    bars = read_both_ways(BARS + BARS.mark_text().encode(alt.Text("n", format=form)), monkeypatch)
    assert (bars.x, bars.y, bars.labels) == (list("dbac"), [4, 3, 2, 1], labels)


@pytest.mark.parametrize(
    ("unit", "sums"),
    [
        ("day", {"Sun": 4, "Thu": 6}),
        ("yearquarter", {"1969Q3": 1, "2023Q4": 3, "2024Q1": 6}),
        ("monthdate", {"Feb 01": 4, "Feb 29": 2, "Aug 17": 1, "Dec 31": 3}),
        ("hoursminutes", {"00:00": 4, "09:05": 5, "23:30": 1}),
    ],
)
def test_simple_time_units_are_those_of_vega(unit, sums, monkeypatch):
    bars = read_both_ways(BARS.encode(x=f"{unit}(day):O", y="sum(m)"), monkeypatch)
    assert list(zip(bars.x, bars.y, strict=True)) == list(sums.items())


def test_a_stacked_area_falls_to_zero_at_the_positions_of_other_facets():
    frame = pd.DataFrame({"x": [1, 3, 2], "y": [5, 6, 7], "layer": "a", "side": list("uuv")})
    left, _ = chart_of(alt.Chart(frame).mark_area().encode(x="x", y="y", color="layer", column="side")).axes
    assert (left.series[0].x, left.series[0].y) == ([1, 2, 3], [5, 0, 6])


def test_plotly_takes_ranges_that_are_no_dates_for_names():
    (bars,) = series_of(px.bar(x=["18-24", "25-34", "2023-24"], y=[1, 2, 3]))
    assert (bars.x, bars.y) == (["18-24", "25-34", "2023-24"], [1, 2, 3])


@pytest.mark.parametrize(
    ("names", "drawn"),
    [(["a", None, "<b>", None], (["a", ""], [1, 3])), ([2020, 2021, 2022, "Total"], ([2020, 2021, 2022], [1, 2, 3]))],
)
def test_plotly_has_no_bar_without_a_place(names, drawn):
    (bars,) = series_of(px.bar(x=names, y=[1, 2, 3, 6]))
    assert (bars.x, bars.y, bars.stacked) == (*drawn, False)


def test_altair_times_keep_their_clock_across_a_change_to_summer_time():
    days = pd.to_datetime(["2024-07-01", "2024-01-01", None, "2024-12-01"]).tz_localize("America/New_York")
    (line,) = series_of(alt.Chart(ROWS.assign(day=days)).mark_line().encode(x="day", y="m"))
    assert line.x == ["2024-01-01T00:00:00-05:00", "2024-07-01T00:00:00-04:00", "2024-12-01T00:00:00-05:00"]


@pytest.mark.parametrize(
    ("mark", "field", "is_blank"),
    [("point", "n", True), ("bar", "m", True), ("bar", "sum(m)", False), ("point", "m", False)],
)
def test_a_log_scale_that_vega_cannot_draw_is_named(mark, field, is_blank):
    figure = alt.Chart(ROWS, mark=mark).encode(alt.Y(field).scale(type="log").axis(format="$,d"), x="kind")
    (axes,) = chart_of(figure).axes
    assert (axes.unread, axes.y.unit) == (["log scale through zero"] * is_blank, "$")


def test_twins_have_the_title_and_scale_of_the_axis_that_they_share():
    first = BASE.mark_line().encode(alt.X("m", title="Size").scale(type="log"), y="n")
    twins = alt.layer(first, BASE.mark_point().encode(x="m", y="m")).resolve_scale(y="independent")
    assert [(axes.x.label, axes.x.scale, axes.y.label) for axes in chart_of(twins).axes] == [
        ("Size", "log", "n"),
        ("Size", "log", "m"),
    ]


@pytest.mark.parametrize(
    ("figure", "name"),
    [
        (BASE.mark_rect().encode(x="day", y="kind", color="n"), "rect"),
        (BASE.mark_area().encode(x="count()", y="m", color="kind"), "stacked area"),
    ],
)
def test_marks_that_vega_draws_over_each_other_are_unread(figure, name):
    (axes,) = chart_of(figure).axes
    assert (axes.series, axes.unread) == ([], [name])
