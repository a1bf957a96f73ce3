"""A channel to a kernel on a gateway. It holds the sandbox's lease, and connects again when its WebSocket drops."""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from typing import Self

from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.iostream import StreamClosedError
from tornado.websocket import WebSocketClientConnection, WebSocketError, websocket_connect

from firecell._errors import FirecellError, GatewayUnreachable, SandboxFailed, SandboxNotFound, Unauthorized
from firecell._messaging import framing
from firecell._messaging.envelopes import MAX_MESSAGE_BYTES, Envelope, notice_content
from firecell._models.sandboxes import SandboxUpdate, longest_ttl
from firecell._provisioner.messages import iopub_message
from firecell._provisioner.request_tracker import RequestTracker
from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.remote.tls import chosen_ca_file, client_context
from firecell._util.tasks import TaskScope

# The daemon destroys its sandboxes itself. The lease is for when its whole machine is gone.
LEASE_S = 3600.0

_RENEWAL_S = 60.0
_PING_S = 30.0
_CONNECT_S = 10.0
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 5.0
_NOTICE_AFTER_S = 1.0
_FAILURES = (OSError, HTTPClientError, StreamClosedError, WebSocketError)


class GatewayChannel:
    def __init__(self, driver: SandboxDriver, url: str, token: str, ca_file: str | None) -> None:
        self.end_reason: str | None = None
        self._driver = driver
        self._url = url
        self._token = token
        self._ca_file = chosen_ca_file(ca_file)
        self._tracker = RequestTracker()
        self._socket: WebSocketClientConnection | None = None
        self._dropped_at = 0.0
        self._noticed_cell: bytes | None = None
        self._received: deque[Envelope] = deque()
        self._has_outgoing = asyncio.Event()
        self._has_written = asyncio.Event()
        self._tasks = TaskScope("a channel to a gateway", self._on_failure)

    @classmethod
    async def open(cls, driver: SandboxDriver, gateway_url: str, token: str, ca_file: str | None) -> Self:
        kernel_url = f"ws{gateway_url.removeprefix('http').rstrip('/')}/api/kernels/{(await driver.info()).kernel_id}"
        channel = cls(driver, f"{kernel_url}/channels?session_id={uuid.uuid4().hex}", token, ca_file)
        try:
            channel._socket = await channel._connect()
        except _FAILURES as error:
            raise GatewayUnreachable(f"the gateway at {gateway_url} gave no WebSocket: {error}") from None
        channel._tasks.spawn(channel._write_all())
        channel._tasks.spawn(channel._renew_lease())
        return channel

    async def send(self, envelope: Envelope) -> None:
        while not (self.end_reason or envelope.channel != "shell" or self._tracker.has_room):
            self._has_written.clear()
            await self._has_written.wait()
        if self.end_reason:
            raise SandboxFailed(self.end_reason)
        self._tracker.add(envelope)
        self._has_outgoing.set()

    async def receive(self) -> Envelope | None:
        while not (self._received or self.end_reason):
            if (socket := self._socket) is None:
                await self._try_to_reconnect()
            elif (frame := await socket.read_message()) is None:
                socket.close()
                self._socket, self._dropped_at = None, time.monotonic()
            elif isinstance(frame, bytes):
                self._received.extend(self._tracker.receive(framing.decode_v1(frame)))
            self._has_outgoing.set()
        return self._received.popleft() if self._received else None

    def close(self) -> None:
        self.end_reason = self.end_reason or "the client has detached"
        self._has_written.set()
        self._tasks.cancel()
        if self._socket:
            self._socket.close()
        self._socket = None

    def _on_failure(self, error: BaseException) -> None:
        self.end_reason = self.end_reason or f"the channel to the gateway failed: {error!r}"
        self.close()

    async def _connect(self) -> WebSocketClientConnection:
        request = HTTPRequest(
            self._url,
            headers={"Authorization": f"Bearer {self._token}"},
            connect_timeout=_CONNECT_S,
            request_timeout=2 * _CONNECT_S,
            # The same authorities as for the gateway's other routes.
            ssl_options=client_context(self._ca_file) if self._url.startswith("wss") else None,
        )
        socket = await websocket_connect(
            request, ping_interval=_PING_S, max_message_size=2 * MAX_MESSAGE_BYTES, subprotocols=[framing.V1]
        )
        if socket.selected_subprotocol != framing.V1:
            socket.close()
            raise WebSocketError(f"it, or a proxy before it, did not agree to the subprotocol {framing.V1}")
        if socket.protocol:
            socket.protocol.set_nodelay(True)
        return socket

    async def _try_to_reconnect(self) -> None:
        away_s = time.monotonic() - self._dropped_at
        await asyncio.sleep(min(max(away_s, _FIRST_RETRY_S), _LAST_RETRY_S))
        try:
            # It says why, if the sandbox has ended.
            await self._driver.info()
            self._socket = await self._connect()
            self._tracker.reconnected()
        except (SandboxNotFound, Unauthorized) as error:
            self.end_reason = str(error)
        except (FirecellError, *_FAILURES) as error:
            cell = self._tracker.oldest_cell()
            if away_s > LEASE_S:
                self.end_reason = f"the gateway stayed out of reach: {error}"
            elif away_s > _NOTICE_AFTER_S and cell and cell != self._noticed_cell:
                self._noticed_cell = cell
                self._received.append(
                    iopub_message(cell, "stream", notice_content(f"still trying to reach the kernel: {error}"))
                )

    async def _write_all(self) -> None:
        while True:
            await self._has_outgoing.wait()
            self._has_outgoing.clear()
            while self._socket and (envelope := self._tracker.next_to_send()):
                # The reader notices a drop too, and mends it.
                with contextlib.suppress(*_FAILURES):
                    await self._socket.write_message(framing.encode_v1(envelope), binary=True)
            self._has_written.set()

    async def _renew_lease(self) -> None:
        lease_s = LEASE_S
        while True:
            # httpx leaves the socket open if a request is cancelled in its TLS handshake.
            lease_s = await asyncio.shield(self._renew_once(lease_s))
            await asyncio.sleep(min(_RENEWAL_S, lease_s / 4))

    async def _renew_once(self, lease_s: float) -> float:
        with contextlib.suppress(FirecellError):
            lease_s = longest_ttl(await self._driver.info(), LEASE_S)
            if not self.end_reason:
                await self._driver.update(SandboxUpdate(ttl=lease_s))
        return lease_s
