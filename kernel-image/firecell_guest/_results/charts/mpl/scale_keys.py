"""The entries of a legend that are samples of a scale of colours or sizes, and so name no series."""

import math
from collections.abc import Iterator

from matplotlib.lines import Line2D

from firecell_guest._results.charts.model import floats
from firecell_guest._results.charts.mpl import color_bars, ticks
from firecell_guest._results.charts.mpl.legends import Entry
from firecell_guest._results.charts.mpl.marks import Mark


def match_scales(entries: list[Entry], marks: list[Mark]) -> None:
    """Match the entries that are sample values, and label the marks' colours and sizes with their title."""
    marks = [mark for mark in marks if mark.series.columns.keys() & {"colors", "sizes"}]
    if not marks:
        return
    numbers = {entry: number for entry in entries if (number := ticks.number_in(entry.text)) is not None}
    stand_ins = [entry for entry in entries if entry.handle is not None and entry.text == entry.own_label]
    areas = [entry for entry, number in numbers.items() if _gives_its_area(entry, number)]
    for mark in marks:
        columns, found = mark.series.columns, list(_noted_samples(mark, stand_ins, numbers))
        if numbers and mark.mappable is not None and "colors" in columns:
            found += [(entry, "color_label") for entry in _color_samples(mark, numbers)]
        if mark.source_data.sizes is None and "sizes" in columns:
            found += [(entry, "size_label") for entry in areas]
        for entry, trait in found:
            mark.series.traits[trait] = entry.title or mark.series.traits.get(trait)
            entry.is_matched = True


def _noted_samples(mark: Mark, stand_ins: list[Entry], numbers: dict[Entry, float]) -> Iterator[tuple[Entry, str]]:
    """Yield seaborn's samples of the data that were noted. One that does not vary in colour is for the size."""
    noted = mark.source_data
    for entry in () if noted.colors is None and noted.sizes is None else stand_ins:
        is_color = noted.colors is not None and entry in numbers
        is_size = noted.sizes is not None and (entry in numbers or entry.text in mark.series.columns["sizes"])
        if is_color and is_size and noted.color_label != noted.size_label:
            is_color = entry.title == noted.color_label
            is_size = not is_color
        yield from [(entry, "color_label")] * is_color + [(entry, "size_label")] * is_size


def _color_samples(mark: Mark, numbers: dict[Entry, float]) -> list[Entry]:
    """Return the entries that give the value of their colour. If one gives another number, they are all names."""
    values = floats(mark.series.columns["colors"])
    drawn = dict(zip(color_bars.colors_of(mark.mappable, values).tolist(), values.tolist(), strict=True))
    colors = color_bars.colors_of(mark.mappable, list(numbers.values())).tolist()
    low, high = mark.mappable.get_clim()
    samples = []
    for (entry, number), color in zip(numbers.items(), colors, strict=True):
        # Every number past a limit has that limit's colour.
        is_exact = entry.color == color and (color not in drawn or low <= number <= high)
        if is_exact or (entry.color in drawn and ticks.spells(entry.text, drawn[entry.color])):
            samples.append(entry)
        elif entry.color in drawn:
            return []
    return samples


def _gives_its_area(entry: Entry, number: float) -> bool:
    key = entry.key
    areas = [key.get_markersize() ** 2] if isinstance(key, Line2D) else getattr(key, "get_sizes", list)()
    return bool(len(areas) and (math.isclose(areas[0], number, rel_tol=1e-3) or ticks.spells(entry.text, areas[0])))
