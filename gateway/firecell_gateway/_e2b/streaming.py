"""A reply in pieces, with a sign of life whenever its time comes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from tornado.iostream import StreamClosedError

from firecell_gateway._web.handler import Handler

Send = Callable[[bytes], Awaitable[None]]


@contextlib.asynccontextmanager
async def kept_alive(response: Handler, sign: bytes, every_s: float) -> AsyncIterator[Send]:
    # Of two flushes that are under way, Tornado completes only the later.
    one_at_a_time = asyncio.Lock()

    async def send(piece: bytes) -> None:
        async with one_at_a_time:
            await response.send(piece)

    async def send_signs() -> None:
        with contextlib.suppress(StreamClosedError):
            while True:
                await asyncio.sleep(every_s)
                await send(sign)

    signs = asyncio.create_task(send_signs())
    try:
        yield send
    finally:
        signs.cancel()
