"""Notes on seaborn's heatmaps and cluster maps."""

from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import QuadMesh
from matplotlib.text import Text

from firecell_guest._results.charts.model import Annotations, Column, Series, floats, names, objects
from firecell_guest._results.charts.mpl.axis import AxisReader
from firecell_guest._results.charts.mpl.described import note_layer, note_series
from firecell_guest._results.charts.mpl.notes import PlotCall, source_data_of, watch


def install(seaborn: ModuleType) -> None:
    watch(seaborn.matrix._HeatMapper, "plot", "heatmap", _note_heatmap)
    watch(seaborn.matrix._DendrogramPlotter, "plot", "dendrogram", _note_dendrogram)
    # Its cells hold indexes into a list of colours, and nothing says what the colours stand for.
    watch(seaborn.matrix.ClusterGrid, "plot_colors", "colour strip")


def _as_shown(index: "pd.Index[Any]") -> "pd.Index[Any]":
    return pd.Index(["-".join(map(str, key)) for key in index]) if index.nlevels > 1 else index


def _note_heatmap(call: PlotCall) -> None:
    mapper, source_data = call.owner, source_data_of(call.of_type(QuadMesh)[0])
    source_data.x, source_data.y = _as_shown(mapper.data.columns), _as_shown(mapper.data.index)
    axes, cells = call.value("ax"), mapper.plot_data
    if not (texts := [text for text in call.of_type(Text) if text.axes is axes and text.get_text()]):
        return
    sides = {"x": (axes.xaxis, source_data.x), "y": (axes.yaxis, source_data.y)}
    are_values = (np.ma.getmaskarray(cells) | (np.ma.getdata(cells) == np.ma.getdata(mapper.annot_data))).all()
    if not are_values and any(len(axis.get_majorticklocs()) < len(index) for axis, index in sides.values()):
        # The ticks do not name every cell.
        cells = dict(zip("xy", floats([text.get_position() for text in texts]).astype(int).T, strict=True))
        places = {name: _cell_names(*sides[name])[at] for name, at in cells.items()}
        note_layer(texts, [Annotations([text.get_text() for text in texts], places)], "text")


def _cell_names(axis: Any, index: Column) -> Column:
    reader = AxisReader(axis)
    return reader.index_values(index, reader.points(floats(np.arange(len(index)) + 0.5)), always_named=True)


def _note_dendrogram(call: PlotCall) -> None:
    """Note the leaves in the order shown, and then each cluster with the distance at which its two parts are joined."""
    plotter = call.owner
    linkage, leaves = floats(plotter.linkage), np.array(plotter.reordered_ind)
    clusters = np.arange(len(linkage)) + len(leaves)
    nodes = np.concatenate([leaves, clusters])
    parents = {int(part): str(cluster) for cluster, row in zip(clusters, linkage, strict=True) for part in row[:2]}
    columns = {
        "labels": names([*_as_shown(plotter.data.index)[leaves], *[None] * len(clusters)]),
        "id": names(nodes),
        "parent": objects(map(parents.get, nodes.tolist())),
        "distance": np.concatenate([np.zeros(len(leaves)), linkage[:, 2]]),
    }
    note_series(call.drawn[:1], [(Series("hierarchy", None, {**columns}), {})], "dendrogram")
