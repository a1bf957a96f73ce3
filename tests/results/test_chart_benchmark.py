"""The benchmarks' everyday plots are read right, and their judges can tell when a chart is not."""

import importlib
from collections import Counter

import pytest
from msgspec.structs import replace

from support import REPOSITORY
from support.chart import chart_of, new_axes

# The libraries warn of each other's deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks/charts")
    return importlib.import_module("cases")


@pytest.fixture
def judge(cases):
    return importlib.import_module("truths").judge


def spoilt(series):
    """The series with one false statement, in each of several ways."""
    yield replace(series, type="other")
    for name in ("x", "y", "counts", "edges", "fractions", "labels"):
        if values := getattr(series, name):
            last = values[-1]
            yield replace(series, **{name: [*values[:-1], "other" if isinstance(last, str) else last * 1.001 + 1e-6]})
    if series.y and not series.y_error:
        yield replace(series, y_error=[1] * len(series.y))
    if series.boxes:
        yield replace(series, boxes=[replace(box, median=box.median + 0.01) for box in series.boxes])
    if series.type in ("heatmap", "contour"):
        yield replace(series, values=series.values[::-1])


def test_every_everyday_plot_is_right_and_would_be_wrong_if_spoilt(cases, judge):
    namespace, verdicts, spoilt_verdicts = {}, Counter(), set()
    exec(cases.SETUP, namespace)
    new_axes()
    for library, plots in cases.LIBRARIES.items():
        for code, truths in plots.items():
            if library in cases.DRAWN_BY_MATPLOTLIB:
                exec(code, namespace)
                drawn = namespace["plt"].gcf()
            else:
                drawn = eval(code, namespace)
            chart = chart_of(drawn)
            namespace["plt"].close("all")
            verdicts[judge(chart, truths)] += 1
            if series := chart.axes[0].series:
                for false in spoilt(series[0]):
                    series[0] = false
                    spoilt_verdicts.add(judge(chart, truths))
    assert (verdicts["wrong"], verdicts["unread"], verdicts.total() >= 60) == (0, 0, True)
    assert spoilt_verdicts == {"wrong"}


@pytest.fixture
def rendering(cases):
    return importlib.import_module("rendering")


@pytest.mark.parametrize(
    "draw",
    [
        lambda axes: axes.plot([1, 2, 3], [4, 9, 2]),
        lambda axes: axes.scatter([1, 2, 3], [4, 9, 2]),
        lambda axes: axes.barh(["a", "b", "c"], [4, 9, 2]),
        lambda axes: axes.fill_between([1, 2, 3], [4, 9, 2]),
        lambda axes: axes.hist([1, 1, 1, 2, 3, 3], bins=3),
        lambda axes: axes.imshow([[1, 2], [3, 4], [9, 7]]),
    ],
)
def test_the_judge_of_galleries_finds_what_is_false_or_left_out(rendering, draw):
    draw(axes := new_axes())
    chart = chart_of(axes)
    assert rendering.Picture(axes.figure).check(chart) == rendering.Faults()
    (series,) = chart.axes[0].series
    name = next(name for name in ("values", "counts", "y") if getattr(series, name))
    chart.axes[0].series = [replace(series, **{name: getattr(series, name)[::-1]})]
    assert rendering.Picture(axes.figure).check(chart).false
    chart.axes[0].series = []
    assert rendering.Picture(axes.figure).check(chart).left_out


def test_the_judge_of_galleries_finds_swapped_names_and_lost_text(rendering):
    axes = new_axes()
    axes.plot([[1, 5], [2, 6]], label=["low", "high"])
    axes.legend()
    chart = chart_of(axes)
    low, high = chart.axes[0].series
    low.label, high.label = high.label, low.label
    axes.text(0.5, 3, "a remark")
    assert rendering.Picture(axes.figure).check(chart) == rendering.Faults(
        ["the name of the line high", "the name of the line low"], ["the text 'a remark'"]
    )


def test_a_series_left_out_is_wrong_unless_it_says_so(cases, judge):
    truths = cases.LIBRARIES["matplotlib"]["plt.bar(['all'], [7])"]
    chart = chart_of(new_axes())
    assert judge(chart, truths) == "wrong"
    assert judge(replace(chart, unread=["bar"]), truths) == "unread"
