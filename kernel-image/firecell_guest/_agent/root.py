"""Root, in a sandbox that was created with it. Until the host asks, the agent has no service or socket for it."""

import asyncio
import contextlib
import os
import socket
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NoReturn

from firecell_guest._agent import process_trees
from firecell_guest._agent.services import Request, Service
from firecell_guest._system import root_setup, user
from firecell_guest._system.sudo_protocol import ADDRESS
from firecell_guest._wire import AS_ROOT, FrameStream

# Called in a fork, with the one descriptor that it must keep and whether it is to be root.
Confine = Callable[[int, bool], None]

# Root may have stopped the fork.
_CLOSING_S = 5.0


def grant_root(services: dict[str, Service], file_services: dict[str, Service], confine: Confine) -> None:
    """Set up `sudo`, and add the services for root's commands and files."""
    user.keep_reach_over_all()
    with user.as_root():
        root_setup.prepare_system()
    services |= {name + AS_ROOT: _as_root(service) for name, service in file_services.items()}
    services["start_command" + AS_ROOT] = services["start_command"]
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(ADDRESS)
    listener.listen(1024)
    asyncio.get_running_loop().add_reader(listener, _start_monitor, listener, confine)


def _as_root(service: Service) -> Service:
    async def serve(stream: FrameStream, request: Request) -> None:
        await _stepping_as_root(service(stream, request))

    return serve


@types.coroutine
def _stepping_as_root(work: Awaitable[None]) -> Generator[Any, None, None]:
    """Do each step of `work` as root. Between them, the agent's other tasks run as the user."""
    steps, thrown = work.__await__(), None
    while True:
        with user.as_root():
            try:
                awaited = steps.throw(thrown) if thrown else steps.send(None)
            except StopIteration:
                return
        try:
            thrown = None
            yield awaited
        except BaseException as error:
            thrown = error


def _start_monitor(listener: socket.socket, confine: Confine) -> None:
    """Start a monitor for a client of `sudo`. If there is no room for one, the client is hung up on."""
    with contextlib.suppress(OSError, ValueError):
        connection, address = listener.accept()
        with connection:
            caller = int(os.fsdecode(address).removeprefix(f"{ADDRESS}-"))
            process_trees.adopt(_fork_monitor(connection.fileno(), confine), caller)


def _fork_monitor(connection: int, confine: Confine) -> int:
    """Return only once the fork has closed the agent's descriptors. gVisor cannot save a guest that holds a stream."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if not (monitor := os.fork()):
                _become_monitor(connection, confine)
        ours.settimeout(_CLOSING_S)
        with contextlib.suppress(TimeoutError):
            ours.recv(1)
    return monitor


def _become_monitor(connection: int, confine: Confine) -> NoReturn:
    try:
        os.dup2(connection, 0)
        confine(connection, True)
        os.execv(sys.executable, root_setup.MONITOR_COMMAND)
    finally:
        os._exit(1)
