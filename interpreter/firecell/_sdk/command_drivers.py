"""What the SDK needs for commands and watches, and that for an embedded sandbox. All runs on the background loop."""

import builtins
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import TYPE_CHECKING, Protocol

from firecell._models.commands import (
    AfterQuery,
    CommandEvent,
    CommandInfo,
    CommandRequest,
    CommandResult,
    SignalRequest,
    StartEvent,
    TerminalSize,
    WatchEvent,
    WatchQuery,
)

if TYPE_CHECKING:
    from firecell._sandbox.commands.service import CommandEvents, CommandService

Watching = contextlib.AbstractAsyncContextManager[AsyncIterator[WatchEvent]]


class CommandDriver(Protocol):
    async def run(self, request: CommandRequest) -> CommandResult: ...

    async def start(self, request: CommandRequest) -> CommandInfo: ...

    def stream(self, request: CommandRequest) -> AsyncGenerator[CommandEvent]: ...

    def follow(self, command_id: str, query: AfterQuery) -> AsyncGenerator[CommandEvent]: ...

    async def wait(self, command_id: str) -> CommandResult: ...

    async def get(self, command_id: str) -> CommandInfo: ...

    async def list(self) -> builtins.list[CommandInfo]: ...

    async def write(self, command_id: str, data: bytes, close: bool) -> None: ...

    async def send_signal(self, command_id: str, request: SignalRequest) -> bool: ...

    async def resize(self, command_id: str, size: TerminalSize) -> None: ...

    def watch(self, query: WatchQuery) -> Watching: ...


class EmbeddedCommands:
    def __init__(self, commands: Callable[[], "CommandService"]) -> None:
        """`commands` raises once the sandbox has ended."""
        self._commands = commands

    async def run(self, request: CommandRequest) -> CommandResult:
        return await self._commands().run(request)

    async def start(self, request: CommandRequest) -> CommandInfo:
        return await self._commands().start(request)

    async def stream(self, request: CommandRequest) -> AsyncGenerator[CommandEvent]:
        async with contextlib.aclosing(_with_start(*await self._commands().stream(request))) as events:
            async for event in events:
                yield event

    async def follow(self, command_id: str, query: AfterQuery) -> AsyncGenerator[CommandEvent]:
        async with contextlib.aclosing(_with_start(*await self._commands().follow(command_id, query.after))) as events:
            async for event in events:
                yield event

    async def wait(self, command_id: str) -> CommandResult:
        return await self._commands().wait(command_id)

    async def get(self, command_id: str) -> CommandInfo:
        return await self._commands().get(command_id)

    async def list(self) -> builtins.list[CommandInfo]:
        return await self._commands().list()

    async def write(self, command_id: str, data: bytes, close: bool) -> None:
        await self._commands().write(command_id, data, close)

    async def send_signal(self, command_id: str, request: SignalRequest) -> bool:
        return await self._commands().send_signal(command_id, request.signal)

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        await self._commands().resize(command_id, size)

    def watch(self, query: WatchQuery) -> Watching:
        return self._commands().watch(query)


async def _with_start(info: CommandInfo, events: "CommandEvents") -> AsyncGenerator[CommandEvent]:
    async with contextlib.aclosing(events):
        yield StartEvent(command=info)
        async for event in events:
            yield event
