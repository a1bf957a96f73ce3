"""A stream's text as a terminal would leave it, so that a progress bar is its last state and not all of them."""

import re
from collections.abc import Iterator

from firecell._util.capped import CappedText

# Only this much of the end can still be written over.
_OPEN_LINES = 32
_OPEN_LINE_CHARS = 4096
# These bound the work for one message. What is past them is kept as it came.
_MAX_STEPS = 20_000
_MAX_FOLDED_CHARS = 2**19
# About 0.5 ms. Every other sandbox waits meanwhile.
_STEPS_IN_A_SLICE = 160

_CONTROL = re.compile(
    r"(?P<rewrites>(?:\r(?!\n)[^\r\n\x08\x1b]*+)++)|(?P<back>\x08+)|\x1b\[(?P<count>\d{0,3})(?P<order>[AFGK])"
)
_UNFINISHED = re.compile(r"(?:\r|\x1b(?:\[\d{0,3})?)\Z")


class Screen:
    def __init__(self, limit: int) -> None:
        self._scrollback = CappedText(limit)
        self._lines = [""]
        self._row = self._column = 0
        # The start of a control whose meaning depends on what comes next.
        self._undecided = ""
        self._unfolded: Iterator[bool] = iter(())
        self._has_given_up = False
        # Where the text since the last `mark` starts. A line that it wrote over is part of it.
        self.new_from = 0

    @property
    def cut(self) -> int:
        return self.whole().cut

    def text(self) -> str:
        return self.whole().text()

    def whole(self) -> CappedText:
        self._fold_all()
        return self._scrollback.extended("\n".join(self._lines) + self._undecided.lstrip("\r"))

    def mark(self) -> int:
        """Return `new_from`, and move it to the end."""
        self._fold_all()
        start, self.new_from = self.new_from, self._start_of(len(self._lines)) - 1
        return start

    def add(self, text: str) -> None:
        """Write text. What this leaves undone is done by `fold_some`, or else when it is needed."""
        self._fold_all()
        self._unfolded, self._has_given_up = self._fold(text), False
        self.fold_some()

    def fold_some(self) -> bool:
        """Process one slice of the last text. Return True if more is left."""
        return next(self._unfolded, False)

    def give_up(self) -> None:
        """Keep what is left of the last text as it came."""
        self._has_given_up = True
        self._fold_all()

    def _fold_all(self) -> None:
        while self.fold_some():
            pass

    def _fold(self, text: str) -> Iterator[bool]:
        text, self._undecided = self._undecided + text, ""
        if unfinished := _UNFINISHED.search(text, max(0, len(text) - 5)):
            text, self._undecided = text[: unfinished.start()], unfinished[0]
        position = 0
        if "\r" in text or "\b" in text or "\x1b" in text:
            for step, control in zip(range(_MAX_STEPS), _CONTROL.finditer(text, 0, _MAX_FOLDED_CHARS), strict=False):
                if step and step % _STEPS_IN_A_SLICE == 0:
                    yield True
                    if self._has_given_up:
                        break
                self._write(text[position : control.start()])
                self._apply(control)
                position = control.end()
        self._write(text[position:])

    def _start_of(self, row: int) -> int:
        return self._scrollback.total + sum(map(len, self._lines[:row])) + row

    def _renew_line(self) -> None:
        if self.new_from > self._scrollback.total:
            self.new_from = min(self.new_from, self._start_of(self._row))

    def _apply(self, control: re.Match[str]) -> None:
        line = self._lines[self._row]
        self._renew_line()
        if control["rewrites"]:
            drafts = control["rewrites"].split("\r")
            shown = ""
            for draft in reversed(drafts):
                if len(draft) > len(shown):
                    shown += draft[len(shown) :]
            self._lines[self._row], self._column = shown + line[len(shown) :], len(drafts[-1])
            self._scroll()
        elif control["back"]:
            self._column = max(0, self._column - len(control["back"]))
        elif control["order"] in ("A", "F"):
            self._row = max(0, self._row - int(control["count"] or 1))
            self._column = 0 if control["order"] == "F" else self._column
        elif control["order"] == "G":
            self._column = max(0, int(control["count"] or 1) - 1)
        elif control["count"] == "1":
            self._lines[self._row] = " " * self._column + line[self._column :]
        else:
            self._lines[self._row] = "" if control["count"] == "2" else line[: self._column]

    def _write(self, text: str) -> None:
        *ended, rest = text.split("\n", len(self._lines) - self._row)
        for piece in ended:
            # A carriage return here is half of a line ending, which is kept.
            self._overwrite(piece.rstrip("\r"))
            if piece.endswith("\r") and not self._lines[self._row].endswith("\r"):
                self._lines[self._row] += "\r"
            self._row, self._column = self._row + 1, 0
            if self._row == len(self._lines):
                self._lines.append("")
        if "\n" in rest:
            # Past the last line there is nothing to write over.
            self._lines[-1:] = rest.rsplit("\n", _OPEN_LINES)
            self._row, self._column = len(self._lines) - 1, len(self._lines[-1])
        else:
            self._overwrite(rest)
        self._scroll()

    def _overwrite(self, text: str) -> None:
        if text:
            line, end = self._lines[self._row], self._column + len(text)
            if self._column < len(line) or self._row < len(self._lines) - 1:
                self._renew_line()
            self._lines[self._row] = line[: self._column].ljust(self._column) + text + line[end:]
            self._column = end

    def _scroll(self) -> None:
        lines = self._lines
        count = len(lines) - _OPEN_LINES
        if max(map(len, lines)) > _OPEN_LINE_CHARS:
            count = max(count, 1 + max(row for row, line in enumerate(lines) if len(line) > _OPEN_LINE_CHARS))
        if count == len(lines):
            self._scrollback.add("\n".join(lines))
            self._lines, self._row, self._column = [""], 0, 0
        elif count > 0:
            self._scrollback.add("\n".join(lines[:count]) + "\n")
            del lines[:count]
            self._row = max(0, self._row - count)
