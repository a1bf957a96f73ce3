"""xarray's DataArray and Dataset. xarray is not imported here: a cell that has one has done that."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from firecell_guest._results.tables.cells import cells_of, clip
from firecell_guest._results.tables.fields import Shown, as_objects
from firecell_guest._results.tables.from_numpy import MAX_COPIED_BYTES
from firecell_guest._results.tables.from_pandas import PandasSource, axis_names
from firecell_guest._results.tables.grids import GridSource, Variable

_MAX_NOTES = 50
_NOTE_CHARS = 200
_MAX_ROWS = 2**53
# xarray prints a DataArray of up to this size whole.
_PRINTED_VALUES = 200
_INDEX_ADAPTERS = ("PandasIndexingAdapter", "PandasMultiIndexingAdapter")


def read_xarray(value: Any, is_dataset: bool) -> list[Shown]:
    """Return a table for each set of dimensions that no other includes, or none if any data is still to be loaded."""
    if is_dataset:
        data = {name: value.variables[name] for name in value.data_vars}
    else:
        data = {"value" if value.name is None else value.name: value.variable}
    coords = dict(value.coords.variables)
    if not all(map(_is_loaded, [*data.values(), *coords.values()])) or not (is_dataset or value.ndim):
        return []
    along = {name: one for name, one in coords.items() if one.dims}
    notes = [f"{name} = {_text(one.values)}" for name, one in coords.items() if not one.dims]
    notes += _attributes("", value.attrs)
    for name, one in [*(data.items() if is_dataset else ()), *coords.items()]:
        notes += _attributes(f"{name}.", one.attrs)
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"[firecell: {len(notes) - _MAX_NOTES:,} more attributes cut]"]
    if value.sizes:
        notes.insert(0, "Dimensions: " + ", ".join(f"{dim} ({size:,})" for dim, size in value.sizes.items()))
    is_copied = sum(one.nbytes for one in (*data.values(), *along.values())) <= MAX_COPIED_BYTES
    if not is_dataset and value.ndim == 2 and value.dtype.kind in "biuf" and along.keys() <= set(value.dims):
        tables = [_matrix(value, is_copied)]
    else:
        variables = [*data.items(), *along.items()]
        widest = _widest([one.dims for _, one in variables])
        tables = [Shown(_grid(value, dims, variables, is_copied)) for dims in widest]
    if any(table.source.total_rows > _MAX_ROWS for table in tables):
        return []
    is_printed_whole = not is_dataset and value.size <= _PRINTED_VALUES
    return [
        table._replace(
            origin="xarray",
            is_kept=is_copied,
            notes=() if place else notes,
            display_rows=table.source.total_rows if is_printed_whole else None,
        )
        for place, table in enumerate(tables)
    ]


def _is_loaded(variable: Any) -> bool:
    return bool(variable._in_memory) or type(variable._data).__name__ in _INDEX_ADAPTERS


def _matrix(array: Any, is_copied: bool) -> Shown:
    rows, columns = (_labels(array, dim) for dim in array.dims)
    frame = pd.DataFrame(array.values, rows, columns, copy=is_copied)
    caption = None if array.name is None else str(array.name)
    return Shown(PandasSource(frame), caption=caption, column_axis=axis_names(columns))


def _labels(value: Any, dim: Hashable) -> "pd.Index[Any]":
    index: pd.Index[Any] = value.get_index(dim)
    return index if index.nlevels > 1 else index.rename(dim)


def _widest(all_dims: list[tuple[Hashable, ...]]) -> list[tuple[Hashable, ...]]:
    distinct = {frozenset(dims): dims for dims in reversed(all_dims)}
    widest = [one for one in dict.fromkeys(map(frozenset, all_dims)) if not any(one < other for other in distinct)]
    return [distinct[one] for one in widest]


def _grid(value: Any, dims: tuple[Hashable, ...], variables: list[tuple[Hashable, Any]], is_copied: bool) -> GridSource:
    index = [
        Variable(str(name), (dim,), labels.get_level_values(level))
        for dim, labels in ((dim, _labels(value, dim)) for dim in dims)
        for level, name in enumerate(labels.names)
    ]
    in_index = {*dims, *(name for dim in dims for name in _labels(value, dim).names)}
    others = [
        Variable(str(name), one.dims, one.values.copy() if is_copied else one.values)
        for name, one in variables
        if set(one.dims) <= set(dims) and not (name in in_index and one is value.coords.variables.get(name))
    ]
    return GridSource({dim: value.sizes[dim] for dim in dims}, index, others)


def _attributes(prefix: str, attributes: dict[Any, Any]) -> list[str]:
    return [f"{prefix}{key}: {_text(one)}" for key, one in attributes.items()]


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    return str(clip(cells_of(as_objects([value]), _NOTE_CHARS)[0], _NOTE_CHARS))
