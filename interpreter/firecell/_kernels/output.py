"""Fold a cell's output into bounded text and results, with no I/O."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace

from firecell._audit.masking import Masker, StreamMasker
from firecell._kernels.order import OutputOrder
from firecell._kernels.results import MimeBundle, decoded_size, text_result, to_result
from firecell._kernels.screen import Screen
from firecell._models.executions import (
    ClearEvent,
    Event,
    Execution,
    OutputKind,
    OutputSpan,
    Result,
    ResultEvent,
    StreamName,
    TextEvent,
)
from firecell._util.capped import CappedList, cut_notice
from firecell_guest._wire import WIDGET_MIME

MAX_STREAM_CHARS = 1_000_000
MAX_RESULTS = 200
MAX_RESULT_BYTES = 32 * 2**20
_MAX_REMEMBERED_IDS = 10_000
_MAX_ID_CHARS = 200
# Enough for the longest message, and a small part of the time that an interrupted cell has to stop.
_SLICES_IN_A_HURRY = 125
_FIRST_STATE = "[firecell: that is how this widget began; its last state is not known]"


@dataclass
class _Display:
    result: Result
    display_id: str | int | None
    size: int


class Output:
    def __init__(self, emit: Callable[[Event, int], None], before_end: Callable[[], None] = lambda: None) -> None:
        """`emit` gets each event with its size. `before_end` may add output that it has held back."""
        self._send = emit
        self._before_end = before_end
        self.masker: Masker | None = None
        self._stream_maskers: dict[StreamName, StreamMasker] = {}
        self._is_held = False
        self._clear_is_due = False
        # Hashes, as an id can be any length.
        self._own_ids: set[int] = set()
        self._slices_left = math.inf
        self._new_displays_from = 0
        self._reset()

    @property
    def truncated(self) -> bool:
        return self._lost or bool(self._displays.cut) or any(text.cut for text in self._texts.values())

    def text(self, stream: StreamName) -> str:
        return self._texts[stream].text()

    def results(self) -> list[Result]:
        displays = self._displays
        middle = [text_result(cut_notice(displays.cut, "results"))] if displays.cut else []
        return [*(one.result for one in displays.head), *middle, *(one.result for one in displays.tail)]

    def order(self) -> list[OutputSpan]:
        texts = {name: screen.whole() for name, screen in self._texts.items() if self._order.has(name)}

        def last_start(kind: OutputKind) -> int:
            return self._new_displays_from if kind == "results" else self._texts[kind].new_from

        def kept(kind: OutputKind, place: int) -> int:
            return (self._displays if kind == "results" else texts[kind]).kept_before(place)

        return self._order.spans(last_start, kept)

    def write(self, stream: StreamName, text: str) -> None:
        self._clear_if_due()
        if not text:
            return
        is_new_run = self._order.add(stream)
        if not self.masker:
            self._add_pieces(stream, ["", text] if is_new_run else [text])
            return
        stream_masker = self._stream_maskers.setdefault(stream, StreamMasker(self.masker))
        if is_new_run:
            stream_masker.mark()
        self._add_pieces(stream, stream_masker.feed_pieces(text))

    def fold_some(self) -> bool:
        """Do a little of the work that `write` has left. True if there is more."""
        if self._slices_left <= 0:
            for screen in self._texts.values():
                screen.give_up()
        has_more = any(screen.fold_some() for screen in self._texts.values())
        self._slices_left -= has_more
        return has_more

    def hurry(self) -> None:
        """Limit the folding that is left, since the news that the cell has stopped waits behind its output."""
        self._slices_left = min(self._slices_left, _SLICES_IN_A_HURRY)

    def flush(self) -> None:
        """Take in all that has been held back, once the cell has ended."""
        self._before_end()
        self._flush_masked_text()

    def _flush_masked_text(self) -> None:
        for stream, stream_masker in self._stream_maskers.items():
            self._add_pieces(stream, stream_masker.flush_pieces())

    def hold(self) -> None:
        """Emit nothing before `release`."""
        self._is_held = True

    def release(self, reviewed: Execution) -> None:
        """Emit only what was reviewed, and so nothing that the cell cleared or wrote over."""
        sizes = {id(one.result): one.size for one in self._shown()}
        for event in reviewed.outputs():
            self._send(event, len(event.text) if isinstance(event, TextEvent) else sizes.get(id(event.result), 0))

    def display(
        self,
        bundle: MimeBundle,
        display_id: str | int | None,
        metadata: Raw | None = None,
        is_value: bool = False,
        is_update: bool = False,
    ) -> None:
        self._clear_if_due()
        if display_id is not None and len(self._own_ids) < _MAX_REMEMBERED_IDS:
            self._own_ids.add(hash(display_id))
        result, size = to_result(bundle, metadata, is_value), decoded_size(bundle)
        if display_id is not None:
            result = replace(result, display_id=str(display_id)[:_MAX_ID_CHARS], is_update=is_update)
        result = self._masked(result)
        if self._order.add("results"):
            self._order.place("results", self._new_displays_from)
            self._new_displays_from = self._displays.total
        self._displays.add(_Display(result, display_id, size), size)
        self._emit(ResultEvent(result=result), size)

    def update(self, bundle: MimeBundle, display_id: str | int | None, metadata: Raw | None = None) -> None:
        targets = [one for one in self._shown() if display_id is not None and one.display_id == display_id]
        size = decoded_size(bundle)
        if not targets and display_id is not None and hash(display_id) not in self._own_ids:
            # The display is an earlier cell's, whose answer has gone. Its new content is this cell's news.
            self.display(bundle, display_id, metadata, is_update=True)
        elif not self._displays.charge(sum(max(0, size - one.size) for one in targets)):
            self.note_loss()
        elif targets:
            result = self._masked(to_result(bundle, metadata))
            for one in targets:
                one.result = replace(result, display_id=one.result.display_id, is_update=one.result.is_update)
                one.size = max(size, one.size)

    def update_widgets(self, texts: Mapping[str, str] | None) -> None:
        """Give each widget the text of its last state, by its model's id. None means that the kernel did not tell."""
        for one in self._shown():
            if not isinstance(view := one.result.mime.get(WIDGET_MIME), dict):
                continue
            if texts is None:
                one.result = replace(one.result, text=f"{one.result.text}\n{_FIRST_STATE}")
            elif isinstance(model_id := view.get("model_id"), str) and model_id in texts:
                one.result = replace(
                    one.result, text=self.masker.text(texts[model_id]) if self.masker else texts[model_id]
                )

    def clear(self, wait: bool) -> None:
        self._clear_is_due = True
        if not wait:
            self._clear_if_due()

    def note_loss(self) -> None:
        self._lost = True

    def _emit(self, event: Event, size: int) -> None:
        if not self._is_held:
            self._send(event, size)

    def _shown(self) -> list[_Display]:
        return [*self._displays.head, *self._displays.tail]

    def _add_pieces(self, stream: StreamName, pieces: list[str]) -> None:
        """Add text, between whose pieces other output came."""
        screen = self._texts[stream]
        for place, piece in enumerate(pieces):
            if place:
                self._order.place(stream, screen.mark())
            if piece:
                screen.add(piece)
        if text := "".join(pieces):
            self._emit(TextEvent(stream=stream, text=text), len(text))

    def _masked(self, result: Result) -> Result:
        return self.masker.within(result) if self.masker else result

    def _clear_if_due(self) -> None:
        if self._clear_is_due:
            self._flush_masked_text()
            self._clear_is_due = False
            self._reset()
            self._emit(ClearEvent(), 0)

    def _reset(self) -> None:
        self._order = OutputOrder()
        self._new_displays_from = 0
        self._texts: dict[StreamName, Screen] = {"stdout": Screen(MAX_STREAM_CHARS), "stderr": Screen(MAX_STREAM_CHARS)}
        self._displays: CappedList[_Display] = CappedList(MAX_RESULTS, MAX_RESULT_BYTES)
        self._lost = False
