"""Serve requests for a sandbox's ports, which come by a route of /v1, by a link's path, or by the port's host name."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from tornado.iostream import IOStream, StreamClosedError
from tornado.web import Application

from firecell._http.messages import ReplyHead, RequestHead
from firecell._http.streams import ByteStream
from firecell._ingress.access import LINK_PATH, PREVIEW_HOST, PortGrant
from firecell._ingress.proxy import proxy_request
from firecell._manager.manager import Manager
from firecell._models.callers import Caller
from firecell_gateway._web.access import AccessControl, Audience
from firecell_gateway._web.handler import Call, Handler, Route

_PIECE_BYTES = 2**16


def add_previews(application: Application, manager: Manager, access: AccessControl) -> None:
    """Add the routes for links. They come before the application's own, so a port's host name serves nothing else."""

    def rule(pattern: str, name: str, handler: type[Handler]) -> Any:
        routes = {
            method: Route(method, name, "", _serve, request=bytes, audience=Audience.SANDBOX_TOKEN)
            for method in handler.SUPPORTED_METHODS
        }
        return pattern, handler, {"routes": routes, "manager": manager, "access": access}

    application.add_handlers(PREVIEW_HOST, [rule(".*", "{port}-{id}", _ByHost)])
    application.add_handlers(".*", [rule(f"{LINK_PATH}/.*", f"{LINK_PATH}/{{link}}/{{path}}", _ByLinkInPath)])


def head_of(handler: Handler) -> RequestHead:
    request = handler.request
    return RequestHead(
        str(request.method), str(request.uri), list(request.headers.get_all()), request.protocol == "https"
    )


async def serve_port(call: Call, head: RequestHead, grant: PortGrant) -> None:
    sandbox = call.view.sandbox(grant.sandbox_id)
    sandbox.note_activity()
    await proxy_request(sandbox, head, grant, _TornadoClient(call))


class _ByHost(Handler):
    _protocol = "port"
    head_as_sent: RequestHead
    grant: PortGrant

    def _authenticate(self) -> Caller:
        self.head_as_sent = head_of(self)
        self.grant = self._authorize(self.head_as_sent)
        self.path_kwargs = {"id": self.grant.sandbox_id}
        return self.grant.caller

    def _authorize(self, head: RequestHead) -> PortGrant:
        return self.ingress.by_host(head)


class _ByLinkInPath(_ByHost):
    def _authorize(self, head: RequestHead) -> PortGrant:
        return self.ingress.by_link_in_path(head)


async def _serve(call: Call) -> None:
    assert isinstance(call.response, _ByHost)
    await serve_port(call, call.response.head_as_sent, call.response.grant)


class _TornadoClient:
    """A request in Tornado, as the forwarder's HttpClient."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._response = call.response

    def body(self) -> AsyncIterator[bytes]:
        return self._call.body

    async def watch(self) -> None:
        """Return at once, since the handler cancels the request when its client leaves."""

    async def begin(self, reply: ReplyHead) -> None:
        self._set_head(reply)
        await self.send(b"")

    async def send(self, data: bytes) -> None:
        await self._response.send(data)

    async def switch(self, reply: ReplyHead) -> ByteStream:
        self._set_head(reply)
        return _TornadoStream(self._response.switch_protocols())

    def _set_head(self, reply: ReplyHead) -> None:
        self._response.set_status(reply.status, reply.reason)
        for name in ("Content-Type", "X-Content-Type-Options", *(name for name, _ in reply.headers)):
            self._response.clear_header(name)
        for name, value in reply.headers:
            self._response.add_header(name, value)


class _TornadoStream:
    """A connection that Tornado has given up, as a ByteStream."""

    def __init__(self, stream: IOStream) -> None:
        self._stream = stream

    async def read(self) -> bytes:
        with contextlib.suppress(StreamClosedError):
            return await self._stream.read_bytes(_PIECE_BYTES, partial=True)
        return b""

    async def write(self, data: bytes) -> None:
        await self._stream.write(data)

    async def write_eof(self) -> None:
        """Close, since TLS has no half-close and a WebSocket needs none."""
        self.close()

    def close(self) -> None:
        self._stream.close()
