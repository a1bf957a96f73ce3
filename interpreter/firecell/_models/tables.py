"""Tables as data."""

import datetime
import decimal
import warnings
from typing import TYPE_CHECKING, Any

from msgspec import Struct

if TYPE_CHECKING:
    import pandas as pd

Value = None | bool | int | float | str


class Column(Struct, kw_only=True, omit_defaults=True):
    """`type` is string, integer, float, boolean, datetime, date, time, duration, decimal, category or object."""

    name: str
    type: str
    timezone: str | None = None
    levels: list[str] | None = None


class Table(Struct, kw_only=True):
    """The first rows and columns of a table. The first `index_columns` columns were its index."""

    columns: list[Column]
    rows: list[list[Value]]
    total_rows: int
    total_columns: int
    index_columns: int
    truncated: bool

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("a row's length differs from the number of columns")

    def to_pandas(self) -> "pd.DataFrame":
        """The rows that are here, with their types. Warns if they are not the whole table."""
        import pandas as pd

        if self.truncated:
            shown = f"{len(self.rows):,} x {len(self.columns):,}"
            warnings.warn(
                f"this is a {shown} preview of a {self.total_rows:,} x {self.total_columns:,} table", stacklevel=2
            )
        frame = pd.DataFrame(
            {place: _restore(column, [row[place] for row in self.rows]) for place, column in enumerate(self.columns)},
            index=pd.RangeIndex(len(self.rows)),
        )
        return frame.set_axis([column.name for column in self.columns], axis="columns")


_PARSERS: dict[str, Any] = {
    "date": datetime.date.fromisoformat,
    "decimal": decimal.Decimal,
    "float": float,
    "integer": int,
    "time": datetime.time.fromisoformat,
}


def _restore(column: Column, values: list[Any]) -> "pd.Series[Any]":
    import pandas as pd

    if parse := _PARSERS.get(column.type):
        values = [None if value is None else parse(value) for value in values]
    match column.type:
        case "datetime" if column.timezone:
            return pd.Series(pd.to_datetime(values, format="ISO8601", utc=True).tz_convert(column.timezone))
        case "datetime":
            return pd.Series([pd.Timestamp(value) for value in values])
        case "duration":
            return pd.Series(pd.to_timedelta(values))
        case "integer" | "boolean" if None in values:
            return pd.Series(pd.array(values))
        case "float" | "category" | "object":
            return pd.Series(values, dtype=column.type)
    return pd.Series(values)
