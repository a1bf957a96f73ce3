"""One series of a chart as text: every value, or a summary whose length does not grow with the number of points."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from firecell._models.charts import POINT_FIELDS, Box, Coordinate, ErrorBar, Series, Violin, is_grid
from firecell._models.text.coordinates import formatter, item, items, magnitudes, plain, some_of, span

_RANKED = 3
_TURNED = {"x": "y", "y": "x", "x_error": "y_error", "y_error": "x_error"}
_WORDS = {"labels": "label", "values": "value", "widths": "width", "fractions": "share", "hex_colors": "colour"}
_UNITS = {"bar": "bars", "pie": "slices", "histogram": "bins", "segments": "segments", "table": "rows"}


def series_name(series: Series, with_title: bool) -> str:
    is_band = series.y2 and series.type == "area"
    kind = "band" if is_band else "step" if series.step and series.type == "line" else series.type
    is_titled = with_title and series.legend_title and series.label
    label = f"{series.legend_title} = {series.label}" if is_titled else series.label
    words = ("stacked" if series.stacked else None, series.orientation == "horizontal" and "horizontal", kind, label)
    return " ".join(plain(word) for word in words if word)


def value_count(series: Series) -> int:
    """Return a lower bound on the number of values that `listing` writes."""
    if is_grid(series):
        return len(series.x) * len(series.y)
    if _has_pieces(series) and len(_columns(series)) == 2:
        return len(set(series.x))
    return len(series.counts) + len(series.boxes) + len(series.violins) + sum(map(len, _columns(series).values()))


def listing(series: Series) -> str | None:
    """Give every value, or None if the series holds only a sample of them."""
    if _size(series) < series.total_points:
        return None
    if is_grid(series):
        return _listed_grid(series)
    if series.boxes or series.violins:
        return "; ".join([*(_box(box, with_outliers=True) for box in series.boxes), *map(_violin, series.violins)])
    if series.type == "histogram":
        text = ", ".join(map(" = ".join, zip(_sides([], series.edges), items(series.counts), strict=True)))
        return text + _further_lists(series)
    if series.type == "pie":
        slices = ", ".join(_slice(series, index) for index in range(len(series.fractions)))
        return slices + _further_lists(series, skipped=("label", "value", "share"))
    if _has_pieces(series):
        pieces = f": {_listed_points(series)}" if len(_columns(series)) > 2 else ""
        return f"{_listed_points(_summed(series))} (sums of {len(series.x):,} pieces{pieces})"
    return _listed_points(series) + _levels(series)


def summary(series: Series) -> str:
    if is_grid(series):
        return _grid_summary(series)
    if series.boxes or series.violins:
        return _distributions_summary(series)
    if _has_pieces(series) and len(series.x) >= series.total_points:
        return f"{summary(_summed(series))} (sums of {len(series.x):,} pieces)"
    unit = "pieces of bars" if _has_pieces(series) else _UNITS.get(series.type, "points")
    parts = [f"{max(series.total_points, _size(series)):,} {unit}"]
    if series.type == "pie":
        shares = magnitudes(series.fractions)
        largest = heapq.nlargest(_RANKED if len(shares) >= series.total_points else 1, shares, key=shares.__getitem__)
        return ", ".join([*parts, f"largest {', '.join(_slice(series, index) for index in largest)}"])
    if series.type == "histogram":
        edges = items(series.edges)
        parts[0] += f" from {edges[0]} to {edges[-1]}"
        parts += _extremes(series.counts, lambda at: f"{edges[at]} to {edges[at + 1]}", ("highest",))
    columns = {name: one for name, one in _columns(series).items() if not name.endswith("_error")}
    spans = [f"{name} {span(one)}" for name, one in columns.items()]
    # A ranking of the heights must not seem to be of the colours or sizes before it.
    is_of_heights = series.type in ("bar", "line", "area", "scatter")
    end = 2 + bool(series.labels) if is_of_heights else len(spans)
    parts += [*spans[:end], *_rankings(series), *spans[end:]]
    if series.x_error or series.y_error:
        parts.append("with error bars")
    return ", ".join(parts) + _levels(series)


def _size(series: Series) -> int:
    if is_grid(series):
        return len(series.x) * len(series.y)
    return max(len(series.counts), len(series.boxes), len(series.violins), *map(len, _columns(series).values()))


def _columns(series: Series) -> dict[str, Sequence[Any]]:
    """Return the lists of a series by what the picture calls them, so that x is always horizontal."""
    turned = _TURNED if series.orientation == "horizontal" and series.type in ("bar", "area") else {}
    words = _WORDS | {
        "sizes": f"size ({plain(series.size_label)})" if series.size_label else "size",
        "colors": f"colour ({plain(series.color_label)})" if series.color_label else "colour",
        "y2": "other edge" if series.type == "area" else "y2",
        "y": "length" if series.base else turned.get("y", "y"),
    }
    found = [(words.get(name, turned.get(name, name)), getattr(series, name)) for name in POINT_FIELDS]
    for one in series.encodings:
        is_column = one.label and one.channel.startswith("column ")
        named = one.label if is_column else f"{one.channel} ({one.label})" if one.label else one.channel
        found.append((plain(named), one.values))
    columns: dict[str, Sequence[Any]] = {}
    for number, (name, values) in enumerate(found):
        if values:
            columns[f"{name} {number}" if name in columns else name] = values
    return columns


def _further_lists(series: Series, skipped: Sequence[str] = ()) -> str:
    lists = ((name, one) for name, one in _columns(series).items() if name not in skipped)
    return "".join(f"; {name} {', '.join(items(one))}" for name, one in lists)


def _has_pieces(series: Series) -> bool:
    """Tell whether some bars are piles of several pieces."""
    is_piled = series.type == "bar" and series.stacked and not series.base and len(set(series.x)) < len(series.x)
    return is_piled and all(value is None or isinstance(value, float | int) for value in series.y)


def _summed(series: Series) -> Series:
    """Add up the pieces of each bar. Those below zero hang down, so they are a bar of their own."""
    piles: dict[tuple[Coordinate, bool], list[float]] = {}
    for place, value in zip(series.x, series.y, strict=True):
        if isinstance(value, float | int):
            piles.setdefault((place, value < 0), []).append(value)
    places, sums = [place for place, _ in piles], [sum(pile) for pile in piles.values()]
    return Series(type="bar", label=None, x=places, y=[*sums], orientation=series.orientation)


def _listed_points(series: Series) -> str:
    columns = _columns(series)
    errors = {name[0]: columns.pop(name) for name in ("x_error", "y_error") if name in columns and name[0] in columns}
    texts = {name: list(map(_error, one)) if name.endswith("_error") else items(one) for name, one in columns.items()}
    for name, some in errors.items():
        texts[name] = [f"{text} {_error(error)}".rstrip() for text, error in zip(texts[name], some, strict=True)]
    if len(texts) == 1:
        return "".join(f"{name} = {', '.join(one)}" for name, one in texts.items())
    rows = zip(*texts.values(), strict=True)
    if texts.keys() == {"x", "y"} and series.type == "bar":
        step = -1 if series.orientation == "horizontal" else 1
        return ", ".join(" = ".join(row[::step]) for row in zip(texts["x"], texts["y"], strict=True))
    heading = "" if list(texts) == ["x", "y"] else f"({', '.join(texts)}) = "
    return heading + ", ".join(f"({', '.join(row)})" for row in rows)


def _error(error: ErrorBar) -> str:
    if isinstance(error, tuple):
        return "" if error == (None, None) else f"-{item(error[0])}/+{item(error[1])}"
    return "" if error is None else f"±{item(error)}"


def _rankings(series: Series) -> list[str]:
    """Say where the measure is highest and lowest, for the kinds of series that have just one measure."""
    if series.type == "bar" and not series.base and not _has_pieces(series):
        # Of bars at one place, the shortest is hidden behind the others.
        words = ("highest", "lowest") if len(set(series.x)) == len(series.x) else ("highest",)
        return _extremes(series.y, lambda at: item(series.x[at]), words)
    if series.type in ("line", "area", "scatter") and not series.y2 and not series.z:
        place = formatter(series.x)
        parts = _extremes(series.y, lambda at: place(series.x[at]))
        if series.type != "scatter" and (drawn := [at for at, value in enumerate(series.y) if value is not None]):
            height = formatter(series.y)
            ends = {"first": drawn[0], "last": drawn[-1]}
            parts += [f"{word} {height(series.y[at])} at {place(series.x[at])}" for word, at in ends.items()]
        return parts
    if series.type == "hexbin" and series.x and series.y:
        return _extremes(series.colors, lambda at: f"({item(series.x[at])}, {item(series.y[at])})", ("highest",))
    if series.labels and series.type in ("region", "flow", "indicator"):
        return _extremes(series.colors or series.values, lambda at: item(series.labels[at]))
    return []


def _extremes(
    values: Sequence[object], place: Callable[[int], str], words: Sequence[str] = ("highest", "lowest")
) -> list[str]:
    sizes, parts = magnitudes(values), []
    low, high = min(sizes.values(), default=0), max(sizes.values(), default=0)
    for word in words if low < high else ():
        tied = [at for at, size in sizes.items() if size == (high if word == "highest" else low)]
        others = f" and {place(tied[1])}" if len(tied) == 2 else " and elsewhere" * (len(tied) > 2)
        parts.append(f"{word} {formatter([low, high])(values[tied[0]])} at {place(tied[0])}{others}")
    return parts


def _slice(series: Series, index: int) -> str:
    share = series.fractions[index]
    # Three digits would round a share of 99.96% to the whole.
    percent = f"{100 * share:.{3 if share < 0.9995 else 8}g}%" if isinstance(share, float | int) else item(share)
    name = item((series.labels and series.labels[index]) or "unnamed")
    return f"{name} = {item(series.values[index])} ({percent})" if series.values else f"{name} = {percent}"


def _box(box: Box, with_outliers: bool = False) -> str:
    text = formatter([box.whisker_low, box.whisker_high])
    parts = [f"median {text(box.median)}", f"quartiles {text(box.q1)} to {text(box.q3)}"]
    parts.append(f"whiskers {text(box.whisker_low)} to {text(box.whisker_high)}")
    if box.mean is not None:
        parts.append(f"mean {text(box.mean)}")
    if box.notch_low is not None:
        parts.append(f"notch {text(box.notch_low)} to {text(box.notch_high)}")
    if box.total_outliers:
        is_whole = with_outliers and len(box.outliers) == box.total_outliers <= 20
        drawn = f" ({', '.join(items(box.outliers)) if is_whole else span(box.outliers)})" if box.outliers else ""
        parts.append(f"{box.total_outliers:,} outlier{'s' * (box.total_outliers > 1)}{drawn}")
    return _named(box.label, parts)


def _violin(violin: Violin) -> str:
    text = formatter(violin.values)
    drawn = {name: getattr(violin, name) for name in ("median", "mean", "q1", "q3", "low", "high")}
    parts = [f"{name} {text(value)}" for name, value in drawn.items() if value is not None]
    if widths := magnitudes(violin.widths):
        widest = violin.values[max(widths, key=widths.__getitem__)]
        parts += [f"outline {span(violin.values)}", f"widest at {text(widest)}"]
    return _named(violin.label, parts)


def _named(label: Coordinate, parts: list[str]) -> str:
    return ("" if label is None else f"{item(label)} = ") + ", ".join(parts)


def _distributions_summary(series: Series) -> str:
    shapes: list[Box | Violin] = [*series.boxes, *series.violins]
    if len(shapes) == 1:
        return _box(shapes[0]) if isinstance(shapes[0], Box) else _violin(shapes[0])
    parts = [f"{max(series.total_points, len(shapes)):,} {'boxes' if series.boxes else 'violins'}"]
    parts.append(f"at {span([one.label for one in shapes])}")
    words = _extremes([one.median for one in shapes], lambda at: item(shapes[at].label))
    return ", ".join([*parts, *(word.replace(" ", " median ", 1) for word in words)])


def _cells(series: Series) -> list[Coordinate]:
    return [cell for row in series.values if isinstance(row, list) for cell in row]


def _sides(centres: list[Coordinate], edges: list[Coordinate]) -> list[str]:
    return [f"{low} to {high}" for low, high in itertools.pairwise(items(edges))] or items(centres)


def _listed_grid(series: Series) -> str:
    cells, width = items(_cells(series)), len(series.x)
    names = _sides(series.y, series.y_edges)
    rows = (f"\n    y {name}: {', '.join(cells[at * width : (at + 1) * width])}" for at, name in enumerate(names))
    measure = f"{plain(series.color_label)} " if series.color_label else ""
    return f"{measure}at x {', '.join(_sides(series.x, series.x_edges))}{_levels(series)}{''.join(rows)}"


def _grid_summary(series: Series) -> str:
    across, down, cells = _sides(series.x, series.x_edges), _sides(series.y, series.y_edges), _cells(series)
    measure = f" of {plain(series.color_label)}" if series.color_label else ""
    parts = [f"{max(series.total_points, len(cells)):,} cells{measure}"]
    parts += [f"x {span(series.x_edges or series.x)}", f"y {span(series.y_edges or series.y)}"]
    extremes = _extremes(cells, lambda at: f"({across[at % len(across)]}, {down[at // len(across)]})")
    return ", ".join([*parts, *(extremes or [f"values {span(cells)}"])]) + _levels(series)


def _levels(series: Series) -> str:
    return f"; levels {some_of(items(series.levels), most=20)}" if series.levels else ""
