"""Reading all that Linux tells of a socket without disturbing it, and making another like it."""

import contextlib
import errno
import os
import select
import socket
import struct
import termios
from collections.abc import Iterator
from typing import Any

from firecell_guest._undo.descriptors.table import Description, queued_bytes, readiness

_SO_PEEK_OFF, _SO_PROTOCOL, _SO_DOMAIN = 42, 38, 39
_OPTION_NAMES = {
    socket.SOL_SOCKET: "SO_REUSEADDR SO_REUSEPORT SO_KEEPALIVE SO_BROADCAST SO_LINGER SO_OOBINLINE SO_RCVTIMEO "
    "SO_SNDTIMEO SO_RCVLOWAT SO_PASSCRED SO_SNDBUF SO_RCVBUF",
    socket.IPPROTO_TCP: "TCP_NODELAY TCP_CORK TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT TCP_USER_TIMEOUT TCP_DEFER_ACCEPT",
    socket.IPPROTO_IP: "IP_TOS IP_TTL IP_MULTICAST_TTL IP_MULTICAST_LOOP",
    socket.IPPROTO_IPV6: "IPV6_V6ONLY IPV6_RECVPKTINFO",
}
# A portable build of Python lacks some.
_OPTIONS = [
    (level, getattr(socket, name))
    for level, names in _OPTION_NAMES.items()
    for name in names.split()
    if hasattr(socket, name)
]
_BUFFERS = ((socket.SOL_SOCKET, socket.SO_SNDBUF), (socket.SOL_SOCKET, socket.SO_RCVBUF))
_OPTION_BYTES = 16
# Of `tcp_info`, the state and what a listener has in place of `tcpi_sacked`.
_TCP_INFO = struct.Struct("B27xI")
_TCP_CLOSE = 7
_MAX_DATAGRAM_BYTES = 2**18


class SocketState:
    """A socket as it was."""

    def __init__(self, description: Description) -> None:
        self.description = description
        with borrowed(description.number) as one:
            self.family = one.getsockopt(socket.SOL_SOCKET, _SO_DOMAIN)
            self.type = one.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
            self._protocol = one.getsockopt(socket.SOL_SOCKET, _SO_PROTOCOL)
            self.is_unix = self.family == socket.AF_UNIX
            self.is_tcp = self._protocol == socket.IPPROTO_TCP
            self.is_listening = bool(one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
            self.address, self.peer = one.getsockname(), peer_of(one)
            self.events = readiness(description.number)
            self._options = {}
            for option in _OPTIONS:
                with contextlib.suppress(OSError):
                    self._options[option] = one.getsockopt(*option, _OPTION_BYTES)
            self.backlog = socket.SOMAXCONN
            self.is_connection = self.is_unix and self.peer is not None and not self._sends_to_a_name()
            if self.is_tcp:
                info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                state, self.backlog = _TCP_INFO.unpack(info)
                self.is_connection = not self.is_listening and (state != _TCP_CLOSE or self.has_met_end)
            self.unread = self.peek() if self.is_connection else []
            # Data that has not left a TCP socket cannot be read back, nor can descriptors that are being passed.
            self.has_hidden_data = description.fact("scm_fds", "0") != "0" or (
                self.is_tcp and self.is_connection and queued_bytes(description.number, termios.TIOCOUTQ) > 0
            )

    @property
    def has_met_end(self) -> bool:
        return bool(self.events & select.POLLRDHUP)

    def _sends_to_a_name(self) -> bool:
        """Say whether this is a datagram socket that can connect again, unlike one end of a pair."""
        is_chosen_by_linux = isinstance(self.peer, bytes) and len(self.peer) == len(b"\0abcde")
        return self.type == socket.SOCK_DGRAM and bool(self.peer) and not is_chosen_by_linux

    def peek(self) -> list[bytes]:
        """Return the unread messages, and leave them unread."""
        number, flags = self.description.number, socket.MSG_PEEK | socket.MSG_DONTWAIT
        with borrowed(number) as one:
            if self.type == socket.SOCK_STREAM:
                return [one.recv(size, flags)] if (size := queued_bytes(number)) else []
            messages = []
            one.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, 0)
            with contextlib.suppress(OSError):
                # At its end, a socket gives empty messages for ever.
                while (message := one.recv(_MAX_DATAGRAM_BYTES, flags)) or not readiness(number) & select.POLLRDHUP:
                    messages.append(message)
            one.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, -1)
            return messages

    @contextlib.contextmanager
    def twin(self) -> Iterator[socket.SocketType]:
        """Yield a new socket of the same kind and with the same options, and close it afterwards."""
        with contextlib.closing(
            socket.SocketType(self.family, self.type | socket.SOCK_NONBLOCK, self._protocol)
        ) as new:
            self.set_options(new)
            yield new

    def set_options(self, target: socket.SocketType) -> None:
        for option, value in self._options.items():
            with contextlib.suppress(OSError):
                if target.getsockopt(*option, _OPTION_BYTES) == value:
                    continue
                if option not in _BUFFERS:
                    target.setsockopt(*option, value)
                # Linux doubles the size that it is given, and tunes those of a TCP connection until one is set.
                elif not (self.is_tcp and self.is_connection):
                    target.setsockopt(*option, struct.unpack("i", value)[0] // 2)

    def replace_with(self, new: socket.SocketType) -> None:
        self.description.fill(os.dup(new.fileno()))


@contextlib.contextmanager
def borrowed(number: int) -> Iterator[socket.SocketType]:
    """Yield an object for a socket's descriptor, and leave that open."""
    # Without the flag, a default timeout would make Python change the shared description's flags.
    one = socket.SocketType(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, number)
    try:
        family = one.getsockopt(socket.SOL_SOCKET, _SO_DOMAIN)
        one = socket.SocketType(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, one.detach())
        yield one
    finally:
        one.detach()


def peer_of(one: socket.SocketType) -> Any:
    try:
        return one.getpeername()
    except OSError as error:
        if error.errno != errno.ENOTCONN:
            raise
        return None
