"""A streamed reply with keepalives."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from tornado.iostream import StreamClosedError

from firecell_gateway._web.handler import Handler

Send = Callable[[bytes], Awaitable[None]]


@contextlib.asynccontextmanager
async def kept_alive(response: Handler, keepalive: bytes, every_s: float) -> AsyncIterator[Send]:
    """Give a function that sends a piece, and meanwhile send `keepalive` every `every_s` seconds."""
    # Of two flushes that are under way, Tornado completes only the later.
    one_at_a_time = asyncio.Lock()

    async def send(piece: bytes) -> None:
        async with one_at_a_time:
            await response.send(piece)

    async def send_keepalives() -> None:
        with contextlib.suppress(StreamClosedError):
            while True:
                await asyncio.sleep(every_s)
                await send(keepalive)

    keepalives = asyncio.create_task(send_keepalives())
    try:
        yield send
    finally:
        keepalives.cancel()
