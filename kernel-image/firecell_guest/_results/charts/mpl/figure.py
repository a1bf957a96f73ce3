"""A matplotlib figure as a chart."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axes._base import _AxesBase
from matplotlib.axes._secondary_axes import SecondaryAxis
from matplotlib.figure import Figure, SubFigure
from matplotlib.legend import Legend
from matplotlib.offsetbox import AnnotationBbox, OffsetBox
from matplotlib.projections.geo import GeoAxes
from matplotlib.projections.polar import PolarAxes
from matplotlib.text import Text

from firecell_guest._results.charts.encoding import MAX_PLOTS_WITH_TICKS, encode_chart
from firecell_guest._results.charts.model import Annotations, Chart, Plot
from firecell_guest._results.charts.mpl import described, notes, texts
from firecell_guest._results.charts.mpl.color_bars import read_color_bar
from firecell_guest._results.charts.mpl.legends import LegendReader, Names
from firecell_guest._results.charts.mpl.naming import Naming
from firecell_guest._results.charts.mpl.plot import PlotReader, draws_as_it_says, unread_name
from firecell_guest._results.charts.mpl.styles import is_shown, shown_text
from firecell_guest._results.charts.watching import ignoring_errors


def figure_to_json(figure: Figure) -> dict[str, Any]:
    with ignoring_errors():
        if figure in notes.COPIES:
            return encode_chart(Chart(figure.get_suptitle() or None, [], {"copied figure"}))
        return encode_chart(_FigureReader(figure).read())
    return encode_chart(Chart(None, [], {"figure"}))


class _FigureReader:
    def __init__(self, figure: Any) -> None:
        self._figure = figure
        self._chart = Chart(shown_text(figure._suptitle), [])
        # Each visible axes with the one that holds it. Those of the figure itself come first.
        self._parents: dict[Any, Any] = {axes: None for axes in figure.axes if _is_in_view(axes)}
        pending = list(self._parents)
        for axes in pending:
            children = [one for one in (*axes.child_axes, *getattr(axes, "parasites", ())) if one.get_visible()]
            self._parents |= dict.fromkeys(children, axes)
            pending += children
        self._plots = {axes: Plot() for axes in self._parents if not hasattr(axes, "_colorbar")}
        self._order = {axes: place for place, axes in enumerate(self._plots)}
        self._readers: dict[Any, PlotReader] = {}

    def read(self) -> Chart:
        legends = dict(self._legends())
        legends_of = defaultdict(list)
        for legend in legends:
            for axes in legend.scope:
                legends_of[axes].append(legend)
        for axes, plot in self._plots.items():
            self._start(axes, plot, Names(axes, legends_of[axes]))
        with _unread_if_failing(self._chart, "legend"):
            Naming(self._readers).apply(list(legends))
        marks = [mark for reader in self._readers.values() for mark in reader.marks]
        for axes in (axes for axes in self._parents if axes not in self._plots):
            with _unread_if_failing(self._chart, "colour bar"):
                unread, words = read_color_bar(axes, marks)
                self._chart.unread |= unread
                _add_words(self._chart, words)
        for axes, plot in self._plots.items():
            self._finish(axes, plot)
        titles = self._titles_of_series()
        for legend, owner in legends.items():
            _account_for(legend, owner, titles)
        self._read_loose(self._figure)
        self._chart.plots = list(self._plots.values())
        described.amend(self._chart, self._plots, self._figure)
        return self._chart

    def _legends(self) -> Iterator[tuple[LegendReader, Chart | Plot]]:
        """Yield each legend with its owner, those of the plots first."""
        for axes, plot in self._plots.items():
            for legend in filter(_counts, dict.fromkeys((*axes.artists, axes.get_legend()))):
                if isinstance(legend, Legend):
                    yield LegendReader(legend, [axes, *self._twins(axes)]), plot
        for part in _parts(self._figure):
            inside = [axes for axes in self._plots if part in _holders(axes)]
            for legend in filter(_counts, dict.fromkeys((*part.legends, *part.artists))):
                if isinstance(legend, Legend):
                    yield LegendReader(legend, inside), self._chart

    def _twins(self, axes: Any) -> list[Any]:
        twins = {*axes._twinned_axes.get_siblings(axes), *getattr(axes, "parasites", ())}
        if isinstance(axes, SecondaryAxis) or axes in getattr(self._parents[axes], "parasites", ()):
            twins.add(self._parents[axes])
        return sorted((one for one in twins - {axes} if one in self._order), key=self._order.__getitem__)

    def _start(self, axes: Any, plot: Plot, names: Names) -> None:
        titles = axes.title, axes._left_title, axes._right_title
        headings = list(filter(None, map(shown_text, titles)))
        plot.title = next(iter(headings), None)
        _add_words(plot, headings[1:])
        plot.projection = "polar" if isinstance(axes, PolarAxes) else "geo" if isinstance(axes, GeoAxes) else None
        plot.projection = "3d" if axes.name == "3d" else plot.projection
        if problem := _unread_axes(axes, plot):
            plot.unread.add(problem)
            return
        frame = {*titles, axes.patch, *axes.spines.values(), *axes._axis_map.values(), getattr(axes, "gridlines", None)}
        stand_ins = getattr(axes, "_axislines", {}).values()
        frame |= {*stand_ins, *axes.child_axes}
        with _unread_if_failing(plot, "plot"):
            reader = PlotReader(axes, names)
            reader.read_marks([artist for artist in axes.get_children() if artist not in frame])
            self._readers[axes] = reader

    def _finish(self, axes: Any, plot: Plot) -> None:
        if axes in self._readers:
            with _unread_if_failing(plot, "plot"):
                self._readers[axes].finish(plot)
        order = self._order
        plot.twin_of = next((order[twin] for twin in self._twins(axes) if order[twin] < order[axes]), None)
        # An inset of the toolkit is an axes of the figure, which is placed by the one that it is in.
        holder = self._parents[axes] or getattr(getattr(axes.get_axes_locator(), "parent_axes", None), "axes", None)
        if plot.twin_of is None and holder in self._plots:
            plot.inset_of = order[holder]
        if plot.projection in ("polar", "geo"):
            plot.x.unit, plot.y.unit = "radians", "radians" if plot.projection == "geo" else None
        if len(order) > MAX_PLOTS_WITH_TICKS and (plot.x.ticks_differ or plot.y.ticks_differ):
            plot.unread.add("tick labels")
        labels = (shown_text(one.label) for one in getattr(axes, "_axislines", {}).values() if one.get_visible())
        _add_words(plot, [label for label in labels if label not in (plot.x.label, plot.y.label)])

    def _titles_of_series(self) -> set[str]:
        traits = [series.traits for plot in self._plots.values() for series in plot.series if series.type != "guide"]
        used = {str(one.get(name)) for one in traits for name in ("legend_title", "color_label", "size_label")}
        return used | {part for title in used for part in title.split(", ")}

    def _read_loose(self, root: Any) -> None:
        """Read what a figure and its subfigures draw outside all plots."""
        for part in reversed(list(_parts(root))):
            used = {part.patch, root._suptitle, *part.axes}
            plots = [plot for axes, plot in self._plots.items() if part in _holders(axes) and not self._parents[axes]]
            for name, text in (("x", part._supxlabel), ("y", part._supylabel)):
                for axis in (getattr(plot, name) for plot in plots):
                    if not axis.label and shown_text(text):
                        axis.label = text.get_text()
                        used.add(text)
            for artist in filter(_counts, part.get_children()):
                if artist not in used and not isinstance(artist, Legend | SubFigure):
                    self._read_loose_artist(artist)

    def _read_loose_artist(self, artist: Any) -> None:
        if isinstance(artist, Text) and draws_as_it_says(artist):
            _add_words(self._chart, [shown_text(artist)])
            if getattr(artist, "arrow_patch", None):
                self._chart.unread.add("arrow")
        elif isinstance(artist, OffsetBox | AnnotationBbox) and draws_as_it_says(artist):
            captions, unread = texts.read_box(None, artist)
            _add_words(self._chart, [caption.text for caption in captions])
            self._chart.unread |= unread
        else:
            self._chart.unread.add("plot" if isinstance(artist, _AxesBase) else unread_name(artist))


def _account_for(legend: LegendReader, owner: Chart | Plot, used: set[str]) -> None:
    """Report what of a legend no series holds."""
    _add_words(owner, [text for text in (legend.title, *legend.remarks) if text not in used])
    if not (legend.is_whole and all(entry.is_matched for entry in legend.entries)):
        owner.unread.add("legend")


@contextlib.contextmanager
def _unread_if_failing(owner: Chart | Plot, name: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        owner.unread.add(name)


def _unread_axes(axes: Any, plot: Plot) -> str | None:
    """Name the axes whose labelled coordinates may not be those of their artists."""
    helper = getattr(axes, "_grid_helper", None)
    if helper is not None and type(helper).__name__ != "GridHelperRectlinear":
        return "curved axes"
    if getattr(axes, "transAux", None) is not None and axes._children and axes.get_viewlim_mode() != "transform":
        return "parasite axes"
    is_known = plot.projection or isinstance(axes, SecondaryAxis) or axes.name == Axes.name
    return None if is_known else f"{axes.name} axes"


def _counts(artist: Any) -> bool:
    return artist is not None and is_shown(artist) and not isinstance(notes.ORIGINS.get(artist), notes.Decoration)


def _add_words(owner: Chart | Plot, words: list[Any]) -> None:
    if words := list(filter(None, words)):
        owner.annotations.append(Annotations(words))


def _parts(figure: Any) -> Iterator[Any]:
    """Yield a figure and its visible subfigures."""
    yield figure
    for part in figure.subfigs:
        if part.get_visible():
            yield from _parts(part)


def _holders(axes: Any) -> list[Any]:
    """Return the subfigures that an axes is in, and its figure."""
    holders = [axes.get_figure(root=False)]
    while isinstance(holders[-1], SubFigure):
        holders.append(vars(holders[-1])["_parent"])
    return holders


def _is_in_view(axes: Any) -> bool:
    return all(one.get_visible() for one in (axes, *_holders(axes)))
