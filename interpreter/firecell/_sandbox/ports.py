"""Connections to the ports of one sandbox. Every way in passes through here."""

import contextlib
from collections.abc import AsyncIterator

from firecell._agent.streams import open_stream
from firecell._audit.auditor import Auditor
from firecell._config import Config
from firecell._errors import CapacityExceeded, Forbidden, PortUnreachable, SandboxFailed
from firecell._http.streams import ByteStream, CountingStream, GuestStream
from firecell._sandbox.lifecycle import Lifecycle
from firecell._sandbox.port_audit import PortAudit
from firecell_guest._wire import WireError
from firecell_guest._wire.network import PROXY_PORT


class PortConnector:
    def __init__(self, continuity: Lifecycle, overseer: Auditor, config: Config) -> None:
        self._continuity = continuity
        self._config = config
        self._visits = PortAudit(overseer)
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
        """It wakes a paused sandbox and puts off an idle pause, but no snapshot waits for it."""
        self.check_open(port)
        if self._in_use >= (most := self._config.ports.connections_per_sandbox):
            raise CapacityExceeded(f"this sandbox's ports have their {most} connections open; close some")
        self._in_use += 1
        gate = self._continuity.barrier
        try:
            with self._visits.recording(port, request_line) as count, gate.in_use():
                end = await self._dial(port)
                gate.on_closed.add(end.close)
                try:
                    yield CountingStream(end, count)
                finally:
                    gate.on_closed.discard(end.close)
                    end.close()
        finally:
            self._in_use -= 1

    async def _dial(self, port: int) -> GuestStream:
        async with self._continuity.awake() as machine:
            try:
                stream, reply = await open_stream(machine, "port", port=port)
            except ConnectionResetError:
                raise SandboxFailed(
                    "the sandbox hung up: it has ended, or was started by a firecell that could not reach ports"
                ) from None
            except (OSError, WireError) as error:
                raise SandboxFailed(f"the sandbox cannot be reached: {error!r}") from None
            if reply.error:
                stream.close()
                if reply.error.code == "EPERM":
                    raise _leads_out(port)
                raise PortUnreachable(f"nothing in the sandbox accepts a connection on port {port} of its loopback")
            return GuestStream(stream)


def _leads_out(port: int) -> Forbidden:
    return Forbidden(f"port {port} is the sandbox's proxy or one of its forwards, and leads out of it")
