"""Notes on the plots of seaborn's functions, which name their groups only by colour and are built from plain artists."""

from types import ModuleType

from firecell_guest._results.charts.seaborn import categorical, distributions, grids, groups, matrices, regression


def install(seaborn: ModuleType) -> None:
    for watcher in (groups, categorical, distributions, regression, matrices, grids):
        watcher.install(seaborn)
