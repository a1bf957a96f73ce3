"""DuckDB's relations. One is a query and not its result, so it has to be run, and may have no end."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from firecell_guest._results.quiet import quietly
from firecell_guest._results.tables.fields import Field, QueryRefused
from firecell_guest._results.tables.from_arrow import ArrowSource

# As many as DuckDB's own display reads.
_FIRST_ROWS = 10_000
_COUNTING_S = 2.0
_BATCH_ROWS = 2**14

# These come as Arrow in DuckDB's private encoding, or without their zone.
_TEXT_KINDS = ("bignum", "bit", "time with time zone", "varint")
# The upper half of this one would come as negative.
_READ_AS_TEXT = (*_TEXT_KINDS, "uhugeint")
_WIDE_INTEGERS = ("hugeint", "uhugeint")
_TYPES = {
    "integer": ("tinyint", "smallint", "integer", "bigint", "hugeint"),
    "float": ("float", "double"),
    "string": ("varchar", "uuid", *_TEXT_KINDS),
    "datetime": ("timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns", "timestamp with time zone"),
    "time": ("time", "time_ns"),
    "duration": ("interval",),
    "category": ("enum",),
    "binary": ("blob",),
    "list": ("list", "array", "map"),
    **{name: (name,) for name in ("boolean", "date", "decimal", "struct")},
}


class RelationSource:
    """A result too long to have been read whole. Its first rows are held; any others come from running it again."""

    index_columns = 0

    def __init__(self, relation: Any, first: pa.Table, wide_integers: list[int], first_s: float) -> None:
        self._relation = relation
        self._wide_integers = wide_integers
        self._row_bytes = first.nbytes / len(first)
        self.first = ArrowSource(first, wide_integers)
        self.total_columns = first.num_columns
        self.total_rows, self.is_counted = _count(relation, len(first), first_s)

    def read(self, rows: slice, columns: slice) -> list[Field]:
        count = rows.stop - rows.start
        with _running_again():
            window = self._relation.limit(count, offset=rows.start).to_arrow_table()
        return ArrowSource(window, self._wide_integers).read(slice(0, count), columns)

    def held_bytes(self) -> int:
        return self.first.held_bytes()

    def run_whole(self, max_bytes: int) -> ArrowSource | None:
        """Read the whole result, or return None if it is too large. Pages of separate runs may differ in order."""
        if self._row_bytes * self.total_rows <= max_bytes:
            batches = []
            with _running_again(), self._relation.to_arrow_reader(_BATCH_ROWS) as reader:
                for batch in reader:
                    batches.append(batch)
                    if (max_bytes := max_bytes - batch.nbytes) < 0:
                        break
                else:
                    return ArrowSource(pa.Table.from_batches(batches, reader.schema), self._wide_integers)
        self._row_bytes = float("inf")
        return None


def run_query(relation: Any) -> ArrowSource | RelationSource:
    names, kinds = relation.columns, [kind.id for kind in relation.types]
    if any(kind in _READ_AS_TEXT for kind in kinds):
        relation = relation.project(", ".join(map(_selected, range(len(names)), names, kinds)))
    wide_integers = [place for place, kind in enumerate(kinds) if kind in _WIDE_INTEGERS]
    started = time.monotonic()
    first = relation.limit(_FIRST_ROWS + 1).to_arrow_table()
    if len(first) <= _FIRST_ROWS:
        return ArrowSource(first, wide_integers)
    # DuckDB would show a progress bar for a count that the user never asked for.
    with quietly():
        return RelationSource(relation, first, wide_integers, time.monotonic() - started)


def pass_on_interrupt(error: BaseException) -> None:
    """Raise KeyboardInterrupt for the ordinary error that DuckDB makes of one, lest it pass for a failed read."""
    if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
        raise KeyboardInterrupt from None


@contextlib.contextmanager
def _running_again() -> Iterator[None]:
    """Turn a query's failure into a refusal. Its connection or tables may be gone, through no fault of ours."""
    try:
        yield
    except Exception as error:
        pass_on_interrupt(error)
        raise QueryRefused("query-failed", str(error)) from None


def declared_columns(relation: Any) -> list[dict[str, str]]:
    """Return the columns from the query's plan, without running it."""
    return [
        {"name": name, "type": _type_name(kind.id)} for name, kind in zip(relation.columns, relation.types, strict=True)
    ]


def _type_name(kind: str) -> str:
    return next((name for name, kinds in _TYPES.items() if kind in kinds or kind.removeprefix("u") in kinds), "object")


def _selected(place: int, name: str, kind: str) -> str:
    quoted = name.replace('"', '""')
    return f'#{place + 1}{"::VARCHAR" if kind in _READ_AS_TEXT else ""} AS "{quoted}"'


def _count(relation: Any, known: int, took_s: float) -> tuple[int, bool]:
    """Return the rows found, and whether they are all. Interrupting a count would abort the user's transaction.

    So each try is limited to the rows that the pace of the one before allows in the time that is left.
    """
    deadline = time.monotonic() + _COUNTING_S
    try:
        # So would an error in a row that the user never asked for.
        if _is_in_transaction(relation):
            return known, False
        while (limit := int(known * (deadline - time.monotonic()) / max(took_s, 1e-4))) > 2 * known:
            started = time.monotonic()
            ((found,),) = relation.limit(min(limit, 2**53)).aggregate("count(*)").fetchall()
            if found < limit:
                # Fewer than were seen: the query gives other rows each time, and this is not the count of those shown.
                return max(found, known), found >= known
            known, took_s = found, time.monotonic() - started
    except Exception as error:
        pass_on_interrupt(error)
    return known, False


def _is_in_transaction(relation: Any) -> bool:
    """Tell whether a transaction is open, without reading a row. Outside one, each statement has an id of its own."""
    first, second = (relation.limit(0).aggregate("count(*), txid_current()").fetchall() for _ in range(2))
    return bool(first == second)
