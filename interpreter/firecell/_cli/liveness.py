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
_MAX_POLLS_AFTER_END = 8


class GatewaySilent(GatewayUnreachable):
    """The gateway has stopped answering. Nothing more should be asked of it, since each request would wait in turn."""


def run(driver: SandboxDriver, request: ExecutionRequest) -> Execution:
    return background_loop().wait(_while_alive(driver, driver.run(request, None)))


def stream(driver: SandboxDriver, request: ExecutionRequest) -> Iterator[Event]:
    events = driver.stream(request, None)
    while event := background_loop().wait(_while_alive(driver, _next_event(events))):
        yield event


async def _while_alive(driver: SandboxDriver, work: Coroutine[Any, Any, Value]) -> Value:
    task = asyncio.create_task(work)
    polls_after_end = 0
    try:
        while not (await asyncio.wait([task], timeout=QUIET_S))[0]:
            try:
                cells = await asyncio.wait_for(driver.executions(), ANSWER_S)
            except (TimeoutError, GatewayUnreachable):
                if task.done():
                    break
                raise GatewaySilent(f"the gateway stopped answering; {_orphan_notice(driver)}") from None
            except FirecellError:
                # A refusal is an answer too. The cell's own stream will say what is wrong.
                cells = []
            is_unfinished = any(cell.status in ("waiting", "running") for cell in cells)
            polls_after_end = 0 if is_unfinished else polls_after_end + 1
            if polls_after_end >= _MAX_POLLS_AFTER_END:
                raise GatewaySilent(f"the cell's outcome never came from the gateway; {_orphan_notice(driver)}")
        return task.result()
    finally:
        task.cancel()


async def _next_event(events: AsyncIterator[Event]) -> Event | None:
    return await anext(events, None)


def _orphan_notice(driver: SandboxDriver) -> str:
    return f"sandbox {driver.id} is left to its ttl, or to `firecell rm`"
