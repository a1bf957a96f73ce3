"""The driver of a sandbox on a gateway."""

from collections.abc import AsyncGenerator
from typing import Self

import msgspec

from firecell._errors import BackendUnavailable, ExecutionNotFound
from firecell._models.checkpoints import (
    Checkpoint,
    CheckpointQuery,
    CheckpointRequest,
    ForkRequest,
    PauseRequest,
    RollbackRequest,
)
from firecell._models.executions import (
    Event,
    Execution,
    ExecutionInfo,
    ExecutionRequest,
    FetchQuery,
    FollowQuery,
    OutputQuery,
)
from firecell._models.network import RequestedNetwork
from firecell._models.packages import Installation, InstallRequest
from firecell._models.parsing import checked_idempotency_key
from firecell._models.sandboxes import SandboxInfo, SandboxRequest, SandboxUpdate, UsageSample
from firecell._models.tables import DownloadQuery, PageQuery, Table
from firecell._models.variables import Variables
from firecell._sdk.remote.gateway import GatewayClient, path_segment, query_string
from firecell._sdk.remote.parts import RemoteAudit, RemoteCommands, RemoteContexts, RemoteFiles, RemoteLinks


class RemoteSandbox:
    def __init__(self, gateway: GatewayClient, sandbox_id: str) -> None:
        self.id = sandbox_id
        self.gateway = gateway
        self.path = f"/sandboxes/{path_segment(sandbox_id)}"

    @classmethod
    async def create(cls, gateway: GatewayClient, request: SandboxRequest, backend: str) -> Self:
        """Create a sandbox, and destroy it again if the gateway's backend is not the one that was asked for."""
        info = await gateway.call("POST", "/sandboxes", SandboxInfo, request, may_wait=request.checkpoint is not None)
        sandbox = cls(gateway, info.id)
        if backend not in ("auto", info.backend):
            await sandbox.destroy()
            raise BackendUnavailable(f"the {backend} backend was asked for, and the gateway's is {info.backend}")
        return sandbox

    @property
    def files(self) -> RemoteFiles:
        return RemoteFiles(self.gateway, self.path)

    @property
    def commands(self) -> RemoteCommands:
        return RemoteCommands(self.gateway, self.path)

    @property
    def contexts(self) -> RemoteContexts:
        return RemoteContexts(self.gateway, self.path)

    @property
    def links(self) -> RemoteLinks:
        return RemoteLinks(self.gateway, self.path)

    @property
    def audit(self) -> RemoteAudit:
        return RemoteAudit(self.gateway)

    async def install(self, request: InstallRequest) -> Installation:
        return await self.gateway.call("POST", f"{self.path}/packages", Installation, request, may_wait=True)

    async def info(self) -> SandboxInfo:
        return await self.gateway.call("GET", self.path, SandboxInfo)

    async def update(self, update: SandboxUpdate) -> SandboxInfo:
        return await self.gateway.call("PATCH", self.path, SandboxInfo, update)

    async def set_network(self, request: RequestedNetwork) -> SandboxInfo:
        return await self.gateway.call("PUT", f"{self.path}/network", SandboxInfo, request)

    async def submit(self, request: ExecutionRequest, key: str | None) -> ExecutionInfo:
        headers = {"Prefer": "respond-async", **_key_header(key)}
        return await self.gateway.call("POST", f"{self.path}/executions", ExecutionInfo, request, headers)

    async def run(self, request: ExecutionRequest, key: str | None) -> Execution:
        path = f"{self.path}/executions"
        return await self.gateway.call("POST", path, Execution, request, _key_header(key), may_wait=True)

    def stream(self, request: ExecutionRequest, key: str | None) -> AsyncGenerator[Event]:
        return self.gateway.events("POST", f"{self.path}/executions", msgspec.json.encode(request), _key_header(key))

    async def executions(self) -> list[ExecutionInfo]:
        return await self.gateway.call("GET", f"{self.path}/executions", list[ExecutionInfo])

    async def outcome(self, execution_id: str) -> Execution:
        path = self._execution_path(execution_id) + query_string(FetchQuery(wait=True))
        return await self.gateway.call("GET", path, Execution, may_wait=True)

    def follow(self, execution_id: str, query: FollowQuery) -> AsyncGenerator[Event]:
        return self.gateway.events("GET", f"{self._execution_path(execution_id)}/events{query_string(query)}", None, {})

    def output(self, execution_id: str, query: OutputQuery) -> AsyncGenerator[bytes]:
        return self.gateway.download(f"{self._execution_path(execution_id)}/output{query_string(query)}")

    def notebook(self) -> AsyncGenerator[bytes]:
        return self.gateway.download(f"{self.path}/notebook")

    async def variables(self) -> Variables:
        return await self.gateway.call("GET", f"{self.path}/variables", Variables, may_wait=True)

    async def table_page(self, handle: str, query: PageQuery) -> Table:
        path = f"{self.path}/tables/{path_segment(handle)}{query_string(query)}"
        return await self.gateway.call("GET", path, Table, may_wait=True)

    def table_file(self, handle: str, query: DownloadQuery) -> AsyncGenerator[bytes]:
        return self.gateway.download(
            f"{self.path}/tables/{path_segment(handle)}/file{query_string(query)}", may_wait=True
        )

    async def interrupt(self) -> None:
        await self.gateway.call("POST", f"{self.path}/interrupt", type(None))

    async def restart(self) -> None:
        await self.gateway.call("POST", f"{self.path}/restart", type(None))

    async def destroy(self) -> None:
        await self.gateway.call("DELETE", self.path, type(None))

    async def checkpoint(self, request: CheckpointRequest) -> Checkpoint:
        return await self.gateway.call("POST", f"{self.path}/checkpoints", Checkpoint, request, may_wait=True)

    async def checkpoints(self, of_all: bool) -> list[Checkpoint]:
        query = query_string(CheckpointQuery(sandbox=None if of_all else self.id))
        return await self.gateway.call("GET", f"/checkpoints{query}", list[Checkpoint])

    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        await self.gateway.call("DELETE", f"/checkpoints/{path_segment(checkpoint_id)}", type(None))

    def export_checkpoint(self, checkpoint_id: str) -> AsyncGenerator[bytes]:
        return self.gateway.download(f"/checkpoints/{path_segment(checkpoint_id)}/export")

    async def roll_back(self, request: RollbackRequest) -> None:
        await self.gateway.call("POST", f"{self.path}/rollback", SandboxInfo, request, may_wait=True)

    async def fork(self, request: ForkRequest) -> list["RemoteSandbox"]:
        children = await self.gateway.call("POST", f"{self.path}/fork", list[SandboxInfo], request, may_wait=True)
        return [RemoteSandbox(self.gateway, child.id) for child in children]

    async def pause(self, request: PauseRequest) -> SandboxInfo:
        return await self.gateway.call("POST", f"{self.path}/pause", SandboxInfo, request, may_wait=True)

    async def resume(self) -> SandboxInfo:
        return await self.gateway.call("POST", f"{self.path}/resume", SandboxInfo, may_wait=True)

    def export(self) -> AsyncGenerator[bytes]:
        return self.gateway.download(f"{self.path}/export")

    async def usage(self) -> list[UsageSample]:
        return await self.gateway.call("GET", f"{self.path}/usage", list[UsageSample])

    def _execution_path(self, execution_id: str) -> str:
        if not execution_id:
            raise ExecutionNotFound("this sandbox has no execution ''")
        return f"{self.path}/executions/{path_segment(execution_id)}"


def _key_header(key: str | None) -> dict[str, str]:
    return {"Idempotency-Key": checked} if (checked := checked_idempotency_key(key)) else {}
