"""The rows of a unit that needs no more than grouping, which is far quicker than starting Vega.

This knows a short list of settings and of kinds of data, and leaves everything else to `engine.py`.
"""

import math
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from firecell_guest._results.charts.d3_format import formatted
from firecell_guest._results.charts.vega.channels import (
    Spec,
    is_discrete,
    is_measure,
    is_time,
    source_of,
    time_units,
    type_of,
)
from firecell_guest._results.charts.vega.rows import Cell, Rows, name_of, places_by_key, sort_key
from firecell_guest._results.charts.vega.time_units import SIMPLE_UNITS, floored
from firecell_guest._results.charts.vega.units import PATHS, Unit
from firecell_guest._results.charts.vega.views import Layout, Panel

_AGGREGATES: dict[str, Callable[[list[float]], float]] = {
    "sum": math.fsum,
    "mean": statistics.fmean,
    "average": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}
_CHANNEL_KEYS = {
    *("field", "type", "aggregate", "bin", "title", "axis", "legend", "header", "scale", "sort", "stack", "format"),
    *("datum", "value", "columns", "spacing", "timeUnit"),
}
_SCALE_KEYS = {"type", "zero", "nice", "domain", "scheme", "range", "padding", "paddingInner", "paddingOuter", "clamp"}
_STYLES = ("opacity", "fillOpacity", "strokeOpacity", "size", "fontSize", "strokeWidth", "color", "fill", "stroke")
_LOCAL_TIME = re.compile(r"\d{4}-\d\d-\d\d(T\d\d:\d\d:\d\d(\.\d+)?)?")
_DIGITS_AS_ZERO = str.maketrans("123456789", "0" * 9)
_NOT_PLAIN = re.compile("'(expr|labelExpr|param|transparent|none)'")
_NUMBERS = {int, float, type(None)}


class NeedsVega(Exception):
    """Only Vega can tell what this draws."""


def evaluate(unit: Unit, panel: Panel, layout: Layout) -> dict[Cell, Rows]:
    _check(unit, panel)
    _require("invalid" not in layout.config.get("scale", {}))
    if unit.encoding.get("opacity", {"value": unit.mark.get("opacity")}).get("value") == 0:
        _require(not unit.mark.get("point") and not unit.mark.get("line"))
        return {}
    data = layout.rows_of(unit.data)
    _require(isinstance(data, list) and not (unit.data or {}).get("format"))
    facets = {f"facet {place}": facet for place, facet in enumerate(panel.facets)}
    channels = {**_unseen(unit), **facets, **{name: one for name, one in unit.channels.items() if "datum" not in one}}
    # A field that one channel takes for times is parsed for all of them.
    timed = {one.get("field") for other in panel.units for one in _definitions(other) if is_time(one)}
    _require(all(is_time(one) or one.get("field", "") not in timed for one in channels.values()))
    rows = Rows({}, {}, len(data))
    for name, channel in channels.items():
        if "field" in channel and channel.get("aggregate") != "count":
            rows.values.update(_columns(name, channel, data))
    if any("aggregate" in channel for channel in channels.values()):
        rows = _aggregated(rows, channels)
    order = sorted(set(_facet_keys(rows, facets)), key=lambda key: tuple(map(sort_key, key)))
    rows = _valid(rows, unit)
    for name in unit.channels.keys() & rows.values.keys():
        domain = unit.channels[name].get("scale", {}).get("domain")
        _require(not (domain and is_discrete(unit.channels[name])) or set(rows.values[name]) <= set(domain))
    for name in unit.channels.keys() & {"x", "y"}:
        if is_discrete(unit.channels[name]) and "field" in unit.channels[name]:
            rows.drawn[name] = _ranks(rows, name, unit, panel)
    if unit.type == "text":
        _require(not layout.config.keys() & {"numberFormat", "numberFormatType", "locale"})
        rows.drawn["text"] = _texts(rows, unit)
        _require(all(text.strip() for text in rows.drawn["text"]))
    cells = _cells(rows, facets, order) if facets else {(): rows}
    # A stack of zeros has no shares.
    _require(unit.stack != "normalize" or 0 not in rows.values.get(unit.along, ()))
    if unit.type in PATHS and unit.stack:
        width = len(set(rows.values.get(unit.across, [None])))
        _require(all(_is_whole_stack(some, unit, width) for some in cells.values() if some.count))
    return {cell: some for cell, some in cells.items() if some.count}


def _require(condition: object) -> None:
    if not condition:
        raise NeedsVega


def _check(unit: Unit, panel: Panel) -> None:
    _require(not unit.transforms and not unit.is_geographic and unit.type not in ("errorbar", "errorband"))
    _require("invalid" not in unit.mark and "'expr'" not in str(unit.mark))
    _require(not (unit.type in PATHS and unit.encoding.keys() & {"order", "xOffset", "yOffset"}))
    for name in _STYLES:
        style = unit.encoding.get(name, {}).get("value", unit.mark.get(name, 1))
        _require(name == "opacity" or (style and style not in ("transparent", "none")))
    for name, given in unit.encoding.items():
        for channel in given if isinstance(given, list) else [given]:
            _require(channel.keys() <= _CHANNEL_KEYS and (scale := channel.get("scale", {})) is not None)
            _require(scale.keys() <= _SCALE_KEYS and not _NOT_PLAIN.search(str(channel)))
            _require(not (name in ("x", "y") and scale.keys() & {"range"}))
    if panel.facets:
        _require(unit.data is panel.plain_facet_data)
    for facet in panel.facets:
        _require(is_discrete(facet) and facet.keys() <= _CHANNEL_KEYS - {"bin", "sort", "timeUnit"})
        _require(not facet["header"].keys() & {"format", "formatType", "labelExpr"})


def _definitions(unit: Unit) -> list[Spec]:
    return [one for given in unit.encoding.values() for one in (given if isinstance(given, list) else [given])]


def _unseen(unit: Unit) -> dict[str, Spec]:
    """Return the fields that divide aggregates, though nothing shows them."""
    given = [unit.encoding.get(name, []) for name in ("tooltip", "order", "href", "description", "key")]
    fields = [one for some in given for one in (some if isinstance(some, list) else [some]) if "value" not in one]
    if unit.type == "boxplot" or not any("aggregate" in one for one in (*fields, *unit.channels.values())):
        return {}
    _require(not any("bin" in one for one in fields))
    return {f"unseen {place}": one for place, one in enumerate(fields)}


def _columns(name: str, channel: Spec, data: list[Spec]) -> dict[str, list[Any]]:
    field = channel["field"]
    # To Vega-Lite, a dot or bracket is a path into a nested object.
    _require(isinstance(field, str) and not any(sign in field for sign in ".[]\\'\""))
    try:
        values = [row[field] for row in data]
    except (KeyError, TypeError):
        raise NeedsVega from None
    kinds = set(map(type, values))
    if is_time(channel):
        _require(kinds == {str} and not channel.keys() & {"bin", "aggregate"} and _are_local_times(values))
        moments, units = np.array(values, "M8[ms]"), time_units(channel)
        if "timeUnit" in channel:
            _require(
                "".join(units) == channel["timeUnit"] and SIMPLE_UNITS.issuperset(units) and not is_measure(channel)
            )
            _require("day" not in units or units in (["day"], ["day", "hours"]))
            moments = floored(moments, units)
        return {name: moments.astype(np.int64).tolist()}
    if is_discrete(channel) and not channel.keys() & {"bin", "aggregate"}:
        _require(kinds in ({str}, {bool}) or kinds <= {int, float})
        return {name: values}
    _require(kinds <= _NUMBERS)
    if not channel.get("bin"):
        return {name: values}
    _require(name in ("x", "y") and kinds - {type(None)} and type_of(channel) == "quantitative")
    _require(not channel.keys() & {"scale", "aggregate"})
    starts, ends = _bins(np.array(values, dtype=float), {} if channel["bin"] is True else channel["bin"])
    return {name: starts, f"{name}_end": ends}


def _are_local_times(values: list[str]) -> bool:
    shapes = set("\n".join(values).translate(_DIGITS_AS_ZERO).split("\n"))
    return all(map(_LOCAL_TIME.fullmatch, shapes))


def _bins(values: Any, given: Any) -> tuple[list[float], list[float]]:
    _require(isinstance(given, dict) and given.keys() <= {"maxbins", "step"})
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    size = given.get("step") or _bin_size(high - low or abs(low) or 1, given.get("maxbins", 10))
    slack = 10.0 ** (-1 if size >= 1 else -int(-math.log10(size)) - 2)
    start = math.floor(low / size + slack) * size
    start -= size if low < start else 0
    stop = math.ceil(high / size) * size
    stop = start + max(1, math.ceil((stop - start) / size)) * size
    _require(start <= low and high <= stop)
    # The last bin includes its far edge.
    places = np.floor(1e-14 + (np.clip(values, start, max(start, stop - size)) - start) / size)
    return (start + size * places).tolist(), (start + size * (places + 1)).tolist()


def _bin_size(span: float, most: int) -> float:
    size = 10.0 ** (math.floor(math.log(span) / math.log(10) + 0.5) - math.ceil(math.log(most) / math.log(10)))
    while math.ceil(span / size) > most:
        size *= 10
    for divisor in (5, 2):
        if span / (size / divisor) <= most:
            size /= divisor
    return float(size)


def _aggregated(rows: Rows, channels: dict[str, Spec]) -> Rows:
    aggregates = {name: channel["aggregate"] for name, channel in channels.items() if "aggregate" in channel}
    keys = {name: column for name, column in rows.values.items() if name not in aggregates}
    groups = rows.grouped_by(keys)
    values = {name: [column[places[0]] for places in groups] for name, column in keys.items()}
    for name, how in aggregates.items():
        if how == "count":
            values[name] = list(map(len, groups))
            continue
        _require(isinstance(how, str) and how in _AGGREGATES)
        column = rows.values[name]
        samples = ([column[place] for place in places if column[place] is not None] for places in groups)
        values[name] = [_AGGREGATES[how](sample) if sample else None for sample in samples]
    return Rows(values, {}, len(groups))


def _valid(rows: Rows, unit: Unit) -> Rows:
    """Drop the marks that have no value for a scale. In a path they are gaps."""
    missing: set[int] = set()
    for name in unit.channels.keys() & rows.values.keys():
        if gaps := [place for place, value in enumerate(rows.values[name]) if value is None or value != value]:
            _require(name == unit.along and not unit.stack if unit.type in PATHS else name in ("x", "y"))
            _require(not (unit.stack and "aggregate" in unit.channels[name]))
            missing.update(gaps)
    if not missing or unit.type in PATHS:
        return rows
    return rows.only([place for place in range(rows.count) if place not in missing])


def _texts(rows: Rows, unit: Unit) -> list[str]:
    if not (channel := unit.channels.get("text")):
        text = unit.encoding.get("text", {}).get("value", unit.mark.get("text"))
        _require(isinstance(text, str))
        return [text] * rows.count
    _require("text" in rows.values and not is_time(channel))
    values = rows.values["text"]
    if is_discrete(channel):
        _require(not channel.keys() & {"format", "aggregate"} and float not in map(type, values))
        return [name_of(value) or "" for value in values]
    # Vega adds in another order, which may put a sum or mean on the other side of a rounding.
    factors = (1 - 1e-14, 1 + 1e-14) if "aggregate" in channel else (1,)
    texts = [[formatted(one * by, channel.get("format", ""), "\N{MINUS SIGN}") for one in values] for by in factors]
    _require(texts[0] == texts[-1])
    return texts[0]


def _is_whole_stack(rows: Rows, unit: Unit, width: int) -> bool:
    """Say whether each path in a stack has all `width` positions of the facets, so that Vega would add no points."""
    others = [rows.values[name] for name in unit.channels.keys() - {"x", "y"} if name in rows.values]
    positions = rows.values.get(unit.across, [None] * rows.count)
    paths, points = set(zip(*others, strict=True)), set(zip(positions, *others, strict=True))
    return len(points) == rows.count == width * max(1, len(paths))


def _ranks(rows: Rows, name: str, unit: Unit, panel: Panel) -> list[int]:
    channel, values = unit.channels[name], rows.values[name]
    sharers = [one for one in panel.units if name in one.channels]
    if any(one.channels[name].keys() & {"sort", "scale"} for one in sharers):
        _require(all(one is unit or _sorts_alike(one, unit, name) for one in sharers))
    order, names = channel.get("sort", "ascending"), list(dict.fromkeys(values))
    if listed := channel.get("scale", {}).get("domain") or (isinstance(order, list) and order):
        _require(isinstance(listed, list) and all(value in listed for value in names))
        names.sort(key=listed.index)
    elif order in ("ascending", "descending"):
        names.sort(reverse=order == "descending")
    elif order is not None:
        _require(isinstance(order, str) and len(names) == rows.count and not panel.facets)
        _require(is_measure(unit.channels.get(order.removeprefix("-"))))
        keys = rows.values.get(order.removeprefix("-"), [None])
        _require(None not in keys)
        names = [values[place] for place in sorted(range(rows.count), key=keys.__getitem__, reverse=order[0] == "-")]
    ranks = {value: rank for rank, value in enumerate(names)}
    return [ranks[value] for value in values]


def _sorts_alike(one: Unit, other: Unit, name: str) -> bool:
    """Say whether two layers have the same rows at the same places, as bars and their labels do."""
    # An order may be by any other channel.
    by = str(one.channels[name].get("sort")).removeprefix("-")
    is_same_key = source_of(one.channels.get(by, {})) == source_of(other.channels.get(by, {}))
    return one.data == other.data and one.channels[name] == other.channels[name] and is_same_key


def _facet_keys(rows: Rows, facets: dict[str, Spec]) -> Iterator[tuple[Any, ...]]:
    return zip(*(rows.values[name] for name in facets), strict=True)


def _cells(rows: Rows, facets: dict[str, Spec], order: list[tuple[Any, ...]]) -> dict[Cell, Rows]:
    groups = places_by_key(_facet_keys(rows, facets))
    return {
        tuple((place, name_of(value) or "") for value in key): rows.only(groups.get(key, []))
        for place, key in enumerate(order)
    }
