"""Notes on seaborn's error bars, violins and letter-value plots."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from firecell_guest._results.charts.grammar.marks import turn
from firecell_guest._results.charts.model import (
    BOX_NUMBERS,
    Floats,
    Series,
    box_columns,
    difference,
    direction,
    floats,
    round_off,
    violin_columns,
)
from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.described import note_series
from firecell_guest._results.charts.mpl.notes import PlotCall, mark, mark_in_place, watch
from firecell_guest._results.charts.seaborn.groups import GROUPS, Group, title_of, unscaled

# For each kind of interior, by its first letter: the statistics that each of its artists draws.
_INTERIORS: dict[str, list[tuple[str, ...]]] = {
    "b": [("low", "high"), ("q1", "q3"), ("median",)],
    "q": [("q1",), ("median",), ("q3",)],
    "s": [()],
    "p": [()],
}
_STATISTICS = ("low", "q1", "median", "q3", "high")


def install(seaborn: ModuleType) -> None:
    plotter = seaborn.categorical._CategoricalPlotter
    watch(plotter, "plot_errorbars", "errorbar", _note_errors)
    watch(plotter, "plot_bars", "bar", _refuse_wide_dodge)
    watch(plotter, "plot_points", "line", _refuse_wide_dodge)
    watch(plotter, "plot_violins", "violin", _note_violins)
    watch(plotter, "plot_boxens", "boxen", _note_boxens)


def _refuse_wide_dodge(call: PlotCall) -> None:
    """Mark bars or points as unread if dodging has moved some nearer to another category than to their own."""
    dodge, count = call.value("dodge"), len(call.owner._hue_map.levels or ())
    if dodge and count > 1 and (call.value("width", 0) * (1 - 1 / count) >= 1 or (dodge is not True and dodge >= 1)):
        mark(call.drawn, notes.Unread("dodged marks"))


def _note_errors(call: PlotCall) -> None:
    rows, along = call.given["data"], _along(call.owner)
    if len(rows):
        middle, low, high = (floats(rows[along + end]) for end in ("", "min", "max"))
        distances = np.column_stack([difference(middle, low), difference(high, middle)])
        points = floats(rows[["x", "y"]])
        if "edge" in rows:
            # On a log axis, a bar's middle is not the position that it stands for.
            points[:, "xy".index(call.owner.orient)] = rows["edge"] + rows["width"] / 2
        if np.isfinite(distances).any():
            mark_in_place(call.drawn, notes.Errors(points, {f"{along}_error": distances}), along)
        else:
            mark(call.drawn, notes.Decoration())


def _along(plotter: Any) -> str:
    return "y" if plotter.orient == "x" else "x"


def _by_entry(plotter: Any) -> Iterator[tuple[list[Group], Floats]]:
    """Yield the groups of each legend entry in each plot, with the positions of their categories."""
    entries = defaultdict(list)
    for group in GROUPS[plotter]:
        entries[group.drawn[0].axes, group.label, group.highlight].append(group)
    for (axes, *_), groups in entries.items():
        yield groups, unscaled(axes, plotter.orient, [group.keys[plotter.orient] for group in groups])


def _note(plotter: Any, groups: list[Group], found: list[Series], name: str) -> None:
    """Note series that were made as if they stood on the x axis."""
    placed = []
    for series in found:
        series.label = groups[0].label
        series.traits["legend_title"] = series.label and title_of(plotter, "hue")
        if plotter.orient == "y":
            turn(series)
        heights = {*BOX_NUMBERS, *_STATISTICS, "values", "outliers"}
        axes = dict.fromkeys(heights, _along(plotter)) | {"label": plotter.orient}
        axes |= {"x": "x", "x2": "x", "y": "y", "y2": "y"}
        placed.append((series, {column: axes[column] for column in series.columns if column in axes}))
    note_series([artist for group in groups for artist in group.drawn], placed, name)


def _note_violins(call: PlotCall) -> None:
    plotter, inner, drawn = call.owner, call.value("inner"), iter(call.drawn)
    along, interior = _along(plotter), _INTERIORS[inner[0]] if inner else []
    # All the densities are worked out before any is drawn. Without variance, there is only a line.
    for group in GROUPS[plotter]:
        body = next(drawn)
        group.drawn = [body] if isinstance(body, Line2D) else [body, *islice(drawn, len(interior))]
    for groups, places in _by_entry(plotter):
        values, widths = zip(*(_outline(group.drawn[0], plotter.orient) for group in groups), strict=True)
        columns = violin_columns(places, list(values), list(widths))
        for place, group in enumerate(groups):
            for statistics, line in zip(interior, group.drawn[1:], strict=False):
                for end, statistic in enumerate(statistics):
                    column = np.asarray(columns.setdefault(statistic, np.full(len(groups), np.nan)))
                    column[place] = line.get_xydata()[end, "xy".index(along)]
        found = [Series("violin", None, columns, direction(False))]
        if interior == [()]:
            seen = [unscaled(group.drawn[0].axes, along, group.rows[along]) for group in groups]
            found.append(Series("scatter", None, {"x": places.repeat(list(map(len, seen))), "y": np.concatenate(seen)}))
        _note(plotter, groups, found, "violin")


def _outline(body: Any, orient: str) -> tuple[Floats, Floats]:
    across, along = (0, 1) if orient == "x" else (1, 0)
    if isinstance(body, Line2D):
        return floats(body.get_xydata())[:1, along], np.ones(1)
    # After a first vertex come one side, a vertex, the other side backwards, and the first again.
    vertices = body.get_paths()[0].vertices
    count = (len(vertices) - 3) // 2
    near, far = vertices[1 : count + 1], vertices[-2 : count + 1 : -1]
    scale = getattr(body.axes, f"{orient}axis").get_transform().transform
    return floats(near[:, along]), np.abs(scale(far[:, across]) - scale(near[:, across]))


def _note_boxens(call: PlotCall) -> None:
    """Note the innermost and outermost boxes as a box plot's, and each box as a range with the share it covers."""
    plotter = call.owner
    along = "xy".index(_along(plotter))
    for groups, places in _by_entry(plotter):
        numbers, outliers, totals, ranges = [], [], [], []
        for place, group in zip(places, groups, strict=True):
            boxes, median, *dots = group.drawn
            corners = [path.vertices[:, along] for path in boxes.get_paths()]
            ends = np.append([one.min() for one in corners], corners[-1].max())
            depth = len(ends) // 2
            numbers.append([ends[0], ends[depth - 1], median.get_xydata()[0, along], ends[depth], ends[-1]])
            outliers.append(floats(dots[0].get_offsets())[:, along] if dots else floats([]))
            seen = round_off(unscaled(boxes.axes, _along(plotter), group.rows[_along(plotter)]))
            low, high = round_off(ends[[0, -1]])
            totals.append(len(outliers[-1]) if dots else np.count_nonzero((seen < low) | (seen > high)))
            shares = 1 - 0.5 ** np.arange(1, depth + 1)
            shares[-1] = 1 if call.value("k_depth") == "full" else shares[-1]
            ranges.append([np.full(depth, place), ends[:depth][::-1], ends[depth:], shares])
        x, low, high, shares = np.concatenate(ranges, axis=1)
        columns = box_columns(places, numbers, outliers) | {"total_outliers": np.array(totals)}
        box = Series("box", None, columns, direction(False))
        segments = Series("segments", None, {"x": x, "y": low, "x2": x, "y2": high, "coverage": shares})
        _note(plotter, groups, [box, segments], "boxen")
