"""Which headers pass between a client and a sandbox's server, and what a browser is told about the reply. No I/O."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from firecell._http.messages import HOP_BY_HOP, Headers, end_to_end, value_of, values_of

LINK_PARAMETER = "firecell_link"
LINK_COOKIE = "firecell-link"
SECURE_LINK_COOKIE = f"__Host-{LINK_COOKIE}"

# What is meant for the gateway, and what a reverse proxy in front of it says of the client.
_NOT_FOR_THE_GUEST = re.compile(
    "(firecell|e2b|x-forwarded|x-original|x-auth-request|x-amzn-oidc|x-goog-iap|cf-access)-.*|forwarded|x-real-ip"
)
# Orders to such a proxy, and those that a browser applies to a whole domain or keeps for long.
_NOT_FROM_THE_GUEST = re.compile(
    "(firecell|x-accel|x-lighttpd|x-reproxy)-.*|x-sendfile.*|x-request-id|surrogate-.*|.*cdn-cache-control|alt-svc|"
    "clear-site-data|nel|report-to|strict-transport-security|service-worker-allowed|origin-agent-cluster|"
    "cross-origin-opener-policy"
)
_SAFE_ON_THE_GATEWAYS_ORIGIN = re.compile(
    "accept-ranges|allow|cache-control|content-(disposition|encoding|language|range|security-policy|type)|date|etag|"
    "expires|last-modified|mcp-.*|retry-after|sec-websocket-.*|server|vary|x-(?!content-type-options).*"
)
_CROSS_ORIGIN_GRANT = re.compile("access-control-.*|cross-origin-resource-policy|timing-allow-origin")
_TEXT = re.compile(r"[\t\x20-\x7e\x80-\xff]*")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1?")
_IN_A_URL = "!#$%&'()*+,/:;=?@[]~"
# Without `allow-same-origin`, the page has an origin that is equal to no other.
_OPAQUE = "sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads"


def cookies_of(headers: Headers) -> list[str]:
    """Return each cookie as NAME=VALUE."""
    return [cookie for value in values_of(headers, "cookie") for cookie in map(str.strip, value.split(";")) if cookie]


def is_link_cookie(cookie: str) -> bool:
    return cookie.partition("=")[0].strip() in (LINK_COOKIE, SECURE_LINK_COOKIE)


def _filtered(headers: Headers, unwanted: re.Pattern[str]) -> Headers:
    """Keep the end-to-end headers whose names are not `unwanted`, and whose values have no control character."""

    def passes(name: str) -> bool:
        # Some servers and proxies take an underscore for a hyphen.
        name = name.lower().replace("_", "-")
        return not (name in HOP_BY_HOP or name.startswith("proxy-") or unwanted.fullmatch(name))

    return [(name, value) for name, value in end_to_end(headers) if passes(name) and _TEXT.fullmatch(value)]


def _without_secrets(headers: Headers, is_secret: Callable[[str], bool]) -> Headers:
    return [
        (name, value)
        for name, value in _filtered(headers, _NOT_FOR_THE_GUEST)
        if name.lower() not in ("cookie", "referer") and not is_secret(value.rpartition(" ")[2])
    ]


def _split_if_local(location: str, port: int) -> SplitResult | None:
    """Split a URL if it names this port of the sandbox's loopback, or else return None."""
    try:
        parts = urlsplit(location)
        is_local = parts.scheme == "http" and _LOOPBACK.fullmatch(parts.hostname or "") and (parts.port or 80) == port
    except ValueError:
        return None
    return parts if is_local else None


def _path_and_after(parts: SplitResult) -> str:
    rest = (parts.path or "/") + f"?{parts.query}" * bool(parts.query) + f"#{parts.fragment}" * bool(parts.fragment)
    return quote(rest.encode("latin-1"), _IN_A_URL)


@dataclass(frozen=True)
class PathHeaderPolicy:
    """The rules for an app under `prefix` on the gateway's own origin, of which it must get nothing."""

    port: int
    prefix: str
    is_secret: Callable[[str], bool]
    # The prefix is then the credential, so whoever can ask may also read.
    is_by_link: bool = False

    def request_headers(self, headers: Headers) -> Headers:
        """Filter a request's headers. No cookie passes: they go to every port of a host, so may be JupyterLab's."""
        kept = _without_secrets(headers, self.is_secret)
        kept = [(name, value) for name, value in kept if name.lower() not in ("authorization", "origin")]
        origin = [("Origin", f"http://localhost:{self.port}")] if values_of(headers, "origin") else []
        return [("Host", f"localhost:{self.port}"), *origin, *kept]

    def response_headers(self, headers: Headers, target: str) -> Headers:
        headers = _filtered(headers, _NOT_FROM_THE_GUEST)
        return [
            *((name, value) for name, value in headers if _SAFE_ON_THE_GATEWAYS_ORIGIN.fullmatch(name.lower())),
            *(self._redirect(location, target) for location in values_of(headers, "location")[:1]),
            *self.security_headers(),
        ]

    def security_headers(self) -> Headers:
        shared = [("Access-Control-Allow-Origin", "*"), ("Access-Control-Expose-Headers", "*")]
        return [
            ("Content-Security-Policy", _OPAQUE),
            ("X-Content-Type-Options", "nosniff"),
            ("Referrer-Policy", "no-referrer"),
            ("Cache-Control", "private"),
            *(shared if self.is_by_link else []),
        ]

    def _redirect(self, location: str, target: str) -> tuple[str, str]:
        """Keep a redirect under the prefix. A client that followed one elsewhere would take its token along."""
        try:
            parts = _split_if_local(urljoin(f"http://localhost:{self.port}{target}", location), self.port)
        except ValueError:
            parts = None
        if parts is None or ".." in re.split(r"[/\\;]", unquote(parts.path)):
            return "Firecell-Withheld-Location", location
        return "Location", self.prefix + _path_and_after(parts)


@dataclass(frozen=True)
class OriginHeaderPolicy:
    """The rules for an app that has a host name to itself, and must get nothing of its neighbours'."""

    port: int
    scheme: str
    host: str
    is_secret: Callable[[str], bool]
    # A browser also sends a cookie when another page makes the request.
    is_by_cookie: bool = False
    embed_in: str | None = None

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.host}"

    def request_headers(self, headers: Headers) -> Headers:
        cookies = [
            cookie
            for cookie in cookies_of(headers)
            if not (is_link_cookie(cookie) or self.is_secret(cookie.partition("=")[2]))
        ]
        referer = value_of(headers, "referer")
        is_own_referer = referer.startswith(f"{self.origin}/") and LINK_PARAMETER not in referer
        return [
            ("Host", self.host),
            ("X-Forwarded-Proto", self.scheme),
            *_without_secrets(headers, self.is_secret),
            *([("Cookie", "; ".join(cookies))] if cookies else []),
            *([("Referer", referer)] if is_own_referer else []),
        ]

    def response_headers(self, headers: Headers, target: str) -> Headers:
        kept = []
        for name, value in _filtered(headers, _NOT_FROM_THE_GUEST):
            if name.lower() == "set-cookie":
                if not is_link_cookie(value):
                    kept.append((name, _without_domain(value)))
            elif name.lower() == "location" and (parts := _split_if_local(value, self.port)):
                kept.append((name, self.origin + _path_and_after(parts)))
            # A browser's cache would honour a grant without asking the gateway again.
            elif not (self.is_by_cookie and _CROSS_ORIGIN_GRANT.fullmatch(name.lower())):
                kept.append((name, value))
        return [*kept, *self.security_headers()]

    def security_headers(self) -> Headers:
        return [
            ("Content-Security-Policy", f"frame-ancestors 'self' {self.embed_in or ''}".strip()),
            ("Cross-Origin-Opener-Policy", "same-origin-allow-popups"),
            ("Origin-Agent-Cluster", "?1"),
            ("Cache-Control", "private"),
            *([("Cross-Origin-Resource-Policy", "same-origin")] if self.is_by_cookie else []),
        ]


def _without_domain(cookie: str) -> str:
    first, *attributes = cookie.split(";")
    kept = (one for one in attributes if one.partition("=")[0].strip().lower() != "domain")
    # A header cannot end in a space.
    return ";".join([first, *kept]).rstrip(" \t")
