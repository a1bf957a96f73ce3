"""A call to one of the operator's upstreams: what goes out with the credential, and what may come back."""

import functools
import re
import ssl
from pathlib import Path
from urllib.parse import unquote, urljoin

import h11

from firecell._config.upstream_paths import format_path, matches, parse_path, parse_pattern
from firecell._config.upstreams import Upstream
from firecell._egress.errors import EgressFailed, EgressRefused
from firecell._egress.scrubbing import Scrubber, encodings_of, scrub
from firecell._http.forwarding import Headers, ReplyFilter, end_to_end, values_of
from firecell._models.network_rules import Target
from firecell_guest._wire.network import PROXY_URL

# Others can override the method or the path, or, as Range does, fetch an echoed credential in pieces.
_PASSED_HEADERS = frozenset(
    [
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
    ]
)
# A session's cookie is a credential too.
_KEPT_BACK = (b"set-cookie", b"set-cookie2", b"authentication-info")
# PHP reads a dot at the start of a name as an underscore.
_METHOD_OVERRIDE = re.compile(r"(?:\A|[&;])[ +]*[_.]method\b", re.IGNORECASE)


class UpstreamCall(ReplyFilter):
    def __init__(self, upstream: Upstream, request: h11.Request, path_and_query: str) -> None:
        """Raises Refused."""
        self._upstream = upstream
        self._request = request
        self._hidden = encodings_of(upstream.secret_values())
        self._scheme, self.target, self._base = upstream.endpoint
        path, mark, query = path_and_query.partition("?")
        self.path = self._base + self._checked_path(path or "/") + mark + query
        if request.method.decode() not in upstream.methods:
            raise EgressRefused(f'the upstream "{upstream.name}" takes only {", ".join(upstream.methods)}')
        if "#" in query or _METHOD_OVERRIDE.search(unquote(query)):
            raise EgressRefused("the query of an upstream cannot have a # or a _method", 400)

    def tls(self) -> ssl.SSLContext | None:
        return _tls_context(self._upstream.ca_file) if self._scheme == "https" else None

    def headers(self) -> Headers:
        upstream = self._upstream
        passed = _PASSED_HEADERS.union(map(str.lower, upstream.pass_headers)) - {upstream.header.lower()}
        return [
            (b"Host", authority(self.target, self._scheme).encode()),
            *((name, value) for name, value in end_to_end(self._request) if name.lower().decode() in passed),
            (b"Accept-Encoding", b"identity"),
            (upstream.header.encode(), upstream.header_value.encode()),
        ]

    def head(self, reason: bytes, headers: Headers) -> tuple[bytes, Headers]:
        if any(value.lower() != b"identity" for value in values_of(headers, b"content-encoding")):
            raise EgressFailed(
                "the upstream compressed its reply unasked, so that cannot be checked for the credential"
            )
        kept = [
            (name, self._local(value) if name.lower() == b"location" else value)
            for name, value in ((scrub(name, self._hidden), scrub(value, self._hidden)) for name, value in headers)
            if name.lower() not in _KEPT_BACK
        ]
        return scrub(reason, self._hidden), kept

    def scrubber(self) -> Scrubber:
        return Scrubber(self._hidden)

    def _checked_path(self, path: str) -> str:
        try:
            segments = parse_path(path)
        except ValueError as error:
            raise EgressRefused(str(error), 400) from None
        if not any(matches(parse_pattern(pattern), segments) for pattern in self._upstream.paths):
            paths = ", ".join(self._upstream.paths)[:500]
            raise EgressRefused(f'the upstream "{self._upstream.name}" has only the paths {paths}')
        return format_path(segments)

    def _local(self, location: bytes) -> bytes:
        """The host follows no redirect. A client that follows one within the upstream is checked again."""
        origin = f"{self._scheme}://{authority(self.target, self._scheme)}"
        try:
            url = urljoin(origin + self.path, location.decode("latin-1"))
        except ValueError:
            return location
        if url.startswith(f"{origin}{self._base}/"):
            url = f"{PROXY_URL}/{self._upstream.name}{url.removeprefix(origin + self._base)}"
        return url.encode("latin-1").strip()


def authority(target: Target, scheme: str) -> str:
    return target.url_host if target.port == (443 if scheme == "https" else 80) else str(target)


@functools.cache
def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)
