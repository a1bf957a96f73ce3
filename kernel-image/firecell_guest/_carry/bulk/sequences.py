"""Pickling long strings and lists in pieces. A pickler would copy the one, and note each item of the other."""

import marshal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from firecell_guest._carry.bulk import rebuild
from firecell_guest._carry.records import RecordWriter

# In characters or items.
PIECE_LENGTH = 2**16

_NUMBERS = frozenset({int, float, bool, complex, type(None)})
_STRINGS = frozenset({str, bytes})
_SAMPLE_LENGTH = 64
# These bound the size of a run. `marshal` takes some 100 bytes for each item, which a full sandbox may lack.
_RUN_LENGTH, _LONGEST_IN_RUN = 2**12, 128
# What `_run_of` counts for an item that only its list holds.
_SOLE_REFERENCES = next(map(sys.getrefcount, (_sample := [str(object())])[:]))


class LongText:
    def __init__(self, writer: RecordWriter, text: str) -> None:
        self._writer, self._text = writer, text

    def __reduce__(self) -> Any:
        text = self._text
        width = 1 if text.isascii() else max(map(_width_of, self._pieces()))
        pieces = (_encode(piece, width) for piece in self._pieces())
        return rebuild.text, (self._writer.write_bulk(len(text) * width, pieces), width)

    def _pieces(self) -> Iterator[str]:
        return (self._text[start : start + PIECE_LENGTH] for start in range(0, len(self._text), PIECE_LENGTH))


class LongList:
    """A sequence, of which `take` returns the items between two places."""

    def __init__(self, writer: RecordWriter, length: int, take: Callable[[int, int], list[object]]) -> None:
        self._writer, self._length, self._take = writer, length, take

    def __reduce__(self) -> Any:
        return rebuild.Items, (), None, self._runs_and_other_items()

    def _runs_and_other_items(self) -> Iterator[object]:
        for start in range(0, self._length, _RUN_LENGTH):
            run = _run_of(items := self._take(start, start + _RUN_LENGTH))
            try:
                data = marshal.dumps(run)
            except ValueError:
                # It can write every kind of item in a run, and says this when it is refused memory.
                raise MemoryError from None
            yield rebuild.Run(self._writer.write_bulk(len(data), [data]))
            if run is not items:
                yield from (item for item, kept in zip(items, run, strict=True) if kept is ...)


def is_mostly_scalars(items: list[object]) -> bool:
    sample = items[:: len(items) // _SAMPLE_LENGTH]
    return 2 * sum(kept is ... for kept in _run_of(sample)) < len(sample)


def _run_of(items: list[object]) -> list[Any]:
    """Put an ellipsis for each item whose identity matters: all but numbers and strings that nothing else holds."""
    if _NUMBERS.issuperset(kinds := list(map(type, items))):
        return items
    counts = list(map(sys.getrefcount, items))
    return [
        item
        if (kind in _STRINGS and count <= _SOLE_REFERENCES and len(item) <= _LONGEST_IN_RUN) or kind in _NUMBERS  # type: ignore[arg-type]
        else ...
        for item, kind, count in zip(items, kinds, counts, strict=True)
    ]


def _width_of(piece: str) -> int:
    """Return the bytes that Python uses for each character of a string: 1, 2 or 4."""
    return (sys.getsizeof(piece * 3) - sys.getsizeof(piece * 2)) // len(piece)


def _encode(piece: str, width: int) -> bytes:
    if width == 1:
        return piece.encode("latin-1")
    return np.frombuffer(piece.encode("utf-32-le", "surrogatepass"), "<u4").astype(f"u{width}").tobytes()
