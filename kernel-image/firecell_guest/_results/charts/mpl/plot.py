"""One matplotlib axes as a plot. Each of its artists is part of a series, or decoration, or named as unread."""

from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection, PolyQuadMesh, QuadMesh
from matplotlib.container import BarContainer
from matplotlib.contour import ContourSet
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle, StepPatch
from matplotlib.table import Table
from matplotlib.text import Annotation, Text

from firecell_guest._results.charts.model import Plot, Unreadable, floats
from firecell_guest._results.charts.mpl import combining, notes
from firecell_guest._results.charts.mpl.described import read_described
from firecell_guest._results.charts.mpl.legends import LegendNames
from firecell_guest._results.charts.mpl.marks import Mark, MarkReader
from firecell_guest._results.charts.mpl.notes import ORIGINS, SOURCE_DATA, SourceData

_UNREAD_KINDS = {
    ContourSet: "contour",
    Line2D: "guide line",
    LineCollection: "line segments",
    Table: "table",
    Text: "text",
}


def title_of(axes: Axes) -> str | None:
    return axes.get_title("center") or axes.get_title("left") or axes.get_title("right") or None


def unread_name(artist: Artist) -> str:
    return next((name for kind, name in _UNREAD_KINDS.items() if isinstance(artist, kind)), "shape")


def is_shown(artist: Artist) -> bool:
    if isinstance(artist, Text) and not artist.get_text():
        return isinstance(artist, Annotation) and artist.arrow_patch is not None
    if isinstance(artist, Line2D):
        has_line = artist.get_linestyle() != "None" and artist.get_linewidth() > 0
        if not has_line and str(artist.get_marker()).strip().lower() in ("none", ""):
            return False
    alpha = artist.get_alpha()
    return artist.get_visible() and (alpha is None or bool(np.any(alpha)))


class PlotReader:
    def __init__(self, axes: Axes, names: LegendNames) -> None:
        self._axes = axes
        self._names = names
        self._reader = MarkReader(axes)
        self._unread = self._reader.unread
        self._containers = {bar: bars for bars in axes.containers if isinstance(bars, BarContainer) for bar in bars}

    def read(self) -> Plot:
        reader, groups = self._reader, self._artist_groups()
        marks: list[Mark] = []
        for pieces in groups:
            try:
                if isinstance(origin := ORIGINS.get(pieces[0]), notes.Described):
                    described = read_described(origin, pieces, reader.x, reader.y, self._names.of_group)
                    marks += [Mark(series, SourceData()) for series in described]
                elif mark := self._read_group(pieces, marks):
                    marks.append(mark)
            except Unreadable as unreadable:
                self._unread.add(str(unreadable))
            except Exception:
                self._unread.add("shape")
        for mark in combining.find_stacks(marks):
            along = reader.x if mark.series.traits["orientation"] == "horizontal" else reader.y
            mark.series.columns["base"] = along.measures(floats(mark.bases))
        for mark in marks:
            if mark.shown is not None:
                mark.series = mark.series.only(mark.shown, mark.series.label)
        series = combining.regroup(marks, self._names.of_group)
        if series and (reader.x.has_unused_names or reader.y.has_unused_names):
            self._unread.add("tick labels")
        ticks = {"x": reader.x.ticks(), "y": reader.y.ticks()}
        return Plot(title_of(self._axes), reader.x.describe(), reader.y.describe(), series, self._unread, ticks=ticks)

    def _artist_groups(self) -> list[list[Any]]:
        """Gather the visible artists by what they draw together, with error bars and guide lines after the data."""
        groups: dict[int, list[Artist]] = defaultdict(list)
        drawn: list[Artist] = self._axes._children  # type: ignore[attr-defined]
        for artist in filter(is_shown, drawn):
            origin = ORIGINS.get(artist)
            group = origin.pie if isinstance(origin, notes.Slice) else origin
            groups[id(group or self._containers.get(artist) or artist)].append(artist)
        return sorted(
            groups.values(), key=lambda pieces: isinstance(ORIGINS.get(pieces[0]), notes.Errors | notes.Guide)
        )

    def _read_group(self, pieces: list[Any], earlier: list[Mark]) -> Mark | None:
        origin = ORIGINS.get(pieces[0])
        if isinstance(origin, notes.Unread):
            raise Unreadable(origin.name)
        if isinstance(origin, notes.Decoration):
            return None
        if isinstance(origin, notes.Slice):
            slices: list[Any] = [ORIGINS[wedge] for wedge in pieces]
            return self._reader.pie(slices, [self._names.of(wedge) for wedge in pieces])
        if isinstance(origin, notes.Errors) and combining.attach_errors(origin, earlier):
            return None
        mark = self._read_mark(pieces, origin)
        if mark is None or not mark.series.size:
            return None
        mark.series.label = self._names.of(*pieces)
        return mark

    def _read_mark(self, pieces: list[Any], origin: notes.Origin | None) -> Mark | None:
        reader, first = self._reader, pieces[0]
        source_data = SOURCE_DATA.get(first, SourceData())
        if isinstance(origin, notes.Guide):
            return reader.guide(first, origin)
        if not self._is_in_data(first):
            raise Unreadable(unread_name(first))
        if isinstance(origin, notes.Errors):
            return reader.lone_errors(origin, source_data)
        if isinstance(origin, notes.Histogram):
            return reader.histogram(pieces, origin, source_data)
        if isinstance(origin, notes.Boxes):
            return reader.boxes(origin, source_data)
        if isinstance(origin, notes.Fill):
            return reader.area(first, origin, source_data)
        if first in self._containers:
            return self._read_bars(self._containers[first], pieces, origin)
        if isinstance(first, Line2D):
            return reader.line(first, source_data)
        if isinstance(first, PathCollection):
            return reader.scatter(first, source_data) if len(np.asarray(first.get_offsets())) else None
        if isinstance(first, Rectangle) and first.get_width() == first.get_height() == 0:
            # seaborn adds these to have something to put in its legend.
            return None
        if isinstance(first, StepPatch):
            return reader.stairs(first, source_data)
        if isinstance(first, AxesImage | QuadMesh | PolyQuadMesh):
            return reader.heatmap(first, origin, source_data)
        raise Unreadable(unread_name(first))

    def _read_bars(self, bars: Any, visible: list[Artist], origin: notes.Origin | None) -> Mark:
        if not isinstance(origin, notes.Bars):
            if bars.orientation is None or bars.datavalues is None:
                raise Unreadable("bar")
            origin = notes.Bars(floats(bars.datavalues), placed_by_edge=False)
        source_data = SOURCE_DATA.get(bars[0], SourceData())
        mark = self._reader.bars(bars.patches, bars.orientation == "horizontal", origin, source_data)
        if len(visible) < len(bars):
            mark.shown = np.isin(list(map(id, bars)), list(map(id, visible)))
        return mark

    def _is_in_data(self, artist: Any) -> bool:
        if isinstance(artist, PathCollection):
            return bool(artist.get_offset_transform() == self._axes.transData)
        transform = getattr(artist, "get_data_transform", artist.get_transform)()
        return bool(transform == self._axes.transData)
