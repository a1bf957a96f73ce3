"""Notes on seaborn's regression plots."""

from types import ModuleType

import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D

from firecell_guest._results.charts.grammar.marks import Mapping, Marks, literal_colors
from firecell_guest._results.charts.model import difference, floats
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.described import note_series
from firecell_guest._results.charts.mpl.notes import PlotCall, mark_in_place, source_data_of, watch


def install(seaborn: ModuleType) -> None:
    watch(seaborn.regression._RegressionPlotter, "scatterplot", "scatter", _note_points)
    watch(seaborn.regression._RegressionPlotter, "lineplot", "line", _note_fit)


def _note_points(call: PlotCall) -> None:
    plotter, (dots,) = call.owner, call.of_type(PathCollection)
    if lines := call.of_type(Line2D):
        points, (low, high) = floats(dots.get_offsets()), floats([line.get_ydata() for line in lines]).T
        distances = np.column_stack([difference(points[:, 1], low), difference(high, points[:, 1])])
        mark_in_place(lines, notes.Errors(points, {"y_error": distances}))
    elif plotter.x_estimator is None and (plotter.x_jitter or plotter.y_jitter):
        _undo_jitter(dots, Marks({"x": floats(plotter.x), "y": floats(plotter.y)}, floats, floats, []))


def _undo_jitter(dots: PathCollection, marks: Marks) -> None:
    if dots.get_array() is not None:
        marks.mappings.append(Mapping("colors", None, floats(dots.get_array())))
    elif len(colors := np.asarray(dots.get_facecolor())) > 1:
        marks.mappings += literal_colors(map(tuple, colors))
    if len(dots.get_sizes()) > 1:
        marks.mappings.append(Mapping("sizes", None, floats(dots.get_sizes())))
    (series,) = marks.points()
    source_data_of(dots).label = str(dots.get_label())
    note_series([dots], [(series, {"x": "x", "y": "y"})], "scatter")


def _note_fit(call: PlotCall) -> None:
    """Name a fit after its own label or else its points, and a band after its fit."""
    line, label = call.drawn[0], call.owner.label
    has_own = label is None or not line.get_label().startswith("_")
    for artist in call.drawn:
        source_data_of(artist).label = line.get_label() if has_own else str(label)
