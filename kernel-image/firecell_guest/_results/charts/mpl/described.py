"""What a watcher described from a library's own data. It is reported only while the artists are as they were drawn."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.category import StrCategoryFormatter
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.text import Text

from firecell_guest._results.charts.grammar.value_labels import as_annotations, without_repeats
from firecell_guest._results.charts.model import Annotations, Chart, Plot, Series, Shape, Unreadable, floats, objects
from firecell_guest._results.charts.mpl import geometry, ticks
from firecell_guest._results.charts.mpl.axis import AxisReader
from firecell_guest._results.charts.mpl.legends import given_name
from firecell_guest._results.charts.mpl.notes import (
    ORIGINS,
    SOURCE_DATA,
    Described,
    Heading,
    Layer,
    Panel,
    SourceData,
    mark,
)
from firecell_guest._results.charts.mpl.styles import is_shown
from firecell_guest._results.charts.watching import wrap

_KINDS = {kind.__name__: kind for kind in (Series, Annotations, Shape)}


def watch_clearing() -> None:
    def clear(method: Callable[[Axes], None], axes: Axes) -> None:
        ORIGINS.pop(axes, None)
        method(axes)

    wrap(Axes, "clear", clear)


def note_series(artists: list[Artist], series: list[tuple[Series, dict[str, str]]], name: str) -> None:
    """Note the series that artists draw, each with the axis, `x` or `y`, of every column that holds positions."""
    mark(artists, Described([{**vars(one), "axes": axes} for one, axes in series], name, _checksum(artists)))


def note_layer(artists: list[Any], drawn: Iterable[Any], name: str, unread: Iterable[str] = ()) -> None:
    """Note the series, annotations and shapes that artists draw, which are already in the user's terms."""
    parts = [(type(one).__name__, vars(one)) for one in drawn]
    mark(artists, Layer(parts, name, _checksum(artists), list(unread)))
    for artist in artists[:1]:
        panel_of(artist.axes)


def by_axes(artists: Iterable[Artist]) -> dict[Any, list[Artist]]:
    found = defaultdict(list)
    for artist in artists:
        found[artist.axes].append(artist)
    return found


def panel_of(axes: Axes) -> Panel:
    if not isinstance(panel := ORIGINS.get(axes), Panel):
        panel = ORIGINS[axes] = Panel()
    return panel


def note_heading(artist: Artist, role: str, plots: Iterable[Axes]) -> Heading:
    heading = ORIGINS[artist] = Heading(role)
    for axes in plots:
        panel_of(axes).headings.append(heading)
    return heading


def note_legend(legend: Artist, plots: Iterable[Axes]) -> None:
    note_heading(legend, "legend", plots).texts = _texts_in(legend)


def read_described(
    origin: Described, pieces: list[Artist], x: AxisReader, y: AxisReader, rename: Callable[[str | None], str | None]
) -> list[Series]:
    if _checksum(pieces) != origin.checksum:
        raise Unreadable(origin.name)
    found, given = [], SOURCE_DATA.get(pieces[0], SourceData())
    for part in origin.parts:
        columns, traits, titles = (dict(part[name]) for name in ("columns", "traits", "titles"))
        series = Series(part["type"], given_name(rename(part["label"] or given.label)), columns, traits, titles)
        series.traits["legend_title"] = series.traits.get("legend_title") or given.legend_title
        for name, axis in part["axes"].items():
            reader, column = x if axis == "x" else y, series.columns[name]
            if column.dtype == object:
                series.columns[name] = objects(map(reader.measures, column))
            else:
                series.columns[name] = (reader.points if name in ("x", "y", "x2", "y2", "label") else reader.measures)(
                    floats(column)
                )
        found.append(series)
    return found


def amend(chart: Chart, plots: dict[Axes, Plot], figure: Figure) -> None:
    """Add the layers, scales and headings of the plots that a library laid out in its own way."""
    panels = {axes: panel for axes in plots if isinstance(panel := ORIGINS.get(axes), Panel)}
    if not panels:
        return
    loose = [*_loose(figure), *(text for axes in panels for text in (axes.title, *axes.texts))]
    shown = {id(origin): one for one in loose if isinstance(origin := ORIGINS.get(one), Heading) and is_shown(one)}
    for heading in next(iter(panels.values())).headings:
        if heading.role == "title" and id(heading) in shown and _heads_all(heading, plots):
            chart.title = chart.title or _texts_in(shown[id(heading)])[0]
    for axes, panel in panels.items():
        plot = plots[axes]
        _restore_axes(plot, panel, axes)
        _add_layers(plot, axes)
        titles = [] if axes.title in ORIGINS and axes.get_title() else [("own", plot.title)]
        has_own = any(text for _, text in titles)
        for heading in (heading for heading in panel.headings if id(heading) in shown):
            texts = _texts_in(shown[id(heading)])
            if has_own and heading.role == "column" and heading.texts not in ([], texts):
                # The cell gave each plot a title, so that of the top one no longer heads its column.
                continue
            if heading.role == "legend":
                _rename(plot, heading.texts, texts)
            elif heading.role in ("x", "y"):
                getattr(plot, heading.role).label = texts[0]
            elif not (heading.role == "title" and texts[0] == chart.title):
                titles.append((heading.role, texts[0]))
        plot.title = " | ".join(text for _, text in dict.fromkeys(titles) if text) or None


def _heads_all(heading: Heading, plots: Iterable[Axes]) -> bool:
    return all(heading in getattr(ORIGINS.get(axes), "headings", ()) for axes in plots)


def _restore_axes(plot: Plot, panel: Panel, axes: Axes) -> None:
    is_renamed = False
    for name in "xy":
        axis, (places, labels) = getattr(plot, name), plot.ticks.get(name, (floats([]), []))
        # Any other scale was set by the cell afterwards.
        if axis.scale in ("linear", "function", "category"):
            axis.scale = panel.scales.get(name, axis.scale)
        if panel.has_hidden_labels:
            axis.label = getattr(axes, f"{name}axis").get_label_text() or axis.label
        if names := panel.categories.get(name):
            axis.ticks_differ = False
            is_relabelled = not isinstance(getattr(axes, f"{name}axis").get_major_formatter(), StrCategoryFormatter)
            if is_relabelled and any(
                names.get(place, label) != label for place, label in zip(places, labels, strict=True)
            ):
                is_renamed = True
        elif name in panel.ticks:
            drawn, values = panel.ticks[name]
            tick, known = np.nonzero(np.isclose(floats(places)[:, None], drawn, rtol=1e-12, atol=1e-12))
            plot.ticks[name] = (values[known], [labels[one] for one in tick])
            spelled = dict(zip(*plot.ticks[name], strict=True)) if values.dtype.kind == "f" else {}
            axis.ticks_differ = not ticks.spell_positions(spelled)
    if is_renamed:
        plot.unread.add("tick labels")
    elif not (plot.x.ticks_differ or plot.y.ticks_differ):
        plot.unread.discard("tick labels")
    if panel.ticks and (plot.series or plot.shapes or any(some.places for some in plot.annotations)):
        # What the cell drew itself is placed in logarithms or days, which only the library could turn back.
        plot.series, plot.shapes = [], []
        plot.annotations = [Annotations(some.texts) for some in plot.annotations]
        plot.unread.add("added artists")


def layers_in(axes: Axes) -> dict[Layer, list[Artist]]:
    """Return each layer's visible artists."""
    layers: dict[Layer, list[Artist]] = defaultdict(list)
    for artist in axes.get_children():
        if isinstance(origin := ORIGINS.get(artist), Layer) and is_shown(artist):
            layers[origin].append(artist)
    return layers


def _add_layers(plot: Plot, axes: Axes) -> None:
    found: list[object] = []
    for layer, artists in layers_in(axes).items():
        if _checksum(artists) == layer.checksum:
            plot.unread.update(layer.unread)
            found += [_KINDS[kind](**fields) for kind, fields in layer.parts]
        else:
            plot.unread.add(layer.name)
    found = as_annotations(found)
    plot.series[:0] = series = [replace(one, traits=dict(one.traits)) for one in found if isinstance(one, Series)]
    plot.annotations[:0] = [one for one in found if isinstance(one, Annotations)]
    plot.annotations = without_repeats(plot.annotations, series)
    plot.shapes[:0] = [one for one in found if isinstance(one, Shape)]


def _rename(plot: Plot, before: list[str], now: list[str]) -> None:
    """Follow the cell's changes to a legend's texts."""
    if before == now:
        return
    names = dict(zip(before, now, strict=False))
    if len(before) != len(now) or len(names) < len(set(zip(before, now, strict=True))):
        plot.unread.add("legend")
        return

    def renamed(text: str | None) -> str | None:
        return text and (names[text] if text in names else ", ".join(names.get(one, one) for one in text.split(", ")))

    for series in plot.series:
        series.label = renamed(series.label)
        for trait in series.traits.keys() & {"legend_title", "color_label", "size_label"}:
            series.traits[trait] = renamed(series.traits[trait])


def _texts_in(artist: Artist) -> list[str]:
    return [artist.get_text()] if isinstance(artist, Text) else [text.get_text() for text in artist.findobj(Text)]


def _loose(figure: Any) -> Iterator[Artist]:
    yield from (*figure.texts, *figure.artists, *figure.legends)
    for part in figure.subfigs:
        yield from _loose(part)


def _checksum(artists: Iterable[Artist]) -> int:
    """Sum up where the visible artists are and what they say."""
    total = 0
    for artist in filter(is_shown, artists):
        if isinstance(artist, Text):
            total += zlib.crc32(ascii((artist.get_text(), floats(artist.get_unitless_position()).tolist())).encode())
        elif isinstance(artist, PathCollection):
            total += zlib.crc32(np.asarray(artist.get_offsets()).tobytes())
        elif isinstance(artist, AxesImage):
            total += zlib.crc32(np.asarray(artist.get_array()).tobytes())
        else:
            total += 1 + geometry.checksum([artist], "xy")
    return total
