"""Mask secrets in what a kernel says to its Jupyter clients. There is no I/O here."""

import msgspec
from msgspec import Raw, Struct

from firecell._backends.door import decode
from firecell._core.envelopes import Envelope, Header, made_up, notice
from firecell._core.results import MAX_JSON_ITEMS, count_items
from firecell._oversight.masking import Masker, Splitter
from firecell_guest._wire import WireError

_MAX_OPEN_STREAMS = 64
_PROTOCOL_ONLY = ("status", "clear_output", "kernel_info_reply")
_LEFT_OUT = "a message from the kernel is left out, because it is too complex to mask"


class _Stream(Struct):
    name: str
    text: str


class MessageMasker:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        # By parent header and name.
        self._streams: dict[tuple[bytes, str], Splitter] = {}

    def masked(self, envelope: Envelope) -> list[Envelope]:
        """The end of a stream's text may be held back until its cell's next status."""
        if envelope.type == "status":
            return [*self._flush(envelope), envelope]
        if envelope.type in _PROTOCOL_ONLY:
            return [envelope]
        try:
            if envelope.type == "stream":
                return self._mask_stream(envelope)
            if count_items(Raw(envelope.content)) <= MAX_JSON_ITEMS:
                content = decode(envelope.content, dict[str, object])
                masked = {
                    name: item if name == "status" else self._masker.within(item) for name, item in content.items()
                }
                return [envelope if masked == content else envelope._replace(content=msgspec.json.encode(masked))]
        except (WireError, RecursionError):
            pass
        if envelope.channel == "iopub":
            return [notice(envelope, _LEFT_OUT)]
        error = {"status": "error", "ename": "OutputWithheld", "evalue": _LEFT_OUT, "traceback": []}
        return [envelope._replace(content=msgspec.json.encode(error))]

    def _mask_stream(self, envelope: Envelope) -> list[Envelope]:
        stream = decode(envelope.content, _Stream)
        key = (bytes(envelope.parent_header), stream.name)
        self._streams[key] = splitter = self._streams.pop(key, None) or Splitter(self._masker)
        if len(self._streams) > _MAX_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]
        text = splitter.feed(stream.text)
        return [envelope._replace(content=msgspec.json.encode(_Stream(stream.name, text)))] if text else []

    def _flush(self, status: Envelope) -> list[Envelope]:
        parent = bytes(status.parent_header)
        ends = [(key[1], self._streams.pop(key).flush()) for key in list(self._streams) if key[0] == parent]
        session = decode(status.header, Header).session if ends else ""
        return [made_up(session, "iopub", "stream", parent, _Stream(name, text)) for name, text in ends if text]
