"""Charts as data. What is reported is true, and whatever else is in the picture is named as unread."""

from firecell_guest._results.charts.libraries import watch_plotting
from firecell_guest._results.charts.saved import read_figure, report_saved_figures

__all__ = ["read_figure", "report_saved_figures", "watch_plotting"]
