"""A Plotly specification as a chart: which traces share axes, and what the axes and plots are called."""

import contextlib
import math
from collections import defaultdict
from typing import Any

from firecell_guest._results.charts.model import Axis, Chart, Plot, Series, Unreadable, guide
from firecell_guest._results.charts.plotly.traces import Trace, TraceReader, is_horizontal, read_pie
from firecell_guest._results.charts.plotly.values import array, on_scale, plain, scale_of
from firecell_guest._results.charts.statistics import to_shares

_SCALES = {"date": "datetime", "multicategory": "category", "category": "category", "linear": "linear", "log": "log"}
_ON_AXES = {"scatter", "scattergl", "bar", "histogram", "box", "heatmap", "violin", "contour", "image", "candlestick"}
_LAYOUT_EXTRAS = {"images": "image", "updatemenus": "controls", "sliders": "controls"}


def read_plotly(figure: dict[str, Any]) -> Chart:
    return _FigureReader(figure).read()


class _FigureReader:
    def __init__(self, figure: dict[str, Any]) -> None:
        self._layout = figure.get("layout", {})
        self._traces = [{"type": "scatter", **one} for one in figure["data"] if one.get("visible", True) is True]
        self._notes = [note for note in self._layout.get("annotations", []) if note.get("visible", True)]
        self._shapes = [shape for shape in self._layout.get("shapes", []) if shape.get("visible", True) is True]
        self._headings: list[dict[str, Any]] = []
        self._unread = {name for key, name in _LAYOUT_EXTRAS.items() if self._layout.get(key)}
        if figure.get("frames"):
            self._unread.add("other frames")
        if any(one.get("visible") == "legendonly" for one in figure["data"]):
            self._unread.add("hidden series")

    def read(self) -> Chart:
        groups: dict[Any, list[Trace]] = defaultdict(list)
        for place, trace in enumerate(self._traces):
            groups[_axis_ids(trace) if trace["type"] in _ON_AXES else place].append(trace)
        plots: list[Plot] = []
        homes = []
        for key, traces in groups.items():
            plot = self._on_axes(key, traces) if isinstance(key, tuple) else self._alone(traces[0])
            homes.append(
                tuple(self._axis(one).get("overlaying", one) for one in key) if isinstance(key, tuple) else key
            )
            plot.twin_of = first if (first := homes.index(homes[-1])) < len(plots) else None
            plots.append(plot)
        title = plain(self._layout.get("title"))
        if len(set(homes)) == 1 and not plots[0].title:
            plots[0].title, title = title, None
        if any(note not in self._headings for note in self._notes):
            self._unread.add("text")
        if self._shapes:
            self._unread.add("shape")
        return Chart(title, plots, self._unread)

    def _alone(self, trace: Trace) -> Plot:
        domain = trace.get("domain", {})
        plot = Plot(plain(trace.get("title")) or self._take_heading(domain.get("x", (0, 1)), domain.get("y", (0, 1))))
        if trace["type"] == "pie" and trace.keys() & {"labels", "values"} and not self._layout.get("hiddenlabels"):
            plot.series.append(read_pie(trace))
        else:
            plot.unread.add(trace["type"])
        return plot

    def _on_axes(self, ids: tuple[str, str], traces: list[Trace]) -> Plot:
        x, y = (Axis(self._label(one), self._scale(one)) for one in ids)
        reader = TraceReader(self._layout, self._traces, traces, {"x": x.scale, "y": y.scale})
        heading = self._take_heading(*(self._axis(one).get("domain", (0, 1)) for one in ids))
        plot = Plot(heading, x, y, unread=reader.unread)
        for trace in traces:
            try:
                plot.series.append(reader.read(trace))
            except Unreadable as unreadable:
                plot.unread.add(str(unreadable))
            except Exception:
                plot.unread.add(trace["type"])
        if self._layout.get("barnorm"):
            self._normalise(plot, traces)
        plot.series += self._take_guides(dict(zip("xy", ids, strict=True)), {"x": x.scale, "y": y.scale})
        if any("ticktext" in self._axis(one) for one in ids):
            plot.unread.add("tick labels")
        return plot

    def _normalise(self, plot: Plot, traces: list[Trace]) -> None:
        drawn = [trace for trace in traces if trace["type"] in ("bar", "histogram")]
        bars = [series for series in plot.series if series.type in ("bar", "histogram")]
        is_one_stack = self._layout.get("barmode") in ("stack", "relative") and len(bars) == len(drawn)
        try:
            if not is_one_stack or len({trace.get("offsetgroup") for trace in drawn}) > 1:
                raise Unreadable("normalised stack")
            to_shares(bars, 100 if self._layout["barnorm"] == "percent" else 1)
        except Unreadable as unreadable:
            plot.series = [series for series in plot.series if series not in bars]
            plot.unread.add(str(unreadable))

    def _take_guides(self, ids: dict[str, str], scales: dict[str, str]) -> list[Series]:
        guides = []
        for shape in self._shapes.copy():
            for name, other in ("xy", "yx"):
                value, scale = shape.get(f"{name}0"), scales[name]
                is_across = shape.get(f"{other}ref") in ("paper", f"{ids[other]} domain")
                is_level = shape.get(f"{name}ref", name) == ids[name] and value == shape.get(f"{name}1")
                # Off a linear axis, a number may be a position and not a value.
                is_value = isinstance(value, str) or (value is not None and scale in ("linear", "datetime"))
                if shape.get("type") == "line" and is_across and is_level and is_value:
                    label = plain(shape.get("label")) or plain(shape.get("name"))
                    with contextlib.suppress(ValueError):
                        guides.append(guide(name, on_scale(array([value]), scale), label))
                        self._shapes.remove(shape)
        return guides

    def _axis(self, axis_id: str) -> dict[str, Any]:
        return dict(self._layout.get(f"{axis_id[0]}axis{axis_id[1:]}", {}))

    def _label(self, axis_id: str) -> str | None:
        axis = self._axis(axis_id)
        return plain(axis.get("title")) or plain(self._axis(axis.get("matches") or axis_id).get("title"))

    def _scale(self, axis_id: str) -> str:
        axis, name = self._axis(axis_id), axis_id[0]
        if axis.get("type") in _SCALES:
            return _SCALES[axis["type"]]
        template = self._layout.get("template", {}).get("layout", {})
        strict = {**template, **self._layout, **axis}.get("autotypenumbers") == "strict"
        for trace in self._traces:
            if axis_id in _axis_ids(trace) and trace["type"] in _ON_AXES:
                is_across = (name == "y") == is_horizontal(trace)
                if name in trace and (values := array(trace[name])).size:
                    if trace["type"] == "histogram" and not is_across:
                        return "linear"
                    is_nested = values.ndim == 2 and (is_across or trace["type"] == "heatmap")
                    return "category" if is_nested else scale_of(values, strict)
                if trace["type"] == "box" and is_across and "q1" not in trace:
                    return "category"
        return "linear"

    def _take_heading(self, across: Any, up: Any) -> str | None:
        """Find a subplot's title: an annotation at the middle of its top edge or, for a row, at its right."""
        on_paper = [note for note in self._notes if note.get("xref") == note.get("yref") == "paper"]
        rows = [note for note in on_paper if note.get("textangle") == 90 and note.get("xanchor") == "left"]
        above = [note for note in on_paper if note.get("yanchor") == "bottom" and _is_at(note, "x", sum(across) / 2)]
        # In a grid of facets, a column has one title for all its rows.
        is_column_title = rows and len(above) == 1
        found = [note for note in above if is_column_title or _is_at(note, "y", up[1])]
        found += [note for note in rows if _is_at(note, "y", sum(up) / 2)]
        self._headings += found
        return ", ".join(filter(None, map(plain, found))) or None


def _is_at(note: dict[str, Any], name: str, place: float) -> bool:
    return name in note and math.isclose(note[name], place, abs_tol=1e-6)


def _axis_ids(trace: Trace) -> tuple[str, str]:
    return trace.get("xaxis", "x"), trace.get("yaxis", "y")
