"""A matplotlib figure as a chart."""

from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axes._secondary_axes import SecondaryAxis
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from firecell_guest._results.charts.encoding import encode_chart
from firecell_guest._results.charts.model import Chart, Plot
from firecell_guest._results.charts.mpl.described import amend
from firecell_guest._results.charts.mpl.legends import LegendNames
from firecell_guest._results.charts.mpl.notes import COPIES, ORIGINS, Decoration
from firecell_guest._results.charts.mpl.plot import PlotReader, is_shown, title_of, unread_name
from firecell_guest._results.charts.watching import ignoring_errors


def figure_to_json(figure: Figure) -> dict[str, Any]:
    with ignoring_errors():
        return encode_chart(_read(figure))
    return encode_chart(Chart(None, [], {"figure"}))


def _read(figure: Figure) -> Chart:
    if figure in COPIES:
        return Chart(figure.get_suptitle() or None, [], {"copied figure"})
    shown = [axes for axes in figure.axes if axes.get_visible() and not hasattr(axes, "_colorbar")]
    legends = [legend for legend in figure.legends if not isinstance(ORIGINS.get(legend), Decoration)]
    names = LegendNames([*legends, *(one for axes in shown for one in _legends(axes))], _container_labels(shown))
    plots = [_read_plot(axes, names) for axes in shown]
    chart = Chart(figure.get_suptitle() or None, plots, _loose_names(figure))
    known = {label for plot in plots for series in plot.series for label in series.columns.get("labels", [])}
    known |= {series.label for plot in plots for series in plot.series}
    if not all(names.are_all_in(legend, known) for legend in legends):
        chart.unread.add("legend")
    for place, (axes, plot) in enumerate(zip(shown, plots, strict=True)):
        if not all(names.are_all_in(legend, known) for legend in _legends(axes)):
            plot.unread.add("legend")
        twins = axes._twinned_axes.get_siblings(axes)  # type: ignore[attr-defined]
        plot.twin_of = next((earlier for earlier in range(place) if shown[earlier] in twins), None)
        plot.x.label = plot.x.label or figure.get_supxlabel() or None
        plot.y.label = plot.y.label or figure.get_supylabel() or None
    amend(chart, dict(zip(shown, plots, strict=True)), figure)
    return chart


def _read_plot(axes: Axes, names: LegendNames) -> Plot:
    plot = Plot(title_of(axes), unread={f"{axes.name} axes"})
    if axes.name == "rectilinear":
        with ignoring_errors():
            plot = PlotReader(axes, names).read()
    for child in axes.child_axes:
        if not hasattr(child, "_colorbar"):
            plot.unread.add("secondary axis" if isinstance(child, SecondaryAxis) else "inset axes")
    return plot


def _legends(axes: Axes) -> list[Legend]:
    return [one for one in (*axes.artists, axes.get_legend()) if isinstance(one, Legend) and one.get_visible()]


def _container_labels(plots: list[Axes]) -> dict[Artist, Any]:
    containers = [container for axes in plots for container in axes.containers if isinstance(container, tuple)]
    return {piece: container.get_label() for container in containers for piece in container.get_children()}


def _loose_names(figure: Any) -> set[str]:
    headings = (figure._suptitle, figure._supxlabel, figure._supylabel) if figure.figure is figure else ()
    loose = [*figure.texts, *figure.lines, *figure.patches, *figure.images, *figure.artists]
    loose = [artist for artist in loose if not isinstance(ORIGINS.get(artist), Decoration)]
    found = {unread_name(artist) for artist in loose if is_shown(artist) and artist not in headings}
    return found.union(*map(_loose_names, figure.subfigs))
