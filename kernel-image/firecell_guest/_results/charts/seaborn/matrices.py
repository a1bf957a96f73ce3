"""Notes on seaborn's heatmaps and cluster maps."""

from types import ModuleType

import numpy as np
from matplotlib.collections import QuadMesh
from matplotlib.text import Text

from firecell_guest._results.charts.model import Series, floats, names, objects
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.described import note_series
from firecell_guest._results.charts.mpl.notes import PlotCall, mark, source_data_of, watch


def install(seaborn: ModuleType) -> None:
    watch(seaborn.matrix._HeatMapper, "plot", "heatmap", _note_heatmap)
    watch(seaborn.matrix._DendrogramPlotter, "plot", "dendrogram", _note_dendrogram)
    # Its cells hold indexes into a list of colours, and nothing says what the colours stand for.
    watch(seaborn.matrix.ClusterGrid, "plot_colors", "colour strip")


def _note_heatmap(call: PlotCall) -> None:
    mapper, source_data = call.owner, source_data_of(call.of_type(QuadMesh)[0])
    source_data.x, source_data.y = mapper.data.columns, mapper.data.index
    cells = mapper.plot_data
    if mapper.annot and (np.ma.getmaskarray(cells) | (np.ma.getdata(cells) == np.ma.getdata(mapper.annot_data))).all():
        mark([text for text in call.of_type(Text) if text.axes is call.value("ax")], notes.Decoration())


def _note_dendrogram(call: PlotCall) -> None:
    """Note the leaves in the order shown, and then each cluster with the distance at which its two parts are joined."""
    plotter = call.owner
    linkage, leaves = floats(plotter.linkage), np.array(plotter.reordered_ind)
    clusters = np.arange(len(linkage)) + len(leaves)
    nodes = np.concatenate([leaves, clusters])
    parents = {int(part): str(cluster) for cluster, row in zip(clusters, linkage, strict=True) for part in row[:2]}
    keys = (f"({', '.join(map(str, key))})" if isinstance(key, tuple) else key for key in plotter.data.index[leaves])
    columns = {
        "labels": names([*keys, *[None] * len(clusters)]),
        "id": names(nodes),
        "parent": objects(map(parents.get, nodes.tolist())),
        "distance": np.concatenate([np.zeros(len(leaves)), linkage[:, 2]]),
    }
    note_series(call.drawn[:1], [(Series("hierarchy", None, {**columns}), {})], "dendrogram")
