"""Fit messages to jupyter_server's gateway client, which a binary frame or one over 10 MiB would cut off."""

import msgspec
from msgspec import Raw, Struct

from firecell._messaging.envelopes import COMMS, DISPLAYS, Envelope, notice
from firecell._messaging.framing import encode_text

MAX_FRAME_BYTES = 10 * 2**20

_MAX_KEPT_BYTES = 4096
_NO_BUFFERS = (
    "a widget's binary data is left out, because Jupyter's gateway client cannot receive it; "
    "such widgets work with firecell's kernel provisioner"
)


class _Comm(Struct, omit_defaults=True):
    comm_id: str
    data: dict[str, Raw]
    target_name: str | None = None
    target_module: str | None = None


class _Kept(Struct, omit_defaults=True):
    """What a client needs of a message that is too large, to stay in step."""

    status: str | None = None
    execution_count: int | None = None
    transient: dict[str, Raw] | None = None


class GatewayClientAdapter:
    def __init__(self) -> None:
        self._notified_parent: bytes | None = None

    def frames(self, envelope: Envelope) -> list[bytes]:
        """Encode a message as text frames, each within the limit."""
        sendable = self._without_buffers(envelope) if envelope.buffers else [envelope]
        return [frame for one in sendable for frame in _within_limit(one)]

    def _without_buffers(self, envelope: Envelope) -> list[Envelope]:
        sendable = []
        if envelope.type not in COMMS:
            sendable.append(envelope)
        elif content := _comm_without_buffers(envelope.content):
            # The rest of the widget's state, and so the widgets around it, still work.
            sendable.append(envelope._replace(content=content))
        if self._notified_parent != envelope.parent_header:
            self._notified_parent = envelope.parent_header
            sendable.append(notice(envelope, _NO_BUFFERS))
        return sendable


def _comm_without_buffers(content: bytes) -> bytes | None:
    try:
        comm = msgspec.json.decode(content, type=_Comm)
    except (msgspec.DecodeError, RecursionError):
        return None
    if "buffer_paths" not in comm.data:
        return None
    comm.data["buffer_paths"] = Raw(b"[]")
    return msgspec.json.encode(comm)


def _within_limit(envelope: Envelope) -> list[bytes]:
    frame = encode_text(envelope)
    if len(frame) <= MAX_FRAME_BYTES:
        return [frame]
    reason = (
        f"a message of {len(frame) / 2**20:.1f} MiB is left out, because Jupyter's gateway client "
        f"takes at most {MAX_FRAME_BYTES // 2**20} MiB"
    )
    text = f"[firecell: {reason}]"
    kept = _kept_fields(envelope.content)
    error: dict[str, object] = {"ename": "MessageTooLarge", "evalue": reason, "traceback": [text]}
    if envelope.type in DISPLAYS:
        replacements = [_with(envelope, {**kept, "data": {"text/plain": text}, "metadata": {}})]
    elif envelope.type == "execute_reply":
        content = {**kept, **(error if kept.get("status") == "error" else {"user_expressions": {}})}
        replacements = [notice(envelope, reason), _with(envelope, content)]
    elif envelope.type.endswith("_reply"):
        replacements = [_with(envelope, {"status": "error", **error})]
    elif envelope.type == "error":
        replacements = [_with(envelope, error)]
    elif envelope.type == "execute_input":
        replacements = [_with(envelope, {**kept, "code": f"# {text}"})]
    elif envelope.type == "input_request":
        replacements = [_with(envelope, {"prompt": text, "password": False})]
    else:
        replacements = [notice(envelope, reason)]
    return [encode_text(one) for one in replacements]


def _kept_fields(content: bytes) -> dict[str, object]:
    try:
        kept = msgspec.json.encode(msgspec.json.decode(content, type=_Kept))
        return msgspec.json.decode(kept, type=dict[str, object]) if len(kept) <= _MAX_KEPT_BYTES else {}
    except (msgspec.DecodeError, RecursionError):
        return {}


def _with(envelope: Envelope, content: object) -> Envelope:
    return envelope._replace(metadata=b"{}", content=msgspec.json.encode(content))
