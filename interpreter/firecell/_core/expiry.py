"""Pause a sandbox whose ttl has run out, in place of ending it. The ttl still bounds how long its code runs."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Protocol

from firecell._core.callers import current_origin
from firecell._errors import FirecellError

_GRACE_S = 1.0
# Ending a kernel loses the variables that the pause is to keep, so a busy host gets ample time.
_INTERRUPTS = 10

# It pauses the sandbox in its turn, and calls what it is given once that turn has come.
Pause = Callable[[Callable[[], object]], Awaitable[object]]


class Stoppable(Protocol):
    async def stop_code(self, by_force: bool) -> None: ...


async def pause_at_expiry(sandbox: Stoppable, pause: Pause, fail: Callable[[str], None]) -> None:
    # A timer's context still names whoever set it.
    current_origin.set(None)
    stopping = asyncio.create_task(_stop_all_ahead(sandbox))
    try:
        await pause(stopping.cancel)
    except FirecellError as error:
        fail(f"its ttl expired, and it could not be paused: {error}")
    finally:
        stopping.cancel()


async def _stop_all_ahead(sandbox: Stoppable) -> None:
    for attempt in itertools.count():
        with contextlib.suppress(FirecellError):
            await sandbox.stop_code(by_force=attempt >= _INTERRUPTS)
        await asyncio.sleep(_GRACE_S)
