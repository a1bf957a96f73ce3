"""The WebSocket that carries a kernel's channels.

Jupyter's protocol has no acknowledgement, but every WebSocket client answers a ping. So each message goes with a
numbered ping, whose pong takes it out of the replay.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import stream_request_body
from tornado.websocket import WebSocketClosedError, WebSocketHandler, WebSocketProtocol, WebSocketProtocol13

from firecell._errors import CapacityExceeded, FirecellError, InvalidRequest
from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._messaging import framing
from firecell._messaging.envelopes import MAX_MESSAGE_BYTES, Envelope
from firecell._models.callers import RequestOrigin, current_origin
from firecell_gateway._jupyter.access import caller_of, error_document
from firecell_gateway._jupyter.gateway_client import GatewayClientAdapter
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._jupyter.routes import KERNEL
from firecell_gateway._jupyter.sessions import ClientSession
from firecell_gateway._web.access import KEY_ENDED, AccessControl
from firecell_gateway._web.reporting import ReportingHandler

CHANNELS = f"{KERNEL}/channels"

_MAX_SESSION_ID_CHARS = 256
_KEEP_ALIVE_S = 30.0
_SMALL_BYTES = 2**14
# Meanwhile the next pieces of a stream gather, and go as one.
_BETWEEN_TEXTS_S = 0.002
_TEXT, _BINARY = 1, 2
_NORMAL, _BAD_DATA, _POLICY, _TRY_LATER = 1000, 1007, 1008, 1013


class _Protocol(WebSocketProtocol13):
    has_seen_binary = False

    def _handle_message(self, opcode: int, data: bytes) -> Any:
        """The stock client passes a browser's binary frame on marked as text, on which Tornado would hang up."""
        self.has_seen_binary |= opcode == _BINARY
        return super()._handle_message(_BINARY if opcode == _TEXT and data[:1] == b"\0" else opcode, data)


# So that a request is judged before any of its body is kept.
@stream_request_body
class ChannelsSocket(ReportingHandler, WebSocketHandler):
    route_path = CHANNELS

    def initialize(self, kernels: KernelRegistry, manager: Manager, access: AccessControl) -> None:
        self._kernels = kernels
        self._manager = manager
        self._access = access
        self._has_key_ended = False
        self._stop_watching: Callable[[], None] = lambda: None
        self._message_numbers = itertools.count(1)
        self._session: ClientSession | None = None
        self._writer: asyncio.Task[None] | None = None
        self._confirmed = asyncio.Event()
        self._stock_client = GatewayClientAdapter()
        self._is_v1 = False

    @property
    def max_message_size(self) -> int:
        """Somewhat more than a kernel is given, so that a near miss gets an error reply and keeps its connection."""
        return 2 * MAX_MESSAGE_BYTES

    @property
    def ping_interval(self) -> float:
        return _KEEP_ALIVE_S

    @property
    def ping_timeout(self) -> float:
        """None is set: a slow client is not a dead one, and TCP finds the dead."""
        return 0

    def prepare(self) -> None:
        try:
            # A browser's WebSocket cannot send a header.
            self.caller = caller_of(self.request, self._access, self.request.query_arguments.get("token", [b""])[-1])
            self._access.count_request(self.caller)
            self._kernel = self._kernels.get(CallerView(self._manager, self.caller), self.path_kwargs["kernel"])
            self._session_id = self.request.query_arguments.get("session_id", [b""])[-1].decode("latin-1")
            if len(self._session_id) > _MAX_SESSION_ID_CHARS:
                raise InvalidRequest(f"`session_id` is over {_MAX_SESSION_ID_CHARS} characters")
            if self.request.method != "GET" or self.request.headers.get("Upgrade", "").lower() != "websocket":
                raise InvalidRequest("this route is a WebSocket")
        except FirecellError as error:
            self.problem_code = error.code
            self.set_status(error.status)
            if isinstance(error, CapacityExceeded):
                self.set_header("Retry-After", error.retry_after)
            self.set_header("Connection", "close")
            self.set_header("Content-Type", "application/json")
            self.finish(error_document(error.status, str(error)))

    def data_received(self, chunk: bytes) -> None:
        """A handshake's body means nothing."""

    def check_origin(self, origin: str) -> bool:
        """`prepare` has done it."""
        return True

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        self._is_v1 = framing.V1 in subprotocols
        return framing.V1 if self._is_v1 else None

    def get_websocket_protocol(self) -> WebSocketProtocol | None:
        usual = super().get_websocket_protocol()
        if not isinstance(usual, WebSocketProtocol13):
            return usual
        self._protocol = _Protocol(self, mask_outgoing=False, params=usual.params)
        return self._protocol

    def open(self, *_: str, **__: str) -> None:
        assert self.caller
        self.set_nodelay(True)
        current_origin.set(RequestOrigin(caller=self.caller, protocol="jupyter", request_id=self.request_id))
        self._stop_watching = self._access.keyring.watch(self.caller, self._shut_out)
        self._join()

    async def on_message(self, message: str | bytes) -> None:
        assert self.caller
        request_id = f"{self.request_id}.{next(self._message_numbers)}"
        current_origin.set(RequestOrigin(caller=self.caller, protocol="jupyter", request_id=request_id))
        if self._session is None:
            self._join()
        if self._session is None:
            return
        try:
            await self._session.attachment.send(self._decode(message))
            self._kernel.sandbox.note_message(self.caller)
        except InvalidRequest as error:
            self._close(_BAD_DATA, str(error))
        except FirecellError:
            # The attachment has ended. The writer closes, once it has sent the reason.
            pass

    def on_pong(self, data: bytes) -> None:
        if self._session and data.isdigit():
            self._session.replay.confirm(int(data))
            self._confirmed.set()

    def on_close(self) -> None:
        self._stop_watching()
        self.give_way()

    def give_way(self) -> None:
        """It stays open, and silent until it speaks. If closed, the stock client would return and oust the new one."""
        if self._writer:
            self._writer.cancel()
        if self._session:
            self._kernel.sessions.leave(self._session, self)
        self._session = None

    def _shut_out(self) -> None:
        """A client that ignores the close can still send for a few seconds, so it must not be let in again."""
        self._has_key_ended = True
        if self._session:
            self._kernel.sessions.drop(self._session)
        self.give_way()
        self._close(_POLICY, KEY_ENDED)

    def _join(self) -> None:
        assert self.caller
        if self._has_key_ended:
            return
        # Under another key, the same `session_id` must not take over a client's session.
        name = self._session_id and f"{self.caller.key} {self._session_id}"
        try:
            self._session = self._kernel.sessions.join(name, self, for_browser=not self._is_v1)
        except FirecellError as error:
            self._close(_TRY_LATER, str(error))
        else:
            self._writer = asyncio.create_task(self._write_all(self._session))
            self._kernels.store_idle_limit(self._kernel)

    def _close(self, code: int, reason: str) -> None:
        self.close(code, reason.encode()[:123].decode(errors="ignore"))

    def _decode(self, message: str | bytes) -> Envelope:
        if isinstance(message, str):
            return framing.decode_text(message)
        return framing.decode_v1(message) if self._is_v1 else framing.decode_binary(message)

    async def _write_all(self, session: ClientSession) -> None:
        with contextlib.suppress(WebSocketClosedError, StreamClosedError):
            while True:
                if numbered := session.replay.next_to_send():
                    await self._write(*numbered)
                elif not session.replay.has_room:
                    self._confirmed.clear()
                    await self._confirmed.wait()
                elif envelope := await session.attachment.receive():
                    session.replay.add(envelope if self._kernels.trusts_output else session.guard.sanitize(envelope))
                else:
                    self._close(_NORMAL, session.attachment.end_reason or "")
                    return

    async def _write(self, number: int, envelope: Envelope) -> None:
        # A client may take a message and hang up without reading on, so the ping goes first. A large message could
        # break off halfway, so its ping follows it.
        is_small = envelope.size <= _SMALL_BYTES
        frames, is_binary = self._encode(envelope)
        if is_small:
            self.ping(str(number))
        written = asyncio.gather(*(self.write_message(frame, is_binary) for frame in frames), return_exceptions=True)
        if not is_small:
            self.ping(str(number))
        await written
        if envelope.type == "stream" and not self._is_v1:
            await asyncio.sleep(_BETWEEN_TEXTS_S)

    def _encode(self, envelope: Envelope) -> tuple[list[bytes], bool]:
        if self._is_v1:
            return [framing.encode_v1(envelope)], True
        # Without the subprotocol, only a browser or a client that sends binary frames is known not to be the stock one.
        if not (self._protocol.has_seen_binary or self.request.headers.get("User-Agent", "").startswith("Mozilla/")):
            return self._stock_client.frames(envelope), False
        if envelope.buffers:
            return [framing.encode_binary(envelope)], True
        return [framing.encode_text(envelope)], False
