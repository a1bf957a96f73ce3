"""Figures that a cell saved. Each is linked to its files, and reported even if it was never displayed."""

import base64
import contextlib
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython.core.pylabtools import print_figure
from IPython.display import publish_display_data
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from firecell_guest._results.charts.mpl.figure import figure_to_json
from firecell_guest._results.charts.mpl.notes import ORIGINS, Layer
from firecell_guest._results.charts.shown import drawing
from firecell_guest._results.charts.watching import ignoring_errors, wrap
from firecell_guest._wire import CHART_MIME

MAX_SAVED_FIGURES = 50
_MAX_PICTURE_BYTES = 2**19
_PNG_SIGNATURE = b"\x89PNG"


@dataclass
class _Save:
    """A saved figure. It is read as it is saved, because the cell may go on to clear it and draw another."""

    figure_id: int
    text: str
    chart: dict[str, Any]
    paths: list[Path]
    png: bytes | None = None
    # Held while a picture is still needed. Drawing it is put off, since most figures are displayed anyway.
    undrawn: Figure | None = None

    def draw(self) -> None:
        figure, self.undrawn = self.undrawn, None
        with ignoring_errors():
            if figure and figure_to_json(figure) == self.chart:
                self.png = print_figure(figure)  # type: ignore[no-untyped-call]

    def bundle(self) -> dict[str, Any] | None:
        """Return its MIME bundle, or None if its files are gone."""
        with ignoring_errors():
            self.paths = [path for path in self.paths if path.exists()]
            if self.paths:
                self.draw()
                picture = {"image/png": base64.b64encode(self.png).decode()} if self.png else {}
                return {"text/plain": self.text, **picture, CHART_MIME: {**self.chart, "files": self.file_names()}}
        return None

    def file_names(self) -> list[str]:
        home = Path.home()
        return [str(path.relative_to(home) if path.is_relative_to(home) else path) for path in self.paths]


_saves: list[_Save] = []
_left_out: set[Path] = set()
_being_displayed: ContextVar[list[Figure]] = ContextVar("being_displayed")


def watch_saving() -> None:
    wrap(Figure, "savefig", _savefig)
    wrap(Figure, "clear", _clear)
    wrap(Axes, "clear", _clear)


def read_figure(figure: Figure) -> dict[str, Any]:
    """Return the chart of a figure that is being displayed, with the files that show the same."""
    chart = figure_to_json(figure)
    if save := _find(figure, chart):
        _saves.remove(save)
        return {**chart, "files": save.file_names()}
    return chart


def with_chart(make_bundle: Callable[[], Any]) -> Any:
    """Add the chart to a MIME bundle and its metadata, which a library makes by saving a figure to memory."""
    figures: list[Figure] = []
    token = _being_displayed.set(figures)
    try:
        made = make_bundle()
    finally:
        _being_displayed.reset(token)
    with ignoring_errors():
        made[0][CHART_MIME] = read_figure(figures[-1])
    return made


def report_saved_figures(_: object = None) -> None:
    """Publish the figures that were only saved. Call it once a cell's open figures have been displayed."""
    saves, left_out = _saves.copy(), len(_left_out)
    _saves.clear()
    _left_out.clear()
    for save in saves:
        if bundle := save.bundle():
            _publish(bundle)
    if left_out:
        _publish({"text/plain": f"[firecell: {left_out:,} more saved figures are only in their files]"})


def _publish(bundle: dict[str, Any]) -> None:
    with contextlib.suppress(Exception):
        publish_display_data(bundle)  # type: ignore[no-untyped-call]


def _savefig(savefig: Callable[..., Any], figure: Figure, /, *arguments: Any, **options: Any) -> Any:
    with drawing(figure) as is_shown:
        result = savefig(figure, *arguments, **options)
    _being_displayed.get([]).append(figure)
    with ignoring_errors():
        target = arguments[0] if arguments else options["fname"]
        if figure.axes and (path := _path(figure, target, options.get("format"))):
            if not isinstance(target, PdfPages):
                _forget(path)
            if not is_shown:
                _note(figure, path)
    return result


def _clear(clear: Callable[..., Any], cleared: Figure | Axes, /, *arguments: Any, **options: Any) -> Any:
    if _saves and (figure := _saves[-1].undrawn) and (cleared is figure or cleared in figure.axes):
        _saves[-1].draw()
    return clear(cleared, *arguments, **options)


def _path(figure: Figure, target: Any, file_format: str | None) -> Path | None:
    if isinstance(target, str | os.PathLike):
        name = os.fspath(target)
        if file_format is None and not os.path.splitext(name)[1][1:]:
            name = f"{name.rstrip('.')}.{figure.canvas.get_default_filetype()}"
    else:
        name = getattr(target, "_filename" if isinstance(target, PdfPages) else "name", None)
    return Path(name).resolve() if isinstance(name, str | os.PathLike) and os.path.isfile(name) else None


def _forget(path: Path) -> None:
    for earlier in _saves:
        earlier.paths = [other for other in earlier.paths if other != path]
    _saves[:] = [earlier for earlier in _saves if earlier.paths]


def _note(figure: Figure, path: Path) -> None:
    if len(_saves) >= MAX_SAVED_FIGURES:
        _left_out.add(path)
        return
    chart = figure_to_json(figure)
    if save := _find(figure, chart):
        save.paths = list(dict.fromkeys([*save.paths, path]))
    else:
        if _saves:
            _saves[-1].draw()
        _saves.append(save := _Save(_identity(figure), repr(figure), chart, [path], undrawn=figure))
    if path.stat().st_size <= _MAX_PICTURE_BYTES and (content := path.read_bytes()).startswith(_PNG_SIGNATURE):
        save.png, save.undrawn = content, None


def _find(figure: Figure, chart: dict[str, Any]) -> _Save | None:
    identity = _identity(figure)
    return next((save for save in _saves if save.figure_id == identity and save.chart == chart), None)


def _identity(figure: Figure) -> int:
    """Return what tells figures apart. seaborn.objects and plotnine make a new one at each save or display."""
    return (
        0
        if any(isinstance(ORIGINS.get(one), Layer) for axes in figure.axes for one in axes.get_children())
        else id(figure)
    )
