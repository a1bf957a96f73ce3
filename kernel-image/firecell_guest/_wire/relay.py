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
        self._window = SlidingWindow()
        self._stream: FrameStream | None = None
        self._acknowledged = asyncio.Event()
        self._held: list[bytes] | None = None

    @property
    def received(self) -> int:
        return self._window.received

    @property
    def has_room(self) -> bool:
        return self._window.has_room

    def start_epoch(self) -> None:
        """Begin a new epoch: number from 1 again, and replay nothing of the old one."""
        self._window = SlidingWindow()
        self._acknowledged.set()

    def send(self, kind: Kind, parts: Sequence[bytes]) -> None:
        """Send now or, with no stream, on the next one. Senders of bulk call `wait_for_room` first."""
        data = self._window.record(kind, parts)
        if self._held is not None:
            self._held.append(data)
        elif self._stream is not None:
            self._stream.write_encoded(data)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Send the block's frames in one write, which wakes the peer once. Nothing may be awaited in the block."""
        held: list[bytes] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
            if held and self._stream is not None:
                self._stream.write_encoded(b"".join(held))

    async def wait_for_room(self) -> None:
        while not self._window.has_room:
            self._acknowledged.clear()
            await self._acknowledged.wait()

    async def run(
        self, stream: FrameStream, peer_received: int, digest: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Run over `stream` until it breaks. The caller ends an earlier `run` before it reads `received`.

        After each frame, the next waits for `digest`.
        """
        for data in self._window.resume(peer_received):
            stream.write_encoded(data)
        self._stream = stream
        self._acknowledged.set()
        try:
            while True:
                frame = await stream.read()
                if frame.kind is Kind.ACK:
                    self._window.acknowledge(frame.number)
                    self._acknowledged.set()
                    continue
                if ack := self._window.accept(frame):
                    stream.write_encoded(ack)
                self._deliver(frame)
                if digest:
                    await digest()
        finally:
            self._stream = None
