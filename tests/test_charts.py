import pytest

from firecell import Sandbox
from support import only_result

IMPORTS = """
import datetime, matplotlib.pyplot as plt, numpy as np, pandas as pd
frame = pd.DataFrame({'p': [1, 2], 'q': [3, 4]}, index=['a', 'b'])
days = ['2024-01-01', '2024-01-02', '2024-01-04']
"""
ISO_DAYS = ["2024-01-01T00:00:00", "2024-01-02T00:00:00", "2024-01-04T00:00:00"]
GAPS = [1, None, 3, "Infinity"]
BY_COLUMN = [("bar", "p", ["a", "b"], [1, 2]), ("bar", "q", ["a", "b"], [3, 4])]


@pytest.fixture(scope="module")
def plotter(backend):
    with Sandbox(backend=backend) as box:
        box.run(IMPORTS)
        yield box


def axes_of(plotter, code):
    (axes,) = only_result(plotter, f"{code};").chart.axes
    return axes


@pytest.mark.parametrize(
    ("code", "scale", "expected"),
    [
        ("plt.plot([1, 2], [3.5, 4], label='North')", "linear", [("line", "North", [1, 2], [3.5, 4])]),
        ("plt.plot([1, 2], [3, 4], 'o')", "linear", [("scatter", None, [1, 2], [3, 4])]),
        ("plt.scatter([1, 2], [3, 4], c=[5, 6]); plt.colorbar()", "linear", [("scatter", None, [1, 2], [3, 4])]),
        ("plt.plot([1, np.nan, 3, np.inf])", "linear", [("line", None, [0, 1, 2, 3], GAPS)]),
        ("plt.plot(['x', 'y'], [1, 2])", "category", [("line", None, ["x", "y"], [1, 2])]),
        ("plt.bar(list('abc'), [2, 2, 2])", "category", [("bar", None, ["a", "b", "c"], [2, 2, 2])]),
        ("plt.bar([0.1, 0.7], [1, -2], width=0.3)", "linear", [("bar", None, [0.1, 0.7], [1, -2])]),
        ("plt.bar([0, 1], [5, 6]); plt.xticks([0, 1], ['x', 'y'])", "category", [("bar", None, ["x", "y"], [5, 6])]),
        ("frame.plot.bar()", "category", BY_COLUMN),
        ("frame.plot.barh(stacked=True)", "linear", BY_COLUMN),
        ("frame['p'].plot()", "category", [("line", "p", ["a", "b"], [1, 2])]),
        ("plt.plot(pd.to_datetime(days), [1, 2, 3])", "datetime", [("line", None, ISO_DAYS, [1, 2, 3])]),
        ("plt.bar(pd.to_datetime(days), [1, 2, 3])", "datetime", [("bar", None, ISO_DAYS, [1, 2, 3])]),
        ("pd.Series([1, 2, 3], pd.to_datetime(days)).plot()", "datetime", [("line", None, ISO_DAYS, [1, 2, 3])]),
        (
            "pd.Series([1, 2], pd.date_range(days[0], periods=2)).plot()",
            "datetime",
            [("line", None, ISO_DAYS[:2], [1, 2])],
        ),
        (
            "pd.Series([1, 2], pd.date_range(days[0], periods=2, freq='ME')).plot()",
            "datetime",
            [("line", None, ["2024-01-31T00:00:00", "2024-02-29T00:00:00"], [1, 2])],
        ),
        (
            "plt.plot(pd.to_datetime(days[:1]).tz_localize('Asia/Tokyo'), [1])",
            "datetime",
            [("line", None, ["2024-01-01T00:00:00+09:00"], [1])],
        ),
        ("plt.plot([1, 2]); plt.legend(['named late'])", "linear", [("line", "named late", [0, 1], [1, 2])]),
    ],
)
def test_series_hold_what_was_plotted(plotter, code, scale, expected):
    axes = axes_of(plotter, code)
    assert [(series.type, series.label, series.x, series.y) for series in axes.series] == expected
    assert (axes.x.scale, axes.unread) == (scale, [])


def test_a_chart_comes_with_its_picture_titles_and_subplots(plotter):
    result = only_result(
        plotter,
        "figure, (left, right) = plt.subplots(1, 2); figure.suptitle('All')\n"
        "left.semilogy([1, 10, 100]); left.set(title='Sales', xlabel='month', ylabel='EUR'); right.barh(['a'], [1]);",
    )
    left, right = result.chart.axes
    assert (result.kind, result.png[:4], result.chart.title) == ("chart", b"\x89PNG", "All")
    assert (left.title, left.x.label, left.x.scale, left.y.label, left.y.scale) == (
        "Sales",
        "month",
        "linear",
        "EUR",
        "log",
    )
    assert left.series[0].y == [1, 10, 100]
    assert (right.series[0].orientation, right.y.scale) == ("horizontal", "category")


def test_a_scatter_keeps_the_place_of_its_gaps(plotter):
    (series,) = axes_of(plotter, "plt.scatter([0, 1, 2, 3], [1, np.nan, 3, np.inf])").series
    assert (series.x, series.y) == ([0, 1, 2, 3], GAPS)


@pytest.mark.parametrize(
    ("code", "types", "unread"),
    [
        ("plt.bar(['a', 'b'], [4, 9], yerr=[1, 2], capsize=4)", ["bar"], ["errorbar"]),
        ("plt.errorbar([1, 2], [4, 9], yerr=1, capsize=4)", ["line"], ["errorbar"]),
        ("plt.plot([1, 2]); plt.axhline(1.5)", ["line"], ["Line2D"]),
        ("plt.imshow([[1, 2]])", [], ["AxesImage"]),
        ("plt.polar([0, 1], [1, 2])", [], ["polar axes"]),
        ("plt.boxplot([1, 2, 3, 50])", [], ["box"]),
        ("frame.plot.box()", [], ["box"]),
        ("plt.hist([1, 2, 2])", [], ["histogram"]),
        ("frame.plot.area()", [], ["area"]),
    ],
)
def test_what_is_not_read_is_named_and_is_no_series(plotter, code, types, unread):
    axes = axes_of(plotter, code)
    assert ([series.type for series in axes.series], axes.unread) == (types, unread)


def test_a_long_series_is_thinned_but_keeps_its_extremes(plotter):
    (series,) = axes_of(plotter, "y = np.zeros(200_000); y[[777, 123_456]] = 9, -9; plt.plot(y)").series
    assert (series.total_points, len(series.x) <= 10_000) == (200_000, True)
    assert {(777, 9), (123_456, -9), (0, 0), (199_999, 0)} <= set(zip(series.x, series.y, strict=True))


def test_an_old_plot_does_not_come_back(plotter):
    plotter.run("plt.plot([1, 2])")
    assert plotter.run("print(1)").results == []
