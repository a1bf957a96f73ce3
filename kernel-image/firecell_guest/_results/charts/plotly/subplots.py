"""The subplots of a Plotly figure: which traces each has, and the axes that they are on."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from firecell_guest._results.charts.model import Column, Plot
from firecell_guest._results.charts.plotly.attributes import Layout, Spec, Trace
from firecell_guest._results.charts.plotly.scales import Scale

Domain = dict[str, tuple[float, float]]
_Result = TypeVar("_Result")


@dataclass
class _Kind:
    """A kind of subplot, which a trace names in its attribute `link`. `axes` pair attributes with the layout's axes."""

    types: set[str]
    link: str
    projection: str
    axes: dict[str, tuple[str, str]]


_ON_GLOBE = {"x": ("lon", "lonaxis"), "y": ("lat", "lataxis")}
_KINDS = {
    "scene": _Kind(
        {"scatter3d", "surface", "mesh3d", "cone", "streamtube", "isosurface", "volume"},
        *("scene", "3d", {name: (name, f"{name}axis") for name in "xyz"}),
    ),
    "polar": _Kind(
        {"scatterpolar", "scatterpolargl", "barpolar"},
        *("subplot", "polar", {"x": ("theta", "angularaxis"), "y": ("r", "radialaxis")}),
    ),
    "ternary": _Kind(
        {"scatterternary"},
        *("subplot", "ternary", {name: (own, f"{own}axis") for name, own in zip("xyz", "abc", strict=True)}),
    ),
    "geo": _Kind({"scattergeo", "choropleth"}, "geo", "geo", _ON_GLOBE),
    "map": _Kind({"scattermap", "choroplethmap", "densitymap"}, "subplot", "geo", _ON_GLOBE),
    "mapbox": _Kind({"scattermapbox", "choroplethmapbox", "densitymapbox"}, "subplot", "geo", _ON_GLOBE),
}
_KIND_OF_TYPE = {kind: name for name, one in _KINDS.items() for kind in one.types}
_CARTESIAN = {
    *("scatter", "scattergl", "bar", "funnel", "waterfall", "histogram", "box", "violin", "candlestick", "ohlc"),
    *("heatmap", "contour", "histogram2d", "histogram2dcontour", "image", "quiver"),
    *("carpet", "scattercarpet", "contourcarpet"),
}


@dataclass(eq=False)
class Subplot:
    """`ids` names the axes of a Cartesian subplot, and `name` any other that the layout describes.

    `sources` has the attribute of a trace that lies along each of the `scales`. Only the drawn `traces` are listed.
    """

    figure: "Figure"
    plot: Plot = field(default_factory=Plot)
    traces: list[Trace] = field(default_factory=list)
    scales: dict[str, Scale] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=lambda: {"x": "x", "y": "y"})
    ids: dict[str, str] = field(default_factory=dict)
    name: str | None = None
    domain: Domain | None = None

    def coordinates(self, trace: Trace) -> dict[str, Column]:
        """Return the places of a trace's points."""
        given = [source for source in self.sources.values() if trace.has_array(source)]
        count = min((trace.array(source).shape[-1] for source in given), default=0)
        return {name: self.scales[name].coordinates(trace, own, count)[:count] for name, own in self.sources.items()}


class Figure:
    def __init__(self, spec: Spec) -> None:
        self.layout = Layout(spec.get("layout", {}))
        self.traces = self.layout.traces(spec.get("data", []))
        self._results: dict[tuple[Any, ...], Any] = {}
        self._listed = [trace for trace in self.traces if trace.get("visible", True)]
        self._users: dict[str, list[tuple[Trace, str]]] = {}
        for trace in self._listed:
            for name, axis_id in axis_ids(trace).items():
                self._users.setdefault(axis_id, []).append((trace, name))
        self._scales: dict[str, Scale] = {}
        self.subplots: dict[Any, Subplot] = {}
        for trace in self._listed:
            subplot = self._home_of(trace)
            subplot.traces += [trace] * trace.is_drawn
        self._share_categories()

    def once(self, compute: Callable[..., _Result], *arguments: Any) -> _Result:
        """Work out something that many traces need, and keep it for the others."""
        if (compute, *arguments) not in self._results:
            self._results[compute, *arguments] = compute(*arguments)
        result: _Result = self._results[compute, *arguments]
        return result

    def _home_of(self, trace: Trace) -> Subplot:
        if ids := axis_ids(trace):
            return self.on_axes(ids["x"], ids["y"])
        if kind := _KIND_OF_TYPE.get(trace.type):
            name = re.sub(r"(?<=\D)1$", "", trace.get(_KINDS[kind].link, kind))
            if name not in self.subplots:
                self.subplots[name] = self._projected(name, kind)
            return self.subplots[name]
        self.subplots[trace.index] = Subplot(self, domain=self._domain(trace.get("domain.x"), trace.get("domain.y")))
        return self.subplots[trace.index]

    def on_axes(self, x: str, y: str) -> Subplot:
        if (x, y) not in self.subplots:
            ends = (self.scale(self.base_of(one)).options.get("domain") for one in (x, y))
            scales = {"x": self.scale(x), "y": self.scale(y)}
            self.subplots[x, y] = Subplot(self, scales=scales, ids={"x": x, "y": y}, domain=self._domain(*ends))
        return self.subplots[x, y]

    def _projected(self, name: str, kind_name: str) -> Subplot:
        kind, options = _KINDS[kind_name], self.layout.part(name)
        users = [one for one in self._listed if one.type in kind.types and one.get(kind.link, kind_name) == name]
        numerals = self.layout.get("autotypenumbers") if kind.projection in ("3d", "polar") else None
        scales = {
            axis: Scale(self.layout.part(name, part), [(trace, source) for trace in users], numerals)
            for axis, (source, part) in kind.axes.items()
        }
        sources = {axis: source for axis, (source, _) in kind.axes.items()}
        domain = self._domain(options.get("domain.x"), options.get("domain.y"))
        return Subplot(self, Plot(projection=kind.projection), [], scales, sources, name=name, domain=domain)

    def _domain(self, across: Any, up: Any) -> Domain | None:
        if self.layout.has_grid and (across is None or up is None):
            return None
        ends = ((0, 1) if one is None else one for one in (across, up))
        return {name: (float(low), float(high)) for name, (low, high) in zip("xy", ends, strict=True)}

    def scale(self, axis_id: str) -> Scale:
        if axis_id not in self._scales:
            options = self.layout.part(f"{axis_id[0]}axis{axis_id[1:]}")
            self._scales[axis_id] = Scale(options, self._users.get(axis_id, []), self.layout.get("autotypenumbers"))
        return self._scales[axis_id]

    def base_of(self, axis_id: str) -> str:
        """Return the axis that this one is drawn over, or else itself."""
        base = self.scale(axis_id).options.get("overlaying", "free")
        return axis_id if base == "free" else axis_name(base)

    def leader_of(self, axis_id: str) -> str:
        """Return the one axis that stands for all those that match this one."""
        chain = [axis_id]
        while (other := self.scale(chain[-1]).options.get("matches")) and axis_name(other) not in chain:
            chain.append(axis_name(other))
        return min(chain[chain.index(axis_name(other)) :]) if other else chain[-1]

    def _share_categories(self) -> None:
        groups: dict[str, list[tuple[Trace, str]]] = {}
        for axis_id, users in self._users.items():
            if self.scale(axis_id).is_categorical:
                self.scale(axis_id).sharers = groups.setdefault(self.leader_of(axis_id), [])
                self.scale(axis_id).sharers += users
        for users in groups.values():
            users.sort(key=lambda user: user[0].index)


def axis_ids(trace: Trace) -> dict[str, str]:
    return {name: axis_name(trace.get(f"{name}axis", name)) for name in "xy" if trace.type in _CARTESIAN}


def axis_name(reference: str) -> str:
    """Return the axis in a reference such as `x2 domain`. The first has two names, such as `x` and `x1`."""
    name = reference.partition(" ")[0]
    return name[0] if name[1:] == "1" else name
