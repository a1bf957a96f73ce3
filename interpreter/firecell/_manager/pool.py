"""The pool of sandboxes that are started ahead of need. Each is used once."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from firecell._errors import FirecellError
from firecell._sandbox.sandbox import LiveSandbox
from firecell._util.tasks import TaskScope

_RETRY_S = 5.0
# The first cell of the sandbox that was just taken has the CPU for this long at most, and then its reply does.
_FIRST_CELL_S, _REPLY_S = 0.5, 0.02

_log = logging.getLogger("firecell")


class Pool:
    """A few ready sandboxes of one spec. They run no user's code, and so count against no capacity until taken."""

    def __init__(self, size: int, start: Callable[[], Awaitable[LiveSandbox]]) -> None:
        self._size = size
        self._start = start
        self._ready: deque[LiveSandbox] = deque()
        self._is_short = asyncio.Event()
        self._first_cell_ended: asyncio.Event | None = None
        self._tasks = TaskScope("the pool")
        self._tasks.spawn(self._keep_full())

    def __len__(self) -> int:
        return len(self._ready)

    def take(self) -> LiveSandbox | None:
        self._is_short.set()
        if not self._ready:
            return None
        self._first_cell_ended = (sandbox := self._ready.popleft()).has_worked
        return sandbox

    async def close(self) -> None:
        await self._tasks.close()
        for sandbox in self._ready:
            self._tasks.spawn(sandbox.destroy())
        await self._tasks.join()

    async def _keep_full(self) -> None:
        while True:
            if len(self._ready) >= self._size:
                self._is_short.clear()
                await self._is_short.wait()
                await self._yield_to_first_cell()
                continue
            try:
                sandbox = await self._start()
            except Exception as error:
                _log.warning("cannot refill the pool: %s", error, exc_info=not isinstance(error, FirecellError))
                await asyncio.sleep(_RETRY_S)
            else:
                sandbox.on_end = self._forget
                self._ready.append(sandbox)

    async def _yield_to_first_cell(self) -> None:
        if ended := self._first_cell_ended:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _FIRST_CELL_S)
        await asyncio.sleep(_REPLY_S)

    def _forget(self, sandbox: LiveSandbox) -> None:
        # One that was taken may end before it has an owner.
        with contextlib.suppress(ValueError):
            self._ready.remove(sandbox)
        self._is_short.set()
