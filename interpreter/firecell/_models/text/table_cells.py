"""A table's names and values as Markdown cells, in which different values never look alike."""

import json
import math
import re

from firecell._models.tables import Column, Value

SHORT_CELL_CHARS = 60

_DIGITS = 6
_LARGEST_FIXED = 1e16
_MIDNIGHT = "T00:00:00"
# A string in a column of any other type spells a number, a date or a collection.
_TEXT_TYPES = ("string", "category", "object")
_OTHER_VALUE = re.compile(r"null|true|false|nan|…|[-+]?(inf(inity)?|(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?)", re.IGNORECASE)
_ESCAPES = {"|": "\\|", "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t", "\x7f": "\\u007f"}
# Python takes these for printable, but they draw nothing.
_BLANKS = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0"


def name_cell(name: str, is_short: bool = False) -> str:
    """Escape a text, and quote it if its ends could not be seen otherwise."""
    return _cell(name, is_short, is_quoted=_has_unclear_ends(name))


def value_cells(column: Column, values: list[Value], is_short: bool) -> tuple[list[str], bool]:
    """Return a column's cells, and whether any is rounded. Only short cells are cut or rounded."""
    if column.type == "datetime" and all(value is None or str(value).endswith(_MIDNIGHT) for value in values):
        values = [value.removesuffix(_MIDNIGHT) if isinstance(value, str) else value for value in values]
    exact = {value for value in values if isinstance(value, float)}
    rounded = {value: _rounded(value) for value in exact} if is_short else {}
    if len(set(rounded.values())) < len(exact):
        rounded = {}
    cells = []
    for value in values:
        if isinstance(value, str):
            is_mistakable = column.type in _TEXT_TYPES and bool(_OTHER_VALUE.fullmatch(value))
            cells.append(_cell(value, is_short, is_quoted=is_mistakable or _has_unclear_ends(value)))
        elif not isinstance(value, float):
            cells.append(json.dumps(value))
        elif (
            column.decimals and abs(value) < _LARGEST_FIXED and float(fixed := f"{value:.{column.decimals}f}") == value
        ):
            cells.append(fixed)
        else:
            cells.append(repr(value and rounded.get(value, value)))
    return cells, any(value != near for value, near in rounded.items())


def _rounded(value: float) -> float:
    """Round to 6 decimals or 6 significant digits, whichever keeps more, unless a fraction would then look whole."""
    if not math.isfinite(value) or value.is_integer():
        return value
    near = round(value, _DIGITS) if abs(value) >= 1 else float(f"{value:.{_DIGITS}g}")
    return value if near.is_integer() else near


def _has_unclear_ends(text: str) -> bool:
    return not text or text.startswith((" ", '"')) or text.endswith(" ")


def _cell(text: str, is_short: bool, is_quoted: bool) -> str:
    if is_short and len(text) > SHORT_CELL_CHARS:
        text = text[: SHORT_CELL_CHARS - 1] + "…"
    text = text.translate({ord(one): _escaped(one) for one in set(text) if one in _ESCAPES or not _is_seen(one)})
    return '"' + text.replace('"', '\\"') + '"' if is_quoted else text


def _is_seen(character: str) -> bool:
    return character.isprintable() and character not in _BLANKS


def _escaped(character: str) -> str:
    return _ESCAPES.get(character) or json.dumps(character)[1:-1]
