"""One end of the relay: an ordered, bounded flow of frames that outlives the streams that carry it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

from firecell_guest._wire.frames import Frame, Kind
from firecell_guest._wire.stream import FrameStream
from firecell_guest._wire.window import SlidingWindow


class RelayLink:
    def __init__(self, deliver: Callable[[Frame], None]) -> None:
        self._deliver = deliver
        self._ledger = SlidingWindow()
        self._stream: FrameStream | None = None
        self._acknowledged = asyncio.Event()
        self._held: list[bytes] | None = None

    @property
    def received(self) -> int:
        return self._ledger.received

    @property
    def has_room(self) -> bool:
        return self._ledger.has_room

    def start_epoch(self) -> None:
        """Begin a new epoch: number from 1 again, and replay nothing of the old one."""
        self._ledger = SlidingWindow()
        self._acknowledged.set()

    def send(self, kind: Kind, parts: Sequence[bytes]) -> None:
        """Send now or, with no stream, on the next one. Senders of bulk wait for `room` first."""
        data = self._ledger.record(kind, parts)
        if self._held is not None:
            self._held.append(data)
        elif self._stream is not None:
            self._stream.write_encoded(data)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """What is sent inside goes in one write, and so wakes the peer once. Nothing may be awaited there."""
        held: list[bytes] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
            if held and self._stream is not None:
                self._stream.write_encoded(b"".join(held))

    async def wait_for_room(self) -> None:
        while not self._ledger.has_room:
            self._acknowledged.clear()
            await self._acknowledged.wait()

    async def run(
        self, stream: FrameStream, peer_received: int, digest: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Run over `stream` until it breaks. The caller ends an earlier `carry` before it reads `received`.

        After each frame, the next waits for `digest`.
        """
        for data in self._ledger.resume(peer_received):
            stream.write_encoded(data)
        self._stream = stream
        self._acknowledged.set()
        try:
            while True:
                frame = await stream.read()
                if frame.kind is Kind.ACK:
                    self._ledger.acknowledge(frame.number)
                    self._acknowledged.set()
                    continue
                if ack := self._ledger.accept(frame):
                    stream.write_encoded(ack)
                self._deliver(frame)
                if digest:
                    await digest()
        finally:
            self._stream = None
