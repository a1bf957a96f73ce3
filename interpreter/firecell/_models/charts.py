"""Charts as data."""

from typing import Literal

from msgspec import Struct, field

Coordinate = None | float | str


class Axis(Struct, kw_only=True):
    """`scale` is datetime, category, or matplotlib's name for it, such as linear or log."""

    label: str | None
    scale: str


class Series(Struct, kw_only=True, omit_defaults=True):
    """`type` is line, scatter or bar. Bars have categories in `x` and values in `y`, whichever way they point."""

    type: str
    label: str | None
    # Optional, so that this client can read the kinds of series that a later gateway may add.
    x: list[Coordinate] = []
    y: list[Coordinate] = []
    total_points: int = 0
    orientation: Literal["vertical", "horizontal"] | None = None


class Axes(Struct, kw_only=True):
    """One plot. `unread` names the kinds of thing that are in the picture but not in `series`."""

    title: str | None
    x: Axis
    y: Axis
    series: list[Series]
    unread: list[str] = field(default_factory=list)


class Chart(Struct, kw_only=True):
    title: str | None
    axes: list[Axes]
