"""A Python traceback with the user's frames kept and the libraries' folded.

It is read from its text, in IPython's formats and in Python's own. Any line that is not understood stays as it is.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from firecell._models.executions import CellError
from firecell._models.text.advice import advised
from firecell._models.text.fitting import notice

_SOURCE_CHARS = 300
_CONTINUED_LINES = 4
_NAMED_LIBRARIES = 3
_SHOWN_REPEATS = 2

# An exception group puts bars in the margin.
_HEADER = re.compile(
    r"(?P<margin>[ |]*+)(?:Cell In ?\[\d*\], line \d+"
    r'|File (?:"(?P<quoted>[^"]+)", line \d+|(?P<path><[^>]*>|[^:"]+):\d+))(?P<function>,? in .*)?'
)
_BANNER = re.compile(
    r"-{20,}|(?:[\w.]+ +)?Traceback \(most recent call last\)|[ |]*+Traceback \(most recent call last\): ?"
)
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*+(?::(?: |$)|$)")
_LINKS = {
    "The above exception was the direct cause of the following exception:": "That caused:",
    "During handling of the above exception, another exception occurred:": "While that was being handled:",
}
_NEXT_MEMBER = re.compile(r" ++(?:\+-)?\+-++ \d+ -+")
_ARROW = re.compile(r"^-*+>(?= *+\d+ )")
_OTHER_LINE = re.compile(r" ++(?:\(\.\.\.\) *+\d*|\d+)(?: |$)")
_EXIT_HINT = "An exception has occurred, use %tb to see the full traceback."
_NO_SOURCE = "'Could not get source, probably due dynamically evaluated source code.'"
_PACKAGE = re.compile(r"/(?:site|dist)-packages/(\w+)")
_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3[\d.]*+t?/(\w+)|^<frozen (\w+)")
_COMPILED = re.compile(r"(\w++)[^~]*\.(?:pyx|pxi|pxd|pyx\.tp)")
_PLACE = re.compile(r" \([^()]*, line \d+\)$")
_CELL_PLACE = re.compile(r" \(\d+\.py, line \d+\)$")


class _Frame(NamedTuple):
    margin: str
    header: str
    body: list[str]
    path: str
    # True for the place of a syntax error, which is in no function.
    is_place: bool


def folded_message(error: CellError) -> str:
    """Word the error's message for a model. It may quote a traceback, which is folded too."""
    message = _CELL_PLACE.sub("", error.message).strip("\n")
    if "Traceback (most recent call last):" in message:
        return _folded(message, "")
    # firecell's own errors have no traceback.
    return message if error.traceback else advised(error.name, message)


def folded_traceback(error: CellError) -> str:
    """Fold the error's traceback, and leave out the name and message at its end."""
    text = _without_summary(error)
    if any(map(_HEADER.fullmatch, text.split("\n"))):
        return _folded(text, f"{error.name}: {error.message}")
    return "" if all(map(_BANNER.fullmatch, text.split("\n"))) else text


def _without_summary(error: CellError) -> str:
    text = f"\n{error.traceback.rstrip().removeprefix(_EXIT_HINT)}\n"
    summaries = [f"{error.name}: {message}".rstrip() for message in (error.message, _PLACE.sub("", error.message))]
    # A timeout's traceback is that of the interrupt which stopped the cell.
    for summary in (
        *summaries,
        *[error.name] * (not error.message),
        *["KeyboardInterrupt:"] * (error.name == "Timeout"),
    ):
        before, found, notes = text.rpartition(f"{summary}\n")
        before, newline, module = before.rpartition("\n")
        if found and re.fullmatch(r"(?:\w+\.)*", module):
            return (before.rstrip() + newline + notes).strip("\n")
    return text.strip("\n")


def _folded(text: str, summary: str) -> str:
    """Fold each exception of a chain. One that only libraries saw is left out, if a later one says the same."""
    sections: list[list[_Frame | str]] = [[]]
    for item in _frames_and_lines(text.split("\n")):
        sections[-1].append(item)
        if isinstance(item, str) and (item.lstrip(" |") in _LINKS or _NEXT_MEMBER.fullmatch(item)):
            sections.append([])
    later: list[list[str]] = []
    said = set(summary.split("\n"))
    for section in reversed(sections):
        lines, has_own_frames = _section_lines(section)
        words = [one.lstrip(" |") for one in section[:-1] if isinstance(one, str) and one.strip(" |")]
        if not has_own_frames and section and str(section[-1]).lstrip(" |") in _LINKS:
            if len(words) == 1 and _repeats(words[0], said, summary):
                continue
            lines, _ = _section_lines([one for one in section if isinstance(one, str)])
        said.update(line.lstrip(" |") for line in lines)
        later.append(lines)
    return "\n".join(line for lines in reversed(later) for line in lines).strip("\n")


def _repeats(line: str, said: set[str], summary: str) -> bool:
    message = line.partition(": ")[2]
    return line in said or (len(message) > 10 and message in summary)


def _frames_and_lines(lines: list[str]) -> Iterator[_Frame | str]:
    place = 0
    while place < len(lines):
        line, place = lines[place], place + 1
        if header := _HEADER.fullmatch(line):
            start, margin = place, header["margin"]
            while place < len(lines) and _is_in_frame(lines[place], lines[place - 1], margin):
                place += 1
            body = [one for one in lines[start:place] if one.strip(" |")]
            is_place = not header["function"] and bool(body) and not body[-1].strip(" |^")
            yield _Frame(margin, line, body, header["quoted"] or header["path"] or "", is_place)
        elif not _BANNER.fullmatch(line):
            yield line


def _is_in_frame(line: str, previous: str, margin: str) -> bool:
    if _HEADER.fullmatch(line):
        return False
    if margin:
        return not line or line.startswith(f"{margin} ")
    return bool(previous) or not (_EXCEPTION.match(line) or line in _LINKS)


def _section_lines(section: list[_Frame | str]) -> tuple[list[str], bool]:
    """Return the lines of one exception, and whether any of its frames is the user's."""
    lines: list[str] = []
    seen: Counter[str] = Counter()
    for is_text, group in itertools.groupby(section, lambda item: isinstance(item, str)):
        items = list(group)
        if is_text:
            for line in (item for item in items if isinstance(item, str) and item.strip(" |")):
                words = line.lstrip(" |")
                lines.append(line.removesuffix(words) + _LINKS.get(words, words))
        else:
            lines += _frame_lines([item for item in items if isinstance(item, _Frame)], seen)
    return lines, bool(seen)


def _frame_lines(frames: list[_Frame], seen: Counter[str]) -> Iterator[str]:
    folded: list[str | None] = []
    library = None
    for frame in frames:
        # Code that was made at run time has no file, and belongs to whatever ran it.
        is_generated = frame.path.startswith("<") and not _source_lines(frame)
        library = None if frame.is_place else _library_of(frame.path) or (library if is_generated else None)
        if not library:
            seen[frame.header] += 1
        if library or seen[frame.header] > _SHOWN_REPEATS:
            folded.append(library)
            continue
        if folded:
            yield frame.margin + _fold_notice(folded)
            folded = []
        yield from (
            line if len(line) <= _SOURCE_CHARS else f"{line[:_SOURCE_CHARS]}…"
            for line in (frame.header, *_source_lines(frame))
        )
    if folded:
        yield frames[-1].margin + _fold_notice(folded)


def _library_of(path: str) -> str | None:
    found = _PACKAGE.search(path) or _STANDARD_LIBRARY.search(path) or _COMPILED.fullmatch(path)
    return found and found[found.lastindex or 0][:40]


def _source_lines(frame: _Frame) -> list[str]:
    """Keep the line that was running, with those that close its brackets, and any values of variables."""
    if frame.margin:
        return frame.body
    kept, open_brackets, continued = [], 0, 0
    for line in frame.body:
        if _ARROW.match(line):
            open_brackets, continued = _opened(line), 0
        elif _OTHER_LINE.match(line):
            if open_brackets <= 0 or continued >= _CONTINUED_LINES:
                continue
            open_brackets, continued = open_brackets + _opened(line), continued + 1
        if not line.endswith(_NO_SOURCE):
            kept.append(line)
    return kept


def _opened(line: str) -> int:
    return sum(map(line.count, "([{")) - sum(map(line.count, ")]}"))


def _fold_notice(libraries: list[str | None]) -> str:
    """Count the folded frames. None stands for one of the user's that repeats an earlier one."""
    names = list(dict.fromkeys(filter(None, libraries)))
    repeats = libraries.count(None)
    counts = [f"{repeats:,} repeated frame{'s' * (repeats > 1)}"] if repeats else []
    if others := len(libraries) - repeats:
        named = ", ".join(names[:_NAMED_LIBRARIES]) + " and others" * (len(names) > _NAMED_LIBRARIES)
        counts.append(f"{others:,} frame{'s' * (others > 1)} in {named}")
    return notice(f"{', '.join(counts)} cut")
