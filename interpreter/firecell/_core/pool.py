"""Sandboxes of the default shape, started ahead of need. Each is used once."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

from firecell._core.sandbox import LiveSandbox
from firecell._errors import FirecellError

_RETRY_S = 5.0
# Lets the first cell of the sandbox that was just taken have the CPU.
_REFILL_DELAY_S = 0.05

_log = logging.getLogger("firecell")


class Pool:
    def __init__(self, size: int, start: Callable[[], Awaitable[LiveSandbox]]) -> None:
        """They run no user's code, and so take up no capacity until they are claimed."""
        self._size = size
        self._start = start
        self._ready: deque[LiveSandbox] = deque()
        self._short = asyncio.Event()
        self._filler = asyncio.create_task(self._keep_full())

    def __len__(self) -> int:
        return len(self._ready)

    def take(self) -> LiveSandbox | None:
        self._short.set()
        return self._ready.popleft() if self._ready else None

    async def close(self) -> None:
        self._filler.cancel()
        await asyncio.wait([self._filler])
        await asyncio.gather(*(sandbox.destroy() for sandbox in list(self._ready)))

    async def _keep_full(self) -> None:
        while True:
            if len(self._ready) >= self._size:
                self._short.clear()
                await self._short.wait()
                await asyncio.sleep(_REFILL_DELAY_S)
                continue
            try:
                sandbox = await self._start()
            except FirecellError as error:
                _log.warning("cannot refill the pool: %s", error)
                await asyncio.sleep(_RETRY_S)
            else:
                sandbox.on_end = self._forget
                self._ready.append(sandbox)

    def _forget(self, sandbox: LiveSandbox) -> None:
        self._ready.remove(sandbox)
        self._short.set()
