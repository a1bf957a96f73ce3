"""Jupyter messages as the relay carries them: channel, header, parent header, metadata, content, buffers."""

import datetime
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from firecell._agent.streams import decode
from firecell_guest._wire import ROUTING_ID_KEY, WireError


class Message(NamedTuple):
    """A kernel's message. Its content stays bytes until someone wants it."""

    type: str
    parent_id: str
    content: bytes
    truncated: bool = False
    buffers: Sequence[bytes] = ()
    # Empty unless a Jupyter client caused it.
    routing_id: str = ""
    parts: Sequence[bytes] = ()


class _Header(Struct):
    msg_id: str = ""
    msg_type: str = ""
    routing_id: str = field(default="", name=ROUTING_ID_KEY)


class _Metadata(Struct):
    firecell_truncated: bool = False


def parse_message(parts: Sequence[bytes]) -> Message | None:
    try:
        _channel, header, parent, metadata, content, *buffers = parts
        truncated = decode(metadata, _Metadata).firecell_truncated
        cause = decode(parent, _Header)
        kind = decode(header, _Header).msg_type
        return Message(kind, cause.msg_id, content, truncated, buffers, cause.routing_id, parts)
    except (ValueError, WireError):
        return None


def shell_request(session: str, kind: str, content: object, message_id: str | None = None) -> list[bytes]:
    header = {
        "msg_id": message_id or uuid.uuid4().hex,
        "msg_type": kind,
        "session": session,
        "username": "user",
        "date": datetime.datetime.now(datetime.UTC),
        "version": "5.4",
    }
    return [b"shell", msgspec.json.encode(header), b"{}", b"{}", msgspec.json.encode(content)]
