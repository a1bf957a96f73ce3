"""Charts as data."""

from typing import Literal

from msgspec import Struct, field

Coordinate = None | float | str
# One distance for both sides of a point, or the distances below and above it.
ErrorBar = Coordinate | tuple[Coordinate, Coordinate]

# The fields that have an entry for each point of a series that is no grid.
POINT_FIELDS = (
    *("labels", "x", "y", "z", "x2", "y2", "base", "widths", "x_error", "y_error"),
    *("values", "fractions", "sizes", "colors", "hex_colors"),
)


class Axis(Struct, kw_only=True):
    """An axis of a plot. `scale` is datetime, category, or matplotlib's name for it, such as linear or log.

    `unit` is radians or degrees for an angle, or a sign such as $ that is added to each tick. With `ticks_differ`,
    the tick labels do not spell out the values, as when a formatter shows them in millions.
    """

    label: str | None
    scale: str
    unit: str | None = None
    ticks_differ: bool = False


class Box(Struct, kw_only=True, omit_defaults=True):
    """One box of a box plot. `label` is its category, or its position if it has none."""

    label: Coordinate
    whisker_low: Coordinate
    q1: Coordinate
    median: Coordinate
    q3: Coordinate
    whisker_high: Coordinate
    outliers: list[Coordinate]
    total_outliers: int
    mean: Coordinate = None
    notch_low: Coordinate = None
    notch_high: Coordinate = None


class Violin(Struct, kw_only=True, omit_defaults=True):
    """One violin. `widths` has its width at each of `values`, as a share of its widest. Statistics are those drawn."""

    label: Coordinate
    values: list[Coordinate]
    widths: list[Coordinate]
    low: Coordinate = None
    q1: Coordinate = None
    median: Coordinate = None
    mean: Coordinate = None
    q3: Coordinate = None
    high: Coordinate = None

    def __post_init__(self) -> None:
        if len(self.values) != len(self.widths):
            raise ValueError("the lists of a violin differ in length")


class Encoding(Struct, kw_only=True):
    """A further value for each point. `channel` says how it is shown, such as opacity, and `label` what it is."""

    channel: str
    label: str | None
    values: list[Coordinate]


class Series(Struct, kw_only=True, omit_defaults=True):
    """One set of marks in a plot.

    `type`, such as line, bar or heatmap, decides which fields are filled. Bars and areas have their positions in `x`
    and their own values in `y`, whichever way they point. `legend_title` says what `label` is a value of.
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
    legend_title: str | None = None
    z: list[Coordinate] = []
    x2: list[Coordinate] = []
    widths: list[Coordinate] = []
    size_label: str | None = None
    hex_colors: list[str | None] = []
    encodings: list[Encoding] = []
    violins: list[Violin] = []
    levels: list[Coordinate] = []
    x_edges: list[Coordinate] = []
    y_edges: list[Coordinate] = []

    def __post_init__(self) -> None:
        if not self._lines_up():
            raise ValueError(f"the lists of a {self.type} series differ in length")

    def _lines_up(self) -> bool:
        if is_grid(self):
            are_rows = all(isinstance(row, list) and len(row) == len(self.x) for row in self.values)
            sides = ((self.x_edges, self.x), (self.y_edges, self.y))
            are_edges = all(len(edges) in (0, len(centres) + 1) for edges, centres in sides)
            return are_rows and are_edges and len(self.values) == len(self.y)
        if self.type == "histogram" and len(self.edges) != len(self.counts) + 1:
            return False
        if self.type in ("line", "scatter", "bar", "area") and len(self.x) != len(self.y):
            return False
        lists = [getattr(self, name) for name in POINT_FIELDS] + [self.counts, self.boxes, self.violins]
        return len({len(one) for one in (*lists, *(encoding.values for encoding in self.encodings))} - {0}) <= 1


def is_grid(series: Series) -> bool:
    """Tell whether a series has a row of `values` for each of its `y`, as a heatmap does."""
    return series.type == "heatmap" or any(isinstance(row, list) for row in series.values[:1])


class Guide(Struct, kw_only=True):
    """A line across a plot, such as a mean or a threshold. A horizontal one is at a `value` of the y axis."""

    axis: Literal["x", "y"]
    value: Coordinate
    label: str | None


class Annotation(Struct, kw_only=True, omit_defaults=True):
    """Text in a picture, and the point that it is at or its arrow points to. An axis that does not place it is null."""

    text: str
    x: Coordinate = None
    y: Coordinate = None
    z: Coordinate = None


class Shape(Struct, kw_only=True, omit_defaults=True):
    """A figure drawn among the data. `type` is span, rectangle, ellipse, line, arrow or polygon.

    A span has its two ends in only one of `x` and `y`. A rectangle or an ellipse has its bounds in both, and the others
    have their vertices. `color` is the data value that its colour stands for, and `hex_color` one that stands for none.
    """

    type: str
    label: str | None
    x: list[Coordinate] = []
    y: list[Coordinate] = []
    z: list[Coordinate] = []
    total_points: int = 0
    color: Coordinate = None
    hex_color: str | None = None


class Tick(Struct, kw_only=True):
    """A mark on an axis. Among categories, its `value` is a position."""

    value: Coordinate
    label: str


class Axes(Struct, kw_only=True):
    """One plot. `unread` names the kinds of thing that are in the picture but not in `series`.

    `twin_of` is the index in `Chart.axes` of the plot that this one is drawn over, and `inset_of` of the one that it
    is inside. `projection` is polar, 3d, geo or ternary, or null for two straight axes.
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
    annotations: list[Annotation] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    projection: str | None = None
    z: Axis | None = None
    inset_of: int | None = None


class Chart(Struct, kw_only=True):
    """A figure with its plots.

    `files` are the paths that the cell saved it to. `annotations` and `unread` belong to none of `axes`.
    """

    title: str | None
    axes: list[Axes]
    files: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
