"""A stretch of one column, and what a table from any library must offer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Objects = npt.NDArray[np.object_]


class Field(NamedTuple):
    """Some rows of one column. `values` are Python objects only where Arrow has no type that holds them exactly."""

    levels: list[str]
    values: "pa.ChunkedArray | Objects"
    type: str
    # pandas' name for the type, where the values alone do not tell it.
    dtype: str | None = None
    has_all_categories: bool = True

    @property
    def name(self) -> str:
        return ".".join(filter(None, self.levels))


class TableSource(Protocol):
    """A table as it was when displayed. The columns of its index come first."""

    total_rows: int
    total_columns: int
    index_columns: int

    def read(self, rows: slice, columns: slice) -> list[Field]:
        """Read a window, at a cost that the table's size does not affect. Both slices have a start and a stop."""

    def held_bytes(self) -> int:
        """Estimate the memory that this keeps from being freed."""


class Shown(NamedTuple):
    """A displayed table, with what its display says beside the values."""

    source: TableSource
    caption: str | None = None
    column_axis: Sequence[str | None] = ()
    notes: Sequence[str] = ()
    origin: str | None = None
    has_row_numbers: bool = False
    # How much of it the user's options ask to see.
    display_rows: int | None = None
    display_columns: int | None = None
    # For each column, if its library had already rounded it.
    decimals: Sequence[int | None] = ()
    # The rows and columns of its preview, if they are fewer than usual.
    preview_shape: tuple[int, int] | None = None
    # Whether it gets a handle.
    is_kept: bool = True


class QueryRefused(Exception):
    """A request that cannot be met. `code` is that of the problem that the client gets."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def as_objects(values: list[Any]) -> Objects:
    return np.fromiter(values, dtype=object, count=len(values))
