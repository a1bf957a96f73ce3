"""A Jupyter session whose messages are valid UTF-8, and within the size that the relay carries."""

import contextlib
import json
import os
import uuid
from typing import Any

import msgspec
from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session

from firecell_guest._wire import CHART_MIME

MAX_MESSAGE_BYTES = 16 * 2**20
_KEPT_CHARS = 2**16
_to_json = json.JSONEncoder(default=json_default, ensure_ascii=False, allow_nan=False).encode


class BoundedSession(Session):
    def __init__(self, **options: Any) -> None:
        # Sending without a copy would start a thread of pyzmq's, which a frozen fork could not keep.
        super().__init__(pack=pack, copy_threshold=2**62, **options)

    def renew(self, key: bytes) -> None:
        """Make this copy of the template's session a new one."""
        self.key = key
        self.session = str(uuid.uuid4())
        self.pid = os.getpid()

    def serialize(self, msg: dict[str, Any], ident: list[bytes] | bytes | None = None) -> list[bytes]:
        parts = super().serialize(msg, ident)
        if sum(map(len, parts)) <= MAX_MESSAGE_BYTES:
            return parts
        metadata = {**msg["metadata"], "firecell_truncated": True}
        return super().serialize({**msg, "content": _shrunk(msg["content"]), "metadata": metadata}, ident)


def pack(value: dict[str, Any]) -> bytes:
    if isinstance(bundle := value.get("data"), dict) and CHART_MIME in bundle:
        # Many times quicker at numbers. Only here, since it writes NaN as null and Jupyter does not.
        with contextlib.suppress(TypeError, ValueError):
            return msgspec.json.encode(value, enc_hook=json_default)
    try:
        text = _to_json(value)
    except (TypeError, ValueError):
        text = json.dumps(json_clean(value), default=json_default, ensure_ascii=False)
    return text.encode(errors="replace")


def _shrunk(content: dict[str, Any]) -> dict[str, Any]:
    if "traceback" in content:
        return {
            **content,
            "evalue": _head_and_tail(content["evalue"]),
            "traceback": [_head_and_tail("\n".join(content["traceback"]))],
        }
    if isinstance(content.get("data"), dict):
        note = f"[firecell: this output is over {MAX_MESSAGE_BYTES // 2**20} MiB, so only its text is kept]"
        text = _head_and_tail(str(content["data"].get("text/plain", "")))
        chart = {CHART_MIME: content["data"][CHART_MIME]} if CHART_MIME in content["data"] else {}
        kept = chart if len(pack(chart)) < MAX_MESSAGE_BYTES // 2 else {}
        return {**content, "data": {"text/plain": f"{note}\n{text}", **kept}, "metadata": {}}
    return content


def _head_and_tail(text: str) -> str:
    cut = len(text) - 2 * _KEPT_CHARS
    if cut <= 0:
        return text
    return f"{text[:_KEPT_CHARS]}\n[firecell: {cut:,} characters cut]\n{text[-_KEPT_CHARS:]}"
