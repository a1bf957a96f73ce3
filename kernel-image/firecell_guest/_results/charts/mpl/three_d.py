"""The artists of a 3D plot. Each keeps its points in space beside those that it last projected onto the screen."""

from typing import Any

import numpy as np
from matplotlib.patches import Rectangle
from mpl_toolkits.mplot3d import art3d  # type: ignore[import-untyped]

from firecell_guest._results.charts.model import Series, Unreadable, difference, direction, floats, objects
from firecell_guest._results.charts.mpl import fields, notes, shapes, styles
from firecell_guest._results.charts.mpl.marks import Mark, MarkReader, cycled


def read_in_space(reader: MarkReader, pieces: list[Any], origin: notes.Origin | None) -> list[Mark]:
    first = pieces[0]
    if isinstance(origin, notes.Field):
        mark = fields.noted_field(reader, pieces, origin)
        mark.series.traits |= direction(horizontal=False) if origin.type == "bar" else {}
        return [mark]
    if isinstance(first, art3d.Line3D):
        return [_points(reader, "line" if styles.has_line(first) else "scatter", first.get_data_3d())]
    if isinstance(first, art3d.Path3DCollection):
        mark = _points(reader, "scatter", first._offsets3d).color_by(first)
        if len(sizes := first._sizes3d) > 1:
            mark.series.columns["sizes"] = cycled(floats(sizes), mark.series.size)
        return [mark]
    if isinstance(first, art3d.Line3DCollection):
        lines = [floats(line).reshape(-1, 3) for line in first._segments3d]
        points = np.concatenate([np.empty((0, 3)), *lines])
        return [shapes.polylines(reader, first, points, np.array([len(line) for line in lines], dtype=int))]
    if isinstance(origin, notes.Bars):
        return [_flat_bars(reader, pieces)]
    if isinstance(first, art3d.Poly3DCollection) and hasattr(first, "_faces"):
        return [_faces(reader, first)]
    if isinstance(first, art3d.Patch3D):
        return [_points(reader, "line", floats(first._segment3d).T)]
    raise Unreadable("3D shape")


def _points(reader: MarkReader, kind: str, coordinates: Any) -> Mark:
    axes: list[Any] = list(reader.axes._axis_map.values())
    given = np.broadcast_arrays(*(floats(axis.convert_units(one)) for axis, one in zip(axes, coordinates, strict=True)))
    columns = {name: axis.points(one.ravel()) for (name, axis), one in zip(reader.axis.items(), given, strict=True)}
    return Mark(Series(kind, None, columns))


def _flat_bars(reader: MarkReader, bars: list[Rectangle]) -> Mark:
    corners = floats([vars(bar)["_segment3d"][:4] for bar in bars])
    if (corners[:, 0, 2] != corners[:, 1, 2]).any() or (corners[:, 1, :2] != corners[:, 2, :2]).any():
        raise Unreadable("bar")
    x, y = (corners[:, 0, :2] + corners[:, 1, :2]).T / 2
    bases, tips = corners[:, 0, 2], corners[:, 2, 2]
    columns = {"x": reader.x.places(x), "y": reader.y.places(y), "z": difference(tips, bases)}
    series = Series("bar", None, columns | ({"base": bases} if bases.any() else {}), direction(horizontal=False))
    return Mark(series, elements=objects(bars), style=styles.style_of_patches(bars))


def _faces(reader: MarkReader, collection: Any) -> Mark:
    """Read polygons as a mesh of their corners, each with the number of its face."""
    faces = floats(collection._faces)
    is_corner = ~np.broadcast_to(collection._invalid_vertices, faces.shape[:2])
    owners = np.nonzero(is_corner)[0]
    mark = _points(reader, "mesh", faces[is_corner].T)
    mark.series.columns["face"] = owners
    if collection.get_array() is not None:
        mark.series.columns["colors"] = cycled(floats(collection.get_array()), len(faces))[owners]
        mark.mappable = collection
    mark.style = {name: cycled(one, len(faces))[owners] for name, one in styles.style_of(collection).items()}
    return mark
