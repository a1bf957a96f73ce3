"""Charts as data."""

from typing import Literal

from msgspec import Struct, field

Coordinate = None | float | str
# One distance for both sides of a point, or the distances below and above it.
ErrorBar = Coordinate | tuple[Coordinate, Coordinate]


class Axis(Struct, kw_only=True):
    """The x or y axis of a plot. `scale` is datetime, category, or matplotlib's name for it, such as linear or log."""

    label: str | None
    scale: str


class Box(Struct, kw_only=True):
    """One box of a box plot. `label` is its category, or its position if it has none."""

    label: Coordinate
    whisker_low: Coordinate
    q1: Coordinate
    median: Coordinate
    q3: Coordinate
    whisker_high: Coordinate
    outliers: list[Coordinate]
    total_outliers: int


class Series(Struct, kw_only=True, omit_defaults=True):
    """One set of marks in a plot.

    `type` is line, scatter, bar, area, histogram, pie, box or heatmap, and decides which fields are filled. Bars and
    areas have their positions in `x` and their own values in `y`, whichever way they point.
    """

    type: str
    label: str | None
    # Optional, so that this client can read the kinds of series that a later gateway may add.
    x: list[Coordinate] = []
    y: list[Coordinate] = []
    total_points: int = 0
    orientation: Literal["vertical", "horizontal"] | None = None
    stacked: bool = False
    step: Literal["pre", "mid", "post"] | None = None
    base: list[Coordinate] = []
    y2: list[Coordinate] = []
    x_error: list[ErrorBar] = []
    y_error: list[ErrorBar] = []
    sizes: list[Coordinate] = []
    colors: list[Coordinate] = []
    color_label: str | None = None
    edges: list[Coordinate] = []
    counts: list[Coordinate] = []
    labels: list[str | None] = []
    fractions: list[Coordinate] = []
    boxes: list[Box] = []
    values: list[Coordinate | list[Coordinate]] = []

    def __post_init__(self) -> None:
        if not self._lines_up():
            raise ValueError(f"the lists of a {self.type} series differ in length")

    def _lines_up(self) -> bool:
        match self.type:
            case "line" | "scatter" | "bar" | "area":
                extras = (self.base, self.y2, self.x_error, self.y_error, self.sizes, self.colors)
                return len(self.x) == len(self.y) and all(len(extra) in (0, len(self.x)) for extra in extras)
            case "histogram":
                return len(self.edges) == len(self.counts) + 1
            case "pie":
                return all(len(extra) in (0, len(self.fractions)) for extra in (self.labels, self.values))
            case "heatmap":
                are_rows = all(isinstance(row, list) and len(row) == len(self.x) for row in self.values)
                return are_rows and len(self.values) == len(self.y)
        return True


class Guide(Struct, kw_only=True):
    """A line across a plot, such as a mean or a threshold. A horizontal one is at a `value` of the y axis."""

    axis: Literal["x", "y"]
    value: Coordinate
    label: str | None


class Tick(Struct, kw_only=True):
    """A mark on an axis. Among categories, its `value` is a position."""

    value: Coordinate
    label: str


class Axes(Struct, kw_only=True):
    """One plot. `unread` names the kinds of thing that are in the picture but not in `series`.

    `twin_of` is the index in `Chart.axes` of the plot that this one is drawn over.
    """

    title: str | None
    x: Axis
    y: Axis
    series: list[Series]
    unread: list[str] = field(default_factory=list)
    twin_of: int | None = None
    guides: list[Guide] = field(default_factory=list)
    x_ticks: list[Tick] = field(default_factory=list)
    y_ticks: list[Tick] = field(default_factory=list)


class Chart(Struct, kw_only=True):
    """A figure with its plots.

    `files` are the paths that the cell saved it to. `unread` names what belongs to none of `axes`.
    """

    title: str | None
    axes: list[Axes]
    files: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
