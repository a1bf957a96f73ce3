"""One HTTP request and its reply. Both are parsed and written anew, so a server never sees a guest's framing."""

import asyncio
import contextlib
from collections.abc import Iterable

import h11

from firecell._egress.errors import EgressFailed, EgressRefused
from firecell._egress.scrubbing import Scrubber
from firecell._http.streams import ByteStream

Headers = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 2**16
_HEAD_S = 30.0
_NOT_PASSED_ON = frozenset(
    b"connection content-length expect host keep-alive proxy-authenticate proxy-authorization proxy-connection te "
    b"trailer transfer-encoding upgrade".split()
)
_FRAMING = (b"content-length", b"transfer-encoding")
_CLOSE = (b"Connection", b"close")


class ReplyFilter:
    """This one changes nothing."""

    def head(self, reason: bytes, headers: Headers) -> tuple[bytes, Headers]:
        return reason, headers

    def scrubber(self) -> Scrubber | None:
        return None


class Exchange:
    """A connection serves one request, so nothing that follows that can pass for another."""

    def __init__(self, guest: ByteStream) -> None:
        self._guest = guest
        self._parser = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)

    @property
    def has_replied(self) -> bool:
        return self._parser.our_state in (h11.SEND_BODY, h11.DONE, h11.MUST_CLOSE)

    @property
    def unread(self) -> bytes:
        return self._parser.trailing_data[0]

    async def read_request(self) -> h11.Request:
        too_large = EgressRefused(f"the request's head is over {MAX_HEAD_BYTES:,} bytes", 431)
        size = 0
        try:
            async with asyncio.timeout(_HEAD_S):
                while (request := self._parser.next_event()) is h11.NEED_DATA:
                    self._parser.receive_data(data := await self._guest.read())
                    size += len(data)
        except TimeoutError:
            raise EgressRefused(f"the request's head did not come within {_HEAD_S:g} s", 408) from None
        except h11.RemoteProtocolError as error:
            raise (
                too_large if error.error_status_hint == 431 else EgressRefused("this is not an HTTP request", 400)
            ) from None
        if not isinstance(request, h11.Request):
            raise ConnectionResetError("the client asked for nothing")
        if size - len(self.unread) > MAX_HEAD_BYTES:
            raise too_large
        if len(_framing(request)) > 1:
            raise EgressRefused("a request cannot have both Content-Length and Transfer-Encoding", 400)
        return request

    async def pass_on(
        self, request: h11.Request, path: bytes, headers: Headers, server: ByteStream, reply_filter: ReplyFilter
    ) -> None:
        """Send `request` with this path and these headers, and bring the reply back."""
        onward = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        head = h11.Request(method=request.method, target=path, headers=[*headers, *_framing(request), _CLOSE])
        if self._parser.they_are_waiting_for_100_continue:
            await self._reply(h11.InformationalResponse(status_code=100, reason=b"Continue", headers=[]))
        # A server may answer before it has read the body.
        async with asyncio.TaskGroup() as tasks:
            upload = tasks.create_task(self._upload(onward, onward.send(head) or b"", server))
            await self._download(onward, server, reply_filter)
            upload.cancel()

    async def _upload(self, onward: h11.Connection, data: bytes, server: ByteStream) -> None:
        try:
            while True:
                with contextlib.suppress(OSError):
                    await server.write(data)
                if onward.our_state is not h11.SEND_BODY:
                    break
                event = await next_event(self._parser, self._guest)
                # Trailers are headers that nobody has checked.
                data = onward.send(event if isinstance(event, h11.Data) else h11.EndOfMessage()) or b""
        except h11.RemoteProtocolError:
            raise EgressRefused("the request's body is cut short or malformed", 400) from None
        while await self._guest.read():
            pass
        raise ConnectionResetError("the client has gone")

    async def _download(self, onward: h11.Connection, server: ByteStream, reply_filter: ReplyFilter) -> None:
        while not isinstance(reply := await _from_server(onward, server), h11.Response):
            pass
        reason, headers = reply_filter.head(reply.reason, end_to_end(reply))
        # Without a length, h11 frames the body as suits the client.
        if not values_of(reply.headers, b"transfer-encoding"):
            headers += _framing(reply)
        await self._reply(h11.Response(status_code=reply.status_code, reason=reason, headers=[*headers, _CLOSE]))
        scrubber = reply_filter.scrubber()
        while isinstance(piece := await _from_server(onward, server), h11.Data):
            if data := scrubber.feed(piece.data) if scrubber else piece.data:
                await self._reply(h11.Data(data))
        if scrubber and (data := scrubber.finish()):
            await self._reply(h11.Data(data))
        await self._reply(h11.EndOfMessage())

    async def _reply(self, event: h11.Event) -> None:
        await self._guest.write(self._parser.send(event) or b"")


def end_to_end(message: h11.Request | h11.Response) -> Headers:
    named = {name.strip().lower() for value in values_of(message.headers, b"connection") for name in value.split(b",")}
    dropped = _NOT_PASSED_ON | named
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def values_of(headers: Iterable[tuple[bytes, bytes]], wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == wanted]


def _framing(message: h11.Request | h11.Response) -> Headers:
    return [(name.title(), value) for name, value in message.headers if name in _FRAMING]


async def next_event(parser: h11.Connection, end: ByteStream) -> object:
    # One read can hold thousands of tiny chunks.
    await asyncio.sleep(0)
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await end.read())
    return event


async def _from_server(parser: h11.Connection, server: ByteStream) -> object:
    try:
        return await next_event(parser, server)
    except (OSError, h11.RemoteProtocolError):
        # h11's own message quotes the reply, which may hold a credential.
        raise EgressFailed("the server's reply is cut short or is not HTTP") from None
