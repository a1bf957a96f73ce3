"""Notes on seaborn's plots, which name their groups only by colour and build error bars from plain lines."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.lines import Line2D
from matplotlib.text import Text

from firecell_guest._results.charts.model import Floats, difference, floats, names, objects, round_off
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.notes import ORIGINS, PlotCall, mark, source_data_of, watch
from firecell_guest._results.charts.watching import ignoring_errors, wrap

_GROUPINGS = ("hue", "size", "style")

# While a histogram is being drawn: each group's own heights by bin, and the artists of each group.
_BINS: WeakKeyDictionary[Any, dict[Any, "pd.Series[float]"]] = WeakKeyDictionary()
_GROUPS: WeakKeyDictionary[Any, dict[Any, list[Artist]]] = WeakKeyDictionary()


def install(seaborn: ModuleType) -> None:
    categorical, distribution = seaborn.categorical._CategoricalPlotter, seaborn.distributions._DistributionPlotter
    wrap(seaborn._base.VectorPlotter, "iter_data", _iterate_groups)
    wrap(distribution, "_resolve_multiple", _resolve_multiple)
    watch(distribution, "plot_univariate_histogram", "histogram", _note_histograms)
    watch(distribution, "plot_rug", "rug")
    watch(categorical, "plot_errorbars", "errorbar", _note_errors)
    watch(categorical, "plot_violins", "violin")
    watch(categorical, "plot_boxens", "boxen")
    watch(seaborn.relational._ScatterPlotter, "plot", "scatter", _note_scatter)
    watch(seaborn.regression._RegressionPlotter, "scatterplot", "scatter", _note_estimates)
    watch(seaborn.matrix._HeatMapper, "plot", "heatmap", _note_heatmap)
    watch(seaborn.matrix._DendrogramPlotter, "plot", "dendrogram")


def _iterate_groups(iterate: Callable[..., Any], plotter: Any, /, *arguments: Any, **options: Any) -> Iterator[Any]:
    """Note what each group of rows draws, which is all that appears before seaborn asks for the next."""
    call = object()
    for keys, rows in iterate(plotter, *arguments, **options):
        with notes.recording() as drawn:
            yield keys, rows
        if drawn:
            with notes.noting(drawn, "seaborn plot"):
                _note_group(plotter, keys, rows, drawn, call)


def _note_group(plotter: Any, keys: dict[str, Any], rows: pd.DataFrame, drawn: list[Artist], call: object) -> None:
    is_categorical = hasattr(plotter, "plot_strips")
    # There, a hue that only repeats the categories is mere colouring.
    is_named = not (is_categorical and (plotter._redundant_hue or plotter.input_format == "wide"))
    label = _label(keys[name] for name in _GROUPINGS if name in keys) if is_named else None
    slots = (plotter.orient, _slots(plotter, keys, drawn[0])) if is_categorical else None
    for artist in drawn:
        source_data = source_data_of(artist)
        source_data.label, source_data.slots = label, slots
        if (is_categorical and not isinstance(artist, Line2D)) or isinstance(ORIGINS.get(artist), notes.Boxes):
            source_data.call = call
        if isinstance(artist, PathCollection) and is_categorical and is_named and "hue" in rows and not label:
            _note_hue(plotter, rows, source_data)
    if plotter in _BINS:
        _GROUPS.setdefault(plotter, {})[tuple(keys.items())] = drawn


def _label(levels: Any) -> str | None:
    return ", ".join(dict.fromkeys(map(str, levels))) or None


def _slots(plotter: Any, keys: dict[str, Any], artist: Any) -> Floats:
    orient = plotter.orient
    places = floats([keys[orient]] if orient in keys else plotter.comp_data[orient].dropna().unique())
    if plotter.var_types[orient] == "categorical":
        return np.arange(places.min(), places.max() + 1)
    return floats(getattr(artist.axes, f"{orient}axis").get_transform().inverted().transform(places))


def _note_hue(plotter: Any, rows: pd.DataFrame, source_data: notes.SourceData) -> None:
    groupings = ["style"] if "style" in rows else []
    if "hue" in rows and plotter._hue_map.map_type == "numeric":
        name = plotter.variables["hue"]
        # Figure-level functions rename their columns.
        source_data.colors, source_data.color_label = floats(rows["hue"]), None if name in (None, "_hue") else str(name)
    elif "hue" in rows:
        groupings.insert(0, "hue")
    if groupings:
        source_data.groups = objects(map(_label, zip(*(rows[name].tolist() for name in groupings), strict=True)))
    if "hue" in groupings:
        # Points of a level that `hue_order` leaves out are drawn without colour.
        source_data.shown = rows["hue"].isin(plotter._hue_map.levels).to_numpy()


def _note_scatter(call: PlotCall) -> None:
    rows = call.owner.comp_data.dropna()
    for dots in call.of_type(PathCollection)[:1]:
        source_data = source_data_of(dots)
        _note_hue(call.owner, rows, source_data)
        if "size" in rows:
            source_data.sizes = (floats if call.owner._size_map.map_type == "numeric" else names)(rows["size"])


def _note_errors(call: PlotCall) -> None:
    rows, along = call.given["data"], "y" if call.owner.orient == "x" else "x"
    if len(rows):
        middle, low, high = (floats(rows[along + end]) for end in ("", "min", "max"))
        distances = np.column_stack([difference(middle, low), difference(high, middle)])
        has_any = np.isfinite(distances).any()
        errors = notes.Errors(floats(rows[["x", "y"]]), {f"{along}_error": distances})
        mark(call.drawn, errors if has_any else notes.Decoration())


def _note_estimates(call: PlotCall) -> None:
    mark(call.of_type(Line2D), notes.Unread("errorbar"))


def _note_heatmap(call: PlotCall) -> None:
    mapper, source_data = call.owner, source_data_of(call.of_type(QuadMesh)[0])
    source_data.x, source_data.y = mapper.data.columns, mapper.data.index
    if mapper.annot_data is mapper.plot_data:
        mark([text for text in call.of_type(Text) if text.axes is call.value("ax")], notes.Decoration())


def _resolve_multiple(resolve: Callable[..., Any], plotter: Any, curves: Any, multiple: str) -> Any:
    """Keep the bins as they are before seaborn stacks them or moves them aside."""
    bins = {}
    with ignoring_errors():
        bins = {key: curve.copy() for key, curve in curves.items() if curve.index.nlevels == 2}
    tops, bases = resolve(plotter, curves, multiple)
    if bins:
        with ignoring_errors():
            if multiple == "fill":
                bins = {key: pd.Series(difference(floats(tops[key]), floats(bases[key])), tops.index) for key in bins}
            _BINS[plotter] = bins
    return tops, bases


def _note_histograms(call: PlotCall) -> None:
    plotter, shrink = call.owner, call.value("shrink")
    bins, groups = _BINS.pop(plotter), _GROUPS.pop(plotter, {})
    is_stack = call.value("multiple") in ("stack", "fill") and "hue" in plotter.variables
    for key, drawn in groups.items():
        starts, widths = (floats(bins[key].index.get_level_values(level)) for level in range(2))
        starts, widths = starts - widths / shrink * (1 - shrink) / 2, widths / shrink
        edges = np.append(starts, starts[-1] + widths[-1])
        if not np.allclose(edges[1:], starts + widths):
            raise ValueError("the bins of several groups are mixed")
        edges = round_off(edges, np.abs(edges) + np.append(widths, widths[-1]))
        histogram = notes.Histogram(edges, floats(bins[key]), plotter.data_variable == "y", is_stack)
        # After the bars, or their one outline, may come a density curve.
        mark(drawn[: len(starts) if call.value("element") == "bars" else 1], histogram)
