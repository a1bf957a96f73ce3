"""Keeps the user's descriptors and shared mappings across a frozen fork.

A fork shares them with the living kernel, which goes on changing them, and expects them to end when it closes them.
So the frozen copy notes how each is, lets go of it, and makes it anew when it becomes the kernel.
"""

import os
import signal
from collections.abc import Callable, Collection
from functools import partial

from firecell_guest._undo.descriptors import events, files, mappings, pipes, sockets
from firecell_guest._undo.descriptors.holders import Holders, Shared, Terminal
from firecell_guest._undo.descriptors.table import (
    Description,
    Kept,
    Lost,
    Plan,
    Unkept,
    describe_all,
    grouped,
    join_duplicates,
)

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_BY_KIND: dict[str, Callable[[list[Description]], Kept]] = {
    "eventpoll": events.Epoll,
    "eventfd": events.Counter,
    "timerfd": events.Timer,
    "inotify": events.Watcher,
    "terminal": Terminal,
}


class Descriptors:
    """The user's descriptors, shared mappings and interval timers, as they were when the kernel forked."""

    def __init__(self, own: Collection[int]) -> None:
        self._own = own
        self._descriptions = describe_all(own)
        self._timers = {timer: signal.getitimer(timer) for timer in _TIMERS}
        self._kept: list[Kept] = []
        self._has_mappings = False
        self._holders = Holders([])
        # If so, the living kernel must run no cell until `release` has returned.
        self.is_urgent = not all(map(files.is_unchanging, self._descriptions)) or mappings.has_shared()

    @property
    def wants_polling(self) -> bool:
        return bool(self._holders.watched)

    def release(self) -> None:
        """In the frozen copy, let go of all that would disturb the living kernel, and keep each number reserved."""
        descriptions = join_duplicates(describe_all(self._own, known=self._descriptions))
        mapped = mappings.list_mappings() if self.is_urgent else []
        self._has_mappings = bool(mapped)
        for group, keep in _plan(descriptions, mapped):
            try:
                self._kept.append(keep())
            except OSError as error:
                self._kept.append(Unkept(group, _reason(error)))
        for kept in self._kept:
            kept.release()
        self._holders = Holders([kept for kept in self._kept if isinstance(kept, Shared)])

    def poll(self) -> None:
        """In the frozen copy, let go of what it still shares, once no living process uses that."""
        self._holders.poll()

    def restore(self) -> list[str]:
        """In the copy that becomes the kernel, bring everything back, and name what is lost.

        The files must be back by now, and the user's other processes dead.
        """
        reserved = mappings.reserved_starts() if self._has_mappings else set()
        for kept in self._kept:
            kept.forget_closed(reserved)
        losses = []
        for kept in self._kept:
            try:
                kept.restore()
            except (Lost, OSError) as error:
                losses.append(f"{kept.name} ({_reason(error)})")
        for kept in self._kept:
            if isinstance(kept, events.Epoll):
                kept.register()
        self._kept, self._holders = [], Holders([])
        for timer, (delay, interval) in self._timers.items():
            signal.setitimer(timer, delay, interval)
        return losses


def capture(own: Collection[int]) -> Descriptors:
    """Describe every descriptor but the kernel's `own`, just before a fork."""
    return Descriptors(own)


def _plan(descriptions: list[Description], mapped: list[mappings.Mapping]) -> Plan:
    """Yield the descriptions that belong together, with a way to keep them, in the order of their restoring."""
    kinds = grouped(descriptions, lambda one: one.kind)
    yield from files.plan(kinds.pop("file", []), mapped)
    yield from pipes.plan(kinds.pop("pipe", []))
    yield from sockets.plan(kinds.pop("socket", []))
    for kind, rest in kinds.items():
        for one in rest:
            yield [one], partial(_BY_KIND.get(kind, Kept), [one])


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error)
