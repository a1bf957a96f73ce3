"""Run a cell, and give up on a gateway that has gone silent.

A cell may be silent for as long as its timeout and an approval take, so the gateway is asked whether it still has one.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

from firecell._errors import FirecellError, GatewayUnreachable
from firecell._models.executions import Event, Execution, ExecutionRequest
from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.loop import background_loop

Value = TypeVar("Value")

QUIET_S = 15.0
ANSWER_S = 15.0
# A large outcome can be on its way for some time after its cell has ended.
_MOST_QUIET_SPELLS_AFTER_THE_END = 8


class GatewaySilent(GatewayUnreachable):
    """Nothing more should be asked of it, since each request would wait in turn."""


def run(driver: SandboxDriver, request: ExecutionRequest) -> Execution:
    return background_loop().wait(_watched(driver, driver.run(request, None)))


def stream(driver: SandboxDriver, request: ExecutionRequest) -> Iterator[Event]:
    events = driver.stream(request, None)
    while event := background_loop().wait(_watched(driver, _next_event(events))):
        yield event


async def _watched(driver: SandboxDriver, work: Coroutine[Any, Any, Value]) -> Value:
    coming = asyncio.create_task(work)
    spells_after_the_end = 0
    try:
        while not (await asyncio.wait([coming], timeout=QUIET_S))[0]:
            try:
                cells = await asyncio.wait_for(driver.executions(), ANSWER_S)
            except (TimeoutError, GatewayUnreachable):
                if coming.done():
                    break
                raise GatewaySilent(f"the gateway stopped answering; {_left(driver)}") from None
            except FirecellError:
                # A refusal is an answer too. The cell's own stream will say what is wrong.
                cells = []
            is_going = any(cell.status in ("waiting", "running") for cell in cells)
            spells_after_the_end = 0 if is_going else spells_after_the_end + 1
            if spells_after_the_end >= _MOST_QUIET_SPELLS_AFTER_THE_END:
                raise GatewaySilent(f"the cell's outcome never came from the gateway; {_left(driver)}")
        return coming.result()
    finally:
        coming.cancel()


async def _next_event(events: AsyncIterator[Event]) -> Event | None:
    return await anext(events, None)


def _left(driver: SandboxDriver) -> str:
    return f"sandbox {driver.id} is left to its ttl, or to `firecell rm`"
