"""NumPy's arrays of one or two dimensions."""

import contextlib
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from firecell_guest._results.tables.fields import Field, Shown, as_objects
from firecell_guest._results.tables.from_arrow import arrow_field
from firecell_guest._results.tables.object_sizes import array_bytes
from firecell_guest._results.tables.types import sampled_rows, type_of_objects

Array = npt.NDArray[Any]

# A larger array has no handle. A copy would be slow and take the cell's memory, and to share the array or even watch
# it would make NumPy refuse to resize it.
MAX_COPIED_BYTES = 16 * 2**20

# NumPy prints little of a larger array, so the usual preview of a wide one would cost many times its display.
_PRINTED_VALUES = 1000
_WIDE_PREVIEW = (10, 10)
# The units that Arrow lacks, and those that hold their values exactly.
_UNITS = {
    "M": {"Y": "D", "M": "D", "W": "D", "D": "D", "h": "s", "m": "s"},
    "m": {"W": "s", "D": "s", "h": "s", "m": "s"},
}
_ARROW_UNITS = ("s", "ms", "us", "ns")


class ArraySource:
    index_columns = 0

    def __init__(self, array: Array) -> None:
        self._array = array
        self._names = array.dtype.names
        self.total_rows = len(array)
        self.total_columns = len(self._names) if self._names is not None else (*array.shape, 1)[1]

    def read(self, rows: slice, columns: slice) -> list[Field]:
        array = self._array if isinstance(self._array, np.ma.MaskedArray) else np.asarray(self._array)
        if self._names is not None:
            named = [(name, array[name]) for name in self._names[columns]]
        elif array.ndim == 1:
            named = [("value", array)][columns]
        else:
            named = [(str(place), array[:, place]) for place in range(self.total_columns)[columns]]
        sample = sampled_rows(self.total_rows)
        return [array_field(name, whole[rows], whole[sample]) for name, whole in named]

    def held_bytes(self) -> int:
        return array_bytes(self._array)


def read_array(array: Array, max_bytes: int) -> list[Shown]:
    # Another subclass may give its values a meaning, such as a unit, that they do not show.
    is_plain = type(array) in (np.ndarray, np.ma.MaskedArray, np.recarray, np.matrix, np.memmap)
    if not is_plain or array.ndim not in ((1,) if array.dtype.names is not None else (1, 2)):
        return []
    is_copied = array.nbytes <= MAX_COPIED_BYTES
    source = ArraySource(array.copy() if is_copied else array)
    is_kept = is_copied and source.held_bytes() <= max_bytes
    is_wide = array.size > _PRINTED_VALUES and array.ndim == 2 and source.total_columns > _WIDE_PREVIEW[1]
    return [Shown(source, origin="numpy", preview_shape=_WIDE_PREVIEW if is_wide else None, is_kept=is_kept)]


def array_field(name: str, values: Array, sample: Array) -> Field:
    """Convert some rows of a column. `sample` is spread over all of it, so that they alone do not set its type."""
    if (converted := _to_arrow(values)) is not None:
        return arrow_field([name], converted)
    objects = _to_objects(values)
    judged = np.concatenate([objects, _to_objects(sample)]) if values.dtype.kind in "OT" else objects
    return Field([name], objects, {"U": "string", "S": "binary"}.get(values.dtype.kind) or type_of_objects(judged))


def _to_arrow(values: Array) -> "pa.Array | None":
    dtype = values.dtype
    if values.ndim > 1 or dtype.kind not in "biufmM" or dtype.itemsize > 8:
        return None
    if dtype.kind in "mM":
        unit = np.datetime_data(dtype)[0]
        if unit not in _ARROW_UNITS and unit not in _UNITS[dtype.kind]:
            return None
        dtype = np.dtype(f"{dtype.kind}8[{_UNITS[dtype.kind].get(unit, unit)}]")
    data = np.ascontiguousarray(values, dtype.newbyteorder("="))
    missing = np.ma.getmaskarray(values) if isinstance(values, np.ma.MaskedArray) else None
    if dtype.kind in "mM":
        missing = np.isnat(data) if missing is None else missing | np.isnat(data)
        # Arrow's days have 32 bits, and it would wrap others around.
        if dtype == "M8[D]" and (np.abs(data.view(np.int64)[~missing]) >= 2**31 - 1).any():
            return None
    with contextlib.suppress(pa.ArrowException):
        return pa.array(data, mask=missing, from_pandas=True)
    return None


def _to_objects(values: Array) -> Array:
    data = np.asarray(values)
    if data.ndim == 1 and data.dtype.kind in "fcmM":
        # No Python type holds these exactly.
        items = [None if value != value else str(value) for value in data]
    else:
        items = values.tolist()
    if isinstance(values, np.ma.MaskedArray) and data.ndim == 1 and data.dtype.names is None:
        items = [None if hidden else item for item, hidden in zip(items, np.ma.getmaskarray(values), strict=True)]
    return as_objects(items)
