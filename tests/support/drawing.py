"""Draw with matplotlib in this process, and read what was drawn in a form that is short to compare."""

import matplotlib as mpl
import msgspec
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from firecell_guest._results.charts import watch_plotting
from support.chart import chart_of

FRAME = pd.DataFrame({"a": [1, 2, 3, 4], "b": [5, 6, 7, 8], "g": list("pqpq"), "h": list("uuvv")})


def drawn(code, projection=None, render=False):
    """Run code that draws on `ax` or `fig`, and return the chart. Only ticks need the figure to be rendered."""
    watch_plotting()
    fig = Figure()
    scope = {"mpl": mpl, "np": np, "pd": pd, "sns": sns, "frame": FRAME, "fig": fig, **vars(mpl.patches)}
    scope["__name__"] = "__main__"
    exec(code, scope | {"ax": fig.add_subplot(projection=projection), "Line2D": mpl.lines.Line2D})
    if render:
        fig.draw_without_rendering()
    return chart_of(fig)


def unread_in(chart):
    return sorted({*chart.unread, *(name for axes in chart.axes for name in axes.unread)})


def whole(code, **options):
    """Return the first plot of a chart that has nothing unread."""
    chart = drawn(code, **options)
    assert unread_in(chart) == []
    return chart.axes[0]


def fields(items, expected):
    """Return the fields of each item that its counterpart in `expected` names. Encodings count as fields."""
    found = []
    for item, wanted in zip(items, expected, strict=True):
        encodings = {one.channel: one.values for one in getattr(item, "encodings", ())}
        found.append({name: encodings.get(name) or msgspec.to_builtins(getattr(item, name)) for name in wanted})
    return found
