"""The drivers of an embedded sandbox's files, commands, contexts, links and audit trail. The caller is the operator."""

import builtins
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping
from typing import TYPE_CHECKING

from firecell._manager.manager import Manager
from firecell._manager.view import CallerView
from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, AuditPage, AuditQuery
from firecell._models.callers import OPERATOR
from firecell._models.commands import (
    AfterQuery,
    CommandEvent,
    CommandInfo,
    CommandRequest,
    CommandResult,
    SignalRequest,
    StartEvent,
    TerminalSize,
    WatchQuery,
)
from firecell._models.contexts import ContextInfo, ContextRequest
from firecell._models.files import DeleteQuery, FileInfo, Listing, ListQuery, MoveRequest
from firecell._models.ports import Link, LinkRequest, NewLink
from firecell._sandbox.commands.service import CommandEvents
from firecell._sandbox.sandbox import LiveSandbox
from firecell._sdk.drivers import OpenWatch
from firecell._sdk.loop import background_loop

if TYPE_CHECKING:
    from firecell._ingress.link_server import LinkServer


class _EmbeddedPart:
    def __init__(self, sandbox: Callable[[], LiveSandbox]) -> None:
        """`sandbox` looks the sandbox up for each call, and raises once it has ended."""
        self._sandbox = sandbox


class EmbeddedFiles(_EmbeddedPart):
    async def write(
        self,
        path: str,
        chunks: AsyncIterable[bytes],
        size: int | None,
        metadata: Mapping[str, str] | None,
        mode: int | None,
    ) -> None:
        await self._sandbox().files.write(path, chunks, size, metadata, mode)

    async def read(self, path: str) -> AsyncGenerator[bytes]:
        async with self._sandbox().files.read(path) as (_, chunks):
            async for chunk in chunks:
                yield chunk

    async def delete(self, path: str, query: DeleteQuery) -> None:
        await self._sandbox().files.delete(path, query.recursive)

    async def list(self, folder: str, query: ListQuery) -> Listing:
        return await self._sandbox().files.list(folder, query)

    async def stat(self, path: str) -> FileInfo:
        return await self._sandbox().files.stat(path)

    async def make_folder(self, folder: str, mode: int | None = None) -> None:
        await self._sandbox().files.make_folder(folder, mode)

    async def move(self, request: MoveRequest) -> None:
        await self._sandbox().files.move(request)

    def watch(self, query: WatchQuery) -> OpenWatch:
        return self._sandbox().commands.watch(query)


class EmbeddedCommands(_EmbeddedPart):
    async def run(self, request: CommandRequest) -> CommandResult:
        return await self._sandbox().commands.run(request)

    async def start(self, request: CommandRequest) -> CommandInfo:
        return await self._sandbox().commands.start(request)

    async def stream(self, request: CommandRequest) -> AsyncGenerator[CommandEvent]:
        async with contextlib.aclosing(_with_start(*await self._sandbox().commands.stream(request))) as events:
            async for event in events:
                yield event

    async def follow(self, command_id: str, query: AfterQuery) -> AsyncGenerator[CommandEvent]:
        async with contextlib.aclosing(
            _with_start(*await self._sandbox().commands.follow(command_id, query.after))
        ) as events:
            async for event in events:
                yield event

    async def wait(self, command_id: str) -> CommandResult:
        return await self._sandbox().commands.wait(command_id)

    async def get(self, command_id: str) -> CommandInfo:
        return await self._sandbox().commands.get(command_id)

    async def list(self) -> builtins.list[CommandInfo]:
        return await self._sandbox().commands.list()

    async def write(self, command_id: str, data: bytes, close: bool) -> None:
        await self._sandbox().commands.write(command_id, data, close)

    async def send_signal(self, command_id: str, request: SignalRequest) -> bool:
        return await self._sandbox().commands.send_signal(command_id, request.signal)

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        await self._sandbox().commands.resize(command_id, size)


class EmbeddedContexts(_EmbeddedPart):
    async def create(self, request: ContextRequest) -> ContextInfo:
        return await self._sandbox().contexts.create(request)

    async def list(self) -> builtins.list[ContextInfo]:
        return self._sandbox().contexts.all()

    async def interrupt(self, context_id: str) -> None:
        self._sandbox().contexts.interrupt(context_id)

    async def restart(self, context_id: str) -> None:
        await self._sandbox().contexts.restart(context_id)

    async def remove(self, context_id: str) -> None:
        await self._sandbox().contexts.remove(context_id)


class EmbeddedLinks:
    """Links to a sandbox's ports, which are served from this process."""

    def __init__(self, manager: Manager, sandbox_id: str) -> None:
        self._manager = manager
        self._sandbox_id = sandbox_id

    async def create(self, request: LinkRequest) -> NewLink:
        server = await self._server()
        return await server.access.make_link(self._manager.get(self._sandbox_id), request, OPERATOR, server.url)

    async def list(self) -> builtins.list[Link]:
        return (await self._server()).access.links(self._manager.get(self._sandbox_id), OPERATOR)

    async def revoke(self, link_id: str) -> None:
        await (await self._server()).access.revoke_link(self._manager.get(self._sandbox_id), link_id, OPERATOR)

    async def _server(self) -> "LinkServer":
        from firecell._ingress.link_server import LinkServer

        async def start() -> LinkServer:
            server = await LinkServer(self._manager).start()
            background_loop().at_exit(server.close)
            return server

        return await background_loop().shared((LinkServer, self._manager), start)


class EmbeddedAudit:
    def __init__(self, manager: Manager) -> None:
        self._view = CallerView(manager, OPERATOR)
        self._approvals = manager.audit.approvals

    async def page(self, sandbox_id: str | None, query: AuditQuery) -> AuditPage:
        return await self._view.audit(sandbox_id, query)

    async def approvals(self, sandbox_id: str | None) -> list[ApprovalInfo]:
        return self._approvals.all(OPERATOR, sandbox_id)

    async def approval(self, approval_id: str) -> Approval:
        return self._approvals.get(OPERATOR, approval_id)

    async def decide(self, approval_id: str, answer: ApprovalAnswer) -> None:
        self._approvals.decide(OPERATOR, approval_id, answer)


async def _with_start(info: CommandInfo, events: CommandEvents) -> AsyncGenerator[CommandEvent]:
    async with contextlib.aclosing(events):
        yield StartEvent(command=info)
        async for event in events:
            yield event
