"""Each kind of series, read from the artists that draw it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import FillBetweenPolyCollection, PathCollection
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle, StepPatch

from firecell_guest._results.charts.model import (
    BOX_NUMBERS,
    Column,
    Floats,
    Series,
    Unreadable,
    box_columns,
    direction,
    floats,
    guide,
    names,
    round_off,
)
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.axis import AxisReader, durations, nearest
from firecell_guest._results.charts.mpl.notes import SourceData

_STEPS = {"steps": "pre", "steps-pre": "pre", "steps-mid": "mid", "steps-post": "post"}


@dataclass
class Mark:
    """A series with where it is drawn: the points that error bars would sit on, and the bases of its bars."""

    series: Series
    source_data: SourceData
    points: Floats | None = None
    bases: Floats | None = None
    shown: Any = None


class MarkReader:
    def __init__(self, axes: Axes) -> None:
        self.x, self.y = AxisReader(axes.xaxis), AxisReader(axes.yaxis)
        self.unread: set[str] = set()

    def line(self, line: Line2D, source_data: SourceData) -> Mark:
        points, given = np.asarray(line.get_xydata(), dtype=float), (line.get_xdata(), line.get_ydata())
        columns = self._coordinates(points, source_data)
        for name, values in zip("xy", given, strict=True):
            if (spans := notes.durations_in(values)) is not None:
                columns[name] = spans
        if self.x.is_period:
            self._restore(columns, SourceData(x=notes.dates_in(given[0])), self.x)
        self._restore(columns, source_data.still_true_of(given), self.x)
        if line.get_linestyle() == "None" or not line.get_linewidth():
            return Mark(Series("scatter", None, columns), source_data, points)
        traits = {"step": _STEPS.get(line.get_drawstyle()), "stacked": source_data.stacked}
        return Mark(Series("line", None, columns, traits), source_data, points)

    def guide(self, line: Line2D, origin: notes.Guide) -> Mark:
        axis, given = (self.x, line.get_xdata()) if origin.axis == "x" else (self.y, line.get_ydata())
        start, end = floats(line.get_xydata())[:, "xy".index(origin.axis)]
        if start != end or pd.Index(list(np.ravel(given))).dtype.kind == "m":
            raise Unreadable("guide line")
        dates = notes.dates_in(given) if axis.is_period else None
        return Mark(guide(origin.axis, axis.level(start) if dates is None else dates[:1]), SourceData())

    def scatter(self, dots: PathCollection, source_data: SourceData) -> Mark:
        offsets: Any = np.ma.asarray(dots.get_offsets())
        points = np.array(offsets.data, dtype=float)
        # A point with a gap is masked whole, and keeps its other number. One that the user masked shows neither.
        points[np.ma.getmaskarray(offsets).any(axis=1) & np.isfinite(points).all(axis=1)] = np.nan
        series = Series("scatter", None, self._coordinates(points, source_data))
        self._restore(series.columns, source_data.still_true_of((dots.get_offsets(),) * 2), self.x)
        values, sizes = dots.get_array(), dots.get_sizes()
        if source_data.colors is not None:
            series.columns["colors"], series.traits["color_label"] = source_data.colors, source_data.color_label
        elif values is not None and source_data.groups is None:
            series.columns["colors"], series.traits["color_label"] = floats(values).ravel(), _color_label(dots)
        elif source_data.groups is None and np.ptp(np.reshape(dots.get_facecolor(), (-1, 4))[: len(points)], 0).any():
            self.unread.add("point colours")
        if source_data.sizes is not None or len(sizes) == len(points) > 1:
            series.columns["sizes"] = floats(sizes) if source_data.sizes is None else source_data.sizes
        if any(len(column) != len(points) for column in series.columns.values()):
            raise Unreadable("scatter")
        return Mark(series, source_data, points)

    def lone_errors(self, errors: notes.Errors, source_data: SourceData) -> Mark:
        columns = self._coordinates(errors.points, source_data) | errors.distances
        return Mark(Series("scatter", None, columns), source_data)

    def bars(self, bars: list[Rectangle], horizontal: bool, origin: notes.Bars, source_data: SourceData) -> Mark:
        across, along = self._across_and_along(horizontal)
        edges, widths, bases, lengths = _measure(bars, horizontal)
        centres = edges + widths / 2
        if source_data.slots:
            x = across.points(nearest(source_data.slots[1], centres))
        else:
            x = across.places(edges if origin.placed_by_edge else centres)
        if source_data.x is not None:
            x = across.index_values(source_data.x, x, always_named=True)
        y: Column
        if along.is_date:
            # Without a date as its base, a bar only reaches a date.
            y = durations(lengths, bases + lengths) if bases.any() else along.measures(lengths)
        elif along.categories:
            y = along.points(bases + lengths)
        elif origin.lengths.dtype.kind == "m":
            y = origin.lengths
        elif source_data.y is not None and source_data.y.dtype.kind == "m":
            y = source_data.y
        else:
            y = _unless_redrawn(floats(origin.lengths), lengths, bases)
            if source_data.y is not None:
                y = np.where(np.isnan(source_data.y) & (lengths == 0), np.nan, y)
        series = Series("bar", None, {"x": x, "y": y}, {**direction(horizontal), "stacked": source_data.stacked})
        tips = np.column_stack([centres, bases + lengths])
        return Mark(series, source_data, tips[:, ::-1] if horizontal else tips, bases)

    def histogram(self, pieces: list[Any], origin: notes.Histogram, source_data: SourceData) -> Mark:
        across, _ = self._across_and_along(origin.horizontal)
        counts, traits = origin.counts, {**direction(origin.horizontal), "stacked": origin.stacked}
        if isinstance(pieces[0], Rectangle):
            if len(pieces) != len(counts):
                raise Unreadable("histogram")
            _, _, bases, lengths = _measure(pieces, origin.horizontal)
            counts = _unless_redrawn(counts, lengths, bases)
        if not across.categories:
            columns = {"edges": across.measures(origin.edges), "counts": counts}
            return Mark(Series("histogram", None, columns, traits), source_data)
        # Bins over names count each name, if no two names share one.
        places = floats([place for place in across.categories if origin.edges[0] <= place <= origin.edges[-1]])
        bins = np.searchsorted(origin.edges[1:-1], places, side="right")
        if len(set(bins)) < len(bins):
            raise Unreadable("histogram")
        return Mark(Series("bar", None, {"x": across.points(places), "y": counts[bins]}, traits), source_data)

    def stairs(self, patch: StepPatch, source_data: SourceData) -> Mark:
        counts, edges, baseline = patch.get_data()
        if baseline is not None and np.any(baseline):
            self.unread.add("baseline")
        horizontal = patch.orientation == "horizontal"
        return self.histogram([patch], notes.Histogram(floats(edges), floats(counts), horizontal, False), source_data)

    def pie(self, slices: list[notes.Slice], labels: list[str | None]) -> Mark:
        fractions, values = floats([(one.fraction, one.value) for one in slices]).T
        series = Series("pie", None, {"labels": names(labels), "fractions": fractions, "values": values})
        return Mark(series, SourceData())

    def boxes(self, origin: notes.Boxes, source_data: SourceData) -> Mark:
        across, along = self._across_and_along(origin.horizontal)
        if source_data.slots:
            labels = across.points(nearest(source_data.slots[1], origin.places))
        else:
            labels = across.places(origin.places)
        columns = box_columns(labels, origin.numbers, origin.outliers)
        columns.update({name: along.measures(floats(columns[name])) for name in BOX_NUMBERS})
        for place, outliers in enumerate(origin.outliers):
            np.asarray(columns["outliers"])[place] = along.measures(outliers if origin.shows_outliers else outliers[:0])
        return Mark(Series("box", None, columns, direction(origin.horizontal)), source_data)

    def area(self, fill: FillBetweenPolyCollection, origin: notes.Fill, source_data: SourceData) -> Mark | None:
        drawn = ~np.isnan(origin.first)
        if not drawn.any():
            return None
        horizontal = fill.t_direction == "y"  # type: ignore[attr-defined]
        across, along = self._across_and_along(horizontal)
        edges = [edge for edge in (origin.first, origin.second) if edge[drawn].any()] or [origin.first]
        heights = dict(zip(("y", "y2"), map(along.measures, edges), strict=False)) if source_data.y is None else {}
        columns = {"x": across.points(origin.places), **heights}
        self._restore(columns, source_data, across)
        traits = {**direction(horizontal), "step": origin.step, "stacked": source_data.stacked}
        return Mark(Series("area", None, columns, traits), source_data)

    def heatmap(self, cells: Any, origin: notes.Origin | None, source_data: SourceData) -> Mark:
        if np.ndim(cells.get_array()) != 2:
            raise Unreadable("image")
        values = floats(cells.get_array())
        x, y = _image_centres(cells) if isinstance(cells, AxesImage) else _mesh_centres(cells)
        if isinstance(origin, notes.Centres):
            x, y = origin.x, origin.y
        columns: dict[str, Column] = {"values": values}
        for name, axis, centres, index in (("x", self.x, x, source_data.x), ("y", self.y, y, source_data.y)):
            drawn = axis.points(centres)
            columns[name] = drawn if index is None else axis.index_values(index, drawn, always_named=True)
        if values.shape != (len(columns["y"]), len(columns["x"])):
            raise Unreadable("heatmap")
        return Mark(Series("heatmap", None, columns, {"color_label": _color_label(cells)}), source_data)

    def _across_and_along(self, horizontal: bool) -> tuple[AxisReader, AxisReader]:
        return (self.y, self.x) if horizontal else (self.x, self.y)

    def _coordinates(self, points: Floats, source_data: SourceData) -> dict[str, Column]:
        positions = dict(zip("xy", points.T, strict=True))
        if source_data.slots:
            name, slots = source_data.slots
            positions[name] = nearest(slots, positions[name])
        return {"x": self.x.points(positions["x"]), "y": self.y.points(positions["y"])}

    def _restore(self, columns: dict[str, Column], source_data: SourceData, across: AxisReader) -> None:
        if source_data.x is not None and len(source_data.x) == len(columns["x"]):
            columns["x"] = across.index_values(source_data.x, columns["x"], always_named=False)
        if source_data.y is not None and len(source_data.y) == len(columns["x"]):
            columns["y"] = source_data.y


def _measure(bars: list[Rectangle], horizontal: bool) -> Floats:
    """Return the bars' edges, widths, bases and lengths."""
    boxes = floats([(bar.get_x(), bar.get_width(), bar.get_y(), bar.get_height()) for bar in bars])
    return (np.roll(boxes, 2, axis=1) if horizontal else boxes).T


def _unless_redrawn(given: Floats, drawn: Floats, bases: Floats) -> Floats:
    """Return the given numbers, which are exact, or the drawn lengths where the bars were changed since."""
    slack = 1e-12 * (np.abs(given) + np.nanmax(np.abs(bases), initial=0))
    return np.where(np.abs(drawn - given) <= slack, given, drawn)


def _color_label(coloured: Any) -> str | None:
    bar = coloured.colorbar
    return bar and (bar.ax.get_ylabel() or bar.ax.get_xlabel() or bar.ax.get_title())  # type: ignore[no-any-return]


def _image_centres(image: Any) -> tuple[Floats, Floats]:
    if type(image) is not AxesImage:
        raise Unreadable("heatmap")
    height, width = np.shape(image.get_array())  # type: ignore[arg-type]
    left, right, bottom, top = image.get_extent()
    first, last = (top, bottom) if image.origin == "upper" else (bottom, top)
    return _between(np.linspace(left, right, width + 1)), _between(np.linspace(first, last, height + 1))


def _mesh_centres(mesh: Any) -> tuple[Floats, Floats]:
    corners = floats(mesh.get_coordinates())
    x, y = corners[0, :, 0], corners[:, 0, 1]
    if not ((corners[..., 0] == x).all() and (y == corners[..., 1].T).all()):
        raise Unreadable("curved mesh")
    return _between(x), _between(y)


def _between(edges: Floats) -> Floats:
    return round_off((edges[1:] + edges[:-1]) / 2, np.abs(edges[1:]) + np.abs(edges[:-1]))
