"""Matching each entry of a legend to what it names: by its handle, by its label, or else by how its key looks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.colors import to_rgba_array

from firecell_guest._results.charts.model import objects
from firecell_guest._results.charts.mpl import color_bars, notes, styles, ticks
from firecell_guest._results.charts.mpl.legends import Entry, LegendReader, given_name
from firecell_guest._results.charts.mpl.marks import Mark
from firecell_guest._results.charts.mpl.plot import PlotReader
from firecell_guest._results.charts.mpl.scale_keys import match_scales

_LINE_TYPES = ("line", "guide", "segments", "rug", "contour")
_Look = tuple[Any, ...]
_Score = tuple[int, int]


class Naming:
    """The entries that name a figure's marks, each as a whole or element by element."""

    def __init__(self, plots: dict[Any, PlotReader]) -> None:
        self._plots = plots
        self._plot_of: dict[Mark, PlotReader] = {}
        self._whole: dict[Mark, Entry] = {}
        self._by_element: dict[Mark, Any] = {}
        self._marks: dict[Any, list[Mark]] = defaultdict(list)
        for plot in plots.values():
            for mark in plot.marks:
                self._plot_of[mark] = plot
                for piece in mark.pieces:
                    self._marks[piece].append(mark)

    def apply(self, legends: list[LegendReader]) -> None:
        for legend in legends:
            self._match_handles(legend)
        for legend in legends:
            marks = self._marks_in(legend.scope)
            # A legend may have a subplot to itself.
            marks = marks or self._marks_in(list(self._plots))
            self._match_labels(legend, marks)
            match_scales([entry for entry in legend.entries if entry.handle not in self._marks], marks)
            self._match_looks(legend, marks)
        for legend in legends:
            self._name_repeated_plots(legend)
        for plot in self._plots.values():
            self._name_lookalikes(plot.marks)
            plot.marks = [part for mark in plot.marks for part in self._named(mark)]

    def _marks_in(self, scope: list[Any]) -> list[Mark]:
        return [mark for axes in scope if axes in self._plots for mark in self._plots[axes].marks]

    def _match_handles(self, legend: LegendReader) -> None:
        pointed: dict[Mark, list[Entry]] = defaultdict(list)
        for entry in legend.entries:
            plot = entry.handle and self._plots.get(entry.handle.axes)
            entry.is_matched |= bool(plot and entry.handle in plot.unread_artists)
            for mark in dict.fromkeys(
                mark for one in (entry.handle, *entry.companions) for mark in self._marks.get(one, ())
            ):
                if self._is_pointed_at(mark, entry):
                    pointed[mark].append(entry)
        groups: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
        for mark, entries in pointed.items():
            first = entries[0]
            plot = self._plot_of[mark]
            is_own = len(entries) == 1 and first.text == first.own_label
            if _is_group(mark):
                groups[plot, mark.series.label, mark.series.type] += entries
            elif mark.elements is not None and not (is_own and _speaks_for_all(plot, mark, first)):
                self._name_elements(mark, entries)
            # One key cannot show several colours, so a name that was put to it may be for only one of them.
            elif is_own or len({look[0] for look in _looks(mark)[1]}) == 1:
                self._name_whole(mark, first)
        agreed = {group: entries[0] for group, entries in groups.items() if len({one.text for one in entries}) == 1}
        for plot in dict.fromkeys(group[0] for group in agreed):
            for mark in plot.marks:
                if first_entry := agreed.get((plot, mark.series.label, mark.series.type)):
                    self._name_whole(mark, first_entry)

    def _is_pointed_at(self, mark: Mark, entry: Entry) -> bool:
        """An artist that draws several groups has a key in the colour of one, and its own label is for them all."""
        has_groups = mark.source_data.groups is not None or isinstance(
            notes.ORIGINS.get(mark.pieces[0]), notes.Described
        )
        if not has_groups or len(self._marks.get(entry.handle, ())) == 1:
            return True
        return entry.text != entry.own_label and entry.color in mark.style.get("color", ())

    def _name_whole(self, mark: Mark, entry: Entry) -> None:
        entry.is_matched |= self._whole.setdefault(mark, entry).text == entry.text

    def _name_elements(self, mark: Mark, entries: list[Entry]) -> None:
        """Name the elements that are handles, and the others that look like just one of those."""
        named = self._by_element.setdefault(mark, np.full(mark.series.size, None))
        places = {element: place for place, element in enumerate(mark.elements)}
        for entry in entries:
            handle = next((one for one in entry.companions if one in places), entry.handle)
            if (place := places.get(handle)) is None:
                # A box plot that is not filled has its label on a median.
                place = _box_of_median(mark, entry)
            if place is not None and named[place] is None:
                named[place], entry.is_matched = entry, True
        if mark.series.type != "pie":
            codes, _ = _looks(mark)
            for code in set(codes[pd.notna(named)]):
                if len({entry.text for entry in named[codes == code] if entry}) == 1:
                    named[codes == code] = next(filter(None, named[codes == code]))

    def _match_labels(self, legend: LegendReader, marks: list[Mark]) -> None:
        by_text: dict[str, list[Entry]] = defaultdict(list)
        for entry in legend.entries:
            by_text[entry.text].append(entry)
        by_own_label = {entry.own_label: entry for entry in legend.entries}
        has_groups = False
        for mark in marks:
            series = mark.series
            for label in series.columns["labels"] if series.type == "pie" else ():
                for entry in by_text.get(label, ()):
                    entry.is_matched, series.traits["legend_title"] = True, entry.title
            if not series.label:
                continue
            parts = [series.label] if series.label in by_text else series.label.split(", ")
            is_group = _is_group(mark) or isinstance(notes.ORIGINS.get(mark.pieces[0]), notes.Described)
            if by_text.keys() >= set(parts):
                entries = [entry for part in parts for entry in by_text[part]]
                for entry in entries:
                    entry.is_matched = True
                if mark not in self._whole:
                    titles = dict.fromkeys(entry.title for entry in entries if entry.title)
                    # Where two sections of a legend share a text, only the library knows which is meant.
                    noted = series.traits.get("legend_title")
                    title = (noted if len(entries) > len(parts) else None) or ", ".join(titles) or noted
                    self._whole[mark] = Entry(series.label, title)
                has_groups |= is_group
            elif (twin := by_own_label.get(series.label)) and twin.color in mark.style.get("color", ()):
                # One subplot's handles often speak for the same series in the others.
                self._whole.setdefault(mark, twin)
        # seaborn lists the levels that have no rows too.
        unnamed = (mark for mark in marks if has_groups and mark not in self._whole)
        colors = {color for mark in unnamed for color in np.unique(mark.style.get("color", ())).tolist()}
        for entry in legend.entries if has_groups else ():
            is_level = entry.text == entry.own_label or ticks.number_in(entry.own_label) is None
            if is_level and styles.is_stand_in(entry.handle) and entry.color not in colors:
                entry.is_matched = True

    def _match_looks(self, legend: LegendReader, marks: list[Mark]) -> None:
        keys: dict[Any, list[Entry]] = defaultdict(list)
        for entry in legend.entries:
            # Error bars that joined a series are no stand-in for whatever else has their colour.
            origin = entry.handle and notes.ORIGINS.get(entry.handle)
            is_drawn = entry.handle in self._marks or isinstance(origin, notes.Errors)
            if entry.has_one_color and not (entry.is_matched or is_drawn):
                keys[entry.color].append(entry)
        keys.pop(None, None)
        if not keys:
            return
        fits: list[tuple[Mark, Any, list[tuple[_Score, Entry]]]] = []
        best: dict[Entry, _Score] = defaultdict(lambda: (0, 0))
        for mark in marks:
            if mark in self._whole or mark in self._by_element:
                continue
            codes, looks = _looks(mark)
            for code, look in enumerate(looks):
                scores = [(score, one) for one in keys.get(look[0], ()) if (score := _fit(mark, look, one))[0]]
                if scores:
                    fits.append((mark, None if len(looks) == 1 else codes == code, scores))
                    best |= {entry: max(best[entry], score) for score, entry in scores}
        for mark, places, scores in fits:
            top = max(score for score, _ in scores)
            entries = [entry for score, entry in scores if score == top]
            if len({entry.text for entry in entries}) == 1 and top == best[entries[0]]:
                self._name_look(mark, places, entries)

    def _name_look(self, mark: Mark, places: Any, entries: list[Entry]) -> None:
        if places is None and mark.series.type != "pie":
            self._whole[mark] = entries[0]
        elif mark.series.type == "line":
            return
        else:
            named = self._by_element.setdefault(mark, np.full(mark.series.size, None))
            named[slice(None) if places is None else places] = entries[0]
        for entry in entries:
            entry.is_matched = True

    def _name_repeated_plots(self, legend: LegendReader) -> None:
        """Have a figure's legend that was made from one subplot speak for those that are drawn in just its looks."""
        entries = set(legend.entries)
        alike: dict[tuple[Any, ...], list[list[Mark]]] = defaultdict(list)
        for axes in legend.scope if legend.is_of_figure else ():
            marks = [mark for mark in self._marks_in([axes]) if mark.series.type not in ("guide", "shape")]
            looks = tuple(map(_appearance, marks))
            # One series in the default colour looks like that of any other subplot.
            if len(set(looks)) > 1:
                alike[looks].append(marks)
        for plots in alike.values():
            for same in zip(*plots, strict=True):
                if all(self._whole[mark] in entries for mark in same if mark in self._whole):
                    self._share_name(same)

    def _name_lookalikes(self, marks: list[Mark]) -> None:
        """Name the series that look just like a named one, as when a loop labels only the first of each group."""
        if self._whole.keys().isdisjoint(marks) or all(mark.series.label for mark in marks):
            return
        alike: dict[tuple[Any, ...], list[Mark]] = defaultdict(list)
        for mark in marks:
            # Black and grey lines are more often a frame of reference, and guides each have their own meaning.
            if mark.series.type != "guide" and _has_one_hue(mark):
                alike[_appearance(mark)].append(mark)
        # Once the cycle of default colours is used up, they come again by chance.
        cycle = set(styles.packed(to_rgba_array(rcParams["axes.prop_cycle"].by_key().get("color", []))))
        by_chance = cycle if cycle <= {styles.look_of(mark.style)[0] for mark in marks} else set()
        for look, some in alike.items():
            if look[0] not in by_chance:
                self._share_name(some)

    def _share_name(self, marks: Sequence[Mark]) -> None:
        entries = {entry.text: entry for entry in map(self._whole.get, marks) if entry}
        for mark in marks if len(entries) == 1 else ():
            if not mark.series.label and mark not in self._by_element and mark.series.type != "pie":
                self._whole.setdefault(mark, *entries.values())

    def _named(self, mark: Mark) -> Iterator[Mark]:
        series, named = mark.series, self._by_element.get(mark)
        if named is None or not pd.notna(named).any():
            yield _titled(mark, self._whole[mark]) if mark in self._whole else mark
        elif series.type == "pie":
            labels = zip(named, series.columns["labels"], strict=True)
            series.columns["labels"] = objects(entry.text if entry else label for entry, label in labels)
            series.traits["legend_title"] = next(filter(None, named)).title
            yield mark
        else:
            codes, _ = pd.factorize(objects(entry.text if entry else "" for entry in named))
            for code in range(codes.max() + 1):
                part, entry = mark.only(codes == code, None), named[(codes == code).argmax()]
                yield _titled(part, entry) if entry else part


def _is_group(mark: Mark) -> bool:
    """Tell whether a library drew a mark for one level of a variable."""
    is_noted = given_name(mark.source_data.label) or mark.source_data.groups is not None
    return bool(is_noted and mark.series.label)


def _appearance(mark: Mark) -> tuple[Any, ...]:
    """Return the look of a mark, in all details, and its kind, since lines have their own cycle of colours."""
    kind = mark.series.type, mark.series.traits.get("shape"), type(mark.pieces[0])
    return *styles.look_of(mark.style), styles.weight_of(mark.pieces[0]), *styles.trim_of(mark.pieces[0]), *kind


def _has_one_hue(mark: Mark) -> bool:
    colors = mark.style.get("color", np.array([0]))
    return bool(colors[0] > 0 and colors[0] % 0x010101 and (colors == colors[0]).all())


def _speaks_for_all(plot: PlotReader, mark: Mark, entry: Entry) -> bool:
    """Tell whether a handle has the label that was given for a whole series. A histogram's is on its first bar."""
    if mark.series.type == "histogram":
        return entry.handle is mark.pieces[0]
    return entry.own_label == plot.names.of_container(entry.handle)


def _titled(mark: Mark, entry: Entry) -> Mark:
    mark.series.label, mark.series.traits["legend_title"] = entry.text, entry.title
    return mark


def _box_of_median(mark: Mark, entry: Entry) -> int | None:
    origin = notes.ORIGINS.get(entry.handle) if entry.handle in mark.pieces else None
    if (
        not isinstance(origin, notes.Boxes)
        or entry.own_label.startswith("_")
        or len(mark.elements) != len(origin.places)
    ):
        return None
    part, box = origin.parts[mark.pieces.index(entry.handle)]
    return box if part == "medians" else None


def _looks(mark: Mark) -> tuple[Any, list[_Look]]:
    """Return the distinct looks of a mark's elements, and for each element the index of its own."""
    style = dict(mark.style)
    if (
        mark.mappable is not None
        and "colors" in mark.series.columns
        and mark.series.type in ("scatter", "segments", "bar")
    ):
        style["color"] = color_bars.colors_of(mark.mappable, mark.series.columns["colors"])
    count = max(map(len, style.values()), default=1)
    columns = [np.broadcast_to(style.get(name, [None]), count) for name in styles.LOOK]
    codes, looks = pd.factorize(objects(zip(*(column.tolist() for column in columns), strict=True)))
    return np.broadcast_to(codes, mark.series.size) if count == 1 else codes, list(looks)


def _fit(mark: Mark, look: _Look, entry: Entry) -> _Score:
    """Score how well a key of the same colour stands for a mark's look, and then in the details. Zero is not at all."""
    (_, hatch, shape, dashes, opacity), (_, key_hatch, key_shape, key_dashes, key_opacity) = look, entry.look
    if (hatch or "") != (key_hatch or "") or (dashes and key_dashes and dashes != key_dashes):
        return 0, 0
    kind = "line" if mark.series.type in _LINE_TYPES or dashes else "marker" if shape else "fill"
    key_kind = "line" if key_dashes else "marker" if key_shape else "fill"
    is_as_wide = kind == key_kind == "line" and styles.weight_of(mark.pieces[0])[0] == styles.weight_of(entry.key)[0]
    is_as_full = ("edge_color" in mark.style) == ("edge_color" in entry.style)
    details = 4 * is_as_full + 2 * bool(opacity == key_opacity) + is_as_wide
    return 1 + 2 * (kind == key_kind) + bool(shape == key_shape), details
