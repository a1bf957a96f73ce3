"""A sandbox that this process runs itself."""

import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterable
from pathlib import Path

from firecell._backends import open_backend
from firecell._core.manager import Manager
from firecell._core.sandbox import LiveSandbox
from firecell._models.executions import Event, Execution, ExecutionRequest
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate
from firecell._sdk.loop import BackgroundLoop, background_loop


async def create(backend_name: str, request: SandboxRequest) -> "EmbeddedConnection":
    loop = background_loop()
    data_dir = os.environ.get("FIRECELL_DATA_DIR")

    async def open_manager() -> Manager:
        manager = Manager(await open_backend(backend_name, Path(data_dir) if data_dir else None))
        loop.at_exit(manager.close)
        return manager

    manager = await loop.shared((backend_name, data_dir), open_manager)
    sandbox = await manager.create(request)
    connection = EmbeddedConnection(manager, sandbox.id)
    # Once its last handle is gone, nothing could ever reach or destroy it.
    weakref.finalize(connection, _abandon, loop, sandbox).atexit = False
    return connection


def _abandon(loop: BackgroundLoop, sandbox: LiveSandbox) -> None:
    if loop.is_ours and sandbox.end_reason is None:
        loop.submit(sandbox.destroy())


class EmbeddedConnection:
    def __init__(self, manager: Manager, sandbox_id: str) -> None:
        self.id = sandbox_id
        self._manager = manager

    @property
    def _sandbox(self) -> LiveSandbox:
        return self._manager.get(self.id)

    async def info(self) -> SandboxInfo:
        return self._sandbox.info()

    async def update(self, update: SandboxUpdate) -> SandboxInfo:
        self._sandbox.set_ttl(update.ttl)
        return self._sandbox.info()

    async def run(self, request: ExecutionRequest) -> Execution:
        return await self._sandbox.run(request)

    async def stream(self, request: ExecutionRequest) -> AsyncGenerator[Event]:
        async for event in self._sandbox.stream(request):
            yield event

    async def interrupt(self) -> None:
        self._sandbox.interrupt()

    async def restart(self) -> None:
        await self._sandbox.restart()

    async def destroy(self) -> None:
        await self._sandbox.destroy()

    async def write_file(self, path: str, chunks: AsyncIterable[bytes], size: int | None) -> None:
        await self._sandbox.files.write(path, chunks, size)

    async def read_file(self, path: str) -> AsyncGenerator[bytes]:
        async with self._sandbox.files.read(path) as (_, chunks):
            async for chunk in chunks:
                yield chunk

    async def delete_file(self, path: str) -> None:
        await self._sandbox.files.delete(path)
