"""Generated data goes through each library, and must come back as it went in."""

import datetime
import math

import altair as alt
import numpy as np
import pandas as pd
import plotly.express as px
import pytest
import seaborn as sns
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.patches import StepPatch

from firecell_guest._results.charts.encoding import MAX_POINTS_IN_SERIES
from support.chart import chart_of, new_axes, series_of

# The libraries warn of each other's deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")
few = settings(max_examples=5)

numbers = st.floats(-1e9, 1e9).map(lambda number: round(number, 6))
amounts = st.floats(0.001, 1e6)
names = st.text("abcXYZ é中", min_size=1, max_size=5).map("n{}".format)
moments = st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)).map(
    lambda moment: moment.replace(microsecond=moment.microsecond // 1000 * 1000)
)
samples = st.lists(numbers, min_size=2, max_size=30, unique=True)


@st.composite
def frames(draw, keys, values=numbers):
    """Two or three named columns over a sorted index."""
    index = sorted(draw(st.lists(keys, min_size=2, max_size=5, unique=True)))
    columns = sorted(draw(st.lists(names, min_size=2, max_size=3, unique=True)))
    cells = st.lists(values, min_size=len(index), max_size=len(index))
    return pd.DataFrame({name: draw(cells) for name in columns}, index)


def long(frame):
    return frame.rename_axis("x").reset_index().melt("x", var_name="group", value_name="y")


def by_hand(method):
    def draw(frame):
        axes = new_axes()
        for name in frame:
            getattr(axes, method)(frame.index, frame[name], label=name)
        return axes

    return draw


def stacked_by_hand(frame):
    axes, below = new_axes(), 0
    for name in frame:
        axes.barh(frame.index, frame[name], left=below, label=name)
        below = below + frame[name]
    return axes


def stackplot(frame):
    return new_axes().stackplot(frame.index, frame.T, labels=frame.columns)[0].axes


def seaborn(function, x="x", y="y", **options):
    return lambda frame: function(long(frame), x=x, y=y, hue="group", ax=new_axes(), **options)


def plotly(function, x="x", y="y"):
    return lambda frame: function(long(frame), x=x, y=y, color="group", template="none")


def altair(mark, x="x", y="y"):
    return lambda frame: alt.Chart(long(frame), mark=mark).encode(x=x, y=y, color="group")


def plain(value):
    return value.isoformat() if isinstance(value, datetime.datetime) else value


POINTS = {
    "matplotlib line": ("line", by_hand("plot")),
    "matplotlib step": ("line", by_hand("step")),
    "matplotlib scatter": ("scatter", by_hand("scatter")),
    "matplotlib area": ("area", stackplot),
    "pandas line": ("line", lambda frame: frame.plot(ax=new_axes())),
    "pandas area": ("area", lambda frame: frame.plot.area(ax=new_axes(), stacked=False)),
    "seaborn line": ("line", seaborn(sns.lineplot)),
    "seaborn scatter": ("scatter", seaborn(sns.scatterplot)),
    "plotly line": ("line", plotly(px.line)),
    "plotly area": ("area", plotly(px.area)),
    "altair line": ("line", altair("line")),
    "altair scatter": ("scatter", altair("point")),
}
BARS = {
    "matplotlib": ("vertical", False, by_hand("bar")),
    "matplotlib stacked": ("horizontal", True, stacked_by_hand),
    "pandas": ("vertical", False, lambda frame: frame.plot.bar(ax=new_axes())),
    "pandas stacked": ("horizontal", True, lambda frame: frame.plot.barh(ax=new_axes(), stacked=True)),
    "seaborn": ("horizontal", False, seaborn(sns.barplot, "y", "x")),
    "plotly": ("horizontal", True, plotly(px.bar, "y", "x")),
    "altair": ("vertical", True, altair("bar")),
}


def columns_of(frame):
    return [(name, list(map(plain, frame.index)), frame[name].tolist()) for name in frame]


@pytest.mark.parametrize("name", POINTS)
@settings(max_examples=8)
@given(frame=frames(numbers) | frames(names) | frames(moments))
def test_points_come_back_as_numbers_names_or_dates(name, frame):
    kind, draw = POINTS[name]
    series = series_of(draw(frame))
    assert [(one.label, one.x, one.y) for one in series] == columns_of(frame)
    assert {one.type for one in series} == {kind}


@pytest.mark.parametrize("name", BARS)
@few
@given(frame=frames(names, amounts))
def test_bars_keep_their_own_values_however_they_are_arranged(name, frame):
    orientation, stacked, draw = BARS[name]
    series = series_of(draw(frame))
    assert [(one.label, one.x, one.y) for one in series] == columns_of(frame)
    assert {(one.type, one.orientation, one.stacked) for one in series} == {("bar", orientation, stacked)}


@pytest.mark.parametrize("method", ["plot", "scatter"])
@few
@given(values=st.lists(numbers | st.sampled_from([math.nan, math.inf, -math.inf]), min_size=1))
def test_gaps_keep_their_place(method, values):
    axes = new_axes()
    getattr(axes, method)(range(len(values)), values)
    (series,) = series_of(axes)
    words = {"nan": None, "inf": "Infinity", "-inf": "-Infinity"}
    assert (series.x, series.y) == (list(range(len(values))), [words.get(str(value), value) for value in values])


@few
@given(rows=st.lists(st.tuples(numbers, numbers, amounts, amounts), min_size=2, max_size=6))
def test_sizes_colours_and_errors_follow_their_points(rows):
    frame = pd.DataFrame(rows, columns=list("xyab"))
    for drawn in (
        new_axes().scatter("x", "y", s="a", c="b", data=frame).axes,
        sns.scatterplot(frame, x="x", y="y", size="a", hue="b", legend=False, ax=new_axes()),
        px.scatter(frame, x="x", y="y", size="a", color="b", template="none"),
        alt.Chart(frame).mark_point().encode(x="x", y="y", size="a", color="b"),
    ):
        (series,) = series_of(drawn)
        assert list(zip(series.x, series.y, series.sizes, series.colors, strict=True)) == rows
    for drawn in (
        new_axes().errorbar(frame.x, frame.y, xerr=frame.a, yerr=frame.b, capsize=2)[0].axes,
        px.line(frame, x="x", y="y", error_x="a", error_y="b", template="none"),
    ):
        (series,) = series_of(drawn)
        assert list(zip(series.x, series.y, series.x_error, series.y_error, strict=True)) == rows


@few
@given(sample=samples, bins=st.integers(1, 12), outline=st.booleans())
def test_histograms_equal_numpys(sample, bins, outline):
    counts, edges = np.histogram(sample, bins)
    by_matplotlib = new_axes()
    by_matplotlib.hist(sample, bins, histtype="step" if outline else "bar")
    for drawn in (
        by_matplotlib,
        pd.Series(sample).plot.hist(bins=bins, ax=new_axes()),
        sns.histplot(sample, bins=bins, element="step" if outline else "bars", shrink=0.8, ax=new_axes()),
    ):
        (series,) = series_of(drawn)
        assert (series.counts, series.edges) == (counts.tolist(), pytest.approx(edges, abs=np.ptp(edges) * 1e-9))


@few
@given(sample=st.lists(st.integers(-10_000, 10_000), min_size=2, max_size=50, unique=True))
def test_bins_that_a_browser_chooses_count_every_value(sample):
    frame = pd.DataFrame({"x": sample})
    binned = alt.Chart(frame).mark_bar().encode(alt.X("x", bin=True), y="count()")
    for drawn in (px.histogram(frame, x="x", template="none"), binned):
        (series,) = series_of(drawn)
        assert (series.counts, sum(series.counts)) == (np.histogram(sample, series.edges)[0].tolist(), len(sample))


@few
@given(frame=frames(names, amounts))
def test_pies_give_each_name_its_share(frame):
    shares = frame.iloc[:, 0].rename("n").rename_axis("name")
    by_matplotlib = new_axes()
    by_matplotlib.pie(shares, labels=shares.index, autopct="%d")
    for drawn in (
        by_matplotlib,
        shares.plot.pie(ax=new_axes()),
        px.pie(names=shares.index, values=shares, template="none"),
        alt.Chart(shares.reset_index()).mark_arc().encode(theta="n", color="name"),
    ):
        (series,) = series_of(drawn)
        assert (series.labels, series.values) == (list(shares.index), list(shares))
        assert series.fractions == pytest.approx(list(shares / shares.sum()))


@few
@given(frame=frames(st.integers(0, 99), st.integers(-50, 50).map(lambda number: number**3 + 0.0)))
def test_boxes_have_the_quartiles_and_lose_no_extreme(frame):
    rows = long(frame)
    by_matplotlib = new_axes()
    by_matplotlib.boxplot(frame, tick_labels=frame.columns, orientation="horizontal")
    for drawn, method in (
        (by_matplotlib, "linear"),
        (frame.plot.box(ax=new_axes()), "linear"),
        (sns.boxplot(rows, x="group", y="y", hue="group", ax=new_axes()), "linear"),
        (px.box(rows, x="group", y="y", template="none"), "hazen"),
        (alt.Chart(rows).mark_boxplot().encode(x="group", y="y"), "linear"),
    ):
        (series,) = series_of(drawn)
        for box, (name, sample) in zip(series.boxes, frame.items(), strict=True):
            ends = [box.whisker_low, box.whisker_high, *box.outliers]
            assert (box.label, min(ends), max(ends)) == (name, min(sample), max(sample))
            assert [box.q1, box.median, box.q3] == pytest.approx(np.percentile(sample, [25, 50, 75], method=method))


@few
@given(frame=frames(names))
def test_heatmaps_keep_each_cell_under_its_names(frame):
    by_matplotlib = new_axes()
    by_matplotlib.imshow(frame, origin="lower")
    by_matplotlib.set_xticks(range(frame.shape[1]), frame.columns)
    by_matplotlib.set_yticks(range(len(frame)), frame.index)
    for drawn in (
        by_matplotlib,
        sns.heatmap(frame, annot=True, cbar=False, ax=new_axes()),
        px.imshow(frame),
        alt.Chart(long(frame)).mark_rect().encode(x="group", y="x", color="y"),
    ):
        (series,) = series_of(drawn)
        assert (series.x, series.y, series.values) == (list(frame), list(frame.index), frame.to_numpy().tolist())


@pytest.mark.parametrize("method", ["plot", "scatter", "fill_between"])
@few
@given(seed=st.integers(0, 2**32), count=st.integers(MAX_POINTS_IN_SERIES + 1, 60_000))
def test_a_thinned_series_has_only_true_points_and_all_extremes(method, seed, count):
    x, y = np.random.default_rng(seed).normal(size=(2, count))
    y[count // 3] = np.nan
    axes = new_axes()
    getattr(axes, method)(x, y)
    (series,) = series_of(axes)
    kept = {point for point in zip(series.x, series.y, strict=True) if point[1] is not None}
    extremes = {(x[place], y[place]) for place in (np.nanargmin(y), np.nanargmax(y), 0, -1)}
    assert extremes <= kept <= set(zip(x.tolist(), y.tolist(), strict=True))
    assert (series.total_points, len(series.x) <= MAX_POINTS_IN_SERIES) == (count, True)
    assert (min(series.x), max(series.x)) == (x.min(), x.max())
    assert method == "scatter" or None in series.y


@few
@given(seed=st.integers(0, 2**32), shape=st.sampled_from([(300, 200), (1, 30_000), (30_000, 2)]))
def test_a_thinned_heatmap_has_only_true_cells_and_both_extremes(seed, shape):
    values = np.random.default_rng(seed).normal(size=shape)
    (series,) = series_of(new_axes().imshow(values).axes)
    kept = np.array(series.values)
    assert (kept == values[np.ix_(np.array(series.y, int), np.array(series.x, int))]).all()
    assert (kept.min(), kept.max(), series.total_points) == (values.min(), values.max(), values.size)
    assert kept.size <= MAX_POINTS_IN_SERIES


def test_thinned_bins_and_outliers_keep_their_extremes():
    heights = np.random.default_rng(0).integers(0, 10**6, 10_100)
    (bins,) = series_of(new_axes().add_artist(StepPatch(heights, np.arange(10_101))).axes)
    kept = [(int(edge), count) for edge, count in zip(bins.edges, bins.counts, strict=False) if count is not None]
    assert all(heights[place] == count for place, count in kept)
    assert (max(count for _, count in kept), bins.total_points) == (heights.max(), 10_100)
    axes = new_axes()
    axes.boxplot(np.concatenate([np.zeros(100_000), np.arange(1, 20_001)]))
    (box,) = series_of(axes)[0].boxes
    assert (box.outliers[0], box.outliers[-1], box.total_outliers) == (1, 20_000, 20_000)
    assert len(box.outliers) <= MAX_POINTS_IN_SERIES


def test_a_chart_of_many_wide_series_is_one_that_the_host_accepts():
    axes, values = new_axes(), np.arange(10_000.0)
    figure = px.scatter(template="none")
    for _ in range(12):
        figure.add_scatter(x=values, y=values, error_y={"array": values, "arrayminus": values + 1})
    assert [(series.total_points, series.y[-1]) for series in series_of(figure)] == [(10_000, 9_999)] * 12
    axes.plot(np.zeros((2, 1_002)))
    (plot,) = chart_of(axes).axes
    assert (len(plot.series), plot.unread) == (1_000, ["2 more series"])
