"""Turn a MIME bundle from a kernel into a Result."""

import binascii
import re
from typing import Any, TypeVar

import msgspec

from firecell._models.charts import Chart
from firecell._models.executions import Result
from firecell._models.tables import Table

Model = TypeVar("Model")

MAX_JSON_DEPTH = 100

_TABLE_MIME = "application/vnd.firecell.table+json"
_CHART_MIME = "application/vnd.firecell.chart+json"
_BASE64_MIMES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_KINDS = {
    **dict.fromkeys((*_BASE64_MIMES, "image/svg+xml"), "image"),
    "text/html": "html",
    "text/markdown": "markdown",
    "application/json": "json",
}
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def without_colour(text: str) -> str:
    return _COLOUR_CODES.sub("", text)


def to_result(bundle: dict[str, Any]) -> Result:
    mime = {name: value for name, value in bundle.items() if _is_sound(name, value)}
    table = _take(mime, _TABLE_MIME, Table)
    chart = _take(mime, _CHART_MIME, Chart)
    plain_kind = next((kind for name, kind in _KINDS.items() if name in mime), "text")
    kind = "table" if table else "chart" if chart else plain_kind
    text = without_colour(mime.get("text/plain", ""))
    if unsound := bundle.keys() - mime.keys() - {_TABLE_MIME, _CHART_MIME}:
        text += f"\n[firecell: malformed {', '.join(sorted(unsound))[:200]} left out]"
    return Result(kind=kind, text=text, mime=mime, table=table, chart=chart)


def _take(mime: dict[str, Any], name: str, model: type[Model]) -> Model | None:
    try:
        return msgspec.convert(mime.pop(name), model)
    except (KeyError, msgspec.ValidationError):
        return None


def _is_sound(name: str, value: object) -> bool:
    if name in _BASE64_MIMES:
        try:
            return isinstance(value, str) and bool(binascii.a2b_base64(value))
        except ValueError:
            return False
    if name.startswith(("text/", "image/")):
        return isinstance(value, str)
    return _is_shallow(value)


def _is_shallow(value: object) -> bool:
    """Deeper values could be decoded here and yet overflow the stack of whoever encodes or reads them next."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return True
        level = [child for container in containers for child in container]
    return False
