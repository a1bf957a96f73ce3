"""Series of bars that the cell moved aside from their positions, so that they stand side by side in groups."""

from typing import Any, NamedTuple

from matplotlib.container import BarContainer


class Dodge(NamedTuple):
    """How far a series is from the middle of its groups, and how far apart a group's outer bars are."""

    offset: float
    extent: float


def find_dodges(containers: list[BarContainer]) -> dict[int, Dodge]:
    """Return the dodge of each container, by its id, that starts beside the one before or after it."""
    runs: list[list[tuple[Any, float, float]]] = []
    for bars in containers:
        left, bottom, width, height = bars[0].get_bbox().bounds
        start, size = (bottom, height) if bars.orientation == "horizontal" else (left, width)
        if not (runs and _is_beside(runs[-1][-1], bars, start + size / 2, size)):
            runs.append([])
        runs[-1].append((bars, start + size / 2, size))
    dodges: dict[int, Dodge] = {}
    for run in runs:
        centres = [centre for _, centre, _ in run]
        low, high = min(centres), max(centres)
        if high > low and any(len(bars) > 1 for bars, _, _ in run):
            dodges |= {id(bars): Dodge(centre - (low + high) / 2, high - low) for bars, centre, _ in run}
    return dodges


def _is_beside(earlier: tuple[Any, float, float], bars: BarContainer, centre: float, width: float) -> bool:
    other, other_centre, other_width = earlier
    is_alike = other.orientation == bars.orientation and abs(width - other_width) <= 1e-6 * abs(width)
    return bool(is_alike and abs(centre - other_centre) < 1.7 * abs(width))
