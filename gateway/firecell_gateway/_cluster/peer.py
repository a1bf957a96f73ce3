"""One HTTP connection of a gateway: to a client, or to a worker. A slow reader slows the writer at the other end."""

import asyncio
from collections.abc import Callable
from typing import Any

import h11

_MAX_UNREAD_BYTES = 2**18


class ConnectionBroken(Exception):
    """The connection has ended, or its other end does not speak HTTP."""


class HttpConnection(asyncio.Protocol):
    def __init__(
        self, role: Any, max_head_bytes: int, on_made: Callable[["HttpConnection"], None] = lambda _: None
    ) -> None:
        self.http = h11.Connection(role, max_head_bytes)
        self.on_lost: Callable[[], object] = lambda: None
        self.is_lost = False
        self._on_made = on_made
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._joined: HttpConnection | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._on_made(self)

    def data_received(self, data: bytes) -> None:
        if self._joined:
            if not self._joined.transport.is_closing():
                self._joined.transport.write(data)
            return
        self.http.receive_data(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self.transport.pause_reading()
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._changed.set()
        self._has_room.set()
        if self._joined:
            self._joined.transport.close()
        self.on_lost()

    def pause_writing(self) -> None:
        self._has_room.clear()
        if self._joined:
            self._joined.transport.pause_reading()

    def resume_writing(self) -> None:
        self._has_room.set()
        if self._joined:
            self._joined.transport.resume_reading()

    def ready_event(self) -> Any:
        """Return the next h11 event, or None if more must be received first."""
        try:
            event = self.http.next_event()
        except h11.RemoteProtocolError as error:
            raise ConnectionBroken(error.error_status_hint) from None
        if event is not h11.NEED_DATA and event is not h11.PAUSED:
            return event
        if self.is_lost:
            raise ConnectionBroken
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self.transport.resume_reading()
        self._unread_bytes = 0
        return None

    async def next_event(self) -> Any:
        while (event := self.ready_event()) is None:
            self._changed.clear()
            await self._changed.wait()
        return event

    def send(self, *events: Any) -> None:
        """Send h11 events, in one packet where they fit."""
        data = b"".join(self.http.send(event) or b"" for event in events)
        if data and not self.transport.is_closing():
            self.transport.write(data)

    async def drain(self) -> None:
        await self._has_room.wait()

    def start_over(self) -> bool:
        """Prepare for the next request. Return False if the connection can carry no other."""
        if self.is_lost or self.http.our_state is not h11.DONE or self.http.their_state is not h11.DONE:
            return False
        self.http.start_next_cycle()
        return True

    async def join(self, other: "HttpConnection") -> None:
        """After a change of protocol, pass bytes both ways until either ends."""
        for source, target in ((self, other), (other, self)):
            source._joined = target
            target.transport.write(source.http.trailing_data[0])
            source.transport.resume_reading()
        while not (self.is_lost or other.is_lost):
            self._changed.clear()
            await self._changed.wait()
