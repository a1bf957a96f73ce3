"""Which headers pass between a client and a sandbox's server, and what a browser is told about the reply.

Nothing here does I/O.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

Fields = list[tuple[str, str]]

LINK_PARAMETER = "firecell_link"
LINK_COOKIE = "firecell-link"
SECURE_LINK_COOKIE = f"__Host-{LINK_COOKIE}"

_OF_THE_CONNECTION = re.compile(
    "connection|content-length|expect|host|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade"
)
# What is meant for the gateway, and what a reverse proxy in front of it says of the visitor.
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


def values_of(fields: Fields, wanted: str) -> list[str]:
    return [value for name, value in fields if name.lower() == wanted]


def value_of(fields: Fields, wanted: str) -> str:
    return ", ".join(values_of(fields, wanted))


def cookies_of(fields: Fields) -> list[str]:
    """Each as NAME=VALUE."""
    return [cookie for value in values_of(fields, "cookie") for cookie in map(str.strip, value.split(";")) if cookie]


def is_link_cookie(cookie: str) -> bool:
    return cookie.partition("=")[0].strip() in (LINK_COOKIE, SECURE_LINK_COOKIE)


def _end_to_end(fields: Fields, unwanted: re.Pattern[str]) -> Fields:
    named = {name.strip() for name in value_of(fields, "connection").lower().split(",")}

    def passes(name: str) -> bool:
        # Some servers and proxies take an underscore for a hyphen.
        spelled = name.replace("_", "-")
        return not (name in named or _OF_THE_CONNECTION.fullmatch(spelled) or unwanted.fullmatch(spelled))

    return [(name, value) for name, value in fields if passes(name.lower()) and _TEXT.fullmatch(value)]


def _without_secrets(fields: Fields, is_secret: Callable[[str], bool]) -> Fields:
    return [
        (name, value)
        for name, value in _end_to_end(fields, _NOT_FOR_THE_GUEST)
        if name.lower() not in ("cookie", "referer") and not is_secret(value.rpartition(" ")[2])
    ]


def _on_port(location: str, port: int) -> SplitResult | None:
    """Its parts, if it names this port of the sandbox's loopback."""
    try:
        parts = urlsplit(location)
        is_local = parts.scheme == "http" and _LOOPBACK.fullmatch(parts.hostname or "") and (parts.port or 80) == port
    except ValueError:
        return None
    return parts if is_local else None


def _from_the_path_on(parts: SplitResult) -> str:
    rest = (parts.path or "/") + f"?{parts.query}" * bool(parts.query) + f"#{parts.fragment}" * bool(parts.fragment)
    return quote(rest.encode("latin-1"), _IN_A_URL)


@dataclass(frozen=True)
class PathHeaderPolicy:
    """The app is under `prefix` on the gateway's own origin, of which it must get nothing."""

    port: int
    prefix: str
    is_secret: Callable[[str], bool]
    # The prefix is then the credential, so whoever can ask may also read.
    is_by_link: bool = False

    def request_headers(self, fields: Fields) -> Fields:
        """Cookies go to every port of a host, so those that come here may be JupyterLab's."""
        kept = _without_secrets(fields, self.is_secret)
        kept = [(name, value) for name, value in kept if name.lower() not in ("authorization", "origin")]
        origin = [("Origin", f"http://localhost:{self.port}")] if values_of(fields, "origin") else []
        return [("Host", f"localhost:{self.port}"), *origin, *kept]

    def response_headers(self, fields: Fields, target: str) -> Fields:
        fields = _end_to_end(fields, _NOT_FROM_THE_GUEST)
        return [
            *((name, value) for name, value in fields if _SAFE_ON_THE_GATEWAYS_ORIGIN.fullmatch(name.lower())),
            *(self._redirect(location, target) for location in values_of(fields, "location")[:1]),
            *self.security_headers(),
        ]

    def security_headers(self) -> Fields:
        shared = [("Access-Control-Allow-Origin", "*"), ("Access-Control-Expose-Headers", "*")]
        return [
            ("Content-Security-Policy", _OPAQUE),
            ("X-Content-Type-Options", "nosniff"),
            ("Referrer-Policy", "no-referrer"),
            ("Cache-Control", "private"),
            *(shared if self.is_by_link else []),
        ]

    def _redirect(self, location: str, target: str) -> tuple[str, str]:
        """A client that followed one to the gateway's own routes would take its token along."""
        try:
            parts = _on_port(urljoin(f"http://localhost:{self.port}{target}", location), self.port)
        except ValueError:
            parts = None
        if parts is None or ".." in re.split(r"[/\\;]", unquote(parts.path)):
            return "Firecell-Withheld-Location", location
        return "Location", self.prefix + _from_the_path_on(parts)


@dataclass(frozen=True)
class OriginHeaderPolicy:
    """The app has a host name to itself, and must get nothing of its neighbours'."""

    port: int
    scheme: str
    host: str
    is_secret: Callable[[str], bool]
    # A browser also sends a cookie at another page's bidding.
    is_by_cookie: bool = False
    embed_in: str | None = None

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.host}"

    def request_headers(self, fields: Fields) -> Fields:
        cookies = [
            cookie
            for cookie in cookies_of(fields)
            if not (is_link_cookie(cookie) or self.is_secret(cookie.partition("=")[2]))
        ]
        referer = value_of(fields, "referer")
        is_own_referer = referer.startswith(f"{self.origin}/") and LINK_PARAMETER not in referer
        return [
            ("Host", self.host),
            ("X-Forwarded-Proto", self.scheme),
            *_without_secrets(fields, self.is_secret),
            *([("Cookie", "; ".join(cookies))] if cookies else []),
            *([("Referer", referer)] if is_own_referer else []),
        ]

    def response_headers(self, fields: Fields, target: str) -> Fields:
        kept = []
        for name, value in _end_to_end(fields, _NOT_FROM_THE_GUEST):
            if name.lower() == "set-cookie":
                if not is_link_cookie(value):
                    kept.append((name, _for_this_host_alone(value)))
            elif name.lower() == "location" and (parts := _on_port(value, self.port)):
                kept.append((name, self.origin + _from_the_path_on(parts)))
            # A browser's cache would honour a grant without asking the gateway again.
            elif not (self.is_by_cookie and _CROSS_ORIGIN_GRANT.fullmatch(name.lower())):
                kept.append((name, value))
        return [*kept, *self.security_headers()]

    def security_headers(self) -> Fields:
        return [
            ("Content-Security-Policy", f"frame-ancestors 'self' {self.embed_in or ''}".strip()),
            ("Cross-Origin-Opener-Policy", "same-origin-allow-popups"),
            ("Origin-Agent-Cluster", "?1"),
            ("Cache-Control", "private"),
            *([("Cross-Origin-Resource-Policy", "same-origin")] if self.is_by_cookie else []),
        ]


def _for_this_host_alone(cookie: str) -> str:
    first, *attributes = cookie.split(";")
    kept = (one for one in attributes if one.partition("=")[0].strip().lower() != "domain")
    # A header cannot end in a space.
    return ";".join([first, *kept]).rstrip(" \t")
