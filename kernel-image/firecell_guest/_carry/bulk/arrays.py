"""Pickling NumPy's arrays without a copy, so that what shared its memory still does, and nothing else."""

import array as typed_array
import mmap
import operator
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firecell_guest._carry.bulk import rebuild
from firecell_guest._carry.bulk.sequences import LongList
from firecell_guest._carry.records import RecordWriter

_TINY_BYTES = 2**10
_PIECE_BYTES = 2**20
# The references to a base that one array holds alone: that array's, and the argument of `getrefcount`.
_SOLE_REFERENCES = 2
_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__setstate__")
# By the name of its class, where each link between a view and its memory has the next. The second is `as_strided`'s.
_LINKS = {"memoryview": "obj", "DummyArray": "base"}


def is_reducible(kind: type) -> bool:
    """Tell whether an array's class is wholly described by its memory and its attributes."""
    if (kind.__module__, kind.__name__) in (("numpy.ma", "MaskedArray"), ("numpy.ma.core", "MaskedArray")):
        return True
    is_array = issubclass(kind, np.ndarray) and not issubclass(kind, np.memmap)
    return is_array and all(getattr(kind, hook) is getattr(np.ndarray, hook) for hook in _PICKLING_HOOKS)


def reduce_array(writer: RecordWriter, array: NDArray[Any]) -> Any:
    if not array.nbytes:
        return NotImplemented
    kind, is_writable = type(array), array.flags.writeable
    attributes = getattr(array, "__dict__", None) or None
    state = (attributes, None, None, rebuild.set_own_attributes) if attributes else ()
    if (owner := _shared_owner(array)) is not None:
        offset = _address(array) - _address(owner)
        if array.dtype.kind == "T":
            return _reduce_slice_of_strings(array, owner, offset)
        return rebuild.view, (kind, owner, offset, array.dtype, array.shape, array.strides, is_writable), *state
    ordered, strides = rebuild.in_memory_order(array), array.strides
    if not ordered.flags.c_contiguous:
        ordered, strides = np.asarray(array), None  # type: ignore[assignment]
    if array.dtype == object:
        items = LongList(writer, ordered.size, lambda start, end: ordered.flat[start:end].tolist())
        arguments, contents = (kind, array.dtype, array.shape, strides), (items, is_writable, attributes)
        return rebuild.empty_objects, arguments, contents, None, None, rebuild.fill_objects
    if array.dtype.hasobject:
        return NotImplemented
    source = ordered.tobytes() if array.nbytes < _TINY_BYTES else writer.write_bulk(array.nbytes, _pieces(ordered))
    return rebuild.array, (kind, source, array.dtype, array.shape, strides, is_writable), *state


def _shared_owner(array: NDArray[Any]) -> object:
    """Return the object over whose memory an array must stay a view, or None if it is better written on its own.

    That is so if nothing else holds its base, however large that is, unless the view spells out more than the base.
    """
    if array.base is None:
        return None
    links, first_candidate = _links_to_memory(array)
    if isinstance(links[-1], mmap.mmap):
        if not array.flags.writeable:
            return None
        if mapped := [link for link in links if isinstance(link, np.memmap)]:
            return mapped[-1]
        raise pickle.PicklingError("it is an array that is mapped to a file")
    owner = next(filter(_can_be_viewed, links[first_candidate or 0 :]), None)
    if first_candidate is None and (owner is None or array.nbytes <= _size(owner)):
        return None
    return owner


def _links_to_memory(link: Any) -> tuple[list[object], int | None]:
    """Return the chain of an array's bases, and the place of the last that something else holds too."""
    links: list[object] = []
    last_shared = None
    while name := "base" if isinstance(link, np.ndarray) else _LINKS.get(type(link).__name__):
        is_shared = sys.getrefcount(getattr(link, name)) > _SOLE_REFERENCES
        if (link := getattr(link, name)) is None:
            break
        # Memory that another library owns comes back as that of the last array over it.
        if is_shared and not _is_foreign(link):
            last_shared = len(links)
        links.append(link)
    return links, last_shared


def _is_foreign(link: object) -> bool:
    return not isinstance(link, np.ndarray | bytearray | typed_array.array) and type(link).__name__ not in _LINKS


def _can_be_viewed(link: object) -> bool:
    """Tell whether an object comes back with its bytes in the same places."""
    if not isinstance(link, np.ndarray):
        return isinstance(link, bytearray | typed_array.array)
    is_numpys_to_pickle = link.dtype.hasobject and link.dtype != object
    has_no_gaps = link.flags.forc or (not is_numpys_to_pickle and rebuild.in_memory_order(link).flags.c_contiguous)
    return bool(has_no_gaps) and is_reducible(type(link))


def _reduce_slice_of_strings(array: NDArray[Any], owner: Any, offset: int) -> Any:
    """Reduce a view of `StringDType`, whose strings are where only its owner can find them."""
    if array.ndim != 1 or owner.ndim != 1 or not array.strides[0]:
        raise pickle.PicklingError("it is or holds a view of an array of `StringDType` that is not a plain slice")
    start, step = offset // array.itemsize, array.strides[0] // array.itemsize
    end = start + step * len(array)
    return operator.getitem, (owner, slice(start, end if end >= 0 else None, step))


def _address(owner: Any) -> int:
    return int((owner if isinstance(owner, np.ndarray) else np.frombuffer(owner, np.uint8)).ctypes.data)


def _size(owner: Any) -> int:
    return int((owner if isinstance(owner, np.ndarray) else memoryview(owner)).nbytes)


def _pieces(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yield an array's bytes in C order, copying no more than a piece at a time."""
    if array.flags.c_contiguous:
        yield array.reshape(-1).view(np.uint8).data
    elif array.ndim > 1 and array[0].nbytes > _PIECE_BYTES:
        for row in array:
            yield from _pieces(row)
    else:
        step = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from _pieces(np.ascontiguousarray(array[start : start + step]))
