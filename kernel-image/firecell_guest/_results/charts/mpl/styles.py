"""How an artist looks: whether it can be seen, and the colour, marker and dashes of each of its elements."""

import functools
import zlib
from typing import Any

import numpy as np
import numpy.typing as npt
from matplotlib.collections import Collection, PathCollection, QuadMesh, TriMesh
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.patches import Patch, Rectangle
from matplotlib.text import Annotation, Text

from firecell_guest._results.charts.model import Column, floats, objects

# By property, one value for each element or one for all. A colour is 0xrrggbb, or NO_COLOR.
Style = dict[str, npt.NDArray[Any]]
NO_COLOR = -1
# What the eye compares between a series and a key in a legend.
LOOK = ("color", "hatch", "shape", "line_style", "opacity")


def is_shown(artist: Any) -> bool:
    if not artist.get_visible():
        return False
    if isinstance(artist, Annotation) and artist.arrow_patch is not None and is_shown(artist.arrow_patch):
        return True
    if isinstance(artist, Text):
        return has_text(artist)
    if isinstance(artist, Patch):
        return bool(to_rgba(artist.get_facecolor())[3] or artist.get_hatch() or _has_edge(artist))
    alpha = artist.get_alpha()
    if alpha is not None and not np.any(alpha):
        return False
    if isinstance(artist, Line2D):
        return has_line(artist) or _has_markers(artist)
    if isinstance(artist, PathCollection) and len(sizes := artist.get_sizes()) and not sizes.any():
        return False
    if isinstance(artist, Collection) and artist.get_array() is None and not artist.get_hatch():
        return any(rows[:, 3].any() for rows in _collection_colors(artist))
    return True


def is_stand_in(artist: Any) -> bool:
    """Tell whether an artist is empty, as those are that seaborn adds to have something to put in a legend."""
    if isinstance(artist, Rectangle):
        return artist.get_width() == artist.get_height() == 0
    return isinstance(artist, Line2D) and not np.size(artist.get_xdata())


def is_flat(artist: Any) -> bool:
    """Tell whether an artist is a rectangle that has no area, and no edge to be seen by."""
    if not isinstance(artist, Rectangle) or (artist.get_width() and artist.get_height()):
        return False
    return not _has_edge(artist) or to_rgba(artist.get_edgecolor())[:3] == (1, 1, 1)


def has_text(text: Any) -> bool:
    return bool(text.get_visible() and text.get_text().strip() and to_rgba(text.get_color(), text.get_alpha())[3])


def shown_text(text: Any) -> str | None:
    return text.get_text() if text is not None and has_text(text) else None


def has_line(line: Any) -> bool:
    return bool(line.get_linestyle() != "None" and line.get_linewidth() > 0 and to_rgba(line.get_color())[3])


def style_of(artist: Any) -> Style:
    """Return the style of a line, a patch or a collection. Colours that come from a colour map are left out."""
    if isinstance(artist, Patch):
        edge = artist.get_edgecolor() if _has_edge(artist) else (0, 0, 0, 0)
        dashes = _dashes(vars(artist)["_unscaled_dash_pattern"])
        return _patch_style(artist.get_facecolor(), edge, artist.get_hatch() or "", artist.get_linewidth(), dashes)
    if isinstance(artist, Line2D):
        return _line_style(artist)
    if not isinstance(artist, Collection) or isinstance(artist, QuadMesh | TriMesh):
        return {}
    faces, edges = _collection_colors(artist)
    widths = _flat(getattr(artist, "_linewidths3d", artist.get_linewidth()))
    style = {"line_width": widths, "hatch": objects([artist.get_hatch() or ""])}
    if artist.get_array() is None:
        style |= _paint(faces, edges)
    else:
        style |= {"opacity": _flat(artist.get_alpha())} if isinstance(artist.get_alpha(), np.ndarray) else {}
        style |= {"edge_color": packed(edges)} if np.ndim(vars(artist)["_original_edgecolor"]) else {}
    if isinstance(artist, PathCollection):
        paths = artist.get_paths()
        shapes = {key: _marker_name(path) for key, path in {id(path): path for path in paths}.items()}
        style["shape"] = objects(shapes[id(path)] for path in paths)
    elif not len(faces):
        style["line_style"] = objects(map(_dashes, vars(artist)["_us_linestyles"]))
    return {name: values for name, values in style.items() if len(values)}


def style_of_patches(patches: list[Any]) -> Style:
    faces = np.array([patch.get_facecolor() for patch in patches])
    edges = np.array([patch.get_edgecolor() if _has_edge(patch) else (0, 0, 0, 0) for patch in patches])
    hatches = (patch.get_hatch() or "" for patch in patches)
    dashes = (_dashes(patch._unscaled_dash_pattern) for patch in patches)
    return _patches_style(faces, edges, hatches, [patch.get_linewidth() for patch in patches], dashes)


@functools.lru_cache(maxsize=256)
def _patch_style(face: Any, edge: Any, hatch: str, width: float, dashes: str) -> Style:
    return _patches_style(floats([face]), floats([edge]), [hatch], [width], [dashes])


def _patches_style(faces: Any, edges: Any, hatches: Any, widths: Any, dashes: Any) -> Style:
    return _paint(faces, edges) | {
        "hatch": objects(hatches),
        "line_width": _flat(widths),
        "edge_style": objects(dashes),
    }


def stacked_styles(artists: list[Any]) -> Style:
    """Return the style of a series that has an artist for each element."""
    styles = [style_of(artist) for artist in artists]
    shared = (name for name in styles[0] if all(name in style for style in styles))
    return {name: np.concatenate([style[name][:1] for style in styles]) for name in shared}


def blends_in(style: Style, axes: Any) -> bool:
    """Tell whether patches have only the colour of a plot's background."""
    colors = {*style["color"], *style.get("edge_color", ())} - {NO_COLOR}
    is_plain = axes.axison and axes.get_frame_on() and axes.patch.get_visible() and not any(style["hatch"])
    return bool(is_plain and colors == set(packed(axes.get_facecolor())))


def look_of(style: Style) -> tuple[Any, ...]:
    """Return the look of the first element."""
    return tuple(style[name][0] if name in style else None for name in LOOK)


def weight_of(artist: Any) -> tuple[float | None, float | None]:
    """Return the width of an artist's line and the size of its markers, where it has just one."""
    if isinstance(artist, Line2D):
        return artist.get_linewidth(), artist.get_markersize()
    sizes: Any = artist.get_sizes() if isinstance(artist, PathCollection) else ()
    return None, sizes[0] if len(sizes) == 1 else None


def trim_of(artist: Any) -> tuple[Any, ...]:
    """Return the colours that tell filled, hollow and outlined elements apart."""
    if isinstance(artist, Line2D):
        return to_rgba(artist.get_markerfacecolor()), to_rgba(artist.get_markeredgecolor())
    return tuple(style_of(artist).get("edge_color", ())[:1])


def varying(style: Style) -> dict[str, Column]:
    """Return a column for each property that is not the same throughout."""
    columns: dict[str, Column] = {}
    for name, values in style.items():
        if len(values) > 1 and (values != values[0]).any():
            if name == "edge_color" and np.array_equal(values, style.get("color", ())):
                continue
            columns["hex_colors" if name == "color" else name] = hex_colors(values) if "color" in name else values
    return columns


def hex_colors(colors: npt.NDArray[Any]) -> npt.NDArray[Any]:
    distinct, places = np.unique(colors, return_inverse=True)
    return objects(None if color == NO_COLOR else f"#{color:06x}" for color in distinct.tolist())[places]


def packed(rgba: Any) -> npt.NDArray[Any]:
    rows = np.reshape(rgba, (-1, 4))
    return np.where(rows[:, 3] > 0, (rows[:, :3] * 255).round().astype(int) @ [1 << 16, 1 << 8, 1], NO_COLOR)


def _flat(values: Any) -> npt.NDArray[Any]:
    return np.asarray(values, dtype=float).ravel()


def _paint(faces: Any, edges: Any) -> Style:
    """Name the colour that the eye sees first: that of the face, or of the edge if the face is empty."""
    if not len(faces) or not faces[:, 3].any():
        return {"color": packed(edges), "opacity": edges[:, 3]}
    return {"color": packed(faces), "opacity": faces[:, 3], "edge_color": packed(edges)}


def _line_style(line: Any) -> Style:
    shape = _marker_name(_marker_path(line._marker)) if _has_markers(line) else None
    color = to_rgba(line.get_color())
    # A white line is the usual way to have a legend show only a marker.
    if has_line(line) and not (shape and color[:3] == (1, 1, 1)):
        return _plain_style((0, 0, 0, 0), color, _dashes(line._unscaled_dash_pattern), shape)
    return _plain_style(to_rgba(line.get_markerfacecolor()), to_rgba(line.get_markeredgecolor()), None, shape)


@functools.lru_cache(maxsize=256)
def _plain_style(face: Any, edge: Any, dashes: str | None, shape: str | None) -> Style:
    named = {"hatch": "", "line_style": dashes, "shape": shape}
    paint = _paint(floats([face]), floats([edge]))
    return paint | {name: objects([value]) for name, value in named.items() if value is not None}


def _collection_colors(collection: Any) -> tuple[Any, Any]:
    # The getters of a 3D collection sort the colours by depth.
    faces, edges = (
        np.reshape(get(collection), (-1, 4)) for get in (Collection.get_facecolor, Collection.get_edgecolor)
    )
    return faces, edges


def _has_edge(patch: Any) -> bool:
    return bool(patch.get_edgecolor()[3] and patch.get_linewidth() and patch.get_linestyle() != "None")


def _has_markers(line: Any) -> bool:
    colors = line.get_markerfacecolor(), line.get_markeredgecolor()
    return bool(line._marker and line.get_markersize() and any(to_rgba(color)[3] for color in colors))


def _dashes(pattern: tuple[float, Any]) -> str:
    return "solid" if pattern[1] is None else "dashes " + " ".join(f"{length:g}" for length in pattern[1])


def _marker_path(marker: Any) -> Any:
    return marker.get_path().transformed(marker.get_transform())


def _marker_name(path: Any) -> str:
    key = _path_key(path)
    return _marker_names().get(key, f"marker {key:08x}")


def _path_key(path: Any) -> int:
    return zlib.crc32((path.vertices.round(3) + 0.0).tobytes())


@functools.cache
def _marker_names() -> dict[int, str]:
    return {_path_key(_marker_path(MarkerStyle(code))): name for code, name in MarkerStyle.markers.items()}
