"""A whole table as a Parquet or CSV file, made piece by piece so that it is never all in memory."""

import collections
import contextlib
import functools
import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from firecell_guest._results.tables.cells import cells_of
from firecell_guest._results.tables.fields import Field, Objects, TableSource, as_objects
from firecell_guest._results.tables.from_arrow import arrow_field
from firecell_guest._results.tables.types import type_of_objects

_BATCH_BYTES = 8 * 2**20
_MAX_BATCH_ROWS = 2**17
_MIN_BATCH_ROWS = 16
_TEXT = pa.large_string()
# A spreadsheet runs text that begins so as a formula, quoted or not.
_FORMULA = r"^([\t\r\n]|\s*[=+\-@])"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _Sink(io.BytesIO):
    """A buffer that can be emptied between writes. pyarrow keeps its own count of the position."""

    def drain(self) -> bytes:
        written = self.getvalue()
        self.seek(0)
        self.truncate()
        return written


def parquet_pieces(source: TableSource) -> Iterator[bytes]:
    """Yield a Parquet file in pieces. A piece is empty where work was done and nothing is written yet."""
    heads = source.read(slice(0, 0), slice(0, source.total_columns))
    kinds = [pa.null() if isinstance(head.values, np.ndarray) else _storable(head.values.type) for head in heads]
    # One schema serves the whole file, so every Python object is seen before any is written.
    for place in [place for place, head in enumerate(heads) if isinstance(head.values, np.ndarray)]:
        for (field,) in _batches(source, slice(place, place + 1)):
            kinds[place] = _widened(kinds[place], field)
            yield b""
        kinds[place] = _storable(kinds[place])
    names = _distinct([_valid(head.name) for head in heads])
    members = [(name, kind or _TEXT) for name, kind in zip(names, kinds, strict=True)]
    schema = pa.schema(members, _pandas_metadata(names, heads))
    sink = _Sink()
    repeating = [name for name, head in zip(names, heads, strict=True) if head.type in ("string", "category")]
    with pq.ParquetWriter(sink, schema, use_dictionary=repeating) as writer:
        for fields in _batches(source, slice(0, source.total_columns)):
            columns = [_stored(field, kind) for field, kind in zip(fields, kinds, strict=True)]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))
            yield sink.drain()
    yield sink.drain()


def csv_pieces(source: TableSource) -> Iterator[bytes]:
    everything = slice(0, source.total_columns)
    names = _escape_formulas(pa.array([_valid(head.name) for head in source.read(slice(0, 0), everything)], _TEXT))
    # Without the mark, Excel reads UTF-8 as the local code page.
    yield _BYTE_ORDER_MARK + _csv_lines([names[place : place + 1] for place in range(len(names))])
    for fields in _batches(source, everything):
        yield _csv_lines([_for_csv(field) for field in fields])


def _batches(source: TableSource, columns: slice) -> Iterator[list[Field]]:
    row_bytes = max(1, source.held_bytes() // max(1, source.total_rows))
    count = max(_MIN_BATCH_ROWS, min(_BATCH_BYTES // row_bytes, _MAX_BATCH_ROWS))
    for start in range(0, source.total_rows if source.total_columns else 0, count):
        yield source.read(slice(start, start + count), columns)


@functools.lru_cache(maxsize=256)
def _storable(kind: "pa.DataType | None") -> "pa.DataType | None":
    """Return the type if Parquet has it. None stands for text, which mixed and unsupported types become."""
    try:
        if kind is not None:
            pq.write_table(pa.schema([("probe", kind)]).empty_table(), pa.BufferOutputStream())
    except pa.ArrowException:
        return None
    return kind


def _widened(kind: "pa.DataType | None", field: Field) -> "pa.DataType | None":
    objects = np.asarray(field.values)
    present = objects[~pd.isna(objects)]
    if kind is None or not len(present):
        return kind
    try:
        if not _is_of_one_type(present):
            return None
        schemas = [pa.schema([("values", one)]) for one in (kind, pa.array(present).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, RecursionError, TypeError, ValueError):
        return None


def _is_of_one_type(objects: Objects) -> bool:
    """Tell whether values have one type at every depth. Arrow quietly coerces some mixtures, as of dates or zones."""
    present = objects[~pd.isna(objects)]
    if not len(present):
        return True
    if all(isinstance(value, list | np.ndarray) for value in present):
        # One item tells the type of a typed array.
        lists = (one[:1] if isinstance(one, np.ndarray) and one.dtype != object else one for one in present)
        return _is_of_one_type(as_objects([item for one in lists for item in one]))
    if all(isinstance(value, dict) for value in present):
        members = collections.defaultdict(list)
        for value in present:
            for key, item in value.items():
                members[key].append(item)
        return all(_is_of_one_type(as_objects(items)) for items in members.values())
    name = type_of_objects(present)
    if name in ("datetime", "time", "duration"):
        return not any(getattr(value, "tzinfo", None) or _has_nanoseconds(value) for value in present)
    return name != "object"


def _has_nanoseconds(value: object) -> bool:
    return bool(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0))


def _stored(field: Field, kind: "pa.DataType | None") -> "pa.Array | pa.ChunkedArray":
    if kind is None:
        return _as_text(field.values)
    if isinstance(field.values, np.ndarray):
        return pa.array(np.where(pd.isna(field.values), None, field.values), kind)  # type: ignore[call-overload]
    if field.type == "category" and any(len(chunk.dictionary) > _MAX_BATCH_ROWS for chunk in field.values.chunks):
        # Each row group would repeat them all.
        return field.values.cast(kind.value_type).dictionary_encode().cast(kind)
    return field.values


def _as_text(values: "pa.ChunkedArray | Objects") -> pa.Array:
    cells = cells_of(values, sys.maxsize)
    return pa.array([None if cell is None else str(cell).encode(errors="replace") for cell in cells], _TEXT)


def _pandas_metadata(names: list[str], heads: list[Field]) -> dict[str, str] | None:
    """Return the metadata without which pandas would read nullable integers as floats, and round the large ones."""
    columns: list[dict[str, Any]] = [
        {
            "name": name,
            "field_name": name,
            "pandas_type": head.dtype.lower(),
            "numpy_type": head.dtype,
            "metadata": None,
        }
        for name, head in zip(names, heads, strict=True)
        if head.dtype
    ]
    return {"pandas": json.dumps({"index_columns": [], "column_indexes": [], "columns": columns})} if columns else None


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _distinct(names: list[str]) -> list[str]:
    """Number repeated names, since Parquet's readers refuse two columns of one name."""
    taken, result = set(names), dict[str, None]()
    for name in names:
        number, spelled = 1, name
        while spelled in result or (number > 1 and spelled in taken):
            spelled = f"{name}_{(number := number + 1)}"
        result[spelled] = None
    return list(result)


def _for_csv(field: Field) -> "pa.Array | pa.ChunkedArray":
    values = field.values
    if isinstance(values, np.ndarray):
        texts = _as_text(values)
        is_number = np.array([pd.api.types.is_number(value) for value in values], dtype=bool)
        return texts if field.type == "duration" else pc.if_else(is_number, texts, _escape_formulas(texts))
    if field.type == "category":
        return _for_csv(arrow_field(field.levels, values.cast(values.type.value_type)))
    if field.type in ("date", "datetime"):
        return _moments_as_text(values)
    if field.type == "string":
        return _escape_formulas(values.cast(_TEXT))
    if field.type == "float" and not pa.types.is_float16(values.type):
        return pc.if_else(pc.is_nan(values), None, values)
    if field.type in ("integer", "boolean"):
        return values
    return _escape_formulas(_as_text(values)) if field.type in ("object", "binary") else _as_text(values)


def _moments_as_text(values: pa.ChunkedArray) -> "pa.Array | pa.ChunkedArray":
    """Write dates and times with Arrow where it can, since it is far quicker.

    It cannot write every year, nor the seconds that zones' offsets had until 1972.
    """
    with contextlib.suppress(pa.ArrowException, OverflowError, ValueError):
        first = pc.min_max(values).as_py()["min"]
        if first is None or first.year > 1972 or not getattr(values.type, "tz", None):
            return values.cast(_TEXT)
    return _as_text(values)


def _escape_formulas(texts: "pa.Array | pa.ChunkedArray") -> "pa.Array | pa.ChunkedArray":
    return pc.replace_substring_regex(texts, _FORMULA, r"'\1", max_replacements=1)


def _csv_lines(columns: "list[pa.Array | pa.ChunkedArray]") -> bytes:
    if len(columns) == 1 and columns[0].null_count:
        # Readers skip an empty line.
        columns = [pc.fill_null(columns[0].cast(_TEXT), "")]
    sink = pa.BufferOutputStream()
    table = pa.Table.from_arrays(columns, [str(place) for place in range(len(columns))])
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))
    return bytes(sink.getvalue())
