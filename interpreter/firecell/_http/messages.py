"""The heads of HTTP requests and replies. Their text is Latin-1, so it maps to bytes one to one. No I/O."""

import http
from dataclasses import dataclass
from typing import NamedTuple

Headers = list[tuple[str, str]]

MAX_HEAD_BYTES = 2**16
# A proxy drops these, and writes those that its own connection needs.
HOP_BY_HOP = frozenset(
    {"connection", "content-length", "expect", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
)


class BadRequest(Exception):
    """The client broke the protocol or a limit. The message quotes nothing that it sent."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.status = status


class BadReply(Exception):
    """The server's reply is cut short, is not HTTP, or is past a limit."""


class ReplyTimeout(BadReply):
    """The server did not begin its reply in time."""


@dataclass(frozen=True)
class RequestHead:
    """A request as its client sent it. `head["accept"]` is a header's value, or empty."""

    method: str
    target: str
    headers: Headers
    is_tls: bool = False

    def __getitem__(self, name: str) -> str:
        return value_of(self.headers, name)

    @property
    def scheme(self) -> str:
        """The scheme that the client used. One that lies about it misleads only itself."""
        return "https" if self.is_tls or self["x-forwarded-proto"] == "https" else "http"


class ReplyHead(NamedTuple):
    status: int
    reason: str
    headers: Headers

    @classmethod
    def standard(cls, status: int, headers: Headers) -> "ReplyHead":
        """Build a head with the status's usual reason phrase."""
        try:
            return cls(status, http.HTTPStatus(status).phrase, headers)
        except ValueError:
            return cls(status, "Unknown", headers)

    @property
    def content_length(self) -> str:
        """The declared length if that is what frames the body, or else empty."""
        return "" if value_of(self.headers, "transfer-encoding") else value_of(self.headers, "content-length")


def values_of(headers: Headers, wanted: str) -> list[str]:
    return [value for name, value in headers if name.lower() == wanted]


def value_of(headers: Headers, wanted: str) -> str:
    return ", ".join(values_of(headers, wanted))


def end_to_end(headers: Headers) -> Headers:
    """Drop the hop-by-hop headers, and those that `Connection` names."""
    dropped = HOP_BY_HOP.union(name.strip() for name in value_of(headers, "connection").lower().split(","))
    return [(name, value) for name, value in headers if name.lower() not in dropped]
