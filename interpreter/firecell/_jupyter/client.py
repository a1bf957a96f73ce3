"""One Jupyter client's line to a kernel. `LiveSandbox.attach` makes it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable

from firecell._errors import SandboxFailed
from firecell._jupyter.flow_control import Backlog, Throttle
from firecell._messaging.envelopes import Envelope


class AttachedClient:
    def __init__(
        self,
        submit: Callable[["AttachedClient", Envelope], Awaitable[None]],
        detach: Callable[["AttachedClient"], None],
        for_browser: bool,
    ) -> None:
        self.key = secrets.token_hex(8)
        self.end_reason: str | None = None
        self._submit = submit
        self._detach = detach
        self._throttle = Throttle() if for_browser else None
        self._backlog = Backlog()
        self._changed = asyncio.Event()

    async def send(self, envelope: Envelope) -> None:
        """It waits only while the relay is full. A refusal comes as an error reply, unless the header is unreadable."""
        if self.end_reason:
            raise SandboxFailed(self.end_reason)
        await self._submit(self, envelope)

    async def receive(self) -> Envelope | None:
        """The next message, or None once the attachment has ended. Cancelling it loses nothing."""
        while not self._backlog:
            if self.end_reason:
                return None
            self._changed.clear()
            await self._changed.wait()
        return self._backlog.take_merged() if self._throttle else self._backlog.take()

    def close(self) -> None:
        """Cells that were sent still run."""
        self._backlog.clear()
        self.end("the client has detached")

    def deliver(self, envelope: Envelope) -> None:
        admitted = self._throttle.admit(envelope, time.monotonic()) if self._throttle else envelope
        if admitted is None or self.end_reason:
            return
        if not self._backlog.add(admitted):
            self._backlog.clear()
            self.end("the client fell too far behind")
        self._changed.set()

    def end(self, reason: str) -> None:
        """What is waiting can still be received."""
        if self.end_reason is None:
            self.end_reason = reason
            self._detach(self)
            self._changed.set()
