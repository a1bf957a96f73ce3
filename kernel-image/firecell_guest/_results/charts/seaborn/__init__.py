"""Notes on seaborn's functions, which build their plots from plain artists and name groups only by colour."""

from types import ModuleType

from firecell_guest._results.charts.seaborn import (
    categorical,
    distributions,
    grids,
    groups,
    legends,
    matrices,
    regression,
)


def install(seaborn: ModuleType) -> None:
    for watcher in (groups, categorical, distributions, legends, regression, matrices, grids):
        watcher.install(seaborn)
