"""A worker as one gateway knows it, with the connections to its port."""

import asyncio
import contextlib
import time
from typing import Any

import h11
import msgspec

from firecell._cluster.forwarding import REQUEST_META_HEADER, RequestMeta
from firecell._cluster.models import Standing
from firecell._cluster.rpc import call_worker
from firecell._errors import NodeLost
from firecell._models.nodes import NODE_LOST
from firecell_gateway._cluster.peer import ConnectionBroken, HttpConnection

# Well within the time after which a worker closes one.
_IDLE_S = 60.0
_MAX_IDLE = 256
_MAX_HEAD_BYTES = 2**18
_PROBE_S = 2.0


class Unreached(NodeLost):
    """The loss of a worker before anything was sent to it."""


class WorkerClient:
    def __init__(self, actor: Any, standing: Standing) -> None:
        self.actor = actor
        self.standing = standing
        self.pool = 0
        self.trouble: str | None = None
        self.heard_at = time.monotonic()
        self.loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._connections: set[HttpConnection] = set()
        self._idle: list[tuple[HttpConnection, float]] = []

    @property
    def node(self) -> str:
        return self.standing.node

    def lose(self, cause: str) -> None:
        """Mark the worker as lost, so that every call to it fails now."""
        if not self.loss.done():
            self.loss.set_result(f"{NODE_LOST}: {self.node} {cause}")
            for connection in list(self._connections):
                connection.transport.abort()

    async def call(self, method: str, **arguments: object) -> Any:
        return await self._unless_lost(call_worker(self.actor, method, **arguments))

    async def take_connection(self) -> HttpConnection:
        while self._idle and not self.loss.done():
            connection, since = self._idle.pop()
            if not connection.transport.is_closing() and time.monotonic() - since < _IDLE_S:
                return connection
            connection.transport.close()
        try:
            new: HttpConnection = await self._unless_lost(self._connect())
        except (ConnectionRefusedError, NodeLost):
            self.lose("no longer listens")
            raise Unreached(self.loss.result()) from None
        except OSError as error:
            raise NodeLost(f"node {self.node} cannot be reached: {error.strerror or error}") from None
        return new

    def give_back(self, connection: HttpConnection) -> None:
        if connection.start_over() and len(self._idle) < _MAX_IDLE:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.transport.abort()

    async def why_lost(self) -> str | None:
        """Probe the worker after a connection broke, and return why it is lost, if it is.

        A worker also breaks one on purpose, and Ray takes seconds to notice a death.
        """
        if not self.loss.done():
            meta = msgspec.json.encode(RequestMeta(secret=self.standing.secret)).decode()
            try:
                async with asyncio.timeout(_PROBE_S):
                    with contextlib.closing((connection := await self._connect()).transport):
                        connection.send(
                            h11.Request(
                                method="GET",
                                target="/healthz",
                                headers=[("Host", "worker"), (REQUEST_META_HEADER, meta)],
                            )
                        )
                        await connection.next_event()
            except (ConnectionError, ConnectionBroken):
                self.lose("has died")
            except OSError:
                pass
        return self.loss.result() if self.loss.done() else None

    async def _connect(self) -> HttpConnection:
        def new_connection() -> HttpConnection:
            connection = HttpConnection(h11.CLIENT, _MAX_HEAD_BYTES, self._connections.add)
            connection.on_lost = lambda: self._connections.discard(connection)
            return connection

        return (
            await asyncio.get_running_loop().create_connection(new_connection, self.standing.host, self.standing.port)
        )[1]

    async def _unless_lost(self, work: Any) -> Any:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.loss], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise NodeLost(self.loss.result())
        finally:
            task.cancel()
