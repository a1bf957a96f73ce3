"""The lines, scatters and bars of a matplotlib figure. Whatever else is drawn is named as unread."""

from typing import Any

import numpy as np
import numpy.typing as npt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from firecell_guest._results.axis import AxisReader
from firecell_guest._results.origins import INDEX_OF, NAMES_IN, PIECE_OF

MAX_POINTS = 10_000

_Points = npt.NDArray[np.float64]
_Series = dict[str, Any] | None
# Bars in a group stand beside their category's tick, not on it.
_BAR_REACH = 0.499


def read_figure(figure: Figure) -> dict[str, Any]:
    plots = [axes for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in plots))]
    names = {key: name for legend in legends for key, name in NAMES_IN.get(legend, {}).items()}
    return {"title": figure.get_suptitle() or None, "axes": [_AxesReader(axes, names).read() for axes in plots]}


class _AxesReader:
    def __init__(self, axes: Axes, legend_names: dict[int, str]) -> None:
        self._axes = axes
        self._legend_names = legend_names
        self._x, self._y = AxisReader(axes.xaxis), AxisReader(axes.yaxis)
        self._unread = {"inset axes"} if axes.child_axes else set()

    def read(self) -> dict[str, Any]:
        axes = self._axes
        series = self._series()
        titles = (axes.get_title("center"), axes.get_title("left"), axes.get_title("right"))
        return {
            "title": next(filter(None, titles), None),
            "x": self._x.describe(),
            "y": self._y.describe(),
            "series": series,
            "unread": sorted(self._unread),
        }

    def _series(self) -> list[dict[str, Any]]:
        axes = self._axes
        if axes.name != "rectilinear":
            self._unread.add(f"{axes.name} axes")
            return []
        owners = {id(part): container for container in axes.containers for part in container.get_children()}
        drawn = {*axes.lines, *axes.collections, *axes.patches, *axes.images}
        series = []
        for artist in axes.get_children():
            if artist not in drawn or not artist.get_visible():
                continue
            owner = owners.get(id(artist))
            if artist in PIECE_OF:
                self._unread.add(PIECE_OF[artist])
            elif isinstance(owner, BarContainer):
                if artist is owner.patches[0]:
                    series.append(self._bars(owner))
            elif isinstance(owner, ErrorbarContainer) and artist is owner.lines[0]:
                series.append(self._line(owner.lines[0], named_as=owner))
            elif owner is not None:
                self._unread.add(type(owner).__name__.removesuffix("Container").lower())
            else:
                series.append(self._loose(artist))
        return [one for one in series if one]

    def _loose(self, artist: Artist) -> _Series:
        in_data = self._axes.transData
        if isinstance(artist, Line2D) and artist.get_transform() == in_data:
            return self._line(artist, named_as=artist)
        if isinstance(artist, PathCollection) and artist.get_offset_transform() == in_data:
            # A point with a gap is masked whole, but its numbers are still there.
            return self._points("scatter", artist, np.ma.getdata(artist.get_offsets()))
        self._unread.add(type(artist).__name__)
        return None

    def _line(self, line: Line2D, named_as: Any) -> _Series:
        points = np.asarray(line.get_xydata(), dtype=float)
        series = self._points("scatter" if line.get_linestyle() == "None" else "line", named_as, points)
        index = INDEX_OF.get(line)
        if series and index is not None and len(index) == len(points):
            series["x"] = self._x.index_values(index[_kept_places(points)]) or series["x"]
        return series

    def _bars(self, bars: BarContainer) -> _Series:
        horizontal = bars.orientation == "horizontal"
        boxes = [(bar.get_y(), bar.get_height()) if horizontal else (bar.get_x(), bar.get_width()) for bar in bars]
        # Rounding undoes the error that matplotlib made when it turned each centre into an edge.
        centres = [float(f"{edge + width / 2:.15g}") for edge, width in boxes]
        points = np.column_stack([centres, np.asarray(bars.datavalues, dtype=float)])
        series = self._points("bar", bars, points, horizontal, _BAR_REACH)
        return series and {**series, "orientation": bars.orientation}

    def _points(self, kind: str, named_as: Any, points: _Points, swapped: bool = False, reach: float = 0) -> _Series:
        if not len(points):
            return None
        across, along = (self._y, self._x) if swapped else (self._x, self._y)
        kept = points[_kept_places(points)]
        label = self._legend_names.get(id(named_as)) or named_as.get_label() or "_"
        return {
            "type": kind,
            # matplotlib gives a name that starts with an underscore to whatever the user left unnamed.
            "label": None if label.startswith("_") else label,
            "x": across.names(kept[:, 0], reach) or across.values(kept[:, 0]),
            "y": along.values(kept[:, 1]),
            "total_points": len(points),
        }


def _kept_places(points: _Points) -> list[int]:
    """At most MAX_POINTS places, in order: the ends, and the lowest and highest point of each stretch."""
    if len(points) <= MAX_POINTS:
        return list(range(len(points)))
    kept = {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), MAX_POINTS // 2 - 1):
        heights = points[stretch, 1]
        gaps = np.isnan(heights)
        kept.update(stretch[[np.where(gaps, np.inf, heights).argmin(), np.where(gaps, -np.inf, heights).argmax()]])
    return sorted(kept)
