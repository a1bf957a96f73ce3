"""The drivers of a remote sandbox's files, commands, contexts and links, and of a gateway's audit trail."""

import builtins
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from typing import get_args
from urllib.parse import quote

import msgspec

from firecell._errors import ApprovalNotFound, CommandNotFound, ContextNotFound, KeyNotFound, SandboxNotFound
from firecell._models.audit import Approval, ApprovalAnswer, ApprovalInfo, ApprovalQuery, AuditPage, AuditQuery
from firecell._models.commands import (
    AfterQuery,
    CommandEvent,
    CommandInfo,
    CommandRequest,
    CommandResult,
    Signalled,
    SignalRequest,
    StdinQuery,
    TerminalSize,
    WatchEvent,
    WatchKind,
    WatchQuery,
)
from firecell._models.contexts import ContextInfo, ContextRequest
from firecell._models.files import METADATA_HEADER, DeleteQuery, FileInfo, Listing, ListQuery, MoveRequest
from firecell._models.paths import relative_entry, relative_folder, relative_path
from firecell._models.ports import Link, LinkRequest, NewLink
from firecell._sdk.remote.gateway import (
    GatewayClient,
    decode_reply,
    event_type,
    path_segment,
    query_string,
    split_lines,
)

_NDJSON = {"Accept": "application/x-ndjson"}
# It fits in the sockets' buffers, so a command that does not read delays only the reply, which has no time limit.
_INPUT_PIECE_BYTES = 2**16


class RemoteFiles:
    def __init__(self, gateway: GatewayClient, sandbox_path: str) -> None:
        self._gateway = gateway
        self._path = sandbox_path

    async def write(
        self,
        path: str,
        chunks: AsyncIterable[bytes],
        size: int | None,
        metadata: Mapping[str, str] | None,
        mode: int | None,
    ) -> None:
        headers = {"Content-Type": "application/octet-stream"} | ({} if size is None else {"Content-Length": str(size)})
        headers |= {METADATA_HEADER + name: value for name, value in (metadata or {}).items()}
        headers |= _mode_header(mode)
        async with self._gateway.exchange("PUT", self._file_path(path), chunks, headers) as response:
            await response.aread()

    def read(self, path: str) -> AsyncGenerator[bytes]:
        return self._gateway.download(self._file_path(path))

    async def delete(self, path: str, query: DeleteQuery) -> None:
        path = self._file_path(relative_entry(path) if query.recursive else path)
        await self._gateway.call("DELETE", path + query_string(query), type(None))

    async def list(self, folder: str, query: ListQuery) -> Listing:
        return await self._gateway.call("GET", self._folder_path(folder) + query_string(query), Listing)

    async def stat(self, path: str) -> FileInfo:
        return await self._gateway.call("GET", f"{self._path}/entries/{_quoted(path)}", FileInfo)

    async def make_folder(self, folder: str, mode: int | None = None) -> None:
        await self._gateway.call("PUT", self._folder_path(folder), type(None), headers=_mode_header(mode))

    async def move(self, request: MoveRequest) -> None:
        await self._gateway.call("POST", f"{self._path}/move", type(None), request)

    @contextlib.asynccontextmanager
    async def watch(self, query: WatchQuery) -> AsyncIterator[AsyncIterator[WatchEvent]]:
        path = f"{self._path}/watch{query_string(query)}"
        async with self._gateway.exchange("GET", path, None, _NDJSON, may_wait=True) as response:
            lines = split_lines(response.aiter_bytes())
            yield (decode_reply(line, WatchEvent) async for line in lines if event_type(line) in get_args(WatchKind))

    def _file_path(self, path: str) -> str:
        return f"{self._path}/files/{_quoted(relative_path(path))}"

    def _folder_path(self, folder: str) -> str:
        return f"{self._path}/folders/{_quoted(relative_folder(folder))}"


class RemoteCommands:
    """A sandbox's commands. Terminals too need only HTTP."""

    def __init__(self, gateway: GatewayClient, sandbox_path: str) -> None:
        self._gateway = gateway
        self._path = f"{sandbox_path}/commands"

    async def run(self, request: CommandRequest) -> CommandResult:
        return await self._gateway.call("POST", self._path, CommandResult, request, may_wait=True)

    async def start(self, request: CommandRequest) -> CommandInfo:
        return await self._gateway.call("POST", self._path, CommandInfo, request, may_wait=True)

    def stream(self, request: CommandRequest) -> AsyncGenerator[CommandEvent]:
        return self._gateway.events("POST", self._path, msgspec.json.encode(request), {}, CommandEvent)

    def follow(self, command_id: str, query: AfterQuery) -> AsyncGenerator[CommandEvent]:
        return self._gateway.events(
            "GET", f"{self._of(command_id)}/events{query_string(query)}", None, {}, CommandEvent
        )

    async def wait(self, command_id: str) -> CommandResult:
        return await self._gateway.call("GET", f"{self._of(command_id)}/result", CommandResult, may_wait=True)

    async def get(self, command_id: str) -> CommandInfo:
        return await self._gateway.call("GET", self._of(command_id), CommandInfo)

    async def list(self) -> builtins.list[CommandInfo]:
        return await self._gateway.call("GET", self._path, list[CommandInfo])

    async def write(self, command_id: str, data: bytes, close: bool) -> None:
        headers = {"Content-Type": "application/octet-stream"}
        for start in range(0, max(len(data), 1), _INPUT_PIECE_BYTES):
            end = start + _INPUT_PIECE_BYTES
            path = f"{self._of(command_id)}/stdin{query_string(StdinQuery(close=close and end >= len(data)))}"
            async with self._gateway.exchange("POST", path, data[start:end], headers, may_wait=True) as response:
                await response.aread()

    async def send_signal(self, command_id: str, request: SignalRequest) -> bool:
        return (await self._gateway.call("POST", f"{self._of(command_id)}/signal", Signalled, request)).was_running

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        await self._gateway.call("PUT", f"{self._of(command_id)}/terminal", type(None), size)

    def _of(self, command_id: str) -> str:
        if not command_id:
            raise CommandNotFound("this sandbox has no command ''")
        return f"{self._path}/{path_segment(command_id)}"


class RemoteContexts:
    def __init__(self, gateway: GatewayClient, sandbox_path: str) -> None:
        self._gateway = gateway
        self._path = f"{sandbox_path}/contexts"

    async def create(self, request: ContextRequest) -> ContextInfo:
        return await self._gateway.call("POST", self._path, ContextInfo, request, may_wait=True)

    async def list(self) -> builtins.list[ContextInfo]:
        return await self._gateway.call("GET", self._path, list[ContextInfo])

    async def interrupt(self, context_id: str) -> None:
        await self._gateway.call("POST", f"{self._of(context_id)}/interrupt", type(None))

    async def restart(self, context_id: str) -> None:
        await self._gateway.call("POST", f"{self._of(context_id)}/restart", type(None), may_wait=True)

    async def remove(self, context_id: str) -> None:
        await self._gateway.call("DELETE", self._of(context_id), type(None), may_wait=True)

    def _of(self, context_id: str) -> str:
        # As part of a path, `..` would name the sandbox itself.
        if not context_id.isalnum():
            raise ContextNotFound(f"this sandbox has no context {context_id[:100]!r}")
        return f"{self._path}/{quote(context_id)}"


class RemoteLinks:
    def __init__(self, gateway: GatewayClient, sandbox_path: str) -> None:
        self._gateway = gateway
        self._path = f"{sandbox_path}/links"

    async def create(self, request: LinkRequest) -> NewLink:
        return await self._gateway.call("POST", self._path, NewLink, request)

    async def list(self) -> builtins.list[Link]:
        return await self._gateway.call("GET", self._path, list[Link])

    async def revoke(self, link_id: str) -> None:
        # A whole URL holds the secret, which must not travel in another.
        if not (link_id.isascii() and link_id.isalnum()):
            raise KeyNotFound("there is no link with that id")
        await self._gateway.call("DELETE", f"{self._path}/{link_id}", type(None))


class RemoteAudit:
    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway

    async def page(self, sandbox_id: str | None, query: AuditQuery) -> AuditPage:
        if sandbox_id == "":
            raise SandboxNotFound("there is no sandbox ''")
        owner = f"/sandboxes/{path_segment(sandbox_id)}" if sandbox_id else ""
        return await self._gateway.call("GET", f"{owner}/audit{query_string(query)}", AuditPage)

    async def approvals(self, sandbox_id: str | None) -> list[ApprovalInfo]:
        return await self._gateway.call(
            "GET", f"/approvals{query_string(ApprovalQuery(sandbox=sandbox_id))}", list[ApprovalInfo]
        )

    async def approval(self, approval_id: str) -> Approval:
        return await self._gateway.call("GET", _approval_path(approval_id), Approval)

    async def decide(self, approval_id: str, answer: ApprovalAnswer) -> None:
        await self._gateway.call("POST", _approval_path(approval_id), type(None), answer)


def _approval_path(approval_id: str) -> str:
    if not approval_id:
        raise ApprovalNotFound("there is no approval ''")
    return f"/approvals/{path_segment(approval_id)}"


def _quoted(path: str) -> str:
    """Quote a path. A proxy may merge two slashes, which would turn an absolute path into one in the home."""
    return f"%2F{quote(path[1:])}" if path.startswith("/") else quote(path)


def _mode_header(mode: int | None) -> dict[str, str]:
    return {} if mode is None else {"File-Mode": f"{mode:o}"}
