"""Keep a credential out of a reply that repeats it. Stars of the same length take its place."""

import base64
import functools
import html
import json
import re
from urllib.parse import quote, quote_plus

# What the JSON of Go, of Gson and of .NET writes as \u and a number.
_NUMBERED_IN_JSON = (("<>&", "\\u{:04x}"), ("<>&='", "\\u{:04x}"), ("<>&'+`\"", "\\u{:04X}"))


@functools.cache
def encodings_of(*secrets: str) -> frozenset[bytes]:
    """Return the forms in which servers commonly echo secrets: plain, escaped for JSON, a URL or HTML, or base64."""
    found: set[str] = set()
    for secret in secrets:
        in_json = json.dumps(secret)[1:-1]
        found |= {secret, in_json, in_json.replace("/", "\\/"), html.escape(secret)}
        for letters, escape in _NUMBERED_IN_JSON:
            found.add("".join(escape.format(ord(one)) if one in letters else json.dumps(one)[1:-1] for one in secret))
        for in_url in (quote(secret), quote(secret, safe=""), quote_plus(secret)):
            found |= {in_url, re.sub("%..", lambda code: code[0].lower(), in_url)}
        for offset in range(3):
            # Only the letters that no neighbouring byte has a part in.
            first, last = -(-offset * 4 // 3), (offset + len(secret)) * 4 // 3
            padded = bytes(offset) + secret.encode()
            found |= {encode(padded).decode()[first:last] for encode in (base64.b64encode, base64.urlsafe_b64encode)}
    return frozenset(one.encode() for one in found)


class Scrubber:
    """A filter for one stream, which may be cut anywhere. It relies on no encoding having a line break."""

    def __init__(self, hidden: frozenset[bytes]) -> None:
        self._hidden = hidden
        self._most_held = max(map(len, hidden), default=1) - 1
        self._held = self._held_scrubbed = b""

    def feed(self, chunk: bytes) -> bytes:
        text, scrubbed = self._held + chunk, bytearray(self._held_scrubbed + chunk)
        for encoding in self._hidden:
            start = text.find(encoding)
            while start >= 0:
                scrubbed[start : start + len(encoding)] = b"*" * len(encoding)
                start = text.find(encoding, start + 1)
        # Holding back only what begins like the credential would let code guess it, letter by letter.
        cut = max(len(text) - self._most_held, text.rfind(b"\n") + 1)
        self._held, self._held_scrubbed = text[cut:], bytes(scrubbed[cut:])
        return bytes(scrubbed[:cut])

    def finish(self) -> bytes:
        return self._held_scrubbed


def scrub(text: bytes, hidden: frozenset[bytes]) -> bytes:
    scrubber = Scrubber(hidden)
    return scrubber.feed(text) + scrubber.finish()
