"""The daemon that holds one client's sandboxes, so that they share a warm template and outlive a kernel's restart."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec

from firecell._errors import FirecellError, InvalidRequest
from firecell._provisioner.bridge import KernelBridge
from firecell._provisioner.control import PROTOCOL, ControlEvent, ControlRequest, Failed, Ready, Start, encode
from firecell._provisioner.sandboxes import open_sandbox
from firecell._provisioner.settings import read_settings, read_token
from firecell._provisioner.sockets import read_connection_file
from firecell._sdk.loop import background_loop
from firecell._util.tasks import TaskScope

# How long a sandbox waits for the second half of a restart.
_RESTART_S = 30.0
_IDLE_S = 60.0
_POLL_S = 0.2


class KernelDaemon:
    def __init__(self, client_pid: int) -> None:
        self.must_stop = False
        self._client_pid = client_pid
        self._connections = TaskScope("a connection to the kernel daemon")
        # By connection file, which is all that the two launches of a restart have in common.
        self._restarting: dict[bytes, asyncio.Future[asyncio.Future[KernelBridge]]] = {}

    async def serve(self, listener: socket.socket) -> None:
        address = Path(listener.getsockname())
        server = await asyncio.start_unix_server(self._accept, sock=listener)
        last_needed = time.monotonic()
        while not self.must_stop and _exists(self._client_pid) and time.monotonic() - last_needed < _IDLE_S:
            await asyncio.sleep(_POLL_S)
            last_needed = time.monotonic() if self._connections else last_needed
        _remove_socket(address)
        server.close()
        await self._connections.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.spawn(self._serve_connection(reader, writer))

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def report(event: ControlEvent) -> None:
            if not writer.is_closing():
                writer.write(encode(event))

        bridge: KernelBridge | None = None
        connection_file = b""
        try:
            while line := await _next_line(reader):
                request = msgspec.json.decode(line, type=ControlRequest)
                if not isinstance(request, Start):
                    if bridge:
                        bridge.interrupt()
                    continue
                connection_file = request.connection_file
                try:
                    bridge = bridge or await self._claim_restarting_bridge(connection_file)
                    if bridge and not await bridge.finish_restart():
                        await bridge.close()
                        bridge = None
                    connection_info = read_connection_file(_path(connection_file), _path(request.notebook_folder))
                    bridge = bridge or await _new_bridge(request)
                    await bridge.listen(connection_info, report)
                    report(Ready())
                except FirecellError as error:
                    report(Failed(error.code, str(error)))
            if bridge and bridge.awaits_launch:
                writer.close()
                if successor := await self._wait_for_successor(connection_file):
                    successor.set_result(bridge)
                    bridge = None
        finally:
            if bridge:
                await _despite_cancellation(asyncio.create_task(bridge.close()))
            writer.close()

    async def _wait_for_successor(self, connection_file: bytes) -> asyncio.Future[KernelBridge] | None:
        claim = self._restarting[connection_file] = asyncio.get_running_loop().create_future()
        await asyncio.wait([claim], timeout=_RESTART_S)
        self._restarting.pop(connection_file, None)
        return claim.result() if claim.done() else None

    async def _claim_restarting_bridge(self, connection_file: bytes) -> KernelBridge | None:
        if (claim := self._restarting.pop(connection_file, None)) is None:
            return None
        claim.set_result(handed_over := asyncio.get_running_loop().create_future())
        bridge: KernelBridge = await handed_over
        return bridge


async def _new_bridge(request: Start) -> KernelBridge:
    if request.protocol != PROTOCOL:
        raise InvalidRequest("Jupyter has another version of firecell; install the kernel with --no-provisioner")
    settings = read_settings(spec_folder := _path(request.spec_folder))
    sandbox = await open_sandbox(settings, read_token(spec_folder) if settings.url else None)
    return KernelBridge(sandbox, _path(request.notebook_folder), settings)


def _remove_socket(address: Path) -> None:
    with contextlib.suppress(OSError):
        if not address.with_suffix(".log").stat().st_size:
            address.with_suffix(".log").unlink()
    address.unlink(missing_ok=True)


async def _next_line(reader: asyncio.StreamReader) -> bytes:
    with contextlib.suppress(ConnectionError):
        return await reader.readline()
    return b""


async def _despite_cancellation(task: asyncio.Task[None]) -> None:
    try:
        await asyncio.shield(task)
    finally:
        await task


def _path(name: bytes) -> Path:
    return Path(os.fsdecode(name))


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def main() -> None:
    """Run the daemon. Its stdin is a listening socket, and its argument is the client's pid."""
    # Some clients end a kernel with all its descendants, and this process holds their other kernels too.
    if os.fork():
        os._exit(0)
    daemon = KernelDaemon(int(sys.argv[1]))
    signal.signal(signal.SIGTERM, lambda *_: setattr(daemon, "must_stop", True))
    background_loop().wait(daemon.serve(socket.socket(fileno=sys.stdin.fileno())))
