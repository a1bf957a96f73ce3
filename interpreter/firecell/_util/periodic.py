"""Background work that is repeated for as long as its owner lives."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

_log = logging.getLogger("firecell")


async def repeat(
    step: Callable[[], Awaitable[object]], interval_s: float, what: str, expected: tuple[type[Exception], ...] = ()
) -> None:
    """Run a step now and after each interval, whatever it raises.

    A failure that repeats itself is logged once, with its traceback unless it is `expected`.
    """
    failure = None
    while True:
        try:
            await step()
            failure = None
        except Exception as error:
            if failure != (failure := repr(error)):
                _log.warning("cannot %s, and will try again: %s", what, error, exc_info=not isinstance(error, expected))
        await asyncio.sleep(interval_s)
