"""What the SDK needs of a sandbox, embedded or remote, and the choice between the two."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from typing import Protocol

from firecell._models.checkpoints import Checkpoint, CheckpointRequest, ForkRequest, PauseRequest, RollbackRequest
from firecell._models.executions import Event, Execution, ExecutionInfo, ExecutionRequest, FollowQuery, OutputQuery
from firecell._models.files import DeleteQuery, FileInfo, Listing, ListQuery, MoveRequest
from firecell._models.network import RequestedNetwork
from firecell._models.packages import Installation, InstallRequest
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate, UsageSample
from firecell._models.tables import DownloadQuery, PageQuery, Table
from firecell._models.variables import Variables
from firecell._sdk.command_drivers import CommandDriver
from firecell._sdk.contexts import ContextLine
from firecell._sdk.local import LocalPath
from firecell._sdk.oversight import Desk
from firecell._sdk.ports import Links


class Connection(Protocol):
    id: str

    def commands(self) -> CommandDriver: ...

    def desk(self) -> Desk:
        """It works after the sandbox has ended."""

    def links(self) -> Links: ...

    async def install(self, request: InstallRequest) -> Installation: ...

    def contexts(self) -> ContextLine: ...

    async def info(self) -> SandboxInfo: ...

    async def update(self, update: SandboxUpdate) -> SandboxInfo: ...

    async def set_network(self, request: RequestedNetwork) -> SandboxInfo: ...

    async def submit(self, request: ExecutionRequest, key: str | None) -> ExecutionInfo: ...

    async def run(self, request: ExecutionRequest, key: str | None) -> Execution: ...

    def stream(self, request: ExecutionRequest, key: str | None) -> AsyncGenerator[Event]: ...

    async def executions(self) -> list[ExecutionInfo]: ...

    async def outcome(self, execution_id: str) -> Execution: ...

    def follow(self, execution_id: str, query: FollowQuery) -> AsyncGenerator[Event]: ...

    def output(self, execution_id: str, query: OutputQuery) -> AsyncGenerator[bytes]: ...

    def notebook(self) -> AsyncGenerator[bytes]: ...

    async def variables(self) -> Variables: ...

    async def table_page(self, handle: str, query: PageQuery) -> Table: ...

    def table_file(self, handle: str, query: DownloadQuery) -> AsyncGenerator[bytes]: ...

    async def interrupt(self) -> None: ...

    async def restart(self) -> None: ...

    async def destroy(self) -> None: ...

    async def checkpoint(self, request: CheckpointRequest) -> Checkpoint: ...

    async def checkpoints(self, of_all: bool) -> list[Checkpoint]:
        """Like the two below, it works after the sandbox has ended."""

    async def delete_checkpoint(self, checkpoint_id: str) -> None: ...

    def export_checkpoint(self, checkpoint_id: str) -> AsyncGenerator[bytes]: ...

    async def roll_back(self, request: RollbackRequest) -> None: ...

    async def fork(self, request: ForkRequest) -> Sequence["Connection"]: ...

    async def pause(self, request: PauseRequest) -> SandboxInfo: ...

    async def resume(self) -> SandboxInfo: ...

    def export(self) -> AsyncGenerator[bytes]: ...

    async def write_file(
        self,
        path: str,
        chunks: AsyncIterable[bytes],
        size: int | None,
        metadata: Mapping[str, str] | None = None,
        mode: int | None = None,
    ) -> None: ...

    def read_file(self, path: str) -> AsyncGenerator[bytes]: ...

    async def delete_file(self, path: str, query: DeleteQuery) -> None: ...

    async def list_folder(self, folder: str, query: ListQuery) -> Listing: ...

    async def stat(self, path: str) -> FileInfo: ...

    async def usage(self) -> list[UsageSample]: ...

    async def make_folder(self, folder: str, mode: int | None = None) -> None: ...

    async def move(self, request: MoveRequest) -> None: ...


async def create(
    url: str | None, token: str | None, backend: str | None, request: SandboxRequest, ca_file: LocalPath | None
) -> Connection:
    wanted = backend or os.environ.get("FIRECELL_BACKEND") or "auto"
    # Passing a backend and no gateway asks for an embedded sandbox, whatever the environment says.
    if not (url or token or (os.environ.get("FIRECELL_URL") and not backend)):
        from firecell._sdk import embedded

        return await embedded.create(wanted, request)
    from firecell._sdk.remote import Gateway

    return await (await Gateway.at(url, token, ca_file)).create(request, wanted)


async def attach(sandbox_id: str, url: str | None, token: str | None, ca_file: LocalPath | None) -> Connection:
    from firecell._sdk.remote import Gateway, RemoteConnection

    connection = RemoteConnection(await Gateway.at(url, token, ca_file), sandbox_id)
    await connection.info()
    return connection
