"""Who may use the Jupyter routes, and how they are told otherwise."""

import http
from urllib.parse import urlsplit

import msgspec
from tornado.httputil import HTTPServerRequest

from firecell._errors import FirecellError
from firecell._models.callers import Caller
from firecell_gateway._web.access import AccessControl
from firecell_gateway._web.handler import Handler


class ForeignOrigin(FirecellError):
    code = "foreign-origin"
    status = 403


def caller_of(request: HTTPServerRequest, access: AccessControl, from_query: bytes = b"") -> Caller:
    origin = request.headers.get("Origin")
    if origin is not None and _host_of(origin) != request.headers.get("Host", "").lower():
        raise ForeignOrigin("a page from another origin may not use this gateway")
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    from_header = given.strip().encode() if scheme.lower() in ("token", "bearer") else b""
    return access.caller_with(
        from_header or from_query,
        "send the gateway's token as `Authorization: token TOKEN`; for Jupyter, set JUPYTER_GATEWAY_AUTH_TOKEN",
    )


def error_document(status: int, message: str) -> bytes:
    return msgspec.json.encode({"reason": http.HTTPStatus(status).phrase, "message": message})


def _host_of(origin: str) -> str | None:
    try:
        return urlsplit(origin).netloc.lower() or None
    except ValueError:
        return None


class JupyterHandler(Handler):
    _protocol = "jupyter"

    def _authenticate(self) -> Caller:
        return caller_of(self.request, self._access)

    def _problem(self, status: int, code: str, detail: str) -> tuple[str, bytes]:
        return "application/json", error_document(status, detail)
