"""The parts of a variable's value that a program may pass on alone, such as the token in `Bearer TOKEN`."""

import contextlib
import json
import re
from collections.abc import Iterator
from urllib.parse import unquote

URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)@")

_MIN_LINE_CHARS = 16
# The closing quote is optional, or one that is missing would be sought again from each later quote.
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*"?)(\s*:)?')
_FIELD_NAME = re.compile(r"""(?<![^\s"'{,;&?])[A-Za-z_-]+["']?\s?[=:](?![=,;&]|//|$)""")
# A password may hold what would end a field elsewhere, so each of these is tried alone.
_SEPARATORS = tuple(map(re.compile, (";", "&", ",", r"\s")))
_ANY_SEPARATOR = re.compile(r"""://|[\s"'{}\[\](),;&?@:=]""")
# As in `PATH`, whose folders would otherwise be masked in every command.
_FOLDERS = re.compile(r"/[a-z0-9._/:-]*")


def parts_of(value: str) -> set[str]:
    """Return the value, its lines, the strings of its JSON, and their words and fields without the fields' names."""
    parts = set()
    for text in {value, *_json_strings(value)}:
        lines = [line for line in text.splitlines() if len(line) >= _MIN_LINE_CHARS]
        fields = {*_fields(text), *(found[2] for found in URL_PASSWORD.finditer(text))}
        parts |= {text, *lines, *fields, *map(unquote, fields)}
    return parts


def _json_strings(value: str) -> Iterator[str]:
    for string, colon in _JSON_STRING.findall(value):
        if not colon:
            with contextlib.suppress(ValueError):
                yield json.loads(string)


def _fields(text: str) -> Iterator[str]:
    pieces = {piece for separator in _SEPARATORS for piece in separator.split(text)}
    fields = {piece[name.end() :] if (name := _FIELD_NAME.match(piece)) else piece for piece in pieces}
    words = _ANY_SEPARATOR.split(_FIELD_NAME.sub(" ", text))
    yield from (field for field in {*fields, *words} if not _FOLDERS.fullmatch(field))
    yield from (part for word in words for part in word.split("/") if len(part) >= _MIN_LINE_CHARS)
