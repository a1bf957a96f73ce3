"""Whole Jupyter messages between clients and a kernel: what may pass, and in what form. There is no I/O here.

A client's `msg_id` is left alone, because output widgets name it inside their own messages. Instead the host adds a
routing id to the header. The kernel repeats that in the parent of all that follows, and it alone says whose a message
is.
"""

import contextvars
import datetime
import re
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from firecell._agent.streams import decode
from firecell._errors import InvalidRequest
from firecell._models.audit import Submission
from firecell_guest._wire import CHART_MIME, MAX_PARTS, ROUTING_ID_KEY, TABLE_MIME, WireError

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_BUFFERS = MAX_PARTS - 5
COMMS = frozenset({"comm_open", "comm_msg", "comm_close"})
DISPLAYS = frozenset({"display_data", "update_display_data", "execute_result"})

_MAX_HEADER_BYTES = 8192
_VERSION = "5.4"
_SHELL_REQUESTS = ("execute", "complete", "inspect", "is_complete", "history", "kernel_info", "comm_info")
_SUBSHELL_REQUESTS = ("create_subshell", "delete_subshell", "list_subshell")
_CONTROL_REQUESTS = ("kernel_info", "interrupt", "shutdown", "debug", "usage", *_SUBSHELL_REQUESTS)
# ipykernel would also run a cell that came on control, out of turn.
_FROM_CLIENTS = {
    "shell": {*(f"{name}_request" for name in _SHELL_REQUESTS), *COMMS},
    "control": {f"{name}_request" for name in _CONTROL_REQUESTS},
    "stdin": {"input_reply"},
}
_FROM_KERNELS = {
    "shell": {f"{name}_reply" for name in _SHELL_REQUESTS},
    "control": {f"{name}_reply" for name in _CONTROL_REQUESTS},
    "stdin": {"input_request"},
    "iopub": {"status", "execute_input", "stream", "error", "clear_output", "debug_event", *DISPLAYS, *COMMS},
}

_Name = Annotated[str, Meta(max_length=256)]


class Envelope(NamedTuple):
    """A channel, four encoded JSON objects, and buffers. For a client, `type` and `id` repeat the header's."""

    channel: str
    header: bytes
    parent_header: bytes
    metadata: bytes
    content: bytes
    buffers: Sequence[bytes] = ()
    type: str = ""
    id: str = ""

    @property
    def parts(self) -> list[bytes]:
        """The parts in the order in which the relay and the v1 framing carry them."""
        return [self.channel.encode(), self.header, self.parent_header, self.metadata, self.content, *self.buffers]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    @classmethod
    def from_parts(cls, parts: Sequence[bytes]) -> "Envelope":
        channel, header, parent_header, metadata, content, *buffers = parts
        return cls(channel.decode(errors="replace"), header, parent_header, metadata, content, buffers)


class Header(Struct):
    msg_id: _Name = ""
    msg_type: _Name = ""
    session: _Name = ""
    username: _Name = ""
    version: _Name = ""
    subshell_id: _Name | None = None


class _KernelHeader(Struct):
    msg_id: Annotated[str, Meta(min_length=1, max_length=256)]
    msg_type: str
    date: datetime.datetime


class _Object(Struct):
    """Any JSON object. Decoding to this checks the syntax and builds nothing."""


class _Execute(Struct):
    code: str
    silent: bool = False
    stop_on_error: bool = True


class StreamContent(Struct):
    name: str
    text: str


class _RawStream(Struct):
    name: _Name
    text: Raw


class ClientRequest(NamedTuple):
    """A client's message. `envelope` is for the kernel, and `parent` is the parent header of its answers."""

    envelope: Envelope
    header: Header
    parent: bytes
    routing_id: str
    refusal: str | None = None
    stops_on_error: bool = False
    is_silent: bool = False
    # What it asks to have evaluated, if anything, and the context in which its client sent it.
    submission: Submission | None = None
    context: contextvars.Context | None = None

    @property
    def type(self) -> str:
        return self.header.msg_type


def read_request(envelope: Envelope, routing_id: str) -> ClientRequest:
    """Validate a client's message and add its routing id. A fault is a `refusal`, but a broken header raises."""
    try:
        if len(envelope.header) > _MAX_HEADER_BYTES:
            raise WireError(f"it is over {_MAX_HEADER_BYTES} bytes")
        header = decode(envelope.header, Header)
        if not (header.msg_id and header.msg_type):
            raise WireError("it needs `msg_id` and `msg_type`")
        fields = _fields(envelope.header)
    except WireError as error:
        raise InvalidRequest(f"the message's header cannot be used: {error}") from None
    fields.pop(ROUTING_ID_KEY, None)
    # With any other version, the kernel would translate the message into another type.
    version = header.version if re.fullmatch(r"5\.\d+", header.version) else _VERSION
    fields |= {"session": header.session, "username": header.username, "version": version}
    tagged = envelope._replace(header=msgspec.json.encode({**fields, ROUTING_ID_KEY: routing_id}), parent_header=b"{}")
    request = ClientRequest(tagged, header, msgspec.json.encode(fields), routing_id)
    if header.msg_type not in _FROM_CLIENTS.get(envelope.channel, ()):
        return request._replace(refusal=f"{header.msg_type!r} cannot be sent on {envelope.channel[:20]!r}")
    if envelope.size > MAX_MESSAGE_BYTES or len(envelope.buffers) > MAX_BUFFERS:
        return request._replace(refusal=f"it is over {MAX_MESSAGE_BYTES // 2**20} MiB or {MAX_BUFFERS} buffers")
    try:
        _check_objects(envelope.metadata, envelope.content)
        return _as_cell(request) if request.type == "execute_request" else request
    except WireError as error:
        return request._replace(refusal=str(error))


def _as_cell(request: ClientRequest) -> ClientRequest:
    cell = decode(request.envelope.content, _Execute)
    content = {name: value for name, value in _fields(request.envelope.content).items() if "firecell" not in name}
    if request.header.subshell_id is None:
        # The kernel would abort whatever came next, from anyone. The host aborts only this client's cells.
        content["stop_on_error"] = False
    return request._replace(
        envelope=request.envelope._replace(content=msgspec.json.encode(content)),
        stops_on_error=cell.stop_on_error and not cell.silent,
        is_silent=cell.silent,
    )


def read_from_kernel(parts: Sequence[bytes], session: str) -> tuple[Envelope, Header] | None:
    """Return a kernel's message, made safe to splice into JSON, and its parent header.

    Return None if it is not for clients, and raise WireError if it is broken.
    """
    sent = Envelope.from_parts(parts)
    if max(len(sent.header), len(sent.parent_header)) > 2 * _MAX_HEADER_BYTES:
        raise WireError("a header is too long")
    header = decode(sent.header, _KernelHeader)
    if header.msg_type not in _FROM_KERNELS.get(sent.channel, ()):
        return None
    parent, parent_fields = decode(sent.parent_header, Header), _fields(sent.parent_header)
    parent_fields.pop(ROUTING_ID_KEY, None)
    _check_objects(sent.metadata, sent.content)
    if header.msg_type == "stream" and bytes(memoryview(decode(sent.content, _RawStream).text)[:1]) != b'"':
        raise WireError("a stream has no text")
    envelope = sent._replace(
        header=_header(header.msg_id, header.msg_type, session, header.date),
        parent_header=msgspec.json.encode(parent_fields),
        content=_without_private_entries(header.msg_type, sent.content),
        type=header.msg_type,
        id=header.msg_id,
    )
    return envelope, parent


def host_message(session: str, channel: str, kind: str, parent: bytes, content: object) -> Envelope:
    """Build a message that the host sends in the kernel's name."""
    message_id = uuid.uuid4().hex
    header = _header(message_id, kind, session, datetime.datetime.now(datetime.UTC))
    return Envelope(channel, header, parent, b"{}", msgspec.json.encode(content), (), kind, message_id)


def notice(in_place_of: Envelope, text: str) -> Envelope:
    """Build a line on stderr, under the cell that a missing message belongs to."""
    # JupyterLab drops the messages that it is still handling when the session changes.
    session = decode(in_place_of.header, Header).session
    return host_message(session, "iopub", "stream", in_place_of.parent_header, notice_content(text))


def notice_content(text: str) -> dict[str, str]:
    return {"name": "stderr", "text": f"\n[firecell: {text}]\n"}


def with_parent_id(envelope: Envelope, parent_id: str) -> Envelope:
    parent = {**_fields(envelope.parent_header), "msg_id": parent_id}
    return envelope._replace(parent_header=msgspec.json.encode(parent))


def _header(message_id: str, kind: str, session: str, date: datetime.datetime) -> bytes:
    names = {"msg_id": message_id, "msg_type": kind, "session": session, "username": "user"}
    return msgspec.json.encode({**names, "date": date, "version": _VERSION})


def _fields(document: bytes | Raw) -> dict[str, Any]:
    """Split a JSON object into its fields, whose values stay encoded."""
    _check_text(bytes(document))
    return decode(document, dict[str, Raw])


def _check_objects(*documents: bytes) -> None:
    for document in documents:
        _check_text(document)
        decode(document, _Object)


def _check_text(document: bytes) -> None:
    """Require UTF-8. msgspec does not check what it skips, and a WebSocket closes on a bad byte."""
    try:
        document.isascii() or document.decode()
    except UnicodeDecodeError:
        raise WireError("it is not UTF-8") from None


def _without_private_entries(kind: str, content: bytes) -> bytes:
    if b"firecell" not in content or not (kind in DISPLAYS or kind == "execute_reply"):
        return content
    fields = _fields(content)
    fields.pop("firecell_line", None)
    if "data" in fields:
        fields["data"] = {
            name: value for name, value in _fields(fields["data"]).items() if name not in (TABLE_MIME, CHART_MIME)
        }
    return msgspec.json.encode(fields)
