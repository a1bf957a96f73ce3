"""What a snapshot carries besides variables: the user's modules, patches to libraries, settings and registries."""

from collections.abc import Callable, Collection
from typing import Any

from firecell_guest._carry.pickling import Pickler
from firecell_guest._carry.records import RecordWriter

# Called in the new kernel, it puts something back.
Restorer = Callable[[], object]


class Extras:
    """The extras of one snapshot. Make it before anything is muted or forked, which hides filters and threads."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        # By name. Those that variables need are restored before them, and the others once everything has loaded.
        self.early: dict[str, Restorer] = {}
        self.late: dict[str, Restorer] = {}
        # A phrase for each thing that is no variable and cannot be carried.
        self.losses: list[str] = []

    def gather(self, settings: dict[str, Any], variables: dict[str, object], skip: Collection[str]) -> None:
        """Find the extras that are not to be skipped. This may add to `settings`, and replace values in `variables`."""

    def pickler(self, writer: RecordWriter, variables: Collection[object]) -> Pickler:
        return Pickler(writer, self._shell, variables)
