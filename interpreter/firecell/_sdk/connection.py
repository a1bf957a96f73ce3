"""What the SDK needs of a sandbox, embedded or remote, and the choice between the two."""

import os
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Protocol

from firecell._models.executions import Event, Execution, ExecutionRequest
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate


class Connection(Protocol):
    id: str

    async def info(self) -> SandboxInfo: ...

    async def update(self, update: SandboxUpdate) -> SandboxInfo: ...

    async def run(self, request: ExecutionRequest) -> Execution: ...

    def stream(self, request: ExecutionRequest) -> AsyncGenerator[Event]: ...

    async def interrupt(self) -> None: ...

    async def restart(self) -> None: ...

    async def destroy(self) -> None: ...

    async def write_file(self, path: str, chunks: AsyncIterable[bytes], size: int | None) -> None: ...

    def read_file(self, path: str) -> AsyncGenerator[bytes]: ...

    async def delete_file(self, path: str) -> None: ...


async def create(url: str | None, token: str | None, backend: str | None, request: SandboxRequest) -> Connection:
    wanted = backend or os.environ.get("FIRECELL_BACKEND") or "auto"
    # Passing a backend and no gateway asks for an embedded sandbox, whatever the environment says.
    if not (url or token or (os.environ.get("FIRECELL_URL") and not backend)):
        from firecell._sdk import embedded

        return await embedded.create(wanted, request)
    from firecell._sdk.remote import Gateway

    return await (await Gateway.at(url, token)).create(request, wanted)


async def attach(sandbox_id: str, url: str | None, token: str | None) -> Connection:
    from firecell._sdk.remote import Gateway, RemoteConnection

    connection = RemoteConnection(await Gateway.at(url, token), sandbox_id)
    await connection.info()
    return connection
