"""Notes on seaborn's histograms, densities and rugs."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from firecell_guest._results.charts.grammar.marks import Mapping, Marks, turn
from firecell_guest._results.charts.model import Series, difference, direction, floats, names, round_off
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.described import note_series
from firecell_guest._results.charts.mpl.legends import given_name
from firecell_guest._results.charts.mpl.notes import PlotCall, mark, source_data_of, watch
from firecell_guest._results.charts.seaborn.groups import GROUPS, ON_DRAWN, Group, title_of, unscaled
from firecell_guest._results.charts.watching import ignoring_errors, wrap

_Heights = dict[Any, "pd.Series[float]"]

# While a histogram is being drawn: each group's own heights by bin.
_BINS: WeakKeyDictionary[Any, _Heights] = WeakKeyDictionary()


def install(seaborn: ModuleType) -> None:
    plotter = seaborn.distributions._DistributionPlotter
    wrap(plotter, "_resolve_multiple", _resolve_multiple)
    watch(plotter, "plot_univariate_histogram", "histogram", _note_histograms)
    watch(plotter, "_plot_single_rug", "rug", _note_rug)


def _resolve_multiple(resolve: Callable[..., Any], plotter: Any, curves: Any, multiple: str) -> Any:
    """Keep the heights as they are before seaborn stacks them or moves them aside."""
    own = {}
    with ignoring_errors():
        own = {key: curve.copy() for key, curve in curves.items()}
    tops, bases = resolve(plotter, curves, multiple)
    with ignoring_errors():
        are_bins = next(iter(own.values())).index.nlevels == 2
        if multiple == "fill" and "hue" in plotter.variables:
            own = {key: pd.Series(difference(floats(tops[key]), floats(bases[key])), tops.index) for key in own}
        if are_bins:
            _BINS[plotter] = own
        elif _is_stack(plotter, multiple):
            ON_DRAWN[plotter] = functools.partial(_note_stacked_curve, own)
    return tops, bases


def _is_stack(plotter: Any, multiple: str) -> bool:
    return multiple in ("stack", "fill") and "hue" in plotter.variables


def _note_histograms(call: PlotCall) -> None:
    plotter, shrink = call.owner, call.value("shrink")
    bins, is_stack = _BINS.pop(plotter), _is_stack(plotter, call.value("multiple"))
    for group in (group for group in GROUPS[plotter] if group.drawn):
        heights = bins[tuple(group.keys.items())]
        starts, widths = (floats(heights.index.get_level_values(level)) for level in range(2))
        starts, widths = starts - widths / shrink * (1 - shrink) / 2, widths / shrink
        edges = np.append(starts, starts[-1] + widths[-1])
        if not np.allclose(edges[1:], starts + widths):
            raise ValueError("the bins of several groups are mixed")
        edges = round_off(edges, np.abs(edges) + np.append(widths, widths[-1]))
        # After the bars, or their one outline, may come a density curve.
        count = len(starts) if call.value("element") == "bars" else 1
        mark(group.drawn[:count], notes.Histogram(edges, floats(heights), plotter.data_variable == "y", is_stack))
        for curve in group.drawn[count:]:
            if not (group.label or given_name(curve.get_label())):
                source_data_of(curve).label = given_name(call.given.get("label"))


def _note_stacked_curve(curves: _Heights, plotter: Any, group: Group) -> None:
    if (curve := curves.get(tuple(group.keys.items()))) is None:
        return
    is_line = isinstance(artist := group.drawn[-1], Line2D)
    traits = {"stacked": True, "legend_title": title_of(plotter, "hue"), **({} if is_line else direction(False))}
    series = Series("line" if is_line else "area", group.label, {"x": floats(curve.index), "y": floats(curve)}, traits)
    if plotter.data_variable == "y":
        turn(series)
    note_series([artist], [(series, {plotter.data_variable if is_line else "x": plotter.data_variable})], "density")


def _note_rug(call: PlotCall) -> None:
    plotter, rows, axis = call.owner, call.given["sub_data"], call.value("var")
    marks = Marks({axis: unscaled(call.value("ax"), axis, rows[axis])}, floats, floats, [])
    if "hue" in rows and plotter._hue_map.map_type == "numeric":
        marks.mappings.append(Mapping("colors", title_of(plotter, "hue"), floats(rows["hue"])))
    elif "hue" in rows:
        levels = plotter._hue_map.levels
        codes = pd.Index(levels, dtype=object).get_indexer(pd.Index(rows["hue"], dtype=object))
        marks.mappings.append(Mapping("colors", title_of(plotter, "hue"), codes, names(levels)))
        marks = marks.only(codes >= 0)
    note_series(call.drawn, [(one, {axis: axis}) for one in marks.series("rug", marks.at(**{axis: axis}))], "rug")
