"""The handshake that every WebSocket route shares."""

import http
from collections.abc import Callable

import msgspec
from tornado.web import stream_request_body
from tornado.websocket import WebSocketHandler

from firecell._errors import CapacityExceeded, FirecellError, InvalidRequest
from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._models.callers import RequestOrigin, current_origin
from firecell._models.problems import problem_of
from firecell_gateway._web.access import KEY_ENDED, AccessControl
from firecell_gateway._web.reporting import ReportingHandler

CLOSE_NORMAL, CLOSE_BAD_DATA, CLOSE_POLICY, CLOSE_FAILED, CLOSE_TRY_LATER = 1000, 1007, 1008, 1011, 1013

_KEEP_ALIVE_S = 30.0
_MAX_REASON_BYTES = 123


# So that a request is judged before any of its body is kept.
@stream_request_body
class AuthenticatedSocket(ReportingHandler, WebSocketHandler):
    """A WebSocket that is authenticated before its upgrade, and closed when its key is revoked or expires."""

    protocol_name: str

    def initialize(self, manager: Manager, access: AccessControl) -> None:
        self._manager = manager
        self._access = access
        self._has_key_ended = False
        self._stop_watching: Callable[[], None] = lambda: None

    @property
    def ping_interval(self) -> float:
        return _KEEP_ALIVE_S

    @property
    def ping_timeout(self) -> float:
        """No limit: a slow client is not a dead one, and TCP finds the dead."""
        return 0

    async def prepare(self) -> None:
        try:
            # A browser's WebSocket cannot send a header.
            self.caller = self._access.same_origin_caller(self.request, self._query_value("token"))
            self._access.count_request(self.caller)
            self._set_origin(self.request_id)
            self._look_up(CallerView(self._manager, self.caller))
            if self.request.method != "GET" or self.request.headers.get("Upgrade", "").lower() != "websocket":
                raise InvalidRequest("this route is a WebSocket")
            self._stop_watching = self._access.keyring.watch(self.caller, self._on_key_ended)
            await self._before_upgrade()
        except FirecellError as error:
            content_type, document = self._problem(error)
            self.problem_code = error.code
            self.set_status(error.status)
            if isinstance(error, CapacityExceeded):
                self.set_header("Retry-After", error.retry_after)
            self.set_header("Connection", "close")
            self.set_header("Content-Type", content_type)
            self.finish(document)

    def data_received(self, chunk: bytes) -> None:
        """Ignore a handshake's body."""

    def check_origin(self, origin: str) -> bool:
        """Accept any, since `prepare` has checked it."""
        return True

    def on_finish(self) -> None:
        super().on_finish()
        if self.get_status() != http.HTTPStatus.SWITCHING_PROTOCOLS:
            self._stop_watching()

    def open(self, *_: str, **__: str) -> None:
        self.set_nodelay(True)
        if self._has_key_ended:
            self._close(CLOSE_POLICY, KEY_ENDED)
        else:
            self._start()

    def on_close(self) -> None:
        self._stop_watching()
        self._stop()

    def _look_up(self, view: CallerView) -> None:
        """Find what the path names, and check the query. A FirecellError refuses the handshake."""
        raise NotImplementedError

    async def _before_upgrade(self) -> None:
        """Do any work that can still refuse the handshake."""

    def _start(self) -> None:
        """Begin to serve the open socket."""
        raise NotImplementedError

    def _stop(self) -> None:
        """Stop serving. It may be called twice, or without `_start`."""
        raise NotImplementedError

    def _problem(self, error: FirecellError) -> tuple[str, bytes]:
        return "application/problem+json", msgspec.json.encode(problem_of(error))

    def _on_key_ended(self) -> None:
        """Close. A client that ignores that can still send for a few seconds, so check `_has_key_ended` for each."""
        self._has_key_ended = True
        self._stop()
        self._close(CLOSE_POLICY, KEY_ENDED)

    def _close(self, code: int, reason: str) -> None:
        self.close(code, reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore"))

    def _query_value(self, name: str) -> bytes:
        return self.request.query_arguments.get(name, [b""])[-1]

    def _set_origin(self, request_id: str) -> None:
        assert self.caller
        current_origin.set(RequestOrigin(caller=self.caller, protocol=self.protocol_name, request_id=request_id))
