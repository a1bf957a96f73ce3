"""Keep a client attached for a while after its WebSocket closes, by `session_id`, so that it misses no output."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from firecell._jupyter.client import AttachedClient
from firecell._jupyter.sanitize.messages import OutputSanitizer
from firecell._messaging.envelopes import Envelope
from firecell._sandbox.sandbox import LiveSandbox

DISCONNECTED_S = 600.0
# Each reload of a page leaves one behind.
MAX_DISCONNECTED = 8
WINDOW_BYTES = 4 * 2**20
WINDOW_MESSAGES = 1024


class ReplayWindow:
    """A session's unconfirmed messages, for its next connection to repeat. Their numbers go on across connections."""

    def __init__(self) -> None:
        self._confirmed = 0
        self._sent = 0
        self._kept: deque[Envelope] = deque()
        self._kept_bytes = 0

    @property
    def has_room(self) -> bool:
        return self._kept_bytes < WINDOW_BYTES and len(self._kept) < WINDOW_MESSAGES

    def add(self, envelope: Envelope) -> None:
        self._kept.append(envelope)
        self._kept_bytes += envelope.size

    def next_to_send(self) -> tuple[int, Envelope] | None:
        if self._sent - self._confirmed == len(self._kept):
            return None
        self._sent += 1
        return self._sent, self._kept[self._sent - self._confirmed - 1]

    def confirm(self, number: int) -> None:
        """Forget this message and all before it. A number that the client cannot have seen is ignored."""
        while self._confirmed < number <= self._sent:
            self._kept_bytes -= self._kept.popleft().size
            self._confirmed += 1

    def rewind(self) -> None:
        self._sent = self._confirmed


class SessionSocket(Protocol):
    def leave_session(self) -> None:
        """Stop serving the session, because the same client has connected again."""


@dataclass(eq=False)
class ClientSession:
    name: str
    client: AttachedClient
    replay: ReplayWindow = field(default_factory=ReplayWindow)
    sanitizer: OutputSanitizer = field(default_factory=OutputSanitizer)
    connection: SessionSocket | None = None
    expiry: asyncio.TimerHandle | None = None


class ClientSessions:
    """The sessions of one kernel."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        # The disconnected ones stand in the order in which they left.
        self._all: list[ClientSession] = []

    @property
    def connections(self) -> int:
        return sum(session.connection is not None for session in self._all)

    def join(self, name: str, connection: SessionSocket, for_browser: bool) -> ClientSession:
        """Resume the session of this name, or start one. A session without a name is never resumed."""
        session = next((one for one in self._all if name and one.name == name), None)
        if session and session.client.end_reason:
            self.drop(session)
            session = None
        if session is None:
            session = ClientSession(name, self._sandbox.attach(for_browser))
            self._all.append(session)
        earlier, session.connection = session.connection, connection
        if earlier:
            earlier.leave_session()
        if session.expiry:
            session.expiry.cancel()
        session.replay.rewind()
        return session

    def leave(self, session: ClientSession, connection: SessionSocket) -> None:
        if session.connection is not connection or session not in self._all:
            return
        session.connection = None
        self._sandbox.note_activity()
        if not session.name or session.client.end_reason:
            self.drop(session)
            return
        self._all.remove(session)
        self._all.append(session)
        session.expiry = asyncio.get_running_loop().call_later(DISCONNECTED_S, self.drop, session)
        for oldest in [one for one in self._all if one.connection is None][:-MAX_DISCONNECTED]:
            self.drop(oldest)

    def drop_disconnected(self) -> None:
        for session in [one for one in self._all if one.connection is None]:
            self.drop(session)

    def drop(self, session: ClientSession) -> None:
        if session not in self._all:
            return
        if session.expiry:
            session.expiry.cancel()
        self._all.remove(session)
        session.client.close()
