"""The vsock socket that the agent listens on."""

import contextlib
import socket
from typing import Any

# Recent guest kernels, 6.12's later releases too, scatter a packet of about 32 KiB or more over several buffers.
# Firecracker before 1.14 sends part of such a packet twice when the host reads slowly.
_MAX_PACKET_BYTES = 31 * 2**10


def bind_agent_socket(port: int) -> socket.socket:
    listener = _VsockListener(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, port))
    return listener


class _VsockListener(socket.socket):
    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        return _SmallPackets(fileno=connection.detach()), address


class _SmallPackets(socket.socket):
    """A connection that sends small packets only, by the two calls with which asyncio writes."""

    def send(self, data: Any, flags: int = 0, /) -> int:
        with memoryview(data) as view:
            sent = super().send(view[:_MAX_PACKET_BYTES], flags)
            # An error that lasts is raised by the next call.
            with contextlib.suppress(OSError):
                while sent < len(view):
                    sent += super().send(view[sent : sent + _MAX_PACKET_BYTES], flags)
        return sent

    def sendmsg(self, buffers: Any, *_: Any) -> int:
        return self.send(next(iter(buffers)))
