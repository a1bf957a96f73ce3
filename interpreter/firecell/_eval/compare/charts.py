"""A chart's data, in each form that a notebook stores it in, without what only names or styles it."""

import array
import base64
import contextlib
import json
import re
from typing import Any

import msgspec

from firecell._eval.compare.findings import Findings
from firecell._models.charts import Chart, Series
from firecell._sources.notebooks import Json

_ARRAY_CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "f4": "f", "f8": "d"}
# Altair's page ends with a call that is given the specification.
_ALTAIR_CALL = re.compile(r"\}\)\((?=\{\")")
# Altair names data by a hash of it, and counts views and parameters through a session.
_GENERATED_NAME = re.compile(r"\b(data(?=-[0-9a-f]{32})|view|param)[-_][0-9a-f_]{1,64}\b")


def chart_data(chart: Chart, findings: Findings) -> Json:
    if unread := sorted({*chart.unread, *(kind for axes in chart.axes for kind in axes.unread)}):
        findings.note(f"parts of a chart that are not stored as data: {', '.join(unread)[:200]}")
    if any(_is_thinned(series) for axes in chart.axes for series in axes.series):
        findings.note("the points of a large chart that its stored data leaves out")
    data: Json = msgspec.json.decode(msgspec.json.encode(chart))
    del data["files"]
    for axes in data["axes"]:
        del axes["x_ticks"], axes["y_ticks"]
    return data


def specification(bundle: Json) -> Json | None:
    """That of a Plotly or Vega-Lite chart."""
    for mime, value in bundle.items():
        if mime.startswith("application/vnd.plotly.") and isinstance(value, dict):
            layout = value["layout"] if isinstance(value.get("layout"), dict) else {}
            kept = {"data": value.get("data"), "frames": value.get("frames"), "layout": _without(layout, "template")}
            return {name: _unpacked(part) for name, part in kept.items()}
        if mime.startswith("application/vnd.vegalite.") and isinstance(value, dict):
            return _vega_lite(value)
    html = bundle.get("text/html", "")
    if "vegaEmbed" in html and (call := _ALTAIR_CALL.search(html)):
        with contextlib.suppress(ValueError):
            return _vega_lite(json.JSONDecoder().raw_decode(html, call.end())[0])
    return None


def _is_thinned(series: Series) -> bool:
    kept = len(series.x) * len(series.y) if series.type == "heatmap" else len(series.x)
    return 0 < kept < series.total_points or any(len(box.outliers) < box.total_outliers for box in series.boxes)


def _vega_lite(spec: Json) -> Json:
    datasets = spec["datasets"] if isinstance(spec.get("datasets"), dict) else {}
    names = {name: f"dataset {number}" for number, name in enumerate(datasets, 1)}

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(renamed, value))
        return (names.get(value) or _GENERATED_NAME.sub(r"\1", value)) if isinstance(value, str) else value

    return {**renamed(_without(spec, "$schema", "config", "datasets")), "datasets": list(datasets.values())}


def _unpacked(value: Any) -> Any:
    """Plotly 6 stores as base64 the arrays that Plotly 5 stored as lists."""
    if isinstance(value, list):
        return list(map(_unpacked, value))
    if not isinstance(value, dict):
        return value
    with contextlib.suppress(LookupError, TypeError, ValueError):
        numbers = array.array(_ARRAY_CODES[value["dtype"]], base64.b64decode(value["bdata"]))
        items: list[Any] = [number if number == number else None for number in numbers]
        for size in reversed([int(size) for size in str(value.get("shape", "")).split(",", 3)[1:]]):
            items = [items[start : start + size] for start in range(0, len(items), size)]
        return items
    return {key: _unpacked(item) for key, item in value.items()}


def _without(mapping: Json, *keys: str) -> Json:
    return {key: value for key, value in mapping.items() if key not in keys}
