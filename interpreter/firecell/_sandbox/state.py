"""The states of a sandbox, and the table of transitions between them."""

import contextlib
from collections.abc import Coroutine, Iterator
from enum import Enum, auto
from typing import Any, TypeVar

from firecell._errors import SandboxFailed, SandboxPaused, ended_error
from firecell._util.tasks import Notifier

Value = TypeVar("Value")


class State(Enum):
    UNCLAIMED = "it runs and has no tenant yet, as in the pool"
    RUNNING = "it has an instance"
    PAUSING = "its instance is being saved, and still runs"
    PAUSED = "it has a snapshot, and its machine is frozen or gone"
    RESUMING = "it is paused, and its machine is being thawed or a new one is starting"
    ROLLING_BACK = "its instance runs, and the one that will replace it is starting"
    ENDED = "it was destroyed, expired or failed"


class Trigger(Enum):
    CLAIM = auto()
    PAUSE = auto()
    RESTORE = auto()
    SUCCEED = auto()
    FAIL = auto()


# Besides these, any state leads to ENDED, and nothing leads out of it.
TRANSITIONS = {
    (State.UNCLAIMED, Trigger.CLAIM): State.RUNNING,
    (State.RUNNING, Trigger.PAUSE): State.PAUSING,
    (State.RUNNING, Trigger.RESTORE): State.ROLLING_BACK,
    (State.PAUSING, Trigger.SUCCEED): State.PAUSED,
    (State.PAUSING, Trigger.FAIL): State.RUNNING,
    (State.PAUSED, Trigger.CLAIM): State.PAUSED,
    (State.PAUSED, Trigger.RESTORE): State.RESUMING,
    (State.RESUMING, Trigger.SUCCEED): State.RUNNING,
    (State.RESUMING, Trigger.FAIL): State.PAUSED,
    (State.ROLLING_BACK, Trigger.SUCCEED): State.RUNNING,
    (State.ROLLING_BACK, Trigger.FAIL): State.RUNNING,
}


class StateMachine:
    def __init__(self, initial: State) -> None:
        self.current = initial
        self.end_reason: str | None = None
        self._changed = Notifier()

    @property
    def is_paused(self) -> bool:
        return self.current in (State.PAUSED, State.RESUMING)

    def apply(self, trigger: Trigger) -> None:
        """Make a transition. Raises SandboxFailed after the end. Any other that the table lacks is a bug."""
        self.check_not_ended()
        if (self.current, trigger) not in TRANSITIONS:
            raise RuntimeError(f"a sandbox that is {self.current.name} cannot {trigger.name}")
        self.current = TRANSITIONS[self.current, trigger]
        self._changed.notify()

    @contextlib.contextmanager
    def during(self, trigger: Trigger) -> Iterator[None]:
        """Enter a passing state, and leave it by SUCCEED or, if the block raises, by FAIL."""
        self.apply(trigger)
        try:
            yield
        except BaseException:
            if self.current is not State.ENDED:
                self.apply(Trigger.FAIL)
            raise
        self.apply(Trigger.SUCCEED)

    def end(self, reason: str) -> None:
        if self.current is not State.ENDED:
            self.current, self.end_reason = State.ENDED, reason
            self._changed.notify()

    def check_not_ended(self) -> None:
        if error := self._error():
            raise error

    async def until_awake(self) -> None:
        """Wait for something else to wake the sandbox. Raises SandboxFailed if it ends instead."""
        await self._changed.wait_for(lambda: not self.is_paused)
        self.check_not_ended()

    async def unless_ended(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Run the work, but cancel it and raise SandboxFailed if the sandbox ends."""
        return await self._changed.run_unless(work, self._error)

    async def unless_paused(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Run the work, but cancel it and raise SandboxPaused at a pause, since a frozen agent never answers."""
        return await self._changed.run_unless(work, lambda: SandboxPaused("it was paused") if self.is_paused else None)

    def _error(self) -> SandboxFailed | None:
        return None if self.end_reason is None else ended_error(self.end_reason)
