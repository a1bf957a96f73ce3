"""The agent's socket on gVisor: a datagram socket of the host, on which each new stream comes as a descriptor.

It is the sandbox's standard input, which is the one kind of host socket that a checkpoint can hold.
"""

import socket
from typing import Any


class DatagramListener(socket.socket):
    """A datagram socket that asyncio takes for a listening one."""

    @property
    def type(self) -> socket.SocketKind:
        return socket.SOCK_STREAM

    def listen(self, backlog: int = 0, /) -> None:
        """Do nothing, since the host's kernel holds the queue."""

    def accept(self) -> tuple[socket.socket, Any]:
        _, descriptors, _, _ = socket.recv_fds(self, 1, 1)
        if not descriptors:
            raise ConnectionAbortedError("a stream was lost on its way in")
        return socket.socket(fileno=descriptors[0]), ""
