"""pyarrow's tables, and those of other libraries once they are held as Arrow."""

import datetime
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from firecell_guest._results.tables.fields import Field, as_objects
from firecell_guest._results.tables.types import type_of_arrow, type_of_objects

# A few rows cut from a large table share its memory. Up to this many values are copied, so that it can be freed.
MAX_COPIED_VALUES = 100_000
MAX_SHARED_BYTES = 2**20


class ArrowSource:
    index_columns = 0

    def __init__(self, table: pa.Table, wide_integers: Sequence[int] = ()) -> None:
        """Hold a table. `wide_integers` are the places of columns that hold integers as decimals."""
        self.total_rows, self.total_columns = table.shape
        is_small = self.total_rows * self.total_columns <= MAX_COPIED_VALUES
        if is_small and table.get_total_buffer_size() > MAX_SHARED_BYTES:
            table = pa.Table.from_arrays([_own_copy(column) for column in table.columns], table.column_names)
        self._table = table
        self._wide_integers = wide_integers

    def read(self, rows: slice, columns: slice) -> list[Field]:
        return [self._field(place, rows) for place in range(self.total_columns)[columns]]

    def held_bytes(self) -> int:
        return int(self._table.get_total_buffer_size())

    def _field(self, place: int, rows: slice) -> Field:
        name = self._table.field(place).name
        values = self._table.column(place)[rows]
        if place in self._wide_integers:
            integers = [None if value is None else int(value) for value in values.to_pylist()]
            return Field([name], as_objects(integers), "integer")
        return arrow_field([name], values)


def arrow_field(levels: list[str], values: "pa.Array | pa.ChunkedArray", dtype: str | None = None) -> Field:
    if isinstance(values, pa.Array):
        values = pa.chunked_array([values])
    if pa.types.is_run_end_encoded(values.type):
        values = pa.chunked_array([pa.array(values.to_pylist(), values.type.value_type)])
    if pa.types.is_interval(values.type):
        spans = as_objects([_span(interval) for interval in values.to_pylist()])
        return Field(levels, spans, type_of_objects(spans) if values.null_count < len(values) else "duration")
    return Field(levels, values, type_of_arrow(values.type), dtype)


def _span(interval: "pa.MonthDayNano | None") -> object:
    """Convert an interval to a duration, unless it counts months, which have no fixed length."""
    if interval is None or interval.months or interval.nanoseconds % 1000 or abs(interval.days) > 10**8:
        return interval
    return datetime.timedelta(days=interval.days, microseconds=interval.nanoseconds // 1000)


def _own_copy(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.take(np.arange(len(column)))
    except pa.ArrowException:
        return column
