"""What a finished figure no longer tells: which call drew an artist, from what data, and what the user called it.

A box plot is plain lines, and a histogram plain bars. So a few calls are watched as they happen. The notes are kept
here, and the figure is left as it is.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.legend import Legend
from pandas.plotting._matplotlib.core import AreaPlot, BarPlot, LinePlot  # type: ignore[import-not-found]

# The kind of plot that an artist is a piece of.
PIECE_OF: WeakKeyDictionary[Artist, str] = WeakKeyDictionary()
# The column behind a line or a first bar. pandas draws positions for its index, zero for a gap, and sums when stacking.
COLUMN_OF: "WeakKeyDictionary[Artist, pd.Series[Any]]" = WeakKeyDictionary()
# For each legend, the names that it gives, by the id of what it names.
NAMES_IN: WeakKeyDictionary[Legend, dict[int, str]] = WeakKeyDictionary()
# Bars that the user placed by their edge.
PLACED_BY_EDGE: WeakSet[Artist] = WeakSet()

_COMPOSITES = {"bxp": "box", "hist": "histogram", "pie": "pie", "violin": "violin"}


def watch_plotting() -> None:
    for method, kind in _COMPOSITES.items():
        _wrap(Axes, method, functools.partial(_note_pieces, kind))
    _wrap(Axes, "bar", _note_alignment)
    _wrap(LinePlot, "_make_plot", _note_frame)
    _wrap(BarPlot, "_make_plot", _note_frame)
    _wrap(Legend, "_init_legend_box", _note_names)


def _wrap(owner: type, name: str, watcher: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*arguments: Any, **options: Any) -> Any:
        return watcher(lambda: original(*arguments, **options), arguments, options)

    setattr(owner, name, watched)


def _note_pieces(kind: str, draw: Callable[[], Any], arguments: Any, _: object) -> Any:
    axes = arguments[0]
    before = set(axes.get_children())
    drawn = draw()
    PIECE_OF.update(dict.fromkeys(set(axes.get_children()) - before, kind))
    return drawn


def _note_alignment(draw: Callable[[], Any], _: object, options: dict[str, Any]) -> Any:
    bars = draw()
    if options.get("align") == "edge":
        PLACED_BY_EDGE.update(bars)
    return bars


def _note_frame(draw: Callable[[], Any], arguments: Any, _: object) -> Any:
    plot, figure = arguments[:2]
    before = {artist for axes in figure.axes for artist in _series_artists(axes)}
    drawn = draw()
    added = {axes: [one for one in _series_artists(axes) if one not in before] for axes in figure.axes}
    everything = [artist for artists in added.values() for artist in artists]
    if isinstance(plot, AreaPlot):
        PIECE_OF.update(dict.fromkeys(everything, "area"))
    # There are more when frequencies differ, and pandas draws the earlier frames again.
    elif len(everything) == plot.data.shape[1] and plot.use_index:
        for place in range(len(everything)):
            # Columns can be spread over subplots and secondary axes.
            if waiting := added.get(plot._get_ax(place)):
                COLUMN_OF[waiting.pop(0)] = plot.data.iloc[:, place]
    return drawn


def _series_artists(axes: Axes) -> list[Artist]:
    caps = {cap for one in axes.containers if isinstance(one, ErrorbarContainer) for cap in one.lines[1]}
    first_bars = [bars.patches[0] for bars in axes.containers if isinstance(bars, BarContainer) and bars]
    return [*(line for line in axes.lines if line not in caps), *first_bars]


def _note_names(draw: Callable[[], Any], arguments: Any, _: object) -> Any:
    legend, handles, labels = arguments[:3]
    NAMES_IN[legend] = {id(handle): str(label) for handle, label in zip(handles, labels, strict=False)}
    return draw()
