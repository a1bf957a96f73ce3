"""`box.executions`."""

import builtins
from collections.abc import AsyncIterator

from firecell._models.executions import Event, Execution, ExecutionInfo, FollowQuery, OutputQuery, StreamName
from firecell._models.parsing import build_request
from firecell._sdk.drivers import read_all
from firecell._sdk.twins import SandboxPart, blocking, on_loop


class AsyncExecutions(SandboxPart):
    """`Executions` for asyncio."""

    @on_loop
    async def list(self) -> builtins.list[ExecutionInfo]:
        """List the cells, oldest first, including those that are running or waiting."""
        return await self._driver.executions()

    @on_loop
    async def get(self, execution_id: str) -> Execution:
        """Wait for a cell to end, and return its outcome."""
        return await self._driver.outcome(execution_id)

    @on_loop
    def follow(self, execution_id: str, *, skip: int = 0) -> AsyncIterator[Event]:
        """Yield a cell's events after the first `skip`, waiting for those that are still to come."""
        return self._driver.follow(execution_id, build_request(FollowQuery, skip=skip))

    @on_loop
    async def output(self, execution_id: str, stream: StreamName = "stdout") -> str:
        """Return the text that a cell has written so far, without the cut that its Execution may have."""
        return (await read_all(self._driver.output(execution_id, build_request(OutputQuery, stream=stream)))).decode()


class Executions(SandboxPart):
    """The cells that a sandbox was sent, by any client."""

    list = blocking(AsyncExecutions.list)
    get = blocking(AsyncExecutions.get)
    follow = blocking(AsyncExecutions.follow)
    output = blocking(AsyncExecutions.output)
