"""The Plotly traces that show columns or single numbers: tables, parallel axes, scatter matrices and indicators."""

import numpy as np

from firecell_guest._results.charts.model import Axis, Column, Plot, Series, Shape, Unreadable, objects
from firecell_guest._results.charts.plotly.attributes import Attributes, Trace
from firecell_guest._results.charts.plotly.labels import skip_labels
from firecell_guest._results.charts.plotly.scales import Scale
from firecell_guest._results.charts.plotly.styles import add_styles, hex_colors
from firecell_guest._results.charts.plotly.subplots import Subplot, axis_name
from firecell_guest._results.charts.plotly.values import (
    Array,
    array,
    is_array,
    number,
    numbers,
    numbers_or_texts,
    padded,
    texts,
    varies,
)

_MAX_MATRIX_SIDE = 30


def read_table(trace: Trace, subplot: Subplot) -> list[Series]:
    cells, headings = (_by_column(trace, f"{part}.values") for part in ("cells", "header"))
    if not any(map(len, cells)):
        raise Unreadable("table")
    cells += [objects([])] * (len(headings) - len(cells))
    count, fills = max(map(len, cells)), _by_column(trace, "cells.fill.color")
    ranks = padded(trace.numbers("columnorder"), len(cells))
    series = Series("table", None, {})
    for place, column in enumerate(np.argsort(np.where(np.isnan(ranks), np.arange(len(cells)), ranks), kind="stable")):
        name = f"column {place + 1}"
        series.columns[name] = numbers_or_texts(padded(cells[column], count))
        series.titles[name] = "\n".join(filter(None, texts(headings[column]))) if column < len(headings) else None
        if fills and varies(fill := fills[min(column, len(fills) - 1)]):
            series.columns[f"color {place + 1}"] = hex_colors(fill[np.minimum(np.arange(count), len(fill) - 1)])
    trace.skip("cells.format", "header.format", "header.fill.color", "header.line.color", "cells.line.color")
    return [series]


def _by_column(trace: Trace, path: str) -> list[Array]:
    given = trace.get(path) if trace.has_array(path) else []
    return [array(one) if is_array(one) else objects([one]) for one in (array(given) if type(given) is dict else given)]


def _dimensions(trace: Trace) -> list[Attributes]:
    return [Attributes(one) for one in trace.get("dimensions", [])]


def _is_shown(dimension: Attributes) -> bool:
    return bool(dimension.get("visible", True) and dimension.array("values").size)


def read_parallel(trace: Trace, subplot: Subplot) -> list[Series]:
    shown = list(filter(_is_shown, _dimensions(trace)))
    ranks = [dimension.get("displayindex", place) for place, dimension in enumerate(shown)]
    if sorted(ranks) == list(range(len(shown))):
        shown = [shown[ranks.index(place)] for place in range(len(shown))]
    count = min(len(dimension.array("values")) for dimension in shown)
    series, is_selected = Series("parallel", None, {}), np.ones(count, dtype=bool)
    for place, dimension in enumerate(shown):
        name, given = f"column {place + 1}", dimension.array("values")[:count]
        column = numbers(given) if trace.type == "parcoords" else texts(given)
        series.columns[name], series.titles[name] = _named(column, dimension, subplot.plot), dimension.text("label")
        if (ranges := dimension.numbers("constraintrange").reshape(-1, 2)).size:
            is_selected &= np.any([(column >= min(ends)) & (column <= max(ends)) for ends in ranges], axis=0)
        subplot.plot.unread |= dimension.unread()
    if not is_selected.all():
        series.columns["selected"] = is_selected.astype(int)
    if trace.has_array("counts"):
        series.columns["values"] = np.resize(trace.numbers("counts"), count)
    elif trace.get("counts", 1) != 1:
        series.columns["values"] = np.full(count, trace["counts"])
    add_styles(series, trace, subplot, "line.color")
    return [series]


def _named(column: Array, dimension: Attributes, plot: Plot) -> Array:
    """Replace the values along a parallel axis with the labels of its ticks, if each value has one."""
    if not (labels := texts(dimension.array("ticktext"))).size:
        return column
    is_categorical = column.dtype == object
    keys = texts(dimension.array("categoryarray")) if is_categorical else dimension.numbers("tickvals")
    names = dict(zip(keys.tolist(), labels, strict=False))
    if names.keys() >= set(column.tolist()):
        return objects(map(names.get, column.tolist()))
    plot.unread.add("tick labels")
    return column


def read_matrix(trace: Trace, subplot: Subplot) -> dict[tuple[str, str], tuple[Axis, Axis, Series]]:
    """Read a scatter matrix as a series for each pair of axes, with what its dimensions say of those axes."""
    dimensions, layout = _dimensions(trace), subplot.figure.layout
    if len(dimensions) > _MAX_MATRIX_SIDE:
        raise Unreadable("splom")
    count = min(len(one.array("values")) for one in dimensions if _is_shown(one))
    sides: dict[str, dict[int, tuple[str, Axis, Column]]] = {"x": {}, "y": {}}
    for name, side in sides.items():
        ids = trace.get(f"{name}axes") or [f"{name}{place + 1}" for place in range(len(dimensions))]
        for place, (dimension, axis_id) in enumerate(zip(dimensions, map(axis_name, ids), strict=False)):
            if _is_shown(dimension):
                options = Attributes({"type": dimension.get("axis.type")})
                scale = Scale(
                    options,
                    [(Trace(0, {name: dimension.array("values")}, None, None), name)],
                    layout.get("autotypenumbers"),
                )
                axis = Axis(dimension.text("label"), scale.axis().scale)
                side[place] = axis_id, axis, scale.column(dimension.array("values")[:count])
                subplot.plot.unread |= dimension.unread()
    subplot.plot.unread |= set() if all(map(_is_shown, dimensions)) else {"empty plots"}
    looks = Series("scatter", None, {"x": np.empty(count)})
    add_styles(looks, trace, subplot)
    skip_labels(trace)
    shown = [trace.get(path, True) for path in ("diagonal.visible", "showlowerhalf", "showupperhalf")]
    return {
        (x_id, y_id): (x_axis, y_axis, Series("scatter", None, {**looks.columns, "x": x, "y": y}, dict(looks.traits)))
        for row, (y_id, y_axis, y) in sides["y"].items()
        for column, (x_id, x_axis, x) in sides["x"].items()
        if shown[np.sign(row - column)]
    }


def read_indicator(trace: Trace, subplot: Subplot) -> list[Series]:
    mode = trace.get("mode", "number")
    found = {"labels": trace.text("title.text"), "values": trace.get("value")}
    affixes = [f"{part}.{end}" for part in ("number", "delta") if part in mode for end in ("prefix", "suffix")]
    affixes += ["gauge.axis.tickprefix", "gauge.axis.ticksuffix"] * ("gauge" in mode)
    found["unit"] = " ".join(dict.fromkeys(text.strip() for text in map(trace.text, affixes) if text)) or None
    if "delta" in mode:
        found["reference"] = trace.get("delta.reference")
    trace.skip(*trace.under("delta."), *trace.under("number."))
    if "gauge" in mode:
        low, high = padded(trace.array("gauge.axis.range"), 2)
        found["low"], found["high"] = low or 0, 1.5 * number(found["values"]) if high is None else high
        found["threshold"] = trace.get("gauge.threshold.value")
        steps = (Attributes(step) for step in trace.get("gauge.steps", []))
        subplot.plot.shapes += [Shape("span", None, {"x": one.numbers("range")}) for one in steps if "range" in one]
    else:
        trace.skip(*trace.under("gauge."))
    columns: dict[str, Column] = {name: objects([one]) for name, one in found.items() if one is not None}
    return [Series("indicator", None, columns)] if "values" in columns else []


def own_title(trace: Trace) -> str | None:
    return trace.text("title.text") if trace.type in ("pie", "funnelarea") else None
