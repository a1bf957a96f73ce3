"""What the store's database and the audit trail's share: the batching writer, and the check of a version."""

import asyncio
import logging
import sqlite3
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from firecell._util.tasks import TaskScope

Key = TypeVar("Key")
Item = TypeVar("Item")

_RETRY_S = 1.0

_log = logging.getLogger("firecell")


class BatchWriter(Generic[Key, Item]):
    """A queue of keyed items that are committed one batch at a time.

    If `commit` raises, for whatever reason, `warning` is logged, the waiters are told, and what it left in the batch
    is tried again. With `idle_s`, an empty batch is committed after that long without any.
    """

    def __init__(
        self, commit: Callable[[dict[Key, Item]], Awaitable[None]], warning: str, idle_s: float | None = None
    ) -> None:
        # Why the last batch failed, if it did.
        self.failure: str | None = None
        self.is_closed = False
        self._commit = commit
        self._warning = warning
        self._idle_s = idle_s
        self._pending: dict[Key, Item] = {}
        # The outcomes of the batch that has yet to begin, and of the newest one, begun or not.
        self._next: asyncio.Future[str | None] | None = None
        self._latest: asyncio.Future[str | None] | None = None
        self._tasks = TaskScope("a batching writer")
        self._is_writing = False
        self._timer: asyncio.TimerHandle | None = None

    def put(self, key: Key, item: Item) -> None:
        """Queue an item in place of any pending one with its key, so that a full disk piles nothing up."""
        if not self.is_closed:
            self._pending[key] = item
            self.schedule()

    def schedule(self) -> None:
        """Have another batch committed, even an empty one."""
        if not self.is_closed:
            self._latest = self._next = self._next or asyncio.get_running_loop().create_future()
            if not self._is_writing:
                self._is_writing = True
                self._tasks.spawn(self._write_while_needed())

    async def outcome(self) -> str | None:
        """Wait for the newest batch, and return why it failed, if it did."""
        return await asyncio.shield(self._latest) if self._latest else None

    async def close(self) -> None:
        """Make a last try at what is pending. Later items are dropped."""
        if self.failure:
            self.schedule()
        self.is_closed = True
        await self._tasks.join()
        if self._timer:
            self._timer.cancel()

    async def _write_while_needed(self) -> None:
        # A cell that has just been queued begins in this iteration of the loop, and one commit then serves for both.
        await asyncio.sleep(0)
        while outcome := self._next:
            batch, self._pending, self._next = self._pending, {}, None
            self.failure = await self._try_commit(batch)
            outcome.set_result(self.failure)
            if self._timer:
                self._timer.cancel()
            if delay_s := _RETRY_S if self.failure else self._idle_s:
                self._timer = asyncio.get_running_loop().call_later(delay_s, self.schedule)
        self._is_writing = False

    async def _try_commit(self, batch: dict[Key, Item]) -> str | None:
        try:
            await self._commit(batch)
        except Exception as error:
            self._pending = batch | self._pending
            is_expected = isinstance(error, sqlite3.Error | OSError)
            if (failure := (is_expected and str(error)) or type(error).__name__) != self.failure:
                _log.warning("%s: %s", self._warning, failure, exc_info=not is_expected)
            return failure
        return None


def why_unsupported(found: int, known: int, label: str = "version") -> str | None:
    """Return why a database of the `found` version cannot be used. Version 0 is that of a new one."""
    if found > known:
        return f"a later firecell wrote it, in {label} {found}, and this one knows up to {known}"
    return None if found in (0, known) else f"an unreleased firecell wrote it, in {label} {found}"
