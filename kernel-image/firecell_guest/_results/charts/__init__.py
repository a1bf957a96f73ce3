"""Charts as data. What is reported is true, and whatever else is in the picture is named as unread."""

import functools

from firecell_guest._results.charts import seaborn
from firecell_guest._results.charts.bundles import watch_altair, watch_plotly
from firecell_guest._results.charts.grammar import watch_objects, watch_plotnine
from firecell_guest._results.charts.mpl import described, watch_matplotlib, watch_pandas
from firecell_guest._results.charts.saved import read_figure, report_saved_figures, watch_saving
from firecell_guest._results.charts.shown import watch_showing
from firecell_guest._results.charts.watching import ImportWatcher

__all__ = ["read_figure", "report_saved_figures", "watch_plotting"]


@functools.cache
def watch_plotting() -> None:
    watch_matplotlib.install()
    watch_pandas.install()
    described.watch_clearing()
    watch_saving()
    watch_showing()
    late = {
        "seaborn": seaborn.install,
        "seaborn._core.plot": watch_objects.install,
        "plotnine": watch_plotnine.install,
        "plotnine.composition": watch_plotnine.install_compositions,
        "plotly.io._renderers": watch_plotly,
        "altair": watch_altair,
    }
    ImportWatcher(late).install()
