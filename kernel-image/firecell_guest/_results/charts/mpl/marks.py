"""Lines, points, bars and areas, read from the artists that draw them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import FillBetweenPolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from firecell_guest._results.charts.model import Column, Floats, Series, Unreadable, direction, floats, guide, round_off
from firecell_guest._results.charts.mpl import notes, styles
from firecell_guest._results.charts.mpl.axis import AxisReader, durations, nearest
from firecell_guest._results.charts.mpl.dodging import Dodge
from firecell_guest._results.charts.mpl.notes import SourceData

_STEPS = {"steps": "pre", "steps-pre": "pre", "steps-mid": "mid", "steps-post": "post"}


@dataclass(eq=False)
class Mark:
    """A series with how and where it is drawn. Guides and shapes are marks too, until the plot is finished."""

    series: Series
    source_data: SourceData = field(default_factory=SourceData)
    # The points that error bars and text would sit on, and the bases and widths of bars, as positions.
    points: Floats | None = None
    bases: Floats | None = None
    widths: Floats | None = None
    shown: Any = None
    pieces: list[Any] = field(default_factory=list)
    # The artist of each bar, slice, box or violin.
    elements: Any = None
    style: styles.Style = field(default_factory=dict)
    # The artist whose colour map colours the series.
    mappable: Any = None
    # The positions of a heatmap's columns and rows.
    centres: dict[str, Floats] = field(default_factory=dict)

    def only(self, places: Any, label: str | None) -> "Mark":
        if self.series.type == "histogram":
            # Its bins stay side by side, with gaps for those of the other parts.
            columns = self.series.columns | {"counts": np.where(places, self.series.columns["counts"], np.nan)}
            style = {name: values[places][:1] for name, values in self.style.items()}
            return replace(self, series=Series("histogram", label, columns, dict(self.series.traits)), style=style)
        style = {name: values[places] if len(values) > 1 else values for name, values in self.style.items()}
        elements = None if self.elements is None else self.elements[places]
        return replace(self, series=self.series.only(places, label), style=style, elements=elements, points=None)

    def color_by(self, mappable: Any) -> "Mark":
        """Add the values that an artist maps to colours, if it has any."""
        if mappable.get_array() is not None:
            values = floats(mappable.get_array()).ravel()
            self.series.columns["colors"], self.mappable = cycled(values, self.series.size), mappable
        return self


class MarkReader:
    def __init__(self, axes: Any) -> None:
        self.axes = axes
        self.axis = {name: AxisReader(axis) for name, axis in axes._axis_map.items()}
        self.x, self.y = self.axis["x"], self.axis["y"]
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
        if not styles.has_line(line):
            return Mark(Series("scatter", None, columns), source_data, points, shown=_marked(line, len(points)))
        traits = {"step": _STEPS.get(line.get_drawstyle()), "stacked": source_data.stacked}
        return Mark(Series("line", None, columns, traits), source_data, points)

    def guide(self, line: Line2D, origin: notes.Guide) -> Mark:
        axis, given = (self.x, line.get_xdata()) if origin.axis == "x" else (self.y, line.get_ydata())
        start, end = floats(line.get_xydata())[:, "xy".index(origin.axis)]
        if start != end or pd.Index(list(np.ravel(given))).dtype.kind == "m":
            raise Unreadable("guide line")
        dates = notes.dates_in(given) if axis.is_period else None
        return Mark(guide(origin.axis, axis.level(start) if dates is None else dates[:1]))

    def scatter(self, dots: Any, source_data: SourceData) -> Mark:
        offsets: Any = np.ma.asarray(dots.get_offsets())
        points = np.array(offsets.data, dtype=float)
        # A point with a gap is masked whole, and keeps its other number. One that the user masked shows neither.
        points[np.ma.getmaskarray(offsets).any(axis=1) & np.isfinite(points).all(axis=1)] = np.nan
        series = Series("scatter", None, self._coordinates(points, source_data))
        self._restore(series.columns, source_data.still_true_of((dots.get_offsets(),) * 2), self.x)
        mark = Mark(series, source_data, points)
        if source_data.colors is not None:
            series.columns["colors"], series.traits["color_label"] = source_data.colors, source_data.color_label
        elif source_data.groups is None:
            mark.color_by(dots)
        if source_data.sizes is not None:
            series.columns["sizes"], series.traits["size_label"] = source_data.sizes, source_data.size_label
        elif len(sizes := dots.get_sizes()) > 1 and len(points) > 1:
            series.columns["sizes"] = cycled(floats(sizes), len(points))
        if any(len(column) != len(points) for column in series.columns.values()):
            raise Unreadable("scatter")
        return mark

    def lone_errors(self, errors: notes.Errors, source_data: SourceData) -> Mark:
        columns = self._coordinates(errors.points, source_data) | errors.distances
        return Mark(Series("scatter", None, columns), source_data)

    def bars(
        self, boxes: Floats, horizontal: bool, origin: notes.Bars, source_data: SourceData, dodge: Dodge | None = None
    ) -> Mark:
        across, along = self.across_and_along(horizontal)
        edges, widths, bases, lengths = boxes
        centres = edges + widths / 2
        if source_data.slots:
            x = across.points(nearest(source_data.slots[1], centres))
        elif (homes := across.group_places(centres, dodge)) is not None:
            x = homes
        else:
            x = across.places(edges) if origin.placed_by_edge else across.places(centres, abs(widths[0]))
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
            y = unless_redrawn(floats(origin.lengths), lengths, bases)
            # A bar that stands on a gap is not drawn.
            y = np.where(np.isnan(bases), np.nan, y)
            if source_data.y is not None:
                y = np.where(np.isnan(source_data.y) & (lengths == 0), np.nan, y)
        series = Series("bar", None, {"x": x, "y": y}, {**direction(horizontal), "stacked": source_data.stacked})
        if (
            len(widths)
            and not source_data.slots
            and not np.allclose(widths, widths[0], rtol=1e-6, atol=0, equal_nan=True)
        ):
            spans = np.abs(widths)
            series.columns["widths"] = (
                durations(spans, edges) if across.is_date else round_off(spans, abs(edges) + spans)
            )
        tips = np.column_stack([centres, bases + lengths])
        return Mark(series, source_data, tips[:, ::-1] if horizontal else tips, bases, np.abs(widths))

    def area(self, fill: FillBetweenPolyCollection, origin: notes.Fill, source_data: SourceData) -> Mark | None:
        drawn = ~np.isnan(origin.first)
        if not drawn.any():
            return None
        horizontal = fill.t_direction == "y"  # type: ignore[attr-defined]
        across, along = self.across_and_along(horizontal)
        edges = [edge for edge in (origin.first, origin.second) if edge[drawn].any()] or [origin.first]
        heights = dict(zip(("y", "y2"), map(along.measures, edges), strict=False)) if source_data.y is None else {}
        columns = {"x": across.points(origin.places), **heights}
        self._restore(columns, source_data, across)
        traits = {**direction(horizontal), "step": origin.step, "stacked": source_data.stacked}
        # Its colours are for the stretches between gaps, which have no place in a series.
        style = {name: cycled(one, len(fill.get_paths())) for name, one in styles.style_of(fill).items()}
        if styles.varying(style) or fill.get_array() is not None:
            self.unread.add("area colours")
        return Mark(
            Series("area", None, columns, traits), source_data, style={name: one[:1] for name, one in style.items()}
        )

    def across_and_along(self, horizontal: bool) -> tuple[AxisReader, AxisReader]:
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


def measure(bars: list[Rectangle], horizontal: bool) -> Floats:
    """Return the bars' edges, widths, bases and lengths."""
    boxes = floats([(bar.get_x(), bar.get_width(), bar.get_y(), bar.get_height()) for bar in bars])
    return (np.roll(boxes, 2, axis=1) if horizontal else boxes).T


def unless_redrawn(given: Floats, drawn: Floats, bases: Floats) -> Floats:
    """Return the given numbers, which are exact, or the drawn lengths where the bars were changed since."""
    slack = 1e-12 * (np.abs(given) + np.nanmax(np.abs(bases), initial=0))
    return np.where(np.abs(drawn - given) <= slack, given, drawn)


def cycled(values: Any, count: int) -> Any:
    """Repeat values over the elements of a collection, as matplotlib does."""
    return values if len(values) == count else np.resize(values, count)


def _marked(line: Line2D, count: int) -> Any:
    """Return which points have a marker, or None if all do."""
    every: Any = line.get_markevery()
    if every is None:
        return None
    start, step = every if isinstance(every, tuple) else (0, every)
    if isinstance(step, float):
        raise Unreadable("markers")
    marked = np.zeros(count, dtype=bool)
    marked[slice(start, None, step) if isinstance(step, int | np.integer) else every] = True
    return marked
