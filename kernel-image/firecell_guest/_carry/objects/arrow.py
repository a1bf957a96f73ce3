"""Arrow's readers and writers of files, and the parts of a Parquet file's metadata."""

import contextlib
import importlib
import operator
import os
from collections.abc import Iterable
from typing import Any

from firecell_guest._carry.objects.files import reduce_if_closed, restore_closed_object
from firecell_guest._carry.objects.saving import (
    Reducers,
    Saving,
    parts_of,
    reduce_spent,
    refuse,
)


def _reduce_parquet_file(file: Any, saving: Saving) -> Any:
    if file.closed:
        return reduce_if_closed(file, saving)
    size = parts_of(file.reader)[0].size()
    paths = [path for path in _open_paths() if os.path.getsize(path) == size and _reads_alike(file, path)]
    return (type(file), (*paths,)) if len(paths) == 1 else refuse("an open Parquet file that cannot be opened again")


def _open_paths() -> Iterable[str]:
    """List the files that are open. Arrow does not tell which one a reader has."""
    return filter(os.path.isfile, {os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")})


def _reads_alike(file: Any, path: str) -> bool:
    with contextlib.suppress(OSError, ValueError), type(file)(path) as again:
        return bool(again.metadata.equals(file.metadata) and again.schema_arrow.equals(file.schema_arrow))
    return False


def _reduce_metadata(part: Any, method: str, count: str) -> Any:
    whole = parts_of(part)[0]
    calls = (operator.methodcaller(method, place) for place in range(getattr(whole, count)))
    return next(call for call in calls if call(whole).to_dict() == part.to_dict()), (whole,)


def _reduce_parquet_writer(writer: Any, saving: Saving) -> Any:
    return refuse("an open Parquet writer") if writer.is_open else reduce_spent(writer, saving)


def _reduce_batch_writer(writer: Any, saving: Saving) -> Any:
    """Reduce a closed writer. Only its complaint tells, so it is given a batch that fits no schema."""
    try:
        writer.write_batch(importlib.import_module("pyarrow").record_batch({"\0": [None]}))
    except ValueError as error:
        if "closed" in str(error):
            return restore_closed_object, (type(writer).__qualname__,)
    return refuse("an open Arrow writer")


REDUCERS: Reducers = {
    ("pyarrow", "ColumnChunkMetaData"): lambda part, _: _reduce_metadata(part, "column", "num_columns"),
    ("pyarrow", "ParquetFile"): _reduce_parquet_file,
    ("pyarrow", "ParquetWriter"): _reduce_parquet_writer,
    ("pyarrow", "RowGroupMetaData"): lambda part, _: _reduce_metadata(part, "row_group", "num_row_groups"),
    ("pyarrow", "Statistics"): lambda part, _: (getattr, (parts_of(part)[0], "statistics")),
    ("pyarrow", "_RecordBatchStreamWriter"): _reduce_batch_writer,
}
