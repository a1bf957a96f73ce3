"""The agent's part in a snapshot. It hands the host's stream to the kernel, and packs the files while nothing runs."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import AsyncIterator

from firecell_guest._agent import process_trees
from firecell_guest._agent.services import Request
from firecell_guest._agent.tasks import first_readable
from firecell_guest._carry.packing import Packer
from firecell_guest._carry.sending import HOST_TIMEOUT_S, ChunkSender, describe_error, send_report
from firecell_guest._system import procfs
from firecell_guest._wire import FrameStream
from firecell_guest._wire.chunks import HEADER, ChunkKind, enlarge_send_buffer

_RELEASING_S = 0.01


async def save(stream: FrameStream, request: Request) -> None:
    """Have the kernel send its variables, and then send the files. Without an `address` for the kernel, only files go.

    A context other than the first sends its variables alone, and the files go with the first kernel's.
    """
    with stream.detach() as host, contextlib.suppress(OSError):
        host.settimeout(HOST_TIMEOUT_S)
        enlarge_send_buffer(host)
        if request["address"] is None:
            _send_files_alone(host, request)
            return
        async with _hand_to_kernel(host, request["address"]) as kernel:
            # Noted before the kernel begins, since it may stop itself to keep its threads still.
            already_stopped = process_trees.stopped_pids()
            kernel.sendall(b".")
            try:
                if await first_readable(kernel, host) is kernel and kernel.recv(1) and request.get("has_files", True):
                    process_trees.stop_all()
                    _send_files(host, is_whole=True)
            finally:
                process_trees.continue_all_but(already_stopped)
                await _release(kernel, already_stopped)


async def _release(kernel: socket.socket, already_stopped: set[int]) -> None:
    """Let the kernel go on, until it has hung up. After an early failure, it may not even have stopped itself yet."""
    deadline = time.monotonic() + HOST_TIMEOUT_S
    with contextlib.suppress(ConnectionError):
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                kernel.send(b".", socket.MSG_DONTWAIT)
            process_trees.continue_all_but(already_stopped)
            await asyncio.sleep(_RELEASING_S)


async def load(stream: FrameStream, request: Request) -> None:
    """Hand the stream to the kernel, which restores both files and variables."""
    with stream.detach() as host, contextlib.suppress(OSError):
        host.settimeout(HOST_TIMEOUT_S)
        async with _hand_to_kernel(host, request["address"]) as kernel:
            kernel.sendall(b".")


@contextlib.asynccontextmanager
async def _hand_to_kernel(host: socket.socket, address: str) -> AsyncIterator[socket.socket]:
    """Wait for the kernel to connect, and pass it the host's stream. It begins once it is sent one more byte."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen()
        host.sendall(HEADER.pack(ChunkKind.READY, 0))
        # The host sends nothing while it waits, so its socket is readable only once it hangs up.
        if await first_readable(listener, host) is host:
            raise ConnectionResetError("the host has given up")
        kernel, _ = listener.accept()
    with kernel:
        socket.send_fds(kernel, [b"."], [host.fileno()])
        yield kernel


def _send_files_alone(host: socket.socket, request: Request) -> None:
    """Send the home while processes run on, or with `is_whole` every folder while they are stopped."""
    if request.get("ends_processes"):
        process_trees.stop_all()
        procfs.send_signal(-1, signal.SIGKILL)
    if not request.get("is_whole"):
        _send_files(host, is_whole=False, is_lenient=True)
        return
    with process_trees.stopped():
        _send_files(host, is_whole=True, is_lenient=request.get("is_lenient", False))


def _send_files(host: socket.socket, is_whole: bool, is_lenient: bool = False) -> None:
    """Send the archives. This blocks the agent, which must not write any file meanwhile either."""
    home, rest = ChunkSender(host, ChunkKind.HOME), ChunkSender(host, ChunkKind.REST)
    try:
        Packer(home, is_lenient, may_unlock=is_whole).pack_home()
        if is_whole:
            Packer(rest, is_lenient, may_unlock=True).pack_rest()
    except OSError as error:
        send_report(host, error=f"a file cannot be carried: {describe_error(error)}")
    else:
        send_report(host)
    # Until the host has read them, the pages that `sendfile` lent are still the files' own.
    host.recv(1)
