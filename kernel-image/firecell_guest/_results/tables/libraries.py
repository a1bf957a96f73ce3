"""Telling which library a table is from. Only its class is asked, because a proxy may work to answer anything else."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from firecell_guest._results.tables.fields import Shown, TableSource
from firecell_guest._results.tables.from_arrow import ArrowSource
from firecell_guest._results.tables.from_numpy import read_array
from firecell_guest._results.tables.from_pandas import PandasSource, frame_of, read_frame
from firecell_guest._results.tables.from_polars import PolarsSource, read_polars
from firecell_guest._results.tables.from_statsmodels import read_simple_table, read_summary, read_summary2
from firecell_guest._results.tables.from_styler import read_styler, visible_part
from firecell_guest._results.tables.from_xarray import read_xarray
from firecell_guest._results.tables.handles import HANDLES

_READERS: list[tuple[str, str, Callable[[Any], list[Shown]]]] = [
    ("xarray", "DataArray", functools.partial(read_xarray, is_dataset=False)),
    ("xarray", "Dataset", functools.partial(read_xarray, is_dataset=True)),
    ("statsmodels.iolib.table", "SimpleTable", read_simple_table),
    ("statsmodels.iolib.summary", "Summary", read_summary),
    ("statsmodels.iolib.summary2", "Summary", read_summary2),
]


def is_a(value: object, module: str, name: str) -> bool:
    """Test a value's class without importing it. No value can be of a class that is not loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def is_styler(value: object) -> bool:
    return is_a(value, "pandas.io.formats.style", "Styler")


def is_relation(value: object) -> bool:
    return is_a(value, "duckdb", "DuckDBPyRelation")


def source_of(value: Any) -> TableSource | None:
    """Return a source for the value, or None unless it is a data frame that is already in memory."""
    kind = type(value)
    if issubclass(kind, pd.DataFrame):
        return PandasSource(value)
    if issubclass(kind, pd.Series):
        return PandasSource(frame_of(value))
    if issubclass(kind, pa.Table):
        # A new object over the same memory, so that the end of the user's can be noticed.
        return ArrowSource(value.slice(0))
    if issubclass(kind, pa.RecordBatch):
        return ArrowSource(pa.Table.from_batches([value]))
    if is_styler(value):
        return None if value.concatenated else visible_part(value)
    if is_a(value, "polars", "DataFrame"):
        return PolarsSource(value)
    if is_a(value, "polars", "Series"):
        return PolarsSource(value.to_frame(value.name or "value"))
    return None


def tables_in(value: Any, drawn: str) -> list[Shown]:
    """Return the tables that a value is, as they are now. `drawn` is the HTML that was made of it, if any."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return read_array(value, HANDLES.budget_bytes)
    if issubclass(kind, pd.DataFrame | pd.Series):
        return [read_frame(frame_of(value) if issubclass(kind, pd.Series) else value)]
    if is_styler(value):
        return read_styler(value, drawn)
    if source := source_of(value):
        return [read_polars(source) if isinstance(source, PolarsSource) else Shown(source)]
    return next((read(value) for module, name, read in _READERS if is_a(value, module, name)), [])
