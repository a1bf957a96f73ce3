"""Descriptions of the user's variables, made without running their code or any query."""

import array
import collections
import contextlib
import types
from typing import Any

import numpy as np
import pyarrow as pa

from firecell_guest._results.tables.from_duckdb import declared_columns
from firecell_guest._results.tables.libraries import is_a, is_relation, source_of
from firecell_guest._results.tables.types import describe

_MAX_VARIABLES = 2000
_MAX_COLUMNS = 200
_MAX_COLUMNS_IN_ALL = 10_000
_MAX_NAME_CHARS = 200
_SIZED = (str, bytes, bytearray, list, tuple, dict, set, frozenset, range, collections.deque, array.array)
_ARRAYS = (
    ("pandas", "Index"),
    ("pandas", "Categorical"),
    ("scipy.sparse", "sparray"),
    ("scipy.sparse", "spmatrix"),
)


def list_variables(namespace: dict[Any, object], hidden: dict[str, object]) -> dict[str, Any]:
    """Describe the variables in a namespace. `hidden` has what IPython put there itself."""
    values = {
        name: value
        for name, value in list(namespace.items())
        if type(name) is str and not name.startswith("_") and not issubclass(type(value), types.ModuleType)
        if not (name in hidden and hidden[name] is value)
    }
    variables = []
    room = _MAX_COLUMNS_IN_ALL
    for name in sorted(values)[:_MAX_VARIABLES]:
        variable: dict[str, Any] = {"name": name[:_MAX_NAME_CHARS], "type": _type_name(type(values[name]))}
        # One that cannot be described, such as a query on a closed connection, is still listed.
        with contextlib.suppress(Exception):
            variable |= _details(values[name], min(room, _MAX_COLUMNS))
        room -= len(variable.get("columns", ()))
        variables.append(variable)
    return {"variables": variables, "total": len(values)}


def _type_name(kind: type) -> str:
    """Return a type's name. It is asked of `type` itself, since a metaclass can compute it."""
    package = str(vars(type)["__module__"].__get__(kind)).partition(".")[0].lstrip("_")
    name = vars(type)["__name__"].__get__(kind)
    return str(name if package in ("builtins", "main__") else f"{package}.{name}")[:_MAX_NAME_CHARS]


def _details(value: Any, max_columns: int) -> dict[str, Any]:
    kind = type(value)
    if sized := next((base for base in _SIZED if issubclass(kind, base)), None):
        return {"shape": [sized.__len__(value)]}
    if issubclass(kind, np.ndarray):
        plain = np.asarray(value)
        return {"shape": plain.shape, "dtype": str(plain.dtype)[:_MAX_NAME_CHARS]}
    if issubclass(kind, pa.Array | pa.ChunkedArray):
        return {"shape": [len(value)], "dtype": str(value.type)[:_MAX_NAME_CHARS]}
    if any(is_a(value, module, name) for module, name in _ARRAYS):
        return {"shape": value.shape, "dtype": str(value.dtype)[:_MAX_NAME_CHARS]}
    if is_relation(value):
        columns = declared_columns(value)
        return {"shape": [None, len(columns)], "columns": [_brief(column) for column in columns[:max_columns]]}
    if is_a(value, "polars", "LazyFrame"):
        # Even its schema may take reading files, or calling the user's functions.
        return {"shape": [None, None]}
    if source := source_of(value):
        fields = source.read(slice(0, 0), slice(0, max_columns))
        shape = getattr(value, "shape", (source.total_rows, source.total_columns - source.index_columns))
        columns = [_brief(describe(field)) for field in fields]
        return {"shape": shape, "columns": columns, "index_columns": min(source.index_columns, len(columns))}
    return {}


def _brief(column: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {key: column[key] for key in ("type", "dtype", "timezone") if key in column}
    return {"name": column["name"][:_MAX_NAME_CHARS], **kept}
