"""A client's attachment outlives its WebSocket for a while, under its `session_id`, so that it misses no output."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from firecell._core.attachment import Attachment
from firecell._core.inert.guard import OutputGuard
from firecell._core.sandbox import LiveSandbox
from firecell_gateway._jupyter.replay import Replay

AWAY_S = 600.0
# Each reload of a page leaves one behind.
MAX_AWAY = 8


class Connection(Protocol):
    def give_way(self) -> None:
        """The same client has connected again."""


@dataclass(eq=False)
class Session:
    name: str
    attachment: Attachment
    replay: Replay = field(default_factory=Replay)
    guard: OutputGuard = field(default_factory=OutputGuard)
    connection: Connection | None = None
    expiry: asyncio.TimerHandle | None = None


class Sessions:
    """Those of one kernel."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        # Those that are away stand in the order in which they left.
        self._all: list[Session] = []

    @property
    def connections(self) -> int:
        return sum(session.connection is not None for session in self._all)

    def join(self, name: str, connection: Connection, for_browser: bool) -> Session:
        session = next((one for one in self._all if name and one.name == name), None)
        if session and session.attachment.end_reason:
            self._drop(session)
            session = None
        if session is None:
            session = Session(name, self._sandbox.attach(for_browser))
            self._all.append(session)
        earlier, session.connection = session.connection, connection
        if earlier:
            earlier.give_way()
        if session.expiry:
            session.expiry.cancel()
        session.replay.rewind()
        return session

    def leave(self, session: Session, connection: Connection) -> None:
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

    def drop(self, session: Session) -> None:
        if session in self._all:
            self._drop(session)

    def drop_those_away(self) -> None:
        for session in [one for one in self._all if one.connection is None]:
            self._drop(session)

    def _drop(self, session: Session) -> None:
        if session.expiry:
            session.expiry.cancel()
        self._all.remove(session)
        session.attachment.close()
