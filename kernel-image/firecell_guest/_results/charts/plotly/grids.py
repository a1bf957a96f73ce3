"""Plotly's heatmaps, contours and surfaces, and its other fields of values: meshes, volumes, vectors and regions."""

import math

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Annotations, Column, Floats, Series, Unreadable, round_off
from firecell_guest._results.charts.plotly import bins
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.labels import or_unread, point_labels, skip_labels
from firecell_guest._results.charts.plotly.scales import Scale
from firecell_guest._results.charts.plotly.styles import add_colors, add_styles, color_label
from firecell_guest._results.charts.plotly.subplots import Subplot
from firecell_guest._results.charts.plotly.values import Array, has_repeats, padded, texts, varies

_MAX_LEVELS = 200
_MAX_CELLS = 4_000_000


def read_grid(trace: Trace, subplot: Subplot) -> list[Series]:
    cells = trace.numbers("z")
    if np.isnan(cells).all():
        skip_labels(trace)
        trace.skip("x", "y")
        return []
    if cells.ndim == 1:
        return [finish_grid(_from_points(cells, subplot.coordinates(trace)), trace, subplot)]
    columns: dict[str, Column] = {"values": cells.T if trace.get("transpose") else cells}
    for name, count in zip("yx", columns["values"].shape, strict=True):
        if trace.get(f"{name}type") == "scaled" and trace.has_array(name):
            raise Unreadable(trace.type)
        columns |= _side(subplot.scales[name], trace, name, count)
    return [finish_grid(columns, trace, subplot)]


def _from_points(cells: Floats, places: dict[str, Column]) -> dict[str, Column]:
    count = min(len(cells), len(places["x"]))
    (across, x), (down, y) = (pd.factorize(one[:count], sort=one.dtype != object) for one in places.values())
    if len(x) * len(y) > max(_MAX_CELLS, count):
        raise Unreadable("heatmap")
    grid, is_placed = np.full((len(y), len(x)), np.nan), (across >= 0) & (down >= 0)
    grid[down[is_placed], across[is_placed]] = cells[:count][is_placed]
    return {"x": x, "y": y, "values": grid}


def _side(scale: Scale, trace: Trace, name: str, count: int) -> dict[str, Column]:
    """Return the middles of a grid's cells along one axis, and their edges if those are given and unequal."""
    places = scale.coordinates(trace, name, count)
    if len(places) < count or (scale.is_categorical and has_repeats(places)):
        raise Unreadable(trace.type)
    if len(places) == count or trace.type != "heatmap" or scale.is_categorical:
        return {name: places[:count]}
    edges = places[: count + 1].astype("M8[us]") if scale.type == "date" else places[: count + 1]
    sizes = np.diff(edges)
    is_even = np.allclose(sizes.astype(float), sizes[0].astype(float), rtol=1e-9, atol=0)
    return {name: edges[:-1] + sizes / 2, **({} if is_even else {f"{name}_edges": edges})}


def finish_grid(columns: dict[str, Column], trace: Trace, subplot: Subplot) -> Series:
    """Make a heatmap or a contour of a grid, and add the text in its cells to the plot."""
    is_contour = trace.type.endswith("contour")
    series = Series("contour" if is_contour else "heatmap", None, columns, {"color_label": color_label(trace, subplot)})
    cells = np.asarray(columns["values"])
    if is_contour:
        series.traits["levels"] = _levels(trace, subplot, cells)
    if trace.peek("texttemplate") and (not is_contour or trace.get("contours.coloring") == "heatmap"):
        with or_unread(subplot.plot, "text"):
            places = {"x": np.tile(columns["x"], len(cells)), "y": np.repeat(columns["y"], cells.shape[1])}
            if trace.peek("transpose") and "text" in trace:
                raise Unreadable("text")
            if (labels := point_labels(trace, subplot, cells.shape, {**places, "z": cells.ravel()})) is not None:
                written = pd.notna(labels)
                at: dict[str, Column] = {name: one[written] for name, one in places.items()}
                subplot.plot.annotations.append(Annotations(list(labels[written]), at))
    skip_labels(trace)
    return series


def _levels(trace: Trace, subplot: Subplot, cells: Floats) -> list[float]:
    start, end, size = (trace.get(f"contours.{name}") for name in ("start", "end", "size"))
    wanted = trace.get("ncontours") or 15
    if trace.get("contours.type") == "constraint":
        if trace.get("contours.operation", "=") != "=":
            subplot.plot.unread.add("shading")
        return [float(level) for level in np.atleast_1d(trace.get("contours.value", 0))]
    if trace.get("autocontour") or start is None or end is None:
        low, high = trace.get("zmin"), trace.get("zmax")
        if trace.get("zauto", low is None or high is None or low >= high) or "coloraxis" in trace:
            low = high = None
        finite = cells[np.isfinite(cells)]
        low, high = finite.min() if low is None else low, finite.max() if high is None else high
        start, end, size = bins.automatic_levels(float(low), float(high), wanted)
    start, end = sorted((start, end))
    size = size or bins.round_size((end - start) / wanted)
    if (count := math.floor((end - start) / size + 1e-6) + 1) > _MAX_LEVELS:
        subplot.plot.unread.add("levels")
    return list(round_off(start + size * np.arange(min(count, _MAX_LEVELS), dtype=float), max(abs(start), abs(end))))


def read_surface(trace: Trace, subplot: Subplot) -> list[Series]:
    heights, scales = trace.numbers("z"), subplot.scales
    if not scales["z"].is_numeric:
        raise Unreadable("surface")
    places: dict[str, Array] = {}
    for name, side in (("x", (1, -1)), ("y", (-1, 1))):
        given = trace.array(name) if trace.has_array(name) else np.arange(heights.shape[name == "x"])
        column = scales[name].column(given.ravel())
        spread = column.reshape(given.shape if given.ndim == 2 else side)[: len(heights), : heights.shape[1]]
        places[name] = np.broadcast_to(spread, heights.shape)
    x, y = places.values()
    skip_labels(trace)
    traits = {"color_label": color_label(trace, subplot)}
    if "surfacecolor" not in trace and (x == x[:1]).all() and (y == y[:, :1]).all():
        return [Series("surface", None, {"x": x[0], "y": y[:, 0], "values": heights}, traits)]
    if "surfacecolor" not in trace and (x == x[:, :1]).all() and (y == y[:1]).all():
        return [Series("surface", None, {"x": x[:, 0], "y": y[0], "values": heights.T}, traits)]
    columns: dict[str, Column] = {"x": x.ravel(), "y": y.ravel(), "z": heights.ravel()}
    # Without colours of its own, a surface is coloured by its height.
    colors = trace.numbers("surfacecolor") if "surfacecolor" in trace else heights
    columns["colors"] = np.broadcast_to(colors, heights.shape).ravel()
    return [Series("mesh", None, columns, traits)]


def read_mesh(trace: Trace, subplot: Subplot) -> list[Series]:
    series = Series("mesh", None, subplot.coordinates(trace))
    trace.skip("i", "j", "k", "vertexcolor", "facecolor")
    skip_labels(trace)
    source = next((name for name in ("intensity", "vertexcolor", "facecolor") if trace.has_array(name)), None)
    if source == "facecolor" or (source == "intensity" and trace.get("intensitymode") == "cell"):
        subplot.plot.unread |= {"face colours"} if varies(trace.array(source)) else set()
        color_label(trace, subplot)
    elif source:
        add_colors(series, trace.array(source)[: series.size], trace, subplot, "")
    else:
        trace.skip("showscale")
    return [series]


def read_volume(trace: Trace, subplot: Subplot) -> list[Series]:
    """Read a field in space, with the levels at which its surfaces are drawn."""
    columns = subplot.coordinates(trace)
    field = columns["colors"] = padded(trace.numbers("value"), len(columns["x"]))
    low, high = trace.get("isomin", np.nanmin(field)), trace.get("isomax", np.nanmax(field))
    count = trace.get("surface.count", 2)
    levels = [(low + high) / 2] if count == 1 else np.linspace(low, high, min(count, _MAX_LEVELS))
    skip_labels(trace)
    traits = {"color_label": color_label(trace, subplot), "levels": list(levels) * trace.get("surface.show", True)}
    return [Series("mesh", None, columns, traits)]


def read_vectors(trace: Trace, subplot: Subplot) -> list[Series]:
    columns = subplot.coordinates(trace)
    columns |= {name: trace.numbers(name) for name in "uvw"[: len(columns)]}
    count = min(map(len, columns.values()))
    series = Series("vector", None, {name: column[:count] for name, column in columns.items()})
    add_styles(series, trace, subplot)
    if "colors" not in series.columns:
        # The colours show the vectors' lengths.
        series.traits["color_label"] = color_label(trace, subplot, "" if trace.type == "cone" else "marker")
    if trace.type == "cone":
        skip_labels(trace)
    return [series]


def read_regions(trace: Trace, subplot: Subplot) -> list[Series]:
    names, colors = texts(trace.array("locations")), trace.numbers("z")
    count = min(len(names), len(colors))
    series = Series("region", None, {"labels": names[:count]})
    skip_labels(trace)
    add_styles(series, trace, subplot)
    # Plotly Express draws each category as a trace in one colour, whose numbers mean nothing.
    if "coloraxis" in trace or trace.get("showscale", True) or varies(colors):
        series.columns["colors"], series.traits["color_label"] = colors[:count], color_label(trace, subplot)
    return [series]
