"""The order in which a cell's text and results came, with no I/O."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from firecell._audit.masking import Masker
from firecell._models.executions import STREAMS, Execution, OutputKind, OutputSpan

MAX_SPANS = 20_000
_UNKNOWN = sys.maxsize


@dataclass(slots=True)
class _Run:
    kind: OutputKind
    start: int = _UNKNOWN


class OutputOrder:
    """The runs of output of one kind. Where a run starts is told later, as text may be held back or write over more."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._unplaced: defaultdict[OutputKind, deque[_Run]] = defaultdict(deque)

    def has(self, kind: OutputKind) -> bool:
        return kind in self._unplaced

    def add(self, kind: OutputKind) -> bool:
        """Note that output has come. Return True if it begins a run, and is not the first of its kind."""
        if self._runs and self._runs[-1].kind == kind:
            return False
        if len(self._runs) >= MAX_SPANS:
            self._group_the_middle()
        self._runs.append(run := _Run(kind))
        self._unplaced[kind].append(run)
        return len(self._unplaced[kind]) > 1

    def place(self, kind: OutputKind, start: int) -> None:
        """Say where the oldest run that has no place yet starts, within all the output of its kind."""
        run = self._unplaced[kind].popleft()
        run.start = start

    def spans(
        self, last_start: Callable[[OutputKind], int], kept: Callable[[OutputKind, int], int]
    ) -> list[OutputSpan]:
        """Measure the runs. `kept` says how much is kept of what precedes a place, and may be asked past the end."""
        ends = {}
        for kind, unplaced in self._unplaced.items():
            unplaced[0].start, ends[kind] = last_start(kind), kept(kind, _UNKNOWN)
        lengths = []
        for run in reversed(self._runs):
            start = min(kept(run.kind, run.start), ends[run.kind])
            lengths.append((run.kind, ends[run.kind] - start))
            ends[run.kind] = start
        return _joined(reversed(lengths))

    def _group_the_middle(self) -> None:
        middle = slice(MAX_SPANS // 4, -MAX_SPANS // 4)
        starts: dict[OutputKind, _Run] = {}
        for run in self._runs[middle]:
            first = starts.setdefault(run.kind, run)
            first.start = min(first.start, run.start)
        self._runs[middle] = starts.values()


def with_masked_streams(execution: Execution, masker: Masker) -> Execution:
    """Mask `stdout` and `stderr`, and keep `order` true of them."""
    texts = {name: masker.text(getattr(execution, name)) for name in STREAMS}
    lengths = {}
    for name in STREAMS:
        own = [span.length for span in execution.order if span.kind == name]
        text = getattr(execution, name)
        lengths[name] = iter(own if texts[name] == text else map(len, masker.in_pieces(text, own)))
    order = _joined(
        (span.kind, span.length if span.kind == "results" else next(lengths[span.kind])) for span in execution.order
    )
    return replace(execution, stdout=texts["stdout"], stderr=texts["stderr"], order=order)


def _joined(lengths: Iterable[tuple[OutputKind, int]]) -> list[OutputSpan]:
    spans: list[OutputSpan] = []
    for kind, length in lengths:
        if spans and spans[-1].kind == kind:
            spans[-1].length += length
        elif length:
            spans.append(OutputSpan(kind=kind, length=length))
    return spans
