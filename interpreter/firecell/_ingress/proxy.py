"""Pass one request to a sandbox's server, and bring its reply back. Both are written anew, and neither is held."""

import asyncio
import contextlib
import http
from collections.abc import AsyncIterator
from typing import Protocol

import h11

from firecell._errors import Forbidden, InvalidRequest, PortUnreachable
from firecell._http.forwarding import MAX_HEAD_BYTES, next_event
from firecell._http.streams import ByteStream, tunnel
from firecell._ingress.access import PortGrant, RequestHead
from firecell._ingress.headers import Fields, OriginHeaderPolicy, value_of
from firecell._sandbox.sandbox import LiveSandbox
from firecell_guest._wire import WireError

_REPLY_S = 300.0
_MAX_FIELDS = 256
_MAX_INTERIM_REPLIES = 8
_SWITCHING = 101
_UPGRADE = [("Connection", "Upgrade"), ("Upgrade", "websocket")]


class Client(Protocol):
    """Each method may raise OSError, once the client has gone."""

    def body(self) -> AsyncIterator[bytes]: ...

    async def begin(self, status: int, fields: Fields) -> None:
        """Without a `Content-Length`, it frames the body as suits the client."""

    async def send(self, data: bytes) -> None: ...

    async def switch(self, fields: Fields) -> ByteStream:
        """Reply with 101, and give up the connection."""


def phrase_of(status: int) -> str:
    try:
        return http.HTTPStatus(status).phrase
    except ValueError:
        return "Unknown"


def wants_websocket(head: RequestHead) -> bool:
    return head.method == "GET" and head["upgrade"].lower() == "websocket"


async def proxy_request(sandbox: LiveSandbox, head: RequestHead, admission: PortGrant, client: Client) -> None:
    """If it raises once the reply has begun, the caller hangs up, so that a part does not pass for the whole."""
    place = admission.place
    sandbox.ports.check_open(place.port)
    if head["service-worker"]:
        raise Forbidden("a preview may not have a service worker, which would outlast its link and see the next one")
    if admission.answer:
        status, fields = admission.answer
        await client.begin(status, [*fields, *place.security_headers()])
        return
    exchange = _Exchange(head, admission, client, sandbox.stored().host_mask)
    async with sandbox.ports.connection(place.port, f"{head.method} {admission.target.partition('?')[0]}") as server:
        try:
            await exchange.carry(server)
        except* Exception as errors:
            raise errors.exceptions[0] from None


class _Exchange:
    def __init__(self, head: RequestHead, admission: PortGrant, client: Client, host_mask: str | None) -> None:
        self._admission = admission
        self._client = client
        self._port = admission.place.port
        self._parser = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        fields = admission.place.request_headers(head.fields)
        if host_mask and isinstance(admission.place, OriginHeaderPolicy):
            host = host_mask.replace("${PORT}", str(self._port))
            fields = [(name, host if name == "Host" else value) for name, value in fields]
        if head["transfer-encoding"]:
            fields.append(("Transfer-Encoding", "chunked"))
        elif length := head["content-length"]:
            fields.append(("Content-Length", length))
        fields += _UPGRADE if wants_websocket(head) else [("Connection", "close")]
        try:
            request = h11.Request(
                method=head.method,
                target=admission.target.encode("latin-1"),
                headers=[(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields],
            )
            self._request = self._parser.send(request) or b""
        except h11.LocalProtocolError:
            raise InvalidRequest("the request's path or one of its headers is not valid HTTP") from None

    async def carry(self, server: ByteStream) -> None:
        # A server may answer before it has read the body.
        async with asyncio.TaskGroup() as tasks:
            deadline = asyncio.timeout(None)
            upload = tasks.create_task(self._upload(server, deadline))
            status, fields = await self._read_head(server, deadline)
            if status == _SWITCHING:
                await upload
            else:
                await self._download(server, status, fields)
                upload.cancel()
        if status == _SWITCHING:
            await self._join(server, await self._client.switch([*self._outward(fields), *_UPGRADE]))

    async def _upload(self, server: ByteStream, deadline: asyncio.Timeout) -> None:
        """The time for the reply starts anew with each piece."""

        async def write(data: bytes | None) -> None:
            with contextlib.suppress(RuntimeError):
                deadline.reschedule(asyncio.get_running_loop().time() + _REPLY_S)
            # What became of the server shows in its reply.
            with contextlib.suppress(OSError):
                await server.write(data or b"")

        await write(self._request)
        async for chunk in self._client.body():
            await write(self._parser.send(h11.Data(chunk)))
        if self._parser.our_state is h11.SEND_BODY:
            await write(self._parser.send(h11.EndOfMessage()))

    async def _read_head(self, server: ByteStream, deadline: asyncio.Timeout) -> tuple[int, Fields]:
        try:
            async with deadline:
                for _ in range(_MAX_INTERIM_REPLIES):
                    reply = await self._next_event(server)
                    if not isinstance(reply, h11.InformationalResponse) or reply.status_code == _SWITCHING:
                        break
        except TimeoutError:
            raise PortUnreachable(f"the server on port {self._port} did not answer within {_REPLY_S:g} s") from None
        assert isinstance(reply, h11.Response | h11.InformationalResponse)
        fields = [(name.decode(), value.decode("latin-1")) for name, value in reply.headers.raw_items()]
        if len(fields) > _MAX_FIELDS or sum(len(name) + len(value) for name, value in fields) > MAX_HEAD_BYTES:
            raise self._not_http()
        if not (200 <= reply.status_code < 600 or reply.status_code == _SWITCHING):
            raise self._not_http()
        return reply.status_code, fields

    async def _download(self, server: ByteStream, status: int, fields: Fields) -> None:
        passed = self._outward(fields)
        if (length := value_of(fields, "content-length")) and not value_of(fields, "transfer-encoding"):
            passed += [("Content-Length", str(int(length)))] if status not in (204, 304) else []
        await self._client.begin(status, passed)
        while isinstance(piece := await self._next_event(server), h11.Data):
            await self._client.send(bytes(piece.data))

    async def _join(self, server: ByteStream, client: ByteStream) -> None:
        try:
            await client.write(self._parser.trailing_data[0])
            await tunnel(server, client)
        except* (OSError, WireError):
            pass
        finally:
            client.close()

    def _outward(self, fields: Fields) -> Fields:
        return [
            *self._admission.place.response_headers(fields, self._admission.target),
            ("Firecell-Port", str(self._port)),
        ]

    async def _next_event(self, server: ByteStream) -> object:
        try:
            return await next_event(self._parser, server)
        except (OSError, WireError, h11.RemoteProtocolError):
            raise self._not_http() from None

    def _not_http(self) -> PortUnreachable:
        limits = f"{_MAX_FIELDS} headers or {MAX_HEAD_BYTES:,} bytes of them"
        return PortUnreachable(f"the reply from port {self._port} is cut short, is not HTTP, or has over {limits}")
