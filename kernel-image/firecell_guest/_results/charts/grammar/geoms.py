"""What each of plotnine's geoms draws from its rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.charts.grammar.marks import Marks, runs
from firecell_guest._results.charts.model import (
    BOX_NUMBERS,
    Column,
    Floats,
    Series,
    Shape,
    Unreadable,
    difference,
    floats,
    guide,
    objects,
    round_off,
    violin_columns,
)

_DRAWING_METHODS = ("draw_layer", "draw_panel", "draw_group", "draw_unit")
_STEPS = {"hv": "post", "vh": "pre", "mid": "mid"}
_QUARTILES = {0.25: "q1", 0.5: "median", 0.75: "q3"}
# A grid may have this many cells, or a few for each tile, so that scattered tiles cost no more than linear time.
_FREE_CELLS, _CELLS_PER_TILE = 10_000, 4


def kind_of(geom: object) -> str:
    """Return the name of plotnine's class for a geom, or of a subclass that has its own way of drawing."""
    for kind in type(geom).__mro__:
        if kind.__module__.startswith("plotnine.") or any(method in vars(kind) for method in _DRAWING_METHODS):
            return kind.__name__.removeprefix("geom_") if kind.__module__.startswith("plotnine.") else "custom geom"
    return "custom geom"


def read_geom(layer: Any, marks: Marks, x_range: tuple[float, float]) -> list[Any]:
    rows, params, kind = marks.rows, layer.geom.params, kind_of(layer.geom)
    match kind:
        case "point" | "jitter" | "count" | "qq" | "sina" | "pointdensity":
            return _opaque(marks).points()
        case "path" | "line" | "freqpoly" | "qq_line" | "quantile" | "density_2d":
            marks = _joinable(_opaque(marks))
            return marks.lines(None, **{name: marks.rows[name] for name in ("level", "quantile") if name in rows})
        case "step":
            return _joinable(_opaque(marks)).sorted().lines(_STEPS[params["direction"]])
        case "smooth":
            return [*marks.lines(), *(marks.bands() if "ymin" in rows and rows["alpha"].any() else ())]
        case "ribbon":
            return marks.sorted().bands()
        case "area" | "density":
            return marks.sorted().lines() if pd.isna(rows["fill"]).all() else marks.sorted().areas()
        case "bar" | "col" | "histogram":
            return _bars(marks, is_binned=type(layer.stat).__name__ == "stat_bin")
        case "dotplot":
            return marks.points() if params["binaxis"] == "y" else _counted_dots(marks)
        case "errorbar" | "linerange":
            return marks.ranges()
        case "errorbarh":
            return marks.series("segments", marks.at(x="xmin", y="y", x2="xmax", y2="y"))
        case "pointrange" | "crossbar":
            return _estimates(marks)
        case "segment" | "spoke" if params.get("arrow") and params["arrow"].ends != "both" and not marks.mappings:
            marks = _distinct(marks, "x", "y", "xend", "yend")
            ends = ("", "end") if params["arrow"].ends == "last" else ("end", "")
            return list(marks.shapes("arrow", *(_pairs(marks, *(axis + end for end in ends)) for axis in "xy")))
        case "segment" | "spoke":
            return _opaque(marks).series("segments", _opaque(marks).at(x="x", y="y", x2="xend", y2="yend"))
        case "hline" | "vline":
            return list(_guides(marks, "y" if kind == "hline" else "x"))
        case "abline":
            marks = _distinct(marks, "slope", "intercept")
            x = np.tile(x_range, (len(marks.rows["slope"]), 1))
            return list(marks.shapes("line", x, x * marks.rows["slope"][:, None] + marks.rows["intercept"][:, None]))
        case "rug":
            axes = [axis for axis, sides in (("x", "bt"), ("y", "lr")) if set(sides) & set(params["sides"])]
            return [one for axis in axes if axis in rows for one in marks.series("rug", marks.at(**{axis: axis}))]
        case "text" | "label":
            heights = "stacked y" if "stacked y" in rows else "y"
            marks = _distinct(_opaque(marks), "x", heights, "group", "label")
            texts = objects("" if text is None else str(text) for text in marks.rows["label"])
            return marks.texts(texts, marks.rows[heights])
        case "rect" | "tile" | "raster" | "bin_2d":
            return _tiles(marks, is_binned=type(layer.stat).__name__ == "stat_bin_2d", are_tiles=kind != "rect")
        case "polygon":
            outlines = marks.series("shape", marks.at(x="x", y="y"), joined=True)
            return [Shape("polygon", one.label, {axis: one.columns[axis] for axis in "xy"}) for one in outlines]
        case "boxplot":
            return _boxes(marks, params["notch"], params["outlier_alpha"] != 0)
        case "violin":
            return _violins(marks, params["draw_quantiles"])
        case "blank" | "_geom_logticks" | "_geom_stripes":
            return []
    raise Unreadable(kind)


def _opaque(marks: Marks) -> Marks:
    return marks if marks.rows["alpha"].all() else marks.only(marks.rows["alpha"] != 0)


def _joinable(marks: Marks) -> Marks:
    """Leave out the groups of one point, of which no line is drawn."""
    return marks.only(pd.Index(marks.rows["group"]).duplicated(keep=False))


def _distinct(marks: Marks, *columns: str) -> Marks:
    """Leave out rows that are drawn over one just like them, as a constant is for each row of the plot's frame."""
    keys = [*(marks.rows[name] for name in columns), *(mapping.values for mapping in marks.mappings)]
    return marks.only(~pd.DataFrame(dict(enumerate(keys))).duplicated().to_numpy())


def _pairs(marks: Marks, first: str, second: str) -> Floats:
    return np.column_stack([marks.rows[first], marks.rows[second]])


def _differ(lengths: Floats) -> bool:
    return not np.allclose(lengths, lengths[0], rtol=1e-6, atol=0)


def _bars(marks: Marks, is_binned: bool) -> list[Series]:
    low, high = marks.rows["xmin"], marks.rows["xmax"]
    if marks.x(marks.rows["x"][:1]).dtype == object:
        return marks.bars(widths=difference(high, low)) if _differ(high - low) else marks.bars()
    if is_binned:
        return marks.histograms()
    return marks.bars(widths=marks.widths(low, high)) if _differ(high - low) else marks.bars()


def _counted_dots(marks: Marks) -> list[Series]:
    marks = _distinct(marks, "group", "x").sorted()
    return marks.bars(y=floats(marks.rows["count"]))


def _estimates(marks: Marks) -> list[Series]:
    low, middle, high = marks.at(low="ymin", middle="y", high="ymax").values()
    if middle.dtype.kind != "f":
        return [*marks.points(), *marks.ranges()]
    low, middle, high = floats(low), floats(middle), floats(high)
    return marks.points(y_error=np.column_stack([difference(middle, low), difference(high, middle)]))


def _guides(marks: Marks, axis: str) -> Iterator[Series]:
    marks = _distinct(_opaque(marks), f"{axis}intercept")
    for some in marks.series("guide", marks.at(value=f"{axis}intercept")):
        yield from (guide(axis, some.columns["value"][row : row + 1], some.label) for row in range(some.size))


def _tiles(marks: Marks, is_binned: bool, are_tiles: bool) -> list[Any]:
    """Read rectangles as a heatmap if they are the cells of one, as points if they show values, or else as shapes."""
    rows = marks.rows
    has_values = any(mapping.levels is None for mapping in marks.mappings)
    if not (has_values or (are_tiles and marks.mappings)):
        marks = _distinct(marks, "xmin", "xmax", "ymin", "ymax")
        return list(marks.shapes("rectangle", _pairs(marks, "xmin", "xmax"), _pairs(marks, "ymin", "ymax")))
    lengths = {axis: difference(rows[f"{axis}max"], rows[f"{axis}min"]) for axis in "xy"}
    if not (are_tiles or is_binned):
        return marks.series("bar", marks.at(x="xmin", base="ymin") | _extents(marks))
    for axis in "xy":
        if is_binned or axis not in rows:
            rows[axis] = round_off((rows[f"{axis}min"] + rows[f"{axis}max"]) / 2)
    is_even = is_binned or not any(map(_differ, lengths.values()))
    if is_even and len(marks.mappings) == 1 and (heatmap := _heatmap(marks, is_binned)):
        return [heatmap]
    return marks.points() if is_even else marks.points(width=lengths["x"], height=lengths["y"])


def _extents(marks: Marks) -> dict[str, Column]:
    left, right, bottom, top = marks.at(left="xmin", right="xmax", bottom="ymin", top="ymax").values()
    if object in (left.dtype, bottom.dtype):
        raise Unreadable("rect")
    return {"x": marks.x((marks.rows["xmin"] + marks.rows["xmax"]) / 2), "y": top - bottom, "widths": right - left}


def _heatmap(marks: Marks, is_binned: bool) -> Series | None:
    (mapping,), rows = marks.mappings, marks.rows
    columns: dict[str, Column] = {}
    cells = []
    for axis, convert in (("y", marks.y), ("x", marks.x)):
        centres, places = np.unique(rows[axis], return_inverse=True)
        if is_binned:
            # Empty bins are not drawn, so a stretch of them is one gap.
            edges = np.unique(np.concatenate([rows[f"{axis}min"], rows[f"{axis}max"]]))
            centres, places = round_off((edges[1:] + edges[:-1]) / 2), np.searchsorted(edges, rows[f"{axis}min"])
            if (edges[places + 1] != rows[f"{axis}max"]).any():
                return None
            columns[f"{axis}_edges"] = convert(round_off(edges, np.abs(edges).max()) + 0.0)
        columns[axis] = convert(centres)
        cells.append(places)
    shape, values = (len(columns["y"]), len(columns["x"])), np.asarray(mapping.column())
    is_sparse = shape[0] * shape[1] > max(_FREE_CELLS, _CELLS_PER_TILE * len(values))
    if is_sparse or pd.Index(np.ravel_multi_index(cells, shape)).has_duplicates or mapping.channel != "colors":
        return None
    grid = np.full(shape, np.nan) if values.dtype.kind in "fiu" else np.full(shape, None)
    grid[tuple(cells)] = values if values.dtype.kind in "fiu" else objects(mapping.column())
    return Series("heatmap", None, {**columns, "values": grid}, {"color_label": mapping.title})


def _boxes(marks: Marks, notched: bool, shows_outliers: bool) -> list[Series]:
    sources = dict(zip(BOX_NUMBERS, ("ymin", "lower", "middle", "upper", "ymax"), strict=True))
    sources |= {"notch_low": "notchlower", "notch_high": "notchupper"} if notched else {}
    marks = marks.sorted()
    columns = {name: marks.y(floats(marks.rows[source])) for name, source in sources.items()}
    outliers = objects(marks.y(floats(some if shows_outliers else [])) for some in marks.rows["outliers"])
    counts = marks.rows.get("total_outliers", np.zeros(len(outliers), dtype=int))
    return marks.series("box", marks.at(label="x") | columns | {"outliers": outliers, "total_outliers": counts})


def _violins(marks: Marks, quantiles: Any) -> list[Series]:
    marks = marks.only(np.argsort(marks.rows["y"], kind="stable"))
    rows = marks.rows
    violins = runs([rows["x"], rows["group"]], len(rows["x"]))
    firsts = marks.only([places[0] for places in violins])
    values, widths = [marks.y(rows["y"][one]) for one in violins], [floats(rows["violinwidth"][one]) for one in violins]
    columns = violin_columns(firsts.x(firsts.rows["x"]), values, widths)
    for quantile in () if quantiles is None else quantiles:
        if quantile in _QUARTILES:
            # plotnine takes them from the density, not from the observations.
            shares = [(np.cumsum(rows["density"][one]) / rows["density"][one].sum(), rows["y"][one]) for one in violins]
            columns[_QUARTILES[quantile]] = marks.y(floats([np.interp(quantile, *one) for one in shares]))
        else:
            marks.unread.add("violin quantiles")
    return firsts.series("violin", columns)
