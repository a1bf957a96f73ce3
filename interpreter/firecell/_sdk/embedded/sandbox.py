"""The driver of a sandbox that this process runs itself."""

import asyncio
import weakref
from collections.abc import AsyncGenerator

from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._models.callers import OPERATOR
from firecell._models.checkpoints import Checkpoint, CheckpointRequest, ForkRequest, PauseRequest, RollbackRequest
from firecell._models.executions import Event, Execution, ExecutionInfo, ExecutionRequest, FollowQuery, OutputQuery
from firecell._models.network import RequestedNetwork
from firecell._models.packages import Installation, InstallRequest
from firecell._models.sandboxes import SandboxInfo, SandboxUpdate, UsageSample
from firecell._models.tables import DownloadQuery, PageQuery, Table
from firecell._models.variables import Variables
from firecell._sandbox.packages import install
from firecell._sandbox.sandbox import LiveSandbox
from firecell._sdk.embedded.parts import EmbeddedAudit, EmbeddedCommands, EmbeddedContexts, EmbeddedFiles, EmbeddedLinks
from firecell._sdk.loop import BackgroundLoop, background_loop


def owning_driver(manager: Manager, sandbox: LiveSandbox) -> "EmbeddedSandbox":
    """Make a driver that destroys its sandbox when it is collected, since nothing else could then reach that."""
    driver = EmbeddedSandbox(manager, sandbox.id)
    weakref.finalize(driver, _destroy_orphan, background_loop(), sandbox).atexit = False
    return driver


def _destroy_orphan(loop: BackgroundLoop, sandbox: LiveSandbox) -> None:
    if loop.is_ours and sandbox.end_reason is None:
        loop.submit(sandbox.destroy())


class EmbeddedSandbox:
    def __init__(self, manager: Manager, sandbox_id: str) -> None:
        self.id = sandbox_id
        self._manager = manager

    @property
    def _sandbox(self) -> LiveSandbox:
        (sandbox := self._manager.get(self.id)).note_request(OPERATOR, asyncio.current_task())
        return sandbox

    @property
    def files(self) -> EmbeddedFiles:
        return EmbeddedFiles(lambda: self._sandbox)

    @property
    def commands(self) -> EmbeddedCommands:
        return EmbeddedCommands(lambda: self._sandbox)

    @property
    def contexts(self) -> EmbeddedContexts:
        return EmbeddedContexts(lambda: self._sandbox)

    @property
    def links(self) -> EmbeddedLinks:
        return EmbeddedLinks(self._manager, self.id)

    @property
    def audit(self) -> EmbeddedAudit:
        return EmbeddedAudit(self._manager)

    async def install(self, request: InstallRequest) -> Installation:
        return await install(self._sandbox, request)

    async def info(self) -> SandboxInfo:
        return self._sandbox.info()

    async def update(self, update: SandboxUpdate) -> SandboxInfo:
        self._sandbox.set_ttl(update.ttl)
        return self._sandbox.info()

    async def set_network(self, request: RequestedNetwork) -> SandboxInfo:
        return await self._sandbox.set_network(request.policy(), may_widen=True)

    async def submit(self, request: ExecutionRequest, key: str | None) -> ExecutionInfo:
        return self._sandbox.executions.submit(request, key)

    async def run(self, request: ExecutionRequest, key: str | None) -> Execution:
        return await self._sandbox.executions.run(request, key)

    async def stream(self, request: ExecutionRequest, key: str | None) -> AsyncGenerator[Event]:
        _, events = self._sandbox.executions.stream(request, key)
        async for event in events:
            yield event

    async def executions(self) -> list[ExecutionInfo]:
        return self._sandbox.executions.all()

    async def outcome(self, execution_id: str) -> Execution:
        return await self._sandbox.executions.outcome(execution_id)

    async def follow(self, execution_id: str, query: FollowQuery) -> AsyncGenerator[Event]:
        async for event in self._sandbox.executions.follow(execution_id, query.skip):
            yield event

    async def output(self, execution_id: str, query: OutputQuery) -> AsyncGenerator[bytes]:
        async for chunk in self._sandbox.executions.output(execution_id, query.stream):
            yield chunk

    async def notebook(self) -> AsyncGenerator[bytes]:
        async for chunk in self._sandbox.executions.notebook():
            yield chunk

    async def variables(self) -> Variables:
        return await self._sandbox.queries.variables()

    async def table_page(self, handle: str, query: PageQuery) -> Table:
        return await self._sandbox.queries.page(handle, query)

    async def table_file(self, handle: str, query: DownloadQuery) -> AsyncGenerator[bytes]:
        async with self._sandbox.queries.download(handle, query) as chunks:
            async for chunk in chunks:
                yield chunk

    async def interrupt(self) -> None:
        self._sandbox.interrupt()

    async def restart(self) -> None:
        await self._sandbox.restart()

    async def destroy(self) -> None:
        await self._sandbox.destroy()

    async def checkpoint(self, request: CheckpointRequest) -> Checkpoint:
        return await self._sandbox.checkpoint(request)

    async def checkpoints(self, of_all: bool) -> list[Checkpoint]:
        return self._manager.checkpoints.of(None if of_all else self.id)

    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        await self._manager.checkpoints.delete(checkpoint_id)

    async def export_checkpoint(self, checkpoint_id: str) -> AsyncGenerator[bytes]:
        async for chunk in CallerView(self._manager, OPERATOR).export_checkpoint(checkpoint_id):
            yield chunk

    async def roll_back(self, request: RollbackRequest) -> None:
        await self._sandbox.roll_back(request.checkpoint)

    async def fork(self, request: ForkRequest) -> list["EmbeddedSandbox"]:
        children = await self._manager.fork(self._sandbox, request, if_unclaimed=self._manager.destroy_soon)
        return [owning_driver(self._manager, child) for child in children]

    async def pause(self, request: PauseRequest) -> SandboxInfo:
        return await self._sandbox.pause(request.accept_loss, request.keep_memory)

    async def resume(self) -> SandboxInfo:
        return await self._sandbox.resume()

    async def export(self) -> AsyncGenerator[bytes]:
        async for chunk in self._sandbox.export():
            yield chunk

    async def usage(self) -> list[UsageSample]:
        return await self._sandbox.usage.samples()
