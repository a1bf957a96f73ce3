"""The first and the latest output of a command, and its readers' cursors in it. There is no I/O here.

A full log makes the process wait for a reader, but only on that reader's credit, which it earns by reading. So one
that keeps up gets everything, and one that is slow or dead soon holds nothing back.
"""

import bisect
from dataclasses import dataclass

KEPT_BYTES = 2 * 2**20
BATCH_BYTES = 2**18
FULL_CREDIT_S = 3.0

_BYTES_PER_CREDIT_S = 2**19
_PIECE_BYTES = 2**16
_PIECES_IN_A_BATCH = 256
# What a piece costs beside its bytes, so that tiny writes to two streams in turn are bounded too.
_OVERHEAD_BYTES = 192


@dataclass(eq=False)
class ReaderCursor:
    """The offset that a reader needs next. One that is away is expected: its stream broke, or is not open yet."""

    offset: int
    credit_s: float = FULL_CREDIT_S
    is_away: bool = False


@dataclass(slots=True)
class _Piece:
    offset: int
    mark: bytes
    data: bytearray

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


class CommandLog:
    def __init__(self, kept_bytes: int = KEPT_BYTES) -> None:
        self.size = 0
        self.cost = 0
        self.cursors: list[ReaderCursor] = []
        self._kept_bytes = kept_bytes
        self._pieces: list[_Piece] = []
        # The start outlasts what follows it, for a reader that comes late. It is not part of `cost`.
        self._head: list[_Piece] = []
        self.head_cost = 0

    @property
    def is_full(self) -> bool:
        return self.cost > self._kept_bytes

    @property
    def is_waiting(self) -> bool:
        """Whether a reader is holding the log up or is expected back. The owner then calls `charge` as time passes."""
        return self.is_full or any(cursor.is_away for cursor in self.cursors)

    def add(self, mark: bytes, data: bytes) -> None:
        if self._pieces and (last := self._pieces[-1]).mark == mark and len(last.data) + len(data) <= _PIECE_BYTES:
            last.data += data
        else:
            self._pieces.append(_Piece(self.size, mark, bytearray(data)))
            self.cost += _OVERHEAD_BYTES
        self.size += len(data)
        self.cost += len(data)
        self._trim()

    def batch(self, offset: int) -> tuple[int, list[bytes]]:
        """Return the offset of the oldest kept output from `offset` on, and its parts, each led by its mark."""
        kept = self._head if self._head and offset < self._head[-1].end else self._pieces
        first = bisect.bisect_right(kept, offset, key=lambda piece: piece.end)
        pieces = kept[first : first + _PIECES_IN_A_BATCH]
        start = max(offset, pieces[0].offset if pieces else self.size)
        wanted = (piece for piece in pieces if piece.offset < start + BATCH_BYTES)
        return start, [piece.mark + piece.data[max(0, start - piece.offset) :] for piece in wanted]

    def join(self, offset: int) -> ReaderCursor:
        """Add a reader. One that was expected replaces its earlier cursor."""
        expected = (cursor for cursor in self.cursors if cursor.is_away and cursor.offset <= offset <= self.size)
        if earlier := next(expected, None):
            self.cursors.remove(earlier)
        self.cursors.append(cursor := ReaderCursor(offset))
        self._trim()
        return cursor

    def advance(self, cursor: ReaderCursor, offset: int, read_bytes: int) -> None:
        cursor.offset = offset
        cursor.credit_s = min(FULL_CREDIT_S, max(0.0, cursor.credit_s) + read_bytes / _BYTES_PER_CREDIT_S)
        self._trim()

    def leave(self, cursor: ReaderCursor, may_return: bool) -> None:
        cursor.is_away = True
        if not may_return:
            self.cursors.remove(cursor)
            self._trim()

    def charge(self, waited_s: float) -> None:
        """Take waiting time from the credit of the readers that caused it."""
        for cursor in self.cursors:
            if cursor.is_away or (self.is_full and cursor.offset < self._pieces[0].end):
                cursor.credit_s -= waited_s
        self.cursors = [cursor for cursor in self.cursors if cursor.credit_s > 0 or not cursor.is_away]
        self._trim()

    def forget(self) -> None:
        """Keep no more than the readers still need."""
        self._kept_bytes, self._head, self.head_cost = 0, [], 0
        self._trim()

    def _trim(self) -> None:
        needed = min((cursor.offset for cursor in self.cursors if cursor.credit_s > 0), default=self.size)
        count = 0
        while self.is_full and (oldest := self._pieces[count]).end <= needed:
            self.cost -= len(oldest.data) + _OVERHEAD_BYTES
            count += 1
            if self.head_cost < self._kept_bytes // 4:
                self._head.append(oldest)
                self.head_cost += len(oldest.data) + _OVERHEAD_BYTES
        del self._pieces[:count]
