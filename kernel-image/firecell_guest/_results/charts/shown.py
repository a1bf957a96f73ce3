"""Displaying a figure that is shown on a backend without a screen, such as Agg. The figure is left as it was."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from IPython.display import display
from matplotlib import rcParams
from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.figure import Figure

from firecell_guest._results.charts.watching import wrap

# These stay open, so each `plt.show()` would display them again.
_unchanged: weakref.WeakSet[Figure] = weakref.WeakSet()


def watch_showing() -> None:
    wrap(FigureManagerBase, "show", _show)
    wrap(Figure, "show", _show_this_one)
    wrap(Figure, "draw", _draw)


def show_figure(figure: Figure) -> None:
    """Display a figure, unless it has not changed since it was last shown."""
    if figure in _unchanged:
        return
    with _layout_kept(figure):
        display(figure)  # type: ignore[no-untyped-call]
    _unchanged.add(figure)
    if not isinstance(figure.stale_callback, _OnChange):
        figure.stale_callback = _OnChange(figure.stale_callback)


class _OnChange:
    def __init__(self, earlier: Callable[..., object] | None) -> None:
        self._earlier = earlier

    def __call__(self, figure: Any, is_stale: bool) -> None:
        _unchanged.discard(figure)
        if self._earlier:
            self._earlier(figure, is_stale)


def _show(show: Callable[..., None], manager: FigureManagerBase) -> None:
    # The inline backend has these managers too, and displays their figures when the cell ends.
    if "inline" in rcParams["backend"]:
        show(manager)
        return
    # matplotlib does not announce every change, such as one to a formatter.
    if manager is Gcf.get_active():
        _unchanged.discard(manager.canvas.figure)
    show_figure(manager.canvas.figure)


def _show_this_one(show: Callable[..., None], figure: Figure, /, *arguments: Any, **options: Any) -> None:
    _unchanged.discard(figure)
    show(figure, *arguments, **options)


def _draw(draw: Callable[..., None], figure: Figure, /, *arguments: Any, **options: Any) -> None:
    with drawing(figure):
        draw(figure, *arguments, **options)


@contextlib.contextmanager
def drawing(figure: Figure) -> Iterator[bool]:
    """Yield whether a figure has been shown as it is. Drawing it sets ticks and colours, which is no change."""
    yield (is_shown := figure in _unchanged)
    if is_shown:
        _unchanged.add(figure)


@contextlib.contextmanager
def _layout_kept(figure: Figure) -> Iterator[None]:
    """Put the axes back after the block, since a layout engine moves them a little further at each drawing."""
    margins = dict(vars(figure.subplotpars))
    places = [(axes, axes.get_position(original=True)) for axes in figure.axes] if figure.get_layout_engine() else []
    yield
    vars(figure.subplotpars).update(margins)
    for axes, place in places:
        axes._set_position(place)  # type: ignore[attr-defined]
