"""The choice of a reducer for each kind of large value."""

import functools
from collections.abc import Callable
from typing import Any

from firecell_guest._carry.bulk import arrays, frames
from firecell_guest._carry.bulk.sequences import PIECE_LENGTH, LongList, LongText, is_mostly_scalars
from firecell_guest._carry.records import RecordWriter

_Reducer = Callable[[Any], Any]


class BulkReducers:
    """The reducers of one pickler."""

    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer
        self._stand_ins: dict[int, object] = {}
        # By the package and the name of a class or a base.
        self._by_name: dict[tuple[str, str], _Reducer] = {
            ("pandas", "ArrowExtensionArray"): frames.reduce_arrow_column,
            ("pandas", "Block"): frames.reduce_block,
            ("pandas", "BlockValuesRefs"): frames.reduce_references,
            ("pandas", "Index"): frames.reduce_index,
            ("pandas", "SingleBlockManager"): frames.reduce_series_manager,
            ("polars", "DataFrame"): frames.reduce_polars_frame,
            ("polars", "Series"): functools.partial(frames.reduce_polars_series, writer),
            ("pyarrow", "Buffer"): frames.BufferReducer(writer).reduce,
        }

    def for_class(self, kind: type) -> _Reducer | None:
        if arrays.is_reducible(kind):
            return functools.partial(arrays.reduce_array, self._writer)
        keys = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
        return next(filter(None, map(self._by_name.get, keys)), None)

    def persistent_id(self, value: Any) -> object:
        """Return a stand-in for a long string or list. A pickler has no other hook for those types."""
        if ((kind := type(value)) is not str and kind is not list) or len(value) <= PIECE_LENGTH:
            return None
        if id(value) not in self._stand_ins:
            if kind is str:
                self._stand_ins[id(value)] = LongText(self._writer, value)
            elif is_mostly_scalars(value):
                self._stand_ins[id(value)] = LongList(self._writer, len(value), lambda start, end: value[start:end])
        return self._stand_ins.get(id(value))
