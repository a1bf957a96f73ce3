"""A worker's port. It admits only a gateway's requests, and only those about what the worker owns."""

import asyncio
import contextlib
import hmac
import http
import weakref
from collections import defaultdict
from typing import Any

import msgspec
from tornado.http1connection import HTTP1Connection
from tornado.httputil import (
    HTTPConnection,
    HTTPHeaders,
    HTTPMessageDelegate,
    HTTPServerConnectionDelegate,
    HTTPServerRequest,
    RequestStartLine,
    ResponseStartLine,
)
from tornado.iostream import IOStream
from tornado.web import Application, OutputTransform

from firecell._cluster.forwarding import (
    ERRAND_HEADER,
    NOTE_HEADER,
    ForwardedRequest,
    ReplyMeta,
    RequestMeta,
    current_forwarded,
)
from firecell._cluster.ownership import Estate
from firecell._errors import FirecellError
from firecell._models.callers import Caller
from firecell_gateway._cluster.subjects import is_cell, may_wake
from firecell_gateway._web.access import AccessControl

_decode_errand = msgspec.json.Decoder(RequestMeta).decode


class NodeAccess(AccessControl):
    def count_request(self, caller: Caller) -> None:
        if not ((visit := current_forwarded.get()) and visit.meta.is_repeat):
            super().count_request(caller)


class Gate(HTTPServerConnectionDelegate):
    def __init__(self, application: Application, estate: Estate, secret: str) -> None:
        self.application, self.estate, self.secret = application, estate, secret
        self.websockets: defaultdict[str, weakref.WeakSet[IOStream]] = defaultdict(weakref.WeakSet)
        application.add_transform(_Noting)

    def start_request(self, server_conn: object, request_conn: HTTPConnection) -> HTTPMessageDelegate:
        assert isinstance(request_conn, HTTP1Connection)
        return _Admission(self, server_conn, request_conn)

    def hang_up_on(self, sandbox_id: str) -> None:
        """Its clients are to connect again, and not to hear that its kernel has died."""
        for stream in list(self.websockets.pop(sandbox_id, ())):
            stream.close()

    def note_websocket(self, sandbox_id: str, stream: IOStream) -> None:
        for unused in [one for one, streams in self.websockets.items() if not streams]:
            del self.websockets[unused]
        self.websockets[sandbox_id].add(stream)


class _Admission(HTTPMessageDelegate):
    def __init__(self, gate: Gate, server: object, connection: HTTP1Connection) -> None:
        self._gate, self._server, self._connection = gate, server, connection
        self._inner: HTTPMessageDelegate | None = None
        self._visit: ForwardedRequest | None = None

    async def headers_received(self, start_line: RequestStartLine | ResponseStartLine, headers: HTTPHeaders) -> None:
        assert isinstance(start_line, RequestStartLine)
        gate, errand = self._gate, self._errand_in(headers)
        if errand is None:
            self._refuse(http.HTTPStatus.FORBIDDEN, {"Connection": "close"})
            self._connection.finish()
            return
        current_forwarded.set(visit := ForwardedRequest(errand, ReplyMeta(secret=gate.secret)))
        self._visit = visit
        if subject := errand.subject:
            method, path = start_line.method, start_line.path.partition("?")[0]
            if not (errand.is_final or await gate.estate.admits(subject, may_wake(method), is_cell(method, path))):
                visit.reply_meta.is_misdirected = True
                # The body is read and dropped, since to hang up on it could cost the gateway this reply.
                self._connection.set_max_body_size(2**62)
                self._refuse(http.HTTPStatus.MISDIRECTED_REQUEST, {NOTE_HEADER: _encode(visit.reply_meta)})
                return
            if "Upgrade" in headers and (sandbox_id := gate.estate.family_of(subject)):
                gate.note_websocket(sandbox_id, self._connection.stream)
        if errand.checkpoint:
            # Without it, the route says that there is no such checkpoint.
            with contextlib.suppress(FirecellError):
                await gate.estate.borrow(errand.checkpoint, visit)
        context: Any = self._connection.context
        context.remote_ip, context.protocol = errand.client, "https" if errand.is_tls else "http"
        self._inner = gate.application.start_request(self._server, self._connection)
        if (preparing := self._inner.headers_received(start_line, headers)) is not None:
            await preparing

    def data_received(self, chunk: bytes) -> Any:
        return self._inner.data_received(chunk) if self._inner else None

    def finish(self) -> None:
        if self._inner:
            self._inner.finish()
        elif self._visit:
            self._connection.finish()

    def on_connection_close(self) -> None:
        if self._inner:
            self._inner.on_connection_close()
        if self._visit:
            self._visit.end()

    def _errand_in(self, headers: HTTPHeaders) -> RequestMeta | None:
        """It is taken out, so that no server in a sandbox is shown the secret."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            errand = _decode_errand(headers.pop(ERRAND_HEADER, ""))
            if hmac.compare_digest(errand.secret.encode(), self._gate.secret.encode()):
                return errand
        return None

    def _refuse(self, status: http.HTTPStatus, headers: dict[str, str]) -> None:
        start_line = ResponseStartLine("HTTP/1.1", status, status.phrase)
        self._connection.write_headers(start_line, HTTPHeaders({"Content-Length": "0", **headers}))


class _Noting(OutputTransform):
    def __init__(self, request: HTTPServerRequest) -> None:
        self._visit = visit = current_forwarded.get()
        if visit and visit.on_end and (task := asyncio.current_task()):
            # Tornado tells nobody but the handler of a client that leaves after its request's end.
            task.add_done_callback(lambda _: visit.end())

    def transform_first_chunk(
        self, status_code: int, headers: HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, HTTPHeaders, bytes]:
        if visit := self._visit:
            visit.end()
            if visit.reply_meta != ReplyMeta(secret=visit.reply_meta.secret):
                headers[NOTE_HEADER] = _encode(visit.reply_meta)
        return status_code, headers, chunk


def _encode(note: ReplyMeta) -> str:
    return msgspec.json.encode(note).decode()
