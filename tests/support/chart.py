"""Read charts in this process, which is quick enough for generated cases, and validate them as the host does."""

import json

import msgspec
from matplotlib.figure import Figure

from firecell._kernels.results import to_result
from firecell_guest._results.charts import read_figure, watch_plotting
from firecell_guest._wire import CHART_MIME


def new_axes():
    watch_plotting()
    return Figure().subplots()


def chart_of(drawn):
    """Read the chart from a matplotlib axes, a Plotly figure or an Altair chart."""
    watch_plotting()
    if hasattr(drawn, "figure"):
        chart = read_figure(drawn.figure)
    else:
        bundle = drawn._repr_mimebundle_()
        chart = (bundle[0] if isinstance(bundle, tuple) else bundle)[CHART_MIME]
    return to_result({CHART_MIME: msgspec.Raw(json.dumps(chart, allow_nan=False))}).chart


def series_of(drawn):
    chart = chart_of(drawn)
    (axes,) = chart.axes
    assert (chart.unread, axes.unread) == ([], [])
    return axes.series
