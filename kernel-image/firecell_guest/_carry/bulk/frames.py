"""Pickling the tables of pandas, Arrow and Polars from their own memory."""

import importlib.util
import pickle
from typing import Any

import numpy as np

from firecell_guest._carry import rebuild as plain_rebuild
from firecell_guest._carry.bulk import rebuild
from firecell_guest._carry.records import LARGE_BYTES, RecordWriter

_COPIED_BYTES = 2**20
# Those that Arrow holds just as Polars does, and gives back unchanged.
_POLARS_TYPES = {
    *(f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)),
    *("Float32", "Float64", "Boolean", "String", "Binary", "Date", "Datetime", "Duration", "Time"),
}


class BufferReducer:
    """A reducer of Arrow's buffers, which writes once the memory that several columns share."""

    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer
        self._written: dict[tuple[int, int], Any] = {}

    def reduce(self, buffer: Any) -> Any:
        if buffer.size < LARGE_BYTES or not buffer.is_cpu:
            return NotImplemented
        if (first := self._written.setdefault((buffer.address, buffer.size), buffer)) is not buffer:
            return rebuild.same, (first,)
        number = self._writer.write_bulk(buffer.size, [np.frombuffer(buffer, np.uint8).data])
        return rebuild.arrow_buffer, (number, buffer.is_mutable)


def reduce_references(references: Any) -> Any:
    """Reduce pandas' record of who shares some values. Without it, a write to one frame would change two."""
    return type(references), ()


def reduce_block(block: Any) -> Any:
    """Reduce a block as it is. With protocol 5, pandas would copy strided values."""
    reduced = block.__reduce__()
    return (rebuild.shared_block, (*reduced, block.refs)) if block.refs.has_reference() else reduced


def reduce_series_manager(manager: Any) -> Any:
    """Reduce a series to its block. pandas would pickle the bare values."""
    return type(manager), (manager.blocks[0], manager.axes[0])


def reduce_index(index: Any) -> Any:
    if (references := vars(index).get("_references")) is None or not references.has_reference():
        return NotImplemented
    return rebuild.shared_index, (*index.__reduce__()[:2], references)


def reduce_arrow_column(column: Any) -> Any:
    """Pickle a column as it is. pandas would copy it, which pays only for a small slice of something larger."""
    chunks = vars(column).get("_pa_array")
    if chunks is None or not chunks.num_chunks:
        return NotImplemented
    if (size := chunks.nbytes) < _COPIED_BYTES and chunks.get_total_buffer_size() > 1.25 * size:
        return NotImplemented
    return reduce_to_attributes(column)


def reduce_to_attributes(value: object) -> Any:
    """Pickle an object's attributes, whatever its class does about pickling."""
    return object.__new__, (type(value),), dict(vars(value)), None, None, plain_rebuild.set_attributes


def reduce_polars_frame(frame: Any) -> Any:
    if type(frame).__module__.partition(".")[0] != "polars" or frame.estimated_size() < _COPIED_BYTES:
        return NotImplemented
    return type(frame), (frame.get_columns(),)


def reduce_polars_series(writer: RecordWriter, series: Any) -> Any:
    """Reduce a series to Arrow's arrays over the same memory, or else to pieces. Polars would serialize it whole."""
    polars = importlib.import_module("polars")
    if type(series) is not polars.Series or (size := series.estimated_size()) < LARGE_BYTES:
        return NotImplemented
    if type(series.dtype).__name__ in _POLARS_TYPES and importlib.util.find_spec("pyarrow"):
        chunks = [chunk.to_arrow(compat_level=polars.CompatLevel.newest()) for chunk in series.get_chunks()]
    else:
        step = max(1, len(series) * _COPIED_BYTES // size)
        pieces = (pickle.dumps(series.slice(start, step)) for start in range(0, len(series), step))
        chunks = [writer.write_bulk(len(piece), [piece]) for piece in pieces]
    return rebuild.polars_series, (series.name, chunks, series.flags)
