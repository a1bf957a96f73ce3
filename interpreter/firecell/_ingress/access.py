"""Authenticate requests for ports, and manage the links to them. A gateway and an embedding program share this."""

import datetime
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from firecell._config.network import PortsConfig
from firecell._errors import Forbidden, InvalidRequest, KeyNotFound, Unauthorized
from firecell._http.messages import Headers, RequestHead
from firecell._ingress.headers import (
    LINK_COOKIE,
    LINK_PARAMETER,
    SECURE_LINK_COOKIE,
    OriginHeaderPolicy,
    PathHeaderPolicy,
    cookies_of,
    is_link_cookie,
)
from firecell._models.callers import Caller
from firecell._models.ports import Link, LinkRequest, NewLink, parse_port
from firecell._sandbox.sandbox import LiveSandbox
from firecell._store.keyring import Keyring

# Under any domain, so that such a name never serves the API.
PREVIEW_HOST = r"([0-9]{1,5})-(sb[0-9a-f]{20})\..+"
LINK_PATH = "/preview"

_NO_LINK = "this needs a link to this port that has not expired or been revoked; ask for a new one"


@dataclass(frozen=True)
class PortGrant:
    """An authenticated request for a port's path and query, `target`. With `reply`, the server is sent nothing."""

    caller: Caller
    sandbox_id: str
    target: str
    policy: PathHeaderPolicy | OriginHeaderPolicy
    reply: tuple[int, Headers] | None = None


class IngressAccess:
    """Who may reach which port: by an API token, by a link in the path, or at the port's own host name."""

    def __init__(self, keyring: Keyring, settings: PortsConfig) -> None:
        # For another protocol's credentials on a port's own host. Each is given the request, the sandbox's id and the
        # port, and names the caller if it lets that in. Headers that begin with `E2B-` never reach the guest.
        self.other_credentials: list[Callable[[RequestHead, str, int], Caller | None]] = []
        self._keyring = keyring
        self._settings = settings

    async def make_link(self, sandbox: LiveSandbox, request: LinkRequest, maker: Caller, gateway_url: str) -> NewLink:
        """Make a link to a port. `gateway_url` is the scheme and the host by which the maker came."""
        sandbox.ports.check_open(request.port)
        link, token = await self._keyring.make_link(request, sandbox.stored().tenant, sandbox.id, maker)
        sandbox.auditor.record("policy", link_made=link.id, port=link.port)
        url = direct_url = f"{gateway_url}{LINK_PATH}/{token}/"
        if wildcard := self._settings.origin or _under_localhost(gateway_url):
            url = f"{wildcard.replace('*', f'{link.port}-{sandbox.id}')}/?{LINK_PARAMETER}={token}"
        return NewLink(**msgspec.structs.asdict(link), url=url, direct_url=direct_url)

    def links(self, sandbox: LiveSandbox, caller: Caller) -> list[Link]:
        """List a sandbox's links. A sandbox's token sees only those that it made."""
        links = self._keyring.links(sandbox.id)
        return [link for link in links if caller.sandbox_id is None or link.made_by == caller.key]

    async def revoke_link(self, sandbox: LiveSandbox, link_id: str, caller: Caller) -> None:
        if not any(link.id == link_id for link in self.links(sandbox, caller)):
            raise KeyNotFound("there is no link with that id")
        await self._keyring.revoke(link_id, sandbox.id)
        sandbox.auditor.record("policy", link_revoked=link_id)

    def by_token(
        self, head: RequestHead, caller: Caller, sandbox_id: str, port: int, prefix_segments: int
    ) -> PortGrant:
        """Grant a request that the API has already authenticated."""
        prefix, target = _split(head.target, prefix_segments)
        return PortGrant(caller, sandbox_id, target, PathHeaderPolicy(port, prefix, self._is_secret))

    def by_link_in_path(self, head: RequestHead) -> PortGrant:
        """Authenticate a request under /preview/TOKEN."""
        prefix, target = _split(head.target, 2)
        if not (link := self._keyring.link_with(prefix.rpartition("/")[2].encode("latin-1"))):
            raise Unauthorized(_NO_LINK)
        policy, reply = PathHeaderPolicy(link.port, prefix, self._is_secret, is_by_link=True), None
        # The page's origin is opaque, so to a browser even its own app is a stranger.
        if head.method == "OPTIONS" and head["access-control-request-method"]:
            reply = 204, [("Access-Control-Allow-Methods", "*"), ("Access-Control-Allow-Headers", "*")]
        elif head.target == prefix:
            reply = 307, [("Location", f"{prefix}/")]
        return PortGrant(_caller_of(link), str(link.sandbox_id), target, policy, reply)

    def by_host(self, head: RequestHead) -> PortGrant:
        """Authenticate a request to PORT-ID.DOMAIN, by a link in its query, by its headers or by its cookie."""
        named = re.fullmatch(PREVIEW_HOST, host := head["host"].lower())
        if not (named and head.target.startswith("/")):
            raise InvalidRequest("a request for a port has PORT-ID as the start of its host, and a path")
        port, sandbox_id = parse_port(named[1]), named[2]
        is_secure = self._settings.origin and self._settings.origin.startswith("https:")
        scheme = "https" if is_secure else head.scheme
        target, tokens = _strip_link_tokens(head.target)

        def valid_links(tokens: list[str]) -> list[tuple[Link, str]]:
            links = ((self._keyring.link_with(token.encode("latin-1")), token) for token in tokens)
            return [(link, token) for link, token in links if link and (link.sandbox_id, link.port) == here]

        def policy(link: Link | None, is_by_cookie: bool = False) -> OriginHeaderPolicy:
            return OriginHeaderPolicy(
                port, scheme, host, self._is_secret, is_by_cookie, link.embed_in if link else None
            )

        here = (sandbox_id, port)
        for link, token in valid_links(tokens):
            reply = _redirect_with_cookie(policy(link), link, token, target) if _is_navigation(head) else None
            return PortGrant(_caller_of(link), sandbox_id, target, policy(link), reply)
        if caller := self._caller_by_headers(head, sandbox_id, port):
            return PortGrant(caller, sandbox_id, target, policy(None))
        cookies = [cookie.partition("=")[2] for cookie in cookies_of(head.headers) if is_link_cookie(cookie)]
        for link, _ in sorted(valid_links(cookies), key=lambda found: found[0].embed_in is None):
            _check_initiator(head, link)
            return PortGrant(_caller_of(link), sandbox_id, target, policy(link, is_by_cookie=True))
        if tokens or cookies:
            raise Unauthorized(_NO_LINK)
        # E2B's clients expect this status.
        raise Forbidden("this port is not public; it needs a link, or a token that is good for its sandbox")

    def _caller_by_headers(self, head: RequestHead, sandbox_id: str, port: int) -> Caller | None:
        scheme, _, token = head["authorization"].partition(" ")
        if scheme.lower() == "bearer" and (caller := self._keyring.caller_with(token.strip().encode("latin-1"))):
            return caller
        return next(filter(None, (check(head, sandbox_id, port) for check in self.other_credentials)), None)

    def _is_secret(self, text: str) -> bool:
        token = text.encode("latin-1")
        return bool(self._keyring.caller_with(token) or self._keyring.link_with(token))


def _caller_of(link: Link) -> Caller:
    return Caller(tenant=link.tenant, key=link.id, sandbox_id=link.sandbox_id, is_third_party=True)


def _under_localhost(gateway_url: str) -> str | None:
    """Return a wildcard origin for a gateway on the loopback, without TLS.

    Browsers take every name under localhost for the loopback, but a certificate is unlikely to cover them.
    """
    local = re.fullmatch(r"http://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\])(:[0-9]+)?", gateway_url)
    return f"http://*.localhost{local[1] or ''}" if local else None


def _split(target: str, prefix_segments: int) -> tuple[str, str]:
    path, mark, query = target.partition("?")
    segments = path.split("/", prefix_segments + 1)
    return "/".join(segments[: prefix_segments + 1]), f"/{''.join(segments[prefix_segments + 1 :])}{mark}{query}"


def _strip_link_tokens(target: str) -> tuple[str, list[str]]:
    """Return the target without its link tokens, and otherwise byte for byte, and those tokens."""
    path, _, query = target.partition("?")
    start, pairs = f"{LINK_PARAMETER}=", query.split("&")
    if not (tokens := [pair.removeprefix(start) for pair in pairs if pair.startswith(start)]):
        return target, []
    rest = "&".join(pair for pair in pairs if not pair.startswith(start))
    return f"{path}?{rest}" if rest else path, tokens


def _is_navigation(head: RequestHead) -> bool:
    return head.method == "GET" and (head["sec-fetch-mode"] == "navigate" or "text/html" in head["accept"])


def _redirect_with_cookie(policy: OriginHeaderPolicy, link: Link, token: str, target: str) -> tuple[int, Headers]:
    """Move a link's token into a cookie, so that the page's address and absolute paths need none."""
    assert link.expires_at
    left_s = int((link.expires_at - datetime.datetime.now(datetime.UTC)).total_seconds()) + 1
    if link.embed_in:
        cookie = f"{SECURE_LINK_COOKIE}={token}; Secure; SameSite=None; Partitioned"
    elif policy.scheme == "https":
        cookie = f"{SECURE_LINK_COOKIE}={token}; Secure; SameSite=Lax"
    else:
        cookie = f"{LINK_COOKIE}={token}; SameSite=Lax"
    return 303, [
        ("Location", policy.origin + target),
        ("Set-Cookie", f"{cookie}; Path=/; HttpOnly; Max-Age={left_s}"),
        ("Cache-Control", "no-store"),
    ]


def _check_initiator(head: RequestHead, link: Link) -> None:
    """Refuse a request from another origin's page. A browser sends each preview's cookie for its neighbours too."""
    shown_in = ("document", "iframe") if link.embed_in else ("document",)
    if site := head["sec-fetch-site"]:
        is_allowed = site in ("same-origin", "none") or (head.method == "GET" and head["sec-fetch-dest"] in shown_in)
    else:
        # A WebSocket, or plain HTTP. What has no `Origin` is a GET, whose reply the other page is kept from reading.
        is_allowed = not head["origin"] or head["origin"].lower().partition("://")[2] == head["host"].lower()
    if not is_allowed:
        raise Forbidden("a page from another origin may not use this preview")
