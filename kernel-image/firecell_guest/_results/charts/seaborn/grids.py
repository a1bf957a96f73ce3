"""Notes on seaborn's grids, which draw each hue with a call of its own and may head a whole row with one title."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from firecell_guest._results.charts.mpl import notes
from firecell_guest._results.charts.mpl.described import note_heading
from firecell_guest._results.charts.watching import ignoring_errors, wrap


def install(seaborn: ModuleType) -> None:
    wrap(seaborn.FacetGrid, "_facet_plot", _facet_plot)
    wrap(seaborn.FacetGrid, "set_titles", _set_titles)


def _facet_plot(plot: Callable[..., None], grid: Any, draw: Any, axes: Any, arguments: Any, options: Any) -> None:
    label = options.get("label")
    with notes.recording() as drawn:
        plot(grid, draw, axes, arguments, options)
    with ignoring_errors():
        for artist in drawn if grid._hue_var is not None else ():
            source_data = notes.source_data_of(artist)
            own = source_data.label or artist.get_label()
            if not own or str(own).startswith("_") or own == str(label):
                source_data.label, source_data.legend_title = str(label), str(grid._hue_var)


def _set_titles(set_titles: Callable[..., Any], grid: Any, /, *arguments: Any, **options: Any) -> Any:
    result = set_titles(grid, *arguments, **options)
    with ignoring_errors():
        if grid._margin_titles:
            for text, row in zip(grid._margin_titles_texts, grid.axes, strict=False):
                note_heading(text, "row", row)
            for column in grid.axes.T if grid.col_names else ():
                note_heading(column[0].title, "column", column).texts = [column[0].get_title()]
    return result
