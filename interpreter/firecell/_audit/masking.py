"""Masking of secrets in text, be it whole or in pieces. There is no I/O here.

Patterns are RE2's, which never backtracks. A search can still run to the end of a line before it settles on a short
match, so the length of what is searched and the number of searches in a line are bounded too.
"""

import bisect
import html
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast
from urllib.parse import quote

import msgspec

from firecell._config.audit import compile_pattern
from firecell._models.text.printed import ESCAPES

MASK = "[masked]"
# The longest match that is sure to be masked whole.
MAX_MATCH_CHARS = 4096
_MAX_MATCHES_IN_A_LINE = 128
# These fields of the models hold firecell's own words, on which programs rely.
_OWN_WORDS = frozenset({"id", "kind", "status", "change", "type", "orientation", "step", "axis", "handle", "denied"})
_ENCODED = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})

Value = TypeVar("Value")
_Span = tuple[int, int]


class Masker:
    def __init__(self, values: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self._values = sorted({spelling for value in values if value for spelling in spellings(value)})
        self._patterns = [compile_pattern(pattern) for pattern in patterns]
        # The most characters and lines that a secret spans.
        self._max_chars = max([MAX_MATCH_CHARS, *map(len, self._values)])
        self._lines = 1 + max((value.count("\n") for value in self._values), default=0)

    def __bool__(self) -> bool:
        return bool(self._values or self._patterns)

    def text(self, text: str) -> str:
        return _replaced(text, self.spans(text), [0, len(text)])[0]

    def in_pieces(self, text: str, lengths: Iterable[int]) -> list[str]:
        """Mask a text, and divide it as it was divided. A mask goes to the piece in which its secret began."""
        return _replaced(text, self.spans(text), [0, *itertools.accumulate(lengths)])

    def within(self, value: Value) -> Value:
        """Copy a model or JSON, with each text in it masked."""
        return cast(Value, self._within(value)) if self else value

    def spans(self, text: str) -> list[_Span]:
        """Find the secrets, in order. Those that touch are joined."""
        merged: list[_Span] = []
        for start, end in sorted([*self._value_spans(text), *self._pattern_spans(text), *self._coloured_spans(text)]):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    def undecided_from(self, text: str) -> int:
        """Return where a secret could begin that later text would complete.

        It must not depend on what the text shares with a secret, or a cell could learn one letter by letter.
        """
        earliest, place = max(0, len(text) - self._max_chars), len(text)
        for _ in range(self._lines):
            if (place := text.rfind("\n", earliest, place)) < 0:
                return earliest
        return place + 1

    def _within(self, value: object) -> object:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self._within(item) for item in value]
        if isinstance(value, dict):
            return {self._within(key): item if key in _ENCODED else self._within(item) for key, item in value.items()}
        if isinstance(value, msgspec.Struct):
            names = (name for name in value.__struct_fields__ if name not in _OWN_WORDS)
            return msgspec.structs.replace(value, **{name: self._within(getattr(value, name)) for name in names})
        return value

    def _coloured_spans(self, text: str) -> Iterator[_Span]:
        """Find the secrets that colour codes divide, as `grep --color` does. The text for a model has no such codes."""
        if "\x1b" not in text:
            return
        # Where each code would be in the bare text, and how many characters were removed up to there.
        places, removed = [], [0]
        for code in ESCAPES.finditer(text):
            places.append(code.start() - removed[-1])
            removed.append(removed[-1] + len(code[0]))
        bare = ESCAPES.sub("", text)
        for start, end in (*self._value_spans(bare), *self._pattern_spans(bare)):
            yield start + removed[bisect.bisect_right(places, start)], end + removed[bisect.bisect_left(places, end)]

    def _value_spans(self, text: str) -> Iterator[_Span]:
        for value in self._values:
            place = -1
            while (place := text.find(value, place + 1)) >= 0:
                yield place, place + len(value)

    def _pattern_spans(self, text: str) -> Iterator[_Span]:
        if not self._patterns:
            return
        # RE2 takes no lone surrogate. Each becomes one character, so no place moves.
        text = text if text.isascii() else text.encode(errors="replace").decode()
        for offset, block in _blocks(text):
            for pattern in self._patterns:
                yield from ((offset + start, offset + end) for start, end in _matches(pattern, block))


class StreamMasker:
    """A masker for a stream. It holds back the unfinished line, and more if a secret has several lines."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        # What is held back, after enough of what was emitted to find the secrets that span both.
        self._text = ""
        self._emitted = 0
        self._ends_masked = False
        self._marks: list[int] = []

    def feed(self, text: str) -> str:
        return "".join(self.feed_pieces(text))

    def flush(self) -> str:
        return "".join(self.flush_pieces())

    def mark(self) -> None:
        """Divide the stream here. The text before it and the text after it are emitted as separate pieces."""
        self._marks.append(len(self._text))

    def feed_pieces(self, text: str) -> list[str]:
        """Return what can now be emitted, with a mark between each piece and the next."""
        self._text += text
        return self._emit(self._masker.undecided_from(self._text))

    def flush_pieces(self) -> list[str]:
        return self._emit(len(self._text))

    def _emit(self, end: int) -> list[str]:
        start = self._emitted
        passed = bisect.bisect_right(self._marks, max(start, end))
        marks = self._marks[:passed]
        del self._marks[:passed]
        if end <= start:
            return [""] * (passed + 1)
        spans = [span for span in self._masker.spans(self._text) if span[1] > start and span[0] < end]
        emitted = _replaced(self._text, spans, [start, *marks, end])
        if self._ends_masked and spans and spans[0][0] <= start:
            first = next(place for place, piece in enumerate(emitted) if piece)
            emitted[first] = emitted[first].removeprefix(MASK)
        self._ends_masked = bool(spans) and spans[-1][1] >= end
        kept_from = self._masker.undecided_from(self._text[:end])
        self._text, self._emitted = self._text[kept_from:], end - kept_from
        self._marks = [mark - kept_from for mark in self._marks]
        return emitted


def spellings(value: str) -> set[str]:
    """Return the value as it is, and as JSON, `repr`, a URL and HTML would write it."""
    in_html = (html.escape(value), html.escape(value, quote=False))
    return {value, json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="replace"), *in_html}


def _replaced(text: str, spans: list[_Span], edges: list[int]) -> list[str]:
    """Return the text between each edge and the next, with the spans masked."""
    pieces, start, waiting = [], edges[0], spans[::-1]
    for end in edges[1:]:
        parts = []
        while waiting and waiting[-1][0] < end:
            begins, ends = waiting.pop()
            parts += [text[start:begins], MASK]
            start = ends
        pieces.append("".join([*parts, text[start:end]]))
        start = max(start, end)
    return pieces


def _blocks(text: str) -> Iterator[tuple[int, str]]:
    """Split text into whole lines where they fit, and overlapping parts of a line that does not."""
    start, size = 0, 2 * MAX_MATCH_CHARS
    while len(text) - start > size:
        line_end = text.rfind("\n", start, start + size) + 1
        yield start, text[start : line_end or start + size]
        start = line_end or start + MAX_MATCH_CHARS
    yield start, text[start:]


def _matches(pattern: Any, block: str) -> Iterator[_Span]:
    """Find a pattern's matches. A line with too many is masked to its end."""
    position: int | None = 0
    while position is not None:
        found, position = pattern.finditer(block, position), None
        line_end = count = -1
        for match in found:
            start, end = match.span()
            if start > line_end:
                line_end, count = block.find("\n", start) % (len(block) + 1), 0
            count += 1
            if count > _MAX_MATCHES_IN_A_LINE:
                yield start, line_end
                position = line_end + 1 if line_end < len(block) else None
                break
            if end > start:
                yield start, end
