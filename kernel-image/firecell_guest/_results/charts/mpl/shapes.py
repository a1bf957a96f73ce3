"""What is drawn from bare geometry: patches, spans, arrows, sloping lines, and collections of segments or polygons."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import patches
from matplotlib.collections import Collection, EllipseCollection, EventCollection
from matplotlib.lines import AxLine

from firecell_guest._results.charts.encoding import MAX_SHAPES_IN_CHART
from firecell_guest._results.charts.model import Column, Floats, Series, Shape, Unreadable, floats, round_off
from firecell_guest._results.charts.mpl import geometry, notes, styles
from firecell_guest._results.charts.mpl.axis import AxisReader
from firecell_guest._results.charts.mpl.marks import Mark, MarkReader, cycled


def finished(marks: list[Mark], axes: dict[str, AxisReader]) -> Iterator[Shape]:
    """Yield shapes in the terms of the axes, with their colours where those differ and have no other explanation."""
    colors = [mark.style.get("color", [styles.NO_COLOR])[0] for mark in marks]
    painted = {(mark.series.traits["shape"], color) for mark, color in zip(marks, colors, strict=True)}
    counts = Counter(kind for kind, _ in painted)
    for mark, color in zip(marks, styles.hex_colors(np.array(colors, dtype=int)), strict=True):
        kind, label = mark.series.traits["shape"], mark.series.label
        places = {name: axes[name].spots(floats(at)) for name, at in mark.series.columns.items()}
        is_told = counts[kind] > 1 and (not label or isinstance(mark.pieces[0], Collection))
        yield Shape(kind, label, places, mark.series.traits.get("color"), color if is_told else None)


def shape(kind: str, points: Floats, axes: str = "xyz") -> Mark:
    """Make a shape. Its places stay positions until the series have settled what each axis means."""
    places: dict[str, Column] = {name: one for name, one in zip("xyz", points.T, strict=False) if name in axes}
    return Mark(Series("shape", None, places, {"shape": kind}))


def arrow(patch: Any, ends: Floats) -> Mark:
    """Make the shape of an arrow that is drawn from the first of its ends to the second."""
    style = patch.get_arrowstyle()
    at_start, at_end = getattr(style, "_beginarrow_head", False), getattr(style, "_endarrow_head", True)
    return shape("arrow" if at_start or at_end else "line", ends[::-1] if at_start and not at_end else ends)


def loose_line(reader: MarkReader, line: Any) -> Mark:
    """Read a line that is not given in data coordinates, or one without ends, as far as it is in view."""
    axes, transform = reader.axes, line.get_transform()
    if not isinstance(line, AxLine):
        geometry.require_in_plot(transform, axes, "line")
    if styles.has_line(line):
        return shape("line", geometry.to_data(line.get_xydata(), transform, axes))
    return rug(reader, line.get_xydata(), transform)


def rug(reader: MarkReader, points: Any, transform: Any) -> Mark:
    """Read markers that stand in a row at a fixed height of the plot, or in such a column."""
    name = geometry.data_axes(transform, reader.axes)
    if len(name) != 1 or len(points) < 2 or np.ptp(points[:, "yx".index(name)]):
        raise Unreadable("markers")
    positions = geometry.to_data(points, transform, reader.axes)[:, "xy".index(name)]
    return Mark(Series("rug", None, {name: reader.axis[name].points(positions)}))


def patch_shapes(axes: Any, patch: Any) -> list[Mark]:
    if isinstance(patch, patches.ConnectionPatch):
        return [_connection(axes, patch)]
    if type(patch).__name__ == "BboxPatch" and getattr(patch.bbox, "_transform", None) is axes.transData:
        return [shape("rectangle", np.sort(floats(patch.bbox._bbox.get_points()), axis=0))]
    transform = patch.get_data_transform()
    geometry.require_in_plot(transform, axes, "shape")
    if isinstance(patch, patches.Rectangle) and not patch.angle:
        return [_rectangle(patch, transform, axes)]
    own, state = patch.get_patch_transform(), vars(patch)
    if isinstance(patch, patches.FancyArrow | patches.Arrow):
        tail = floats([state["_x"], state["_y"]])
        return [
            shape(
                "arrow",
                geometry.to_data([tail, round_off(tail + floats([state["_dx"], state["_dy"]]))], transform, axes),
            )
        ]
    if isinstance(patch, patches.FancyArrowPatch):
        ends = state["_posA_posB"] or state["_path_original"].vertices[[0, -1]]
        ends = [(patch.convert_xunits(x), patch.convert_yunits(y)) for x, y in ends]
        return [arrow(patch, geometry.to_data(ends, transform, axes))]
    is_upright = geometry.is_in_data(transform, axes) or transform is axes.transAxes
    is_ellipse = isinstance(patch, patches.Ellipse) and not isinstance(patch, patches.Arc)
    if is_ellipse and is_upright and (patch.width == patch.height or patch.angle % 180 == 0):
        centre = floats([patch.convert_xunits(patch.center[0]), patch.convert_yunits(patch.center[1])])
        return [_ellipse(centre, floats([patch.width, patch.height]), transform, axes)]
    parts = _few(geometry.outlines(patch.get_path()))
    return [_outline(own.transform(part), closed or patch.get_fill(), transform, axes) for part, closed in parts]


def polygons(reader: MarkReader, collection: Any) -> list[Mark]:
    axes, transform = reader.axes, collection.get_transform()
    if isinstance(collection, EllipseCollection):
        found = _ellipses(axes, collection)
    else:
        geometry.require_in_plot(transform, axes, "shape")
        paths = _few(_paths(collection, "shape"))
        found = [[_outline(part, True, transform, axes) for part, _ in geometry.outlines(path)] for path in paths]
    return _styled(reader, collection, found)


def _styled(reader: MarkReader, collection: Any, found: list[list[Mark]]) -> list[Mark]:
    """Give the shapes of each element of a collection that element's style."""
    style = {name: cycled(values, len(found)) for name, values in styles.style_of(collection).items()}
    if styles.varying(style).keys() - {"hex_colors"}:
        reader.unread.add("shape styles")
    values = None if collection.get_array() is None else cycled(floats(collection.get_array()).ravel(), len(found))
    for place, marks in enumerate(found):
        for mark in marks:
            mark.style = {name: one[place : place + 1] for name, one in style.items()}
            if values is not None:
                mark.series.traits["color"], mark.mappable = values[place], collection
    return [mark for marks in found for mark in marks]


def broken_bars(reader: MarkReader, collection: Any) -> Mark:
    corners = floats([path.vertices[[0, 2]] for path in collection.get_paths()])
    (bases, edges), (lengths, widths) = corners[:, 0].T, (corners[:, 1] - corners[:, 0]).T
    origin = notes.Bars(round_off(lengths, np.abs(bases) + np.abs(lengths)), placed_by_edge=False)
    return reader.bars(np.array([edges, widths, bases, lengths]), True, origin, notes.SourceData()).color_by(collection)


def line_collection(reader: MarkReader, collection: Any) -> Mark:
    axes, transform = reader.axes, collection.get_transform()
    geometry.require_in_plot(transform, axes, "line segments")
    lines = [path.vertices for path in _paths(collection, "line segments")]
    if isinstance(collection, EventCollection) and geometry.is_in_data(transform, axes):
        events = floats(collection.get_positions())
        row = np.full(len(events), collection.get_lineoffset(), dtype=float)
        x, y = (events, row) if collection.is_horizontal() else (row, events)
        return Mark(Series("rug", None, {"x": reader.x.points(x), "y": reader.y.points(y)})).color_by(collection)
    points = geometry.to_data(np.concatenate([np.empty((0, 2)), *map(floats, lines)]), transform, axes)
    return polylines(reader, collection, points, np.array([len(line) for line in lines], dtype=int))


def polylines(reader: MarkReader, collection: Any, points: Floats, lengths: Any) -> Mark:
    """Read lines of these lengths as segments if each has two points, and otherwise as one line with gaps."""
    columns: dict[str, Column] = {}
    if np.isin(lengths, (0, 2)).all():
        owners = np.flatnonzero(lengths)
        for (name, axis), positions in zip(reader.axis.items(), points.T, strict=True):
            both = axis.points(positions)
            columns[name], columns[f"{name}2"] = both[::2], both[1::2]
    else:
        owners = np.repeat(np.arange(len(lengths)), lengths + 1)[:-1]
        points = np.insert(points, np.cumsum(lengths)[:-1], np.nan, axis=0)
        columns = {name: axis.points(one) for (name, axis), one in zip(reader.axis.items(), points.T, strict=True)}
    mark = Mark(Series("segments" if "x2" in columns else "line", None, columns))
    style = styles.style_of(collection)
    mark.style = {name: cycled(one, len(lengths))[owners] if len(one) > 1 else one for name, one in style.items()}
    if collection.get_array() is not None:
        columns["colors"], mark.mappable = cycled(floats(collection.get_array()), len(lengths))[owners], collection
    return mark


def _connection(axes: Any, patch: Any) -> Mark:
    ends = (patch.coords1, patch.axesA), (patch.coords2, patch.axesB)
    if not all(system is axes.transData or (system == "data" and owner in (None, axes)) for system, owner in ends):
        raise Unreadable("connecting line")
    return arrow(patch, floats([(axes.convert_xunits(x), axes.convert_yunits(y)) for x, y in (patch.xy1, patch.xy2)]))


def _few(shapes: Any) -> Any:
    if len(shapes) > MAX_SHAPES_IN_CHART:
        raise Unreadable(f"{len(shapes):,} shapes")
    return shapes


def _paths(collection: Any, name: str) -> Any:
    """Return a collection's paths, unless it moves or scales each of them as it draws."""
    if np.any(collection.get_offsets()) or len(collection.get_transforms()):
        raise Unreadable(name)
    return collection.get_paths()


def _ellipses(axes: Any, collection: Any) -> list[list[Mark]]:
    centres = _few(floats(collection.get_offsets()))
    if collection._units != "xy" or not geometry.is_in_data(collection.get_offset_transform(), axes):
        raise Unreadable("shape")
    given = collection.get_widths(), collection.get_heights(), collection.get_angles()
    each = zip(centres, *(cycled(one, len(centres)) for one in given), strict=True)
    drawn = (patches.Ellipse(centre, *size, angle=angle, transform=axes.transData) for centre, *size, angle in each)
    return [patch_shapes(axes, patch) for patch in drawn]


def _rectangle(patch: Any, transform: Any, axes: Any) -> Mark:
    # Rounding takes away the error of adding a width to an edge.
    left, bottom, right, top = (float(f"{side:.14g}") for side in patch._convert_units())
    bounds = floats([(min(left, right), min(bottom, top)), (max(left, right), max(bottom, top))])
    if transform is axes.transData:
        return shape("rectangle", bounds)
    if span := _span(bounds, transform, axes):
        return span
    return _outline(floats([(left, bottom), (right, bottom), (right, top), (left, top)]), True, transform, axes)


def _ellipse(centre: Floats, size: Floats, transform: Any, axes: Any) -> Mark:
    bounds = round_off(floats([centre - size / 2, centre + size / 2]), np.abs(centre) + np.abs(size))
    return shape("ellipse", np.sort(geometry.to_data(bounds, transform, axes), axis=0))


def _outline(given: Floats, is_closed: bool, transform: Any, axes: Any) -> Mark:
    points = geometry.to_data(given, transform, axes)
    if not is_closed:
        return shape("line", points)
    if len(points) > 1 and (points[0] == points[-1]).all():
        points = points[:-1]
    bounds = np.array([points.min(axis=0), points.max(axis=0)])
    steps = np.diff(points, axis=0, append=points[:1])
    on_side = (points[:, None] == bounds).any(axis=1).any(axis=1)
    if not (on_side.all() and (steps == 0).any(axis=1).all() and _fills_its_bounds(points, bounds)):
        return shape("polygon", points)
    return _span(given, transform, axes) or shape("rectangle", bounds)


def _span(corners: Floats, transform: Any, axes: Any) -> Mark | None:
    """Make a span of a rectangle that reaches across the whole plot."""
    if transform is axes.transData:
        return None
    for name, own in (("x", axes.get_xaxis_transform()), ("y", axes.get_yaxis_transform())):
        reach = corners[:, "yx".index(name)].tolist()
        is_across = min(reach) <= 0 and max(reach) >= 1
        if is_across and (transform is own or geometry.data_axes(transform, axes) == name):
            ends = corners if transform is own else geometry.to_data(corners, transform, axes)
            return shape("span", np.sort(ends, axis=0)[:: len(ends) - 1], name)
    return None


def _fills_its_bounds(points: Floats, bounds: Floats) -> bool:
    x, y = (points - bounds[0]).T
    return bool(np.isclose(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2, np.prod(bounds[1] - bounds[0]), atol=0))
