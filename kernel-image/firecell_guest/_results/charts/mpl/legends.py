"""The entries of a figure's legends, and the names that they give."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from matplotlib.legend import Legend
from matplotlib.offsetbox import DrawingArea

from firecell_guest._results.charts.mpl import notes, styles
from firecell_guest._results.charts.mpl.notes import ENTRIES, ORIGINS, SOURCE_DATA
from firecell_guest._results.charts.mpl.styles import is_shown, is_stand_in, shown_text


@dataclass(eq=False)
class Entry:
    """A row of a legend. `handle` is the artist that it was made from, if that is in a plot. `key` is its sample."""

    text: str
    title: str | None
    handle: Any = None
    own_label: str = ""
    key: Any = None
    is_matched: bool = False
    # The other artists of a handle that is a tuple.
    companions: list[Any] = field(default_factory=list)
    # A key in several colours stands for no one of them.
    has_one_color: bool = True

    @cached_property
    def style(self) -> styles.Style:
        return styles.style_of(self.key)

    @cached_property
    def look(self) -> tuple[Any, ...]:
        return styles.look_of(self.style)

    @property
    def color(self) -> Any:
        return self.look[0]


class LegendReader:
    """One legend. `scope` has the axes that it speaks for."""

    def __init__(self, legend: Legend, scope: list[Any]) -> None:
        self.scope = scope
        self.is_of_figure = not legend.isaxes
        self.title = title = shown_text(legend.get_title())
        self.entries: list[Entry] = []
        # The rows that have no key, and so name nothing.
        self.remarks: list[str] = []
        keys = [key for key in legend.legend_handles if key is not None]
        texts, noted = legend.get_texts(), ENTRIES.get(legend, [])
        self.is_whole = len(keys) == len(texts) == len(noted)
        boxes: list[Any] = legend.findobj(DrawingArea)
        for (reference, own_label, *others), key, drawn, box in zip(noted, keys, texts, boxes, strict=False):
            if not (text := shown_text(drawn)):
                continue
            handle = reference and reference()
            handle = handle if getattr(handle, "axes", None) else None
            if samples := list(filter(is_shown, box.get_children())):
                entry = Entry(text, title, handle, own_label, key, companions=[one() for one in others])
                entry.is_matched = isinstance(ORIGINS.get(key), notes.Decoration)
                entry.has_one_color = len({styles.look_of(styles.style_of(one))[0] for one in samples}) == 1
                self.entries.append(entry)
                continue
            self.remarks.append(text)
            # seaborn heads the entries of each variable with a hidden stand-in.
            title = text if is_stand_in(handle) and not key.get_visible() else title
        self._follow_repainted_keys()
        self._drop_rival_names()

    def _follow_repainted_keys(self) -> None:
        """Have a key that was given another entry's colour stand for what has that colour."""
        colors = {entry: styles.look_of(styles.style_of(entry.handle))[0] for entry in self.entries if entry.handle}
        taken = set(colors.values())
        for entry, color in colors.items():
            if None not in (color, entry.color) and color != entry.color and entry.color in taken:
                entry.handle, entry.own_label = None, ""

    def _drop_rival_names(self) -> None:
        """Use neither of two new names for one look, which `legend(labels=...)` gives to a group and its stand-in."""
        renamed: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if entry.text != entry.own_label:
                renamed[entry.look[:-1]].append(entry)
        for rivals in renamed.values():
            if len({one.text for one in rivals}) > 1 and any(is_stand_in(one.handle) for one in rivals):
                self.entries, self.is_whole = [entry for entry in self.entries if entry not in rivals], False


class Names:
    """The names of one plot's artists before its legends are matched to them."""

    def __init__(self, axes: Any, legends: list[LegendReader]) -> None:
        containers: list[Any] = [container for container in axes.containers if isinstance(container, tuple)]
        self._containers = {piece: container for container in containers for piece in container.get_children()}
        self._renamed: dict[str, str] = {}
        for legend in reversed(legends):
            self._renamed |= {entry.own_label: entry.text for entry in reversed(legend.entries)}

    def of(self, pieces: list[Any]) -> str | None:
        noted = (SOURCE_DATA[piece].label for piece in pieces if piece in SOURCE_DATA)
        if group := given_name(self.of_group(next(filter(None, noted), None))):
            return group
        if label := given_name(self.of_container(pieces[0])):
            return label
        labels = {given_name(piece.get_label()) for piece in pieces}
        # A label on one bar of several names only that bar.
        if not isinstance(ORIGINS.get(pieces[0]), notes.Bars):
            labels.discard(None)
        return labels.pop() if len(labels) == 1 else None

    def of_container(self, piece: Any) -> object:
        return self._containers[piece].get_label() if piece in self._containers else None

    def of_group(self, label: str | None) -> str | None:
        """Return a group's name in the legend, where seaborn lists a stand-in that the cell may have renamed."""
        if not label or label in self._renamed:
            return label and self._renamed[label]
        parts = label.split(", ")
        return ", ".join(map(self._renamed.__getitem__, parts)) if self._renamed.keys() >= set(parts) else label


def given_name(label: object) -> str | None:
    # matplotlib gives a name that starts with an underscore to whatever the user left unnamed.
    return str(label) if label not in (None, "") and not str(label).startswith("_") else None
