"""pandas' DataFrame and Series."""

import contextlib
import datetime
import sys
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from firecell_guest._results.tables.cells import cells_of
from firecell_guest._results.tables.fields import Field, Objects, Shown
from firecell_guest._results.tables.from_arrow import MAX_COPIED_VALUES, MAX_SHARED_BYTES, arrow_field
from firecell_guest._results.tables.object_sizes import array_bytes
from firecell_guest._results.tables.types import sampled_rows, type_of_objects

_MAX_CONVERTED_CATEGORIES = 1000
_MASKED_ARRAYS = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


class PandasSource:
    def __init__(self, frame: pd.DataFrame, hide_index: bool = False) -> None:
        self._frame = frame
        self.has_row_numbers = not hide_index and _only_counts_rows(frame.index)
        self.index_columns = 0 if hide_index or self.has_row_numbers else frame.index.nlevels
        self.total_rows = len(frame)
        self.total_columns = self.index_columns + frame.shape[1]

    def detach(self) -> "PandasSource":
        """Stop following the user's frame. pandas copies a shared column only when one side writes to it."""
        frame = self._frame = self._frame.copy(deep=False)
        if frame.size <= MAX_COPIED_VALUES and self.held_bytes() > MAX_SHARED_BYTES:
            # `copy` would leave Arrow's buffers shared, and so does a `take` that keeps the order.
            places = np.arange(len(frame))
            self._frame = frame.take(np.concatenate([places, places[:1]])).iloc[: len(frame)]
        return self

    def read(self, rows: slice, columns: slice) -> list[Field]:
        frame, shift = self._frame, self.index_columns
        fields = []
        if columns.start < shift:
            index, spread = frame.index[rows], frame.index[sampled_rows(self.total_rows)]
            for level, name in list(enumerate(_index_names(frame)))[columns]:
                fields.append(pandas_field(name, index.get_level_values(level), spread.get_level_values(level)))
        places = range(frame.shape[1])[max(0, columns.start - shift) : max(0, columns.stop - shift)]
        for place in places:
            # Making a Series of it would take longer than converting its rows.
            whole = frame._get_column_array(place)  # type: ignore[operator]
            sample = whole[sampled_rows(self.total_rows)] if whole.dtype == object else None
            fields.append(pandas_field(frame.columns[place], whole[rows], sample))
        return fields

    def held_bytes(self) -> int:
        # `memory_usage` builds a Series for each column, and misses what a slice keeps alive.
        blocks = self._frame._mgr.blocks
        index = self._frame.index
        arrays = [] if isinstance(index, pd.RangeIndex | pd.MultiIndex) else [index.array]
        return sum(map(_held_by, [*arrays, *(block.values for block in blocks)])) + (0 if arrays else index.nbytes)


def frame_of(series: "pd.Series[Any]") -> pd.DataFrame:
    return series.to_frame("value" if series.name is None else series.name)


def read_frame(frame: pd.DataFrame) -> Shown:
    rows, columns = pd.get_option("display.max_rows"), pd.get_option("display.max_columns")
    if rows and len(frame) > rows:
        rows = min(rows, pd.get_option("display.min_rows") or rows)
    source = PandasSource(frame).detach()
    return Shown(
        source,
        has_row_numbers=source.has_row_numbers,
        column_axis=axis_names(frame.columns),
        # With 0, pandas fits a terminal.
        display_rows=len(frame) if rows is None else min(rows, len(frame)) or None,
        display_columns=frame.shape[1] if columns is None else min(columns, frame.shape[1]) or None,
    )


def axis_names(labels: "pd.Index[Any]") -> list[str | None]:
    names = [None if name is None else str(name) for name in labels.names]
    return names if any(names) else []


def _only_counts_rows(index: "pd.Index[Any]") -> bool:
    """Tell whether pandas made up the index. Group keys and counted values are no RangeIndex, even from 0 to n-1."""
    if index.name is not None or index.nlevels > 1:
        return False
    if isinstance(index, pd.RangeIndex):
        return range(index.start, index.stop, index.step) == range(len(index))
    return len(index) == 0


def _index_names(frame: pd.DataFrame) -> list[object]:
    taken = set(map(str, frame.columns))
    names: list[object] = []
    for level, name in enumerate(frame.index.names):
        if name is None:
            name = "index" if frame.index.nlevels == 1 else f"level_{level}"
        while str(name) in taken:
            name = f"{name}_index"
        taken.add(str(name))
        names.append(name)
    return names


def pandas_field(label: object, values: Any, sample: Any) -> Field:
    """Convert some rows of a column. `sample` is spread over all of it, so that they alone do not set its type."""
    levels = [str(level) for level in (label if isinstance(label, tuple) else [label])]
    array = values.array if isinstance(values, pd.Index) else values
    if isinstance(array, pd.Categorical):
        has_all = len(array.categories) <= _MAX_CONVERTED_CATEGORIES
        return arrow_field(levels, _to_dictionary(array))._replace(has_all_categories=has_all)
    if (converted := _to_arrow(array)) is not None:
        is_nullable = isinstance(array, _MASKED_ARRAYS) or getattr(array.dtype, "name", "") == "string"
        return arrow_field(levels, converted, array.dtype.name if is_nullable else None)
    objects = _to_objects(array)
    judged = objects if sample is None else np.concatenate([objects, _to_objects(sample)])
    return Field(levels, objects, type_of_objects(judged))


def _to_objects(values: Any) -> Objects:
    return np.asarray(values, dtype=object)


def _to_arrow(array: Any) -> "pa.Array | pa.ChunkedArray | None":
    """Convert an array, or return None where Arrow would have to guess at a type, or has none."""
    dtype = array.dtype
    with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
        if isinstance(dtype, np.dtype):
            return pa.array(np.asarray(array), from_pandas=True) if dtype.kind in "biufmM" else None
        if isinstance(dtype, pd.DatetimeTZDtype):
            instants = pa.array(array.tz_convert(None).to_numpy(), from_pandas=True)
            return instants.view(pa.timestamp(dtype.unit, _zone_name(dtype.tz)))
        if isinstance(array, pd.arrays.ArrowExtensionArray | pd.arrays.StringArray) or type(array) in _MASKED_ARRAYS:
            return array.__arrow_array__(pa.string() if isinstance(array, pd.arrays.StringArray) else None)
        if dtype.kind in "biufmM":
            return pa.array(np.asarray(array), from_pandas=True)
    return None


def _to_dictionary(array: "pd.Categorical[Any]") -> pa.DictionaryArray:
    """Convert a categorical. Objects that Arrow has no type for, such as `pd.cut`'s intervals, become text."""
    codes, categories = array.codes.astype(np.int32), array.categories.array
    missing = codes < 0
    if len(categories) > _MAX_CONVERTED_CATEGORIES:
        used, places = np.unique(np.maximum(codes, 0), return_inverse=True)
        codes, categories = places.astype(np.int32), categories.take(used)
    if (names := _to_arrow(categories)) is None:
        texts = cells_of(_to_objects(categories), sys.maxsize)
        names = pa.array([str(text).encode(errors="replace") for text in texts], pa.string())
    if isinstance(names, pa.ChunkedArray):
        names = names.chunk(0) if names.num_chunks == 1 else names.combine_chunks()
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=missing), names, ordered=bool(array.ordered))


def _zone_name(zone: datetime.tzinfo) -> str:
    """Return an IANA name or a fixed offset, which mean the same on any machine."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is None or offset.seconds % 60:
        raise ValueError("the zone has no name")
    return str(datetime.timezone(offset)).removeprefix("UTC") or "UTC"


def _held_by(array: Any) -> int:
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return int(array.__arrow_array__().get_total_buffer_size())
    values = getattr(array, "_ndarray", getattr(array, "_data", array))
    if not isinstance(values, np.ndarray):
        return int(array.nbytes)
    return max(array_bytes(values), int(array.nbytes))
