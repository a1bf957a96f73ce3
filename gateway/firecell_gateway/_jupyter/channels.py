"""The WebSocket that carries a kernel's channels.

Jupyter's protocol has no acknowledgement, but every WebSocket client answers a ping. So each message goes with a
numbered ping, whose pong takes it out of the replay.
"""

import asyncio
import contextlib
import itertools
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.websocket import WebSocketClosedError, WebSocketProtocol, WebSocketProtocol13

from firecell._errors import FirecellError, InvalidRequest
from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._messaging import framing
from firecell._messaging.envelopes import MAX_MESSAGE_BYTES, Envelope
from firecell_gateway._jupyter.gateway_client import GatewayClientAdapter
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._jupyter.routes import KERNEL, error_document
from firecell_gateway._jupyter.sessions import ClientSession
from firecell_gateway._web.access import AccessControl
from firecell_gateway._web.websocket import CLOSE_BAD_DATA, CLOSE_NORMAL, CLOSE_TRY_LATER, AuthenticatedSocket

CHANNELS = f"{KERNEL}/channels"

_MAX_SESSION_ID_CHARS = 256
_SMALL_BYTES = 2**14
# Meanwhile the next pieces of a stream gather, and go as one.
_BETWEEN_TEXTS_S = 0.002
_TEXT, _BINARY = 1, 2


class _Protocol(WebSocketProtocol13):
    has_seen_binary = False

    def _handle_message(self, opcode: int, data: bytes) -> Any:
        """Accept a binary frame that is marked as text, as Jupyter's gateway client passes on a browser's."""
        self.has_seen_binary |= opcode == _BINARY
        return super()._handle_message(_BINARY if opcode == _TEXT and data[:1] == b"\0" else opcode, data)


class ChannelsSocket(AuthenticatedSocket):
    protocol_name = "jupyter"
    route_path = CHANNELS

    def initialize(self, manager: Manager, access: AccessControl) -> None:
        super().initialize(manager, access)
        self._kernels: KernelRegistry = self.settings["kernels"]
        self._message_numbers = itertools.count(1)
        self._session: ClientSession | None = None
        self._writer: asyncio.Task[None] | None = None
        self._confirmed = asyncio.Event()
        self._adapter = GatewayClientAdapter()
        self._is_v1 = False

    @property
    def max_message_size(self) -> int:
        """Somewhat more than a kernel is given, so that a near miss gets an error reply and keeps its connection."""
        return 2 * MAX_MESSAGE_BYTES

    def select_subprotocol(self, subprotocols: list[str]) -> str | None:
        self._is_v1 = framing.V1 in subprotocols
        return framing.V1 if self._is_v1 else None

    def get_websocket_protocol(self) -> WebSocketProtocol | None:
        usual = super().get_websocket_protocol()
        if not isinstance(usual, WebSocketProtocol13):
            return usual
        self._protocol = _Protocol(self, mask_outgoing=False, params=usual.params)
        return self._protocol

    async def on_message(self, message: str | bytes) -> None:
        assert self.caller
        self._set_origin(f"{self.request_id}.{next(self._message_numbers)}")
        if self._session is None:
            self._start()
        if self._session is None:
            return
        try:
            await self._session.client.send(self._decode(message))
            self._kernel.sandbox.note_message(self.caller)
        except InvalidRequest as error:
            self._close(CLOSE_BAD_DATA, str(error))
        except FirecellError:
            # The client was detached. The writer closes, once it has sent the reason.
            pass

    def on_pong(self, data: bytes) -> None:
        if self._session and data.isdigit():
            self._session.replay.confirm(int(data))
            self._confirmed.set()

    def leave_session(self) -> None:
        """Stop sending, until the client speaks again.

        The socket stays open, or Jupyter's gateway client would reconnect and oust the newer connection.
        """
        if self._writer:
            self._writer.cancel()
        if self._session:
            self._kernel.sessions.leave(self._session, self)
        self._session = None

    def _look_up(self, view: CallerView) -> None:
        self._kernel = self._kernels.get(view, self.path_kwargs["kernel"])
        self._session_id = self._query_value("session_id").decode("latin-1")
        if len(self._session_id) > _MAX_SESSION_ID_CHARS:
            raise InvalidRequest(f"`session_id` is over {_MAX_SESSION_ID_CHARS} characters")

    def _problem(self, error: FirecellError) -> tuple[str, bytes]:
        return error_document(error.status, str(error))

    def _stop(self) -> None:
        if self._session and self._has_key_ended:
            self._kernel.sessions.drop(self._session)
        self.leave_session()

    def _start(self) -> None:
        """Join the client's session, and start to send its messages."""
        assert self.caller
        if self._has_key_ended:
            return
        # Under another key, the same `session_id` must not take over a client's session.
        name = self._session_id and f"{self.caller.key} {self._session_id}"
        try:
            self._session = self._kernel.sessions.join(name, self, for_browser=not self._is_v1)
        except FirecellError as error:
            self._close(CLOSE_TRY_LATER, str(error))
        else:
            self._writer = self.tasks.spawn(self._write_all(self._session))
            self._kernels.store_idle_limit(self._kernel)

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
                elif envelope := await session.client.receive():
                    session.replay.add(
                        envelope if self._kernels.trusts_output else session.sanitizer.sanitize(envelope)
                    )
                else:
                    self._close(CLOSE_NORMAL, session.client.end_reason or "")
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
        # Without the subprotocol, only a browser or a sender of binary frames is surely not Jupyter's gateway client.
        if not (self._protocol.has_seen_binary or self.request.headers.get("User-Agent", "").startswith("Mozilla/")):
            return self._adapter.frames(envelope), False
        if envelope.buffers:
            return [framing.encode_binary(envelope)], True
        return [framing.encode_text(envelope)], False
