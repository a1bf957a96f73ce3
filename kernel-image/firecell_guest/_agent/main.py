"""The agent's entry point. It accepts the host's streams, and gives each to the service that it asks for."""

import asyncio
import contextlib
import json
import os
import selectors
import signal
import socket

from firecell_guest._agent import snapshots
from firecell_guest._agent.contexts import Contexts
from firecell_guest._agent.files.service import FileService
from firecell_guest._agent.kernels.spawn import KernelProcess, spawn_kernel
from firecell_guest._agent.limits import ProcessLimits, serve_usage
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._agent.network.ingress import IngressService
from firecell_guest._agent.root import grant_root
from firecell_guest._agent.services import Request, Service, refuse
from firecell_guest._system import user
from firecell_guest._wire import CHUNK_BYTES, VERSION, FrameStream, Kind, WireError


def run_agent(
    listener: socket.socket, limits: ProcessLimits, machine: VirtualMachine | None = None, **services: Service
) -> None:
    """Serve the host on a listening socket until the sandbox is killed. `services` are the backend's own."""
    if os.getpid() != 1:
        raise RuntimeError("the agent signals every process that it can see, so it runs only as PID 1 of a sandbox")
    # Inside its namespace, PID 1 gets only the signals that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The kernel takes longest to start, so it goes first.
    kernel = spawn_kernel(limits, machine)
    selector = selectors.DefaultSelector()
    asyncio.SelectorEventLoop(selector).run_until_complete(
        _serve(listener, kernel, limits, machine, selector, services)
    )


async def _serve(
    listener: socket.socket,
    kernel: KernelProcess,
    limits: ProcessLimits,
    machine: VirtualMachine | None,
    selector: selectors.BaseSelector,
    services: dict[str, Service],
) -> None:
    files = FileService()
    # Each relay lists the services among its capabilities. Most are added below, since some are the relays' own.
    contexts = Contexts(kernel, files, machine, limits, services.keys())
    streams: set[FrameStream] = set()

    async def wake(stream: FrameStream, request: Request) -> None:
        has_kernel = await contexts.wake(request)
        if request.get("root") and not user.has_root:
            grant_root(services, files.services, contexts.confine)
        await stream.write_json(Kind.REPLY, {"value": has_kernel})

    async def hang_up(stream: FrameStream, request: object) -> None:
        """Close every stream, this one last, for a backend that cannot save a machine that has one."""
        for other in streams - {stream}:
            other.close()
        await stream.write_json(Kind.REPLY, {})
        stream.finish()
        # In gVisor's epoll, an entry keeps links to those that it was last ready with, and so to closed streams.
        for key in list(selector.get_map().values()):
            selector.unregister(key.fileobj)
            selector.register(key.fileobj, key.events, key.data)

    services |= {
        "ping": _answer_ping,
        "hang_up": hang_up,
        "wake": wake,
        "relay": contexts.serve_first,
        "context": contexts.serve_context,
        "check_context": contexts.check_context,
        "connection": contexts.egress.serve,
        "port": IngressService(contexts.egress.listens_on).serve,
        "save": snapshots.save,
        "load": snapshots.load,
        "usage": serve_usage,
        **files.services,
        **contexts.commands.services,
        # A virtual machine is saved whole.
        **({} if machine else contexts.undo.services),
    }

    async def serve_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        streams.add(stream := FrameStream(reader, writer))
        try:
            with contextlib.suppress(ConnectionError, WireError):
                # The host hangs up first. Two seconds after a guest does, Firecracker drops what is still unread.
                while True:
                    request = json.loads((await stream.read(Kind.OPEN)).parts[0])
                    if request["version"] == VERSION:
                        await services[request["service"]](stream, request)
                    else:
                        await refuse(stream, "EPROTO", f"the agent speaks version {VERSION} of the protocol")
        finally:
            stream.finish()
            streams.remove(stream)

    server = await asyncio.start_server(serve_stream, sock=listener, backlog=1024, limit=CHUNK_BYTES)
    await server.serve_forever()


async def _answer_ping(stream: FrameStream, request: object) -> None:
    """Answer True, which says that the connection can serve another request."""
    await stream.write_json(Kind.REPLY, {"value": True})
