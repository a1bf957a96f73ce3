"""Connections to the ports of one sandbox. All ingress passes through here."""

import contextlib
from collections.abc import AsyncIterator

from firecell._agent.client import AgentRefused, unreachable
from firecell._agent.protocol import ConnectPort
from firecell._audit.auditor import Auditor
from firecell._config import Config
from firecell._errors import CapacityExceeded, Forbidden, PortUnreachable
from firecell._http.streams import ByteStream, CountingStream, GuestStream
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.port_audit import PortAudit
from firecell_guest._wire import WireError
from firecell_guest._wire.network import PROXY_PORT


class PortConnector:
    def __init__(self, lifecycle: Lifecycle, auditor: Auditor, config: Config) -> None:
        self._lifecycle = lifecycle
        self._config = config
        self._audit = PortAudit(auditor)
        self._in_use = 0

    def check_open(self, port: int) -> None:
        if not self._config.ports.enabled:
            raise Forbidden("the operator has turned off `ports.enabled`")
        if self._config.hooks.refuses("ports"):
            raise Forbidden(
                'hooks cannot inspect what a port is sent, and the operator\'s `hooks.allow_uninspected` lacks "ports"'
            )
        if port == PROXY_PORT:
            raise _leads_out(port)

    @contextlib.asynccontextmanager
    async def connection(self, port: int, request_line: str) -> AsyncIterator[ByteStream]:
        """Connect to a port. This wakes a paused sandbox and puts off an idle pause, but no snapshot waits for it."""
        self.check_open(port)
        if self._in_use >= (limit := self._config.ports.connections_per_sandbox):
            raise CapacityExceeded(f"this sandbox's ports have their {limit} connections open; close some")
        self._in_use += 1
        barrier = self._lifecycle.locks.barrier
        try:
            with self._audit.recording(port, request_line) as count, barrier.in_use():
                stream = await self._dial(port)
                barrier.on_closed.add(stream.close)
                try:
                    yield CountingStream(stream, count)
                finally:
                    barrier.on_closed.discard(stream.close)
                    stream.close()
        finally:
            self._in_use -= 1

    async def _dial(self, port: int) -> GuestStream:
        async with self._lifecycle.awake() as instance:
            try:
                stream, _ = await instance.agent.open(ConnectPort(port))
            except (OSError, WireError) as error:
                raise unreachable(error) from None
            except AgentRefused as refusal:
                if refusal.code == "EPERM":
                    raise _leads_out(port) from None
                message = f"nothing in the sandbox accepts a connection on port {port} of its loopback"
                raise PortUnreachable(message) from None
            return GuestStream(stream)


def _leads_out(port: int) -> Forbidden:
    return Forbidden(f"port {port} is the sandbox's proxy or one of its forwards, and leads out of it")
