"""A Vega-Lite specification as a chart: the cells of its panels become plots."""

import contextlib
from collections.abc import Iterator
from typing import Any

from firecell_guest._results.charts.model import Annotations, Chart, Plot, Shape, Unreadable, floats
from firecell_guest._results.charts.vega import engine, plain
from firecell_guest._results.charts.vega.channels import (
    Spec,
    axis_of,
    has_two_sides,
    is_discrete,
    is_prebinned,
    is_time,
    text_of,
    title_expression,
    title_of,
    type_of,
    with_title,
)
from firecell_guest._results.charts.vega.legends import Legend
from firecell_guest._results.charts.vega.marks import MarkReader, shares
from firecell_guest._results.charts.vega.rows import Cell, Rows, constant, in_user_terms, zones_of
from firecell_guest._results.charts.vega.texts import read_text
from firecell_guest._results.charts.vega.units import Unit
from firecell_guest._results.charts.vega.views import Layout, Panel


def read_vega_lite(spec: Spec) -> Chart:
    return _ChartReader(Layout(spec)).read()


class _ChartReader:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._config = layout, layout.config
        self._plots: list[Plot] = []
        self._expressions = self._title_expressions()
        self._found = self._evaluate()

    def read(self) -> Chart:
        layout = self._layout
        for panel in layout.panels:
            self._read_panel(panel)
        title, subtitle = self._titles(layout.title)
        texts = list(filter(None, (subtitle, *(text for one in layout.headings for text in self._titles(one)))))
        unread = {"title"} if any(one not in self._found.texts for one in self._expressions) else set()
        return Chart(title, self._plots, unread, [Annotations(texts)] if texts else [])

    def _evaluate(self) -> engine.Evaluation:
        """Have Vega work out every unit, unless none needs it. If it cannot, the plain ones are still read."""
        found, layout, expressions = engine.Evaluation(), self._layout, self._expressions
        for unit in layout.units:
            if unit.data and unit.data.keys() <= {"name", "format"} and layout.rows_of(unit.data) is None:
                unit.unread = "external data"
        readable = [(unit, panel) for panel in layout.panels for unit in panel.units if not unit.unread]
        for unit, panel in readable:
            with contextlib.suppress(plain.NeedsVega, Unreadable, ArithmeticError, TypeError, ValueError):
                found.rows[unit] = plain.evaluate(unit, panel, layout)
        if expressions or len(found.rows) < len(readable):
            try:
                return engine.evaluate(layout, expressions)
            except Unreadable as unreadable:
                for unit, _ in readable:
                    unit.unread = None if unit in found.rows else str(unreadable)
        return found

    def _title_expressions(self) -> list[str]:
        layout = self._layout
        titles = (layout.title, *layout.headings, *(panel.title for panel in layout.panels))
        parts = (part for title in titles for part in _title_parts(title))
        of_channels = (title_expression(one) for unit in layout.units for one in unit.channels.values())
        return [
            *(part["expr"] for part in parts if isinstance(part, dict) and "expr" in part),
            *filter(None, of_channels),
        ]

    def _titles(self, title: Any) -> list[str | None]:
        parts = _title_parts(title)
        return [text_of(self._found.texts.get(one.get("expr", "")) if isinstance(one, dict) else one) for one in parts]

    def _read_panel(self, panel: Panel) -> None:
        title, subtitle = self._titles(panel.title)
        for layers in panel.twins:
            self._settle_channels(layers)
        for cell in sorted({cell for unit in panel.units for cell in self._found.rows.get(unit, ())}) or [()]:
            headings = [self._heading(facet, text) for facet, (_, text) in zip(panel.facets, cell, strict=False)]
            first = len(self._plots)
            for layers in panel.twins:
                plot = self._read_plot(panel, layers, cell)
                plot.title, plot.twin_of = ", ".join(headings) or title, first if len(self._plots) > first else None
                self._plots.append(plot)
            if texts := list(filter(None, (title if headings else None, subtitle))):
                self._plots[first].annotations.append(Annotations(texts))

    def _heading(self, facet: Spec, text: str) -> str:
        return f"{title_of(facet, self._config) or facet['field']} = {text}"

    def _settle_channels(self, layers: list[Unit]) -> None:
        """Give channels their evaluated titles, times the data's zone, and constants the terms of their axis."""
        for unit in layers:
            for channels in (unit.channels, unit.axis_channels):
                for name, channel in channels.items():
                    if expression := title_expression(channel):
                        channels[name] = with_title(channel, self._found.texts.get(expression))
            for name, channel in unit.channels.items():
                if is_time(channel) and "field" in channel:
                    unit.channels[name] = {**channel, "zones": zones_of(self._layout.rows_of(unit.data), channel)}
        for axis in "xy":
            fields = (unit.channels[axis] for unit in layers if "field" in unit.channels.get(axis, {}))
            if main := next(fields, None):
                terms = {"type": type_of(main), **{key: main[key] for key in main.keys() & {"timeUnit", "zones"}}}
                for unit in layers:
                    for name in unit.channels.keys() & {axis, f"{axis}2"}:
                        if "datum" in unit.channels[name]:
                            # Text makes a scale of categories, which cannot be one with that of the other layers.
                            if type_of(unit.channels[name]) == "nominal" and not is_discrete(main) and name == axis:
                                unit.unread = unit.type
                            unit.channels[name] = {**unit.channels[name], **terms}

    def _read_plot(self, panel: Panel, layers: list[Unit], cell: Cell) -> Plot:
        channels = {
            name: [unit.axis_channels for unit in (layers if name in panel.own_axes else panel.units)] for name in "xy"
        }
        x, y = (axis_of(name, channels[name], self._config) for name in "xy")
        plot = Plot(None, x, y)
        if any(unit.is_geographic or unit.type == "geoshape" for unit in layers):
            plot.projection, plot.x.label, plot.y.label = "geo", None, None
        plot.unread.update(f"second {name} axis" for name in "xy" if has_two_sides(name, channels[name]))
        read: list[Legend] = []
        for unit in sorted(layers, key=lambda unit: unit.type == "text"):
            try:
                if unit.unread:
                    raise Unreadable(unit.unread)
                plot.shapes += self._brushes(unit)
                if rows := self._found.rows[unit].get(cell):
                    legend = Legend(unit, _completed(unit, rows), self._config, self._labels(unit, cell))
                    self._read_ticks(legend, plot)
                    if any(_reaches_zero_on_log(unit, rows, name) for name in "xy"):
                        plot.unread.add("log scale through zero")
                    if legend.has_unused_legend():
                        plot.unread.add("legend")
                    if unit.type == "text":
                        read_text(legend, read, plot)
                    else:
                        MarkReader(legend, plot).read()
                        read.append(legend)
            except Unreadable as unreadable:
                plot.unread.add(str(unreadable))
            except Exception:
                plot.unread.add(unit.type)
        return plot

    def _labels(self, unit: Unit, cell: Cell) -> dict[str, dict[Any, str]]:
        labels = self._found.labels
        found = {name: labels.get((unit, name, cell)) or labels.get((unit, name, ())) for name in unit.channels}
        return {name: some for name, some in found.items() if some}

    def _read_ticks(self, legend: Legend, plot: Plot) -> None:
        for name in legend.renamed.keys() & {"x", "y"}:
            labels, channel = legend.renamed[name], legend.unit.channels[name]
            plot.ticks[name] = in_user_terms(list(labels), channel), list(labels.values())
            getattr(plot, name).ticks_differ = True

    def _brushes(self, unit: Unit) -> Iterator[Shape]:
        """Yield the rectangles of the intervals that start out selected."""
        own = [] if unit.spec is self._layout.spec else unit.spec.get("params", [])
        for parameter in (*own, *self._layout.spec.get("params", [])):
            select, views = parameter.get("select"), parameter.get("views")
            is_interval = (select.get("type") if isinstance(select, dict) else select) == "interval"
            is_here = not views or any(str(view).startswith(unit.spec.get("name", "\0")) for view in views)
            if is_interval and is_here and parameter.get("value") and parameter.get("bind") != "scales":
                places = {}
                for key, ends in parameter["value"].items():
                    names = (name for name in "xy" if key in (name, unit.channels.get(name, {}).get("field")))
                    name = {"longitude": "x", "latitude": "y"}.get(key) or next(names)
                    channel = {key: one for key, one in unit.channels[name].items() if key != "bin"}
                    places[name] = in_user_terms([constant(end, channel) for end in ends], channel)
                yield Shape("span" if len(places) == 1 else "rectangle", None, places)


def _title_parts(title: Any) -> list[Any]:
    is_whole = isinstance(title, dict) and "expr" not in title
    return [title.get("text"), title.get("subtitle")] if is_whole else [title, None]


def _reaches_zero_on_log(unit: Unit, rows: Rows, name: str) -> bool:
    """Say whether a log scale has to include zero, as that of a stack does. Vega then draws none of its marks."""
    scale = unit.channels.get(name, {}).get("scale") or {}
    if scale.get("type") != "log" or scale.keys() & {"domain", "domainMin"}:
        return False
    values = floats(rows.values[name])
    return bool((unit.stack and name == unit.along) or ((values <= 0).any() and (values >= 0).any()))


def _completed(unit: Unit, rows: Rows) -> Rows:
    """Add the constants to a unit's rows, and check that each of its channels has values and each mark a place."""
    for name, channel in unit.channels.items():
        if name not in rows.values:
            if "datum" not in channel:
                raise Unreadable(name)
            rows.values[name] = [constant(channel["datum"], channel)] * rows.count
        if name in ("x", "y") and is_discrete(channel) and None in rows.drawn.get(name, ()):
            raise Unreadable("marks outside the scale")
    for name in "xy":
        if f"{name}2" in rows.values and is_prebinned(unit.channels.get(name, {})) and unit.type not in ("bar", "rect"):
            rows.values[f"{name}_end"] = rows.values.pop(f"{name}2")
    if unit.stack == "normalize":
        rows.values[unit.along] = shares(unit, rows)
    return rows
