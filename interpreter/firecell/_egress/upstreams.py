"""Call one of the operator's upstreams: what goes out with the credential, and what may come back."""

import functools
import re
import ssl
import string
from pathlib import Path
from urllib.parse import unquote, urljoin

from firecell._config.upstreams import Upstream, format_path, matches, parse_path, parse_pattern
from firecell._egress.errors import EgressFailed, EgressRefused
from firecell._egress.scrubbing import Scrubber, encodings_of, scrub
from firecell._http.forwarding import ReplyFilter
from firecell._http.messages import Headers, ReplyHead, RequestHead, end_to_end, values_of
from firecell._models.network_rules import Target
from firecell_guest._wire.network import PROXY_URL

# Others can override the method or the path, or, as Range does, fetch an echoed credential in pieces.
_PASSED_HEADERS = {
    "accept",
    "accept-language",
    "content-encoding",
    "content-type",
    "git-protocol",
    "idempotency-key",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "if-unmodified-since",
    "user-agent",
}
# A session's cookie is a credential too.
_WITHHELD_HEADERS = ("set-cookie", "set-cookie2", "authentication-info")
# PHP reads a dot at the start of a name as an underscore.
_METHOD_OVERRIDE = re.compile(r"(?:\A|[&;])[ +]*[_.]method\b", re.IGNORECASE)


class PlainReply(ReplyFilter):
    """The filter for a reply that needs no scrubbing."""

    def filter_head(self, reply: ReplyHead) -> ReplyHead:
        return reply._replace(headers=[*end_to_end(reply.headers), *_length_of(reply)])


class UpstreamCall(ReplyFilter):
    """One request to an upstream, and the filter that keeps the credential out of its reply."""

    def __init__(self, upstream: Upstream, request: RequestHead, path_and_query: str) -> None:
        """Check the method, the path and the query. Raises EgressRefused."""
        self._upstream = upstream
        self._request = request
        self._hidden = encodings_of(*upstream.secret_values())
        self._scrubber = Scrubber(self._hidden)
        self._scheme, self.target, self._base = upstream.endpoint
        path, mark, query = path_and_query.partition("?")
        self.path = self._base + self._checked_path(path or "/") + mark + query
        if request.method not in upstream.methods:
            raise EgressRefused(f'the upstream "{upstream.name}" takes only {", ".join(upstream.methods)}')
        if "#" in query or _METHOD_OVERRIDE.search(unquote(query)):
            raise EgressRefused("the query of an upstream cannot have a # or a _method", 400)

    def tls(self) -> ssl.SSLContext | None:
        return _tls_context(self._upstream.ca_file) if self._scheme == "https" else None

    def headers(self) -> Headers:
        upstream = self._upstream
        passed = _PASSED_HEADERS.union(map(str.lower, upstream.pass_headers)) - {upstream.header.lower()}
        return [
            ("Host", authority(self.target, self._scheme)),
            *((name, value) for name, value in end_to_end(self._request.headers) if name.lower() in passed),
            ("Accept-Encoding", "identity"),
            (upstream.header, upstream.header_value),
        ]

    def filter_head(self, reply: ReplyHead) -> ReplyHead:
        headers = end_to_end(reply.headers)
        if any(value.lower() != "identity" for value in values_of(headers, "content-encoding")):
            raise EgressFailed(
                "the upstream compressed its reply unasked, so that cannot be checked for the credential"
            )
        kept = [
            (name, self._via_proxy(value) if name.lower() == "location" else value)
            for name, value in ((self._scrub(name), self._scrub(value)) for name, value in headers)
            if name.lower() not in _WITHHELD_HEADERS
        ]
        return ReplyHead(reply.status, self._scrub(reply.reason), [*kept, *_length_of(reply)])

    def filter_body(self, data: bytes) -> bytes:
        return self._scrubber.feed(data)

    def flush(self) -> bytes:
        return self._scrubber.finish()

    def _scrub(self, text: str) -> str:
        return scrub(text.encode("latin-1"), self._hidden).decode("latin-1")

    def _checked_path(self, path: str) -> str:
        try:
            segments = parse_path(path)
        except ValueError as error:
            raise EgressRefused(str(error), 400) from None
        if not any(matches(parse_pattern(pattern), segments) for pattern in self._upstream.paths):
            paths = ", ".join(self._upstream.paths)[:500]
            raise EgressRefused(f'the upstream "{self._upstream.name}" has only the paths {paths}')
        return format_path(segments)

    def _via_proxy(self, location: str) -> str:
        """Point a redirect within the upstream at the proxy, which checks it again. The host follows none."""
        origin = f"{self._scheme}://{authority(self.target, self._scheme)}"
        try:
            url = urljoin(origin + self.path, location)
        except ValueError:
            return location
        if url.startswith(f"{origin}{self._base}/"):
            url = f"{PROXY_URL}/{self._upstream.name}{url.removeprefix(origin + self._base)}"
        return url.strip(string.whitespace)


def authority(target: Target, scheme: str) -> str:
    return target.url_host if target.port == (443 if scheme == "https" else 80) else str(target)


def _length_of(reply: ReplyHead) -> Headers:
    return [("Content-Length", reply.content_length)] if reply.content_length else []


@functools.cache
def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)
