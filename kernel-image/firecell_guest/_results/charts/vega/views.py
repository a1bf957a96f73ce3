"""A Vega-Lite specification as a chart: its concatenations, facets and layers become plots."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from firecell_guest._results.charts.model import Chart, Plot, Unreadable
from firecell_guest._results.charts.vega.fields import Spec, axis_of, channels_of, column_of, mark_of, text_of
from firecell_guest._results.charts.vega.marks import read_marks
from firecell_guest._results.charts.vega.transforms import transformed

_CONCATENATIONS = ("hconcat", "vconcat", "concat")
_FACETS = ("row", "column", "facet")


def read_vega_lite(spec: Spec) -> Chart:
    is_single = not (spec.keys() & {*_CONCATENATIONS, "facet"} or spec.get("encoding", {}).keys() & set(_FACETS))
    reader = _ViewReader(spec.get("datasets", {}))
    reader.read(spec if is_single else {**spec, "title": None})
    return Chart(None if is_single else text_of(spec.get("title")), reader.plots)


class _ViewReader:
    def __init__(self, datasets: dict[str, Any]) -> None:
        self._datasets = datasets
        self._frames: dict[int, pd.DataFrame] = {}
        self.plots: list[Plot] = []

    def read(self, view: Spec) -> None:
        if parts := next(filter(None, map(view.get, _CONCATENATIONS)), None):
            for part in parts:
                self.read(_inheriting(part, view))
        elif "repeat" in view:
            self.plots.append(Plot(text_of(view.get("title")), unread={"repeat"}))
        elif "facet" in view:
            facets = [view["facet"]] if "field" in view["facet"] else list(view["facet"].values())
            self._read_facets(_inheriting(view["spec"], view), facets)
        else:
            encoding = view.get("encoding", {})
            self._read_facets(view, [encoding[name] for name in _FACETS if name in encoding])

    def _read_facets(self, view: Spec, facets: list[Spec]) -> None:
        try:
            if not facets:
                return self._read_layers(view, None, None)
            if view.get("resolve") or any(facet.keys() & {"bin", "timeUnit"} for facet in facets):
                raise Unreadable("facets")
            frame = self._frame(view)
            for key, rows in frame.groupby([column_of(frame, facet) for facet in facets], dropna=False):
                title = ", ".join(f"{facet['field']} = {value}" for facet, value in zip(facets, key, strict=True))
                self._read_layers(view, title, rows)
        except Unreadable as unreadable:
            self.plots.append(Plot(text_of(view.get("title")), unread={str(unreadable)}))

    def _read_layers(self, view: Spec, title: str | None, rows: pd.DataFrame | None) -> None:
        has_twins = "independent" in (view.get("resolve", {}).get("scale", {}).get(name) for name in "xy")
        first = len(self.plots)
        for layers in [[_inheriting(layer, view)] for layer in view["layer"]] if has_twins else [[view]]:
            units = [unit for layer in layers for unit in _units(layer)]
            titles = (text_of(one.get("title")) for one in (view, *units))
            plot = Plot(title or next(filter(None, titles), None), axis_of(units, "x"), axis_of(units, "y"))
            plot.twin_of = first if len(self.plots) > first else None
            for unit in units:
                try:
                    # A rule at a constant needs no data.
                    whole = self._frame(unit) if channels_of(unit) else pd.DataFrame()
                    own = whole
                    if rows is not None and unit["data"] is view["data"]:
                        own = transformed(rows, unit.get("transform", [])[len(view.get("transform", [])) :])
                    plot.series += read_marks(unit, own, whole)
                except Unreadable as unreadable:
                    plot.unread.add(str(unreadable))
                except Exception:
                    plot.unread.add(mark_of(unit)["type"])
            self.plots.append(plot)

    def _frame(self, view: Spec) -> pd.DataFrame:
        data = view.get("data") or {}
        rows = data.get("values", self._datasets.get(data.get("name", "")))
        if not isinstance(rows, list):
            raise Unreadable("external data")
        if id(rows) not in self._frames:
            self._frames[id(rows)] = pd.DataFrame(rows)
        return transformed(self._frames[id(rows)], view.get("transform", []))


def _inheriting(child: Spec, parent: Spec) -> Spec:
    encoding, shared = child.get("encoding", {}), parent.get("encoding", {})
    merged = {name: {**shared[name], **own} for name, own in encoding.items() if isinstance(shared.get(name), dict)}
    # A view with data of its own starts afresh.
    transforms = [*([] if "data" in child else parent.get("transform", [])), *child.get("transform", [])]
    return {"data": parent.get("data"), **child, "encoding": {**shared, **encoding, **merged}, "transform": transforms}


def _units(view: Spec) -> Iterator[Spec]:
    if "layer" not in view:
        yield view
    for layer in view.get("layer", []):
        yield from _units(_inheriting(layer, view))
