"""Short work that waits for the disk, which must not hold up the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


def off_the_loop(work: Callable[[], Value]) -> asyncio.Future[Value]:
    """Once a program's main thread has ended, no executor takes work, so it is done here and now."""
    loop = asyncio.get_running_loop()
    try:
        return loop.run_in_executor(None, work)
    except RuntimeError as error:
        # After any other refusal the work is still queued, and would be done twice.
        if "shutdown" not in str(error):
            raise
    outcome = loop.create_future()
    outcome.set_result(work())
    return outcome
