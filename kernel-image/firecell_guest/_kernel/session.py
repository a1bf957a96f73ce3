"""Keep the kernel's messages within the size that the relay carries, and in valid UTF-8."""

import json
import os
import uuid
from typing import Any

from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session

MAX_MESSAGE_BYTES = 16 * 2**20
_KEPT_CHARS = 2**16


class BoundedSession(Session):
    def __init__(self, **options: Any) -> None:
        super().__init__(pack=_pack, **options)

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


def _pack(value: object) -> bytes:
    try:
        text = json.dumps(value, default=json_default, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(json_clean(value), default=json_default, ensure_ascii=False)
    return text.encode(errors="replace")


def _shrunk(content: dict[str, Any]) -> dict[str, Any]:
    if "traceback" in content:
        return {**content, "evalue": _ends(content["evalue"]), "traceback": [_ends("\n".join(content["traceback"]))]}
    if isinstance(content.get("data"), dict):
        note = f"[firecell: this output is over {MAX_MESSAGE_BYTES // 2**20} MiB, so only its text is kept]"
        text = _ends(str(content["data"].get("text/plain", "")))
        return {**content, "data": {"text/plain": f"{note}\n{text}"}, "metadata": {}}
    return content


def _ends(text: str) -> str:
    cut = len(text) - 2 * _KEPT_CHARS
    if cut <= 0:
        return text
    return f"{text[:_KEPT_CHARS]}\n[firecell: {cut:,} characters cut]\n{text[-_KEPT_CHARS:]}"
