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
    REPLY_META_HEADER,
    REQUEST_META_HEADER,
    ForwardedRequest,
    ReplyMeta,
    RequestMeta,
    current_forwarded,
)
from firecell._cluster.ownership import Ownership
from firecell._errors import FirecellError
from firecell._models.callers import Caller
from firecell_gateway._cluster.subjects import is_cell, may_wake
from firecell_gateway._web.access import AccessControl

_decode_meta = msgspec.json.Decoder(RequestMeta).decode


class NodeAccessControl(AccessControl):
    def count_request(self, caller: Caller) -> None:
        if not ((forwarded := current_forwarded.get()) and forwarded.meta.is_repeat):
            super().count_request(caller)


class WorkerPort(HTTPServerConnectionDelegate):
    def __init__(self, application: Application, ownership: Ownership, secret: str) -> None:
        self.application, self.ownership, self.secret = application, ownership, secret
        self.websockets: defaultdict[str, weakref.WeakSet[IOStream]] = defaultdict(weakref.WeakSet)
        application.add_transform(_ReplyMetaTransform)

    def start_request(self, server_conn: object, request_conn: HTTPConnection) -> HTTPMessageDelegate:
        assert isinstance(request_conn, HTTP1Connection)
        return _RequestDelegate(self, server_conn, request_conn)

    def close_websockets(self, sandbox_id: str) -> None:
        """Hang up on a moving sandbox's clients, who are to reconnect and not hear that its kernel died."""
        for stream in list(self.websockets.pop(sandbox_id, ())):
            stream.close()

    def add_websocket(self, sandbox_id: str, stream: IOStream) -> None:
        for unused in [one for one, streams in self.websockets.items() if not streams]:
            del self.websockets[unused]
        self.websockets[sandbox_id].add(stream)


class _RequestDelegate(HTTPMessageDelegate):
    def __init__(self, port: WorkerPort, server: object, connection: HTTP1Connection) -> None:
        self._port, self._server, self._connection = port, server, connection
        self._inner: HTTPMessageDelegate | None = None
        self._forwarded: ForwardedRequest | None = None

    async def headers_received(self, start_line: RequestStartLine | ResponseStartLine, headers: HTTPHeaders) -> None:
        assert isinstance(start_line, RequestStartLine)
        port, meta = self._port, self._pop_meta(headers)
        if meta is None:
            self._refuse(http.HTTPStatus.FORBIDDEN, {"Connection": "close"})
            self._connection.finish()
            return
        current_forwarded.set(forwarded := ForwardedRequest(meta, ReplyMeta(secret=port.secret)))
        self._forwarded = forwarded
        if subject := meta.subject:
            method, path = start_line.method, start_line.path.partition("?")[0]
            if not (meta.is_final or await port.ownership.admits(subject, may_wake(method), is_cell(method, path))):
                forwarded.reply_meta.is_misdirected = True
                # The body is read and dropped, since to hang up on it could cost the gateway this reply.
                self._connection.set_max_body_size(2**62)
                self._refuse(http.HTTPStatus.MISDIRECTED_REQUEST, {REPLY_META_HEADER: _encode(forwarded.reply_meta)})
                return
            if "Upgrade" in headers and (sandbox_id := port.ownership.sandbox_id_of(subject)):
                port.add_websocket(sandbox_id, self._connection.stream)
        if meta.checkpoint:
            # Without it, the route says that there is no such checkpoint.
            with contextlib.suppress(FirecellError):
                await port.ownership.borrow(meta.checkpoint, forwarded)
        context: Any = self._connection.context
        context.remote_ip, context.protocol = meta.client, "https" if meta.is_tls else "http"
        self._inner = port.application.start_request(self._server, self._connection)
        if (preparing := self._inner.headers_received(start_line, headers)) is not None:
            await preparing

    def data_received(self, chunk: bytes) -> Any:
        return self._inner.data_received(chunk) if self._inner else None

    def finish(self) -> None:
        if self._inner:
            self._inner.finish()
        elif self._forwarded:
            self._connection.finish()

    def on_connection_close(self) -> None:
        if self._inner:
            self._inner.on_connection_close()
        if self._forwarded:
            self._forwarded.end()

    def _pop_meta(self, headers: HTTPHeaders) -> RequestMeta | None:
        """Read and remove the gateway's header, so that no server in a sandbox is shown the secret."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            meta = _decode_meta(headers.pop(REQUEST_META_HEADER, ""))
            if hmac.compare_digest(meta.secret.encode(), self._port.secret.encode()):
                return meta
        return None

    def _refuse(self, status: http.HTTPStatus, headers: dict[str, str]) -> None:
        start_line = ResponseStartLine("HTTP/1.1", status, status.phrase)
        self._connection.write_headers(start_line, HTTPHeaders({"Content-Length": "0", **headers}))


class _ReplyMetaTransform(OutputTransform):
    def __init__(self, request: HTTPServerRequest) -> None:
        self._forwarded = forwarded = current_forwarded.get()
        if forwarded and forwarded.on_end and (task := asyncio.current_task()):
            # Tornado tells nobody but the handler of a client that leaves after its request's end.
            task.add_done_callback(lambda _: forwarded.end())

    def transform_first_chunk(
        self, status_code: int, headers: HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, HTTPHeaders, bytes]:
        if forwarded := self._forwarded:
            forwarded.end()
            if forwarded.reply_meta != ReplyMeta(secret=forwarded.reply_meta.secret):
                headers[REPLY_META_HEADER] = _encode(forwarded.reply_meta)
        return status_code, headers, chunk


def _encode(note: ReplyMeta) -> str:
    return msgspec.json.encode(note).decode()
