"""`box.files.watch`, blocking and for asyncio."""

import asyncio
import contextlib
from typing import Self

from firecell._errors import InvalidRequest
from firecell._models.commands import WatchEvent, WatchQuery
from firecell._models.parsing import build_request
from firecell._models.paths import SandboxPath, as_text
from firecell._sdk.command_drivers import CommandDriver
from firecell._sdk.loop import BackgroundLoop


class _Listener:
    """Its methods run on the background loop. One task holds the watch, so a wait that is given up loses no event."""

    def __init__(self, driver: CommandDriver, path: SandboxPath, recursive: bool) -> None:
        self._driver = driver
        self._query = build_request(WatchQuery, path=as_text(path), recursive=recursive)
        self._task: asyncio.Task[None] | None = None
        self._is_open = False
        self._event: WatchEvent | None = None
        self._changed = asyncio.Event()

    async def open(self) -> None:
        self._task = task = asyncio.create_task(self._listen())
        task.add_done_callback(lambda _: self._announce())
        try:
            while not (self._is_open or task.done()):
                await self._changed.wait()
        finally:
            if not self._is_open:
                task.cancel()
        if not self._is_open:
            task.result()

    async def next(self, timeout_s: float | None) -> WatchEvent | None:
        if self._task is None:
            raise InvalidRequest("a watch has events only inside its `with` block")
        task = self._task
        async with asyncio.timeout(timeout_s):
            while not (self._event or task.done()):
                await self._changed.wait()
        event, self._event = self._event, None
        self._announce()
        return event or (None if task.cancelled() else task.result())

    async def close(self) -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()
            with contextlib.suppress(Exception, asyncio.CancelledError):
                await task

    async def _listen(self) -> None:
        async with self._driver.watch(self._query) as events:
            self._is_open = True
            self._announce()
            async for self._event in events:
                self._announce()
                while self._event:
                    await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


class Watch:
    """The changes in a folder, from the start of a `with` block on."""

    def __init__(self, loop: BackgroundLoop, driver: CommandDriver, path: SandboxPath, recursive: bool) -> None:
        self._loop = loop
        self._listener = _Listener(driver, path, recursive)

    def get(self, timeout: float | None = None) -> WatchEvent | None:
        """The next event, or None once the watch has ended. Raises TimeoutError, after which it can be asked again."""
        return self._loop.wait(self._listener.next(timeout))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> WatchEvent:
        if event := self.get():
            return event
        raise StopIteration

    def __enter__(self) -> Self:
        self._loop.wait(self._listener.open())
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.wait(self._listener.close())


class AsyncWatch:
    def __init__(self, loop: BackgroundLoop, driver: CommandDriver, path: SandboxPath, recursive: bool) -> None:
        self._loop = loop
        self._listener = _Listener(driver, path, recursive)

    async def get(self, timeout: float | None = None) -> WatchEvent | None:
        return await self._loop.wait_async(self._listener.next(timeout))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WatchEvent:
        if event := await self.get():
            return event
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        await self._loop.wait_async(self._listener.open())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._loop.wait_async(self._listener.close())
