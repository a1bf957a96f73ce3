"""The asyncio interface. Each method does what the one of the same name on `Sandbox` does."""

import builtins
from collections.abc import AsyncIterator, Generator, Mapping, Sequence
from typing import Any, Self

from firecell._models.audit import AuditEntry
from firecell._models.checkpoints import Checkpoint, CheckpointRequest, ForkRequest, PauseRequest
from firecell._models.contexts import ContextInfo, Language
from firecell._models.executions import Event, Execution, ExecutionInfo, FollowQuery, OutputQuery, StreamName
from firecell._models.files import FileInfo
from firecell._models.network import Network, RequestedNetwork
from firecell._models.packages import Installation
from firecell._models.parsing import build_request
from firecell._models.paths import SandboxPath
from firecell._models.sandboxes import Limits, OnExpiry, SandboxInfo, SandboxRequest, SandboxUpdate, UsageSample
from firecell._models.tables import DEFAULT_PAGE_ROWS, FileFormat, Table
from firecell._models.variables import Variable, unpack_variables
from firecell._sdk import checkpoints, connection, local, operations, tables, transfers
from firecell._sdk.commands import AsyncCommands
from firecell._sdk.connection import Connection
from firecell._sdk.contexts import AsyncContexts
from firecell._sdk.keys import AsyncTokens
from firecell._sdk.local import LocalPath
from firecell._sdk.loop import BackgroundLoop, background_loop
from firecell._sdk.oversight import AsyncApprovals, AsyncAudit
from firecell._sdk.ports import AsyncPorts
from firecell._sdk.transfers import FileData
from firecell._sdk.watches import AsyncWatch


class AsyncSandbox:
    """It starts with `async with AsyncSandbox() as box`, or with `box = await AsyncSandbox()`."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        backend: str | None = None,
        image: str | None = None,
        env: Mapping[str, str] | None = None,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        limits: Limits | Mapping[str, float] | None = None,
        data: Sequence[str] | None = None,
        network: Network | Mapping[str, object] | None = None,
        pause_after: float | None = None,
        on_expiry: OnExpiry = "destroy",
        auto_resume: bool = True,
        checkpoint: Checkpoint | str | None = None,
        ca_file: LocalPath | None = None,
    ) -> None:
        request = build_request(
            SandboxRequest,
            image=image,
            env=env,
            ttl=ttl,
            metadata=metadata,
            limits=limits,
            data=data,
            network=network,
            pause_after=pause_after,
            on_expiry=on_expiry,
            auto_resume=auto_resume,
            checkpoint=checkpoints.reference(checkpoint),
        )
        self._arguments = (url, token, backend, request, ca_file)
        self._loop = background_loop()
        self._started: Connection | None = None
        self._created_here = True

    @classmethod
    async def connect(
        cls, sandbox_id: str, url: str | None = None, token: str | None = None, *, ca_file: LocalPath | None = None
    ) -> Self:
        started = await background_loop().wait_async(connection.attach(sandbox_id, url, token, ca_file))
        return cls._around(started, created_here=False)

    @classmethod
    def _around(cls, started: Connection, created_here: bool) -> Self:
        box = cls()
        box._started, box._created_here = started, created_here
        return box

    @property
    def id(self) -> str:
        return self._connection.id

    @property
    def files(self) -> "AsyncFiles":
        return AsyncFiles(self._loop, self._connection)

    @property
    def contexts(self) -> AsyncContexts:
        return AsyncContexts(self._connection.contexts())

    @property
    def executions(self) -> "AsyncExecutions":
        return AsyncExecutions(self._loop, self._connection)

    @property
    def checkpoints(self) -> "AsyncCheckpoints":
        return AsyncCheckpoints(self._loop, self._connection)

    @property
    def approvals(self) -> AsyncApprovals:
        return AsyncApprovals._of(self._connection.desk(), self.id)

    @property
    def tables(self) -> "AsyncTables":
        return AsyncTables(self._loop, self._connection)

    @property
    def ports(self) -> AsyncPorts:
        return AsyncPorts(self._connection.links())

    @property
    def commands(self) -> AsyncCommands:
        return AsyncCommands(self._loop, self._connection.commands())

    @property
    def tokens(self) -> AsyncTokens:
        return AsyncTokens(self._connection)

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        atomic: bool = False,
        accept_loss: bool = False,
        mask: bool = False,
        language: Language | None = None,
        context: ContextInfo | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Execution:
        request = operations.cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        return await self._loop.wait_async(self._connection.run(request, idempotency_key))

    async def stream(
        self,
        code: str,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        atomic: bool = False,
        accept_loss: bool = False,
        mask: bool = False,
        language: Language | None = None,
        context: ContextInfo | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Event]:
        request = operations.cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        events = self._connection.stream(request, idempotency_key)
        while event := await self._loop.wait_async(operations.next_event(events)):
            yield event

    async def submit(
        self,
        code: str,
        *,
        timeout: float | None = None,
        idempotency_key: str | None = None,
        atomic: bool = False,
        accept_loss: bool = False,
        mask: bool = False,
        language: Language | None = None,
        context: ContextInfo | str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> ExecutionInfo:
        request = operations.cell(code, timeout, atomic, accept_loss, mask, language, context, env)
        return await self._loop.wait_async(self._connection.submit(request, idempotency_key))

    async def install(
        self,
        *requirements: str | Sequence[str],
        upgrade: bool = False,
        index_url: str | None = None,
        timeout: float | None = None,
    ) -> Installation:
        request = operations.install_request(requirements, upgrade=upgrade, index_url=index_url, timeout=timeout)
        return await self._loop.wait_async(self._connection.install(request))

    async def notebook(self) -> str:
        return (await self._loop.wait_async(operations.joined(self._connection.notebook()))).decode()

    async def audit(self) -> list[AuditEntry]:
        return [entry async for entry in AsyncAudit._of(self._connection.desk(), self.id).entries(self.id)]

    async def usage(self) -> list[UsageSample]:
        return await self._loop.wait_async(self._connection.usage())

    async def variables(self) -> list[Variable]:
        return unpack_variables(await self._loop.wait_async(self._connection.variables()))

    async def interrupt(self) -> None:
        await self._loop.wait_async(self._connection.interrupt())

    async def restart(self) -> None:
        await self._loop.wait_async(self._connection.restart())

    async def checkpoint(self, name: str | None = None, *, accept_loss: bool = False) -> Checkpoint:
        request = build_request(CheckpointRequest, name=name, accept_loss=accept_loss)
        return await self._loop.wait_async(self._connection.checkpoint(request))

    async def rollback(self, checkpoint: Checkpoint | str) -> None:
        await self._loop.wait_async(checkpoints.roll_back(self._connection, checkpoint))

    async def fork(
        self,
        count: int = 1,
        *,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
        accept_loss: bool = False,
    ) -> list[Self]:
        request = build_request(ForkRequest, count=count, ttl=ttl, metadata=metadata, accept_loss=accept_loss)
        children = await self._loop.wait_async(self._connection.fork(request))
        return [self._around(child, created_here=True) for child in children]

    async def pause(self, *, accept_loss: bool = False, keep_memory: bool = True) -> SandboxInfo:
        request = build_request(PauseRequest, accept_loss=accept_loss, keep_memory=keep_memory)
        return await self._loop.wait_async(self._connection.pause(request))

    async def resume(self) -> SandboxInfo:
        return await self._loop.wait_async(self._connection.resume())

    async def export(self, destination: LocalPath) -> None:
        await self._loop.wait_async(local.save(self._connection.export(), destination))

    async def info(self) -> SandboxInfo:
        return await self._loop.wait_async(self._connection.info())

    async def set_network(
        self, allow: Sequence[str] = (), *, forwards: Mapping[str, str] | None = None, upstreams: Sequence[str] = ()
    ) -> None:
        request = build_request(RequestedNetwork, allow=allow, forwards=forwards or {}, upstreams=upstreams)
        await self._loop.wait_async(self._connection.set_network(request))

    async def set_ttl(self, ttl: float) -> None:
        await self._loop.wait_async(self._connection.update(build_request(SandboxUpdate, ttl=ttl)))

    async def close(self) -> None:
        if self._started:
            await self._loop.wait_async(operations.destroy(self._started))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._started = self._started or await self._loop.wait_async(connection.create(*self._arguments))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._created_here:
            await self._loop.wait_async(operations.leave(self._connection, error))

    @property
    def _connection(self) -> Connection:
        if self._started is None:
            raise RuntimeError(
                "this sandbox has not started: use `async with AsyncSandbox()` or `await AsyncSandbox()`"
            )
        return self._started


class AsyncExecutions:
    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    async def list(self) -> builtins.list[ExecutionInfo]:
        return await self._loop.wait_async(self._connection.executions())

    async def get(self, execution_id: str) -> Execution:
        return await self._loop.wait_async(self._connection.outcome(execution_id))

    async def follow(self, execution_id: str, *, skip: int = 0) -> AsyncIterator[Event]:
        events = self._connection.follow(execution_id, build_request(FollowQuery, skip=skip))
        while event := await self._loop.wait_async(operations.next_event(events)):
            yield event

    async def output(self, execution_id: str, stream: StreamName = "stdout") -> str:
        chunks = self._connection.output(execution_id, build_request(OutputQuery, stream=stream))
        return (await self._loop.wait_async(operations.joined(chunks))).decode()


class AsyncCheckpoints:
    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    async def list(self, *, of_all: bool = False) -> builtins.list[Checkpoint]:
        return await self._loop.wait_async(self._connection.checkpoints(of_all))

    async def delete(self, checkpoint: Checkpoint | str) -> None:
        await self._loop.wait_async(checkpoints.delete(self._connection, checkpoint))

    async def export(self, checkpoint: Checkpoint | str, destination: LocalPath) -> None:
        await self._loop.wait_async(checkpoints.export(self._connection, checkpoint, destination))


class AsyncTables:
    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    async def page(
        self, table: Table | str, *, offset: int = 0, limit: int = DEFAULT_PAGE_ROWS, column_offset: int = 0
    ) -> Table:
        return await self._loop.wait_async(tables.page(self._connection, table, offset, limit, column_offset))

    async def read(self, table: Table | str, format: FileFormat = "parquet") -> bytes:
        return await self._loop.wait_async(tables.read(self._connection, table, format))

    async def download(self, table: Table | str, destination: LocalPath, format: FileFormat | None = None) -> None:
        await self._loop.wait_async(tables.download(self._connection, table, destination, format))


class AsyncFiles:
    def __init__(self, loop: BackgroundLoop, connection: Connection) -> None:
        self._loop = loop
        self._connection = connection

    async def write(self, path: SandboxPath, data: FileData, *, metadata: Mapping[str, str] | None = None) -> None:
        await self._loop.wait_async(transfers.write(self._connection, path, data, metadata))

    async def read(self, path: SandboxPath) -> bytes:
        return await self._loop.wait_async(transfers.read(self._connection, path))

    async def upload(self, source: LocalPath, path: SandboxPath | None = None) -> None:
        await self._loop.wait_async(transfers.upload(self._connection, source, path))

    async def download(self, path: SandboxPath, destination: LocalPath) -> builtins.list[FileInfo]:
        return await self._loop.wait_async(transfers.download(self._connection, path, destination))

    async def stat(self, path: SandboxPath) -> FileInfo:
        return await self._loop.wait_async(transfers.stat(self._connection, path))

    async def make_folder(self, path: SandboxPath) -> None:
        await self._loop.wait_async(transfers.make_folder(self._connection, path))

    async def list(
        self, path: SandboxPath = "", *, recursive: bool = False, depth: int | None = None, details: bool = False
    ) -> builtins.list[FileInfo]:
        return await self._loop.wait_async(transfers.list_folder(self._connection, path, recursive, depth, details))

    def watch(self, path: SandboxPath = "", *, recursive: bool = False) -> AsyncWatch:
        return AsyncWatch(self._loop, self._connection.commands(), path, recursive)

    async def move(self, source: SandboxPath, destination: SandboxPath, *, overwrite: bool = False) -> None:
        await self._loop.wait_async(transfers.move(self._connection, source, destination, overwrite))

    async def delete(self, path: SandboxPath, *, recursive: bool = False) -> None:
        await self._loop.wait_async(transfers.delete(self._connection, path, recursive))
