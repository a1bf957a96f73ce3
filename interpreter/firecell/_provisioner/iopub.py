"""An iopub socket that, unlike a kernel's own, keeps a bounded backlog for late or slow subscribers."""

import asyncio
import contextlib
import time

import zmq

from firecell._jupyter.flow_control import Backlog
from firecell._messaging.envelopes import Envelope
from firecell._provisioner.messages import iopub_message
from firecell._provisioner.sockets import KernelSockets

_SUBSCRIBE, _UNSUBSCRIBE = b"\x01", b"\x00"
# For a client's subscription to follow its first cell. It is as long as ZeroMQ may take to try a connection again.
_LATE_SUBSCRIPTION_S = 0.2
# For a subscriber that holds up the others. It then misses messages until it reads again.
_SLOW_SUBSCRIBER_S = 5.0
_FIRST_RETRY_S, _LAST_RETRY_S = 0.0005, 0.05


class IOPubPublisher:
    def __init__(self, sockets: KernelSockets) -> None:
        self._sockets = sockets
        self._socket = sockets.by_channel["iopub"]
        self._backlog = Backlog()
        self._welcomes: list[bytes] = []
        self._subscriptions = 0
        self._has_new_subscriber = asyncio.Event()
        self._has_work = asyncio.Event()
        self._is_drained = asyncio.Event()

    def publish(self, envelope: Envelope) -> None:
        if not self._backlog.add(envelope):
            # Nobody has read for a long time. What is newest matters most.
            self._backlog.clear()
            self._backlog.add(envelope)
        self._is_drained.clear()
        self._has_work.set()

    async def wait_for_subscriber(self) -> None:
        """Wait briefly for any new subscription, since ZeroMQ does not say which client made one."""
        await _wait(self._has_new_subscriber, _LATE_SUBSCRIPTION_S)
        self._has_new_subscriber.clear()

    async def drain(self, seconds: float) -> None:
        if self._subscriptions:
            await _wait(self._is_drained, seconds)

    async def watch_subscriptions(self) -> None:
        while True:
            event = await self._socket.recv()
            if event.startswith(_SUBSCRIBE):
                self._subscriptions += 1
                self._welcomes = [*self._welcomes[-63:], event[1:]]
                self._has_new_subscriber.set()
                self._has_work.set()
            elif event.startswith(_UNSUBSCRIBE):
                self._subscriptions = max(self._subscriptions - 1, 0)
                if not self._subscriptions:
                    self._has_new_subscriber.clear()
            await asyncio.sleep(0)

    async def send_all(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._welcomes or (self._backlog and self._subscriptions):
                if self._welcomes:
                    topic = self._welcomes.pop(0)
                    content = {"subscription": topic.decode(errors="replace")}
                    await self._send(topic, iopub_message(b"{}", "iopub_welcome", content))
                else:
                    envelope = self._backlog.take_merged()
                    await self._send(envelope.type.encode(), envelope)
            self._is_drained.set()

    async def _send(self, topic: bytes, envelope: Envelope) -> None:
        frames = self._sockets.frames([topic], envelope)
        started, wait_s = time.monotonic(), _FIRST_RETRY_S
        # This kind of socket always polls as writable.
        while True:
            self._socket.xpub_nodrop = int(self._subscriptions < 2 or time.monotonic() - started < _SLOW_SUBSCRIBER_S)
            with contextlib.suppress(zmq.Again):
                await self._socket.send_multipart(frames, zmq.DONTWAIT)
                return
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LAST_RETRY_S)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
