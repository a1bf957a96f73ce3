"""Notes on the matplotlib calls that keep only what they computed from a field: contours, surfaces and the like."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.contour import ContourSet, QuadContourSet
from matplotlib.tri import Triangulation, TriContourSet
from mpl_toolkits.mplot3d import Axes3D  # type: ignore[import-untyped]

from firecell_guest._results.charts.model import floats
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.geometry import collection_checksum
from firecell_guest._results.charts.mpl.notes import ORIGINS, PlotCall, mark, watch
from firecell_guest._results.charts.mpl.styles import NO_COLOR, packed, style_of, varying
from firecell_guest._results.charts.watching import wrap

_SIDES = 6


def install() -> None:
    watch(QuadContourSet, "_contour_args", "contour", _note_contours)
    watch(QuadContourSet, "_process_args", "contour", _note_reused_contours)
    watch(TriContourSet, "_contour_args", "contour", _note_triangle_contours)
    watch(ContourSet, "set_paths", "contour", lambda call: mark([call.owner], notes.Unread("contour")))
    wrap(ContourSet, "draw", _draw_contours)
    watch(Axes, "hexbin", "hexbin", _note_hexagons)
    watch(Axes, "hist2d", "heatmap", lambda call: mark(call.drawn, notes.Drawn("hist2d")))
    watch(Axes, "streamplot", "streamplot", _note_streams)
    watch(Axes, "tripcolor", "mesh", lambda call: mark(call.drawn, notes.Drawn("tripcolor")))
    watch(Axes3D, "bar3d", "bar", _note_cuboids)
    watch(Axes3D, "plot_surface", "surface", _note_surface)
    watch(Axes3D, "plot_wireframe", "surface", _note_surface)
    watch(Axes3D, "plot_trisurf", "surface", _note_triangles)
    watch(Axes3D, "quiver", "quiver", _note_arrows)
    watch(Axes3D, "voxels", "voxels", _note_voxels)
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


def _draw_contours(draw: Callable[..., None], contours: ContourSet, /, *arguments: Any, **options: Any) -> None:
    """Keep the note on hatched contours, whose paths matplotlib replaces with each in turn as it draws."""
    origin = ORIGINS.get(contours)
    draw(contours, *arguments, **options)
    if origin:
        ORIGINS[contours] = origin


def _note_reused_contours(call: PlotCall) -> None:
    if isinstance(earlier := call.arguments[1], ContourSet) and isinstance(field := ORIGINS.get(earlier), notes.Field):
        ORIGINS[call.owner] = replace(field)


def _note_triangle_contours(call: PlotCall) -> None:
    triangles, values = call.result
    used = np.unique(triangles.get_masked_triangles())
    ORIGINS[call.owner] = _field("contour", x=triangles.x[used], y=triangles.y[used], colors=values[used])


def _note_contours_in_space(call: PlotCall) -> None:
    """Turn the field back, since contours across x or y are computed with the axes exchanged."""
    flat, across = ORIGINS.get(call.result), call.value("zdir", "z")
    if isinstance(flat, notes.Field) and across != "z":
        turned = dict(zip({"x": "yzx", "y": "zxy"}[across], flat.columns.values(), strict=True))
        flat.columns = {name: turned[name] for name in "xyz"} | {"colors": flat.columns["colors"]}


def _note_hexagons(call: PlotCall) -> None:
    # With a number or a list of `bins`, the colours stand for ranks.
    is_counted = call.value("bins") is None or isinstance(call.value("bins"), str)
    x, y = floats(call.result.get_offsets()).T
    x, y = (10**one if call.value(f"{name}scale") == "log" else one for name, one in (("x", x), ("y", y)))
    hexagons = replace(_field("hexbin", x=x, y=y), checksum=collection_checksum([call.result]))
    ORIGINS[call.result] = hexagons if is_counted else notes.Unread("hexbin")


def _note_streams(call: PlotCall) -> None:
    x, y = floats(call.value("x")), floats(call.value("y"))
    styles = {"colors": call.value("color"), "line_width": call.value("linewidth")}
    mapped = {name: values for name, values in styles.items() if np.ndim(values) == 2}
    field = _field("vector", x=x, y=y if y.ndim == 2 else y[:, None], u=call.value("u"), v=call.value("v"), **mapped)
    mark(call.drawn, field)


def _note_cuboids(call: PlotCall) -> None:
    x, y, z, width, depth, height = (floats(call.value(name)) for name in ("x", "y", "z", "dx", "dy", "dz"))
    sizes = {name: one for name, one in (("widths", width), ("depth", depth)) if np.ptp(one)}
    bars = _field("bar", x=np.atleast_1d(x), y=y, z=height, **({"base": z} if z.any() else {}), **sizes)
    # The faces keep only their shaded colours. Six colours are for the six sides of each bar.
    if (given := call.value("color")) is not None and len(colors := packed(to_rgba_array(given))) in (
        1,
        len(bars.columns["x"]),
    ):
        bars.colors = colors
    if given is None or bars.colors is not None or len(colors) == _SIDES:
        _mark_solids(call, bars)


def _note_voxels(call: PlotCall) -> None:
    *corners, filled = (*call.arguments[1:], *([call.given["filled"]] if "filled" in call.given else []))
    cells = np.argwhere(filled)
    sides = list(itertools.product((0, 1), repeat=3))
    grids = np.broadcast_arrays(*corners) if corners else np.indices(np.add(filled.shape, 1))
    x, y, z = (np.mean([grid[tuple((cells + side).T)] for side in sides], axis=0) for grid in grids)
    voxels = _field("scatter", x=x, y=y, z=z)
    if (colors := call.value("facecolors")) is not None and np.ndim(colors) >= 3:
        voxels.colors = packed(to_rgba_array(np.asarray(colors)[tuple(cells.T)]))
    _mark_solids(call, voxels)


def _note_surface(call: PlotCall) -> None:
    surface = _field("surface", x=call.value("X"), y=call.value("Y"), z=call.value("Z"))
    if (given := call.value("facecolors")) is not None:
        # Each face takes the colour at its first corner, so the last row and column may have none.
        colors = np.full(surface.columns["z"].shape, NO_COLOR)
        rows, columns = len(colors), len(colors[0])
        given = np.array([row[:columns] for row in given[:rows]])
        height, width = len(given), len(given[0])
        colors[:height, :width] = packed(to_rgba_array(given.reshape(-1, *given.shape[2:]))).reshape(height, width)
        surface.colors = colors.ravel()
    _mark_solids(call, surface)


def _mark_solids(call: PlotCall, field: notes.Field) -> None:
    field.checksum = collection_checksum(call.drawn)
    mark(call.drawn, field)


def _note_triangles(call: PlotCall) -> None:
    options = {name: call.given[name] for name in ("triangles", "mask") if name in call.given}
    if isinstance(call.arguments[1], Triangulation) or options or len(call.arguments) > 4:
        triangles, rest, _ = Triangulation.get_from_args_and_kwargs(*call.arguments[1:], **options)
        x, y, used = triangles.x, triangles.y, np.unique(triangles.get_masked_triangles())
    else:
        (x, y), rest = call.arguments[1:3], call.arguments[3:]
        used = np.arange(len(x))
    z = call.given["Z"] if "Z" in call.given else rest[0]
    _mark_solids(call, _field("surface", x=floats(x)[used], y=floats(y)[used], z=floats(z)[used]))


def _note_arrows(call: PlotCall) -> None:
    arrows = _field("vector", **{name.lower(): np.ma.atleast_1d(call.value(name)) for name in "XYZUVW"})
    # Arrows in several colours are left to be read as the lines that draw them.
    if call.result.get_array() is None and "hex_colors" not in varying(style_of(call.result)):
        _mark_solids(call, arrows)
