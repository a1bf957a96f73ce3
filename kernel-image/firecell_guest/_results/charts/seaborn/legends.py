"""Notes on the legends of seaborn's distributions, whose handles do not say which level they stand for."""

from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.legend import Legend

from firecell_guest._results.charts.mpl.notes import ENTRIES, Decoration, PlotCall, mark, watch
from firecell_guest._results.charts.seaborn.groups import GROUPS

# Each key's level, and whether anything is drawn for it. A moved legend is a new one, made from the keys of the old.
_LEVELS: WeakKeyDictionary[Artist, tuple[str, bool]] = WeakKeyDictionary()


def install(seaborn: ModuleType) -> None:
    watch(seaborn.distributions._DistributionPlotter, "_add_legend", "legend", _note_first)
    watch(Legend, "_init_legend_box", "legend", _note_copy)


def _note_first(call: PlotCall) -> None:
    holder = call.value("ax_obj")
    legend: Any = holder.get_legend() if isinstance(holder, Axes) else holder.legend
    drawn = {group.label for group in GROUPS[call.owner] if group.drawn}
    for place, text in enumerate(legend.texts):
        _note_level(legend, place, text.get_text(), text.get_text() in drawn)


def _note_copy(call: PlotCall) -> None:
    for place, handle in enumerate(call.value("handles")):
        if isinstance(handle, Artist) and handle in _LEVELS:
            _note_level(call.owner, place, *_LEVELS[handle])


def _note_level(legend: Any, place: int, level: str, is_drawn: bool) -> None:
    key = legend.legend_handles[place]
    _LEVELS[key], ENTRIES[legend][place] = (level, is_drawn), (None, level)
    if not is_drawn:
        mark([key], Decoration())
