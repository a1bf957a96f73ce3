"""Tables as data, and the requests for more of one."""

import re
import warnings
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from firecell._errors import TableNotFound

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_PAGE_ROWS = 1000

Value = None | bool | int | float | str
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
FileFormat = Literal["parquet", "csv"]

_HANDLE = r"^[0-9a-z]{1,64}$"


class Column(Struct, kw_only=True, omit_defaults=True):
    """A column of a table. `dtype` is pandas' name for its type, where that is not the usual one.

    `type` is string, integer, float, boolean, datetime, date, time, duration, decimal, category, binary, list, struct
    or object.
    """

    name: str
    type: str
    timezone: str | None = None
    levels: list[str] | None = None
    dtype: str | None = None
    categories: list[Value] | None = None
    ordered: bool = False
    decimals: Annotated[int, Meta(ge=0, le=20, description="Its library had rounded it to so many places.")] | None = (
        None
    )


class Table(Struct, kw_only=True):
    """A table's first rows and columns, or with `offset` a page of it. The first `index_columns` were its index.

    `cut_values` counts the values that were too long, and end in an ellipsis. `handle` serves to fetch the rest.
    `last_rows` end the table, and repeat none of `rows`. `origin` is numpy, xarray or statsmodels, or null for a data
    frame. A value that is several tables has the others in `related`.
    """

    columns: list[Column]
    rows: list[list[Value]]
    total_rows: Count
    total_columns: Count
    index_columns: Count
    truncated: bool
    cut_values: Count = 0
    total_is_lower_bound: Annotated[bool, Meta(description="A query was too slow to count all its rows.")] = False
    handle: Annotated[str, Meta(pattern=_HANDLE)] | None = None
    offset: Count | None = None
    last_rows: list[list[Value]] = []
    display_rows: Annotated[Count, Meta(description="How many rows its library's options ask to see.")] | None = None
    display_columns: Annotated[Count, Meta(description="How many columns they ask to see.")] | None = None
    column_axis: Annotated[list[str | None], Meta(description="What each level of the columns' names stands for.")] = []
    caption: str | None = None
    notes: list[str] = []
    origin: str | None = None
    related: "list[Table]" = []
    has_row_numbers: Annotated[bool, Meta(description="Its index counts from 0, and is not a column.")] = False

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in (*self.rows, *self.last_rows)):
            raise ValueError("a row's length differs from the number of columns")
        if self.last_rows and len(self.rows) + len(self.last_rows) > self.total_rows:
            raise ValueError("the last rows overlap the first")
        if any(table.related for table in self.related):
            raise ValueError("a related table has related tables")

    def to_pandas(self) -> "pd.DataFrame":
        """Return these rows as a typed DataFrame. Warn if they are only a preview, or if values were cut."""
        from firecell._models.dataframes import restore_frame

        if self.truncated and self.offset is None:
            shown = f"{len(self.rows):,} x {len(self.columns):,}"
            whole = f"{self.total_rows:,} x {self.total_columns:,}"
            warnings.warn(f"this is a {shown} preview of a {whole} table; `box.tables` has it whole", stacklevel=2)
        elif self.cut_values:
            warnings.warn(f"{self.cut_values:,} values in this page are cut; a download has them whole", stacklevel=2)
        return restore_frame(self)


class PageQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    offset: Annotated[int, Meta(ge=0, le=2**53, description="The first row, counted from 0.")] = 0
    limit: Annotated[int, Meta(ge=1, le=10_000, description="The most rows to give.")] = DEFAULT_PAGE_ROWS
    column_offset: Annotated[int, Meta(ge=0, le=2**53, description="The first column, counted from 0.")] = 0


class DownloadQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    format: FileFormat = "parquet"


def without_handles(table: Table) -> Table:
    return replace(table, handle=None, related=[replace(one, handle=None) for one in table.related])


def checked_handle(handle: str) -> str:
    if not re.fullmatch(_HANDLE, handle):
        raise TableNotFound(f"{handle[:100]!r} is not a table's handle")
    return handle
