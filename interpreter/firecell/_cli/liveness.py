"""Run a cell, and give up on a gateway that has gone silent.

A cell may be silent for as long as its timeout and an approval take, so the gateway is asked whether it still has one.
"""

import asyncio
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from firecell._errors import FirecellError, GatewayUnreachable
from firecell._models.executions import Event, Execution, ExecutionRequest
from firecell._sdk import operations
from firecell._sdk.connection import Connection
from firecell._sdk.loop import background_loop

Value = TypeVar("Value")

QUIET_S = 15.0
ANSWER_S = 15.0
# A large outcome can be on its way for some time after its cell has ended.
_MOST_QUIET_SPELLS_AFTER_THE_END = 8


class GatewaySilent(GatewayUnreachable):
    """Nothing more should be asked of it, since each request would wait in turn."""


def run(connection: Connection, request: ExecutionRequest) -> Execution:
    return background_loop().wait(_watched(connection, connection.run(request, None)))


def stream(connection: Connection, request: ExecutionRequest) -> Iterator[Event]:
    events = connection.stream(request, None)
    while event := background_loop().wait(_watched(connection, operations.next_event(events))):
        yield event


async def _watched(connection: Connection, work: Coroutine[Any, Any, Value]) -> Value:
    coming = asyncio.create_task(work)
    spells_after_the_end = 0
    try:
        while not (await asyncio.wait([coming], timeout=QUIET_S))[0]:
            try:
                cells = await asyncio.wait_for(connection.executions(), ANSWER_S)
            except (TimeoutError, GatewayUnreachable):
                if coming.done():
                    break
                raise GatewaySilent(f"the gateway stopped answering; {_left(connection)}") from None
            except FirecellError:
                # A refusal is an answer too. The cell's own stream will say what is wrong.
                cells = []
            is_going = any(cell.status in ("waiting", "running") for cell in cells)
            spells_after_the_end = 0 if is_going else spells_after_the_end + 1
            if spells_after_the_end >= _MOST_QUIET_SPELLS_AFTER_THE_END:
                raise GatewaySilent(f"the cell's outcome never came from the gateway; {_left(connection)}")
        return coming.result()
    finally:
        coming.cancel()


def _left(connection: Connection) -> str:
    return f"sandbox {connection.id} is left to its ttl, or to `firecell rm`"
