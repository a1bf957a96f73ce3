"""A frozen copy of a Python kernel, as the agent holds it."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable

from firecell_guest._agent.kernels.spawn import KernelProcess, ipc_endpoints, new_address, new_key
from firecell_guest._undo.freezing import MAX_PACKET_BYTES

_EXIT_S = 1.0


class FrozenKernel:
    """The copy lives for as long as its connection is open. `pid` is the one that it had as the kernel's child."""

    def __init__(self, control: socket.socket, pid: int, has_threads: bool) -> None:
        self.pid, self.has_threads = pid, has_threads
        self.on_end: Callable[[], None] = lambda: None
        self._control, self._is_closed = control, asyncio.Event()
        # It never writes, so this is readable only at its end.
        asyncio.get_running_loop().add_reader(control, self._on_readable)

    @property
    def is_alive(self) -> bool:
        try:
            self._control.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        if not self._is_closed.is_set():
            self._is_closed.set()
            asyncio.get_running_loop().remove_reader(self._control)
            self._control.close()

    async def end(self) -> None:
        """Have it exit, and wait until its memory is free. One that code has stopped is not waited for."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            await asyncio.wait_for(self._is_closed.wait(), _EXIT_S)
        self.close()

    def _on_readable(self) -> None:
        self.close()
        self.on_end()

    async def revive(self, stays: bool) -> tuple[KernelProcess, list[str]]:
        """Make it a kernel, and return what it could not bring back. If it `stays`, a fork of it is still frozen."""
        address, key = new_address(), new_key()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                order = json.dumps({"address": address, "key": key.decode(), "stays": stays}).encode()
                socket.send_fds(self._control, [order], [theirs.fileno()])
            ours.setblocking(False)
            if not (packet := await asyncio.get_running_loop().sock_recv(ours, MAX_PACKET_BYTES)):
                raise ProcessLookupError("the copy ended as it was revived")
            report = json.loads(packet)
            # This raises if it has ended and been reaped already, of which nothing else would tell.
            os.kill(report["pid"], 0)
            self.pid = report["child"] or 0
            # It hangs up next, which says that its sockets are bound.
            process = KernelProcess(report["pid"], ipc_endpoints(address), key, ours.detach(), is_revived=True)
        return process, report["losses"]
