"""A table made of arrays that lie along named dimensions."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from firecell_guest._results.tables.fields import Field
from firecell_guest._results.tables.from_numpy import Array, array_field
from firecell_guest._results.tables.from_pandas import pandas_field
from firecell_guest._results.tables.object_sizes import array_bytes
from firecell_guest._results.tables.types import sampled_rows


class Variable(NamedTuple):
    name: str
    dims: tuple[Hashable, ...]
    values: "Array | pd.Index[Any]"


class GridSource:
    """Variables over some dimensions, with a row for each point. Only the rows that are read are ever made."""

    def __init__(self, sizes: dict[Hashable, int], index: list[Variable], others: list[Variable]) -> None:
        self._sizes = sizes
        self._columns = index + others
        self.index_columns = len(index)
        self.total_rows, self.total_columns = math.prod(sizes.values()), len(self._columns)

    def read(self, rows: slice, columns: slice) -> list[Field]:
        numbers = np.arange(*rows.indices(self.total_rows))
        shape = [max(size, 1) for size in self._sizes.values()]
        places = dict(zip(self._sizes, np.unravel_index(numbers, shape) if shape else (), strict=True))
        fields = []
        for name, dims, values in self._columns[columns]:
            sample = sampled_rows(values.size)
            if isinstance(values, pd.Index):
                fields.append(pandas_field(name, values.take(places[dims[0]]), values[sample]))
            else:
                chosen = values[tuple(places[dim] for dim in dims)] if dims else values.repeat(len(numbers))
                fields.append(array_field(name, chosen, values.flat[sample]))
        return fields

    def held_bytes(self) -> int:
        held = [column.values for column in self._columns]
        return sum(one.nbytes if isinstance(one, pd.Index) else array_bytes(one) for one in held)
