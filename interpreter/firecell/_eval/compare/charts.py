"""A chart's data, in each form that a notebook stores it in, without the names that are made up for it."""

import array
import base64
import contextlib
import json
import re
from typing import Any

import msgspec

from firecell._eval.compare.html import unframed
from firecell._jupyter.sanitize.bundles import WITHHELD_PLOTLY
from firecell._models.charts import Chart
from firecell._sources.notebooks import Json

_ARRAY_CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "f4": "f", "f8": "d"}
# Altair's page ends with a call that is given the specification.
_ALTAIR_CALL = re.compile(r"\}\)\((?=\{\")")
# Altair names data by a hash of it, and counts views and parameters through a session.
_GENERATED_NAME = re.compile(r"\b(data(?=-[0-9a-f]{32})|view|param)[-_][0-9a-f_]{1,64}\b")


def chart_data(chart: Chart) -> Json:
    data: Json = msgspec.json.decode(msgspec.json.encode(chart))
    del data["files"]
    for axes in data["axes"]:
        del axes["x_ticks"], axes["y_ticks"]
    return data


def with_fields_of(data: Any, stored: Any) -> Any:
    """Drop the fields that a stored chart lacks."""
    if isinstance(data, dict) and isinstance(stored, dict):
        return {name: with_fields_of(value, stored[name]) for name, value in data.items() if name in stored}
    if isinstance(data, list) and isinstance(stored, list) and len(data) == len(stored):
        return list(map(with_fields_of, data, stored))
    return data


def plotted_numbers(old: Chart, new: Chart) -> tuple[Json, Json]:
    """Return the numbers that two charts both give. What else they have depends on the version that read each."""
    sides: tuple[Json, Json] = {}, {}
    for number, plots in enumerate(zip(old.axes, new.axes, strict=False)):
        for kind in dict.fromkeys(series.type for series in plots[0].series):
            olds, news = ([one for one in plot.series if one.type == kind] for plot in plots)
            for place, pair in enumerate(zip(olds, news, strict=True) if len(olds) == len(news) else ()):
                for side, series in zip(sides, pair, strict=True):
                    numbers = {"y": series.y, "counts": series.counts, "values": series.values}
                    side[f"plot {number}, {kind} {place}"] = numbers | {"medians": [box.median for box in series.boxes]}
    return sides


def specification(bundle: Json, with_style: bool = True) -> Json | None:
    """Return the specification of a Plotly or Vega-Lite chart."""
    for mime, value in bundle.items():
        if mime.startswith(("application/vnd.plotly.", WITHHELD_PLOTLY)) and isinstance(value, dict):
            layout = value["layout"] if isinstance(value.get("layout"), dict) else {}
            layout = layout if with_style else _without(layout, "template")
            kept = {"data": value.get("data"), "frames": value.get("frames"), "layout": layout}
            return {name: _unpacked(part) for name, part in kept.items()}
        if mime.startswith("application/vnd.vegalite.") and isinstance(value, dict):
            return _vega_lite(value, with_style)
    html = unframed(bundle.get("text/html", ""))
    if "vegaEmbed" in html and (call := _ALTAIR_CALL.search(html)):
        with contextlib.suppress(ValueError):
            return _vega_lite(json.JSONDecoder().raw_decode(html, call.end())[0], with_style)
    return None


def _vega_lite(spec: Json, with_style: bool) -> Json:
    spec = spec if with_style else _without(spec, "config")
    datasets = spec["datasets"] if isinstance(spec.get("datasets"), dict) else {}
    names = {name: f"dataset {number}" for number, name in enumerate(datasets, 1)}

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(renamed, value))
        return (names.get(value) or _GENERATED_NAME.sub(r"\1", value)) if isinstance(value, str) else value

    return {**renamed(_without(spec, "$schema", "datasets")), "datasets": list(datasets.values())}


def _unpacked(value: Any) -> Any:
    """Decode packed arrays. Plotly 6 stores as base64 the arrays that Plotly 5 stored as lists."""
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
