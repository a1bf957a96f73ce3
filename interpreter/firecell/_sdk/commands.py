"""`box.commands`, blocking and for asyncio."""

import builtins
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import TypedDict, Unpack

from firecell._errors import InvalidRequest
from firecell._models.commands import (
    AfterQuery,
    CommandEvent,
    CommandInfo,
    CommandRequest,
    CommandResult,
    SignalRequest,
    TerminalSize,
)
from firecell._models.parsing import build_request
from firecell._sdk.command_drivers import CommandDriver
from firecell._sdk.loop import BackgroundLoop

# A script for bash, or a program and its arguments.
CommandLine = str | Sequence[str]


class CommandOptions(TypedDict, total=False):
    """`input` is the start of stdin, which is then closed unless `stdin` is set. `terminal` is rows and columns."""

    timeout: float | None
    cwd: str | None
    env: Mapping[str, str] | None
    input: str | None
    stdin: bool
    terminal: tuple[int, int] | None
    tag: str | None
    user: str | None
    mask: bool


class Commands:
    """Programs in a sandbox. They run beside its cells and beside one another."""

    def __init__(self, loop: BackgroundLoop, driver: CommandDriver) -> None:
        self._loop = loop
        self._driver = driver

    def run(self, command: CommandLine, **options: Unpack[CommandOptions]) -> CommandResult:
        """Wait for its end. A command that fails raises nothing here: look at `exit_code`."""
        return self._loop.wait(self._driver.run(_request(command, options)))

    def stream(
        self, command: CommandLine, *, background: bool = False, **options: Unpack[CommandOptions]
    ) -> Iterator[CommandEvent]:
        """Run it once iteration begins, yielding all of its output. With `background` it has no default timeout."""
        yield from _iterate(self._loop, self._driver.stream(_request(command, options, background)))

    def start(self, command: CommandLine, **options: Unpack[CommandOptions]) -> "Command":
        """Return once it runs. It has no timeout unless it is given one."""
        return Command(self._loop, self._driver, self._loop.wait(self._driver.start(_request(command, options, True))))

    def get(self, command_id: CommandInfo | str) -> "Command":
        """One that any client has started."""
        return Command(self._loop, self._driver, self._loop.wait(self._driver.get(_id_of(command_id))))

    def list(self) -> builtins.list[CommandInfo]:
        """Oldest first: all that run, and the latest that have ended."""
        return self._loop.wait(self._driver.list())


class Command:
    """A command that was started. `pid` is the one inside the sandbox."""

    def __init__(self, loop: BackgroundLoop, driver: CommandDriver, info: CommandInfo) -> None:
        self.id, self.pid = info.id, info.pid
        self._loop = loop
        self._driver = driver

    def info(self) -> CommandInfo:
        return self._loop.wait(self._driver.get(self.id))

    def follow(self, *, after: int = 0) -> Iterator[CommandEvent]:
        """Yield its events until it ends. `after` is the `offset` of the last event that you have."""
        yield from _iterate(self._loop, self._driver.follow(self.id, build_request(AfterQuery, after=after)))

    def wait(self) -> CommandResult:
        """Its outcome, with as much of its output as the sandbox still has."""
        return self._loop.wait(self._driver.wait(self.id))

    def write(self, data: str | bytes) -> None:
        """To its stdin or terminal. It waits while the command does not read."""
        self._loop.wait(self._driver.write(self.id, _as_bytes(data), False))

    def close_stdin(self) -> None:
        self._loop.wait(self._driver.write(self.id, b"", True))

    def send_signal(self, name: str | signal.Signals) -> bool:
        """To its process group. False if it had ended."""
        return self._loop.wait(self._driver.send_signal(self.id, _signal(name)))

    def kill(self) -> bool:
        """With all of its session. False if it had ended."""
        return self.send_signal("SIGKILL")

    def resize(self, rows: int, columns: int) -> None:
        self._loop.wait(self._driver.resize(self.id, build_request(TerminalSize, rows=rows, columns=columns)))


class AsyncCommands:
    def __init__(self, loop: BackgroundLoop, driver: CommandDriver) -> None:
        self._loop = loop
        self._driver = driver

    async def run(self, command: CommandLine, **options: Unpack[CommandOptions]) -> CommandResult:
        return await self._loop.wait_async(self._driver.run(_request(command, options)))

    def stream(
        self, command: CommandLine, *, background: bool = False, **options: Unpack[CommandOptions]
    ) -> AsyncIterator[CommandEvent]:
        return _iterate_async(self._loop, lambda: self._driver.stream(_request(command, options, background)))

    async def start(self, command: CommandLine, **options: Unpack[CommandOptions]) -> "AsyncCommand":
        info = await self._loop.wait_async(self._driver.start(_request(command, options, True)))
        return AsyncCommand(self._loop, self._driver, info)

    async def get(self, command_id: CommandInfo | str) -> "AsyncCommand":
        return AsyncCommand(self._loop, self._driver, await self._loop.wait_async(self._driver.get(_id_of(command_id))))

    async def list(self) -> builtins.list[CommandInfo]:
        return await self._loop.wait_async(self._driver.list())


class AsyncCommand:
    def __init__(self, loop: BackgroundLoop, driver: CommandDriver, info: CommandInfo) -> None:
        self.id, self.pid = info.id, info.pid
        self._loop = loop
        self._driver = driver

    async def info(self) -> CommandInfo:
        return await self._loop.wait_async(self._driver.get(self.id))

    def follow(self, *, after: int = 0) -> AsyncIterator[CommandEvent]:
        return _iterate_async(self._loop, lambda: self._driver.follow(self.id, build_request(AfterQuery, after=after)))

    async def wait(self) -> CommandResult:
        return await self._loop.wait_async(self._driver.wait(self.id))

    async def write(self, data: str | bytes) -> None:
        await self._loop.wait_async(self._driver.write(self.id, _as_bytes(data), False))

    async def close_stdin(self) -> None:
        await self._loop.wait_async(self._driver.write(self.id, b"", True))

    async def send_signal(self, name: str | signal.Signals) -> bool:
        return await self._loop.wait_async(self._driver.send_signal(self.id, _signal(name)))

    async def kill(self) -> bool:
        return await self.send_signal("SIGKILL")

    async def resize(self, rows: int, columns: int) -> None:
        await self._loop.wait_async(
            self._driver.resize(self.id, build_request(TerminalSize, rows=rows, columns=columns))
        )


def _request(command: CommandLine, options: CommandOptions, background: bool = False) -> CommandRequest:
    if "background" in options:
        raise InvalidRequest("`background` is no option here: `run` waits for a command, and `start` does not")
    fields: dict[str, object] = {**options, "command": command, "background": background}
    match options.get("terminal"):
        case (rows, columns):
            fields["terminal"] = {"rows": rows, "columns": columns}
    return build_request(CommandRequest, **fields)


def _id_of(command: object) -> str:
    if not isinstance(command, CommandInfo | str):
        raise InvalidRequest(f"a command is named by its id or its description, not by {type(command).__name__}")
    return command if isinstance(command, str) else command.id


def _signal(name: str | signal.Signals) -> SignalRequest:
    """By name, since the numbers differ between systems."""
    return build_request(SignalRequest, signal=name.name if isinstance(name, signal.Signals) else name)


def _as_bytes(data: str | bytes) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise InvalidRequest(f"a command's input is text or bytes, not {type(data).__name__}")
    try:
        return data.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"the input is not valid Unicode: {error.reason}") from None


async def _next(events: AsyncGenerator[CommandEvent]) -> CommandEvent | None:
    return await anext(events, None)


def _iterate(loop: BackgroundLoop, events: AsyncGenerator[CommandEvent]) -> Iterator[CommandEvent]:
    # If the caller stops early, the background loop closes the generator when it is collected.
    while event := loop.wait(_next(events)):
        yield event


async def _iterate_async(
    loop: BackgroundLoop, begin: Callable[[], AsyncGenerator[CommandEvent]]
) -> AsyncIterator[CommandEvent]:
    events = begin()
    while event := await loop.wait_async(_next(events)):
        yield event
