"""A Plotly specification as a chart. Whatever no reader accounts for is named as unread."""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd

from firecell_guest._results.charts.model import Annotations, Axis, Chart, Plot, Series
from firecell_guest._results.charts.plotly import bars, distributions, grids, histograms, points, tables, wholes
from firecell_guest._results.charts.plotly.attributes import Spec, Trace
from firecell_guest._results.charts.plotly.headings import take_headings
from firecell_guest._results.charts.plotly.labels import or_unread
from firecell_guest._results.charts.plotly.legends import Legends
from firecell_guest._results.charts.plotly.overlays import Overlays, add_scene_notes
from firecell_guest._results.charts.plotly.subplots import Figure, Subplot

_Reader = Callable[[Trace, Subplot], list[Series]]
_TYPES: dict[_Reader, str] = {
    points.read_scatter: (
        "scatter scattergl scatter3d scatterpolar scatterpolargl scatterternary scattergeo scattermap scattermapbox"
    ),
    bars.read_bars: "bar barpolar funnel waterfall",
    bars.read_candlesticks: "candlestick ohlc",
    histograms.read_histogram: "histogram",
    histograms.read_histogram_2d: "histogram2d histogram2dcontour",
    distributions.read_boxes: "box",
    distributions.read_violins: "violin",
    grids.read_grid: "heatmap contour",
    grids.read_surface: "surface",
    grids.read_mesh: "mesh3d",
    grids.read_volume: "isosurface volume",
    grids.read_vectors: "cone quiver",
    grids.read_regions: "choropleth choroplethmap choroplethmapbox",
    wholes.read_pie: "pie funnelarea",
    wholes.read_hierarchy: "sunburst treemap icicle",
    wholes.read_sankey: "sankey",
    tables.read_table: "table",
    tables.read_parallel: "parcoords parcats",
    tables.read_indicator: "indicator",
}
_READERS = {kind: reader for reader, kinds in _TYPES.items() for kind in kinds.split()}
_MOST_PLOTS_WITH_INSETS = 36
_LAYOUT_EXTRAS = {"images": "image", "updatemenus": "controls", "sliders": "controls"}


def read_plotly(spec: Spec) -> Chart:
    with np.errstate(all="ignore"):
        return _FigureReader(spec).read()


class _FigureReader:
    def __init__(self, spec: Spec) -> None:
        self._figure = Figure(spec)
        self._layout = self._figure.layout
        self._legends = Legends(self._figure)
        self._chart = Chart(self._layout.text("title.text"), [], {"other frames"} if spec.get("frames") else set())
        self._matrix_axes: dict[Subplot, tuple[Axis, Axis]] = {}

    def read(self) -> Chart:
        figure, chart = self._figure, self._chart
        if not figure.subplots:
            figure.on_axes("x", "y")
        for key, subplot in list(figure.subplots.items()):
            if subplot.traces and subplot.traces[0].type == "splom":
                self._read_matrix(subplot)
                if not subplot.plot.unread:
                    del figure.subplots[key]
            else:
                self._read_traces(subplot)
        self._read_overlays()
        for subplot in figure.subplots.values():
            self._describe_axes(subplot)
            chart.plots.append(subplot.plot)
        self._relate_plots()
        self._legends.add_the_rest(chart)
        if subtitle := self._layout.text("title.subtitle.text"):
            chart.annotations.insert(0, Annotations([subtitle]))
        visibilities = [one.get("visible") for one in (*figure.traces, *self._layout.peek("shapes", []))]
        if "legendonly" in visibilities:
            chart.unread.add("hidden series")
        chart.unread |= {name for key, name in _LAYOUT_EXTRAS.items() if self._layout.items(key)}
        self._layout.skip("barnorm", "hiddenlabels")
        chart.unread |= self._layout.unread()
        return chart

    def _read_traces(self, subplot: Subplot) -> None:
        plot = subplot.plot
        read: dict[Trace, list[Series]] = {}
        # These are drawn as shapes or text.
        accounted: set[Trace] = set()
        for trace in subplot.traces:
            if trace.type not in _READERS:
                plot.unread.add(trace.type)
            elif trace.type in ("bar", "histogram", "funnel", "barpolar") or not points.is_transparent(trace, subplot):
                others = len(plot.shapes) + len(plot.annotations)
                with or_unread(plot, trace.type):
                    read[trace] = _READERS[trace.type](trace, subplot)
                    plot.annotations += [Annotations([title])] if (title := tables.own_title(trace)) else []
                    plot.unread |= trace.unread()
                if len(plot.shapes) + len(plot.annotations) > others:
                    accounted.add(trace)
        bars.arrange_bars(subplot, read)
        for trace in subplot.traces:
            found = list(filter(_has_marks, read.get(trace, [])))
            if found or trace in accounted or plot.unread:
                self._legends.name(trace, found)
            plot.series += found
        if plot.projection == "geo" and not (plot.series or plot.shapes or plot.annotations or plot.unread):
            plot.unread.add("map outlines")

    def _read_matrix(self, subplot: Subplot) -> None:
        (trace,) = subplot.traces
        with or_unread(subplot.plot, "splom"):
            for ids, (x, y, series) in tables.read_matrix(trace, subplot).items():
                cell = self._figure.on_axes(*ids)
                cell.domain = None
                cell.plot.series.append(series)
                self._matrix_axes.setdefault(cell, (x, y))
                self._legends.name(trace, [series])
            self._chart.unread |= trace.unread() | subplot.plot.unread
            subplot.plot.unread = set()

    def _read_overlays(self) -> None:
        subplots = list(self._figure.subplots.values())
        overlays, outside = Overlays(self._figure, self._chart), Plot(unread=self._chart.unread)
        for note in take_headings(subplots, self._layout.items("annotations")):
            with or_unread(outside, "text"):
                overlays.add_note(note)
        for shape in self._layout.items("shapes") + self._layout.items("selections"):
            with or_unread(outside, "shape"):
                overlays.add_shape(shape)
        for subplot in subplots:
            if subplot.plot.projection == "3d":
                add_scene_notes(subplot)
            if subplot.traces and (title := tables.own_title(subplot.traces[0])) and not subplot.plot.title:
                subplot.plot.title, subplot.plot.annotations = title, subplot.plot.annotations[1:]

    def _describe_axes(self, subplot: Subplot) -> None:
        plot = subplot.plot
        for name, scale in subplot.scales.items():
            axis = scale.axis()
            if subplot in self._matrix_axes:
                own = self._matrix_axes[subplot][name == "y"]
                axis.label, axis.scale = axis.label or own.label, own.scale
            elif name in subplot.ids:
                axis.label = axis.label or self._shared_label(subplot.ids[name])
            setattr(plot, name, axis)
            with or_unread(plot, "tick labels"):
                scale.add_ticks(plot, name)
        if plot.projection == "polar" and subplot.scales["x"].is_numeric:
            plot.x.unit = points.angle_unit(subplot)

    def _shared_label(self, axis_id: str) -> str | None:
        """Return the title of the axis that this one matches, as facets have one title for all."""
        return self._figure.scale(self._figure.leader_of(axis_id)).axis().label

    def _relate_plots(self) -> None:
        """Find the plots that are drawn over or inside others. The title of a figure with one plot is that plot's."""
        firsts: dict[object, int] = {}
        subplots = list(self._figure.subplots.values())
        for place, subplot in enumerate(subplots):
            home = tuple(map(self._figure.base_of, subplot.ids.values())) or place
            if (first := firsts.setdefault(home, place)) != place:
                subplot.plot.twin_of = first
            elif subplot.domain:
                hosts = itertools.islice(firsts.values(), _MOST_PLOTS_WITH_INSETS)
                subplot.plot.inset_of = next((at for at in hosts if _is_inside(subplot, subplots[at])), None)
        if len(firsts) == 1 and not subplots[0].plot.title:
            subplots[0].plot.title, self._chart.title = self._chart.title, None


def _has_marks(series: Series) -> bool:
    """Tell whether a series has any point with a place. One that has none is there for its entry in the legend."""
    places = [series.columns[name] for name in "xy" if name in series.columns]
    return series.size > 0 and all(not pd.isna(one[0]) or not pd.isna(one).all() for one in places)


def _is_inside(inner: Subplot, outer: Subplot) -> bool:
    if not inner.domain or not outer.domain or inner.domain == outer.domain:
        return False
    return all(
        outer.domain[name][0] <= low and high <= outer.domain[name][1] for name, (low, high) in inner.domain.items()
    )
