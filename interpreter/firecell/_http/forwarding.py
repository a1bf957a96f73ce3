"""Forward one HTTP request and its reply, with h11.

Both are parsed and encoded again, so neither side ever sees the other's framing. Bodies are streamed, trailers and
interim replies are dropped, and a connection carries one request, so nothing that follows that can pass for another.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

import h11

from firecell._http.messages import MAX_HEAD_BYTES, BadReply, BadRequest, Headers, ReplyHead, ReplyTimeout, RequestHead
from firecell._http.streams import ByteStream, tunnel
from firecell_guest._wire import WireError

_HEAD_TIMEOUT_S = 30.0
_SWITCHING_PROTOCOLS = 101
_CLOSE = [("Connection", "close")]
_UPGRADE = [("Connection", "Upgrade"), ("Upgrade", "websocket")]


class HttpClient(Protocol):
    """The client's side of a request whose head has been read. Each method may raise OSError once it has gone."""

    def body(self) -> AsyncIterator[bytes]: ...

    async def watch(self) -> None:
        """Raise OSError when the client leaves, after its body. Return at once if the caller learns of that anyway."""

    async def begin(self, reply: ReplyHead) -> None:
        """Send the reply's head. Without a `Content-Length`, frame the body as suits the client."""

    async def send(self, data: bytes) -> None: ...

    async def switch(self, reply: ReplyHead) -> ByteStream:
        """Send a 101, and hand over the connection."""


class ReplyFilter(Protocol):
    """What a proxy lets through of a reply."""

    def filter_head(self, reply: ReplyHead) -> ReplyHead:
        """Return the head for the client, with no hop-by-hop header but any `Content-Length`."""

    def filter_body(self, data: bytes) -> bytes:
        return data

    def flush(self) -> bytes:
        """Return what was held back, once the body has come whole."""
        return b""


class ReplyLimits(NamedTuple):
    """Bounds on a reply's head, for a server that is hostile. `timeout_s` starts again with each piece of the body."""

    timeout_s: float
    max_headers: int
    max_interim_replies: int


class Forwarder:
    """One request to a server. It raises BadRequest or BadReply, and passes on what the client and the filter raise."""

    def __init__(
        self,
        request: RequestHead,
        target: str,
        headers: Headers,
        limits: ReplyLimits | None = None,
        upgrade: bool = False,
    ) -> None:
        """Prepare to send `request` with this target and these headers. With `upgrade`, ask for a WebSocket."""
        self._limits = limits
        self._upgrade = upgrade
        self._parser = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        if request["transfer-encoding"]:
            headers = [*headers, ("Transfer-Encoding", "chunked")]
        elif length := request["content-length"]:
            headers = [*headers, ("Content-Length", length)]
        encoded = _encode([*headers, *(_UPGRADE if upgrade else _CLOSE)])
        try:
            head = h11.Request(method=request.method, target=target.encode("latin-1"), headers=encoded)
            self._head = self._parser.send(head)
        except h11.LocalProtocolError:
            raise BadRequest("the request's path or one of its headers is not valid HTTP") from None

    async def run(self, client: HttpClient, server: ByteStream, reply_filter: ReplyFilter) -> None:
        """Send the request and bring the reply back, which the caller then finishes.

        If this raises once the reply has begun, the caller must hang up, so that a part does not pass for the whole.
        """
        try:
            # A server may answer before it has read the body.
            async with asyncio.TaskGroup() as tasks:
                deadline = asyncio.timeout(None)
                upload = tasks.create_task(self._upload(client, server, deadline))
                reply = reply_filter.filter_head(await self._read_head(server, deadline))
                if reply.status != _SWITCHING_PROTOCOLS:
                    await client.begin(reply)
                    await self._download(client, server, reply_filter)
                    upload.cancel()
                    return
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await self._tunnel(await client.switch(reply._replace(headers=[*reply.headers, *_UPGRADE])), server)

    async def _upload(self, client: HttpClient, server: ByteStream, deadline: asyncio.Timeout) -> None:
        async def write(data: bytes) -> None:
            if self._limits:
                # The deadline is over once the reply's head has come.
                with contextlib.suppress(RuntimeError):
                    deadline.reschedule(asyncio.get_running_loop().time() + self._limits.timeout_s)
            # What became of the server shows in its reply.
            with contextlib.suppress(OSError):
                await server.write(data)

        await write(self._head)
        async for chunk in client.body():
            await write(self._parser.send(h11.Data(chunk)))
        if self._parser.our_state is h11.SEND_BODY:
            await write(self._parser.send(h11.EndOfMessage()))
        if not self._upgrade:
            await client.watch()

    async def _read_head(self, server: ByteStream, deadline: asyncio.Timeout) -> ReplyHead:
        limits, interim_replies = self._limits, 0
        try:
            async with deadline:
                # h11 refuses a 101 that was not asked for.
                while isinstance(reply := await self._next_event(server), h11.InformationalResponse):
                    if reply.status_code == _SWITCHING_PROTOCOLS:
                        break
                    if limits and (interim_replies := interim_replies + 1) >= limits.max_interim_replies:
                        raise BadReply
        except TimeoutError:
            raise ReplyTimeout from None
        assert isinstance(reply, h11.Response | h11.InformationalResponse)
        headers = _decode(reply)
        # h11 checks the size only of a head that is still incomplete.
        size = sum(len(name) + len(value) for name, value in headers)
        if limits and (len(headers) > limits.max_headers or size > MAX_HEAD_BYTES or reply.status_code >= 600):
            raise BadReply
        return ReplyHead(reply.status_code, reply.reason.decode("latin-1"), headers)

    async def _download(self, client: HttpClient, server: ByteStream, reply_filter: ReplyFilter) -> None:
        while isinstance(piece := await self._next_event(server), h11.Data):
            if data := reply_filter.filter_body(bytes(piece.data)):
                await client.send(data)
        if data := reply_filter.flush():
            await client.send(data)

    async def _tunnel(self, client: ByteStream, server: ByteStream) -> None:
        try:
            await client.write(self._parser.trailing_data[0])
            await tunnel(server, client)
        except* (OSError, WireError):
            pass
        finally:
            client.close()

    async def _next_event(self, server: ByteStream) -> object:
        try:
            return await _next_event(self._parser, server)
        except (OSError, WireError, h11.RemoteProtocolError):
            # h11's own message quotes the reply, which may hold a credential.
            raise BadReply from None


class StreamClient:
    """An HttpClient on a bare stream, for a proxy that has no web server in front of it."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._parser = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)

    @property
    def has_replied(self) -> bool:
        return self._parser.our_state in (h11.SEND_BODY, h11.DONE, h11.MUST_CLOSE)

    @property
    def unread(self) -> bytes:
        return self._parser.trailing_data[0]

    async def read_head(self) -> RequestHead:
        too_large = BadRequest(f"the request's head is over {MAX_HEAD_BYTES:,} bytes", 431)
        size = 0
        try:
            async with asyncio.timeout(_HEAD_TIMEOUT_S):
                while (request := self._parser.next_event()) is h11.NEED_DATA:
                    self._parser.receive_data(data := await self._stream.read())
                    size += len(data)
        except TimeoutError:
            raise BadRequest(f"the request's head did not come within {_HEAD_TIMEOUT_S:g} s", 408) from None
        except h11.RemoteProtocolError as error:
            raise too_large if error.error_status_hint == 431 else BadRequest("this is not an HTTP request") from None
        if not isinstance(request, h11.Request):
            raise ConnectionResetError("the client asked for nothing")
        if size - len(self.unread) > MAX_HEAD_BYTES:
            raise too_large
        head = RequestHead(request.method.decode(), request.target.decode("latin-1"), _decode(request))
        if head["content-length"] and head["transfer-encoding"]:
            raise BadRequest("a request cannot have both Content-Length and Transfer-Encoding")
        return head

    async def body(self) -> AsyncIterator[bytes]:
        if self._parser.they_are_waiting_for_100_continue:
            await self._write(h11.InformationalResponse(status_code=100, reason=b"Continue", headers=[]))
        try:
            # Trailers are headers that nobody has checked, so they stop here.
            while isinstance(piece := await _next_event(self._parser, self._stream), h11.Data):
                yield bytes(piece.data)
        except h11.RemoteProtocolError:
            raise BadRequest("the request's body is cut short or malformed") from None

    async def watch(self) -> None:
        while await self._stream.read():
            pass
        raise ConnectionResetError("the client has gone")

    async def begin(self, reply: ReplyHead) -> None:
        headers, reason = _encode([*reply.headers, *_CLOSE]), reply.reason.encode("latin-1")
        await self._write(h11.Response(status_code=reply.status, reason=reason, headers=headers))

    async def send(self, data: bytes) -> None:
        await self._write(h11.Data(data))

    async def switch(self, reply: ReplyHead) -> ByteStream:
        headers, reason = _encode(reply.headers), reply.reason.encode("latin-1")
        await self._write(h11.InformationalResponse(status_code=reply.status, reason=reason, headers=headers))
        return self._stream

    async def finish(self) -> None:
        """End the reply, if one is under way, and half-close."""
        if self._parser.our_state is h11.SEND_BODY:
            await self._write(h11.EndOfMessage())
            await self._stream.write_eof()

    async def _write(self, event: h11.Event) -> None:
        await self._stream.write(self._parser.send(event) or b"")


async def _next_event(parser: h11.Connection, stream: ByteStream) -> object:
    # One read can hold thousands of tiny chunks, which must not hold up the loop.
    await asyncio.sleep(0)
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await stream.read())
    return event


def _decode(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    return [(name.decode(), value.decode("latin-1")) for name, value in message.headers.raw_items()]


def _encode(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
