"""Find `%upload` and `%download` at the start and the end of a cell. There is no I/O here.

A line in between could be part of a string or a block, and the daemon cannot stop a kernel halfway.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

_MAGIC = re.compile(r"%(upload|download)(?:\s+(.*))?")
# What IPython says of a magic that reached it, and what the user should hear next.
UNKNOWN_MAGIC = re.compile(rb"Line magic function `%(upload|download)` not found")
MAGIC_PLACEMENT_HINT = (
    "%upload and %download work only on lines of their own, unindented, at the start or end of a cell"
)


class TransferMagic(NamedTuple):
    name: str
    arguments: str


class SplitCell(NamedTuple):
    before: list[TransferMagic]
    code: str
    after: list[TransferMagic]


def split_cell(code: str) -> SplitCell | None:
    """Split a cell into its code and the magics around it, or return None if it has none. Lines keep their numbers."""
    if "%upload" not in code and "%download" not in code:
        return None
    lines = code.split("\n")
    before = _magics(lines, range(len(lines)))
    body = [line for number, line in enumerate(lines) if number not in before and line.strip()]
    # A cell magic must come first, and all that follows is its own.
    is_magic = bool(body) and body[0].startswith("%%")
    after = {} if is_magic else _magics(lines, range(len(lines) - 1, max(before, default=-1), -1))
    for number in (*before, *after):
        lines[number] = "" if is_magic else f"# {lines[number]}"
    if not (before or after):
        return None
    return SplitCell(list(before.values()), "\n".join(lines), list(reversed(after.values())))


def _magics(lines: list[str], numbers: Iterable[int]) -> dict[int, TransferMagic]:
    found = {}
    for number in numbers:
        line = lines[number].rstrip()
        if magic := _MAGIC.fullmatch(line):
            found[number] = TransferMagic(magic[1], magic[2] or "")
        elif line and not line.startswith("#"):
            break
    return found
