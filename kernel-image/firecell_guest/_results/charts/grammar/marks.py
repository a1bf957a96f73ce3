"""The rows that one layer draws in one panel, as series. Bars and areas stand on x here, and are turned afterwards."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
from matplotlib.colors import to_hex, to_rgba

from firecell_guest._results.charts.model import (
    Annotations,
    Column,
    Floats,
    Series,
    Shape,
    direction,
    names,
    objects,
    round_off,
)
from firecell_guest._results.charts.mpl.ticks import spell_positions

Places = npt.NDArray[np.intp]
Drawn = Series | Annotations | Shape
# From positions on an axis to the user's numbers, dates or names.
Converter = Callable[[Floats], Column]

_SHORTEST_PALETTE = 6
_TITLE_TRAITS = {"colors": "color_label", "sizes": "size_label"}
_ORIENTED = ("bar", "area", "histogram", "box", "violin")
# These have no room for a further value at each point, so a mapped value names them.
_NAMED_BY_VALUE = ("box", "violin", "shape", "guide")
_SWAPS = {"x": "y", "x2": "y2", "x_error": "y_error", "x_edges": "y_edges", "pre": "post"}
_SWAPS |= {second: first for first, second in _SWAPS.items()}


@dataclass
class Mapping:
    """A variable shown by colour, size or the like. `channel` is the column of a series that would hold it.

    If it has `levels`, the legend's names in order, then `values` are indexes into them.
    """

    channel: str
    title: str | None
    values: Column
    levels: npt.NDArray[Any] | None = None
    has_legend: bool = True
    has_unread_labels: bool = False
    # The colour of each level.
    palette: Any = ()

    def with_samples(self, samples: Column, labels: Iterable[str]) -> "Mapping":
        """Take in a legend of sample values. Labels that do not spell them name the rows, if every row has one."""
        if not self.has_legend or samples.dtype.kind != "f":
            return self
        legend = dict(zip(np.asarray(samples).tolist(), labels, strict=True))
        # Only matplotlib's own formatters write `mathdefault`.
        if spell_positions({sample: label for sample, label in legend.items() if label and "mathdefault" not in label}):
            return self
        codes = pd.Index(list(legend)).get_indexer(pd.Index(self.values))
        if (codes < 0).any() or not all(legend.values()):
            return replace(self, has_unread_labels=True)
        return replace(self, values=codes, levels=names(legend.values()))

    def only(self, places: Any) -> "Mapping":
        return replace(self, values=self.values[places])

    def as_levels(self) -> "Mapping":
        if self.levels is not None:
            return self
        codes, levels = pd.factorize(self.values, sort=True, use_na_sentinel=False)
        return replace(
            self, values=codes, levels=names(f"{one:g}" if isinstance(one, float) else one for one in levels)
        )

    def column(self) -> Column:
        return self.values if self.levels is None else self.levels[self.values]


def literal_colors(colors: Any) -> list[Mapping]:
    """Return colours that no scale explains as a mapping, if they differ."""
    codes, distinct = pd.factorize(objects(colors))
    if len(distinct) < 2:
        return []
    return [Mapping("hex_colors", None, objects([*map(to_hex, distinct), None])[codes], has_legend=False)]


def has_highlights(palette: Any) -> bool:
    """Tell whether some categories share a colour, and not just because the palette ran out."""
    colors = list(map(to_rgba, palette))
    count = len(set(colors))
    return 1 < count < len(colors) and not (count >= _SHORTEST_PALETTE and colors[count:] == colors[:-count])


def array_of(column: "pd.Series[Any]") -> npt.NDArray[Any]:
    """Return a column's values. Times stay pandas's own, which is how they are drawn as text."""
    return column.to_numpy(dtype=object if column.dtype.kind in "mM" else None)


def category_converter(categories: dict[float, str]) -> Converter:
    """Make a converter that names each position at a category, and keeps the number of any other."""

    def convert(positions: Floats) -> Column:
        codes, distinct = pd.factorize(positions)
        return objects([*(categories.get(round(one, 9), one) for one in distinct.tolist()), None])[codes]

    return convert


def runs(keys: list[Any], count: int) -> list[Places]:
    """Return the rows of each combination of keys, in the keys' order."""
    combined = np.zeros(count, dtype=np.intp)
    for key in keys:
        codes, distinct = pd.factorize(key, sort=True, use_na_sentinel=False)
        combined = pd.factorize(combined * len(distinct) + codes, sort=True)[0]
    order = np.argsort(combined, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(combined[order])) + 1) if count else []


@dataclass
class Marks:
    """A layer's rows. `rows` has their `group`, and their positions from before any stacking, dodging or jitter."""

    rows: dict[str, npt.NDArray[Any]]
    x: Converter
    y: Converter
    mappings: list[Mapping]
    stacked: bool = False
    unread: set[str] = field(default_factory=set)

    def all_unread(self) -> set[str]:
        return self.unread | {"legend" for mapping in self.mappings if mapping.has_unread_labels}

    def only(self, places: Any) -> "Marks":
        rows = {name: column[places] for name, column in self.rows.items()}
        return replace(self, rows=rows, mappings=[mapping.only(places) for mapping in self.mappings])

    def sorted(self) -> "Marks":
        return self.only(np.argsort(self.rows["x"], kind="stable"))

    def at(self, **sources: str) -> dict[str, Column]:
        """Convert positions, each by the axis that its source's name starts with."""
        return {name: (self.x if one[0] == "x" else self.y)(self.rows[one]) for name, one in sources.items()}

    def points(self, **columns: Column) -> list[Series]:
        return self.series("scatter", self.at(x="x", y="y") | columns, {"stacked": self.stacked})

    def lines(self, step: str | None = None, **columns: Column) -> list[Series]:
        return self.series(
            "line", self.at(x="x", y="y") | columns, {"stacked": self.stacked, "step": step}, joined=True
        )

    def areas(self) -> list[Series]:
        return self.series("area", self.at(x="x", y="y"), {"stacked": self.stacked}, joined=True)

    def bands(self) -> list[Series]:
        return self.series("area", self.at(x="x", y="ymin", y2="ymax"), joined=True)

    def ranges(self) -> list[Series]:
        return self.series("segments", self.at(x="x", y="ymin", x2="x", y2="ymax"))

    def bars(self, **columns: Column) -> list[Series]:
        return self.series("bar", self.at(x="x", y="y") | columns, {"stacked": self.stacked})

    def widths(self, low: Floats, high: Floats) -> Column:
        return np.asarray(np.abs(self.x(high) - self.x(low)))

    def histograms(self) -> list[Series]:
        """Read bins from `xmin` to `xmax`. Those that do not follow one another without a gap are bars."""
        marks = self.only(np.argsort(np.asarray(self.x(self.rows["x"])), kind="stable"))
        low, high = marks.rows["xmin"], marks.rows["xmax"]
        if len(low) > 1 and marks.rows["x"][0] > marks.rows["x"][-1]:
            low, high = high, low
        found = marks.bars(low=low, high=high)
        for series in found:
            low, high = (np.asarray(series.columns.pop(name)) for name in ("low", "high"))
            if np.allclose(low[1:] - high[:-1], 0, atol=1e-6 * np.abs(high - low).min()):
                edges = np.append(low, high[-1])
                series.type, series.columns["counts"] = "histogram", series.columns.pop("y")
                series.columns["edges"] = self.x(round_off(edges, 10 * np.abs(edges).max()))
                del series.columns["x"]
            else:
                series.columns["widths"] = self.widths(low, high)
        return found

    def texts(self, texts: npt.NDArray[Any], heights: Floats) -> list[Drawn]:
        """Read text at the `heights` it is drawn at. If a legend explains its colours or sizes, it is a series."""
        if any(mapping.has_legend for mapping in self.mappings):
            return list(self.points(labels=texts))
        x, y = (np.where(np.isinf(one), np.nan, one) for one in (self.rows["x"], heights))
        kept = texts != ""
        return [Annotations(list(texts[kept]), {"x": self.x(x[kept]), "y": self.y(y[kept])})]

    def shapes(self, kind: str, x: Floats, y: Floats) -> Iterator[Shape]:
        """Make a shape of each row, from its row of `x` and of `y`. A rectangle without end is a span."""
        for series in self.series("shape", {"x": x, "y": y}):
            for across, up in zip(series.columns["x"], series.columns["y"], strict=True):
                ends = (("x", self.x, across), ("y", self.y, up))
                places = {
                    name: convert(at) for name, convert, at in ends if kind != "rectangle" or not np.isinf(at).all()
                }
                if places:
                    yield Shape(kind if len(places) == 2 else "span", series.label, places)

    def series(
        self, kind: str, columns: dict[str, Column], traits: dict[str, Any] | None = None, joined: bool = False
    ) -> list[Series]:
        """Make a series for each legend entry, and for each group too if its points are `joined`."""
        whole = Series(kind, None, dict(columns), (traits or {}) | (direction(False) if kind in _ORIENTED else {}))
        count, groups = whole.size, [self.rows["group"]] if joined else []
        keys: list[Mapping] = []
        for mapping in self._informative():
            mapping = mapping.as_levels() if kind in _NAMED_BY_VALUE else mapping
            # A line that changes colour on its way is still one line.
            is_steady = not joined or len(runs([*groups, mapping.values], count)) == len(runs(groups, count))
            if mapping.levels is not None and is_steady:
                keys.append(mapping)
            else:
                _add_column(whole, mapping)
        if not (keys or groups):
            return [whole]
        whole.traits["legend_title"] = _joined(mapping.title for mapping in keys)
        return [
            whole.only(places, _joined(mapping.only(places[:1]).column()[0] for mapping in keys))
            for places in runs([*(mapping.values for mapping in keys), *groups], count)
        ]

    def _informative(self) -> Iterator[Mapping]:
        """Leave out colouring that has no legend and only repeats an axis's categories, and a variable's second use."""
        seen: list[Mapping] = []
        for mapping in self.mappings:
            if mapping.levels is not None:
                if any(one.title == mapping.title and np.array_equal(one.column(), mapping.column()) for one in seen):
                    continue
                seen.append(mapping)
                axes = () if mapping.has_legend else self.at(**{one: one for one in "xy" if one in self.rows}).values()
                if any(one.dtype == object and np.array_equal(one, mapping.column()) for one in axes):
                    if has_highlights(mapping.palette):
                        yield from literal_colors(objects(map(to_rgba, mapping.palette))[mapping.values])
                    continue
            yield mapping


def _add_column(series: Series, mapping: Mapping) -> None:
    channel = mapping.channel
    while channel in series.columns:
        if np.array_equal(series.columns[channel], mapping.column()):
            return
        channel = f"other {channel}"
    series.columns[channel] = mapping.column()
    if channel in _TITLE_TRAITS:
        series.traits[_TITLE_TRAITS[channel]] = mapping.title
    else:
        series.titles[channel] = mapping.title


def _joined(parts: Any) -> str | None:
    return ", ".join(part for part in parts if part) or None


def turn(drawn: Drawn) -> None:
    """Exchange the two axes."""
    if not isinstance(drawn, Series):
        drawn.places = {_SWAPS[axis]: at for axis, at in drawn.places.items()}
    elif drawn.type in _ORIENTED:
        drawn.traits |= direction(True)
    else:
        drawn.columns = {_SWAPS.get(name, name): column for name, column in drawn.columns.items()}
        drawn.traits |= {name: _SWAPS[one] for name in ("axis", "step") if (one := drawn.traits.get(name)) in _SWAPS}
        if drawn.type == "heatmap":
            drawn.columns["values"] = np.asarray(drawn.columns["values"]).T
