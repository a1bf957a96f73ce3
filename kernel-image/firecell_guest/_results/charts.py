"""The lines, scatters and bars of a matplotlib figure. Whatever else is drawn is named as unread."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import FillBetweenPolyCollection, PathCollection, QuadMesh
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.text import Text

from firecell_guest._results.axis import AxisReader, Positions
from firecell_guest._results.origins import COLUMN_OF, NAMES_IN, PIECE_OF, PLACED_BY_EDGE
from firecell_guest._results.values import Value, to_json

MAX_POINTS_IN_SERIES = 10_000
MAX_POINTS_IN_FIGURE = 200_000

_Series = dict[str, Any] | None
_UNREAD_KINDS = {
    FillBetweenPolyCollection: "area",
    AxesImage: "heatmap",
    QuadMesh: "heatmap",
    ContourSet: "contour",
    Line2D: "guide line",
    Text: "text",
}


def read_figure(figure: Figure) -> dict[str, Any]:
    plots = [axes for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in plots))]
    names = {key: name for legend in legends for key, name in NAMES_IN.get(legend, {}).items()}
    count = sum(len(axes.lines) + len(axes.collections) + len(axes.containers) for axes in plots)
    max_points = max(4, min(MAX_POINTS_IN_SERIES, MAX_POINTS_IN_FIGURE // max(count, 1)))
    axes = [_AxesReader(axes, names, max_points).read() for axes in plots]
    return {"title": figure.get_suptitle() or None, "axes": axes}


class _AxesReader:
    def __init__(self, axes: Axes, legend_names: dict[int, str], max_points: int) -> None:
        self._axes = axes
        self._legend_names = legend_names
        self._max_points = max_points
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
        drawn = {*axes.lines, *axes.collections, *axes.patches, *axes.images, *axes.texts}
        series, read_bars = [], set()
        for artist in axes.get_children():
            if artist not in drawn or not artist.get_visible():
                continue
            owner = owners.get(id(artist))
            if artist in PIECE_OF:
                self._unread.add(PIECE_OF[artist])
            elif isinstance(owner, BarContainer):
                if id(owner) not in read_bars:
                    read_bars.add(id(owner))
                    series.append(self._bars(owner))
            elif isinstance(owner, ErrorbarContainer) and artist is owner.lines[0]:
                series.append(self._line(owner.lines[0], named_as=owner))
            elif owner is not None:
                self._unread.add(type(owner).__name__.removesuffix("Container").lower())
            else:
                series.append(self._loose(artist))
        return [one for one in series if one and one["total_points"]]

    def _loose(self, artist: Artist) -> _Series:
        in_data = self._axes.transData
        if isinstance(artist, Line2D) and artist.get_transform() == in_data:
            return self._line(artist, named_as=artist)
        if isinstance(artist, PathCollection) and artist.get_offset_transform() == in_data:
            return self._scatter(artist)
        self._unread.add(next((name for kind, name in _UNREAD_KINDS.items() if isinstance(artist, kind)), "shape"))
        return None

    def _line(self, line: Line2D, named_as: Any) -> _Series:
        across, along = np.asarray(line.get_xydata(), dtype=float).T
        kept = self._kept_places(along)
        x = _durations(line.get_xdata(), kept) or self._x.points(across[kept])
        y = _durations(line.get_ydata(), kept) or self._y.points(along[kept])
        if (column := COLUMN_OF.get(line)) is not None and len(column) == len(along):
            x = self._x.index_values(column.index[kept], x, as_bars=False)
            y = _numbers(column, kept) or y
        return self._one("scatter" if line.get_linestyle() == "None" else "line", named_as, x, y, len(along))

    def _scatter(self, dots: PathCollection) -> _Series:
        offsets: Any = np.ma.asarray(dots.get_offsets())
        points = np.array(offsets.data, dtype=float)
        # A point with a gap is masked whole, and keeps its other number. One that the user masked shows neither.
        points[np.ma.getmaskarray(offsets).any(axis=1) & np.isfinite(points).all(axis=1)] = np.nan
        if dots.get_array() is not None:
            self._unread.add("colour values")
        if len(set(dots.get_sizes())) > 1:
            self._unread.add("size values")
        across, along = points[self._kept_places(points[:, 1])].T
        return self._one("scatter", dots, self._x.points(across), self._y.points(along), len(points))

    def _bars(self, bars: BarContainer) -> _Series:
        horizontal = bars.orientation == "horizontal"
        across, along = (self._y, self._x) if horizontal else (self._x, self._y)
        boxes = np.array([(bar.get_x(), bar.get_width(), bar.get_y(), bar.get_height()) for bar in bars], dtype=float)
        edges, widths, _, lengths = (np.roll(boxes, 2, axis=1) if horizontal else boxes).T
        places = edges if bars.patches[0] in PLACED_BY_EDGE else edges + widths / 2
        # The numbers that were given are exact. The drawn lengths count only if the bars were changed since.
        given = np.asarray(bars.datavalues, dtype=float)
        lengths = np.where(np.isclose(lengths, given), given, lengths)
        kept = [place for place in self._kept_places(lengths) if bars.patches[place].get_visible()]
        x, y = across.bar_places(places[kept]), along.bar_lengths(lengths[kept])
        if (column := COLUMN_OF.get(bars.patches[0])) is not None and len(column) == len(bars):
            x = across.index_values(column.index[kept], x, as_bars=True)
            y = [None if is_gap else value for is_gap, value in zip(column.isna().iloc[kept], y, strict=True)]
        total = sum(bar.get_visible() for bar in bars)
        return {**self._one("bar", bars, x, y, total), "orientation": bars.orientation}

    def _one(self, kind: str, named_as: Any, x: list[Value], y: list[Value], total: int) -> dict[str, Any]:
        label = self._legend_names.get(id(named_as)) or named_as.get_label() or "_"
        # matplotlib gives a name that starts with an underscore to whatever the user left unnamed.
        return {"type": kind, "label": None if label.startswith("_") else label, "x": x, "y": y, "total_points": total}

    def _kept_places(self, values: Positions) -> list[int]:
        """Every place or, of too many, the ends and the lowest and highest value of each stretch."""
        if len(values) <= self._max_points:
            return list(range(len(values)))
        kept = {0, len(values) - 1}
        for stretch in np.array_split(np.arange(len(values)), self._max_points // 2 - 1):
            heights = values[stretch]
            gaps = np.isnan(heights)
            kept.update(stretch[[np.where(gaps, np.inf, heights).argmin(), np.where(gaps, -np.inf, heights).argmax()]])
        return sorted(kept)


def _durations(given: Any, kept: list[int]) -> list[Value] | None:
    """matplotlib draws a duration as a bare count of whatever unit it is stored in."""
    is_duration = getattr(getattr(given, "dtype", None), "kind", "") == "m"
    return [to_json(span) for span in np.asarray(given)[kept]] if is_duration else None


def _numbers(column: Any, kept: list[int]) -> list[Value] | None:
    return [to_json(value) for value in column.iloc[kept].astype(float)] if column.dtype.kind in "iuf" else None
