"""polars' DataFrame and Series. polars is not imported here: a cell that has such a table has done that."""

import os
from typing import Any

import pyarrow as pa

from firecell_guest._results.tables.fields import Field, Shown, TableSource, as_objects
from firecell_guest._results.tables.from_arrow import MAX_COPIED_VALUES, MAX_SHARED_BYTES, ArrowSource, arrow_field
from firecell_guest._results.tables.types import type_of_objects

_MAX_COPIED_COLUMNS = 200


class PolarsSource:
    index_columns = 0

    def __init__(self, frame: Any) -> None:
        self._frame = frame.clone()
        self.total_rows, self.total_columns = frame.shape

    def read(self, rows: slice, columns: slice) -> list[Field]:
        places = range(self.total_columns)[columns]
        return [_field(self._frame.to_series(place)[rows]) for place in places]

    def held_bytes(self) -> int:
        return int(self._frame.estimated_size())

    def detach(self) -> TableSource:
        """Copy the table if it is small, since polars does not tell what a slice keeps alive."""
        is_small = self.total_rows * self.total_columns <= MAX_COPIED_VALUES
        if not (is_small and 0 < self.total_columns <= _MAX_COPIED_COLUMNS and self.held_bytes() <= MAX_SHARED_BYTES):
            return self
        fields = self.read(slice(0, self.total_rows), slice(0, self.total_columns))
        if not all(isinstance(field.values, pa.ChunkedArray) for field in fields):
            return self
        return ArrowSource(pa.table({field.name: pa.concat_arrays(field.values.chunks) for field in fields}))  # type: ignore[union-attr]


def read_polars(source: PolarsSource) -> Shown:
    rows = _asked("POLARS_FMT_MAX_ROWS", source.total_rows)
    columns = _asked("POLARS_FMT_MAX_COLS", source.total_columns)
    return Shown(source.detach(), display_rows=rows, display_columns=columns)


def _asked(variable: str, total: int) -> int | None:
    """Read one of polars' options, which it keeps in the environment. A negative one asks for all."""
    text = os.environ.get(variable, "")
    return total if text.startswith("-") else min(int(text), total) if text.isdecimal() else None


def _field(series: Any) -> Field:
    kind = str(series.dtype.base_type())
    # As Arrow, an Object would be its address.
    if kind != "Object":
        try:
            array = series.to_arrow()
        except pa.ArrowException:
            pass
        else:
            if kind == "Enum":
                array = pa.DictionaryArray.from_arrays(array.indices, array.dictionary, ordered=True)
            return arrow_field([series.name], array)
    objects = as_objects(series.to_list())
    return Field([series.name], objects, "integer" if series.dtype.is_integer() else type_of_objects(objects))
