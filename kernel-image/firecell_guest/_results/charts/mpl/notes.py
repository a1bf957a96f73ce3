"""What a finished figure no longer tells: which call drew an artist, and from what data.

A box plot is plain lines, and a histogram plain bars. So calls are watched as they happen. The notes are kept here, the
figure is left as it is, and no note refers to an artist, so none keeps a figure alive.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, MappingView
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from firecell_guest._results.charts.model import Column, Floats
from firecell_guest._results.charts.mpl.geometry import checksum
from firecell_guest._results.charts.watching import ignoring_errors, parameter_names, wrap


@dataclass(eq=False)
class Unread:
    """The origin of artists that cannot be read, and are reported under `name`."""

    name: str


@dataclass(eq=False)
class Decoration:
    """The origin of artists that are drawn for the eye, from data that a series already holds."""


@dataclass(eq=False)
class Guide:
    """A line across the whole plot, at one value of the axis so named."""

    axis: str


@dataclass(eq=False, kw_only=True)
class Checked:
    """A note that holds only while its artists stay where they were, along the axes named in `checked`."""

    checked: str = ""
    checksum: int = 0

    def holds_for(self, artists: list[Any]) -> bool:
        return not self.checked or checksum(artists, self.checked) == self.checksum


@dataclass(eq=False)
class Drawn:
    """The origin of an artist that holds its own numbers, and needs only the name of the call that drew it."""

    name: str


@dataclass(eq=False)
class Bars:
    lengths: Any
    placed_by_edge: bool


@dataclass(eq=False)
class Histogram(Checked):
    edges: Floats
    counts: Floats
    horizontal: bool
    stacked: bool


@dataclass(eq=False)
class Slice:
    """One slice of a pie. `pie` is the same object for all of them."""

    pie: object
    value: float
    fraction: float


@dataclass(eq=False)
class Boxes(Checked):
    places: Floats
    numbers: Floats
    outliers: list[Floats]
    horizontal: bool
    shows_outliers: bool
    # For each artist in the order of drawing: the part that it is, and of which box.
    parts: list[tuple[str, int]] = field(default_factory=list)
    # The means and the ends of the notches, by field name.
    extras: dict[str, Floats] = field(default_factory=dict)


@dataclass(eq=False)
class Violins(Checked):
    """Violins. Their bodies are drawn first, and then an artist for each of `statistics` and one for the spines."""

    places: Floats
    values: list[Floats]
    widths: list[Floats]
    horizontal: bool
    statistics: dict[str, Floats]


@dataclass(eq=False)
class Errors(Checked):
    """Error bars. `distances` has, by field name, a row of two for each of `points`."""

    points: Floats
    distances: dict[str, Column]


@dataclass(eq=False)
class Fill(Checked):
    places: Floats
    first: Floats
    second: Floats
    step: str | None


@dataclass(eq=False)
class Centres:
    x: Floats
    y: Floats


@dataclass(eq=False)
class Field:
    """The data from which contours, a surface or arrows were computed. `columns` are positions or values."""

    type: str
    columns: dict[str, Floats]
    # The literal colour of each point, or one for all.
    colors: Any = None
    # Of what in the artists the cell could change, or zero if that is not checked.
    checksum: int = 0


@dataclass(eq=False)
class Described:
    """The origin of artists whose series a watcher made from a library's own data. `parts` hold only plain values."""

    parts: list[dict[str, Any]]
    name: str = "shape"
    checksum: int = 0


@dataclass(eq=False)
class Layer(Decoration):
    """The origin of one layer of seaborn.objects or plotnine. Its `parts` are read in place of its artists."""

    parts: list[tuple[str, dict[str, Any]]]
    name: str
    checksum: int
    unread: list[str]


@dataclass(eq=False)
class Heading(Decoration):
    """A `title`, `row` or `column` heading, label of `x` or `y`, or `legend`, for the plots whose panels list it."""

    role: str
    texts: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Panel:
    """The origin of an axes that a library laid out in its own way. The dictionaries are by axis."""

    headings: list[Heading] = field(default_factory=list)
    scales: dict[str, str] = field(default_factory=dict)
    categories: dict[str, dict[float, str]] = field(default_factory=dict)
    # Where positions are not the values themselves: the positions of the ticks, and their values.
    ticks: dict[str, tuple[Floats, Column]] = field(default_factory=dict)
    # The labels of inner plots are hidden, and still hold.
    has_hidden_labels: bool = False


Origin = Described | Panel | Unread | Decoration | Guide | Drawn | Bars | Slice | Centres | Field | Checked


@dataclass
class SourceData:
    """What a library knew of an artist's data before it turned that into positions, sums and colours."""

    label: str | None = None
    x: Column | None = None
    y: Column | None = None
    stacked: bool = False
    # The artist's own arrays when `x` and `y` were noted. The cell may have replaced them since.
    arrays: tuple[object, object] | None = None
    # The true positions, along the axis so named, of things that were moved aside so as not to overlap.
    slots: tuple[str, Floats] | None = None
    # The name of each point's series.
    groups: Column | None = None
    shown: Column | None = None
    colors: Column | None = None
    color_label: str | None = None
    sizes: Column | None = None
    # Artists with the same `call` and label are one series.
    call: Hashable = None
    size_label: str | None = None
    legend_title: str | None = None

    def still_true_of(self, arrays: tuple[object, object]) -> "SourceData":
        kept_x, kept_y = (then is now for then, now in zip(self.arrays or arrays, arrays, strict=True))
        return SourceData(x=self.x if kept_x else None, y=self.y if kept_y else None)


ORIGINS: WeakKeyDictionary[Artist, Origin] = WeakKeyDictionary()
SOURCE_DATA: WeakKeyDictionary[Artist, SourceData] = WeakKeyDictionary()
# For each entry of a legend, the artist that it names, that artist's own label, and any others that share its key.
ENTRIES: WeakKeyDictionary[Legend, list[tuple[ref[Artist] | None, str, *tuple[ref[Artist], ...]]]] = WeakKeyDictionary()
# Figures made by pickle or deepcopy, whose artists have no notes.
COPIES: WeakSet[Figure] = WeakSet()


def source_data_of(artist: Artist) -> SourceData:
    return SOURCE_DATA.setdefault(artist, SourceData())


def durations_in(values: Any) -> Column | None:
    """Return the values if they are durations, which matplotlib draws as bare counts of their stored unit."""
    return np.array(values).ravel() if getattr(getattr(values, "dtype", None), "kind", "") == "m" else None


def dates_in(values: Any) -> Column | None:
    """Return the values if they are dates. On a pandas time series, each is drawn at its week or month."""
    index = pd.Index(values if np.ndim(values) else [values])
    return pd.to_datetime(index) if index.inferred_type in ("date", "datetime", "datetime64") else None


def mark(artists: Iterable[Artist], origin: Origin) -> None:
    ORIGINS.update(dict.fromkeys(artists, origin))


def mark_in_place(artists: list[Artist], origin: Checked, axes: str = "xy") -> None:
    """Mark artists with a note that lapses if they are moved along these axes."""
    origin.checked, origin.checksum = axes, checksum(artists, axes)
    mark(artists, origin)


@dataclass
class PlotCall:
    arguments: tuple[Any, ...]
    given: dict[str, Any]
    result: Any
    drawn: list[Any]

    @property
    def owner(self) -> Any:
        return self.arguments[0]

    def value(self, name: str, default: Any = None) -> Any:
        return self.resolve(self.given.get(name, default))

    def resolve(self, value: Any) -> Any:
        """Resolve an argument as matplotlib does: a string may name a column of `data`."""
        if isinstance(value, str) and self.given.get("data") is not None:
            with contextlib.suppress(LookupError, ValueError):
                return self.given["data"][value]
        return list(value) if isinstance(value, MappingView) else value  # type: ignore[call-overload]

    def of_type(self, kind: Any) -> list[Any]:
        return [artist for artist in self.drawn if isinstance(artist, kind)]


class _Recordings(threading.local):
    def __init__(self) -> None:
        self.open: dict[int, list[Artist]] = {}


_recordings = _Recordings()


def watch_new_artists() -> None:
    def record(adopt: Callable[..., None], axes: Axes, artist: Artist) -> None:
        adopt(axes, artist)
        for drawn in _recordings.open.values():
            drawn.append(artist)

    wrap(Axes, "_set_artist_props", record)


@contextlib.contextmanager
def recording() -> Iterator[list[Artist]]:
    """Yield a list of the artists that are added to any axes during the block."""
    drawn: list[Artist] = []
    recordings = _recordings.open
    recordings[id(drawn)] = drawn
    try:
        yield drawn
    finally:
        del recordings[id(drawn)]


@contextlib.contextmanager
def noting(drawn: list[Artist], name: str) -> Iterator[None]:
    """Mark the artists as unread under `name` if the block fails. They would be taken for what they look like."""
    with ignoring_errors():
        try:
            yield
        except Exception:
            mark(drawn, Unread(name))


def _positional_names(method: Callable[..., Any]) -> Iterable[str]:
    """Return the names of the parameters that come before any `*args`."""
    return itertools.takewhile(lambda name: name != "args", parameter_names(method))


def watch(owner: Any, method_name: str, name: str, take_notes: Callable[[PlotCall], None] | None = None) -> None:
    """Take notes on each call of a method. With no `take_notes`, all that it draws is unread under `name`."""

    def watched(method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        result, finished = None, False
        with recording() as drawn:
            try:
                result, finished = method(*arguments, **options), True
            finally:
                if not (finished and take_notes):
                    mark(drawn, Unread(name))
        if take_notes:
            with noting(drawn, name):
                given = dict(zip(_positional_names(method), arguments, strict=False)) | options
                take_notes(PlotCall(arguments, given, result, drawn))
        return result

    wrap(owner, method_name, watched)
