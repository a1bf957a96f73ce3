"""Long work in small steps. The agent has one thread, and work on files must not keep it from the relay."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

Step = TypeVar("Step")

_STEPS_BETWEEN_PAUSES = 256


async def paced(steps: Iterable[Step]) -> AsyncIterator[Step]:
    """Yield each step, and let other tasks run from time to time."""
    for count, step in enumerate(steps, 1):
        yield step
        if count % _STEPS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)


async def run_paced(steps: Iterable[object]) -> None:
    async for _ in paced(steps):
        pass
