"""Sanitize all that a client may render in a message. Each object is encoded again, so no key comes twice."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from firecell._agent.streams import decode
from firecell._jupyter.sanitize.bundles import sanitize_bundle
from firecell._jupyter.sanitize.markup import MarkupSanitizer
from firecell._jupyter.sanitize.widgets import WidgetSanitizer
from firecell._messaging.envelopes import DISPLAYS, MAX_MESSAGE_BYTES, Envelope, notice
from firecell_guest._wire import WireError

_COMMS = ("comm_open", "comm_msg")
_RENDERED = frozenset({*DISPLAYS, *_COMMS, "execute_reply", "inspect_reply", "kernel_info_reply"})
_MAX_BUNDLES = 64


class _HelpLink(Struct):
    text: str
    url: str


class OutputSanitizer:
    """The sanitizer for one client's messages. It remembers widgets, so keep it while the client is attached."""

    def __init__(self) -> None:
        self._widgets = WidgetSanitizer()

    def sanitize(self, envelope: Envelope) -> Envelope:
        if envelope.type not in _RENDERED:
            return envelope
        try:
            content = msgspec.json.encode(self._content(envelope, MarkupSanitizer()))
            if len(content) > MAX_MESSAGE_BYTES:
                raise WireError(f"it would be over {MAX_MESSAGE_BYTES // 2**20} MiB")
        except (WireError, RecursionError) as error:
            return _placeholder(envelope, f"a message is left out, because it cannot be made harmless: {error}")
        return envelope._replace(content=content)

    def _content(self, envelope: Envelope, markup: MarkupSanitizer) -> dict[str, Any]:
        if envelope.type == "execute_reply":
            return _reply(envelope.content, markup)
        if envelope.type == "kernel_info_reply":
            return _kernel_info(envelope.content)
        if envelope.type not in _COMMS:
            return _with_sanitized_data(envelope.content, markup)
        fields: dict[str, Any] = decode(envelope.content, dict[str, Raw])
        # JupyterLab would load this module, if its page had a loader.
        fields.pop("target_module", None)
        if "data" in fields:
            fields["data"] = self._widgets.sanitize_data(
                decode(fields.get("comm_id", b""), str), fields["data"], markup
            )
        return fields


def _with_sanitized_data(document: bytes | Raw, markup: MarkupSanitizer) -> dict[str, Any]:
    fields: dict[str, Any] = decode(document, dict[str, Raw])
    fields.pop("__proto__", None)
    if "data" in fields:
        fields["data"] = sanitize_bundle(fields["data"], markup)
    return fields


def _reply(content: bytes, markup: MarkupSanitizer) -> dict[str, Any]:
    fields: dict[str, Any] = decode(content, dict[str, Raw])
    if "payload" in fields:
        payloads = decode(fields["payload"], list[Raw])[:_MAX_BUNDLES]
        fields["payload"] = [_with_sanitized_data(one, markup) for one in payloads]
    if "user_expressions" in fields:
        values = decode(fields["user_expressions"], dict[str, Raw])
        if len(values) > _MAX_BUNDLES**2:
            raise WireError("it has too many expressions")
        fields["user_expressions"] = {name: _with_sanitized_data(one, markup) for name, one in values.items()}
    return fields


def _kernel_info(content: bytes) -> dict[str, Any]:
    """Keep only HTTPS links, since JupyterLab's Help menu opens those that a kernel lists."""
    fields: dict[str, Any] = decode(content, dict[str, Raw])
    if "help_links" in fields:
        links = decode(fields["help_links"], list[_HelpLink])
        fields["help_links"] = [link for link in links if link.url.startswith("https://")]
    return fields


def _placeholder(envelope: Envelope, reason: str) -> Envelope:
    """Replace a message with a notice, or with an error if a client waits for it as a reply."""
    if envelope.channel == "iopub":
        return notice(envelope, reason)
    error = {"status": "error", "execution_count": None, "ename": "Refused", "evalue": reason, "traceback": [reason]}
    return envelope._replace(content=msgspec.json.encode(error))
