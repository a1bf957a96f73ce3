"""The route table's types, and the handler that serves it, which judges a request before it keeps any of its body."""

import asyncio
import http
import re
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from tornado.http1connection import HTTP1Connection
from tornado.iostream import IOStream, StreamClosedError
from tornado.web import stream_request_body

from firecell._audit.env_masking import EnvMasker, current_masker
from firecell._errors import CapacityExceeded, FirecellError, RequestTooLarge, Unauthorized, VariablesNotCarried
from firecell._ingress.access import IngressAccess
from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._models.callers import Caller, RequestOrigin, current_origin
from firecell._models.parsing import MAX_JSON_REQUEST_BYTES, check_query, parse_query, parse_request
from firecell._models.paths import escape_name
from firecell._models.problems import LOSS_ADVICE, Problem
from firecell._sandbox.sandbox import LiveSandbox
from firecell._store.keyring import Keyring
from firecell._util import tracing
from firecell_gateway._web.access import KEY_ENDED, AccessControl, Audience, check_audience
from firecell_gateway._web.body import RequestBody
from firecell_gateway._web.reporting import ReportingHandler

NDJSON = "application/x-ndjson"
PLAIN_TEXT = "text/plain; charset=utf-8"
SANDBOXES = "/v1/sandboxes"
SANDBOX = f"{SANDBOXES}/{{id}}"

# Many clients read no reply until they have sent all, and would see only a reset if we hung up sooner.
DISCARD_S, DISCARD_SILENCE_S = 600.0, 10.0
_WEIGHT = re.compile(r"; *q=([01](?:\.[0-9]*)?)")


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
    # A route is the operator's alone until `open_to` says otherwise.
    audience: Audience = Audience.OPERATOR
    query: Any = None
    # Under /v1, any other route refuses a parameter that its `query` lacks.
    passes_query_on: bool = False
    # Where `request` or `reply` is `bytes`, their types.
    media: tuple[str, ...] = ("application/octet-stream",)
    # With `Accept: text/plain`, the action returns a `TextReply` in place of its `reply`.
    offers_text: bool = False
    # The reply with 202, while the work goes on.
    accepted: Any = None
    # The request headers that matter, each with its meaning.
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TextReply:
    text: str


def open_to(audience: Audience, *routes: Route) -> list[Route]:
    return [replace(route, audience=audience) for route in routes]


@dataclass
class Call:
    """A request as a route's action sees it. The action returns its reply, or writes it to `response` in pieces."""

    _manager: Manager
    keyring: Keyring
    response: "Handler"
    path: dict[str, str]
    body: RequestBody
    size: int | None
    request: Any = None
    query: Any = None

    @property
    def caller(self) -> Caller:
        if self.response.caller is None:
            raise Unauthorized("this needs a token")
        return self.response.caller

    @property
    def manager(self) -> Manager:
        """The manager, for the operator only. It holds every tenant's things, so all others go through `view`."""
        check_audience(self.caller, Audience.OPERATOR)
        return self._manager

    @property
    def view(self) -> CallerView:
        return CallerView(self._manager, self.caller)

    @property
    def sandbox(self) -> LiveSandbox:
        """The sandbox that the path names, if the caller may see it. Asking for it counts as activity."""
        sandbox = self.view.sandbox(self.path["id"])
        sandbox.note_activity()
        return sandbox

    def header(self, name: str) -> str:
        return self.response.request.headers.get(name, "")

    def prefers_text(self) -> bool:
        """Whether `Accept` ranks plain text above JSON. Some clients list both by default, and expect JSON."""
        weights = {}
        for entry in self.header("Accept").lower().split(","):
            weight = _WEIGHT.search(entry)
            weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
        return weights.get("text/plain", 0) > weights.get("application/json", 0)


@stream_request_body
class Handler(ReportingHandler):
    """The handler for the routes of one path. Other protocols override how it authenticates and words errors."""

    _protocol = "v1"
    _loss_advice = LOSS_ADVICE

    def initialize(self, routes: dict[str, Route], manager: Manager, access: AccessControl) -> None:
        self.route_path = next((route.path for route in routes.values()), self.route_path)
        self._routes = routes
        self._manager = manager
        self._access = access
        self._has_key_ended = False
        self._body = RequestBody()
        self._work: asyncio.Task[None] | None = None
        self._hang_up: asyncio.TimerHandle | None = None
        self._refused_at = 0.0
        self._begun = False

    @property
    def ingress(self) -> IngressAccess:
        return self._access.ingress

    @property
    def _connection(self) -> HTTP1Connection:
        assert isinstance(self.request.connection, HTTP1Connection)
        return self.request.connection

    async def prepare(self) -> None:
        self._connection.stream.set_nodelay(True)
        # Each route has its own limit and its own message. Tornado's would be a bare 400.
        self._connection.set_max_body_size(2**62)
        self._work = self.tasks.spawn(self._respond_in_span())
        # One turn of the loop is enough for a refusal by headers, which then forestalls "100 Continue".
        await asyncio.sleep(0)
        if self._begun and "Expect" in self.request.headers:
            await self._work
            await self.finish()

    async def data_received(self, chunk: bytes) -> None:
        if self._hang_up:
            self._hang_up_after_silence()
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
        """Decode a path or query value. A file's name may be any bytes, and one that is not UTF-8 is escaped."""
        try:
            return value.decode()
        except UnicodeDecodeError:
            return escape_name(value)

    def write_error(self, status_code: int, **_: Any) -> None:
        """Write Tornado's own refusals, such as of a method that it does not know, as problem documents."""
        # Tornado hangs up after a reply that comes before the request's end, and does not say so.
        self.set_header("Connection", "close")
        if status_code == http.HTTPStatus.METHOD_NOT_ALLOWED:
            self.set_header("Allow", ", ".join(self._routes))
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

    async def send_json_lines(self, events: AsyncIterable[object], *first: object) -> None:
        """Reply with one line of JSON for each of `first`, and then for each event as it comes."""
        await self.begin(NDJSON)
        for event in first:
            await self.send(msgspec.json.encode(event) + b"\n")
        async for event in events:
            await self.send(msgspec.json.encode(event) + b"\n")

    def switch_protocols(self) -> IOStream:
        """Send the head that has been set, and give up the connection."""
        self._begun = True
        self.finish()
        return self.detach()

    def set_default_headers(self) -> None:
        super().set_default_headers()
        # A browser must never take a sandbox's bytes for a page of this origin.
        self.set_header("X-Content-Type-Options", "nosniff")

    async def _respond_in_span(self) -> None:
        method = str(self.request.method)
        attributes = {"http.request.method": method, "http.route": self.route_path}
        with tracing.span(
            f"{method} {self.route_path}", attributes, self.request.headers.get("traceparent", "")
        ) as span:
            await self._respond()
            span.set({"http.response.status_code": self.get_status(), "firecell.request.id": self.request_id})
            if self.get_status() >= 500:
                span.fail(self.problem_code or str(self.get_status()))

    async def _respond(self) -> None:
        stop_watching = None
        try:
            route = self._routes.get(self.request.method or "")
            if not (route and route.audience is Audience.ANYONE):
                self.caller = caller = self._authenticate()
                current_origin.set(RequestOrigin(caller=caller, protocol=self._protocol, request_id=self.request_id))
                self._access.count_request(caller)
                check_audience(caller, route.audience if route else Audience.SANDBOX_TOKEN)
                stop_watching = self._access.keyring.watch(caller, self._on_key_ended)
            if route:
                await self._call_action(route)
            elif self._routes:
                self.set_header("Allow", ", ".join(self._routes))
                self._refuse(405, "method-not-allowed", f"this route takes {', '.join(self._routes)}")
            elif self.request.path.startswith("/v1/nodes"):
                self._refuse(404, "route-not-found", "there is no such route: only `serve --cluster` has nodes")
            else:
                self._refuse(404, "route-not-found", "there is no such route; /openapi.json lists them")
        except StreamClosedError:
            pass
        except asyncio.CancelledError:
            if not self._has_key_ended:
                raise
            self._refuse(Unauthorized.status, Unauthorized.code, KEY_ENDED)
        except FirecellError as error:
            if isinstance(error, CapacityExceeded):
                self.set_header("Retry-After", error.retry_after)
            self._refuse(error.status, error.code, str(error))
        except Exception as error:
            self.log_exception(type(error), error, error.__traceback__)
            self._refuse(500, FirecellError.code, "firecell failed; the gateway's log has the cause")
        finally:
            self._body.discard()
            if stop_watching:
                stop_watching()

    def _on_key_ended(self) -> None:
        assert self._work
        self._has_key_ended = True
        self._work.cancel()

    def _authenticate(self) -> Caller:
        scheme, _, token = self.request.headers.get("Authorization", "").partition(" ")
        return self._access.caller_with(
            token.strip().encode() if scheme.lower() == "bearer" else b"",
            "send the gateway's token, or a key or sandbox token that has not ended, as `Authorization: Bearer TOKEN`",
        )

    async def _call_action(self, route: Route) -> None:
        declared = self.request.headers.get("Content-Length", "")
        size = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        call = Call(self._manager, self._access.keyring, self, self.path_kwargs, self._body, size)
        arguments = self.request.query_arguments
        if route.path.startswith("/v1/") and not route.passes_query_on:
            check_query(arguments, route.query)
        if route.query:
            call.query = parse_query(
                {name: self.decode_argument(arguments[name][-1]) for name in arguments}, route.query
            )
        if route.request is not bytes:
            body = await self._read_whole_body(size)
            call.request = route.request and parse_request(body or b"{}", route.request)
            if env := getattr(call.request, "env", None) or getattr(call.request, "env_vars", None):
                current_masker.set(masker := EnvMasker())
                masker.keep(env)
        self.set_status(route.status)
        reply = await route.action(call)
        if route.method != "GET":
            # What a client has been told must outlast this process.
            await self._manager.journal.written()
        if isinstance(reply, TextReply):
            self.set_header("Content-Type", PLAIN_TEXT)
            self.set_header("Content-Disposition", "attachment")
            self.write(reply.text.encode(errors="replace"))
        elif reply is not None:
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
        self.problem_code = code
        if self._begun:
            # Too late for a status. Hanging up at least keeps a part from passing for the whole.
            self._connection.close()
            return
        self._begun = True
        self._write_problem(status, code, detail + self._loss_advice if code == VariablesNotCarried.code else detail)
        if "Expect" in self.request.headers:
            self.set_header("Connection", "close")
        if not self._body.ended:
            self.flush()
            self._refused_at = asyncio.get_running_loop().time()
            self._hang_up_after_silence()

    def _hang_up_after_silence(self) -> None:
        if self._hang_up:
            self._hang_up.cancel()
        loop = asyncio.get_running_loop()
        when = min(loop.time() + DISCARD_SILENCE_S, self._refused_at + DISCARD_S)
        self._hang_up = loop.call_at(when, self._connection.close)

    def _problem(self, status: int, code: str, detail: str) -> tuple[str, bytes]:
        problem = Problem(title=http.HTTPStatus(status).phrase, status=status, detail=detail, code=code)
        return "application/problem+json", msgspec.json.encode(problem)

    def _write_problem(self, status: int, code: str, detail: str) -> None:
        content_type, document = self._problem(status, code, detail)
        self.set_status(status)
        if status == Unauthorized.status:
            self.set_header("WWW-Authenticate", "Bearer")
        self.set_header("Content-Type", content_type)
        self.set_header("Content-Length", len(document))
        if self.request.method != "HEAD":
            self.write(document)
