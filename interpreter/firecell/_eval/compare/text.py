"""Compare text line by line."""

import difflib
import itertools

from firecell._eval.compare.findings import MAX_LINES, Findings
from firecell._eval.compare.noise import is_sporadic
from firecell._eval.compare.tolerances import Tolerances
from firecell._kernels.results import without_colour
from firecell._kernels.screen import Screen

# difflib's cost grows faster than its input.
_DIFFED_LINES = 100
_CONTEXT_CHARS = 60
_MESSAGE_CHARS = 16_384


def on_screen(text: str) -> str:
    if not any(control in text for control in "\r\b\x1b"):
        return text
    screen = Screen(2**40)
    # A screen folds only so much of one message.
    for start in range(0, len(text), _MESSAGE_CHARS):
        screen.add(text[start : start + _MESSAGE_CHARS])
    return screen.text()


def lines_of(text: str) -> list[str]:
    """Split text into lines as a reader sees them: with no colours, drafts of a progress bar or space at the ends."""
    if "\r" in text or "\b" in text:
        text = on_screen(text)
    lines = [line.rstrip() for line in without_colour(text).split("\n") if not is_sporadic(line)]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def compare_text(what: str, old: str, new: str, findings: Findings) -> None:
    if old == new:
        return
    old_lines, new_lines = lines_of(old), lines_of(new)
    for place, (one, other) in enumerate(itertools.zip_longest(old_lines, new_lines)):
        if one is None or other is None or not findings.tolerances.same_text(one, other):
            findings.add_difference(
                f"{what} differs at line {place + 1}", _diff(old_lines, new_lines, place, findings.tolerances)
            )
            return


def _diff(old: list[str], new: list[str], first: int, tolerances: Tolerances) -> list[str]:
    start = max(0, first - 2)
    old, new = old[start : first + _DIFFED_LINES], new[start : first + _DIFFED_LINES]
    # A line that passed is no part of the difference, though its letters differ.
    for place, (one, other) in enumerate(zip(old, new, strict=False)):
        if tolerances.same_text(one, other):
            old[place] = other
    if first - start < min(len(old), len(new)):
        old[first - start], new[first - start] = _from_first_change(old[first - start], new[first - start])
    return list(itertools.islice(difflib.unified_diff(old, new, n=2, lineterm=""), 3, 3 + MAX_LINES))


def _from_first_change(old: str, new: str) -> tuple[str, str]:
    """Cut the common start of two long lines, so that clipping them for display does not hide where they differ."""
    same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))
    if same <= 2 * _CONTEXT_CHARS:
        return old, new
    return f"…{old[same - _CONTEXT_CHARS :]}", f"…{new[same - _CONTEXT_CHARS :]}"
