"""Values over a plane: heatmaps, contours, meshes, hexagonal bins and arrows."""

from typing import Any

import numpy as np
from matplotlib.collections import TriMesh
from matplotlib.contour import ContourSet
from matplotlib.image import AxesImage, NonUniformImage, PcolorImage
from matplotlib.quiver import Barbs

from firecell_guest._results.charts.model import Column, Floats, Series, Unreadable, floats, round_off
from firecell_guest._results.charts.mpl import geometry, notes, styles
from firecell_guest._results.charts.mpl.marks import Mark, MarkReader, cycled
from firecell_guest._results.charts.mpl.notes import SourceData


def heatmap(reader: MarkReader, cells: Any, origin: notes.Origin | None, source_data: SourceData) -> Mark:
    if cells.get_array() is None or np.ndim(cells.get_array()) == 3:
        raise Unreadable("image")
    if np.ndim(cells.get_alpha()):
        reader.unread.add("opacity")
    values = floats(cells.get_array())
    edges: tuple[Floats, Floats] | None
    if isinstance(cells, AxesImage):
        edges = _image_edges(cells)
    else:
        corners = floats(cells.get_coordinates())
        is_smooth = getattr(cells, "_shading", None) == "gouraud"
        values = values.reshape(np.subtract(corners.shape[:2], 0 if is_smooth else 1))
        if not (edges := _sides(corners[..., 0], corners[..., 1])):
            points = corners if is_smooth else _between(_between(corners).swapaxes(0, 1)).swapaxes(0, 1)
            return _points(reader, "mesh", {"x": points[..., 0], "y": points[..., 1]}).color_by(cells)
    columns: dict[str, Column] = {"values": values}
    positions = {}
    for name, sides, count in zip("xy", edges, values.shape[::-1], strict=True):
        axis, index = reader.axis[name], getattr(source_data, name)
        centres = sides if len(sides) == count else _between(sides)
        positions[name] = getattr(origin, name) if isinstance(origin, notes.Centres) else centres
        drawn = axis.points(positions[name])
        columns[name] = drawn if index is None else axis.index_values(index, drawn, always_named=True)
        is_uneven = not np.allclose(np.diff(sides), np.diff(sides)[:1], rtol=1e-6, atol=0)
        if len(sides) > count and (is_uneven or isinstance(origin, notes.Drawn)):
            columns[f"{name}_edges"] = axis.measures(sides)
    if values.shape != (len(columns["y"]), len(columns["x"])):
        raise Unreadable("heatmap")
    return Mark(Series("heatmap", None, columns), source_data, centres=positions, mappable=cells)


def noted_field(reader: MarkReader, pieces: list[Any], origin: notes.Field) -> Mark:
    first, kind, columns = pieces[0], origin.type, origin.columns
    if origin.checksum and origin.checksum != geometry.collection_checksum(pieces):
        raise Unreadable(kind)
    if kind == "hexbin":
        return _points(reader, kind, columns).color_by(first)
    if kind not in ("contour", "surface"):
        mark = _points(reader, kind, columns)
    elif origin.colors is not None:
        mark = _points(reader, "mesh", columns)
    elif len(columns) == 3 and (sides := _sides(columns["x"], columns["y"])):
        values = columns["colors" if kind == "contour" else "z"]
        mark = Mark(
            Series(kind, None, {"x": reader.x.points(sides[0]), "y": reader.y.points(sides[1]), "values": values})
        )
    elif len(columns) == 3 and (sides := _sides(columns["x"].T, columns["y"].T)):
        return noted_field(reader, pieces, notes.Field(kind, {name: one.T for name, one in columns.items()}))
    else:
        mark = _points(reader, "mesh", columns)
    if isinstance(first, ContourSet):
        mark.series.traits["levels"] = floats(first.levels).tolist()
        # Its colours tell its levels apart.
        colors = np.unique(styles.packed(first.get_facecolor() if first.filled else first.get_edgecolor()))
        mark.style = {"color": colors} if len(colors) == 1 else {}
    if origin.colors is not None:
        mark.style = {"color": origin.colors}
    mark.mappable = first if getattr(first, "get_array", lambda: None)() is not None else None
    return mark


def triangles(reader: MarkReader, mesh: Any) -> Mark:
    if isinstance(mesh, TriMesh):
        points = vars(mesh)["_triangulation"]
        return _points(reader, "mesh", {"x": points.x, "y": points.y}).color_by(mesh)
    x, y = np.mean([path.vertices[:3] for path in mesh.get_paths()], axis=1).T
    return _points(reader, "mesh", {"x": x, "y": y}).color_by(mesh)


def arrows(reader: MarkReader, field: Any) -> Mark:
    if not geometry.is_in_data(field.get_offset_transform(), reader.axes):
        raise Unreadable("quiver")
    x, y = floats(field.get_offsets()).T
    u, v = (field.u, field.v) if isinstance(field, Barbs) else (field.U, field.V)
    if isinstance(field, Barbs):
        # Its offsets leave out the masked barbs.
        is_drawn = np.isfinite(floats(field.x) + floats(field.y) + floats(u) + floats(v))
        u, v = (np.broadcast_to(floats(one), is_drawn.shape)[is_drawn] for one in (u, v))
    else:
        u, v = (np.where(field.Umask, np.nan, cycled(floats(one), len(x))) for one in (u, v))
    if len(u) != len(x):
        raise Unreadable("quiver")
    columns = {"x": x, "y": y, "u": u, "v": v}
    if not isinstance(angles := getattr(field, "angles", ""), str):
        columns["angle"] = cycled(floats(angles).ravel(), len(x))
    return _points(reader, "vector", columns).color_by(field)


def _points(reader: MarkReader, kind: str, columns: dict[str, Floats]) -> Mark:
    flat = {name: np.ravel(values) for name, values in columns.items()}
    placed = {name: axis.points(flat[name]) for name, axis in reader.axis.items() if name in flat}
    return Mark(Series(kind, None, {**flat, **placed}))


def _sides(x: Floats, y: Floats) -> tuple[Floats, Floats] | None:
    """Return the positions of a grid's columns and rows, if those are straight."""
    return (x[0], y[:, 0]) if x.ndim == 2 and (x == x[0]).all() and (y[:, 0] == y.T).all() else None


def _image_edges(image: Any) -> tuple[Floats, Floats]:
    if isinstance(image, NonUniformImage | PcolorImage):
        return floats(vars(image)["_Ax"]), floats(vars(image)["_Ay"])
    height, width = np.shape(image.get_array())
    left, right, bottom, top = image.get_extent()
    first, last = (top, bottom) if image.origin == "upper" else (bottom, top)
    return np.linspace(left, right, width + 1), np.linspace(first, last, height + 1)


def _between(edges: Floats) -> Floats:
    return round_off((edges[1:] + edges[:-1]) / 2, np.abs(edges[1:]) + np.abs(edges[:-1]))
