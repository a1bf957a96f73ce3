"""A pass in the kernel itself, for what a fork cannot save. It runs no untried code, in bounded memory."""

import contextlib
import functools
import os
import pickle
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any

from firecell_guest._carry.bulk.mapping import mapped_bytes
from firecell_guest._carry.saving.entries import OUT_OF_MEMORY, Job, Progress, Reducer, pickle_entries
from firecell_guest._carry.sending import ChunkSender
from firecell_guest._system import procfs

_PAGE_BYTES = resource.getpagesize()
# For buffers in Linux, and for pages that are mapped already and not yet in use.
_MARGIN_BYTES = 2**23
_KNOWN_PACKAGES = {*sys.stdlib_module_names, "dateutil", "firecell_guest", "numpy", "pandas", "polars", "pyarrow"}
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__getattribute__")
# Serializing a lazy frame was measured to take six times the memory of the frames in its plan.
_POLARS_COPIES = 8
_POLARS_TABLES = ("DataFrame", "LazyFrame", "Series")


def run_in_kernel(job: Job, progress: Progress, sender: ChunkSender) -> None:
    budget = _Budget(job.free_bytes - _MARGIN_BYTES)
    runs_known_code: Callable[[type], bool] = functools.cache(_runs_known_code)

    def guarding(reduce: Reducer) -> Reducer:
        def guarded(value: Any) -> Any:
            kind, doubt = type(value), progress.doubtful.get(str(progress.current))
            if doubt and not (id(kind) in progress.proven or runs_known_code(kind)):
                raise pickle.PicklingError(doubt)
            if kind.__name__ not in _POLARS_TABLES or not kind.__module__.startswith("polars."):
                return reduce(value)
            # Polars aborts the process if it is refused memory.
            with budget.lifted():
                if (reduced := reduce(value)) is not NotImplemented:
                    return reduced
                if _POLARS_COPIES * _most_bytes_of(value) > budget.left_bytes():
                    raise pickle.PicklingError(OUT_OF_MEMORY)
                return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

        return guarded

    progress.note("start")
    pickle_entries(job, progress, sender.write, progress.note, guarding, budget.enforced)


class _Budget:
    """The memory that a pass may take. Beyond it, Linux refuses an allocation, and Python raises MemoryError."""

    def __init__(self, free_bytes: int) -> None:
        self._most_bytes = _used_bytes() + free_bytes
        self._faults = _count_faults()
        self._usual = resource.getrlimit(resource.RLIMIT_DATA)

    def left_bytes(self) -> int:
        return self._most_bytes - _used_bytes()

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        # Gathering the extras has copied pages that were shared with the template, which only the faults tell.
        self._most_bytes -= (_count_faults() - self._faults) * _PAGE_BYTES
        try:
            self._apply()
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, self._usual)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        resource.setrlimit(resource.RLIMIT_DATA, self._usual)
        try:
            yield
        finally:
            self._apply()

    def _apply(self) -> None:
        with open("/proc/self/statm", "rb") as statm:
            limit = int(statm.read().split()[5]) * _PAGE_BYTES + max(0, self.left_bytes())
        soft, hard = self._usual
        resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))


def _used_bytes() -> int:
    return procfs.anonymous_bytes(os.getpid())


def _count_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _most_bytes_of(value: Any) -> int:
    """Bound the size of one of Polars' objects. A lazy frame does not tell that of the frames in its plan."""
    is_lazy = type(value).__name__ == "LazyFrame"
    return _used_bytes() + mapped_bytes() if is_lazy else int(value.estimated_size())


def _runs_known_code(kind: type) -> bool:
    """Tell whether only Python and the libraries that it is known to be safe with take part in pickling a class."""
    hooks = [(base, vars(base)[hook]) for base in kind.__mro__ for hook in _HOOKS if hook in vars(base)]
    modules = (getattr(hook, "__globals__", {}).get("__name__", base.__module__) for base, hook in hooks)
    return all(str(module).partition(".")[0] in _KNOWN_PACKAGES for module in modules)
