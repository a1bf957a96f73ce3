"""Plotly charts agree with what plotly.js draws in Chromium, and the comparison notices when one does not."""

import importlib

import msgspec
import numpy as np
import plotly.graph_objects as go
import pytest

from firecell import Chart
from support import REPOSITORY
from support.browser import CHROMIUM
from support.chart import chart_of

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="plotly.js runs in Chromium, which is not on PATH")

SAMPLE = [1, 2, 2, 3, 4, 4, 5, 19]
FIGURE = {
    "data": [
        {"type": "histogram", "x": SAMPLE, "name": "waits"},
        {"x": [2, 8], "y": [1, 3], "name": "aim", "mode": "markers+text", "text": ["p", "q"], "marker_size": [5, 9]},
        {"type": "box", "y": SAMPLE, "notched": True, "name": "spread", "xaxis": "x2", "yaxis": "y2"},
    ],
    "layout": {
        "xaxis": {"domain": [0, 0.4], "title": {"text": "minutes"}},
        "xaxis2": {"domain": [0.6, 1], "anchor": "y2"},
        "yaxis2": {"anchor": "x2"},
        "legend": {"title": {"text": "measure"}},
        "annotations": [{"text": "late", "x": 19, "y": 1}],
        "shapes": [{"type": "line", "x0": 6, "x1": 6, "yref": "y domain", "y0": 0, "y1": 1}],
    },
}
# A path into the chart, and what is put there. None removes what is there.
CORRUPTIONS = {
    "axes.0.series.0.counts.0": 9,
    "axes.0.series.0.edges.0": -3,
    "axes.0.series.0.label": "aim",
    "axes.0.series.0.orientation": "horizontal",
    "axes.0.series.0": None,
    "axes.0.series.1.y.1": 3.01,
    "axes.0.series.1.labels.0": "q",
    "axes.0.series.1.labels": None,
    "axes.0.series.1.sizes": None,
    "axes.0.series.1.colors": [1, 2],
    "axes.0.series.1.type": "line",
    "axes.0.series.1.legend_title": "minutes",
    "axes.0.annotations.0.x": 18,
    "axes.0.annotations.0": None,
    "axes.0.guides.0.axis": "y",
    "axes.0.guides.0": None,
    "axes.0.x.label": "hours",
    "axes.0.y.scale": "log",
    "axes.0.title": "late",
    "axes.1.series.0.boxes.0.q3": 5,
    "axes.1.series.0.boxes.0.outliers": [],
    "axes.1.series.0.boxes.0.notch_low": None,
    "axes.1": None,
}


def from_benchmarks(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(REPOSITORY / "benchmarks/charts")
        return importlib.import_module(name)


@pytest.fixture(scope="module")
def reference():
    return from_benchmarks("plotly_js")


@pytest.fixture(scope="module")
def browser(reference):
    with reference.PlotlyJs() as opened:
        yield opened


def corrupted(chart, path, value):
    whole = inner = msgspec.to_builtins(chart)
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        inner = inner[step]
    if value is None:
        del inner[last]
    else:
        inner[last] = value
    return msgspec.convert(whole, Chart)


def test_a_corrupted_chart_is_caught(reference, browser):
    figure = go.Figure(FIGURE)
    chart, picture = chart_of(figure), browser.picture(figure.to_dict())
    assert reference.compare(picture, chart) == []
    missed = [one for one in CORRUPTIONS.items() if not reference.compare(picture, corrupted(chart, *one))]
    assert missed == []

    partial = corrupted(chart, "axes.0.series.0", None)
    assert reference.compare(picture, corrupted(partial, "unread", ["histogram"])) == []
    assert reference.compare(picture, corrupted(partial, "unread", ["controls"])) != []


def test_a_figure_that_cannot_be_drawn_is_not_judged(reference, browser):
    with pytest.raises(reference.CannotJudge):
        browser.faults({"data": 7}, Chart(title=None, axes=[]))


@pytest.mark.parametrize("make", from_benchmarks("plotly_figures").KINDS)
def test_generated_figures_are_read_as_they_are_drawn(browser, make):
    whole = 0
    for seed in range(15):
        figure = go.Figure(make(np.random.default_rng(seed)), layout_template="none")
        chart = chart_of(figure)
        assert browser.faults(figure.to_dict(), chart) == [], seed
        whole += not (chart.unread or any(axes.unread for axes in chart.axes))
    assert whole >= 10
