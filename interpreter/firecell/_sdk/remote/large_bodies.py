"""Send a large body, and stop as soon as the gateway refuses it. httpx reads no reply until it has sent all."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import h11
import httpcore
import httpx

_SMALL_BYTES = 2**20
_READ_BYTES = 2**16


async def read_if_small(chunks: AsyncIterable[bytes]) -> bytes | AsyncIterator[bytes]:
    """Read a small body whole, so that it can be sent again. Of a large one, return all its chunks."""
    rest, first, size = aiter(chunks), list[bytes](), 0

    async def all_chunks() -> AsyncIterator[bytes]:
        while first:
            yield first.pop(0)
        async for chunk in rest:
            yield chunk

    async for chunk in rest:
        first.append(chunk)
        if (size := size + len(chunk)) > _SMALL_BYTES:
            return all_chunks()
    return b"".join(first)


class _Body(httpx.AsyncByteStream):
    """A request body that remembers an error of its source."""

    def __init__(self, chunks: Any) -> None:
        self.failure: Exception | None = None
        self._chunks = chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._chunks:
                yield chunk
        except Exception as error:
            self.failure = error
            raise


async def send_until_answered(client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
    """Send the request while its reply is awaited. `client` must be used for nothing else.

    httpx shows its connection only while making it, so each request has a new one. httpx writes to that, and is
    cancelled once the reply has been read here, which closes it.
    """
    streams: list[httpcore.AsyncNetworkStream] = []
    has_begun = asyncio.Event()

    async def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            streams.append(details["return_value"])
        # A proxy's tunnel is opened by a request of its own.
        elif event == "http11.send_request_headers.started" and details["request"].method != b"CONNECT":
            has_begun.set()
        elif event == "http11.receive_response_headers.started" and has_begun.is_set():
            await asyncio.sleep(request.extensions["timeout"]["read"])
            raise httpx.ReadTimeout("the upload was not answered")

    async def listen() -> httpx.Response:
        await has_begun.wait()
        try:
            return await _read_reply(streams[-1], request)
        except (httpcore.ReadError, h11.RemoteProtocolError) as error:
            raise httpx.ReadError(str(error)) from None

    request.extensions["trace"] = trace
    request.stream = body = _Body(request.stream)
    listening, sending = asyncio.create_task(listen()), asyncio.create_task(client.send(request))
    try:
        await asyncio.wait([listening, sending], return_when=asyncio.FIRST_COMPLETED)
        # The source's failure closes the connection, which the listener may notice first.
        if body.failure:
            raise body.failure
        return (listening if listening.done() else sending).result()
    finally:
        listening.cancel()
        sending.cancel()
        await asyncio.gather(listening, sending, return_exceptions=True)


async def _read_reply(stream: httpcore.AsyncNetworkStream, request: httpx.Request) -> httpx.Response:
    reader, status, headers, body = h11.Connection(h11.CLIENT), 0, [], bytearray()
    reader.send(h11.Request(method=request.method, target="/", headers=[("Host", "gateway")]))
    while not isinstance(event := reader.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            reader.receive_data(await stream.read(_READ_BYTES))
        elif isinstance(event, h11.Response):
            status, headers = event.status_code, event.headers.raw_items()
        elif isinstance(event, h11.Data):
            body += event.data
    return httpx.Response(status, headers=headers, content=bytes(body), request=request)
