"""The commands and watches of a sandbox on a gateway. Terminals too take only HTTP."""

import builtins
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import get_args

import msgspec

from firecell._errors import CommandNotFound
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
from firecell._sdk.remote import Gateway, _decode, _lines, _query, _segment, _Tagged

_NDJSON = {"Accept": "application/x-ndjson"}
# It fits in the sockets' buffers, so a command that does not read delays only the reply, which has no time limit.
_INPUT_PIECE_BYTES = 2**16


class RemoteCommands:
    def __init__(self, gateway: Gateway, sandbox_path: str) -> None:
        self._gateway = gateway
        self._sandbox_path = sandbox_path
        self._path = f"{sandbox_path}/commands"

    async def run(self, request: CommandRequest) -> CommandResult:
        return await self._gateway.call("POST", self._path, CommandResult, request, patient=True)

    async def start(self, request: CommandRequest) -> CommandInfo:
        return await self._gateway.call("POST", self._path, CommandInfo, request, patient=True)

    def stream(self, request: CommandRequest) -> AsyncGenerator[CommandEvent]:
        return self._gateway.events("POST", self._path, msgspec.json.encode(request), {}, CommandEvent)

    def follow(self, command_id: str, query: AfterQuery) -> AsyncGenerator[CommandEvent]:
        return self._gateway.events("GET", f"{self._of(command_id)}/events{_query(query)}", None, {}, CommandEvent)

    async def wait(self, command_id: str) -> CommandResult:
        return await self._gateway.call("GET", f"{self._of(command_id)}/result", CommandResult, patient=True)

    async def get(self, command_id: str) -> CommandInfo:
        return await self._gateway.call("GET", self._of(command_id), CommandInfo)

    async def list(self) -> builtins.list[CommandInfo]:
        return await self._gateway.call("GET", self._path, list[CommandInfo])

    async def write(self, command_id: str, data: bytes, close: bool) -> None:
        headers = {"Content-Type": "application/octet-stream"}
        for start in range(0, max(len(data), 1), _INPUT_PIECE_BYTES):
            end = start + _INPUT_PIECE_BYTES
            path = f"{self._of(command_id)}/stdin{_query(StdinQuery(close=close and end >= len(data)))}"
            async with self._gateway.exchange("POST", path, data[start:end], headers, patient=True) as response:
                await response.aread()

    async def send_signal(self, command_id: str, request: SignalRequest) -> bool:
        return (await self._gateway.call("POST", f"{self._of(command_id)}/signal", Signalled, request)).was_running

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        await self._gateway.call("PUT", f"{self._of(command_id)}/terminal", type(None), size)

    @contextlib.asynccontextmanager
    async def watch(self, query: WatchQuery) -> AsyncIterator[AsyncIterator[WatchEvent]]:
        path = f"{self._sandbox_path}/watch{_query(query)}"
        async with self._gateway.exchange("GET", path, None, _NDJSON, patient=True) as response:
            lines = _lines(response.aiter_bytes())
            yield (
                _decode(line, WatchEvent) async for line in lines if _decode(line, _Tagged).type in get_args(WatchKind)
            )

    def _of(self, command_id: str) -> str:
        if not command_id:
            raise CommandNotFound("this sandbox has no command ''")
        return f"{self._path}/{_segment(command_id)}"
