"""Notes on the matplotlib calls that keep only what they computed from a field: contours, surfaces and the like."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.contour import ContourSet, QuadContourSet
from matplotlib.tri import Triangulation, TriContourSet
from mpl_toolkits.mplot3d import Axes3D  # type: ignore[import-untyped]

from firecell_guest._results.charts.model import floats
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.notes import ORIGINS, PlotCall, mark, watch
from firecell_guest._results.charts.mpl.styles import packed


def install() -> None:
    watch(QuadContourSet, "_contour_args", "contour", _note_contours)
    watch(TriContourSet, "_contour_args", "contour", _note_triangle_contours)
    watch(Axes, "hexbin", "hexbin", _note_hexagons)
    watch(Axes, "hist2d", "heatmap", lambda call: mark(call.drawn, notes.Drawn("hist2d")))
    watch(Axes, "streamplot", "streamplot", _note_streams)
    watch(Axes, "tripcolor", "mesh", lambda call: mark(call.drawn, notes.Drawn("tripcolor")))
    watch(Axes3D, "bar3d", "bar", _note_cuboids)
    watch(Axes3D, "plot_surface", "surface", _note_surface)
    watch(Axes3D, "plot_wireframe", "surface", _note_surface)
    watch(Axes3D, "plot_trisurf", "surface", _note_triangles)
    watch(Axes3D, "quiver", "quiver", _note_arrows)
    watch(Axes3D, "voxels", "voxels")
    for method in ("contour", "contourf", "tricontour", "tricontourf"):
        watch(Axes3D, method, "contour", _note_contours_in_space)
    for method in ("contour", "contourf", "quiver"):
        setattr(Axes3D, f"{method}3D", getattr(Axes3D, method))


def _field(kind: str, **columns: Any) -> notes.Field:
    arrays = np.broadcast_arrays(*map(floats, columns.values()))
    return notes.Field(kind, dict(zip(columns, arrays, strict=True)))


def _note_contours(call: PlotCall) -> None:
    x, y, values = call.result
    ORIGINS[call.owner] = _field("contour", x=x, y=y, colors=values)


def _note_triangle_contours(call: PlotCall) -> None:
    triangles, values = call.result
    used = np.unique(triangles.get_masked_triangles())
    ORIGINS[call.owner] = _field("contour", x=triangles.x[used], y=triangles.y[used], colors=values[used])


def _note_contours_in_space(call: PlotCall) -> None:
    """Turn the field back, since contours across x or y are computed with the axes exchanged."""
    flat, order = ORIGINS.get(call.result), {"x": "yzx", "y": "zxy", "z": "xyz"}[call.value("zdir", "z")]
    if isinstance(flat, notes.Field) and isinstance(call.result, ContourSet):
        if order != "xyz":
            turned = dict(zip(order, flat.columns.values(), strict=True))
            flat.columns = {name: turned[name] for name in "xyz"} | {"colors": flat.columns["colors"]}
        mark(call.drawn, flat if call.result.axes else notes.Unread("contour"))


def _note_hexagons(call: PlotCall) -> None:
    # With a number or a list of `bins`, the colours stand for ranks.
    is_counted = call.value("bins") is None or isinstance(call.value("bins"), str)
    x, y = floats(call.result.get_offsets()).T
    x, y = (10**one if call.value(f"{name}scale") == "log" else one for name, one in (("x", x), ("y", y)))
    ORIGINS[call.result] = _field("hexbin", x=x, y=y) if is_counted else notes.Unread("hexbin")


def _note_streams(call: PlotCall) -> None:
    x, y = floats(call.value("x")), floats(call.value("y"))
    styles = {"colors": call.value("color"), "line_width": call.value("linewidth")}
    mapped = {name: values for name, values in styles.items() if np.ndim(values) == 2}
    field = _field("vector", x=x, y=y if y.ndim == 2 else y[:, None], u=call.value("u"), v=call.value("v"), **mapped)
    mark(call.drawn, field)


def _note_cuboids(call: PlotCall) -> None:
    x, y, z, width, depth, height = (floats(call.value(name)) for name in ("x", "y", "z", "dx", "dy", "dz"))
    sizes = {name: one for name, one in (("widths", width), ("depth", depth)) if np.ptp(one)}
    mark(call.drawn, _field("bar", x=np.atleast_1d(x), y=y, z=height, **({"base": z} if z.any() else {}), **sizes))
    # The faces keep only their shaded colours.
    if (colors := call.value("color")) is not None:
        notes.source_data_of(call.result).colors = packed(to_rgba_array(colors))


def _note_surface(call: PlotCall) -> None:
    surface = _field("surface", x=call.value("X"), y=call.value("Y"), z=call.value("Z"))
    mark(call.drawn, surface if call.value("facecolors") is None else notes.Field("painted surface", surface.columns))


def _note_triangles(call: PlotCall) -> None:
    options = {name: call.given[name] for name in ("triangles", "mask") if name in call.given}
    if isinstance(call.arguments[1], Triangulation) or options or len(call.arguments) > 4:
        triangles, rest, _ = Triangulation.get_from_args_and_kwargs(*call.arguments[1:], **options)
        x, y, used = triangles.x, triangles.y, np.unique(triangles.get_masked_triangles())
    else:
        (x, y), rest = call.arguments[1:3], call.arguments[3:]
        used = np.arange(len(x))
    z = call.given["Z"] if "Z" in call.given else rest[0]
    mark(call.drawn, _field("surface", x=floats(x)[used], y=floats(y)[used], z=floats(z)[used]))


def _note_arrows(call: PlotCall) -> None:
    mark(call.drawn, _field("vector", **{name.lower(): np.ma.atleast_1d(call.value(name)) for name in "XYZUVW"}))
