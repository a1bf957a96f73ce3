"""A bounded, typed preview of a pandas DataFrame or Series."""

import contextlib
import datetime
import warnings
from typing import Any

import pandas as pd
from IPython.core.formatters import DisplayFormatter
from pandas.api.types import infer_dtype

from firecell_guest._results.values import Value, to_json
from firecell_guest._wire import TABLE_MIME

MAX_ROWS = 100
MAX_COLUMNS = 100
MAX_CELL_CHARS = 1000

_TYPES = {
    "boolean": "boolean",
    "categorical": "category",
    "date": "date",
    "datetime": "datetime",
    "datetime64": "datetime",
    "decimal": "decimal",
    "floating": "float",
    "integer": "integer",
    "mixed-integer-float": "float",
    "string": "string",
    "time": "time",
    "timedelta": "duration",
    "timedelta64": "duration",
}


class TableFormatter(DisplayFormatter):
    def format(self, obj: object, include: Any = None, exclude: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        bundle, metadata = super().format(obj, include, exclude)  # type: ignore[no-untyped-call]
        if bundle and isinstance(obj, pd.DataFrame | pd.Series):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                bundle[TABLE_MIME] = read_table(obj)
        return bundle, metadata


def read_table(table: "pd.DataFrame | pd.Series[Any]") -> dict[str, Any]:
    if isinstance(table, pd.Series):
        preview = table.iloc[:MAX_ROWS].to_frame("value" if table.name is None else table.name)
        total_columns = 1
    else:
        preview = table.iloc[:MAX_ROWS, :MAX_COLUMNS]
        total_columns = table.shape[1]
    index = [] if _only_counts_rows(table.index) else _index_columns(preview.index, set(map(str, preview.columns)))
    columns = index + [(label, preview.iloc[:, position]) for position, label in enumerate(preview.columns)]
    cells = [[to_json(value) for value in values.array] for _, values in columns]
    clipped = [[_clip(value) for value in column] for column in cells]
    return {
        "columns": [_describe(label, values) for label, values in columns],
        "rows": [[column[row] for column in clipped] for row in range(len(preview))],
        "total_rows": len(table),
        "total_columns": len(index) + total_columns,
        "index_columns": len(index),
        "truncated": preview.shape != (len(table), total_columns) or clipped != cells,
    }


def _only_counts_rows(index: "pd.Index[Any]") -> bool:
    if index.name is not None or index.nlevels > 1:
        return False
    return len(index) == 0 or (index.dtype.kind in "iu" and index[0] == 0 and index.equals(pd.RangeIndex(len(index))))


def _index_columns(index: "pd.Index[Any]", taken: set[str]) -> "list[tuple[object, pd.Series[Any]]]":
    columns: list[tuple[object, pd.Series[Any]]] = []
    for level, name in enumerate(index.names):
        fallback = "index" if index.nlevels == 1 else f"level_{level}"
        label = fallback if name is None else name
        while str(label) in taken:
            label = f"{label}_index"
        taken.add(str(label))
        columns.append((label, index.get_level_values(level).to_series()))
    return columns


def _describe(label: object, values: "pd.Series[Any]") -> dict[str, Any]:
    levels = [str(level)[:MAX_CELL_CHARS] for level in (label if isinstance(label, tuple) else [label])]
    # NaT and NaN mark gaps in a column of objects; they say nothing of its type.
    present = values.dropna() if values.dtype == object else values
    kind = _TYPES.get(infer_dtype(present), "object")
    if kind == "date" and any(isinstance(value, datetime.datetime) for value in present):
        kind = "object"
    column: dict[str, Any] = {"name": ".".join(filter(None, levels)), "type": kind}
    if len(levels) > 1:
        column["levels"] = levels
    if isinstance(values.dtype, pd.DatetimeTZDtype) and (zone := _zone_name(values.dtype.tz)):
        column["timezone"] = zone
    return column


def _zone_name(zone: datetime.tzinfo) -> str | None:
    """An IANA name or a fixed offset, which mean the same on any machine."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    offset = zone.utcoffset(None)
    return None if offset is None else str(datetime.timezone(offset)).removeprefix("UTC") or "UTC"


def _clip(value: Value) -> Value:
    if isinstance(value, str) and len(value) > MAX_CELL_CHARS:
        return value[: MAX_CELL_CHARS - 1] + "…"
    return value
