"""The hook into IPython's display system."""

from typing import Any

from matplotlib.figure import Figure

from firecell_guest._results.charts import read_figure
from firecell_guest._results.charts.watching import ignoring_errors
from firecell_guest._results.tables import TableFormatter
from firecell_guest._wire import CHART_MIME


class ResultFormatter(TableFormatter):
    """A formatter that adds tables and charts.

    It is no per-type formatter, because `%matplotlib` clears those for figures.
    """

    def format(self, obj: object, include: Any = None, exclude: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        bundle, metadata = super().format(obj, include, exclude)
        if bundle and isinstance(obj, Figure):
            # The cell did nothing wrong: its result stays a picture.
            with ignoring_errors():
                bundle[CHART_MIME] = read_figure(obj)
        return bundle, metadata
