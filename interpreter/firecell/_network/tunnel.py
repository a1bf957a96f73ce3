"""Carry bytes both ways, unread."""

import asyncio

from firecell._network.ends import End

# A peer that has closed looks like one that has only finished sending, so silence must end the other direction.
_HALF_OPEN_S = 60.0


async def tunnel(guest: End, server: End) -> None:
    loop = asyncio.get_running_loop()

    async def pump(source: End, sink: End) -> None:
        while data := await source.read():
            await sink.write(data)
            if silence.when() is not None:
                put_off_the_end()
        await sink.write_eof()
        put_off_the_end()

    def put_off_the_end() -> None:
        if not silence.expired():
            silence.reschedule(loop.time() + _HALF_OPEN_S)

    async with asyncio.timeout(None) as silence, asyncio.TaskGroup() as pumps:
        pumps.create_task(pump(guest, server))
        pumps.create_task(pump(server, guest))
