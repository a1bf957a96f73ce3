"""The variables that a kernel's cells have defined."""

import warnings
from typing import Annotated

from msgspec import Meta, Struct

from firecell._models.tables import Column, Count


class Variable(Struct, kw_only=True):
    """The description of a variable.

    A size in `shape` is null where only running a query would tell. The first `index_columns` are an index.
    """

    name: str
    type: str
    shape: list[Count | None] | None = None
    dtype: Annotated[str, Meta(description="The type of an array's items.")] | None = None
    columns: list[Column] | None = None
    index_columns: Count = 0


class Variables(Struct, kw_only=True):
    """A kernel's variables, in order of name. `total` also counts those past the limit."""

    variables: list[Variable]
    total: Count


def unpack_variables(reply: Variables) -> list[Variable]:
    """Return the list of variables, with a warning if it is incomplete."""
    if reply.total > len(reply.variables):
        warnings.warn(f"these are the first {len(reply.variables):,} of {reply.total:,} variables", stacklevel=3)
    return reply.variables
