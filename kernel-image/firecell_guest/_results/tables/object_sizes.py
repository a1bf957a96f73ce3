"""Estimates of the memory that Python objects keep alive, from a bounded sample."""

import itertools
import sys
import types
from typing import Any

import numpy as np
import numpy.typing as npt

from firecell_guest._results.tables.fields import Objects

_SAMPLED_OBJECTS = 32
_SAMPLED_ITEMS = 4
_SAMPLED_MEMBERS = 32
_MAX_DEPTH = 6
_MAX_OPENED = 2000
# An object that claims more has counted its own members.
_BARE_INSTANCE_BYTES = 128
# These live on without any table.
_CODE = (type, types.ModuleType, types.FunctionType)


def array_bytes(values: npt.NDArray[Any]) -> int:
    """Estimate what an array keeps alive: all of the one that it is a view of, and any objects in it."""
    whole = values.base if isinstance(values.base, np.ndarray) else values
    size = max(whole.nbytes, values.nbytes)
    return size + (_estimate_bytes(np.asarray(values), whole.size) if values.dtype == object and values.size else 0)


def _estimate_bytes(objects: Objects, count: int) -> int:
    """Estimate the size of `count` objects like these."""
    estimator = _SizeEstimator()
    sample = list(objects.flat[:: 1 + objects.size // _SAMPLED_OBJECTS])
    return estimator.size_of_all(sample, count, _MAX_DEPTH) + sum(estimator.viewed.values())


class _SizeEstimator:
    def __init__(self) -> None:
        # The arrays behind views, by id. Many rows can share one, so each counts once.
        self.viewed: dict[int, int] = {}
        self._opened: set[int] = set()

    def size_of_all(self, sample: list[Any], count: int, depth: int) -> int:
        return count * sum(self._size_of(value, depth) for value in sample) // max(1, len(sample))

    def _size_of(self, value: Any, depth: int) -> int:
        kind = type(value)
        if issubclass(kind, _CODE) or id(value) in self._opened:
            return 0
        if issubclass(kind, np.ndarray):
            self._opened.add(id(value))
            if isinstance(value.base, np.ndarray):
                self.viewed[id(value.base)] = value.base.nbytes
            return max(sys.getsizeof(value), int(value.nbytes))
        size = sys.getsizeof(value)
        if not depth or len(self._opened) >= _MAX_OPENED:
            return size
        if issubclass(kind, list | tuple | set | frozenset):
            items, most = value, _SAMPLED_ITEMS
        elif issubclass(kind, dict):
            items, most = value.values(), _SAMPLED_MEMBERS
        elif kind.__dictoffset__ and size <= _BARE_INSTANCE_BYTES:
            # Not `vars`, which a lazy proxy would work to answer.
            items, most = object.__getattribute__(value, "__dict__").values(), _SAMPLED_MEMBERS
        else:
            return size
        self._opened.add(id(value))
        return size + self.size_of_all(list(itertools.islice(items, most)), len(items), depth - 1)
