"""An embedding program has no gateway, so its first link starts this server on the loopback. It serves only links."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Self

import h11
import msgspec

from firecell._egress.errors import EgressRefused
from firecell._errors import FirecellError, InvalidRequest, Unauthorized
from firecell._http.forwarding import Exchange, next_event
from firecell._http.streams import ByteStream, SocketStream
from firecell._ingress.access import LINK_PATH, PREVIEW_HOST, IngressAccess, RequestHead
from firecell._ingress.headers import Fields
from firecell._ingress.proxy import phrase_of, proxy_request, wants_websocket
from firecell._manager.manager import Manager
from firecell._models.callers import RequestOrigin, current_origin
from firecell._models.problems import problem_of
from firecell._store.keyring import Keyring
from firecell_guest._wire.network import LOOPBACK

# A client that is still sending would get a reset, and never read the reply.
_LINGER_S = 5.0


class _Unstored:
    """Its links end with the program."""

    path = Path()

    def rows(self, query: str, *values: object) -> list[Any]:
        return []

    def change(self, subject: object, *statements: object) -> None:
        pass

    async def written(self) -> None:
        pass

    synced = written


class _Client(Exchange):
    def __init__(self, end: ByteStream) -> None:
        super().__init__(end)
        self._has_sent_all = asyncio.Event()

    async def body(self) -> AsyncIterator[bytes]:
        if self._parser.they_are_waiting_for_100_continue:
            await self._reply(h11.InformationalResponse(status_code=100, reason=b"Continue", headers=[]))
        try:
            while isinstance(piece := await next_event(self._parser, self._guest), h11.Data):
                yield bytes(piece.data)
        except h11.RemoteProtocolError:
            raise InvalidRequest("the request's body is cut short or malformed") from None
        self._has_sent_all.set()

    async def begin(self, status: int, fields: Fields) -> None:
        headers = _encoded([*fields, ("Connection", "close")])
        await self._reply(h11.Response(status_code=status, reason=phrase_of(status), headers=headers))

    async def send(self, data: bytes) -> None:
        await self._reply(h11.Data(data))

    async def switch(self, fields: Fields) -> ByteStream:
        await self._reply(h11.InformationalResponse(status_code=101, reason=phrase_of(101), headers=_encoded(fields)))
        return self._guest

    async def finish(self) -> None:
        if self._parser.our_state is h11.SEND_BODY:
            await self._reply(h11.EndOfMessage())
            await self._guest.write_eof()

    async def refuse(self, error: FirecellError, wants_body: bool) -> None:
        await self.begin(error.status, [("Content-Type", "application/problem+json")])
        if wants_body:
            await self.send(msgspec.json.encode(problem_of(error)))

    async def wait_for_leaving(self, once_all_is_sent: bool = False) -> None:
        if once_all_is_sent:
            await self._has_sent_all.wait()
        with contextlib.suppress(OSError):
            while await self._guest.read():
                pass


class LinkServer:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._keyring = Keyring(_Unstored(), secrets.token_hex(32), manager.is_live)
        self._serving: set[asyncio.Task[None]] = set()
        # A domain that the operator has set leads to a gateway, and not here.
        self.access = IngressAccess(self._keyring, msgspec.structs.replace(manager.config.ports, origin=None))
        self.url = ""

    async def start(self) -> Self:
        self._server = await asyncio.start_server(self._accept, LOOPBACK, 0)
        self.url = f"http://{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def close(self) -> None:
        self._server.close()
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        end = SocketStream(reader, writer)
        self._serving.add(task := asyncio.create_task(self._serve(_Client(end))))
        task.add_done_callback(self._serving.discard)
        task.add_done_callback(lambda _: end.close())

    async def _serve(self, client: _Client) -> None:
        with contextlib.suppress(OSError, EgressRefused, h11.LocalProtocolError):
            request = await client.read_request()
            fields = [(name.decode(), value.decode("latin-1")) for name, value in request.headers.raw_items()]
            head = RequestHead(request.method.decode(), request.target.decode("latin-1"), fields)
            try:
                await self._pass_on(head, client)
            except FirecellError as error:
                if client.has_replied:
                    return
                await client.refuse(error, wants_body=head.method != "HEAD")
            await client.finish()
            async with asyncio.timeout(_LINGER_S):
                await client.wait_for_leaving()

    async def _pass_on(self, head: RequestHead, client: _Client) -> None:
        if re.fullmatch(PREVIEW_HOST, head["host"].lower()):
            admission = self.access.by_host(head)
        elif head.target.startswith(f"{LINK_PATH}/"):
            admission = self.access.by_link_in_path(head)
        else:
            raise Unauthorized("this address serves only the links that `box.ports.link` makes")
        current_origin.set(RequestOrigin(caller=admission.caller, protocol="port", request_id=""))
        sandbox, serving = self._manager.get(admission.sandbox_id), asyncio.current_task()
        assert serving

        def stop() -> None:
            serving.cancel()

        async def stop_on_leaving() -> None:
            await client.wait_for_leaving(once_all_is_sent=True)
            stop()

        leaving = asyncio.create_task(asyncio.sleep(0) if wants_websocket(head) else stop_on_leaving())
        stop_watching = self._keyring.watch(admission.caller, stop)
        try:
            await proxy_request(sandbox, head, admission, client)
        finally:
            stop_watching()
            leaving.cancel()
            await asyncio.wait([leaving])


def _encoded(fields: Fields) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in fields]
