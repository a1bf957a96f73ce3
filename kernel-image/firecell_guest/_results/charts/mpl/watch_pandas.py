"""Notes on pandas' plots, which draw positions for an index, zero for a gap, and sums for a stack."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from matplotlib.collections import FillBetweenPolyCollection, PathCollection
from matplotlib.colors import is_color_like
from matplotlib.lines import Line2D
from matplotlib.patches import Wedge
from pandas.plotting import _matplotlib
from pandas.plotting._matplotlib import core, hist  # type: ignore[import-not-found]

from firecell_guest._results.charts.model import floats, names
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.notes import ORIGINS, PlotCall, mark, source_data_of, watch

# The data of an area plot as it was given, before pandas filled its gaps.
_UNFILLED: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def install() -> None:
    watch(core.AreaPlot, "__init__", "area", lambda call: _UNFILLED.update({call.owner: call.given["data"]}))
    watch(core.LinePlot, "_make_plot", "line", _note_lines)
    watch(core.BarPlot, "_make_plot", "bar", _note_bars)
    watch(core.PiePlot, "_make_plot", "pie", _note_pie)
    watch(core.ScatterPlot, "_make_plot", "scatter", _note_scatter)
    watch(hist.HistPlot, "_make_plot", "histogram", _note_histograms)
    watch(_matplotlib, "scatter_matrix", "scatter", _note_matrix)


def _note_lines(call: PlotCall) -> None:
    if isinstance(call.owner, core.AreaPlot):
        mark(call.of_type(Line2D), notes.Decoration())
        _note_columns(call.owner, _with_gaps(call.owner), call.of_type(FillBetweenPolyCollection))
    else:
        _note_columns(call.owner, call.owner.data, [line for line in call.of_type(Line2D) if line not in ORIGINS])


def _note_bars(call: PlotCall) -> None:
    bars = [artist for artist in call.drawn if isinstance(ORIGINS.get(artist), notes.Bars)]
    _note_columns(call.owner, call.owner.data, bars[:: len(call.owner.data)])


def _with_gaps(plot: Any) -> Any:
    given = pd.DataFrame(_UNFILLED.pop(plot)).select_dtypes("number")
    is_aligned = given.shape == plot.data.shape and given.index.equals(plot.data.index)
    return plot.data.mask(given.isna().to_numpy()) if is_aligned else plot.data


def _note_columns(plot: Any, frame: Any, artists: list[Any]) -> None:
    count = frame.shape[1]
    # When frequencies differ, pandas first draws the earlier frames again.
    for artist, (_, column) in zip(artists[-count:], frame.items(), strict=True):
        source_data = source_data_of(artist)
        source_data.x = frame.index if plot.use_index else None
        source_data.y = floats(column) if column.dtype.kind in "iuf" else notes.durations_in(column)
        source_data.stacked = bool(plot.stacked) and count > 1 and plot.subplots is False
        if isinstance(artist, Line2D):
            source_data.arrays = artist.get_xdata(), artist.get_ydata()


def _note_pie(call: PlotCall) -> None:
    """Note the slices' names, since pandas leaves an empty slice without its name."""
    index = call.owner.data.index
    if "labels" not in call.owner.kwds:
        for place, wedge in enumerate(call.of_type(Wedge)):
            source_data_of(wedge).label = wedge.get_label() or str(index[place % len(index)])


def _note_scatter(call: PlotCall) -> None:
    plot, (dots,) = call.owner, call.of_type(PathCollection)
    source_data = source_data_of(dots)
    if plot.data[plot.x].dtype.kind == "M":
        source_data.x = pd.Index(plot.data[plot.x])
    if pd.api.types.is_hashable(plot.c) and plot.c in plot.data.columns:
        column = plot.data[plot.c]
        is_named = column.dtype.kind == "O" and not all(map(is_color_like, column.unique()))
        if is_named or isinstance(column.dtype, pd.CategoricalDtype):
            source_data.groups = names(column)


def _note_histograms(call: PlotCall) -> None:
    histograms = {origin for origin in map(ORIGINS.get, call.drawn) if isinstance(origin, notes.Histogram)}
    for histogram in histograms:
        histogram.stacked = bool(call.owner.stacked) and len(histograms) > 1 and call.owner.subplots is False


def _note_matrix(call: PlotCall) -> None:
    for axes in call.result[~np.eye(len(call.result), dtype=bool)]:
        ORIGINS[axes] = notes.Panel(has_hidden_labels=True)
