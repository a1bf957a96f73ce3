"""What a tool answers: text for the model, pictures, and the same outcome as data."""

import base64
import struct
from dataclasses import dataclass, field
from typing import Any

from mcp import types

from firecell._models.text.fitting import notice

# Models' APIs refuse a whole conversation over one picture that is past such limits, or is not what it claims to be.
MAX_PICTURE_BYTES = 3 * 2**20
_MAX_PICTURE_SIDE = 8000
_SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"WEBP",
}
PICTURE_TYPES = tuple(_SIGNATURES)


@dataclass
class ToolReply:
    """A tool's answer. `loss` is lost state, which the model must hear of even if it has cancelled the call."""

    text: str
    data: dict[str, Any] | None = None
    pictures: list[types.ImageContent] = field(default_factory=list)
    is_error: bool = False
    loss: str | None = None

    def to_result(self, notices: list[str]) -> types.CallToolResult:
        text = "\n".join([*map(notice, notices), self.text])
        # Some clients give the model the data alone.
        data = {"notices": notices, **self.data} if notices and self.data is not None else self.data
        content: list[types.ContentBlock] = [types.TextContent(text=text), *self.pictures]
        return types.CallToolResult(content=content, structured_content=data, is_error=self.is_error)


def picture_type(content: bytes) -> str | None:
    starts = {"image/webp": 8}
    return next((mime for mime, mark in _SIGNATURES.items() if content.startswith(mark, starts.get(mime, 0))), None)


def picture(content: bytes) -> types.ImageContent | None:
    """Encode a picture, or return None if a model could not be shown it."""
    if not (mime := picture_type(content)) or not 24 <= len(content) <= MAX_PICTURE_BYTES:
        return None
    if mime == "image/png" and max(struct.unpack_from(">II", content, 16)) > _MAX_PICTURE_SIDE:
        return None
    return types.ImageContent(data=base64.b64encode(content).decode(), mime_type=mime)
