"""What a cell printed, without the characters that tell a model nothing."""

import itertools
import re
from collections.abc import Iterator

from firecell._models.text.fitting import notice

# Colours, and the marks around a link.
ESCAPES = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]|\x1b\]8;[^\x07\x1b\n]*+(?:\x07|\x1b\\)")
_WARNING = re.compile(r"[^\s:]++:\d++: (\w++): ")
_WARNING_LINES = 30


def plain(text: str) -> str:
    """Remove escape codes, and blank lines at either end."""
    text = ESCAPES.sub("", text)
    if not (end := len(text.rstrip())):
        return ""
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    return text[start:end] + text[end:].partition("\n")[0].rstrip("\r")


def without_repeated_warnings(text: str, seen: set[str]) -> str:
    """Count the Python warnings that are word for word among those `seen`, and add the others to them."""
    if "Warning: " not in text:
        return text
    lines = []
    for (piece, name), group in itertools.groupby(_lines_and_warnings(text.split("\n"))):
        count = len(list(group))
        if name is None:
            lines += [piece] * count
            continue
        if piece not in seen:
            seen.add(piece)
            lines.append(piece)
            count -= 1
        if count:
            lines.append(notice(f"{count:,} repeat{'s' * (count > 1)} of an earlier {name} cut"))
    return "\n".join(lines)


def _lines_and_warnings(lines: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each warning with its class, and each other line alone. A warning ends with its line of source."""
    place = 0
    while place < len(lines):
        end, name = place, None
        if start := _WARNING.match(lines[place]):
            for after in range(place + 1, min(len(lines), place + _WARNING_LINES)):
                if _WARNING.match(lines[after]):
                    break
                if lines[after].startswith("  ") and lines[after][2:3].strip():
                    end, name = after, start[1]
                    break
        yield "\n".join(lines[place : end + 1]), name
        place = end + 1
