"""The series that a watcher described as they were drawn, in the terms of the finished plot's axes."""

from collections.abc import Callable

from matplotlib.artist import Artist

from firecell_guest._results.charts.model import Series
from firecell_guest._results.charts.mpl.axis import AxisReader
from firecell_guest._results.charts.mpl.notes import Described


def read_described(
    origin: Described, pieces: list[Artist], x: AxisReader, y: AxisReader, rename: Callable[[str | None], str | None]
) -> list[Series]:
    found = []
    for part in origin.parts:
        columns = dict(part["columns"])
        columns |= {name: axis.points(columns[name]) for name, axis in (("x", x), ("y", y)) if name in columns}
        found.append(Series(part["type"], rename(part["label"]), columns, dict(part["traits"])))
    return found
