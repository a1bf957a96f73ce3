"""Compare text line by line."""

import difflib
import itertools
import re

from firecell._core.results import without_colour
from firecell._core.screen import Screen
from firecell._eval.compare.findings import MAX_LINES, Findings
from firecell._eval.compare.masking import MASKED, mask
from firecell._eval.compare.numbers import same_text

# difflib's cost grows faster than its input.
_DIFFED_LINES = 100
_CONTEXT_CHARS = 60
_MESSAGE_CHARS = 16_384
# NumPy 2 wraps the repr of a scalar, and NumPy 1 did not.
_NUMPY_SCALAR = re.compile(r"\bnp\.(?:(?:u?int|float)\d\d?\(([^()]{1,40})\)|(True|False)_)")
_CUT_ARRAY = re.compile(r"\d\.?,? +\.\.\.,?\s|^ *\.\.\.,?$|^\[\d+ rows x \d+ columns\]$", re.MULTILINE)


def on_screen(text: str, limit: int) -> str:
    screen = Screen(limit)
    # A screen folds only so much of one message.
    for start in range(0, len(text), _MESSAGE_CHARS):
        screen.add(text[start : start + _MESSAGE_CHARS])
    return screen.text()


def lines_of(text: str) -> list[str]:
    """As a reader sees them: with no colours, drafts of a progress bar or space at the ends."""
    if "\r" in text or "\b" in text:
        text = on_screen(text, len(text) + 2)
    return [line.rstrip() for line in without_colour(text).rstrip().split("\n")]


def compare_text(what: str, old: str, new: str, tolerance: float, findings: Findings) -> None:
    old_lines, new_lines = lines_of(old), lines_of(new)
    for place, (one, other) in enumerate(itertools.zip_longest(old_lines, new_lines)):
        if one is None or other is None or not _same_line(one, other, tolerance, findings):
            findings.differ(f"{what} differs at line {place + 1}", _diff(old_lines, new_lines, place, tolerance))
            return
    if _CUT_ARRAY.search(old):
        findings.note("the values that the stored text leaves out at its '...'")


def _same_line(old: str, new: str, tolerance: float, findings: Findings) -> bool:
    if old == new:
        return True
    old, new = (_NUMPY_SCALAR.sub(lambda found: found[1] or found[2], line) for line in (old, new))
    if same_text(old, new, tolerance):
        return True
    if is_same := same_text(mask(old), mask(new), tolerance):
        findings.note(MASKED)
    return is_same


def _diff(old: list[str], new: list[str], first: int, tolerance: float) -> list[str]:
    start = max(0, first - 2)
    old, new = old[start : first + _DIFFED_LINES], new[start : first + _DIFFED_LINES]
    # A line that passed is no part of the difference, though its letters differ.
    for place, (one, other) in enumerate(zip(old, new, strict=False)):
        if _same_line(one, other, tolerance, Findings()):
            old[place] = other
    if first - start < min(len(old), len(new)):
        old[first - start], new[first - start] = _from_first_change(old[first - start], new[first - start])
    return list(itertools.islice(difflib.unified_diff(old, new, n=2, lineterm=""), 3, 3 + MAX_LINES))


def _from_first_change(old: str, new: str) -> tuple[str, str]:
    """Long lines are clipped for display, which must not hide where they differ."""
    same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))
    if same <= 2 * _CONTEXT_CHARS:
        return old, new
    return f"…{old[same - _CONTEXT_CHARS :]}", f"…{new[same - _CONTEXT_CHARS :]}"
