"""The layout of a specification: its repeats spelt out, and its units sorted into the panels that show them."""

import itertools
from dataclasses import dataclass
from typing import Any

from firecell_guest._results.charts.vega.channels import Spec
from firecell_guest._results.charts.vega.units import FACETS, Unit

_CONCATENATIONS = ("hconcat", "vconcat", "concat")


@dataclass(eq=False)
class Panel:
    """A plot, or one for each cell of its `facets`. `twins` are the layers on each pair of axes."""

    title: Any
    twins: list[list[Unit]]
    facets: list[Spec]
    # The data that the facets divide, if nothing else about them affects the values.
    plain_facet_data: Spec | None
    # Those of `x` and `y` that the twins do not share.
    own_axes: set[str]

    @property
    def units(self) -> list[Unit]:
        return [unit for layers in self.twins for unit in layers]


@dataclass(frozen=True)
class _Inherited:
    data: Spec | None
    transforms: list[Spec]
    facets: list[Spec]
    plain_facet_data: Spec | None


class Layout:
    """`spec` is a copy that draws the same picture, in which each unit has its whole encoding.

    `title` is that of several plots together, and `headings` are the titles of other groups of them.
    """

    def __init__(self, spec: Spec) -> None:
        self.config: Spec = spec.get("config", {})
        self.datasets: Spec = spec.get("datasets", {})
        self.panels: list[Panel] = []
        self.headings: list[Any] = []
        self._copies: dict[str, list[str]] = {}
        self.spec = self._view(spec, _Inherited(None, [], [], None))
        self.title = spec.get("title") if self.headings else None
        del self.headings[:1]
        if self._copies and "params" in spec:
            self.spec["params"] = [self._on_copies(parameter) for parameter in spec["params"]]

    @property
    def units(self) -> list[Unit]:
        return [unit for panel in self.panels for unit in panel.units]

    def rows_of(self, data: Spec | None) -> Any:
        return data and data.get("values", self.datasets.get(data.get("name", "")))

    def _view(self, view: Spec, outer: _Inherited) -> Spec:
        view = self._without_repeat(view) if "repeat" in view else dict(view)
        inner = _within(view, outer)
        encoding = view.get("encoding", {})
        if kind := next((kind for kind in _CONCATENATIONS if kind in view), None):
            self.headings.append(view.get("title"))
            view[kind] = [self._view(part, inner) for part in view[kind]]
        elif "facet" in view:
            self.headings.append(view.get("title"))
            given = {"facet": view["facet"]} if "field" in view["facet"] else view["facet"]
            facets = _with_labels(given)
            view["facet"] = facets.get("facet", facets)
            view["spec"] = self._view(view["spec"], _divided(view, inner, facets))
        else:
            title = _title(view)
            if facets := _with_labels(encoding):
                self.headings.append(title)
                title, inner = None, _divided(view, inner, facets)
                view["encoding"] = {**encoding, **facets}
            twins = self._twins(view, inner, {})
            self.panels.append(Panel(title, twins, inner.facets, inner.plain_facet_data, _independent(view)))
        return view

    def _twins(self, view: Spec, inherited: _Inherited, shared: Spec) -> list[list[Unit]]:
        encoding = _merged(shared, view.pop("encoding", {}))
        if "layer" not in view:
            view["encoding"] = encoding
            return [[Unit(view, self._mark(view["mark"]), inherited.data, inherited.transforms)]]
        view["layer"] = [self._without_repeat(one) if "repeat" in one else dict(one) for one in view["layer"]]
        parts = [self._twins(layer, _within(layer, inherited), encoding) for layer in view["layer"]]
        if "independent" in (view.get("resolve", {}).get("scale", {}).get(name) for name in "xy"):
            return [layers for part in parts for layers in part]
        return [[unit for part in parts for unit in part[0]], *(layers for part in parts for layers in part[1:])]

    def _mark(self, given: str | Spec) -> Spec:
        mark: Spec = {"type": given} if isinstance(given, str) else given
        styles = [mark["type"], *_listed(mark.get("style", []))]
        defaults = [self.config.get(name, {}) for name in ("mark", mark["type"])]
        defaults += [self.config.get("style", {}).get(name, {}) for name in styles]
        return {key: value for one in (*defaults, mark) for key, value in one.items()}

    def _without_repeat(self, view: Spec) -> Spec:
        given = {"repeat": view["repeat"]} if isinstance(view["repeat"], list) else view["repeat"]
        rest = {key: value for key, value in view.items() if key not in ("repeat", "spec")}
        names = [name for name in ("repeat", "row", "column") if name in given]

        def part(fields: dict[str, str]) -> Any:
            if "layer" not in given:
                return self._copy(view["spec"], fields)
            return {"layer": [self._copy(view["spec"], {**fields, "layer": one}) for one in given["layer"]]}

        choices = itertools.product(*(given[name] for name in names))
        parts = [part(dict(zip(names, fields, strict=True))) for fields in choices]
        if not names:
            return {**rest, **parts[0]}
        return {**rest, "concat": parts}

    def _copy(self, value: Any, fields: dict[str, str]) -> Any:
        if isinstance(value, list):
            return [self._copy(one, fields) for one in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"repeat"} and value["repeat"] in fields:
            return fields[value["repeat"]]
        copy = {key: one if key == "data" else self._copy(one, fields) for key, one in value.items()}
        if "name" in copy and copy.keys() & {"mark", "layer"}:
            copies = self._copies.setdefault(value["name"], [])
            copies.append(f"{value['name']}_copy_{len(copies)}")
            copy["name"] = copies[-1]
        return copy

    def _on_copies(self, parameter: Spec) -> Spec:
        if "views" not in parameter:
            return parameter
        views = parameter["views"]
        copies = [copy for name, some in self._copies.items() if name in str(views) for copy in some]
        return {**parameter, "views": [*views, *copies]}


def _within(view: Spec, outer: _Inherited) -> _Inherited:
    # A view with data of its own starts afresh.
    transforms = [*([] if "data" in view else outer.transforms), *view.get("transform", [])]
    return _Inherited(view.get("data", outer.data), transforms, outer.facets, outer.plain_facet_data)


def _divided(view: Spec, outer: _Inherited, facets: dict[str, Spec]) -> _Inherited:
    is_plain = not outer.facets and "resolve" not in view
    return _Inherited(outer.data, outer.transforms, [*outer.facets, *facets.values()], outer.data if is_plain else None)


def _with_labels(channels: Spec) -> dict[str, Spec]:
    """Return the facets among channels, with hidden headings shown, since nothing else would tell the cells apart."""
    return {
        name: {**channels[name], "header": {**(channels[name].get("header") or {}), "labels": True}}
        for name in FACETS
        if channels.get(name)
    }


def _merged(shared: Spec, own: Spec) -> Spec:
    merged = {**shared, **own}
    for name in shared.keys() & own.keys():
        parent, child = shared[name], own[name]
        if isinstance(parent, dict) and isinstance(child, dict):
            if child.keys() & {"field", "aggregate", "datum"}:
                merged[name] = {**parent, **child}
            elif isinstance(child.get("condition"), dict) and "field" in child["condition"]:
                merged[name] = {**child, "condition": {**parent, **child["condition"]}}
    return {name: channel for name, channel in merged.items() if channel is not None}


def _independent(view: Spec) -> set[str]:
    scales = view.get("resolve", {}).get("scale", {})
    return {name for name in "xy" if scales.get(name) == "independent"}.union(*map(_independent, view.get("layer", [])))


def _title(view: Spec) -> Any:
    return view.get("title") or next(filter(None, map(_title, view.get("layer", []))), None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
