"""Plotly's scatter traces of every projection, as lines, points, areas, polygons or text."""

import itertools

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import (
    Annotations,
    Column,
    Floats,
    Series,
    Shape,
    Unreadable,
    direction,
    floats,
)
from firecell_guest._results.charts.plotly.attributes import Trace
from firecell_guest._results.charts.plotly.labels import or_unread, point_labels, skip_labels
from firecell_guest._results.charts.plotly.styles import add_styles, is_clear
from firecell_guest._results.charts.plotly.subplots import Subplot, axis_ids
from firecell_guest._results.charts.plotly.values import has_repeats, padded, texts

_STEPS = {"hv": "post", "vh": "pre", "hvh": "mid"}
_MOST_POINTS_WITH_MARKERS = 19
_SWAPS = {"x": "y", "y": "x", "x_error": "y_error", "y_error": "x_error"}


def read_scatter(trace: Trace, subplot: Subplot) -> list[Series]:
    places = _places(trace, subplot)
    mode = _visible_mode(trace, subplot, min(map(len, places.values())))
    series = Series("line" if "lines" in mode else "scatter", None, dict(places))
    if "lines" in mode:
        series.traits["step"] = _step(trace, subplot)
    add_errors(series, trace, subplot)
    has_errors = len(series.columns) > len(places)
    if "markers" not in mode:
        trace.skip(*(path for path in trace.under("marker.") if not trace.peek("marker.showscale")))
    if "markers" in mode or "text" in mode or trace.has_array("line.color"):
        is_on_line = trace.has_array("line.color") and not ("markers" in mode and trace.has_array("marker.color"))
        add_styles(series, trace, subplot, "line.color" if is_on_line else "marker.color" * ("markers" in mode))
        if np.array_equal(trace.array("marker.color"), trace.peek("line.color", 0)):
            trace.skip("line.color")
    if "text" in mode:
        with or_unread(subplot.plot, "text"):
            own = {subplot.sources.get(name, "location"): column for name, column in places.items()}
            if subplot.plot.projection == "ternary":
                own = {name: padded(trace.numbers(name), series.size) for name in own if trace.has_array(name)}
            if (labels := point_labels(trace, subplot, (series.size,), {} if mode == {"text"} else own)) is not None:
                series.columns["labels"] = labels
    else:
        skip_labels(trace)

    fill = trace.get("fill", "tonext" if trace.peek("stackgroup") else "none")
    is_filled = fill != "none" and not is_clear(trace.get("fillcolor"))
    if "location" in places:
        return _as_regions(series, "lines" in mode or is_filled)
    if trace.get("stackgroup"):
        if not (mode or is_filled):
            # The layers above it are raised by values that cannot be seen.
            raise Unreadable("stack")
        return [_as_layer(series, trace, subplot, is_filled)]
    trace.skip("groupnorm", "stackgaps")
    if is_filled and fill != "toself":
        return [_as_area(series, trace, subplot)]
    if is_filled:
        is_outline = mode <= {"lines"} and not has_errors and subplot.plot.projection != "polar"
        if is_outline and (band := _band(places)):
            return [band]
        subplot.plot.shapes += _polygons(places, trace.text("name"))
        if is_outline:
            return []
    if mode == {"text"} and series.columns.keys() <= {*places, "labels"} and not trace.peek("name"):
        if "labels" in series.columns:
            written = pd.notna(series.columns["labels"])
            at = {name: column[written] for name, column in places.items()}
            subplot.plot.annotations.append(Annotations(list(series.columns["labels"][written]), at))
        return []
    return [series] if mode or has_errors else []


def _places(trace: Trace, subplot: Subplot) -> dict[str, Column]:
    if trace.has_array("locations"):
        trace.skip("lon", "lat")
        return {"location": texts(trace.array("locations"))}
    if subplot.plot.projection == "ternary":
        return _shares(trace, subplot)
    places = subplot.coordinates(trace)
    if subplot.plot.projection == "polar":
        places["x"] = angles(trace, subplot, places["x"])
    return places


def angles(trace: Trace, subplot: Subplot, given: Column) -> Column:
    """Return a trace's angles in the unit of its subplot. Without any, its points are spread around the circle."""
    if subplot.scales["x"].is_categorical:
        return given
    turn = 2 * np.pi if trace.get("thetaunit") == "radians" else 360
    if not trace.has_array("theta") and "dtheta" not in trace:
        given = trace.get("theta0", 0) + np.arange(len(given)) * turn / len(given)
    return np.degrees(floats(given)) if turn != 360 and subplot.figure.once(angle_unit, subplot) == "degrees" else given


def angle_unit(subplot: Subplot) -> str:
    return "radians" if all(trace.get("thetaunit") == "radians" for trace in subplot.traces) else "degrees"


def _shares(trace: Trace, subplot: Subplot) -> dict[str, Column]:
    """Scale each point of a ternary plot to the plot's sum. One of the three parts may be left to make up the rest."""
    whole = subplot.figure.layout.part(str(subplot.name)).get("sum", 1)
    parts = {name: trace.numbers(own) for name, own in subplot.sources.items() if trace.has_array(own)}
    count = min(map(len, parts.values()))
    total = np.sum([part[:count] for part in parts.values()], axis=0)
    if len(parts) < 3:
        rest, total = (trace.get("sum") or whole) - total, trace.get("sum") or whole
        parts = {name: parts.get(name, rest) for name in "xyz"}
    with np.errstate(all="ignore"):
        return {name: part[:count] * (whole / total) for name, part in parts.items()}


def _visible_mode(trace: Trace, subplot: Subplot, count: int) -> set[str]:
    """Return those of `lines`, `markers` and `text` that can be seen."""
    if subplot.plot.projection in ("geo", "ternary"):
        default = "markers"
    else:
        is_short = count <= _MOST_POINTS_WITH_MARKERS and not trace.peek("stackgroup")
        default = "lines+markers" if is_short or trace.type == "scatter3d" else "lines"
    mode = set(trace.get("mode", default).split("+")) - {"none"}
    if _is_zero(trace, "line.width") or is_line_clear(trace):
        mode.discard("lines")
    if are_markers_hidden(trace) or _is_zero(trace, "marker.size"):
        mode.discard("markers")
    return mode


def is_line_clear(trace: Trace) -> bool:
    # A line and its markers each take the other's colour if they have none.
    return is_clear(trace.peek("line.color", trace.peek("marker.color")))


def are_markers_hidden(trace: Trace) -> bool:
    # Bubbles have an edge by default.
    has_edge = ("marker.line.width" in trace or trace.has_array("marker.size")) and not _is_zero(
        trace, "marker.line.width"
    )
    is_hatched = trace.has_array("marker.pattern.shape") or bool(trace.peek("marker.pattern.shape"))
    is_marked = is_hatched or (has_edge and not is_clear(trace.peek("marker.line.color")))
    is_empty = is_clear(trace.peek("marker.color", trace.peek("line.color")))
    return _is_zero(trace, "marker.opacity") or (is_empty and not is_marked)


def _is_zero(trace: Trace, path: str) -> bool:
    return not trace.has_array(path) and trace.peek(path) == 0


def _step(trace: Trace, subplot: Subplot) -> str | None:
    if trace.get("line.shape") == "vhv":
        subplot.plot.unread.add("steps")
    return _STEPS.get(trace.get("line.shape"))


def add_errors(series: Series, trace: Trace, subplot: Subplot) -> None:
    for name in "xyz":
        if name in series.columns and (paths := trace.under(f"error_{name}.")):
            trace.skip(*paths)
            with or_unread(subplot.plot, "error bars"):
                if (distances := _distances(trace, f"error_{name}.", series.columns[name])) is not None:
                    if name == "z" and not np.array_equal(distances[:, 0], distances[:, 1], equal_nan=True):
                        raise Unreadable("error bars")
                    series.columns[f"{name}_error"] = distances


def _distances(trace: Trace, prefix: str, values: Column) -> Floats | None:
    has_array = f"{prefix}array" in trace
    kind = trace.get(f"{prefix}type", "data" if has_array else "percent")
    if not trace.get(f"{prefix}visible", has_array or f"{prefix}value" in trace or kind == "sqrt"):
        return None
    if values.dtype.kind != "f":
        raise Unreadable("error bars")
    above = prefix + ("array" if kind == "data" else "value")
    below = above if trace.get(f"{prefix}symmetric", f"{above}minus" not in trace) else f"{above}minus"
    if kind == "data":
        return np.column_stack([padded(trace.numbers(side), len(values)) for side in (below, above)])
    sizes = np.abs(floats(values))
    if kind == "sqrt":
        return np.column_stack([np.sqrt(sizes)] * 2)
    unit = sizes / 100 if kind == "percent" else np.ones(len(values))
    return np.column_stack([unit * trace.get(side, 10) for side in (below, above)])


def turned(series: Series, kind: str, is_horizontal: bool) -> Series:
    """Make a series of bars or an area, whose positions are in `x` whichever way it points."""
    columns = {_SWAPS.get(name, name) if is_horizontal else name: one for name, one in series.columns.items()}
    return Series(kind, None, columns, {**series.traits, **direction(is_horizontal)})


def _as_regions(series: Series, is_joined: bool) -> list[Series]:
    if is_joined:
        raise Unreadable("lines between regions")
    columns = {{"location": "labels", "labels": "text"}.get(name, name): one for name, one in series.columns.items()}
    return [Series("region", None, columns, series.traits)]


def _as_layer(series: Series, trace: Trace, subplot: Subplot, is_filled: bool) -> Series:
    stack = subplot.figure.once(_Stack, trace["stackgroup"], subplot)
    across, along = stack.sides
    series.traits["stacked"] = len(stack.layers) > 1
    if stack.norm:
        series.columns[along] = stack.shares(series.columns[across], floats(series.columns[along]))
    return turned(series, "area", across == "y") if is_filled else series


class _Stack:
    """The traces of one `stackgroup`. The first that sets an option sets it for all."""

    def __init__(self, group: str, subplot: Subplot) -> None:
        self.layers = [trace for trace in subplot.traces if trace.peek("stackgroup") == group]
        self.sides = next((trace for trace in self.layers if "orientation" in trace), self.layers[0]).sides
        self.norm, gaps = (
            next(iter([trace[name] for trace in self.layers if name in trace]), "")
            for name in ("groupnorm", "stackgaps")
        )
        if self.norm:
            places = map(subplot.coordinates, self.layers)
            layers = [pd.Series(floats(one[self.sides[1]]), one[self.sides[0]]) for one in places]
            table = pd.concat(layers, axis=1, sort=False) if all(one.index.is_unique for one in layers) else None
            if table is None or (gaps == "interpolate" and table.isna().any(axis=None)):
                raise Unreadable("normalised stack")
            self._totals = table.sum(axis=1).replace(0, 1)

    def shares(self, at: Column, heights: Floats) -> Floats:
        return heights / floats(self._totals.reindex(at)) * (100 if self.norm == "percent" else 1)


def _as_area(series: Series, trace: Trace, subplot: Subplot) -> Series:
    fill = trace["fill"]
    across, along = ("y", "x") if fill.endswith("x") else ("x", "y")
    if fill.startswith("tonext") and (other := _neighbour(trace, subplot, -1)):
        edge = subplot.coordinates(other)
        if fill == "tonext" or not pd.Index(edge[across]).equals(pd.Index(series.columns[across])):
            subplot.plot.unread.add("area")
            return series
        series.columns["y2"] = edge[along]
    elif fill == "tonext":
        subplot.plot.unread.add("area")
        return series
    return turned(series, "area", across == "y")


def _neighbour(trace: Trace, subplot: Subplot, way: int) -> Trace | None:
    """Return the nearest trace before or after this one, among those between which an area can be filled."""
    everything, ids = subplot.figure.traces, [trace.peek(name) for name in ("subplot", "zorder")]
    for place in range(trace.index + way, len(everything) if way > 0 else -1, way):
        other = everything[place]
        is_alike = other.type == trace.type and other.is_drawn and not other.peek("stackgroup")
        if is_alike and axis_ids(other) == axis_ids(trace) and [other.peek("subplot"), other.peek("zorder")] == ids:
            return other
    return None


def is_transparent(trace: Trace, subplot: Subplot) -> bool:
    """Tell whether a trace has no opacity. Plotly ignores that of an area, and of the line that it is filled to."""
    if trace.get("opacity") != 0 or trace.type != "scatter":
        return bool(trace.get("opacity") == 0)
    if trace.peek("fill", "tonext" if trace.peek("stackgroup") else "none") not in ("none", "toself"):
        return False
    following = _neighbour(trace, subplot, 1)
    return not (following and following.peek("fill", "").startswith("tonext"))


def _band(places: dict[str, Column]) -> Series | None:
    """Recognise an outline that runs along one edge of a band and back along the other."""
    x, half = np.asarray(places["x"]), len(places["x"]) // 2
    if "z" in places or half < 3 or not np.array_equal(x[:half], x[half:][::-1]) or has_repeats(x[:half]):
        return None
    if x.dtype != object and not ((x[1:half] > x[: half - 1]).all() or (x[1:half] < x[: half - 1]).all()):
        return None
    columns = {"x": x[:half], "y": places["y"][:half], "y2": places["y"][half:][::-1]}
    return Series("area", None, columns, direction(False))


def _polygons(places: dict[str, Column], label: str | None) -> list[Shape]:
    gaps = np.flatnonzero(pd.isna(places["x"]) | pd.isna(places["y"]))
    runs = itertools.pairwise([-1, *gaps, len(places["x"])])
    return [
        Shape("polygon", label, {name: places[name][start + 1 : end] for name in "xy"})
        for start, end in runs
        if end - start > 1
    ]
