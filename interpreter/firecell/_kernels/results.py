"""Turn a MIME bundle from a kernel into a Result."""

import binascii
import contextlib
import itertools
import re
from typing import Any

from msgspec import Raw

from firecell._agent.streams import decode
from firecell._models.charts import Chart
from firecell._models.executions import Result
from firecell._models.tables import Table
from firecell_guest._wire import CHART_MIME, TABLE_MIME, WireError

MimeBundle = dict[str, Raw]

MAX_JSON_DEPTH = 100
MAX_JSON_ITEMS = 500_000
_MAX_TYPES = 64
_MAX_METADATA_BYTES = 4096
_BYTES_PER_ITEM = 16

_MODELS: dict[str, type[Any]] = {TABLE_MIME: Table, CHART_MIME: Chart}
_BASE64_MIMES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_KINDS = {
    **dict.fromkeys((*_BASE64_MIMES, "image/svg+xml"), "image"),
    "text/html": "html",
    "text/markdown": "markdown",
    "application/json": "json",
}
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PLACEHOLDER = re.compile(r"<IPython\.core\.display\.\w+ object>")


def without_colour(text: str) -> str:
    return _COLOUR_CODES.sub("", text)


def decoded_size(bundle: MimeBundle) -> int:
    """Estimate the bytes that the bundle takes once decoded."""
    return sum(len(name) + len(value) + _BYTES_PER_ITEM * (1 + count_items(value)) for name, value in bundle.items())


def text_result(text: str) -> Result:
    return Result(kind="text", text=text, mime={"text/plain": text})


def to_result(bundle: MimeBundle, metadata: Raw | None = None, is_value: bool = False) -> Result:
    mime: dict[str, Any] = {}
    room = MAX_JSON_ITEMS
    for name, raw in itertools.islice(bundle.items(), _MAX_TYPES):
        # Counted before decoding: a few megabytes of brackets would hold up every other sandbox for seconds.
        if (items := count_items(raw)) <= room:
            room -= items
            with contextlib.suppress(WireError):
                value: Any = decode(raw, _MODELS.get(name, object))
                if name in _MODELS or _is_valid(name, value):
                    mime[name] = value
    left_out = ", ".join(sorted(bundle.keys() - mime.keys()))[:200]
    table, chart = mime.pop(TABLE_MIME, None), mime.pop(CHART_MIME, None)
    plain_kind = next((kind for name, kind in _KINDS.items() if name in mime), "text")
    text = without_colour(mime.get("text/plain", ""))
    if _PLACEHOLDER.fullmatch(text):
        text = mime.get("text/markdown") or mime.get("text/latex") or text
    if left_out:
        text += f"\n[firecell: left out as malformed or too complex: {left_out}]"
    kind = "table" if table else "chart" if chart else plain_kind
    return Result(
        kind=kind, text=text, mime=mime, table=table, chart=chart, is_value=is_value, metadata=_metadata(metadata)
    )


def _metadata(raw: Raw | None) -> dict[str, Any]:
    with contextlib.suppress(WireError):
        if raw and len(raw) <= _MAX_METADATA_BYTES and _is_shallow(value := decode(raw, dict[str, Any])):
            return value
    return {}


def count_items(raw: Raw) -> int:
    """Return an upper bound on the work of decoding a value, in which a list or an object counts as four items."""
    if bytes(memoryview(raw)[:1]) not in (b"[", b"{"):
        return 0
    text = bytes(raw)
    if (items := _punctuation(text)) <= MAX_JSON_ITEMS // 2:
        return items
    # A closer look, since what is inside strings is no work.
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    return items if text.count(b'"') > 2 * MAX_JSON_ITEMS else _punctuation(b"".join(text.split(b'"')[::2]))


def _punctuation(text: bytes) -> int:
    return text.count(b",") + 4 * (text.count(b"[") + text.count(b"{"))


def _is_valid(name: str, value: object) -> bool:
    if name in _BASE64_MIMES:
        try:
            return isinstance(value, str) and bool(binascii.a2b_base64(value))
        except ValueError:
            return False
    if name.startswith(("text/", "image/")):
        return isinstance(value, str)
    return _is_shallow(value)


def _is_shallow(value: object) -> bool:
    """Check the depth, since a deeper value could be decoded here and yet overflow the stack of its next reader."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return True
        level = [child for container in containers for child in container]
    return False
