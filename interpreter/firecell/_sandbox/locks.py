"""A sandbox's locks. They are always taken in this order:

1. the execution lock of the context that the work is for;
2. the execution lock of the main context, for work on the whole sandbox;
3. the readers-writer lock on the instance, which cells share and work on the whole sandbox has alone;
4. the barrier, which transfers pass without any of the above.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator

from firecell._errors import CapacityExceeded
from firecell._kernels.context import Context
from firecell._util.tasks import Notifier

DRAIN_S = 30.0


class ReadersWriterLock:
    """It serves all in the order of asking, so readers cannot starve a writer."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._readers = 0
        self._changed = Notifier()

    @contextlib.asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._queue:
            self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1
            self._changed.notify()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        async with self._queue:
            await self._changed.wait_for(lambda: not self._readers)
            yield


class Barrier:
    """Holds transfers back during a snapshot or a rollback, and knows when the sandbox was last in use."""

    def __init__(self) -> None:
        self.left_at = time.monotonic()
        self.reopened_at = 0.0
        # These close the streams that stay open too long to be waited for.
        self.on_closed: set[Callable[[], None]] = set()
        self._users = 0
        # Both are keyed by whether a transfer changes files.
        self._inside: Counter[bool] = Counter()
        self._blocked: set[bool] = set()
        self._changed = Notifier()

    @property
    def is_in_use(self) -> bool:
        return self._users > 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the sandbox from counting as idle, without making anything wait."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.left_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def enter(self, changes_files: bool) -> AsyncIterator[None]:
        await self._changed.wait_for(lambda: changes_files not in self._blocked)
        self._inside[changes_files] += 1
        try:
            with self.in_use():
                yield
        finally:
            self._inside[changes_files] -= 1
            self._changed.notify()

    @contextlib.asynccontextmanager
    async def closed(self, to_readers: bool, may_refuse: bool = True) -> AsyncIterator[None]:
        """Block new transfers, and wait up to DRAIN_S for those under way. The caller has the instance alone."""
        before = self._blocked
        self._blocked = {True, not to_readers} | before
        try:
            try:
                async with asyncio.timeout(DRAIN_S):
                    await self._changed.wait_for(lambda: not any(self._inside[kind] for kind in self._blocked))
            except TimeoutError:
                if may_refuse:
                    raise CapacityExceeded(f"a file transfer did not end within {DRAIN_S:g} s; try again") from None
            for close_stream in list(self.on_closed) if to_readers else ():
                close_stream()
            yield
        finally:
            self._blocked, self.reopened_at = before, time.monotonic()
            self._changed.notify()


class Locks:
    def __init__(self, main: Context) -> None:
        self.barrier = Barrier()
        self._main = main
        self._instance = ReadersWriterLock()

    @contextlib.asynccontextmanager
    async def context(self, context: Context) -> AsyncIterator[None]:
        """Lock one context, beside the work of the others."""
        async with context.lock, self.instance(context, is_exclusive=False):
            yield

    @contextlib.asynccontextmanager
    async def sandbox(self) -> AsyncIterator[None]:
        """Lock the whole sandbox, after the cells that already wait in the main context."""
        async with self._main.lock, self._instance.exclusive():
            yield

    @contextlib.asynccontextmanager
    async def instance(self, held: Context, is_exclusive: bool) -> AsyncIterator[None]:
        """Take the locks that come after a context's execution lock, which the caller holds."""
        if not is_exclusive:
            lock = self._instance.shared()
        else:
            lock = self._instance.exclusive() if held is self._main else self.sandbox()
        async with lock:
            with self.barrier.in_use():
                yield
