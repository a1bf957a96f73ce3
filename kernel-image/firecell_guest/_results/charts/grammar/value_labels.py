"""Text that labels what another layer draws, or only repeats its values."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from firecell_guest._results.charts.model import Annotations, Series
from firecell_guest._results.charts.mpl.ticks import spells

_MAX_VALUES_AT_A_PLACE = 20


def as_annotations(parts: Sequence[object]) -> list[object]:
    """Make annotations of text that has the legend entry of another layer. It is often set beside that one's values."""

    def is_text(series: Series) -> bool:
        return series.type == "scatter" and series.columns.keys() == {"x", "y", "labels"}

    named = [one for one in parts if isinstance(one, Series) and one.label is not None]
    entries = {(one.traits.get("legend_title"), one.label) for one in named if not is_text(one)}
    return [
        Annotations(list(one.columns["labels"]), {name: one.columns[name] for name in "xy"})
        if isinstance(one, Series) and is_text(one) and (one.traits.get("legend_title"), one.label) in entries
        else one
        for one in parts
    ]


def without_repeats(annotations: list[Annotations], series: list[Series]) -> list[Annotations]:
    """Leave out the annotations whose every text spells the value of a bar, point or cell at its place."""
    placed = [some for some in annotations if some.places.keys() == {"x", "y"}]
    numbers = [some for some in placed if all(any(map(str.isdigit, text)) for text in some.texts)]
    values = defaultdict(list)
    for one in series if numbers else ():
        for place, value in _placed_values(one):
            values[place].append(value)

    def is_repeat(text: str, x: object, y: object) -> bool:
        near = (value for place in ((x, y), (x, ...), (..., y)) for value in values[place][:_MAX_VALUES_AT_A_PLACE])
        return any(isinstance(value, int | float) and spells(text, value) for value in near)

    repeats = {some for some in numbers if all(map(is_repeat, some.texts, some.places["x"], some.places["y"]))}
    return [some for some in annotations if some not in repeats]


def _placed_values(series: Series) -> Iterable[tuple[tuple[object, object], object]]:
    """Return each value with its x and y. A bar's value may be written anywhere along it, which `...` stands for."""
    x, y = (series.columns.get(name, ()) for name in "xy")
    if series.type == "heatmap":
        return zip(((one, row) for row in y for one in x), np.ravel(series.columns["values"]).tolist(), strict=True)
    if series.type == "bar":
        is_turned = series.traits["orientation"] == "horizontal"
        return zip(((..., one) if is_turned else (one, ...) for one in x), y, strict=True)
    if series.type in ("scatter", "line"):
        return zip(zip(x, y, strict=True), x if np.asarray(y).dtype == object else y, strict=True)
    return ()
