"""Tell the kernel's own descriptors from those of the user's code."""

import asyncio
import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from firecell_guest._kernel.streams import DescriptorStream
from firecell_guest._system import procfs

# Each descriptor's inode, by its number. A cell may close one of ours and reuse the number.
Inodes = dict[int, int]

_ADDRESS_BYTES = 128
_getsockname = ctypes.CDLL(None).getsockname
_made: Inodes = {}


@contextlib.contextmanager
def noting_new() -> Iterator[None]:
    """Take the descriptors that the block opens for the kernel's own. libzmq names only some of its own."""
    before = _present()
    yield
    _made.update(_present().items() - before.items())


def note(number: int) -> None:
    _made[number] = os.fstat(number).st_ino


def close(number: int) -> None:
    _made.pop(number, None)
    os.close(number)


def find(app: Any) -> tuple[Inodes, set[int]]:
    """Return those that serve the kernel's threads, and those of its standard streams and main loop."""
    present, pipes = _present(), {stream.pipe_inode for stream in DescriptorStream.by_name.values()}
    lasting = {0, *(part.fileno() for part in parts_of(asyncio.get_running_loop()))}
    lasting |= {number for number, inode in present.items() if inode in pipes}
    # Subshells come and go.
    named = {one.fileno() for one in list(app.context._sockets) if not one.closed}
    named |= {part.fileno() for thread in kernel_threads(app) for part in parts_of(thread.io_loop.asyncio_loop)}
    return {
        number: inode
        for number, inode in present.items()
        if number not in lasting and (number in named or _made.get(number) == inode or _is_bound_to(app.ip, number))
    }, lasting


def close_remaining(of_threads: Inodes) -> None:
    """Close those that no object has closed, in a fork that has left the kernel's threads behind."""
    for number, _ in of_threads.items() & _present().items():
        os.close(number)
    _made.clear()


def kernel_threads(app: Any) -> list[Any]:
    subshells = list(app.shell_channel_thread.manager._cache.values())
    return [app.iopub_thread, app.control_thread, app.shell_channel_thread, *subshells]


def parts_of(loop: Any) -> tuple[Any, ...]:
    return loop._selector, loop._ssock, loop._csock


def _present() -> Inodes:
    found = {}
    for number in procfs.pids("/proc/self/fd"):
        try:
            found[number] = os.fstat(number).st_ino
        except OSError:
            continue
    return found


def _is_bound_to(address: str, number: int) -> bool:
    """Tell whether ZeroMQ has accepted this connection. Wrapping it in a Python socket could make it non-blocking."""
    name, size = ctypes.create_string_buffer(_ADDRESS_BYTES), ctypes.c_uint(_ADDRESS_BYTES)
    return _getsockname(number, name, ctypes.byref(size)) == 0 and address[1:].encode() in name.raw
