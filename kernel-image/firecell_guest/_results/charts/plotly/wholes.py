"""The Plotly traces that divide up a whole: pies, funnel areas, hierarchies and Sankey diagrams."""

from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Column, Floats, Series, Unreadable, direction, objects
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.labels import or_unread, point_labels, skip_labels
from firecell_guest._results.charts.plotly.styles import add_styles, color_label, hex_colors
from firecell_guest._results.charts.plotly.subplots import Subplot
from firecell_guest._results.charts.plotly.values import Array, has_repeats, padded, spelled, texts, varies

_NO_PARENT = -1


def read_pie(trace: Trace, subplot: Subplot) -> list[Series]:
    count = min((len(trace.array(name)) for name in ("labels", "values") if trace.has_array(name)), default=0)
    amounts = trace.numbers("values")[:count] if trace.has_array("values") else np.ones(count)
    numbered = trace.get("label0", 0) + trace.get("dlabel", 1) * np.arange(count)
    names = texts(trace.array("labels")[:count] if trace.has_array("labels") else numbered)
    if not all(names):
        names = objects(str(place) if name == "" else name or "null" for place, name in enumerate(names))
    listed = np.flatnonzero(np.isfinite(amounts))
    codes, labels = pd.factorize(names[listed])
    sums = np.bincount(codes, amounts[listed])
    is_hidden = np.isin(labels, texts(subplot.figure.layout.array("hiddenlabels")))
    subplot.plot.unread |= {"hidden series"} if is_hidden.any() else set()
    # A negative slice is not drawn, but it takes from the whole.
    total, kept = sums[~is_hidden].sum(), ~is_hidden & (sums >= 0)
    if not total > 0 or not kept.any():
        skip_labels(trace)
        subplot.plot.unread |= {trace.type} if (sums[kept] > 0).any() else set()
        return []
    if trace.type == "pie":
        series = Series("pie", None, {"labels": labels[kept], "fractions": sums[kept] / total, "values": sums[kept]})
    else:
        series = Series("bar", None, {"x": labels[kept], "y": sums[kept]}, direction(True))
    rows = listed[np.unique(codes, return_index=True)[1]][kept]
    add_styles(series, trace, subplot, "marker.colors", rows)
    if "hex_colors" in series.columns and not has_repeats(series.columns["hex_colors"]):
        # Colours that only tell the slices apart say no more than their labels.
        del series.columns["hex_colors"]
    slices = np.zeros(count)
    slices[listed] = sums[codes]
    _add_text(series, trace, subplot, {"label": names, "value": slices}, rows)
    return [series]


def _add_text(series: Series, trace: Trace, subplot: Subplot, own: dict[str, Column], rows: Any) -> None:
    is_shown = trace.peek("texttemplate") is not None or "text" in trace.get(
        "textinfo", "text" * trace.has_array("text")
    )
    if is_shown and (trace.has_array("textposition") or trace.get("textposition") != "none"):
        with or_unread(subplot.plot, "text"):
            if (labels := point_labels(trace, subplot, (len(own["label"]),), own, False)) is not None:
                series.columns["text"] = padded(labels, len(labels) + 1)[rows]
    skip_labels(trace)


def read_hierarchy(trace: Trace, subplot: Subplot) -> list[Series]:
    """Read a sunburst, treemap or icicle. A node's value is the size at which it is drawn, with all below it."""
    key = "ids" if trace.has_array("ids") else "labels"
    count = min(len(trace.array(name)) for name in (key, "parents", *["values"] * trace.has_array("values")))
    ids, parents = ([spelled(one) or None for one in trace.array(name)[:count]] for name in (key, "parents"))
    names = texts(padded(trace.array("labels"), count))
    amounts = trace.numbers("values")[:count] if trace.has_array("values") else np.zeros(count)
    rows = [place for place in np.flatnonzero(amounts >= 0).tolist() if ids[place]]
    ids, parents, labels = [ids[row] for row in rows], [parents[row] for row in rows], list(names[rows])
    own = amounts[rows]
    if rows and all(parents):
        # The one parent that is not listed is the root.
        (root,) = set(parents) - set(ids)
        ids, parents, labels, rows = [root, *ids], [None, *parents], [root, *labels], [-1, *rows]
        own = np.append(np.nan, own)
    sizes = _sizes(trace, _parent_places(ids, parents), own)
    series = Series("hierarchy", None, {"labels": objects(labels), "values": sizes})
    series.columns |= {"id": objects(ids), "parent": objects(parents)}
    add_styles(series, trace, subplot, "marker.colors", np.array(rows, dtype=int))
    if "colors" not in series.columns:
        # With a scale but no colours of its own, it is coloured by its values.
        series.traits["color_label"] = color_label(trace, subplot, "marker")
    _add_text(series, trace, subplot, {"label": names, **({"value": amounts} if "values" in trace else {})}, rows)
    return [series]


def _parent_places(ids: list[str | None], parents: list[str | None]) -> list[int]:
    places = {name: place for place, name in enumerate(ids)}
    repeated = {name for place, name in enumerate(ids) if places[name] != place}
    if not repeated.isdisjoint(parents):
        raise Unreadable("hierarchy")
    return [places[parent] if parent else _NO_PARENT for parent in parents]


def _sizes(trace: Trace, parents: list[int], own: Floats) -> Floats:
    children: dict[int, list[int]] = {}
    for place, parent in enumerate(parents):
        children.setdefault(parent, []).append(place)
    downwards = list(children.get(_NO_PARENT, []))
    for place in downwards:
        downwards += children.get(place, [])
    if len(downwards) < len(parents):
        raise Unreadable("hierarchy")
    counted, is_total = trace.get("count", "leaves"), trace.get("branchvalues") == "total" and "values" in trace
    if "values" not in trace:
        own = np.array([("branches" if place in children else "leaves") in counted for place in range(len(own))], float)
    sizes = own.tolist()
    for place in reversed(downwards):
        below = sum(sizes[child] for child in children.get(place, []))
        if sizes[place] != sizes[place]:
            sizes[place] = below
        elif not is_total:
            sizes[place] += below
        elif sizes[place] < below * (1 - 1e-6):
            # Plotly draws nothing at all.
            raise Unreadable("hierarchy")
    return np.array(sizes, dtype=float)


def read_sankey(trace: Trace, subplot: Subplot) -> list[Series]:
    amounts = trace.numbers("link.value")
    ends = {name: padded(trace.numbers(f"link.{name}"), len(amounts)) for name in ("source", "target")}
    rows = np.flatnonzero((amounts > 0) & np.all([(end >= 0) & (end % 1 == 0) for end in ends.values()], axis=0))
    nodes = {name: end[rows].astype(int) for name, end in ends.items()}
    series = Series("flow", None, {"values": amounts[rows]})
    trace.skip("link.label", "node.x", "node.y", "valuesuffix")
    used = np.union1d(*nodes.values())
    labels, colors = _of_nodes(texts(trace.array("node.label")), used), _of_nodes(trace.array("node.color"), used)
    names = objects(label or str(node) for node, label in zip(used, labels, strict=True))
    for name, end in nodes.items():
        places = np.searchsorted(used, end)
        series.columns[name] = names[places]
        if has_repeats(names):
            series.columns[f"{name}_id"] = end
        if varies(colors):
            series.columns[f"{name}_color"] = hex_colors(colors)[places]
    add_styles(series, trace, subplot, "link.color", rows)
    return [series]


def _of_nodes(given: Array, nodes: Array) -> Array:
    return objects(given[node] if node < len(given) else None for node in nodes)
