"""The hook into IPython's display system."""

import warnings
from typing import Any

import pandas as pd
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure

from firecell_guest._results.charts import read_figure
from firecell_guest._results.tables import read_table
from firecell_guest._wire import CHART_MIME, TABLE_MIME


class ResultFormatter(DisplayFormatter):
    """A subclass and not a per-type formatter, because `%matplotlib` clears those for figures."""

    def format(self, obj: object, include: Any = None, exclude: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        bundle, metadata = super().format(obj, include, exclude)
        if bundle and isinstance(obj, pd.DataFrame | pd.Series | Figure):
            bundle.update(_read(obj))
        return bundle, metadata


def _read(obj: "pd.DataFrame | pd.Series[Any] | Figure") -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return {CHART_MIME: read_figure(obj)} if isinstance(obj, Figure) else {TABLE_MIME: read_table(obj)}
    except Exception:
        # The cell did nothing wrong: its result stays a picture or HTML.
        return {}
