"""A client's attachment outlives its WebSocket for a while, under its `session_id`, so that it misses no output."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from firecell._jupyter.client import AttachedClient
from firecell._jupyter.sanitize.messages import OutputSanitizer
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._jupyter.replay import ReplayWindow

AWAY_S = 600.0
# Each reload of a page leaves one behind.
MAX_AWAY = 8


class Connection(Protocol):
    def give_way(self) -> None:
        """The same client has connected again."""


@dataclass(eq=False)
class ClientSession:
    name: str
    attachment: AttachedClient
    replay: ReplayWindow = field(default_factory=ReplayWindow)
    guard: OutputSanitizer = field(default_factory=OutputSanitizer)
    connection: Connection | None = None
    expiry: asyncio.TimerHandle | None = None


class ClientSessions:
    """Those of one kernel."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        # Those that are away stand in the order in which they left.
        self._all: list[ClientSession] = []

    @property
    def connections(self) -> int:
        return sum(session.connection is not None for session in self._all)

    def join(self, name: str, connection: Connection, for_browser: bool) -> ClientSession:
        session = next((one for one in self._all if name and one.name == name), None)
        if session and session.attachment.end_reason:
            self._drop(session)
            session = None
        if session is None:
            session = ClientSession(name, self._sandbox.attach(for_browser))
            self._all.append(session)
        earlier, session.connection = session.connection, connection
        if earlier:
            earlier.give_way()
        if session.expiry:
            session.expiry.cancel()
        session.replay.rewind()
        return session

    def leave(self, session: ClientSession, connection: Connection) -> None:
        if session.connection is not connection or session not in self._all:
            return
        session.connection = None
        self._sandbox.note_activity()
        if not session.name or session.attachment.end_reason:
            self._drop(session)
            return
        self._all.remove(session)
        self._all.append(session)
        session.expiry = asyncio.get_running_loop().call_later(AWAY_S, self._drop, session)
        for oldest in [one for one in self._all if one.connection is None][:-MAX_AWAY]:
            self._drop(oldest)

    def drop(self, session: ClientSession) -> None:
        if session in self._all:
            self._drop(session)

    def drop_those_away(self) -> None:
        for session in [one for one in self._all if one.connection is None]:
            self._drop(session)

    def _drop(self, session: ClientSession) -> None:
        if session.expiry:
            session.expiry.cancel()
        self._all.remove(session)
        session.attachment.close()
