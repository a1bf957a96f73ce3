"""Where an artist is: its vertices, and what they are in the coordinates of a plot's data."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.collections import Collection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D, CompositeGenericTransform, ScaledTranslation

from firecell_guest._results.charts.model import Floats, Unreadable, floats, round_off

_STEPS_ALONG_CURVE = np.linspace(0, 1, 9)[1:]


def vertices(artist: Any) -> Floats:
    """Return the points that define a line, a patch or a collection, before its transform."""
    if isinstance(artist, Line2D):
        return np.asarray(artist.get_xydata(), dtype=float)
    if isinstance(artist, Rectangle):
        return floats(artist.get_bbox().get_points())
    paths = artist.get_paths() if isinstance(artist, Collection) else [artist.get_path()]
    return np.concatenate([np.empty((0, 2)), *(path.vertices for path in paths)])


def checksum(artists: Iterable[Any], axes: str) -> int:
    """Sum up where the artists are along the named axes, so that a later move can be noticed."""
    columns = ["xy".index(name) for name in axes]
    return sum(zlib.crc32(vertices(artist)[:, columns].tobytes()) for artist in artists)


def collection_checksum(collections: list[Any]) -> int:
    """Sum up the offsets of flat collections, or the faces, lines and mapped values of those in 3D."""
    is_solid = bool(collections) and hasattr(collections[0], "do_3d_projection")
    names = ("_faces", "_vec", "_segments3d", "_A") if is_solid else ("_offsets",)
    parts = (vars(one)[name] for one in collections for name in names if vars(one).get(name) is not None)
    rows = (row for part in parts for row in (part if isinstance(part, list) else [part]))
    return 1 + sum(zlib.crc32(np.asarray(row).tobytes()) for row in rows)


def has_own_scale(axes: Any) -> bool:
    """Tell whether converting between data and pixels would call the user's functions."""
    return any(axis.get_scale().startswith("function") for axis in axes._axis_map.values())


def data_axes(transform: Any, axes: Any) -> str:
    """Return the names of the axes along which a transform places things by their data."""
    transform = _without_nudge(transform)
    if transform is axes.transData:
        return "xy"
    if axes.name in ("rectilinear", "polar"):
        for name, own in (("x", axes.get_xaxis_transform()), ("y", axes.get_yaxis_transform())):
            if transform is own:
                return name
    parts = (transform._x, transform._y) if hasattr(transform, "_x") else (transform, transform)
    return "".join(name for name, part in zip("xy", parts, strict=True) if _ends_in(part, axes.transData))


def is_in_data(transform: Any, axes: Any) -> bool:
    """Tell whether the numbers that go into a transform are the data as they are."""
    transform = _without_nudge(transform)
    return bool(transform is axes.transData or transform == axes.transData)


def to_data(points: Any, transform: Any, axes: Any) -> Floats:
    """Convert points to the data coordinates at which they are seen."""
    transform, points = _without_nudge(transform), floats(points).reshape(-1, 2)
    if is_in_data(transform, axes):
        return floats(points)
    if transform.contains_branch(axes.transData):
        moved = (transform - axes.transData).transform(points)
    elif hasattr(transform, "_x") and axes.transData.is_separable:
        parts = enumerate((transform._x, transform._y))
        return floats(np.column_stack([to_data(points, part, axes)[:, column] for column, part in parts]))
    elif has_own_scale(axes):
        raise Unreadable("shape")
    else:
        moved = axes.transData.inverted().transform(transform.transform(points))
    # The way through pixels leaves an error in proportion to the limits.
    magnitude = np.maximum(np.abs(moved), np.abs(axes.viewLim.get_points()).max(axis=0))
    return round_off(moved, 100 * (magnitude if axes.transData.is_affine else moved))


def require_in_plot(transform: Any, axes: Any, name: str) -> None:
    """Refuse what is placed in pixels or on the page, and so has no fixed place among the data."""
    if not (data_axes(transform, axes) or _ends_in(transform, axes.transAxes)):
        raise Unreadable(name)


def outlines(path: Any) -> list[tuple[Floats, bool]]:
    """Return the vertices of each connected part of a path, and whether it is closed. Curves are sampled."""
    points, codes = floats(path.vertices), path.codes
    if codes is None or not len(points):
        return [(points, False)] if len(points) else []
    starts = np.union1d(np.flatnonzero(codes == Path.MOVETO), [0])[1:]
    found = []
    for part, part_codes in zip(np.split(points, starts), np.split(codes, starts), strict=True):
        if is_closed := part_codes[-1] == Path.CLOSEPOLY:
            part, part_codes = part[:-1], part_codes[:-1]
        if np.isin(part_codes, (Path.CURVE3, Path.CURVE4)).any():
            segments: Any = Path(part, part_codes).iter_bezier(simplify=False)
            curves = (curve for curve, _ in segments)
            part = np.concatenate([one(_STEPS_ALONG_CURVE) if one.degree > 1 else one([1]) for one in curves])
        found.append((part, bool(is_closed)))
    return found


def _ends_in(transform: Any, last: Any) -> bool:
    return bool(_without_nudge(transform).contains_branch(last))


def _without_nudge(transform: Any) -> Any:
    """Leave out a last shift by some points, which only keeps things from overlapping."""
    while isinstance(transform, CompositeGenericTransform):
        first, last = vars(transform)["_a"], vars(transform)["_b"]
        is_shift = type(last) is Affine2D and (last.get_matrix()[:2, :2] == np.eye(2)).all()
        if not (is_shift or isinstance(last, ScaledTranslation)) or first.depth < 2:
            break
        transform = first
    return transform
