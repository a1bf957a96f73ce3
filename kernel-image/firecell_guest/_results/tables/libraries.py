"""Telling which library a table is from. Only its class is asked, because a proxy may work to answer anything else."""

import sys
from typing import Any

import pandas as pd
import pyarrow as pa

from firecell_guest._results.tables.fields import TableSource
from firecell_guest._results.tables.from_arrow import ArrowSource
from firecell_guest._results.tables.from_pandas import PandasSource, frame_of, visible_part
from firecell_guest._results.tables.from_polars import PolarsSource


def is_a(value: object, module: str, name: str) -> bool:
    """Test a value's class without importing it. No value can be of a class that is not loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def is_styler(value: object) -> bool:
    return is_a(value, "pandas.io.formats.style", "Styler")


def is_relation(value: object) -> bool:
    return is_a(value, "duckdb", "DuckDBPyRelation")


def source_of(value: Any) -> TableSource | None:
    """Return a source for the value, or None unless it is a table that is already in memory."""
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
        # The rows that `concat` adds, such as totals, are in no frame of the Styler's own.
        return None if value.concatenated else visible_part(value)
    if is_a(value, "polars", "DataFrame"):
        return PolarsSource(value)
    if is_a(value, "polars", "Series"):
        return PolarsSource(value.to_frame(value.name or "value"))
    return None


def snapshot_of(value: object) -> TableSource | None:
    """Return a source that later changes to the value do not reach."""
    source = source_of(value)
    return source.detach() if isinstance(source, PandasSource | PolarsSource) else source
