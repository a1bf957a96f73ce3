"""Sockets. Only a connection that leaves the kernel cannot be made anew."""

import contextlib
import errno
import os
import select
import socket
import stat
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from firecell_guest._undo.descriptors.holders import Shared
from firecell_guest._undo.descriptors.socket_state import SocketState, borrowed, peer_of
from firecell_guest._undo.descriptors.table import Description, Kept, Lost, Plan, Remade, read_text, readiness

_TIME_WAIT = "06"
# On the loopback a handshake takes no time, unless the machine is very busy.
_HANDSHAKE_MS = 1000


def plan(descriptions: list[Description]) -> Plan:
    states = []
    for one in descriptions:
        try:
            states.append(SocketState(one))
        except OSError:
            yield [one], partial(Shared, [one])
    connections = [state for state in states if state.is_connection]
    while connections:
        state = connections.pop(0)
        if other := _find_other_end(state, connections):
            connections.remove(other)
            yield [state.description, other.description], partial(Pair, [state, other])
        elif state.is_unix and state.events & select.POLLHUP:
            yield [state.description], partial(Pair, [state])
        else:
            yield [state.description], partial(Connection, state)
    # After the pairs, which listen at their old addresses for a moment, and each before those that send to it.
    for state in sorted(states, key=lambda state: state.peer is not None):
        if not state.is_connection:
            group = [state.description]
            yield group, partial(Kept, group) if state.family == socket.AF_NETLINK else partial(Endpoint, state)


class Endpoint(Remade):
    """A listener, a datagram socket, or one that is not yet connected."""

    def __init__(self, state: SocketState) -> None:
        super().__init__([state.description])
        self._state = state
        self._is_bound = bool(state.address if state.is_unix else state.address[1])
        self._mode = None
        if state.is_unix and state.address and isinstance(state.address, str):
            with contextlib.suppress(OSError):
                self._mode = os.lstat(state.address).st_mode

    @property
    def name(self) -> str:
        return f"the socket at `{_spell(self._state.address)}`"

    def restore(self) -> None:
        state = self._state
        if state.is_unix and self._is_bound and isinstance(state.address, str):
            if not self._mode or not stat.S_ISSOCK(self._mode):
                raise Lost("its file was not found")
            with contextlib.suppress(FileNotFoundError):
                os.unlink(state.address)
        _despite_time_wait(self._make, [state])
        if self._mode:
            os.chmod(state.address, stat.S_IMODE(self._mode))
        if state.events & select.POLLIN:
            raise Lost(f"only the {'connections' if state.is_listening else 'messages'} that were waiting")

    def _make(self) -> None:
        state = self._state
        with state.twin() as new:
            if state.is_tcp:
                _allow_reuse(new)
            if self._is_bound:
                new.bind(state.address)
            if state.is_listening:
                new.listen(state.backlog)
            if state.peer:
                new.connect(state.peer)
            state.set_options(new)
            state.replace_with(new)


class Pair(Remade):
    """A connection whose ends are both the kernel's, or whose other end is closed, with its unread data."""

    def __init__(self, ends: list[SocketState]) -> None:
        super().__init__([end.description for end in ends])
        self._ends = ends

    name = "a pair of sockets"

    def restore(self) -> None:
        _despite_time_wait(self._make, self._ends)
        if any(end.has_hidden_data for end in self._ends):
            raise Lost("only what was still on its way")

    def _make(self) -> None:
        with contextlib.ExitStack() as stack:
            first = self._ends[0]
            pair = self._connect(stack) if first.is_tcp else socket.socketpair(socket.AF_UNIX, first.type)
            for new in pair:
                stack.callback(new.close)
                new.setblocking(False)
            for end, new in zip(self._ends, pair, strict=False):
                end.set_options(new)
            for end, other in zip(self._ends, reversed(pair), strict=False):
                for message in end.unread:
                    if other.send(message) < len(message):
                        raise Lost("its unread data did not fit")
                if end.has_met_end:
                    other.shutdown(socket.SHUT_WR)
            for end, new in zip(self._ends, pair, strict=False):
                if first.is_tcp:
                    _allow_reuse(new)
                end.replace_with(new)

    def _connect(self, stack: contextlib.ExitStack) -> tuple[socket.SocketType, socket.SocketType]:
        listener, client = (stack.enter_context(end.twin()) for end in self._ends)
        for new, end in zip((listener, client), self._ends, strict=True):
            _allow_reuse(new)
            new.bind(end.address)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 0)
        listener.listen()
        if (code := client.connect_ex(self._ends[1].peer)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        _wait(listener, _HANDSHAKE_MS)
        return socket.SocketType(fileno=listener._accept()[0]), client  # type: ignore[attr-defined]


class Connection(Shared):
    """A connection to another process. What was sent and received on it since cannot be undone."""

    def __init__(self, state: SocketState) -> None:
        super().__init__([state.description])
        self._state = state

    @property
    def name(self) -> str:
        return f"the connection to {f'`{_spell(self._state.peer)}`' if self._state.peer else 'another process'}"

    def release(self) -> None:
        if self._state.is_tcp:
            with borrowed(self._state.description.number) as one:
                _allow_reuse(one)

    def restore(self) -> None:
        state = self._state
        if self.is_gone:
            # Closing one end with data unread resets the other.
            new, other = socket.socketpair()
            with new, other:
                new.send(b"\0")
                state.replace_with(new)
        super().restore()
        if not state.description.numbers:
            return
        with borrowed(state.description.number) as one:
            state.set_options(one)
        self.release()
        if readiness(state.description.number) & select.POLLRDHUP and not state.has_met_end:
            raise Lost("it was closed since")
        if state.unread and not b"".join(state.peek()).startswith(b"".join(state.unread)):
            raise Lost("only its unread data, which was read since")


def _find_other_end(state: SocketState, others: list[SocketState]) -> SocketState | None:
    others = [other for other in others if (other.is_unix, other.type) == (state.is_unix, state.type)]
    if not state.is_unix:
        ends = (_plain(state.peer), _plain(state.address))
        return next((other for other in others if (_plain(other.address), _plain(other.peer)) == ends), None)
    for other in others:
        if (other.address, other.peer) == (state.peer, state.address):
            with borrowed(state.description.number) as one, borrowed(other.description.number) as two:
                # Linux tells a Unix socket's peer only by its address, so an end without one is given one.
                if not one.getsockname():
                    one.bind(b"")
                elif state.address and not two.getsockname():
                    two.bind(b"")
                if (one.getsockname(), peer_of(one)) == (peer_of(two), two.getsockname()):
                    return other
    return None


def _plain(address: Any) -> tuple[str, int] | None:
    return address and (address[0].removeprefix("::ffff:"), address[1])


def _spell(address: Any) -> str:
    if isinstance(address, tuple):
        return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"
    return os.fsdecode(address).replace("\0", "@")


def _allow_reuse(one: socket.SocketType) -> None:
    """Let a listener take this socket's port, and this socket a port that connections have."""
    one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def _wait(one: socket.SocketType, milliseconds: int) -> None:
    watch = select.poll()
    watch.register(one, select.POLLIN)
    watch.poll(milliseconds)


def _despite_time_wait(make: Callable[[], None], states: list[SocketState]) -> None:
    """Make sockets, even if closed connections still have their ports, as they do for a minute."""
    try:
        make()
    except OSError as error:
        if not states[0].is_tcp or error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            raise
        _end_time_wait({state.address[1] for state in states})
        make()


def _end_time_wait(ports: set[int]) -> None:
    """Connect again from the far side of each closed connection of these ports. The refusal ends its wait."""
    for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        with contextlib.suppress(FileNotFoundError):
            for line in read_text(f"/proc/net/{table}").splitlines()[1:]:
                _, near, far, state, *_ = line.split()
                if state == _TIME_WAIT and _parse(family, near)[1] in ports:
                    knock = socket.SocketType(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                    with contextlib.closing(knock), contextlib.suppress(OSError):
                        _allow_reuse(knock)
                        knock.bind(_parse(family, far))
                        knock.connect(_parse(family, near))


def _parse(family: int, address: str) -> tuple[str, int]:
    """Read an address of /proc/net/tcp, whose words are in the machine's byte order."""
    host, port = address.split(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    return socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words)), int(port, 16)
