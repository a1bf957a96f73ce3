"""The names of column types, and the details that a client needs to restore them."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype

from firecell_guest._results.tables.cells import cells_of
from firecell_guest._results.tables.fields import Field, Objects

MAX_NAME_CHARS = 1000
_MAX_LEVELS = 16
_SAMPLED_OBJECTS = 1000
_MAX_CATEGORIES = 200
_MAX_CATEGORY_CHARS = 100

_ARROW_TYPES = {
    "integer": [pa.types.is_integer],
    "float": [pa.types.is_floating],
    "string": [pa.types.is_large_string, pa.types.is_string, pa.types.is_string_view],
    "boolean": [pa.types.is_boolean],
    "datetime": [pa.types.is_timestamp],
    "date": [pa.types.is_date],
    "time": [pa.types.is_time],
    "duration": [pa.types.is_duration, pa.types.is_interval],
    "decimal": [pa.types.is_decimal],
    "category": [pa.types.is_dictionary],
    "binary": [pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary],
    "struct": [pa.types.is_struct],
    "list": [lambda kind: pa.types.is_nested(kind) and not pa.types.is_union(kind)],
}
_OBJECT_TYPES = {
    **{name: name for name in ("boolean", "date", "datetime", "decimal", "integer", "string", "time")},
    "bytes": "binary",
    "datetime64": "datetime",
    "floating": "float",
    "mixed-integer-float": "float",
    "timedelta": "duration",
    "timedelta64": "duration",
}
_USUAL_DTYPES = ("int64", "float64", "datetime64[us]", "timedelta64[us]")


def sampled_rows(count: int) -> slice:
    """Return the rows by which a column of objects is judged."""
    return slice(None, None, 1 + count // (_SAMPLED_OBJECTS + 1))


def type_of_arrow(kind: pa.DataType) -> str:
    return next((name for name, tests in _ARROW_TYPES.items() if any(test(kind) for test in tests)), "object")


def type_of_objects(values: Objects) -> str:
    # NaT and NaN mark gaps; they say nothing of the type.
    present = values[~pd.isna(values)]
    name = _OBJECT_TYPES.get(infer_dtype(present), "object")
    is_mixed = name == "date" and any(isinstance(value, datetime.datetime) for value in present)
    return "object" if is_mixed else name


def describe(field: Field) -> dict[str, Any]:
    column: dict[str, Any] = {"name": field.name[:MAX_NAME_CHARS], "type": field.type}
    if len(field.levels) > 1:
        column["levels"] = [level[:MAX_NAME_CHARS] for level in field.levels[:_MAX_LEVELS]]
    if isinstance(field.values, np.ndarray):
        return column
    kind = field.values.type
    if (dtype := field.dtype or _dtype(kind)) and dtype not in _USUAL_DTYPES:
        column["dtype"] = dtype
    if pa.types.is_timestamp(kind) and kind.tz:
        column["timezone"] = kind.tz
    if pa.types.is_dictionary(kind) and field.has_all_categories and (categories := _categories(field.values)):
        column |= {"categories": categories, "ordered": bool(kind.ordered)}
    return column


def _dtype(kind: pa.DataType) -> str | None:
    if pa.types.is_integer(kind):
        return str(kind)
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    if pa.types.is_timestamp(kind):
        return f"datetime64[{kind.unit}]"
    return f"timedelta64[{kind.unit}]" if pa.types.is_duration(kind) else None


def _categories(values: pa.ChunkedArray) -> list[Any]:
    """Return all the categories in their order, or none if they are too many or too long."""
    if not values.chunks or any(len(chunk.dictionary) > _MAX_CATEGORIES for chunk in values.chunks):
        return []
    dictionaries = pa.chunked_array([chunk.dictionary for chunk in values.chunks])
    categories = list(dict.fromkeys(cells_of(dictionaries, _MAX_CATEGORY_CHARS)))
    is_brief = len(categories) <= _MAX_CATEGORIES and all(len(str(one)) <= _MAX_CATEGORY_CHARS for one in categories)
    return [one for one in categories if one is not None] if is_brief else []
