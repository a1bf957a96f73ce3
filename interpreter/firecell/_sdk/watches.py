"""`box.files.watch`."""

import asyncio
from typing import Self

from firecell._errors import InvalidRequest
from firecell._models.commands import WatchEvent, WatchQuery
from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.loop import BackgroundLoop
from firecell._sdk.twins import SandboxPart, blocking, on_loop
from firecell._util.tasks import Notifier, TaskScope


class _WatchBase(SandboxPart):
    """A watch that one task holds open on the background loop, so that a wait that is given up loses no event."""

    def __init__(self, loop: BackgroundLoop, driver: SandboxDriver, query: WatchQuery) -> None:
        super().__init__(loop, driver)
        self._query = query
        # `_open` and `get` raise the task's error.
        self._tasks = TaskScope("a watch", expected=(Exception,))
        self._task: asyncio.Task[None] | None = None
        self._is_open = False
        self._event: WatchEvent | None = None
        self._changed = Notifier()

    async def _open(self) -> None:
        self._task = task = self._tasks.spawn(self._listen())
        task.add_done_callback(self._changed.notify)
        try:
            await self._changed.wait_for(lambda: self._is_open or task.done())
        finally:
            if not self._is_open:
                task.cancel()
        if not self._is_open:
            task.result()

    async def _close(self) -> None:
        self._task = None
        await self._tasks.close()

    async def _listen(self) -> None:
        async with self._driver.files.watch(self._query) as events:
            self._is_open = True
            self._changed.notify()
            async for self._event in events:
                self._changed.notify()
                await self._changed.wait_for(lambda: not self._event)


class AsyncWatch(_WatchBase):
    """A `Watch` for asyncio."""

    @on_loop
    async def get(self, timeout: float | None = None) -> WatchEvent | None:
        """Wait for the next event, or None once the watch has ended. After a TimeoutError it can be called again."""
        if (task := self._task) is None:
            raise InvalidRequest("a watch has events only inside its `with` block")
        async with asyncio.timeout(timeout):
            await self._changed.wait_for(lambda: self._event or task.done())
        event, self._event = self._event, None
        self._changed.notify()
        return event or (None if task.cancelled() else task.result())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WatchEvent:
        if event := await self.get():
            return event
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        await self._loop.wait_async(self._open())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._loop.wait_async(self._close())


class Watch(_WatchBase):
    """The changes in a folder, from the start of a `with` block on."""

    get = blocking(AsyncWatch.get)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> WatchEvent:
        if event := self.get():
            return event
        raise StopIteration

    def __enter__(self) -> Self:
        self._loop.wait(self._open())
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.wait(self._close())
