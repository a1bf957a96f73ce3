"""One client's request, which may be put to several workers, and the one reply that it gets."""

import asyncio
import contextlib
import hmac
import http
from typing import Any

import h11
import msgspec

from firecell._cluster.forwarding import REPLY_META_HEADER, REQUEST_META_HEADER, ReplyMeta, RequestMeta
from firecell._errors import CapacityExceeded, FirecellError, NodeLost, SandboxFailed
from firecell._models.executions import CellError, EndEvent, Execution, Usage
from firecell._models.parsing import MAX_JSON_REQUEST_BYTES
from firecell._models.problems import Problem
from firecell._util.tasks import TaskScope
from firecell_gateway._cluster.peer import ConnectionBroken, HttpConnection
from firecell_gateway._cluster.worker_client import WorkerClient
from firecell_gateway._web.handler import DISCARD_S, DISCARD_SILENCE_S

Headers = list[tuple[bytes, bytes]]

# A body up to this size is awaited, and goes in one piece with its head.
_SMALL_BYTES = 2**16
_REQUEST_META, _REPLY_META = REQUEST_META_HEADER.lower().encode(), REPLY_META_HEADER.lower().encode()
_OF_ONE_HOP = frozenset([b"connection", b"keep-alive", b"transfer-encoding", _REPLY_META])
_NO_META = ReplyMeta(secret="")
_AFTER_LOSS = "The sandbox's next request says whether it can be restored."


class WorkerReply:
    """A worker's reply, of which only the head has been read."""

    def __init__(self, worker: WorkerClient, connection: HttpConnection, head: Any) -> None:
        self.worker, self.connection, self.status = worker, connection, int(head.status_code)
        self.head = head
        self.meta = _NO_META
        self.body: bytes | None = None
        if given := self.header(_REPLY_META):
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                meta = msgspec.json.decode(given, type=ReplyMeta)
                self.meta = (
                    meta if hmac.compare_digest(meta.secret.encode(), worker.standing.secret.encode()) else _NO_META
                )

    def header(self, name: bytes) -> bytes:
        return next((value for one, value in self.head.headers if one == name), b"")

    def headers(self, *left_out: bytes) -> Headers:
        unwanted = _OF_ONE_HOP.union(left_out)
        return [(name, value) for name, value in self.head.headers.raw_items() if name.lower() not in unwanted]


class ClientExchange:
    def __init__(self, client: HttpConnection, request: Any, tasks: TaskScope) -> None:
        self.method: str = request.method.decode()
        self.path, _, self.query = request.target.decode().partition("?")
        self.headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        self.is_whole = False
        self._client = client
        self._request = request
        self._tasks = tasks
        self._size = None if "transfer-encoding" in self.headers else int(self.headers.get("content-length", 0))
        self._kept: list[bytes] | None = []
        self._room_bytes = MAX_JSON_REQUEST_BYTES
        self._connections: dict[HttpConnection, WorkerClient] = {}
        self._pump: asyncio.Task[None] | None = None
        self._is_counted = False

    @property
    def is_small(self) -> bool:
        return self._size is not None and self._size <= _SMALL_BYTES

    @property
    def can_repeat(self) -> bool:
        return self._kept is not None

    @property
    def body_so_far(self) -> bytes:
        return b"".join(self._kept or ())

    def keep_little(self) -> None:
        """Keep only a small body, for a request that is unlikely to be repeated and may be an upload."""
        self._room_bytes = _SMALL_BYTES

    async def read_if_small(self) -> None:
        while self.is_small and not (self.is_whole or self._client.http.they_are_waiting_for_100_continue):
            self._keep(await self._client.next_event())

    async def ask(self, worker: WorkerClient, **meta: Any) -> WorkerReply:
        """Send the request to a worker, and wait for the head of its reply. Raises NodeLost.

        Once the request `is_whole`, several workers may be asked at once.
        """
        self._stop_pump()
        if self._kept is None:
            raise SandboxFailed("the sandbox moved to another node during the upload; send it again")
        connection = await worker.take_connection()
        self._connections[connection] = worker
        pieces = [h11.Data(data=piece) for piece in self._kept]
        connection.send(self._head_for(worker, meta), *pieces, *([h11.EndOfMessage()] if self.is_whole else []))
        if not self.is_whole:
            self._pump = self._tasks.spawn(self._pass_body(connection))
        while (head := await self._next_from(connection)).status_code < 200 and head.status_code != 101:
            if self._client.http.they_are_waiting_for_100_continue:
                self._client.send(head)
        reply = WorkerReply(worker, connection, head)
        self._is_counted |= not reply.meta.is_misdirected
        return reply

    async def read(self, reply: WorkerReply) -> bytes:
        """Read a reply's whole body. It is only for what firecell itself has written, and so is bounded."""
        if reply.body is None:
            pieces = []
            while isinstance(event := await self._next_from(reply.connection), h11.Data):
                pieces.append(event.data)
            reply.body = b"".join(pieces)
        return reply.body

    async def relay(self, reply: WorkerReply) -> None:
        if reply.body is not None:
            self.respond(reply.status, reply.headers(b"content-length"), reply.body)
        elif reply.status == http.HTTPStatus.SWITCHING_PROTOCOLS:
            head = {"reason": reply.head.reason, "headers": [*reply.headers(), (b"Connection", b"Upgrade")]}
            self._client.send(h11.InformationalResponse(status_code=reply.status, **head))
            await self._client.join(reply.connection)
        else:
            await self._stream(reply)

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        length = [] if status == http.HTTPStatus.NO_CONTENT else [(b"Content-Length", b"%d" % len(body))]
        head = self._response(status, http.HTTPStatus(status).phrase.encode(), [*headers, *length])
        self._client.send(head, *([h11.Data(data=body)] if body and self.method != "HEAD" else []), h11.EndOfMessage())

    def refuse(self, error: FirecellError) -> None:
        """Answer with an error, in the form of the protocol that the path belongs to."""
        status, phrase = error.status, http.HTTPStatus(error.status).phrase
        if self.path.startswith("/v1/"):
            kind, document = (
                b"application/problem+json",
                msgspec.json.encode(Problem(title=phrase, status=status, detail=str(error), code=error.code)),
            )
        else:
            kind, document = (
                b"application/json",
                msgspec.json.encode({"code": status, "reason": phrase, "message": str(error)}),
            )
        waits = [(b"Retry-After", b"%d" % error.retry_after)] if isinstance(error, CapacityExceeded) else []
        if self._client.http.our_state is h11.SEND_RESPONSE:
            self.respond(status, [(b"Server", b"firecell"), (b"Content-Type", kind), *waits], document)

    def release(self) -> None:
        """Give the connections back. An unfinished one is closed, which tells its worker that the client left."""
        self._stop_pump()
        while self._connections:
            connection, worker = self._connections.popitem()
            worker.give_back(connection)

    async def finish_reading(self) -> None:
        if not self.is_whole and self._client.http.our_state in (h11.DONE, h11.MUST_CLOSE):
            self._kept = None
            async with asyncio.timeout(DISCARD_S):
                while not self.is_whole:
                    async with asyncio.timeout(DISCARD_SILENCE_S):
                        self._keep(await self._client.next_event())

    def _head_for(self, worker: WorkerClient, meta: dict[str, Any]) -> Any:
        transport = self._client.transport
        told = RequestMeta(
            secret=worker.standing.secret,
            client=(transport.get_extra_info("peername") or ("",))[0],
            is_tls=transport.get_extra_info("sslcontext") is not None,
            is_repeat=self._is_counted,
            **meta,
        )
        unwanted = (_REQUEST_META,) if "upgrade" in self.headers else (_REQUEST_META, b"connection")
        headers = [(name, value) for name, value in self._request.headers.raw_items() if name.lower() not in unwanted]
        headers += [
            (_REQUEST_META, msgspec.json.encode(told)),
            *([] if "host" in self.headers else [(b"Host", b"localhost")]),
        ]
        return h11.Request(method=self._request.method, target=self._request.target, headers=headers)

    def _response(self, status: int, reason: bytes, headers: Headers) -> Any:
        if self._client.http.they_are_waiting_for_100_continue:
            headers.append((b"Connection", b"close"))
        return h11.Response(status_code=status, reason=reason, headers=headers)

    def _keep(self, event: Any) -> None:
        if not isinstance(event, h11.Data):
            self.is_whole = True
        elif self._kept is not None:
            self._kept.append(event.data)
            self._room_bytes -= len(event.data)
            self._kept = self._kept if self._room_bytes >= 0 else None

    async def _pass_body(self, connection: HttpConnection) -> None:
        try:
            while not self.is_whole:
                self._keep(event := await self._client.next_event())
                connection.send(h11.EndOfMessage() if self.is_whole else event)
                await connection.drain()
        except Exception as error:
            # The worker would wait for the rest of the body, and the client for the worker.
            self._client.transport.abort()
            if not isinstance(error, ConnectionBroken):
                raise

    def _stop_pump(self) -> None:
        if self._pump:
            self._pump.cancel()
        self._pump = None

    async def _next_from(self, connection: HttpConnection) -> Any:
        try:
            return await connection.next_event()
        except ConnectionBroken:
            if cause := await self._connections[connection].why_lost():
                raise NodeLost(f"the call was cut short, because {cause}. {_AFTER_LOSS}") from None
            raise

    async def _stream(self, reply: WorkerReply) -> None:
        events, is_between_lines = [self._response(reply.status, reply.head.reason, reply.headers())], True
        while True:
            event = None
            with contextlib.suppress(ConnectionBroken):
                event = reply.connection.ready_event()
            if event is None:
                self._client.send(*events)
                events.clear()
                await self._client.drain()
                try:
                    event = await self._next_from(reply.connection)
                except NodeLost as loss:
                    if is_between_lines and (last := _last_event(self.path, reply, loss)):
                        self._client.send(h11.Data(data=last), h11.EndOfMessage())
                    return
            if not isinstance(event, h11.Data):
                self._client.send(*events, h11.EndOfMessage())
                return
            events.append(event)
            is_between_lines = event.data.endswith(b"\n")


def _last_event(path: str, reply: WorkerReply, loss: NodeLost) -> bytes | None:
    """Make the event that ends a cell's stream when its node is lost.

    Any other reply gets None and is broken off, so that a part cannot pass for the whole.
    """
    segments = path.split("/")
    if (
        segments[1:3] != ["v1", "sandboxes"]
        or segments[4:5] != ["executions"]
        or b"ndjson" not in reply.header(b"content-type")
    ):
        return None
    execution = Execution(
        id=reply.header(b"execution-id").decode() or segments[-2],
        execution_count=None,
        status="died",
        stdout="",
        stderr="",
        truncated=True,
        state_lost=True,
        error=CellError(name="SandboxEnded", message=str(loss)),
        results=[],
        files=[],
        usage=Usage(wall_ms=0, cpu_ms=0, peak_memory_bytes=0),
    )
    return msgspec.json.encode(EndEvent(execution=execution)) + b"\n"
