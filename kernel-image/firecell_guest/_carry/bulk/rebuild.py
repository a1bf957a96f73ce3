"""The functions that stored pickles call for large values. No name or signature here may change."""

import ctypes
import importlib
import marshal
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from firecell_guest._carry.rebuild import BULK

_Value = TypeVar("_Value")
_Shape = tuple[int, ...]

_OWNED_BYTES = 2**16
_text_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyUnicode_FromKindAndData", ctypes.pythonapi)
)


def in_memory_order(array: NDArray[Any]) -> NDArray[Any]:
    """Return a plain view whose axes are in the order of their strides. It is contiguous if the array has no gaps."""
    plain = np.asarray(array)
    if plain.flags.c_contiguous:
        return plain
    return plain.transpose(sorted(range(plain.ndim), key=plain.strides.__getitem__, reverse=True))


def array(kind: Any, source: int | bytes, dtype: Any, shape: _Shape, strides: _Shape | None, is_writable: bool) -> Any:
    """Make an array from its bytes, or from the number of their record. A small one owns its memory."""
    data = BULK.pop(source) if isinstance(source, int) else np.frombuffer(source, np.uint8)
    if len(data) < _OWNED_BYTES:
        made = np.ndarray.__new__(kind, shape, dtype, strides=strides)
        in_memory_order(made).reshape(-1).view(np.uint8)[:] = data
    else:
        # By way of ctypes, or else the `base` of its views would be `data`.
        memory: Any = (ctypes.c_char * len(data)).from_buffer(data.data)
        made = np.ndarray.__new__(kind, shape, dtype, memory, strides=strides)
    if not is_writable:
        made.flags.writeable = False
    return made


def view(kind: Any, owner: Any, offset: int, dtype: Any, shape: _Shape, strides: _Shape, is_writable: bool) -> Any:
    is_locked = is_writable and isinstance(owner, np.ndarray) and not owner.flags.writeable
    if is_locked:
        owner.flags.writeable = True
    is_reordered = isinstance(owner, np.ndarray) and not owner.flags.forc
    made = np.ndarray.__new__(kind, shape, dtype, in_memory_order(owner) if is_reordered else owner, offset, strides)
    if is_locked:
        owner.flags.writeable = False
    if not is_writable:
        made.flags.writeable = False
    return made


def empty_objects(kind: Any, dtype: Any, shape: _Shape, strides: _Shape | None) -> Any:
    return np.ndarray.__new__(kind, shape, dtype, strides=strides)


def fill_objects(array: NDArray[Any], state: tuple["Items", bool, dict[str, object] | None]) -> None:
    items, is_writable, attributes = state
    in_memory_order(array).reshape(-1)[:] = np.fromiter(items.items, object, array.size)
    # The unpickler keeps the list until it is done.
    items.items.clear()
    array.flags.writeable = is_writable
    set_own_attributes(array, attributes)


def set_own_attributes(array: object, attributes: dict[str, object] | None) -> None:
    if attributes:
        vars(array).update(attributes)


def text(number: int, width: int) -> str:
    """Make a string of characters that are each `width` bytes. A codec would make more than one copy."""
    data = BULK.pop(number)
    return str(_text_from_memory(width, data.ctypes.data, len(data) // width))


class Run:
    """Some items of a long list, marshalled in a record. An ellipsis stands for each that is pickled after it."""

    def __init__(self, number: int) -> None:
        self.number = number


class Items:
    """A long list that is being loaded from runs, and from the items that they leave out."""

    def __init__(self) -> None:
        self.items: list[object] = []
        self._filled = 0

    def append(self, item: object) -> None:
        if type(item) is Run:
            self._filled = len(self.items)
            self.items += marshal.loads(BULK.pop(item.number).data)
        else:
            place = self.items.index(..., self._filled)
            self.items[place], self._filled = item, place + 1


class Unpickler(pickle.Unpickler):
    def persistent_load(self, loaded: Any) -> object:
        """Return the long string or list that a stand-in was pickled for."""
        return loaded.items if type(loaded) is Items else loaded


def same(value: _Value) -> _Value:
    return value


def arrow_buffer(number: int, is_mutable: bool) -> object:
    data = BULK.pop(number).data
    return importlib.import_module("pyarrow").py_buffer(data if is_mutable else data.toreadonly())


def shared_block(make: Callable[..., Any], arguments: tuple[object, ...], references: Any) -> object:
    """Make one of pandas' blocks, which copies its values before a write while `references` has another."""
    block = make(*arguments)
    block.refs = references
    references.add_reference(block)
    return block


def shared_index(make: Callable[..., Any], arguments: tuple[object, ...], references: Any) -> object:
    index = make(*arguments)
    index._references = references
    references.add_index_reference(index)
    return index


def polars_series(name: str, chunks: list[object], flags: dict[str, bool]) -> object:
    """Join a series from chunks, each of which is one of Arrow's arrays or the number of a pickled piece."""
    polars = importlib.import_module("polars")
    parts = [pickle.loads(BULK.pop(one).data) if isinstance(one, int) else polars.Series(name, one) for one in chunks]
    series = polars.concat(parts, rechunk=False)
    is_descending = flags.get("SORTED_DESC", False)
    return series.set_sorted(descending=is_descending) if is_descending or flags.get("SORTED_ASC") else series
