"""The benchmark's everyday plots are read right, and its judge can tell when they are not."""

import importlib
from collections import Counter

import pytest
from msgspec.structs import replace

from support import REPOSITORY
from support.chart import chart_of, new_axes

# The libraries warn of each other's deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def accuracy(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks/charts")
    return importlib.import_module("accuracy")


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
    if series.type == "heatmap":
        yield replace(series, values=series.values[::-1])


def test_every_everyday_plot_is_right_or_unread_and_would_be_wrong_if_spoilt(accuracy):
    namespace, verdicts, spoilt_verdicts = {}, Counter(), set()
    exec(f"{accuracy.SETUP}\nplt.switch_backend('agg')", namespace)
    new_axes()
    for library, cases in accuracy.LIBRARIES.items():
        for code, truths in cases.items():
            if library in accuracy.PEER_LIBRARIES:
                exec(code, namespace)
                drawn = namespace["plt"].gcf()
            else:
                drawn = eval(code, namespace)
            chart = chart_of(drawn)
            namespace["plt"].close("all")
            verdicts[accuracy.judge_firecell(chart, truths)] += 1
            if series := chart.axes[0].series:
                for false in spoilt(series[0]):
                    series[0] = false
                    spoilt_verdicts.add(accuracy.judge_firecell(chart, truths))
    assert (verdicts["wrong"], verdicts["unread"], verdicts.total() >= 60) == (0, 2, True)
    assert spoilt_verdicts == {"wrong"}


def test_a_series_left_out_is_wrong_for_firecell_unless_it_says_so(accuracy):
    truths = accuracy.LIBRARIES["matplotlib"]["plt.bar(['all'], [7])"]
    chart = chart_of(new_axes())
    assert accuracy.judge_firecell(chart, truths) == "wrong"
    assert accuracy.judge_firecell(replace(chart, unread=["bar"]), truths) == "unread"


@pytest.mark.parametrize(
    ("bars", "verdict"), [([("all", 7.001)], "right"), ([], "unread"), ([("all", 0.8)], "wrong"), ([("0", 7)], "wrong")]
)
def test_the_peer_may_round_and_may_stay_silent(accuracy, bars, verdict):
    truths = accuracy.LIBRARIES["matplotlib"]["plt.bar(['all'], [7])"]
    elements = [{"label": label, "group": "Group 0", "value": value} for label, value in bars]
    assert accuracy.judge_peer({"type": "bar", "elements": elements}, truths) == verdict
