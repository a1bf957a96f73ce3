"""Sandboxes of the default shape, started ahead of need. Each is used once."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from firecell._errors import FirecellError
from firecell._sandbox.sandbox import LiveSandbox

_RETRY_S = 5.0
# The first cell of the sandbox that was just taken has the CPU for this long at most, and then its reply does.
_FIRST_CELL_S, _REPLY_S = 0.5, 0.02

_log = logging.getLogger("firecell")


class Pool:
    def __init__(self, size: int, start: Callable[[], Awaitable[LiveSandbox]]) -> None:
        """They run no user's code, and so take up no capacity until they are claimed."""
        self._size = size
        self._start = start
        self._ready: deque[LiveSandbox] = deque()
        self._short = asyncio.Event()
        self._first_cell_ended: asyncio.Event | None = None
        self._filler = asyncio.create_task(self._keep_full())

    def __len__(self) -> int:
        return len(self._ready)

    def take(self) -> LiveSandbox | None:
        self._short.set()
        if not self._ready:
            return None
        self._first_cell_ended = (sandbox := self._ready.popleft()).has_worked
        return sandbox

    async def close(self) -> None:
        self._filler.cancel()
        await asyncio.wait([self._filler])
        await asyncio.gather(*(sandbox.destroy() for sandbox in list(self._ready)))

    async def _keep_full(self) -> None:
        while True:
            if len(self._ready) >= self._size:
                self._short.clear()
                await self._short.wait()
                await self._give_way()
                continue
            try:
                sandbox = await self._start()
            except FirecellError as error:
                _log.warning("cannot refill the pool: %s", error)
                await asyncio.sleep(_RETRY_S)
            else:
                sandbox.on_end = self._forget
                self._ready.append(sandbox)

    async def _give_way(self) -> None:
        if ended := self._first_cell_ended:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _FIRST_CELL_S)
        await asyncio.sleep(_REPLY_S)

    def _forget(self, sandbox: LiveSandbox) -> None:
        # One that was taken may end before it has an owner.
        with contextlib.suppress(ValueError):
            self._ready.remove(sandbox)
        self._short.set()
