"""Notes on the matplotlib calls that draw one thing as many artists, or do arithmetic on the user's numbers."""

import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import ref

import numpy as np
import pandas as pd
from matplotlib import _api, cbook, rcParams, table
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import FillBetweenPolyCollection
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.patches import Wedge

from firecell_guest._results.charts.model import Column, difference, floats, objects
from firecell_guest._results.charts.mpl import notes, watch_fields
from firecell_guest._results.charts.mpl.notes import ORIGINS, PlotCall, mark, mark_in_place, source_data_of, watch
from firecell_guest._results.charts.mpl.styles import is_stand_in
from firecell_guest._results.charts.watching import wrap

_LIMITS = objects([None, "lower", "upper", "both"])
# In the order of drawing: matplotlib's name for the artist, ours for the statistic, and matplotlib's for that.
_VIOLIN_STATISTICS = {
    "cmeans": ("mean", "mean"),
    "cmaxes": ("high", "max"),
    "cmins": ("low", "min"),
    "cmedians": ("median", "median"),
}
_SKIPPED_PACKAGES = ("matplotlib", "mpl_toolkits", "firecell_guest")


def install() -> None:
    wrap(_api, "warn_external", _warn)
    notes.watch_new_artists()
    watch(Axes, "axhline", "guide line", lambda call: mark(call.drawn, notes.Guide("y")))
    watch(Axes, "axvline", "guide line", lambda call: mark(call.drawn, notes.Guide("x")))
    watch(Axes, "bar", "bar", _note_bars)
    watch(Axes, "bxp", "box", _note_boxes)
    watch(Axes, "errorbar", "errorbar", _note_errors)
    watch(Axes, "fill_between", "area", _note_fill_dates)
    watch(Axes, "grouped_bar", "bar", _note_grouped_bars)
    watch(Axes, "hist", "histogram", _note_histogram)
    watch(Axes, "pcolor", "heatmap", _note_mesh)
    watch(Axes, "pcolormesh", "heatmap", _note_mesh)
    watch(Axes, "pie", "pie", _note_pie)
    watch(Axes, "scatter", "scatter", _note_scatter)
    watch(Axes, "stackplot", "area", _note_stack)
    watch(Axes, "stem", "stem", _note_stems)
    watch(Axes, "violin", "violin", _note_violins)
    watch(FillBetweenPolyCollection, "_make_verts", "area", _note_fill)
    watch(FillBetweenPolyCollection, "__init__", "area", _note_fill_place)
    watch(FillBetweenPolyCollection, "set_data", "area", _note_fill_place)
    watch(Axes, "broken_barh", "bar", lambda call: mark(call.drawn, notes.Drawn("broken_barh")))
    watch(Axes, "table", "table", _note_table)
    watch(table, "table", "table", _note_table)
    watch_fields.install()
    watch(Legend, "_init_legend_box", "legend", _note_legend)
    watch(Figure, "__setstate__", "copy", lambda call: notes.COPIES.add(call.owner))


def _note_bars(call: PlotCall) -> None:
    lengths = call.value("width" if call.result.orientation == "horizontal" else "height")
    given = pd.Index(np.broadcast_to(lengths, len(call.result)), copy=True)
    mark(call.result, notes.Bars(given, placed_by_edge=call.value("align") == "edge"))


def _note_grouped_bars(call: PlotCall) -> None:
    containers, positions = call.result.bar_containers, call.value("positions")
    slots = floats(range(len(containers[0])) if positions is None else positions)
    for bars in containers:
        source_data_of(bars[0]).slots = ("y" if bars.orientation == "horizontal" else "x", slots)


def _note_boxes(call: PlotCall) -> None:
    statistics, vert = call.value("bxpstats"), call.value("vert")
    is_vertical = rcParams.get("boxplot.vertical", True) if vert is None else vert
    horizontal = is_vertical is False or call.value("orientation") == "horizontal"
    boxes = notes.Boxes(
        places=floats([whisker.get_xydata()[0, int(horizontal)] for whisker in call.result["whiskers"][::2]]),
        numbers=floats([[box[name] for name in ("whislo", "q1", "med", "q3", "whishi")] for box in statistics]),
        outliers=[floats(box.get("fliers", [])) for box in statistics],
        horizontal=horizontal,
        shows_outliers=bool(call.result["fliers"]),
    )
    parts = {
        artist: (part, order * len(statistics) // len(artists))
        for part, artists in call.result.items()
        for order, artist in enumerate(artists)
    }
    boxes.parts = [parts[artist] for artist in call.drawn]
    extras = {"mean": "mean"} if call.result["means"] else {}
    extras |= {"notch_low": "cilo", "notch_high": "cihi"} if call.value("shownotches") else {}
    boxes.extras = {name: floats([box[key] for box in statistics]) for name, key in extras.items()}
    mark_in_place(call.drawn, boxes, "x" if horizontal else "y")


def _note_violins(call: PlotCall) -> None:
    statistics, vert, positions = call.value("vpstats"), call.value("vert"), call.value("positions")
    horizontal = call.value("orientation") == "horizontal" if vert is None else not vert
    across, along = (call.owner.yaxis, call.owner.xaxis) if horizontal else (call.owner.xaxis, call.owner.yaxis)
    drawn = {name: key for part, (name, key) in _VIOLIN_STATISTICS.items() if part in call.result}
    violins = notes.Violins(
        places=floats(range(1, len(statistics) + 1) if positions is None else across.convert_units(positions)),
        values=[floats(along.convert_units(one["coords"])) for one in statistics],
        widths=[floats(one["vals"]) for one in statistics],
        horizontal=horizontal,
        statistics={name: floats(along.convert_units([one[key] for one in statistics])) for name, key in drawn.items()},
    )
    lines = [call.result[part] for part in _VIOLIN_STATISTICS if part in call.result]
    mark_in_place([*call.result["bodies"], *lines], violins, "x" if horizontal else "y")
    mark([call.result["cbars"]] if "cbars" in call.result else [], notes.Decoration())


def _note_table(call: PlotCall) -> None:
    if call.value("colLabels") is not None:
        ORIGINS[call.result] = notes.Drawn("table with headings")


def _note_errors(call: PlotCall) -> None:
    axes, line = call.owner, call.result.lines[0]
    pieces = [artist for artist in call.drawn if artist is not line]
    x, y = axes.convert_xunits(call.value("x")), axes.convert_yunits(call.value("y"))
    points = np.column_stack([floats(x).ravel(), floats(y).ravel()])
    shown = axes._errorevery_to_mask(points, call.value("errorevery", 1))
    distances: dict[str, Column] = {}
    for name in "xy":
        if (given := call.value(f"{name}err")) is not None:
            pairs = np.broadcast_to(floats(given) if np.ma.isMaskedArray(given) else given, (2, len(points))).T
            is_duration = pd.Index(pairs[:, 0]).dtype.kind == "m"
            pairs = pairs.astype("m8[us]") if is_duration else floats(pairs)
            pairs[~shown] = None
            distances[f"{name}_error"] = pairs
            options = ("xlolims", "xuplims") if name == "x" else ("lolims", "uplims")
            lower, upper = (
                np.broadcast_to(call.value(one, False), len(points)).astype(bool) & shown for one in options
            )
            if (lower | upper).any():
                # A limit has an arrow on one side, and no bar on the other.
                pairs[lower, 0], pairs[upper, 1] = 0, 0
                distances[f"{name}_limit"] = _LIMITS[lower + 2 * upper]
    mark_in_place(pieces, notes.Errors(points, distances))


def _note_histogram(call: PlotCall) -> None:
    tops, edges, patches = call.result
    if np.ndim(tops) == 1:
        tops, patches = [tops], [patches]
    is_stack = len(tops) > 1 and bool(call.value("stacked") or call.value("histtype") == "barstacked")
    horizontal, below = call.value("orientation") == "horizontal", np.zeros(len(edges) - 1)
    for top, pieces in zip(tops, patches, strict=True):
        histogram = notes.Histogram(floats(edges), difference(floats(top), below), horizontal, is_stack)
        if np.any(call.value("bottom")):
            mark(pieces, notes.Unread("raised histogram"))
        elif isinstance(pieces, Container):
            mark(pieces, histogram)
        else:
            mark_in_place(pieces, histogram)
        below = floats(top) if is_stack else below


def _note_mesh(call: PlotCall) -> None:
    """Note the centres of cells, of which matplotlib keeps only the edges between them."""
    if len(call.arguments) == 4:
        height, width = call.result.get_array().shape[:2]
        x, y = (call.resolve(argument) for argument in call.arguments[1:3])
        x, y = floats(call.owner.convert_xunits(x)), floats(call.owner.convert_yunits(y))
        x, y = x[0] if x.ndim == 2 else x, y[:, 0] if y.ndim == 2 else y
        if (len(x), len(y)) == (width, height):
            ORIGINS[call.result] = notes.Centres(x.copy(), y.copy())


def _note_pie(call: PlotCall) -> None:
    values, pie = floats(call.value("x")), object()
    total = values.sum() if call.value("normalize", True) else 1
    for wedge, value in zip(call.of_type(Wedge), values, strict=True):
        ORIGINS[wedge] = notes.Slice(pie, value, value / total)
    for text in call.result[1]:
        source_data_of(text).label = text.get_text()


def _note_scatter(call: PlotCall) -> None:
    source_data = source_data_of(call.result)
    source_data.x, source_data.y = notes.durations_in(call.value("x")), notes.durations_in(call.value("y"))
    source_data.arrays = (call.result.get_offsets(),) * 2
    if hasattr(call.owner.xaxis, "freq"):
        source_data.x = notes.dates_in(call.value("x"))


def _note_fill_dates(call: PlotCall) -> None:
    if hasattr(call.owner.xaxis, "freq"):
        source_data_of(call.result).x = notes.dates_in(call.value("x"))


def _note_stack(call: PlotCall) -> None:
    layers = np.vstack([call.resolve(layer) for layer in call.arguments[2:]])
    for fill, layer in zip(call.result, layers, strict=True):
        source_data = source_data_of(fill)
        source_data.y, source_data.stacked = floats(layer), len(layers) > 1


def _note_stems(call: PlotCall) -> None:
    ORIGINS[call.result.stemlines] = notes.Drawn("stem")
    if not call.value("bottom"):
        ORIGINS[call.result.baseline] = notes.Decoration()


def _note_fill(call: PlotCall) -> None:
    places, first, second = np.broadcast_arrays(*(np.atleast_1d(floats(call.value(one))) for one in ("t", "f1", "f2")))
    hidden = ~np.isfinite(places + first + second)
    if (where := call.value("where")) is not None:
        hidden |= ~np.asarray(where, dtype=bool)
    edges = np.where(hidden, np.nan, first), np.where(hidden, np.nan, second)
    ORIGINS[call.owner] = notes.Fill(places, *edges, step=call.owner._step)
    notes.SOURCE_DATA[call.owner] = notes.SourceData(x=notes.durations_in(call.value("t")))


def _note_fill_place(call: PlotCall) -> None:
    if isinstance(fill := ORIGINS.get(call.owner), notes.Fill):
        mark_in_place([call.owner], fill)


def _note_legend(call: PlotCall) -> None:
    legend = call.owner
    known = legend.get_legend_handler_map()
    handles = [handle for handle in call.value("handles") if legend.get_legend_handler(known, handle)]
    notes.ENTRIES[legend] = [_entry(handle) for handle in handles]
    # A handle that is in no plot is soon gone, so its note passes to the key that is drawn for it.
    for handle, key in zip(call.value("handles"), legend.legend_handles, strict=False):
        is_sample = isinstance(handle, Artist) and (handle.axes is None or is_stand_in(handle))
        if key is not None and is_sample and isinstance(ORIGINS.get(handle), notes.Decoration):
            ORIGINS[key] = ORIGINS[handle]


def _entry(handle: Any) -> Any:
    artists = [ref(one) for one in map(_first_artist, handle if type(handle) is tuple else [handle]) if one]
    label = str(handle.get_label()) if isinstance(handle, Artist | Container) else ""
    return next(iter(artists), None), label, *artists[1:]


def _first_artist(handle: Any) -> Artist | None:
    return next((one for one in cbook.flatten([handle]) if isinstance(one, Artist)), None)


def _warn(_: Callable[..., None], message: str, category: type[Warning] | None = None) -> None:
    """Have a warning name the cell's line. matplotlib names its nearest caller, which would be one of our watchers."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _SKIPPED_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
