"""`box.commands`."""

import builtins
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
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
from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.loop import BackgroundLoop
from firecell._sdk.twins import SandboxPart, blocking, on_loop

# A script for bash, or a program and its arguments.
CommandLine = str | Sequence[str]


class CommandOptions(TypedDict, total=False):
    """A command's options. `input` starts stdin, which then closes unless `stdin`. `terminal` is rows and columns."""

    timeout: float | None
    cwd: str | None
    env: Mapping[str, str] | None
    input: str | None
    stdin: bool
    terminal: tuple[int, int] | None
    tag: str | None
    user: str | None
    mask: bool


class _CommandBase(SandboxPart):
    def __init__(self, loop: BackgroundLoop, driver: SandboxDriver, info: CommandInfo) -> None:
        super().__init__(loop, driver)
        self.id, self.pid = info.id, info.pid


class AsyncCommand(_CommandBase):
    """A `Command` for asyncio."""

    @on_loop
    async def info(self) -> CommandInfo:
        return await self._driver.commands.get(self.id)

    @on_loop
    def follow(self, *, after: int = 0) -> AsyncIterator[CommandEvent]:
        """Yield its events until it ends. `after` is the `offset` of the last event that you have."""
        return self._driver.commands.follow(self.id, build_request(AfterQuery, after=after))

    @on_loop
    async def wait(self) -> CommandResult:
        """Wait for its end, and return its outcome with as much of its output as the sandbox still has."""
        return await self._driver.commands.wait(self.id)

    @on_loop
    async def write(self, data: str | bytes) -> None:
        """Write to its stdin or terminal. This waits while the command does not read."""
        await self._driver.commands.write(self.id, _as_bytes(data), False)

    @on_loop
    async def close_stdin(self) -> None:
        await self._driver.commands.write(self.id, b"", True)

    @on_loop
    async def send_signal(self, name: str | signal.Signals) -> bool:
        """Signal its process group. Return False if it had ended."""
        return await self._driver.commands.send_signal(self.id, _signal(name))

    @on_loop
    async def kill(self) -> bool:
        """Kill it with all of its session. Return False if it had ended."""
        return await self._driver.commands.send_signal(self.id, _signal("SIGKILL"))

    @on_loop
    async def resize(self, rows: int, columns: int) -> None:
        """Set the size of its terminal."""
        await self._driver.commands.resize(self.id, build_request(TerminalSize, rows=rows, columns=columns))


class Command(_CommandBase):
    """A command that was started. `pid` is the one inside the sandbox."""

    info = blocking(AsyncCommand.info)
    follow = blocking(AsyncCommand.follow)
    wait = blocking(AsyncCommand.wait)
    write = blocking(AsyncCommand.write)
    close_stdin = blocking(AsyncCommand.close_stdin)
    send_signal = blocking(AsyncCommand.send_signal)
    kill = blocking(AsyncCommand.kill)
    resize = blocking(AsyncCommand.resize)


class AsyncCommands(SandboxPart):
    """`Commands` for asyncio."""

    @on_loop
    async def run(self, command: CommandLine, **options: Unpack[CommandOptions]) -> CommandResult:
        """Run a command and wait for its end. One that fails raises nothing here: look at `exit_code`."""
        return await self._driver.commands.run(_request(command, options))

    @on_loop
    def stream(
        self, command: CommandLine, *, background: bool = False, **options: Unpack[CommandOptions]
    ) -> AsyncIterator[CommandEvent]:
        """Run a command once iteration begins, yielding all its output. With `background` it has no default timeout."""
        return self._driver.commands.stream(_request(command, options, background))

    @on_loop
    async def start(self, command: CommandLine, **options: Unpack[CommandOptions]) -> AsyncCommand:
        """Start a command, and return once it runs. It has no timeout unless it is given one."""
        info = await self._driver.commands.start(_request(command, options, True))
        return AsyncCommand(self._loop, self._driver, info)

    @on_loop
    async def get(self, command_id: CommandInfo | str) -> AsyncCommand:
        """Find a command that any client has started."""
        return AsyncCommand(self._loop, self._driver, await self._driver.commands.get(_id_of(command_id)))

    @on_loop
    async def list(self) -> builtins.list[CommandInfo]:
        """List all commands that run, and the latest that have ended, oldest first."""
        return await self._driver.commands.list()


class Commands(SandboxPart):
    """Programs in a sandbox. They run beside its cells and beside one another."""

    run = blocking(AsyncCommands.run)
    stream = blocking(AsyncCommands.stream)
    start = blocking(AsyncCommands.start, returns=Command)
    get = blocking(AsyncCommands.get, returns=Command)
    list = blocking(AsyncCommands.list)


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
    """Name the signal, since the numbers differ between systems."""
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
