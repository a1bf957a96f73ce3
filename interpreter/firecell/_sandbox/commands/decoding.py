"""Turn a command's bytes into events and into the text of its result, masked if need be. There is no I/O here."""

import codecs
from collections.abc import Iterator

from msgspec.structs import replace

from firecell._audit.masking import MASK, MAX_MATCH_CHARS, Masker, StreamMasker
from firecell._kernels.output import MAX_STREAM_CHARS
from firecell._models.commands import CommandResult, DroppedEvent, OutputEvent
from firecell._models.executions import StreamName
from firecell._sandbox.commands.output import OutputChunk, OutputGap
from firecell._util.capped import CappedText

_Decoder = codecs.getincrementaldecoder("utf-8")
_STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")


class _ByteMasker:
    """The masking of stdout or stderr. Bytes that are not UTF-8 pass as they are."""

    def __init__(self, masker: Masker, holds_back: bool, follows_gap: bool) -> None:
        self._decoder = _Decoder("surrogateescape")
        self._splitter = StreamMasker(masker)
        self._holds_back = holds_back
        # What follows a gap may be the end of a secret, so it is masked to the end of its line.
        self._unsafe_chars = MAX_MATCH_CHARS if follows_gap else 0

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        text, notice = self._decoder.decode(data, is_last), ""
        if self._unsafe_chars and text:
            notice = MASK if self._unsafe_chars == MAX_MATCH_CHARS else ""
            unsafe, newline, _ = text[: self._unsafe_chars].partition("\n")
            text, self._unsafe_chars = text[len(unsafe) :], 0 if newline else self._unsafe_chars - len(unsafe)
        text = self._splitter.feed(text) + (self._splitter.flush() if is_last or not self._holds_back else "")
        return (notice + text).encode(errors="surrogateescape")

    def abandon(self) -> bytes:
        """End the stream at a gap. What is held back may be the start of a secret, so it is masked."""
        return MASK.encode() if self._splitter.flush() else b""


class OutputDecoder:
    """One reader's view of the output from the offset `after` on.

    Give it the output from `start` on, which with a masker is all of it, so that it knows a secret that spans `after`.
    """

    def __init__(self, after: int, masker: Masker | None, is_terminal: bool) -> None:
        self.start = 0 if masker else after
        self._after = after
        self._masker = masker
        self._is_terminal = is_terminal
        self._offset = self.start
        self._has_gaps = False
        self._texts = {name: CappedText(MAX_STREAM_CHARS) for name in _STREAMS}
        self._begin(follows_gap=False)

    def add(self, item: OutputChunk | OutputGap) -> Iterator[OutputEvent | DroppedEvent]:
        if isinstance(item, OutputGap):
            yield from self._skip(item)
        elif 0 < (known := self._after - self._offset) < len(item.data):
            yield from self.add(OutputChunk(item.stream, item.data[:known], self._after))
            yield from self.add(OutputChunk(item.stream, item.data[known:], item.end))
        else:
            self._offset = item.end
            data = self._maskers[item.stream].feed(item.data) if self._maskers else item.data
            if item.end > self._after:
                yield from self._emit(item.stream, data)

    def flush(self) -> Iterator[OutputEvent]:
        for name in _STREAMS:
            yield from self._emit(name, self._maskers[name].feed(b"", True) if self._maskers else b"", is_last=True)

    def into(self, result: CommandResult) -> CommandResult:
        """Return the result with the text so far."""
        stdout, stderr = self._texts.values()
        is_cut = self._has_gaps or bool(stdout.cut or stderr.cut)
        return replace(result, stdout=stdout.text(), stderr=stderr.text(), truncated=is_cut)

    def _begin(self, follows_gap: bool) -> None:
        self._decoders = {name: _Decoder("replace") for name in _STREAMS}
        # A prompt and the echo of a key end no line.
        holds_back, masker = not self._is_terminal, self._masker
        self._maskers = {name: _ByteMasker(masker, holds_back, follows_gap) for name in _STREAMS} if masker else {}

    def _skip(self, gap: OutputGap) -> Iterator[OutputEvent | DroppedEvent]:
        if (size := min(gap.size, gap.end - self._after)) > 0:
            for name in _STREAMS:
                yield from self._emit(name, self._maskers[name].abandon() if self._maskers else b"", is_last=True)
            self._has_gaps = True
            self._texts["stdout"].add(f"\n[firecell: {size:,} bytes of output dropped]\n")
            yield DroppedEvent(size=size, offset=gap.end)
        self._offset = gap.end
        self._begin(follows_gap=True)

    def _emit(self, stream: StreamName, data: bytes, is_last: bool = False) -> Iterator[OutputEvent]:
        if (text := self._decoders[stream].decode(data, is_last)) or data:
            self._texts[stream].add(text)
            yield OutputEvent(
                stream=stream, text=text, offset=self._offset, raw=None if text.encode() == data else data
            )
