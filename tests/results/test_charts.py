import numpy as np
import pytest

from firecell import Sandbox
from support import only_result, stdout_of

IMPORTS = """
import datetime, warnings, matplotlib.pyplot as plt, numpy as np, pandas as pd
warnings.filterwarnings('ignore', 'set_ticklabels')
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
        ("plt.plot([0, 0.5]); plt.yticks([0, 0.5], ['0%', '50%'])", "linear", [("line", None, [0, 1], [0, 0.5])]),
        ("plt.plot([1, 2]); plt.yticks([1, 2], ['$1', '$2'])", "linear", [("line", None, [0, 1], [1, 2])]),
        ("plt.plot([1, 2]); plt.yticks([1, 1.25, 2], ['1', '1.2', '2'])", "linear", [("line", None, [0, 1], [1, 2])]),
        ("plt.bar([0.5, 1.5], 5); plt.xticks([0.5, 1.5], [1, 2])", "category", [("bar", None, ["1", "2"], [5, 5])]),
        ("plt.plot([1, 2]); plt.yticks([1, 2], ['1st', '2nd'])", "linear", [("line", None, [0, 1], ["1st", "2nd"])]),
        ("plt.scatter(pd.to_timedelta(['1h']), [1])", "linear", [("scatter", None, ["P0DT1H0M0S"], [1])]),
        ("plt.bar(['a', 'b'], ['10', '2'])", "category", [("bar", None, ["a", "b"], ["10", "2"])]),
        ("frame['p'].plot().lines[0].set_ydata([7, 8])", "category", [("line", "p", ["a", "b"], [7, 8])]),
        ("plt.bar(['0'], [5]); plt.gca().set_xticklabels(['No'])", "category", [("bar", None, ["No"], [5])]),
        ("plt.bar_label(plt.bar(['a'], [5]))", "category", [("bar", None, ["a"], [5])]),
        (
            "plt.plot([5, 6]); plt.xticks([0, 1]); plt.gca().xaxis.set_major_formatter(lambda x, _: 'ab'[int(x)])",
            "category",
            [("line", None, ["a", "b"], [5, 6])],
        ),
        (
            "plt.plot([5, 6]); plt.xticks([0, 1]); plt.gca().xaxis.set_major_formatter(lambda x, _: f'{x} kg')",
            "linear",
            [("line", None, [0, 1], [5, 6])],
        ),
        ("frame['p'].where(frame['p'] > 1).plot.area()", "category", [("area", "p", ["a", "b"], [None, 2])]),
        (
            "plt.scatter(pd.to_timedelta(['1h']), [1]).set_offsets([[2, 3]])",
            "linear",
            [("scatter", None, [2], [3])],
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
        ("plt.imshow(np.zeros((2, 2, 3)))", [], ["image"]),
        ("plt.plot([1]); plt.legend(handles=[plt.Line2D([], [], c='r', label='stand-in')])", ["line"], ["legend"]),
        ("plt.hist(list('abc'), bins=2)", [], ["histogram"]),
    ],
)
def test_what_is_not_read_is_named_and_is_no_series(plotter, code, types, unread):
    axes = axes_of(plotter, code)
    assert ([series.type for series in axes.series], axes.unread) == (types, unread)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("plt.plot([1, 2]); plt.axhline(1.5, label='mean'); plt.legend()", ("y", 1.5, "mean")),
        ("plt.axvline(1); frame.plot.bar(ax=plt.gca())", ("x", "b", None)),
        ("plt.plot(pd.to_datetime(days), [1, 2, 3]); plt.axvline(pd.Timestamp(days[1]))", ("x", ISO_DAYS[1], None)),
        ("plt.semilogy([1, 100]); plt.axhline(50).set_ydata([20, 20])", ("y", 20, None)),
    ],
)
def test_a_line_across_the_plot_is_a_guide_and_no_series(plotter, code, expected):
    axes = axes_of(plotter, code)
    assert ([(guide.axis, guide.value, guide.label) for guide in axes.guides], axes.unread) == ([expected], [])
    assert "guide" not in {series.type for series in axes.series}


def test_a_guide_is_in_the_text_for_a_model(plotter):
    assert "guide lines: y = 1.5 (mean)" in plotter.run("plt.plot([1, 2]); plt.axhline(1.5, label='mean')").to_text()


def test_what_is_added_to_a_monthly_pandas_plot_keeps_its_days(plotter):
    axes = axes_of(
        plotter,
        "ends = pd.date_range(days[0], periods=2, freq='ME'); pd.Series([1, 2], ends).plot(); plt.axvline(ends[1])\n"
        "plt.plot(ends, [3, 4]); plt.scatter(ends, [5, 6]); plt.fill_between(ends, [7, 8])",
    )
    ends = ["2024-01-31T00:00:00", "2024-02-29T00:00:00"]
    assert ([series.x for series in axes.series], axes.guides[0].value) == ([ends] * 4, ends[1])


def test_a_warning_of_matplotlib_names_the_line_of_the_cell(plotter):
    code = "plt.scatter([1], [1], color='red', cmap='jet')"
    stderr = plotter.run(code).stderr
    assert (code in stderr, "firecell" in stderr) == (True, False)


def test_reading_a_saved_figure_prints_nothing(plotter):
    run = plotter.run(
        "dots = plt.scatter([1], [2]); sizes = dots.get_sizes; dots.get_sizes = lambda: print('read') or sizes()\n"
        "plt.gca().draw = lambda _: None; plt.savefig('quiet.png'); plt.close()"
    )
    assert (run.stdout, run.results[0].chart.axes[0].series[0].y) == ("", [2])


def test_a_long_series_is_thinned_but_keeps_its_extremes(plotter):
    (series,) = axes_of(plotter, "y = np.zeros(200_000); y[[777, 123_456]] = 9, -9; plt.plot(y)").series
    assert (series.total_points, len(series.x) <= 10_000) == (200_000, True)
    assert {(777, 9), (123_456, -9), (0, 0), (199_999, 0)} <= set(zip(series.x, series.y, strict=True))


def test_an_old_plot_does_not_come_back(plotter):
    plotter.run("plt.plot([1, 2])")
    assert plotter.run("print(1)").results == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("plt.bar(list('abc'), [2, 2, 2])", [{"orientation": "vertical", "x": ["a", "b", "c"], "y": [2, 2, 2]}]),
        ("plt.bar(['a'], [2])", [{"orientation": "vertical", "x": ["a"], "y": [2]}]),
        ("plt.bar(['a', 'b'], [4, 9], yerr=[1, 2], capsize=4)", [{"y": [4, 9], "y_error": [1, 2]}]),
        ("plt.barh(['a'], [4], xerr=[[1], [2]])", [{"y_error": [(1, 2)], "x_error": []}]),
        ("plt.scatter([1], [2]); plt.errorbar([1], [2], xerr=3, fmt='none')", [{"type": "scatter", "x_error": [3]}]),
        ("frame.plot.bar()", [{"orientation": "vertical", "stacked": False}] * 2),
        ("frame.plot.barh(stacked=True)", [{"orientation": "horizontal", "stacked": True, "base": []}] * 2),
        ("plt.bar(['in', 'out'], [5, -2], bottom=[0, 5])", [{"y": [5, -2], "base": [0, 5], "stacked": False}]),
        ("plt.bar(['a', 'b'], [1, 100], log=True)", [{"y": [1, 100], "base": []}]),
        ("plt.fill_between([0, 1, 2], [1, -1, 2], where=[True, False, True])", [{"y": [1, None, 2], "y2": []}]),
        ("plt.matshow([[1, 2]]).axes.set_xticklabels(['', 'a', 'b'])", [{"x": ["a", "b"], "values": [[1, 2]]}]),
        ("plt.hist(list('aab'))", [{"type": "bar", "x": ["a", "b"], "y": [2, 1]}]),
        ("plt.pcolormesh([1, 2, 5], [0, 1], np.eye(2, 3))", [{"x": [1, 2, 5], "values": [[1, 0, 0], [0, 1, 0]]}]),
        ("plt.scatter([1, 2], [3, 4], c=[5, 6]); plt.colorbar(label='z')", [{"colors": [5, 6], "color_label": "z"}]),
    ],
)
def test_a_series_says_how_it_is_drawn(plotter, code, expected):
    axes = axes_of(plotter, code)
    found = [{name: getattr(series, name) for name in expected[0]} for series in axes.series]
    assert (found, axes.unread) == (expected, [])


def test_a_histogram_has_the_bins_of_numpy(plotter):
    (series,) = axes_of(plotter, "plt.hist(np.random.default_rng(1).normal(size=10_000), bins=30)").series
    counts, edges = np.histogram(np.random.default_rng(1).normal(size=10_000), bins=30)
    assert (series.edges, series.counts) == (edges.tolist(), counts.tolist())


def test_text_in_other_scripts_is_exact_and_is_drawn_if_the_image_has_noto_fonts(plotter):
    names = ["销售额", "المبيعات", "बिक्री"]
    run = plotter.run(f"plt.bar({names}, [1, 2, 3]); plt.title({' '.join(names)!r});")
    (axes,) = run.results[0].chart.axes
    assert (axes.title, axes.series[0].x) == (" ".join(names), names)
    fonts = stdout_of(plotter, "from matplotlib import font_manager; print(font_manager.get_font_names())")
    assert (run.stderr == "") == ("Noto Sans CJK" in fonts and "Noto Sans Devanagari" in fonts)


def test_a_fallback_font_supplies_missing_glyphs_under_any_style(box):
    code = "import matplotlib.pyplot as plt; plt.rcParams['font.family'] = 'cmr10'; plt.title({!r});"
    assert "missing from font" in box.run(code.format("\N{GEORGIAN LETTER AN}")).stderr
    box.run("from firecell_guest._results.fonts import add_fallback_fonts; add_fallback_fonts(['DejaVu Serif'])")
    assert "missing from font" not in box.run(code.format("\N{GEORGIAN LETTER BAN}")).stderr


def test_a_twin_names_the_plot_that_it_lies_over(plotter):
    code = "_, (one, two) = plt.subplots(2); two.bar(['a'], [1]); two.set_xlabel('kind'); two.twinx().plot([0], [5]);"
    *_, twin = axes = only_result(plotter, code).chart.axes
    assert [one.twin_of for one in axes] == [None, None, 1]
    assert (twin.x.label, twin.series[0].x) == ("kind", ["a"])


def test_a_copied_figure_is_unread_because_its_boxes_look_like_lines(plotter):
    code = "import copy; plt.boxplot([1, 2]); twin = copy.deepcopy(plt.gcf()); plt.close('all'); twin"
    chart = only_result(plotter, code).chart
    assert (chart.axes, chart.unread) == ([], ["copied figure"])


def test_reading_leaves_the_figure_and_the_namespace_alone(box):
    box.run(
        "import gc, weakref, matplotlib.pyplot as plt\n"
        "figure = plt.Figure(); axes = figure.subplots()\n"
        "axes.bar(['a'], [1], yerr=1, label='b'); axes.boxplot([1, 2]); axes.pie([1]); axes.legend()\n"
        "from firecell_guest._results.charts import read_figure\n"
        "import copyreg, itertools, pickle; copyreg.pickle(itertools.count, lambda count: (str, (repr(count),)))\n"
        "def state(): return len(pickle.dumps(figure)), figure.stale, sorted(globals())"
    )
    assert stdout_of(box, "print(state() == (read_figure(figure) and state()))") == "True"
    assert stdout_of(box, "alive = weakref.ref(figure); del figure, axes; gc.collect(); print(alive())") == "None"


def test_a_failure_to_read_one_thing_costs_only_that_thing(plotter):
    axes = axes_of(plotter, "plt.plot([1]); plt.scatter([1], [2]).get_sizes = None; plt.gca().draw = lambda _: None")
    assert ([series.type for series in axes.series], axes.unread) == (["line"], ["shape"])


def test_no_optional_library_is_imported_for_a_chart(box):
    box.run("import sys, matplotlib.pyplot as plt; plt.plot([1])")
    assert stdout_of(box, "print({'altair', 'plotly', 'seaborn'} & set(sys.modules))") == "set()"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("plt.plot([1]); plt.savefig('a.png'); plt.savefig('a.pdf'); plt.close()", [([1], ["a.png", "a.pdf"])]),
        ("plt.plot([1]); plt.savefig('shown'); plt.show()", [([1], ["shown.png"])]),
        ("f = plt.Figure(); f.subplots().plot([1]); f.savefig('/tmp/b.svg')", [([1], ["/tmp/b.svg"])]),
        (
            "for n in (1, 2): plt.plot([n]); plt.savefig(f'{n}.svg'); plt.clf()\nplt.close()",
            [([1], ["1.svg"]), ([2], ["2.svg"])],
        ),
        (
            "for n in (3, 4): plt.plot([n]); plt.savefig(f'{n}.svg'); plt.cla()\nplt.close()",
            [([3], ["3.svg"]), ([4], ["4.svg"])],
        ),
        ("for n in (1, 2): plt.plot([n]); plt.savefig('same.png'); plt.close()", [([2], ["same.png"])]),
        ("(one,) = plt.plot([1]); plt.savefig('old.png'); one.set_ydata([2])", [([2], []), ([1], ["old.png"])]),
        ("import os; plt.plot([1]); plt.savefig('gone.png'); plt.close(); os.remove('gone.png')", []),
        ("import io; plt.plot([1]); plt.savefig(io.BytesIO()); plt.close()", []),
    ],
)
def test_a_saved_figure_is_reported_once_with_the_files_that_show_it(plotter, code, expected):
    run = plotter.run(code)
    assert [(result.chart.axes[0].series[0].y, result.chart.files) for result in run.results] == expected
    assert all(result.png.startswith(b"\x89PNG") for result in run.results)
    at_home = {path for _, paths in expected for path in paths if not path.startswith("/")}
    assert ({change.path for change in run.files}, run.stderr) == (at_home, "")


def test_a_plotly_figure_keeps_its_spec_and_its_dates(plotter):
    run = plotter.run(
        "import plotly.express as px\n"
        "dated = pd.DataFrame({'day': [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)], 'n': [1, 2]})\n"
        "px.line(dated, x='day', y='n', title='Daily').show(); dated"
    )
    figure, table = run.results
    (axes,) = figure.chart.axes
    assert (axes.title, axes.x.scale, axes.series[0].x, axes.series[0].y) == ("Daily", "datetime", ISO_DAYS[:2], [1, 2])
    assert figure.mime["application/vnd.plotly.v1+json"]["data"][0]["x"] == ["2024-01-01", "2024-01-02"]
    assert (table.table.rows, run.stderr) == ([["2024-01-01", 1], ["2024-01-02", 2]], "")


def test_an_altair_chart_keeps_its_spec_and_its_page(plotter):
    result = only_result(plotter, "import altair as alt; alt.Chart(frame).mark_point().encode(x='p', y='q')")
    (spec,) = [value for name, value in result.mime.items() if "vegalite" in name]
    assert (spec["mark"]["type"], "vegaEmbed" in result.mime["text/html"]) == ("point", True)
    assert result.chart.axes[0].series[0].y == [3, 4]


def test_a_chart_outlasts_a_spec_that_is_too_large_to_carry(box):
    code = "import plotly.graph_objects as go; go.Figure(go.Bar(x=['a'], y=[3]), {'meta': 'x' * 17 * 2**20})"
    run = box.run(code)
    assert (run.truncated, run.results[-1].chart.axes[0].series[0].y) == (True, [3])


def test_a_figure_has_the_same_chart_in_a_fork(box):
    box.run(
        "import matplotlib.pyplot as plt, numpy as np\n"
        "figure = plt.Figure(); ax = figure.add_subplot(121); grid = np.arange(4.0).reshape(2, 2)\n"
        "ax.violinplot([1, 2, 4]); ax.boxplot([1, 2, 4], showmeans=True); ax.errorbar([1], [2], 1, uplims=True)\n"
        "ax.contour(grid); ax.stem([1], [2]); ax.table([[1]], colLabels=['n']); ax.hist([1], histtype='step')\n"
        "ax.legend([(ax.fill_between([0, 1], [1, 2]), *ax.plot([1]))], ['fit'])\n"
        "figure.add_subplot(122, projection='3d').plot_surface(*np.indices((2, 2)), grid, cmap='jet');"
    )
    with box.fork()[0] as copy:
        chart = only_result(copy, "figure").chart
    assert (chart, [axes.unread for axes in chart.axes]) == (only_result(box, "figure").chart, [[], []])
