"""Pickling arrays and frames without a copy, so that what shared its memory still does, and nothing else."""

import mmap
import pickle
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firecell_guest._carry import rebuild
from firecell_guest._carry.records import RecordWriter

_LARGE_BYTES = 2**16


class ArrayReducer:
    def __init__(self, writer: RecordWriter, variables: Iterable[object]) -> None:
        self._writer = writer
        # Only variables stay views. pandas has its own account of shared memory, which a pickle loses.
        arrays = {id(value): value for value in variables if type(value) is np.ndarray}
        sharers = Counter(id(_owner(array)) for array in arrays.values())
        self._views = {key for key, array in arrays.items() if sharers[id(_owner(array))] > 1}

    def reduce(self, array: NDArray[Any]) -> Any:
        owner = _owner(array)
        if isinstance(owner.base, mmap.mmap) and array.flags.writeable:
            raise pickle.PicklingError("it is an array that is mapped to a file")
        if array.dtype.hasobject:
            return NotImplemented
        if id(array) in self._views and owner is not array and owner.flags.forc and array.size:
            offset = array.ctypes.data - owner.ctypes.data
            return rebuild.view, (owner, array.dtype, array.shape, offset, array.strides, array.flags.writeable)
        # NumPy's own pickle can change the order of bytes, and make an array writable.
        if not array.nbytes or (array.nbytes < _LARGE_BYTES and array.dtype.isnative and array.flags.writeable):
            return NotImplemented
        is_by_column = array.flags.f_contiguous
        number = self._writer.write_array(array.T if is_by_column else array)
        return rebuild.array, (number, array.dtype, array.shape, "F" if is_by_column else "C", array.flags.writeable)


def reduce_block(block: Any) -> Any:
    """Give a block its own view of values that pandas copies on write. Unpickled, a write would change two frames."""
    if not block.refs.has_reference():
        return NotImplemented
    make, (values, *rest) = block.__reduce__()
    return make, (values[:], *rest)


def reduce_series_manager(manager: Any) -> Any:
    if not manager.blocks[0].refs.has_reference():
        return NotImplemented
    return manager.get_slice(slice(None)).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def reduce_arrow_column(column: Any) -> Any:
    """Pickle a column as it is. pandas would copy it, which pays only for a slice of something larger."""
    chunks = vars(column).get("_pa_array")
    if chunks is None or not chunks.num_chunks or chunks.get_total_buffer_size() > 1.25 * chunks.nbytes:
        return NotImplemented
    return reduce_to_attributes(column)


def reduce_to_attributes(value: object) -> Any:
    """Pickle an object's attributes, whatever its class does about pickling."""
    return object.__new__, (type(value),), dict(vars(value)), None, None, rebuild.set_attributes


def _owner(array: NDArray[Any]) -> NDArray[Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
