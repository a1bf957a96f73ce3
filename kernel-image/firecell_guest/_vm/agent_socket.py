"""The vsock socket that the agent listens on."""

import contextlib
import os
import socket
from typing import Any

# Recent guest kernels, 6.12's later releases too, scatter a packet of about 32 KiB or more over several buffers.
# Firecracker before 1.14 sends part of such a packet twice when the host reads slowly.
_MAX_PACKET_BYTES = 31 * 2**10
_READ_BYTES = 16 * _MAX_PACKET_BYTES


def bind_agent_socket(port: int) -> socket.socket:
    listener = _VsockListener(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, port))
    return listener


class _VsockListener(socket.socket):
    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        return _SmallPackets(fileno=connection.detach()), address


class _SmallPackets(socket.socket):
    """A connection that sends small packets only, by every call with which the agent writes."""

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

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        with memoryview(data) as view:
            for start in range(0, len(view), _MAX_PACKET_BYTES):
                super().sendall(view[start : start + _MAX_PACKET_BYTES], flags)

    def sendfile(self, file: Any, offset: int = 0, count: int | None = None) -> int:
        start, end = offset, os.fstat(file.fileno()).st_size if count is None else offset + count
        while data := os.pread(file.fileno(), min(_READ_BYTES, end - offset), offset):
            self.sendall(data)
            offset += len(data)
        return offset - start
