"""One matplotlib axes as a plot. Each of its artists is read, or is known decoration, or is named as unread."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import collections, patches
from matplotlib.container import BarContainer
from matplotlib.contour import ContourSet
from matplotlib.image import AxesImage, _ImageBase
from matplotlib.inset import InsetIndicator
from matplotlib.legend import Legend
from matplotlib.lines import AxLine, Line2D
from matplotlib.offsetbox import AnnotationBbox, OffsetBox
from matplotlib.quiver import Barbs, Quiver, QuiverKey
from matplotlib.table import Table
from matplotlib.text import Text

from firecell_guest._results.charts.model import (
    GRID_TYPES,
    Annotations,
    Plot,
    Series,
    Unreadable,
    floats,
    objects,
)
from firecell_guest._results.charts.mpl import combining, distributions, fields, geometry, notes, shapes, styles, texts
from firecell_guest._results.charts.mpl.described import read_described
from firecell_guest._results.charts.mpl.dodging import find_dodges
from firecell_guest._results.charts.mpl.legends import Names
from firecell_guest._results.charts.mpl.marks import Mark, MarkReader, cycled, measure
from firecell_guest._results.charts.mpl.notes import ORIGINS, SOURCE_DATA, SourceData
from firecell_guest._results.charts.mpl.styles import is_shown
from firecell_guest._results.charts.mpl.tables import read_table
from firecell_guest._results.charts.mpl.texts import Caption
from firecell_guest._results.charts.mpl.three_d import read_in_space
from firecell_guest._results.charts.mpl.value_labels import without_repeats

_UNREAD_KINDS = {
    ContourSet: "contour",
    _ImageBase: "image",
    Line2D: "line",
    collections.LineCollection: "line segments",
    Table: "table",
    Text: "text",
}
_MOVED = {notes.Boxes: "box", notes.Errors: "errorbar", notes.Histogram: "histogram", notes.Violins: "violin"}
_BASIC_TYPES = ("line", "scatter", "bar", "area", "histogram", "pie", "box", "heatmap")
# As a share of the plot.
_SHORT_GUIDE = 0.8
_DOTS = collections.PathCollection | collections.CircleCollection | collections.RegularPolyCollection
_POLYGONS = collections.PolyCollection | collections.PatchCollection | collections.EllipseCollection
_CELLS = AxesImage | collections.QuadMesh | collections.PolyQuadMesh


def unread_name(artist: Any) -> str:
    return next((name for kind, name in _UNREAD_KINDS.items() if isinstance(artist, kind)), "shape")


def draws_as_it_says(artist: Any) -> bool:
    """Tell whether an artist is drawn by matplotlib's own code. Another's could draw anything."""
    return str(type(artist).draw.__module__).startswith(("matplotlib.", "mpl_toolkits."))


def _lines_up(series: Series) -> bool:
    """Tell whether the columns are as long as each other. The host refuses a whole chart in which some are not."""
    return series.type in GRID_TYPES or len({len(one) - (name == "edges") for name, one in series.columns.items()}) == 1


def _comes_late(origin: notes.Origin | None) -> bool:
    return isinstance(origin, notes.Errors | notes.Guide) or _call_of(origin) == "stem"


def _call_of(origin: notes.Origin | None) -> str | None:
    return origin.name if isinstance(origin, notes.Drawn) else None


class PlotReader:
    """Reads a plot in two steps, between which the figure's legends and colour bars name its `marks`."""

    def __init__(self, axes: Any, names: Names) -> None:
        self._axes = axes
        self.names = names
        self._reader = MarkReader(axes)
        self.unread = self._reader.unread
        self.unread_artists: set[Any] = set()
        self.marks: list[Mark] = []
        self.captions: list[Caption] = []
        self._previous: dict[Any, Any] = {}
        self._by_points = combining.PointIndex()
        containers = [bars for bars in axes.containers if isinstance(bars, BarContainer) and len(bars)]
        self._containers = {bar: bars for bars in containers for bar in bars}
        boxes = dict.fromkeys(one for one in map(ORIGINS.get, axes.lines) if isinstance(one, notes.Boxes))
        self._dodges = {} if axes.name == "3d" else find_dodges(containers, boxes)

    def read_marks(self, artists: list[Any]) -> None:
        # Until its limits are settled, a plot's data coordinates are those of its frame.
        self._axes._unstale_viewLim()
        self._previous = dict(zip(artists[1:], artists, strict=False))
        for pieces in self._groups(artists):
            with self._naming_failure(pieces):
                marks = self._read_group(pieces)
                self.marks += marks
                self._by_points.add(marks)
        for mark in combining.find_stacks(self.marks, self._axes):
            _, along = self._reader.across_and_along(mark.series.traits["orientation"] == "horizontal")
            mark.series.columns["base"] = along.measures(floats(mark.bases))
        self.captions = without_repeats(self.captions, [one for one in self.marks if one.series.type != "pie"])
        parts = (part for mark in self.marks for part in combining.split_groups(mark, self.names.of_group))
        self.marks = [part for part in parts if part.series.size]

    def finish(self, plot: Plot) -> None:
        axis = self._reader.axis
        # Only now is it known whether a legend gives slices other names than those beside them.
        self.captions = without_repeats(self.captions, [one for one in self.marks if one.series.type == "pie"])
        plot.shapes += shapes.finished([mark for mark in self.marks if mark.series.type == "shape"], axis)
        # Programs take the first series for the data, which contours, stems and the like are often drawn under.
        # What is drawn as a part of those, such as the points in a violin, stays after them.
        late = {mark.pieces[0] for mark in self.marks if mark.series.type not in (*_BASIC_TYPES, "shape")}
        marks = sorted((one for one in self.marks if one.series.type != "shape"), key=lambda one: one.pieces[0] in late)
        styled = (part for mark in marks for part in combining.add_styles(mark))
        for series in combining.join_calls(list(styled)):
            if _lines_up(series):
                plot.series.append(series)
            else:
                self.unread.add(series.type)
        for placed, run in itertools.groupby(self.captions, key=lambda caption: list(caption.place)):
            some = list(run)
            places = {name: axis[name].spots(floats([one.place[name] for one in some])) for name in placed}
            plot.annotations.append(Annotations([one.text for one in some], places))
        plot.x, plot.y = axis["x"].describe(), axis["y"].describe()
        plot.z = axis["z"].describe() if "z" in axis else None
        plot.ticks = {name: axis[name].ticks() for name in "xy"}
        if any(one.needs_ticks and (name == "z" or not one.has_all_ticks) for name, one in axis.items()):
            self.unread.add("tick labels")
        plot.unread |= self.unread

    @contextlib.contextmanager
    def _naming_failure(self, pieces: list[Any]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.unread.add(str(error) if isinstance(error, Unreadable) else unread_name(pieces[0]))
            self.unread_artists.update(pieces)

    def _groups(self, artists: list[Any]) -> list[list[Any]]:
        """Gather the artists by what they draw together, with error bars, stems and guide lines after the data."""
        groups: dict[int, list[Any]] = defaultdict(list)
        for artist in artists:
            origin = ORIGINS.get(artist)
            group = origin.pie if isinstance(origin, notes.Slice) else origin
            groups[id(group or self._containers.get(artist) or artist)].append(artist)
        return sorted(groups.values(), key=lambda some: _comes_late(ORIGINS.get(some[0])))

    def _read_group(self, pieces: list[Any]) -> list[Mark]:
        origin = ORIGINS.get(pieces[0])
        if isinstance(origin, notes.Decoration) or not (visible := [piece for piece in pieces if is_shown(piece)]):
            return []
        if isinstance(origin, notes.Unread):
            raise Unreadable(origin.name)
        if isinstance(origin, notes.Described):
            described = read_described(origin, visible, self._reader.x, self._reader.y, self.names.of_group)
            return [Mark(series, pieces=visible) for series in described]
        if not draws_as_it_says(pieces[0]):
            raise Unreadable(unread_name(pieces[0]))
        if self._read_words(pieces[0]):
            return []
        label, source_data = self.names.of(pieces), SOURCE_DATA.get(pieces[0], SourceData())
        if isinstance(origin, notes.Checked) and self._axes.name != "3d" and not origin.holds_for(pieces):
            if not isinstance(origin, notes.Fill):
                raise Unreadable(_MOVED[type(origin)])
            origin = None
        if isinstance(origin, notes.Errors) and any(styles.varying(styles.style_of(piece)) for piece in visible):
            self.unread.add("errorbar colours")
        if _call_of(origin) == "stem" and self._axes.name != "3d" and self._stems_have_heads(pieces[0]):
            return []
        if isinstance(origin, notes.Errors):
            hosts = self._by_points.find(origin.points, self._previous.get(pieces[0]))
            if host := combining.attach_errors(origin, hosts, label):
                host.pieces = host.pieces + (pieces if label else [])
                return []
        if self._axes.name == "3d" and not isinstance(pieces[0], Text):
            marks = read_in_space(self._reader, pieces, origin)
        else:
            marks = self._read_series(pieces, visible, origin, source_data) or self._read_shapes(pieces[0])
        for mark in marks:
            mark.pieces, mark.series.label = pieces, None if mark.series.type == "pie" else label
            mark.series.traits.setdefault("legend_title", source_data.legend_title)
            style = mark.style or ({} if isinstance(origin, notes.Field) else styles.style_of(visible[0]))
            mark.style = {name: one if len(one) == 1 else cycled(one, mark.series.size) for name, one in style.items()}
        return [mark for mark in marks if mark.series.size]

    def _stems_have_heads(self, stems: Any) -> bool:
        tips = geometry.vertices(stems)[1::2]
        is_plain = not styles.varying(styles.style_of(stems))
        return is_plain and any(self._by_points.find(tips))

    def _read_words(self, artist: Any) -> bool:
        """Read an artist that holds only text or is decoration. Return whether it is one."""
        if isinstance(artist, OffsetBox | AnnotationBbox):
            captions, unread = texts.read_box(self._axes, artist)
            self.captions += captions
            self.unread |= unread
        elif isinstance(artist, QuiverKey):
            self.captions += [Caption(artist.text.get_text())] if artist.text.get_text() else []
        else:
            return isinstance(artist, Legend | patches.Shadow) or type(artist).__name__ == "BboxConnector"
        return True

    def _read_series(
        self, pieces: list[Any], visible: list[Any], origin: notes.Origin | None, source_data: SourceData
    ) -> list[Mark]:
        reader, first = self._reader, pieces[0]
        if isinstance(origin, notes.Guide):
            reach = np.ptp(first.get_xydata()[:, "yx".index(origin.axis)])
            # A guide says nothing of where a short line starts and ends.
            return [reader.guide(first, origin), *([shapes.loose_line(reader, first)] if reach < _SHORT_GUIDE else [])]
        if isinstance(first, Table):
            return [read_table(first, has_headings=origin is not None)]
        if isinstance(first, Quiver | Barbs):
            return [fields.arrows(reader, first)]
        if isinstance(origin, notes.Field) and origin.type == "hexbin":
            return [fields.noted_field(reader, pieces, origin)]
        if isinstance(first, Text | AxLine | InsetIndicator) or not self._is_in_data(first):
            if len(pieces) > 1:
                raise Unreadable(unread_name(first))
            return []
        mark = self._read_noted(pieces, visible, origin, source_data) or self._read_plain(first, origin, source_data)
        return [mark] if mark else []

    def _read_noted(
        self, pieces: list[Any], visible: list[Any], origin: notes.Origin | None, source_data: SourceData
    ) -> Mark | None:
        reader = self._reader
        if isinstance(origin, notes.Slice):
            return distributions.pie(visible, [self.names.of([wedge]) for wedge in visible])
        if isinstance(origin, notes.Errors):
            return reader.lone_errors(origin, source_data)
        if isinstance(origin, notes.Histogram):
            return distributions.histogram(reader, pieces, origin, source_data)
        if isinstance(origin, notes.Boxes):
            return distributions.boxes(reader, pieces, origin, source_data, self._dodges.get(id(origin)))
        if isinstance(origin, notes.Violins):
            return distributions.violins(reader, pieces, origin, source_data)
        if isinstance(origin, notes.Fill):
            return reader.area(pieces[0], origin, source_data)
        if isinstance(origin, notes.Field):
            return fields.noted_field(reader, pieces, origin)
        if pieces[0] in self._containers:
            return self._read_bars(self._containers[pieces[0]], visible, origin)
        return None

    def _read_plain(self, artist: Any, origin: notes.Origin | None, source_data: SourceData) -> Mark | None:
        reader, call = self._reader, _call_of(origin)
        if isinstance(artist, Line2D):
            return reader.line(artist, source_data)
        if isinstance(artist, _DOTS):
            return reader.scatter(artist, source_data)
        if isinstance(artist, patches.StepPatch):
            return distributions.stairs(reader, artist, source_data)
        if isinstance(artist, _CELLS):
            return fields.heatmap(reader, artist, origin, source_data)
        if call == "broken_barh":
            return shapes.broken_bars(reader, artist)
        return fields.triangles(reader, artist) if call == "tripcolor" else None

    def _read_shapes(self, artist: Any) -> list[Mark]:
        axes = self._axes
        if isinstance(artist, Text):
            captions, arrows = texts.read_text(axes, artist, self.unread)
            self.captions += captions
            return arrows
        if isinstance(artist, Line2D):
            return [shapes.loose_line(self._reader, artist)]
        if isinstance(artist, InsetIndicator):
            return shapes.patch_shapes(axes, artist.rectangle)
        if styles.is_stand_in(artist) or styles.is_flat(artist):
            return []
        if isinstance(artist, _DOTS):
            return [
                shapes.rug(self._reader, floats(artist.get_offsets()), artist.get_offset_transform()).color_by(artist)
            ]
        if isinstance(artist, patches.Patch):
            return shapes.patch_shapes(axes, artist)
        if isinstance(artist, collections.LineCollection):
            return [shapes.line_collection(self._reader, artist)]
        if isinstance(artist, _POLYGONS) and not isinstance(artist, _CELLS):
            return shapes.polygons(self._reader, artist)
        raise Unreadable(unread_name(artist))

    def _read_bars(self, bars: Any, visible: list[Any], origin: notes.Origin | None) -> Mark:
        if not isinstance(origin, notes.Bars):
            if bars.orientation is None or bars.datavalues is None:
                raise Unreadable("bar")
            origin = notes.Bars(floats(bars.datavalues), placed_by_edge=False)
        if any(bar.angle or not self._is_in_data(bar) for bar in visible):
            raise Unreadable("bar")
        source_data, horizontal = SOURCE_DATA.get(bars[0], SourceData()), bars.orientation == "horizontal"
        dodge = None if source_data.x is not None else self._dodges.get(id(bars))
        mark = self._reader.bars(measure(bars.patches, horizontal), horizontal, origin, source_data, dodge)
        mark.elements, mark.style = objects(bars), styles.style_of_patches(bars.patches)
        if len(visible) < len(bars):
            mark.shown = np.isin(list(map(id, bars)), list(map(id, visible)))
        return mark

    def _is_in_data(self, artist: Any) -> bool:
        if isinstance(artist, _DOTS):
            return geometry.is_in_data(artist.get_offset_transform(), self._axes)
        return geometry.is_in_data(getattr(artist, "get_data_transform", artist.get_transform)(), self._axes)
