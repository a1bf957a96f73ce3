"""A chart's text has every value while there is room, and says nothing false when there is not."""

import re

import msgspec
import numpy as np
import pandas as pd
import plotly.express as px
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import Annotation, Axes, Axis, Box, Chart, Encoding, Series, Shape, Tick, Violin
from firecell._models.charts import POINT_FIELDS
from firecell._models.text.charts import chart_text
from firecell._models.text.series import summary
from support.chart import chart_of, new_axes

LINEAR = Axis(label=None, scale="linear")


def chart_with(*series, **more):
    return Chart(title=None, axes=[Axes(**{"title": None, "x": LINEAR, "y": LINEAR, "series": list(series), **more})])


def series(kind, **fields):
    return Series(type=kind, label=None, **fields)


def only_series(drawn):
    return chart_of(drawn).axes[0].series[0]


def test_twelve_bars_and_a_confusion_matrix_have_every_value():
    months, bars, matrix = pd.date_range("2024", periods=12, freq="MS").strftime("%b"), new_axes(), new_axes()
    bars.bar(months, range(101, 113))
    assert ", ".join(f"{month} = {101 + at}" for at, month in enumerate(months)) in chart_text(chart_of(bars), 8000)
    matrix.imshow(np.arange(25).reshape(5, 5))
    text = chart_text(chart_of(matrix), 8000)
    assert "at x 0, 1, 2, 3, 4\n    y 0: 0, 1, 2, 3, 4\n" in text
    assert text.endswith("y 4: 20, 21, 22, 23, 24")


def test_horizontal_bars_are_summarised_by_the_axes_of_the_heading():
    axes = new_axes()
    axes.barh(list("abcdefghi"), range(10, 100, 10))
    axes.set(xlabel="sales", ylabel="shop")
    assert chart_text(chart_of(axes), 8000).startswith("Chart (x: sales; y: shop)\n  horizontal bar: a = 10, b = 20")
    expected = "9 bars, y (a, b, c, d, and 5 more), x 10 to 90, highest 90 at i, lowest 10 at a"
    assert summary(only_series(axes)) == expected


def test_pieces_of_bars_are_added_up_unless_they_overlap():
    piled = px.bar(x=["a"] * 8 + ["b"], y=[5] * 8 + [9])
    assert "bar: a = 40, b = 9 (sums of 9 pieces)" in chart_text(chart_of(piled), 8000)
    assert "highest 40 at a, lowest 9 at b" in summary(only_series(piled))
    (axes := new_axes()).bar(["a", "a", "b"], [5, 1, 3])
    assert summary(only_series(axes)).endswith("y 1 to 5, highest 5 at a")


def test_a_sample_of_pieces_is_neither_added_up_nor_ranked():
    text = chart_text(chart_with(series("bar", x=["a", "a", "b"], y=[1, 1, 3], stacked=True, total_points=20_000)), 999)
    assert text == "Chart\n  stacked bar: 20,000 pieces of bars, x (a, b), y 1 to 3"


def test_ticks_that_differ_from_the_values_are_given():
    axis = Axis(label="Revenue ($ millions)", scale="linear", ticks_differ=True)
    chart = chart_with(series("bar", x=["Jan"], y=[1.2e6]), y=axis, y_ticks=[Tick(value=1e6, label="1.0")])
    assert 'ticks differ from the values)\n  y ticks: "1.0" at 1000000\n' in chart_text(chart, 999)


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (series("bar", x=list("abc"), y=[4, 4, 1]), "highest 4 at a and b, lowest 1 at c"),
        (series("bar", x=list("abcd"), y=[4, 4, 4, 1]), "highest 4 at a and elsewhere"),
        (series("bar", x=list("ab"), y=[4, 4]), "2 bars, x (a, b), y 4"),
        (series("bar", x=list("ab"), y=[4, 2], base=[0, 9]), "2 bars, x (a, b), length 2 to 4, base 0 to 9"),
        (series("line", x=[0, 1], y=[1.0000001, 1.0000003]), "y 1.0000001 to 1.0000003"),
        (series("line", x=[0, 1, 2], y=[None, 5, 7]), "first 5 at 1, last 7 at 2"),
        (series("line", x=[0, 1], y=["P10DT0H0M0S", "P9DT0H0M0S"]), "y P9DT0H0M0S to P10DT0H0M0S"),
        (series("scatter", x=["2024-03-01", "2023-01-01"], y=[1, 2]), "x 2023-01-01 to 2024-03-01"),
        (series("scatter", x=["9", "10"], y=[1, 2]), "x (9, 10)"),
        (series("pie", fractions=[1.0]), "unnamed = 100%"),
        (series("pie", fractions=[0.99999, 0.00001]), "unnamed = 99.999%"),
        (
            series("scatter", x=[1, 2], y=[3, 4], colors=[9, 8]),
            "y 3 to 4, highest 4 at 2, lowest 3 at 1, colour 8 to 9",
        ),
    ],
)
def test_a_summary_has_no_false_range_or_ranking(one, expected):
    assert expected in summary(one)


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (series("bar", x=["a, b", "c "], y=[1, 2], y_error=[0.5, (1, 2)]), '"a, b" = 1 ±0.5, "c " = 2 -1/+2'),
        (series("bar", x=["a"], y=[1], y_error=[0.5], orientation="horizontal"), "horizontal bar: a = 1 ±0.5"),
        (series("area", x=[1], y=[2], y2=[3], orientation="horizontal"), "(y, x, other edge) = (1, 2, 3)"),
        (series("scatter", x=[1], y=[2], colors=[3], color_label="age"), "(x, y, colour (age)) = (1, 2, 3)"),
        (series("bar", x=list("abc"), y=[1.0, 1000.0, 1000.0002]), "a = 1, b = 1000, c = 1000.0002"),
        (series("bar", x=list("abc"), y=[1.0, 0.3, 0.1 + 0.2]), "a = 1, b = 0.3, c = 0.3"),
        (series("segments", x=[1], y=[2], x2=[3], y2=[4]), "(x, y, x2, y2) = (1, 2, 3, 4)"),
        (series("histogram", edges=[0, 1, 3], counts=[5, 6]), "0 to 1 = 5, 1 to 3 = 6"),
        (Series(type="bar", label="0", legend_title="churned", x=["a"], y=[1]), "(legend: churned)\n  bar 0: a = 1"),
        (
            series("pie", fractions=[1.0], encodings=[Encoding(channel="text", label=None, values=["all"])]),
            "; text all",
        ),
        (
            series("violin", violins=[Violin(label="a", values=[1, 2, 3], widths=[0, 1, 0.5], median=2.5)]),
            "a = median 2.5, outline 1 to 3, widest at 2",
        ),
    ],
)
def test_each_kind_of_series_is_listed(one, expected):
    assert expected in chart_text(chart_with(one), 999)


def test_series_of_different_legends_each_have_their_title():
    some = [Series(type="bar", label="1", legend_title=title, x=["a"], y=[2]) for title in ("class", "deck")]
    assert chart_text(chart_with(*some), 999) == "Chart\n  bar class = 1: a = 2\n  bar deck = 1: a = 2"


def test_a_long_series_does_not_cost_a_short_one_its_values():
    long = series("line", x=list(range(5000)), y=list(range(5000)))
    text = chart_text(chart_with(long, series("bar", x=list(range(30)), y=list(range(30)))), 600)
    assert "5,000 points, x 0 to 4999" in text
    assert len(re.findall(r"\d+ = \d+", text)) == 30


def test_a_second_axis_and_an_inset_follow_their_own_plot():
    hosts = [{}, {}, {"inset_of": 0}, {"twin_of": 1}, {"twin_of": 0}, {"twin_of": 2}, {"twin_of": 6}, {"inset_of": 99}]
    plots = [Axes(title=str(at), x=LINEAR, y=LINEAR, series=[], **host) for at, host in enumerate(hosts)]
    assert re.findall(r"\d", chart_text(Chart(title=None, axes=plots), 999)) == list("04251367")
    plots[1].title = None
    assert "Chart\nOn a second axis: 3" in chart_text(Chart(title=None, axes=plots), 999)


def test_what_is_unread_survives_a_cut():
    many = [series("line", x=[0, 1], y=[0, 1])] * 100
    assert "only in the picture: image" in chart_text(chart_with(*many, unread=["image"]), 120)


coordinates = st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4) | st.just("Infinity")


@st.composite
def any_series(draw):
    """Whatever passes the host's validation, which is all that a sandbox is held to."""
    count = draw(st.integers(1, 4))
    column = st.lists(coordinates, min_size=count, max_size=count)
    kind = draw(st.sampled_from(["line", "bar", "area", "pie", "histogram", "heatmap", "box", "hexbin", "region"]))
    names = draw(st.sets(st.sampled_from([name for name in POINT_FIELDS if name not in ("labels", "hex_colors")])))
    fields = {name: draw(column) for name in names | ({"x", "y"} if kind in ("line", "bar", "area") else set())}
    if kind == "heatmap":
        fields |= {"x": draw(column), "y": draw(column), "values": [draw(column) for _ in range(count)]}
    if kind == "histogram":
        fields |= {"counts": draw(column), "edges": [*draw(column), 0]}
    if kind == "box":
        numbers = {name: draw(coordinates) for name in ("label", "whisker_low", "q1", "median", "q3", "whisker_high")}
        fields["boxes"] = [Box(**numbers, outliers=draw(column), total_outliers=draw(st.integers(-1, 9)))] * count
    encodings = [Encoding(channel=draw(st.sampled_from(["x", "column 1"])), label=None, values=draw(column))]
    style = {"stacked": draw(st.booleans()), "orientation": draw(st.sampled_from([None, "horizontal"]))}
    return series(kind, **fields, **style, encodings=encodings[: draw(st.integers(0, 1))])


@given(st.lists(any_series(), max_size=3), st.lists(coordinates, max_size=3), st.integers(0, 600))
def test_any_chart_fits_its_room(some, places, room):
    shapes = [Shape(type=kind, label=None, x=places, y=places[1:]) for kind in ("span", "polygon")]
    chart = chart_with(*some, shapes=shapes, annotations=[Annotation(text="t", x=place) for place in places])
    assert len(chart_text(msgspec.json.decode(msgspec.json.encode(chart), type=Chart), room)) <= room


@given(st.lists(st.integers(-999, 999), min_size=1, max_size=60), st.integers(100, 700))
def test_bars_are_all_there_if_they_fit_and_else_truly_ranked(heights, room):
    names = [f"n{at}" for at in range(len(heights))]
    whole = f"Chart\n  bar: {', '.join(f'{name} = {height}' for name, height in zip(names, heights, strict=True))}"
    text = chart_text(chart_with(series("bar", x=names, y=heights)), room)
    assert (text == whole) == (len(whole) <= room)
    if found := re.search(r"highest (-?\d+) at n(\d+)", text):
        assert int(found[1]) == heights[int(found[2])] == max(heights)
