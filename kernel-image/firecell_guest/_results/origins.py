"""What a finished figure no longer tells: which call drew an artist, and what the user called it.

A box plot is plain lines, and a histogram plain bars. So a few calls are watched as they happen. The notes are kept
here, and the figure is left as it is.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from pandas.plotting._matplotlib.core import AreaPlot, LinePlot  # type: ignore[import-not-found]

# The kind of plot that an artist is a piece of.
PIECE_OF: WeakKeyDictionary[Artist, str] = WeakKeyDictionary()
# The index of the frame that a line was drawn from. pandas plots positions or periods in its place.
INDEX_OF: "WeakKeyDictionary[Artist, pd.Index[Any]]" = WeakKeyDictionary()
# For each legend, the names that it gives, by the id of what it names.
NAMES_IN: WeakKeyDictionary[Legend, dict[int, str]] = WeakKeyDictionary()

_COMPOSITES = {"bxp": "box", "hist": "histogram", "pie": "pie", "violin": "violin"}


def watch_plotting() -> None:
    for method, kind in _COMPOSITES.items():
        _wrap(Axes, method, functools.partial(_note_pieces, kind))
    _wrap(LinePlot, "_make_plot", _note_frame)
    _wrap(Legend, "_init_legend_box", _note_names)


def _wrap(owner: type, name: str, watcher: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*arguments: Any, **options: Any) -> Any:
        return watcher(lambda: original(*arguments, **options), *arguments)

    setattr(owner, name, watched)


def _note_pieces(kind: str, draw: Callable[[], Any], axes: Axes, *_: object) -> Any:
    before = set(axes.get_children())
    drawn = draw()
    PIECE_OF.update(dict.fromkeys(set(axes.get_children()) - before, kind))
    return drawn


def _note_frame(draw: Callable[[], Any], plot: Any, figure: Any, *_: object) -> Any:
    def artists() -> set[Artist]:
        return {artist for axes in figure.axes for artist in (*axes.lines, *axes.collections)}

    before = artists()
    drawn = draw()
    added = artists() - before
    if isinstance(plot, AreaPlot):
        PIECE_OF.update(dict.fromkeys(added, "area"))
    # When frequencies differ, pandas clears the axes and draws the earlier frames again, which have other indexes.
    elif plot.use_index and before <= artists():
        INDEX_OF.update(dict.fromkeys(added, plot.data.index))
    return drawn


def _note_names(
    draw: Callable[[], Any], legend: Legend, handles: list[object], labels: list[object], *_: object
) -> Any:
    NAMES_IN[legend] = {id(handle): str(label) for handle, label in zip(handles, labels, strict=False)}
    return draw()
