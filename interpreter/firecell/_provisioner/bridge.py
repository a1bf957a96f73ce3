"""Join one sandbox's kernel to ZeroMQ clients, across restarts."""

import asyncio
import contextlib
import uuid
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from firecell._agent.streams import decode
from firecell._errors import FirecellError, InvalidRequest, SandboxFailed
from firecell._jupyter.sanitize.messages import OutputSanitizer
from firecell._messaging.envelopes import ClientRequest, Envelope, Header, notice, read_request
from firecell._provisioner.cell_queue import CellQueue
from firecell._provisioner.control import ControlEvent, Ended, Note
from firecell._provisioner.iopub import IOPubPublisher
from firecell._provisioner.magics import MAGIC_PLACEMENT_HINT, UNKNOWN_MAGIC
from firecell._provisioner.messages import (
    RecentSet,
    RequestKey,
    error_content,
    iopub_message,
    reply_message,
    request_message,
)
from firecell._provisioner.notebook_folder import NotebookFolder
from firecell._provisioner.sandboxes import KernelSandbox
from firecell._provisioner.settings import KernelspecSettings
from firecell._provisioner.sockets import ConnectionInfo, KernelSockets
from firecell._sdk.drivers import destroy
from firecell._util.tasks import TaskScope
from firecell_guest._wire import WireError

_MAX_ROUTES = 16_384
_REMEMBERED_CLIENTS = 1024
_DRAIN_S = 0.5
_RESTART_S = 60.0
_DESTROY_S = 8.0
# Another, `edit_magic`, has a console open a file of this machine that the kernel names.
_SAFE_PAYLOADS = ("page", "set_next_input", "ask_exit")


class _Fields(Struct):
    restart: bool = False
    execution_state: str = ""
    source: str = ""


class KernelBridge:
    """One sandbox's kernel, served at the ZeroMQ sockets of a connection file."""

    _sockets: KernelSockets
    _publisher: IOPubPublisher

    def __init__(self, sandbox: KernelSandbox, notebook_folder: Path, settings: KernelspecSettings) -> None:
        self._driver, self._channel = sandbox
        folder = NotebookFolder(notebook_folder, settings.offers, self._driver)
        self._cells = CellQueue(folder, self._send, self._deliver)
        # Also behind a gateway, whose owner may trust what this user does not.
        self._sanitizer = None if settings.trust_output else OutputSanitizer()
        self._session = uuid.uuid4().hex
        self._report: Callable[[ControlEvent], None] = lambda _: None
        # The way back to whoever sent a request.
        self._routes: OrderedDict[RequestKey, list[bytes]] = OrderedDict()
        self._clients = RecentSet(_REMEMBERED_CLIENTS)
        self._tasks = TaskScope("a kernel's bridge", self._on_failure)
        self._listeners: list[asyncio.Task[None]] = []
        self._restarted: asyncio.Event | None = None
        self._has_ended = False

    @property
    def awaits_launch(self) -> bool:
        """Whether a client has begun a restart."""
        return self._restarted is not None and not self._has_ended

    async def listen(self, connection_info: ConnectionInfo, report: Callable[[ControlEvent], None]) -> None:
        self._report = report
        if self._listeners and self._sockets.connection_info == connection_info:
            self._sockets.link_files()
            return
        is_first = not self._listeners
        self._stop_listening()
        self._sockets = KernelSockets(connection_info)
        self._publisher = IOPubPublisher(self._sockets)
        loops = (self._sockets.echo_heartbeats(), self._publisher.watch_subscriptions(), self._publisher.send_all())
        self._listeners = [*map(self._tasks.spawn, (*loops, *map(self._read_clients, ("shell", "control", "stdin"))))]
        if is_first:
            self._tasks.spawn(self._read_kernel())
            self._tasks.spawn(self._cells.run_all())

    def interrupt(self) -> None:
        self._cells.interrupt()
        self._tasks.spawn(self._send(request_message(self._session, "control", "interrupt_request", {})))

    async def finish_restart(self) -> bool:
        """Replace the kernel, unless a client's request is doing so. Return False if the sandbox is of no more use."""
        if self._has_ended or not self._listeners:
            return False
        if self._restarted is None:
            self._tasks.spawn(
                self._restart(request_message(self._session, "control", "shutdown_request", {"restart": True}))
            )
        self._restarted = self._restarted or asyncio.Event()
        self._report = lambda _: None
        try:
            await asyncio.wait_for(self._restarted.wait(), _RESTART_S)
        except TimeoutError:
            return False
        self._restarted = None
        return not self._has_ended

    async def close(self) -> None:
        self._has_ended = True
        self._stop_listening()
        self._channel.close()
        await self._tasks.close()
        try:
            await asyncio.wait_for(destroy(self._driver), _DESTROY_S)
        except (FirecellError, TimeoutError) as error:
            self._report(Note(f"sandbox {self._driver.id} is left to expire: {str(error) or 'no answer'}"))

    def _on_failure(self, error: BaseException) -> None:
        """End the kernel, which would only hang without one of its loops."""
        self._end(Ended(FirecellError.code, f"the kernel's bridge failed: {error!r}"))

    def _stop_listening(self) -> None:
        if self._listeners:
            for listener in self._listeners:
                listener.cancel()
            self._sockets.close()
        self._listeners = []

    def _end(self, ended: Ended) -> None:
        async def end() -> None:
            await self._publisher.drain(_DRAIN_S)
            await self.close()
            self._report(ended)
            if self._restarted:
                self._restarted.set()

        if not self._has_ended:
            self._has_ended = True
            self._tasks.spawn(end())

    async def _read_clients(self, channel: str) -> None:
        while True:
            route, envelope = await self._sockets.receive(channel)
            with contextlib.suppress(InvalidRequest, WireError):
                await self._handle_request(route, envelope)
            await asyncio.sleep(0)

    async def _handle_request(self, route: list[bytes], envelope: Envelope) -> None:
        request = read_request(envelope, "")
        if request.type.endswith("_request"):
            self._routes[RequestKey.of(request.header)] = route
            if len(self._routes) > _MAX_ROUTES:
                self._routes.popitem(last=False)
        if request.type == "execute_request" and self._clients.add(tuple(route)):
            await self._publisher.wait_for_subscriber()
        if request.refusal:
            error = error_content("Refused", f"firecell refused this message: {request.refusal}")
            await self._answer(request, "error", error, {"status": "error", **error})
        elif request.type == "execute_request":
            await self._cells.submit(envelope, request)
        elif request.type != "shutdown_request":
            if request.type == "interrupt_request":
                self._cells.interrupt()
            await self._send(envelope)
        elif decode(envelope.content, _Fields).restart:
            await self._restart(envelope)
        else:
            content: dict[str, object] = {"status": "ok", "restart": False}
            await self._answer(request, "shutdown_reply", content, content)
            self._end(Ended())

    async def _restart(self, request: Envelope) -> None:
        self._restarted = self._restarted or asyncio.Event()
        self._cells.abort_all()
        await self._send(request)

    async def _answer(self, request: ClientRequest, kind: str, announced: object, content: dict[str, object]) -> None:
        self._publisher.publish(iopub_message(request.parent, "status", {"execution_state": "busy"}))
        self._publisher.publish(iopub_message(request.parent, kind, announced))
        await self._deliver(reply_message(request.envelope.channel, request.type, request.parent, content))
        self._publisher.publish(iopub_message(request.parent, "status", {"execution_state": "idle"}))

    async def _send(self, envelope: Envelope) -> None:
        # The reader reports the end.
        with contextlib.suppress(SandboxFailed):
            await self._channel.send(envelope)

    async def _read_kernel(self) -> None:
        while envelope := await self._channel.receive():
            with contextlib.suppress(WireError):
                await self._handle_kernel_message(envelope)
            await asyncio.sleep(0)
        self._end(Ended(SandboxFailed.code, self._channel.end_reason or "the sandbox ended"))

    async def _handle_kernel_message(self, envelope: Envelope) -> None:
        # JupyterLab would let go of the kernel for good, when its manager is about to start another.
        if envelope.type == "status" and decode(envelope.content, _Fields).execution_state == "dead":
            return
        if envelope.type == "execute_reply":
            envelope = envelope._replace(content=_with_safe_payloads(envelope.content))
        if self._sanitizer:
            envelope = self._sanitizer.sanitize(envelope)
        if not self._cells.intercept(envelope):
            await self._deliver(envelope)
        if envelope.type in ("stream", "error") and UNKNOWN_MAGIC.search(envelope.content):
            self._publisher.publish(notice(envelope, MAGIC_PLACEMENT_HINT))
        if envelope.type == "shutdown_reply" and self._restarted and not self._restarted.is_set():
            self._restarted.set()
            self._report(Ended())

    async def _deliver(self, envelope: Envelope) -> None:
        if envelope.channel == "iopub":
            self._publisher.publish(envelope)
            return
        key = RequestKey.of(decode(envelope.parent_header, Header))
        if envelope.channel != "stdin":
            # One reply to a request, however many a guest sends.
            if route := self._routes.pop(key, None):
                await self._sockets.try_to_send(route, envelope)
        elif not (key in self._routes and await self._sockets.prompt(self._routes[key], envelope)):
            # Nobody can answer, and the kernel would wait for ever.
            await self._send(request_message(self._session, "stdin", "input_reply", {"value": "\x04"}))


def _with_safe_payloads(content: bytes) -> bytes:
    fields: dict[str, Any] = decode(content, dict[str, Raw])
    if "payload" in fields:
        payloads, fields["payload"] = fields["payload"], []
        with contextlib.suppress(WireError):
            listed = decode(payloads, list[Raw])
            fields["payload"] = [one for one in listed if decode(one, _Fields).source in _SAFE_PAYLOADS]
    return msgspec.json.encode(fields)
