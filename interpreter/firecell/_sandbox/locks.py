"""Who may use a sandbox's machine, and when. Cells take turns; transfers run beside them, through a gate."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator

from firecell._errors import CapacityExceeded

DRAIN_S = 30.0


class ExecutionLock(asyncio.Lock):
    released_at = 0.0

    def release(self) -> None:
        self.released_at = time.monotonic()
        super().release()


class ReadersWriterLock:
    """Further contexts share it, and work on the whole sandbox has it alone. All are served in the order of asking."""

    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._sharers = 0
        self._is_empty = asyncio.Event()

    @contextlib.asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._door:
            self._sharers += 1
            self._is_empty.clear()
        try:
            yield
        finally:
            self._sharers -= 1
            if not self._sharers:
                self._is_empty.set()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """For the holder of the first kernel's turn."""
        async with self._door:
            if self._sharers:
                await self._is_empty.wait()
            yield


class Barrier:
    """Only the holder of the turn closes it. Transfers are counted by whether they change files."""

    def __init__(self) -> None:
        self.left_at = time.monotonic()
        self.reopened_at = 0.0
        # They hang up streams that stay open too long to be waited for.
        self.on_closed: set[Callable[[], None]] = set()
        self._users = 0
        self._inside: Counter[bool] = Counter()
        self._barred: set[bool] = set()
        self._changed = asyncio.Event()

    @property
    def is_in_use(self) -> bool:
        return self._inside.total() + self._users > 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The sandbox is not idle, though nothing need wait for this."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.left_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def enter(self, changes_files: bool) -> AsyncIterator[None]:
        while changes_files in self._barred:
            await self._changed.wait()
        self._inside[changes_files] += 1
        try:
            yield
        finally:
            self._inside[changes_files] -= 1
            self.left_at = time.monotonic()
            self._announce()

    @contextlib.asynccontextmanager
    async def closed(self, to_readers: bool, may_refuse: bool = True) -> AsyncIterator[None]:
        """New transfers wait, and those under way get some time to end."""
        before = self._barred
        self._barred = {True, not to_readers} | before
        try:
            try:
                async with asyncio.timeout(DRAIN_S):
                    while any(self._inside[kind] for kind in self._barred):
                        await self._changed.wait()
            except TimeoutError:
                if may_refuse:
                    raise CapacityExceeded(f"a file transfer did not end within {DRAIN_S:g} s; try again") from None
            for hang_up in list(self.on_closed) if to_readers else ():
                hang_up()
            yield
        finally:
            self._barred, self.reopened_at = before, time.monotonic()
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
