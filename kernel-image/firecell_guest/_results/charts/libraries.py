"""The plotting libraries that are watched."""

import functools

from firecell_guest._results.charts.mpl import warning_origin, watch_matplotlib, watch_pandas, watch_seaborn
from firecell_guest._results.charts.saved import watch_saving
from firecell_guest._results.charts.shown import watch_showing
from firecell_guest._results.charts.specs.bundles import watch_altair, watch_plotly
from firecell_guest._results.charts.watching import ImportWatcher


@functools.cache
def watch_plotting() -> None:
    warning_origin.install()
    watch_matplotlib.install()
    watch_pandas.install()
    watch_saving()
    watch_showing()
    late = {"seaborn": watch_seaborn.install, "plotly.io._renderers": watch_plotly, "altair": watch_altair}
    ImportWatcher(late).install()
