"""Notes on plotnine's plots. It draws on linear axes, with positions and colours that its scales have worked out."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.grammar.geoms import kind_of, read_geom
from firecell_guest._results.charts.grammar.marks import (
    Converter,
    Mapping,
    Marks,
    array_of,
    category_converter,
    literal_colors,
    turn,
)
from firecell_guest._results.charts.model import (
    Annotations,
    Column,
    Floats,
    Shape,
    difference,
    floats,
    objects,
    round_off,
)
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.axis import durations
from firecell_guest._results.charts.mpl.described import (
    by_axes,
    layers_in,
    note_heading,
    note_layer,
    note_legend,
    panel_of,
)
from firecell_guest._results.charts.saved import with_chart
from firecell_guest._results.charts.watching import ignoring_errors, wrap

_CHANNELS = {
    "fill": "colors",
    "color": "colors",
    "size": "sizes",
    "alpha": "opacity",
    "shape": "shape",
    "linetype": "line_style",
    "stroke": "stroke_width",
}
_POSITIONS = [axis + end for axis in "xy" for end in ("", "min", "max", "end", "intercept")]
# What a column held before a position or a scale replaced it travels with the rows, under its name after this prefix.
_OWN = "_firecell_"


@dataclass
class _Drawing:
    """What is gathered while a plot is drawn: each layer's rows and artists, and each scale's labels and zone."""

    layers: list[tuple[Any, pd.DataFrame, list[Any]]] = field(default_factory=list)
    labels: dict[int, dict[Any, str]] = field(default_factory=dict)
    zones: dict[str, Any] = field(default_factory=dict)


_drawing: ContextVar[_Drawing | None] = ContextVar("drawing", default=None)


def install(plotnine: ModuleType) -> None:
    layers = sys.modules["plotnine.layer"]
    wrap(plotnine.ggplot, "draw", _draw)
    wrap(plotnine.ggplot, "_draw_figure_background", _finish)
    wrap(layers.layer, "compute_statistic", _compute_statistic)
    wrap(layers.layer, "compute_position", _compute_position)
    wrap(layers.Layers, "transform", _transform)
    wrap(layers.Layers, "map", _map)
    wrap(layers.layer, "draw", _draw_layer)
    wrap(sys.modules["plotnine.scales.scale_discrete"].scale_discrete, "get_labels", _get_labels)
    wrap(sys.modules["plotnine.scales.scale_continuous"].scale_continuous, "get_labels", _get_labels)
    wrap(plotnine.ggplot, "_repr_mimebundle_", _bundle)


def install_compositions(composition: ModuleType) -> None:
    wrap(composition.Compose, "_repr_mimebundle_", _bundle)


def _bundle(bundle: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return with_chart(functools.partial(bundle, *arguments, **options))


def _keep(layer: Any, columns: Any) -> None:
    if _drawing.get():
        with ignoring_errors():
            frame = layer.data
            if kept := {_OWN + name: frame[name] for name in columns if name in frame and _OWN + name not in frame}:
                layer.data = frame.assign(**kept)


def _transform(transform: Callable[..., None], layers: Any, scales: Any) -> None:
    """Note which times have a zone. A scale takes those without one for UTC."""
    if drawing := _drawing.get():
        with ignoring_errors():
            for name, column in (item for layer in layers for item in layer.data.items()):
                if (scale := scales.get_scales(name)) and isinstance(column.dtype, pd.DatetimeTZDtype):
                    drawing.zones.setdefault(scale.aesthetics[0], column.dtype.tz)
    transform(layers, scales)


def _compute_statistic(compute: Callable[..., None], layer: Any, /, *arguments: Any) -> None:
    # This statistic jitters the points itself.
    if type(layer.stat).__name__ == "stat_sina":
        _keep(layer, "xy")
    compute(layer, *arguments)
    # A box plot drops the outliers that it will not draw.
    _keep(layer, ["outliers"])


def _compute_position(compute: Callable[..., None], layer: Any, /, *arguments: Any) -> None:
    if type(layer.position).__name__ != "position_identity":
        _keep(layer, _POSITIONS)
    compute(layer, *arguments)


def _map(map_rows: Callable[..., None], layers: Any, scales: Any) -> None:
    for layer in layers:
        _keep(layer, [name for name in _CHANNELS if scales.get_scales(name)])
    map_rows(layers, scales)


def _get_labels(get: Callable[..., Any], scale: Any, breaks: Any = None) -> Any:
    labels = get(scale, breaks)
    if (drawing := _drawing.get()) and breaks is not None:
        with ignoring_errors():
            drawing.labels[id(scale)] = dict(zip(breaks, map(str, labels), strict=True))
    return labels


def _draw_layer(draw: Callable[..., None], layer: Any, /, *arguments: Any) -> None:
    with notes.recording() as drawn:
        draw(layer, *arguments)
    notes.mark(drawn, notes.Unread(kind_of(layer.geom)))
    if drawing := _drawing.get():
        drawing.layers.append((layer, layer.data, drawn))
        layer.data = layer.data.drop(columns=[name for name in layer.data if str(name).startswith(_OWN)])


def _draw(draw: Callable[..., Any], plot: Any, /, *arguments: Any, **options: Any) -> Any:
    token = _drawing.set(_Drawing())
    try:
        return draw(plot, *arguments, **options)
    finally:
        _drawing.reset(token)


def _finish(finish: Callable[..., None], plot: Any) -> None:
    """Take the notes once all is drawn, which is before `draw` shows the figure."""
    finish(plot)
    if drawing := _drawing.get():
        with ignoring_errors():
            _note_headings(plot)
        with ignoring_errors():
            _note_layers(plot, drawing)


def _note_headings(plot: Any) -> None:
    targets, layout = plot.theme.targets, plot.layout.layout
    notes.mark([targets.plot_background, *targets.panel_border], notes.Decoration())
    for role, text in (("title", targets.plot_title), ("x", targets.axis_title_x), ("y", targets.axis_title_y)):
        if text:
            note_heading(text, role, plot.axs)
    is_grid = type(plot.facet).__name__ == "facet_grid"
    for strips, role, line in ((targets.strip_text_y, "row", "ROW"), (targets.strip_text_x, "column", "COL")):
        lines = dict(zip(plot.axs, layout[line if is_grid else "PANEL"], strict=True))
        for strip in strips:
            note_heading(strip, role, [axes for axes in plot.axs if lines[axes] == lines[strip.draw_info.ax]])
    for box in targets.legends.boxes if targets.legends else ():
        note_legend(box, plot.axs)


def _note_layers(plot: Any, drawing: _Drawing) -> None:
    is_flipped = any(kind.__name__ == "coord_flip" for kind in type(plot.coordinates).__mro__)
    panels = {}
    for axes, views in zip(plot.axs, plot.layout.panel_params, strict=True):
        converters = [_note_axis(axes, name, getattr(views, name), plot.coordinates, drawing) for name in "xy"]
        panels[axes] = (converters[::-1] if is_flipped else converters), plot.coordinates.backtransform_range(views).x
    earlier = {axes: layers_in(axes) for axes in plot.axs}
    for layer, frame, drawn in drawing.layers:
        pieces = by_axes(drawn)
        with ignoring_errors():
            everything = Marks(_own_rows(layer, frame), floats, floats, list(_mappings(plot, layer, frame, drawing)))
            for panel, places in frame.groupby("PANEL", observed=True).indices.items():
                with ignoring_errors():
                    axes, marks = plot.axs[int(panel) - 1], everything.only(places)  # type: ignore[call-overload]
                    (marks.x, marks.y), x_range = panels[axes]
                    marks.unread = set()
                    _unstack(layer, marks, plot.layout.get_scales(panel).y)
                    found = read_geom(layer, marks, x_range)
                    if any(getattr(one, "type", None) == "guide" or isinstance(one, Shape) for one in found):
                        # These have no field for the title of their legend.
                        found.append(Annotations([one.title for one in marks.mappings if one.has_legend and one.title]))
                    for one in found if is_flipped else ():
                        turn(one)
                    note_layer(pieces[axes], found, kind_of(layer.geom), marks.all_unread())
    # A plot keeps its figure after `draw`, and is then drawn over itself each time.
    for axes in (axes for axes in plot.axs if earlier[axes]):
        checksums = {layer.checksum for layer in layers_in(axes) if layer not in earlier[axes]}
        for artists in (artists for layer, artists in earlier[axes].items() if layer.checksum in checksums):
            notes.mark(artists, notes.Decoration())


def _note_axis(axes: Any, name: str, view: Any, coordinates: Any, drawing: _Drawing) -> Converter:
    panel, scale, bend = panel_of(axes), view.scale, getattr(coordinates, f"trans_{name}", None)
    ticks = floats(view.breaks)
    positions = floats(bend.inverse(ticks)) if bend else ticks
    if not hasattr(scale, "_trans"):
        categories = {float(place): str(level) for place, level in enumerate(view.limits, 1)}
        categories |= {
            place: str(label) for place, label in zip(positions.tolist(), view.labels, strict=False) if label
        }
        panel.scales[name], panel.categories[name] = "category", categories
        return category_converter(categories)
    convert = functools.partial(_inverse, scale, drawing)
    kinds = [type(one).__name__.removesuffix("_trans") for one in (scale._trans, bend) if one]
    if kinds := [kind for kind in kinds if kind != "identity"]:
        panel.ticks[name] = (ticks, convert(positions))
        kind = "log" if kinds[-1].rstrip("0123456789") == "log" else kinds[-1]
        panel.scales[name] = "linear" if kind in ("reverse", "timedelta", "pd_timedelta") else kind
    return convert


def _inverse(scale: Any, drawing: _Drawing, positions: Floats) -> Column:
    match type(scale._trans).__name__:
        case "identity_trans":
            return positions
        case "datetime_trans":
            moments = np.datetime64(0, "us") + durations(np.where(np.isinf(positions), np.nan, positions), positions)
            zone = drawing.zones.get(scale.aesthetics[0])
            return pd.DatetimeIndex(moments, tz="UTC").tz_convert(zone) if zone else moments
        case "timedelta_trans" | "pd_timedelta_trans":
            return durations(positions, positions)  # type: ignore[no-any-return]
    return round_off(floats(scale.inverse(positions)))


def _own_rows(layer: Any, frame: pd.DataFrame) -> dict[str, Any]:
    rows = {str(name): array_of(column) for name, column in frame.items()}
    if _OWN + "outliers" in rows:
        rows["total_outliers"] = np.array([len(some) for some in rows[_OWN + "outliers"]])
    is_stack = hasattr(layer.position, "fill")
    for name in (name for name in _POSITIONS if name in frame):
        rows[name] = drawn = floats(frame[name])
        if is_stack and name[0] == "y":
            rows[f"stacked {name}"] = drawn
        # Stacking gives a range a new meaning, so that stays as drawn.
        if _OWN + name in frame and not (is_stack and name in ("ymin", "ymax")):
            rows[name] = np.where(np.isnan(drawn), np.nan, floats(frame[_OWN + name]))
    return rows


def _unstack(layer: Any, marks: Marks, scale: Any) -> None:
    """Tell whether rows are stacked, and give those of a filled stack their shares."""
    rows = marks.rows
    if "stacked y" in rows and "stacked ymax" in rows:
        marks.stacked = bool(pd.Index(rows["x"]).has_duplicates)
        if layer.position.fill:
            low, high, own = (floats(marks.y(rows[name])) for name in ("ymin", "ymax", "y"))
            rows["y"] = floats(scale.transform(np.sign(own) * np.abs(difference(high, low))))


def _mappings(plot: Any, layer: Any, frame: pd.DataFrame, drawing: _Drawing) -> Iterator[Mapping]:
    guides = {name: one for (_, name), (_, one) in plot.guides._lookup.items() if hasattr(one, "key")}
    geom = layer.geom
    for name, channel in _CHANNELS.items():
        is_used, scale = name in geom.DEFAULT_AES, plot.scales.get_scales(name)
        is_literal = _OWN + name not in frame or name in geom.aes_params
        if is_literal or (type(scale).__name__.endswith("_identity") and name not in guides):
            if is_used and name in frame and name not in layer.mapping._scaled:
                yield from _literal(channel, frame[name])
            continue
        values, shown = frame[_OWN + name], layer.show_legend
        is_listed = (shown.get(name) if isinstance(shown, dict) else shown) is not False
        has_legend = is_used and name in guides and is_listed
        title = guides[name].title if name in guides else scale.name or getattr(plot.labels, name, None)
        title = str(title) if title else None
        labels = drawing.labels.get(id(scale), {})
        if not hasattr(scale, "_trans"):
            codes, levels = pd.factorize(values, sort=values.dtype != object, use_na_sentinel=False)
            ranks = {level: rank for rank, level in enumerate(labels)}
            order = np.argsort([ranks.get(level, len(ranks)) for level in levels], kind="stable")
            texts = objects(labels.get(level, str(level)) for level in levels)
            mapping = Mapping(channel, title, np.argsort(order)[codes], texts[order], has_legend)
            if is_used and channel == "colors" and not has_legend:
                mapping.palette = frame[name].iloc[np.unique(mapping.values, return_index=True)[1]].fillna("none")
            yield mapping
        elif is_used:
            mapping = Mapping(channel, title, _inverse(scale, drawing, floats(values)), has_legend=has_legend)
            yield mapping.with_samples(_inverse(scale, drawing, floats(list(labels))), labels.values())


def _literal(channel: str, values: "pd.Series[Any]") -> list[Mapping]:
    if channel == "colors":
        return literal_colors(values)
    return [Mapping(channel, None, values.to_numpy(), has_legend=False)] if values.nunique() > 1 else []
