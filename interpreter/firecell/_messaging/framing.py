"""Jupyter's two WebSocket framings, with no I/O. The JSON of a message is spliced and never decoded."""

import itertools
import struct
from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct

from firecell._errors import InvalidRequest
from firecell._messaging.envelopes import MAX_BUFFERS, Envelope

V1 = "v1.kernel.websocket.jupyter.org"

_JSON_PARTS = 5
_EMPTY = Raw(b"{}")


class _Legacy(Struct):
    header: Raw
    channel: str | None = None
    parent_header: Raw = _EMPTY
    metadata: Raw = _EMPTY
    content: Raw = _EMPTY


def encode_v1(envelope: Envelope) -> bytes:
    parts = envelope.parts
    count = len(parts) + 1
    offsets = itertools.accumulate(map(len, parts), initial=8 * (1 + count))
    return b"".join([struct.pack(f"<{1 + count}Q", count, *offsets), *parts])


def decode_v1(frame: bytes) -> Envelope:
    offsets = _read_offsets(frame, "<", "Q", least=_JSON_PARTS + 1)
    if offsets[-1] != len(frame):
        raise InvalidRequest("the frame's last offset is not its length")
    return Envelope.from_parts(_split(frame, offsets))


def encode_text(envelope: Envelope) -> bytes:
    """Encode a message without buffers in the legacy framing."""
    return msgspec.json.encode({**_legacy_fields(envelope), "buffers": []})


def encode_binary(envelope: Envelope) -> bytes:
    """Encode a message with buffers in the legacy framing."""
    parts = [msgspec.json.encode(_legacy_fields(envelope)), *envelope.buffers]
    offsets = itertools.accumulate(map(len, parts[:-1]), initial=4 * (1 + len(parts)))
    return b"".join([struct.pack(f">{1 + len(parts)}I", len(parts), *offsets), *parts])


def decode_text(text: bytes | str) -> Envelope:
    try:
        sent = msgspec.json.decode(text, type=_Legacy)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"the frame is not a Jupyter message: {error}") from None
    documents = (sent.header, sent.parent_header, sent.metadata, sent.content)
    header, parent_header, metadata, content = map(bytes, documents)
    return Envelope(sent.channel or "shell", header, parent_header, metadata, content)


def decode_binary(frame: bytes) -> Envelope:
    text, *buffers = _split(frame, [*_read_offsets(frame, ">", "I", least=1), len(frame)])
    return decode_text(text)._replace(buffers=buffers)


def _legacy_fields(envelope: Envelope) -> dict[str, object]:
    return {
        "channel": envelope.channel,
        "msg_id": envelope.id,
        "msg_type": envelope.type,
        "header": Raw(envelope.header),
        "parent_header": Raw(envelope.parent_header),
        "metadata": Raw(envelope.metadata),
        "content": Raw(envelope.content),
    }


def _read_offsets(frame: bytes, order: str, width: str, least: int) -> Sequence[int]:
    try:
        (count,) = struct.unpack_from(order + width, frame)
        if not least <= count <= least + MAX_BUFFERS:
            raise InvalidRequest(f"the frame has too few parts, or over {MAX_BUFFERS} buffers")
        table = struct.Struct(f"{order}{1 + count}{width}")
        offsets = table.unpack_from(frame)[1:]
    except struct.error:
        raise InvalidRequest("the frame is too short for its offsets") from None
    if offsets[0] != table.size:
        raise InvalidRequest("the frame's first part does not follow its offsets")
    return offsets


def _split(frame: bytes, offsets: Sequence[int]) -> list[bytes]:
    if any(start > end for start, end in itertools.pairwise(offsets)):
        raise InvalidRequest("the frame's offsets are out of order")
    return [frame[start:end] for start, end in itertools.pairwise(offsets)]
