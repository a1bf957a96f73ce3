"""Mask secrets in the messages that a kernel sends to its Jupyter clients. There is no I/O here."""

import msgspec
from msgspec import Raw

from firecell._agent.streams import decode
from firecell._audit.masking import Masker, StreamMasker
from firecell._kernels.results import MAX_JSON_ITEMS, count_items, without_colour
from firecell._messaging.envelopes import Envelope, Header, StreamContent, host_message, notice
from firecell_guest._wire import WireError

_MAX_OPEN_STREAMS = 64
_PROTOCOL_ONLY = ("status", "clear_output", "kernel_info_reply")
_PROTOCOL_FIELDS = ("status", "comm_id")
_LAST_IN_A_CELL = ("execute_result", "error", "status")
_LEFT_OUT = "a message from the kernel is left out, because it is too complex to mask"


class MessageMasker:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        # By the routing id of their cell, and their name.
        self._streams: dict[tuple[str, str], StreamMasker] = {}

    def masked(self, envelope: Envelope, routing_id: str) -> list[Envelope]:
        """Return the messages to send in place of this one. A stream's last line waits for its end, or its cell's."""
        ends = self._flush(envelope, routing_id) if envelope.type in _LAST_IN_A_CELL else []
        try:
            return [*ends, *self._mask(envelope, routing_id)]
        except (WireError, RecursionError):
            if envelope.channel == "iopub":
                return [*ends, notice(envelope, _LEFT_OUT)]
            error = {"status": "error", "ename": "OutputWithheld", "evalue": _LEFT_OUT, "traceback": []}
            return [envelope._replace(content=msgspec.json.encode(error))]

    def _mask(self, envelope: Envelope, routing_id: str) -> list[Envelope]:
        if envelope.type in _PROTOCOL_ONLY:
            return [envelope]
        if envelope.type == "stream":
            return self._mask_stream(envelope, routing_id)
        if count_items(Raw(envelope.content)) > MAX_JSON_ITEMS:
            raise WireError("it is too complex")
        content = decode(envelope.content, dict[str, object])
        masked = {name: self._mask_field(name, value) for name, value in content.items()}
        return [envelope if masked == content else envelope._replace(content=msgspec.json.encode(masked))]

    def _mask_field(self, name: str, value: object) -> object:
        if name == "traceback" and isinstance(value, list):
            # Its colours can fall inside a secret.
            plain = [without_colour(str(line)) for line in value]
            return value if (masked := self._masker.within(plain)) == plain else masked
        return value if name in _PROTOCOL_FIELDS else self._masker.within(value)

    def _mask_stream(self, envelope: Envelope, routing_id: str) -> list[Envelope]:
        stream = decode(envelope.content, StreamContent)
        key = (routing_id, stream.name)
        self._streams[key] = splitter = self._streams.pop(key, None) or StreamMasker(self._masker)
        if len(self._streams) > _MAX_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]
        text = splitter.feed(stream.text)
        return [envelope._replace(content=msgspec.json.encode(StreamContent(stream.name, text)))] if text else []

    def _flush(self, last: Envelope, routing_id: str) -> list[Envelope]:
        keys = [key for key in self._streams if key[0] == routing_id]
        ends = [StreamContent(key[1], self._streams.pop(key).flush()) for key in keys]
        session = decode(last.header, Header).session if ends else ""
        return [host_message(session, "iopub", "stream", last.parent_header, end) for end in ends if end.text]
