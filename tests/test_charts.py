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
        ("plt.scatter([1, 2], [3, 4])", "linear", [("scatter", None, [1, 2], [3, 4])]),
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
        (
            "pd.Series([1, np.nan], pd.date_range(days[0], periods=2, freq='W')).plot.bar()",
            "datetime",
            [("bar", None, ["2024-01-07T00:00:00", "2024-01-14T00:00:00"], [1, None])],
        ),
        ("pd.Series([5, 6], [2020, 2021]).plot.bar()", "category", [("bar", None, ["2020", "2021"], [5, 6])]),
        ("frame.plot.bar().set_xticks([0], ['a'])", "category", BY_COLUMN),
        ("frame.plot(stacked=True)", "category", [("line", *rest) for _, *rest in BY_COLUMN]),
        (
            "for n in range(2): plt.bar(np.arange(2) + n * 0.6, [n, 5], 0.2)\nplt.xticks([0.1, 1.1], ['x', 'y'])",
            "category",
            [("bar", None, ["x", "y"], [0, 5]), ("bar", None, ["x", "y"], [1, 5])],
        ),
        ("plt.bar([1, 2], [5, 6], width=1, align='edge')", "linear", [("bar", None, [1, 2], [5, 6])]),
        ("plt.bar([1, 2], [5, 6])[1].set_height(7)", "linear", [("bar", None, [1, 2], [5, 7])]),
        ("plt.bar([1, 2], [5, 6])[0].set_visible(False)", "linear", [("bar", None, [2], [6])]),
        (
            "plt.bar(pd.to_datetime(['2024-01-01 09:30']), [1])",
            "datetime",
            [("bar", None, ["2024-01-01T09:30:00"], [1])],
        ),
        (
            "plt.barh(['a'], [datetime.timedelta(5)], left=[datetime.datetime(2024, 1, 1)])",
            "datetime",
            [("bar", None, ["a"], ["P5DT0H0M0S"])],
        ),
        ("plt.plot(pd.to_timedelta(['1h']), [1])", "linear", [("line", None, ["P0DT1H0M0S"], [1])]),
        ("plt.semilogx([1, 10], [1, 2]); plt.xticks([1, 10], ['1', 'ten'])", "log", [("line", None, [1, 10], [1, 2])]),
        ("plt.plot([1, 2]); plt.xticks([0, 1], ['0', '1'])", "linear", [("line", None, [0, 1], [1, 2])]),
        ("plt.scatter([1], [0]); plt.yticks([0], ['low'])", "linear", [("scatter", None, [1], ["low"])]),
        (
            "plt.scatter([1, 2], np.ma.masked_equal([3, -999], -999))",
            "linear",
            [("scatter", None, [1, None], [3, None])],
        ),
        ("plt.switch_backend('Agg'); plt.plot([1]); plt.show()", "linear", [("line", None, [0], [1])]),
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


@pytest.mark.parametrize(
    "options", ["secondary_y='p'", "subplots=True", "yerr=frame, capsize=2", "kind='bar', secondary_y='p'"]
)
def test_each_column_keeps_its_own_values_wherever_pandas_draws_it(plotter, options):
    chart = only_result(plotter, f"frame.plot({options});").chart
    found = {series.label[0]: (series.x, series.y) for axes in chart.axes for series in axes.series}
    assert found == {"p": (["a", "b"], [1, 2]), "q": (["a", "b"], [3, 4])}


def test_many_long_series_still_come_as_data(plotter):
    series = axes_of(plotter, "plt.plot(np.arange(600_000).reshape(-1, 60))").series
    assert [(one.total_points, one.y[-1]) for one in series] == [(10_000, 599_940 + n) for n in range(60)]


def test_a_scatter_keeps_the_place_of_its_gaps(plotter):
    (series,) = axes_of(plotter, "plt.scatter([0, 1, 2, 3], [1, np.nan, 3, np.inf])").series
    assert (series.x, series.y) == ([0, 1, 2, 3], GAPS)


@pytest.mark.parametrize(
    ("code", "types", "unread"),
    [
        ("plt.bar(['a', 'b'], [4, 9], yerr=[1, 2], capsize=4)", ["bar"], ["errorbar"]),
        ("plt.errorbar([1, 2], [4, 9], yerr=1, capsize=4)", ["line"], ["errorbar"]),
        ("plt.plot([1, 2]); plt.axhline(1.5)", ["line"], ["guide line"]),
        ("plt.imshow([[1, 2]])", [], ["heatmap"]),
        ("plt.scatter([1, 2], [3, 4], c=[5, 6]); plt.colorbar()", ["scatter"], ["colour values"]),
        ("plt.stackplot([1, 2], [3, 4]); plt.text(1, 1, 'note')", [], ["area", "text"]),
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
