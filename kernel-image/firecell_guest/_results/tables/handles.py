"""The tables that were displayed, kept for paging and download within a budget of memory."""

import secrets
import threading
import weakref
from collections import OrderedDict
from typing import NamedTuple

from firecell_guest._results.tables.fields import QueryRefused, TableSource
from firecell_guest._results.tables.from_duckdb import RelationSource

MAX_TABLES = 256
# Until the host names one that suits the sandbox's memory.
_DEFAULT_BUDGET_BYTES = 32 * 2**20


class _KeptTable(NamedTuple):
    source: TableSource
    size: int
    # Set for a table over the whole budget. It shares its memory with this object, and goes when that does.
    owner: weakref.ref[object] | None


class TableHandles:
    def __init__(self) -> None:
        self.budget_bytes = _DEFAULT_BUDGET_BYTES
        # The id of a context other than the first, by which the host finds the kernel that has a table.
        self.suffix = ""
        self._kept: OrderedDict[str, _KeptTable] = OrderedDict()
        # Threads display too, and an owner can be collected at any moment.
        self._lock = threading.RLock()

    def keep(self, source: TableSource, owner: object) -> str:
        """Keep a table, drop older ones that no longer fit, and return its handle."""
        handle = f"tb{secrets.token_hex(10)}{self.suffix}"
        size = source.held_bytes()
        watched = weakref.ref(owner, lambda _: self._drop(handle)) if size > self.budget_bytes else None
        self._put(handle, _KeptTable(source, size, watched))
        return handle

    def get(self, handle: str) -> TableSource:
        with self._lock:
            if (kept := self._kept.get(handle)) is None:
                raise QueryRefused("table-not-found", "the table is not kept")
            self._kept.move_to_end(handle)
        if isinstance(kept.source, RelationSource) and (whole := kept.source.run_whole(self.budget_bytes)):
            self._put(handle, _KeptTable(whole, min(whole.held_bytes(), self.budget_bytes), None))
            return whole
        return kept.source

    def clear(self) -> None:
        self._kept.clear()

    def _put(self, handle: str, new: _KeptTable) -> None:
        with self._lock:
            others = [(name, kept) for name, kept in list(self._kept.items()) if name != handle]
            self._kept[handle] = new
            room = self.budget_bytes - (0 if new.owner else new.size)
            has_large = new.owner is not None
            for place, (name, kept) in enumerate(reversed(others), 1):
                if kept.owner:
                    fits, has_large = not has_large, True
                else:
                    fits = kept.size <= room
                    room -= kept.size if fits else 0
                if not fits or place >= MAX_TABLES:
                    self._drop(name)

    def _drop(self, handle: str) -> None:
        with self._lock:
            self._kept.pop(handle, None)


HANDLES = TableHandles()
