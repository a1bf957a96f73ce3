"""What every route shares: the token, bounded bodies and problem documents.

Bodies are streamed, so a request is judged by its headers before any of its body is kept.
"""

import asyncio
import hmac
import http
import logging
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from tornado.http1connection import HTTP1Connection
from tornado.iostream import StreamClosedError
from tornado.web import RequestHandler, stream_request_body

from firecell._core.manager import Manager
from firecell._core.sandbox import LiveSandbox
from firecell._errors import CapacityExceeded, FirecellError, RequestTooLarge, Unauthorized
from firecell._models.parsing import MAX_JSON_REQUEST_BYTES, parse_query, parse_request
from firecell._models.paths import spell
from firecell._models.problems import Problem
from firecell_gateway._body import Body

NDJSON = "application/x-ndjson"
SANDBOXES = "/v1/sandboxes"
SANDBOX = f"{SANDBOXES}/{{id}}"

# Many clients read no reply until they have sent all, and would see only a reset if we hung up at once.
_DISCARD_S = 10.0

_log = logging.getLogger("firecell")


@dataclass(frozen=True)
class Route:
    """One operation. The server and the OpenAPI document are both made from these."""

    method: str
    path: str
    summary: str
    action: Callable[["Call"], Awaitable[object]]
    status: int = 200
    request: Any = None
    reply: Any = None
    events: Any = None
    public: bool = False
    query: Any = None
    # Where `request` or `reply` is `bytes`, their types.
    media: tuple[str, ...] = ("application/octet-stream",)
    # The reply with 202, while the work goes on.
    accepted: Any = None
    # The request headers that matter, each with its meaning.
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Call:
    """What an action is given. It returns its reply, or writes it to `response` piece by piece."""

    manager: Manager
    response: "Handler"
    path: dict[str, str]
    body: Body
    size: int | None
    request: Any = None
    query: Any = None

    @property
    def sandbox(self) -> LiveSandbox:
        sandbox = self.manager.get(self.path["id"])
        sandbox.note_activity()
        return sandbox

    def header(self, name: str) -> str:
        return self.response.request.headers.get(name, "")


@stream_request_body
class Handler(RequestHandler):
    def initialize(self, routes: dict[str, Route], manager: Manager, token: str) -> None:
        self._routes = routes
        self._manager = manager
        self._token = token
        self._body = Body()
        self._work: asyncio.Task[None] | None = None
        self._hang_up: asyncio.TimerHandle | None = None
        self._begun = False

    @property
    def _connection(self) -> HTTP1Connection:
        assert isinstance(self.request.connection, HTTP1Connection)
        return self.request.connection

    async def prepare(self) -> None:
        self._connection.stream.set_nodelay(True)
        # Each route has its own limit and its own message. Tornado's would be a bare 400.
        self._connection.set_max_body_size(2**62)
        self._work = asyncio.create_task(self._respond())
        # One turn of the loop is enough for a refusal by headers, which then forestalls "100 Continue".
        await asyncio.sleep(0)
        if self._begun and "Expect" in self.request.headers:
            await self._work
            await self.finish()

    async def data_received(self, chunk: bytes) -> None:
        await self._body.put(chunk)

    async def _complete(self, **_: str) -> None:
        self._body.end()
        if self._work:
            await asyncio.wait([self._work])
        if self._hang_up:
            self._hang_up.cancel()

    get = head = post = put = patch = delete = options = _complete

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._body.discard()
        if self._work:
            self._work.cancel()

    def compute_etag(self) -> None:
        return None

    def decode_argument(self, value: bytes, name: str | None = None) -> str:
        """A file's name may be any bytes. One that is UTF-8 may already be spelled, as in a listing."""
        try:
            return value.decode()
        except UnicodeDecodeError:
            return spell(value)

    def write_error(self, status_code: int, **_: Any) -> None:
        """Tornado's own refusals, such as of a method that it does not know."""
        # Tornado hangs up after a reply that comes before the request's end, and does not say so.
        self.set_header("Connection", "close")
        phrase = http.HTTPStatus(status_code).phrase
        self._write_problem(status_code, "invalid-request", f"the request's method or path is not valid: {phrase}")

    async def begin(self, content_type: str, size: int | None = None) -> None:
        """Start a reply that is sent in pieces."""
        self.set_header("Content-Type", content_type)
        if size is not None:
            self.set_header("Content-Length", size)
        await self.send(b"")

    async def send(self, piece: bytes) -> None:
        self._begun = True
        self.write(piece)
        await self.flush()

    async def send_all(self, content_type: str, chunks: AsyncIterable[bytes], size: int | None = None) -> None:
        """Reply with a sandbox's bytes, which a browser is to save and not show."""
        self.set_header("Content-Disposition", "attachment")
        await self.begin(content_type, size)
        async for chunk in chunks:
            await self.send(chunk)

    def set_default_headers(self) -> None:
        self.set_header("Server", "firecell")
        # A browser must never take a sandbox's bytes for a page of this origin.
        self.set_header("X-Content-Type-Options", "nosniff")

    async def _respond(self) -> None:
        try:
            route = self._routes.get(self.request.method or "")
            if not (route and route.public):
                self._authenticate()
            if route:
                await self._act(route)
            elif self._routes:
                self.set_header("Allow", ", ".join(self._routes))
                self._refuse(405, "method-not-allowed", f"this route takes {', '.join(self._routes)}")
            else:
                self._refuse(404, "route-not-found", "there is no such route; /openapi.json lists them")
        except StreamClosedError:
            pass
        except FirecellError as error:
            if isinstance(error, Unauthorized):
                self.set_header("WWW-Authenticate", "Bearer")
            if isinstance(error, CapacityExceeded):
                self.set_header("Retry-After", error.retry_after)
            self._refuse(error.status, error.code, str(error))
        except Exception:
            _log.exception("%s %r failed", self.request.method, self.request.path)
            self._refuse(500, FirecellError.code, "firecell failed; the gateway's log has the cause")
        finally:
            self._body.discard()

    def _authenticate(self) -> None:
        scheme, _, token = self.request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._token.encode()):
            raise Unauthorized("send the gateway's token as `Authorization: Bearer TOKEN`")

    async def _act(self, route: Route) -> None:
        declared = self.request.headers.get("Content-Length", "")
        size = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        call = Call(self._manager, self, self.path_kwargs, self._body, size)
        if route.query:
            arguments = self.request.query_arguments
            call.query = parse_query(
                {name: self.decode_argument(arguments[name][-1]) for name in arguments}, route.query
            )
        if route.request is not bytes:
            body = await self._read_whole_body(size)
            call.request = route.request and parse_request(body or b"{}", route.request)
        self.set_status(route.status)
        reply = await route.action(call)
        if route.method != "GET":
            # What a client has been told must outlast this process.
            await self._manager.journal.written()
        if reply is not None:
            self.set_header("Content-Type", "application/json")
            self.write(msgspec.json.encode(reply))

    async def _read_whole_body(self, declared_size: int | None) -> bytes:
        too_large = RequestTooLarge(f"the body is over {MAX_JSON_REQUEST_BYTES:,} bytes; send data as a file")
        if (declared_size or 0) > MAX_JSON_REQUEST_BYTES:
            raise too_large
        body = bytearray()
        async for chunk in self._body:
            body += chunk
            if len(body) > MAX_JSON_REQUEST_BYTES:
                raise too_large
        return bytes(body)

    def _refuse(self, status: int, code: str, detail: str) -> None:
        if self._begun:
            # Too late for a status. Hanging up at least keeps a part from passing for the whole.
            self._connection.close()
            return
        self._begun = True
        self._write_problem(status, code, detail)
        if "Expect" in self.request.headers:
            self.set_header("Connection", "close")
        if not self._body.ended:
            self.flush()
            self._hang_up = asyncio.get_running_loop().call_later(_DISCARD_S, self._connection.close)

    def _problem(self, status: int, code: str, detail: str) -> tuple[str, bytes]:
        problem = Problem(title=http.HTTPStatus(status).phrase, status=status, detail=detail, code=code)
        return "application/problem+json", msgspec.json.encode(problem)

    def _write_problem(self, status: int, code: str, detail: str) -> None:
        content_type, document = self._problem(status, code, detail)
        self.set_status(status)
        self.set_header("Content-Type", content_type)
        self.set_header("Content-Length", len(document))
        if self.request.method != "HEAD":
            self.write(document)
