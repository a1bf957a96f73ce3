"""Serve an embedding program's links. It has no gateway, so its first link starts this server on the loopback."""

import asyncio
import contextlib
import re
import secrets
from pathlib import Path
from typing import Any, Self

import h11
import msgspec

from firecell._errors import FirecellError, Unauthorized
from firecell._http.forwarding import StreamClient
from firecell._http.messages import BadRequest, ReplyHead, RequestHead
from firecell._http.streams import SocketStream
from firecell._ingress.access import LINK_PATH, PREVIEW_HOST, IngressAccess
from firecell._ingress.proxy import proxy_request
from firecell._manager.manager import Manager
from firecell._models.callers import RequestOrigin, current_origin
from firecell._models.problems import problem_of
from firecell._store.keyring import Keyring
from firecell._util.tasks import TaskScope
from firecell_guest._wire.network import LOOPBACK

# A client that is still sending would get a reset, and never read the reply.
_LINGER_S = 5.0


class _NoDatabase:
    """A store that keeps nothing, since the links end with the program."""

    path = Path()

    def rows(self, query: str, *values: object) -> list[Any]:
        return []

    def change(self, subject: object, *statements: object) -> None:
        pass

    async def written(self) -> None:
        pass

    synced = written


class LinkServer:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._keyring = Keyring(_NoDatabase(), secrets.token_hex(32), manager.is_live)
        self._tasks = TaskScope("a request for a link")
        # A domain that the operator has set leads to a gateway, and not here.
        self.access = IngressAccess(self._keyring, msgspec.structs.replace(manager.config.ports, origin=None))
        self.url = ""

    async def start(self) -> Self:
        self._server = await asyncio.start_server(self._accept, LOOPBACK, 0)
        self.url = f"http://{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def close(self) -> None:
        self._server.close()
        await self._tasks.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = SocketStream(reader, writer)
        self._tasks.spawn(self._serve(StreamClient(stream))).add_done_callback(lambda _: stream.close())

    async def _serve(self, client: StreamClient) -> None:
        with contextlib.suppress(OSError, BadRequest, h11.LocalProtocolError):
            head = await client.read_head()
            try:
                await self._proxy(head, client)
            except FirecellError as error:
                if client.has_replied:
                    return
                await client.begin(ReplyHead.standard(error.status, [("Content-Type", "application/problem+json")]))
                if head.method != "HEAD":
                    await client.send(msgspec.json.encode(problem_of(error)))
            await client.finish()
            async with asyncio.timeout(_LINGER_S):
                await client.watch()

    async def _proxy(self, head: RequestHead, client: StreamClient) -> None:
        if re.fullmatch(PREVIEW_HOST, head["host"].lower()):
            grant = self.access.by_host(head)
        elif head.target.startswith(f"{LINK_PATH}/"):
            grant = self.access.by_link_in_path(head)
        else:
            raise Unauthorized("this address serves only the links that `box.ports.link` makes")
        current_origin.set(RequestOrigin(caller=grant.caller, protocol="port", request_id=""))
        sandbox, serving = self._manager.get(grant.sandbox_id), asyncio.current_task()
        assert serving

        def stop() -> None:
            serving.cancel()

        stop_watching = self._keyring.watch(grant.caller, stop)
        try:
            await proxy_request(sandbox, head, grant, client)
        finally:
            stop_watching()
