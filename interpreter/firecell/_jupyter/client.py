"""One Jupyter client's connection to a kernel, which carries whole messages both ways."""

import secrets
import time
from collections.abc import Awaitable, Callable

from firecell._errors import SandboxFailed
from firecell._jupyter.flow_control import Backlog, Throttle
from firecell._messaging.envelopes import Envelope
from firecell._util.tasks import Notifier


class AttachedClient:
    """A client's end of the router. What it has yet to receive waits in a bounded backlog."""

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
        self._changed = Notifier()

    async def send(self, envelope: Envelope) -> None:
        """Submit a message to the kernel, waiting only while the relay is full.

        A refusal comes back as an error reply. Only an unreadable header raises InvalidRequest.
        """
        if self.end_reason:
            raise SandboxFailed(self.end_reason)
        await self._submit(self, envelope)

    async def receive(self) -> Envelope | None:
        """Return the next message, or None once the client is detached. Cancelling this loses nothing."""
        await self._changed.wait_for(lambda: self._backlog or self.end_reason)
        if not self._backlog:
            return None
        return self._backlog.take_merged() if self._throttle else self._backlog.take()

    def close(self) -> None:
        """Detach, and drop the backlog. Cells that were already sent still run."""
        self._backlog.clear()
        self.end("the client has detached")

    def deliver(self, envelope: Envelope) -> None:
        """Queue a message without waiting. A client that is too far behind is detached."""
        admitted = self._throttle.admit(envelope, time.monotonic()) if self._throttle else envelope
        if admitted is None or self.end_reason:
            return
        if not self._backlog.add(admitted):
            self._backlog.clear()
            self.end("the client fell too far behind")
        self._changed.notify()

    def end(self, reason: str) -> None:
        """Detach. What is in the backlog can still be received."""
        if self.end_reason is None:
            self.end_reason = reason
            self._detach(self)
            self._changed.notify()
