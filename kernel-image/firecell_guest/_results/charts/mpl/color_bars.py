"""Colour bars: whose colours each explains, and under what label."""

from typing import Any

import numpy as np
from matplotlib import colors
from matplotlib.contour import ContourSet

from firecell_guest._results.charts.mpl import styles, ticks
from firecell_guest._results.charts.mpl.axis import label_of
from firecell_guest._results.charts.mpl.marks import Mark
from firecell_guest._results.charts.mpl.styles import is_shown, shown_text

# These have no state but their limits, and call nothing of the user's.
_PLAIN_NORMS = (colors.Normalize, colors.LogNorm)
_SAMPLES = 100


def colors_of(mappable: Any, values: Any) -> Any:
    """Return the colours that an artist gives to values, or none if that would take the user's own function."""
    norm = mappable.norm
    if isinstance(norm, colors.FuncNorm) or not type(norm).__module__.startswith("matplotlib.") or not norm.scaled():
        return np.full(len(values), styles.NO_COLOR)
    return styles.packed(mappable.cmap(norm(np.ma.masked_invalid(values))))


def read_color_bar(axes: Any, marks: list[Mark]) -> tuple[set[str], list[str]]:
    """Label the marks that a colour bar explains. Return what of it is unread, and any text that is not its label."""
    bar = axes._colorbar
    long_axis, short_axis = (axes.yaxis, axes.xaxis) if bar.orientation == "vertical" else (axes.xaxis, axes.yaxis)
    titles = map(shown_text, (axes.title, axes._left_title, axes._right_title))
    texts = list(filter(None, (label_of(long_axis), label_of(short_axis), *titles)))
    explained = [mark for mark in marks if _explains(bar.mappable, mark)]
    # pandas explains a column of categories with a colour bar.
    groups = [mark for mark in marks if mark.source_data.groups is not None and bar.mappable in mark.pieces]
    if groups and {mark.series.label for mark in groups} <= set(ticks.listed_labels(long_axis).values()):
        for mark in groups:
            mark.series.traits["legend_title"] = next(iter(texts), None)
        return set(), texts[1:]
    if not explained:
        return {"colour bar"}, texts
    for mark in explained:
        if texts and (mark.mappable is bar.mappable or not mark.series.traits.get("color_label")):
            mark.series.traits["color_label"] = texts[0]
    unread = set()
    formatter = long_axis.get_major_formatter()
    # The colours are numbers, also where the bar writes them as dates.
    is_faithful = ticks.is_faithful(formatter) and type(formatter).__module__ != "matplotlib.dates"
    if not (is_faithful or ticks.spell_positions(ticks.drawn_labels(long_axis))):
        unread.add("colour bar labels")
    own = {bar.solids, bar.dividers, *bar.lines, *bar.solids_patches, *bar._extend_patches}
    added = [artist for artist in axes._children if artist not in own and is_shown(artist)]
    if any(artist not in axes.texts for artist in added):
        unread.add("marks on a colour bar")
    # A shape has no place for the label.
    texts = texts[any(mark.series.type != "shape" for mark in explained) :]
    return unread, texts + [artist.get_text() for artist in added if artist in axes.texts and artist.get_text()]


def _explains(scale: Any, mark: Mark) -> bool:
    own = mark.mappable
    if own is scale:
        return True
    if own is None:
        values, drawn = mark.series.columns.get("colors"), mark.style.get("color")
        if values is None or drawn is None or len(drawn) != len(values) or values.dtype.kind != "f":
            return False
        return bool(np.array_equal(colors_of(scale, values[:_SAMPLES]), drawn[:_SAMPLES]))
    # An artist with a colour bar of its own may have the same limits by chance.
    if own.colorbar is not None or (
        isinstance(own, ContourSet) != isinstance(scale, ContourSet) and own.norm is not scale.norm
    ):
        return False
    is_plain = type(own.norm) is type(scale.norm) and type(own.norm) in _PLAIN_NORMS
    return bool(
        (own.norm is scale.norm or (is_plain and own.get_clim() == scale.get_clim())) and own.cmap == scale.cmap
    )
