"""Commands, watches on folders, and the installing of packages."""

import contextlib

from firecell._models.commands import (
    AfterQuery,
    CommandEvent,
    CommandInfo,
    CommandRequest,
    CommandResult,
    Signalled,
    SignalRequest,
    StartEvent,
    StdinQuery,
    TerminalSize,
    WatchEvent,
    WatchQuery,
)
from firecell._models.packages import Installation, InstallRequest
from firecell._sandbox.commands.service import CommandEvents
from firecell._sandbox.packages import install
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import NDJSON, SANDBOX, Call, Route, open_to

_ALL = f"{SANDBOX}/commands"
COMMAND = f"{_ALL}/{{command}}"


async def run_command(call: Call) -> CommandResult | CommandInfo | None:
    commands = call.sandbox.commands
    if NDJSON in call.header("Accept"):
        await _send_events(call, *await commands.stream(call.request))
        return None
    if not call.request.background:
        return await commands.run(call.request)
    info = await commands.start(call.request)
    call.response.set_status(202)
    call.response.set_header("Location", COMMAND.format(id=call.path["id"], command=info.id))
    return info


async def list_commands(call: Call) -> list[CommandInfo]:
    return await call.sandbox.commands.list()


async def get_command(call: Call) -> CommandInfo:
    return await call.sandbox.commands.get(call.path["command"])


async def await_command(call: Call) -> CommandResult:
    return await call.sandbox.commands.wait(call.path["command"])


async def follow_command(call: Call) -> None:
    await _send_events(call, *await call.sandbox.commands.follow(call.path["command"], call.query.after))


async def write_stdin(call: Call) -> None:
    commands, is_empty = call.sandbox.commands, True
    async for chunk in call.body:
        await commands.write(call.path["command"], chunk)
        is_empty = False
    if is_empty or call.query.close:
        await commands.write(call.path["command"], b"", call.query.close)


async def signal_command(call: Call) -> Signalled:
    return Signalled(was_running=await call.sandbox.commands.send_signal(call.path["command"], call.request.signal))


async def resize_terminal(call: Call) -> None:
    await call.sandbox.commands.resize(call.path["command"], call.request)


async def watch_folder(call: Call) -> None:
    async with call.sandbox.commands.watch(call.query) as events:
        await call.response.send_json_lines(events)


async def install_packages(call: Call) -> Installation:
    return await install(call.sandbox, call.request)


async def _send_events(call: Call, info: CommandInfo, events: CommandEvents) -> None:
    async with contextlib.aclosing(events):
        await call.response.send_json_lines(events, StartEvent(command=info))


ROUTES = open_to(
    Audience.SANDBOX_TOKEN,
    Route(
        "POST",
        _ALL,
        "Run a command",
        run_command,
        200,
        CommandRequest,
        CommandResult,
        CommandEvent,
        accepted=CommandInfo,
    ),
    Route("GET", _ALL, "List the commands that run, and the latest that ended", list_commands, reply=list[CommandInfo]),
    Route("GET", COMMAND, "Describe a command", get_command, reply=CommandInfo),
    Route("GET", f"{COMMAND}/result", "Wait for a command's outcome", await_command, reply=CommandResult),
    Route("GET", f"{COMMAND}/events", "Follow a command", follow_command, events=CommandEvent, query=AfterQuery),
    Route(
        "POST", f"{COMMAND}/stdin", "Write to a command, or close its stdin", write_stdin, 204, bytes, query=StdinQuery
    ),
    Route("POST", f"{COMMAND}/signal", "Send a command a signal", signal_command, 200, SignalRequest, Signalled),
    Route("PUT", f"{COMMAND}/terminal", "Resize a command's terminal", resize_terminal, 204, TerminalSize),
    Route(
        "GET", f"{SANDBOX}/watch", "Follow the changes in a folder", watch_folder, events=WatchEvent, query=WatchQuery
    ),
    Route("POST", f"{SANDBOX}/packages", "Install with pip", install_packages, 200, InstallRequest, Installation),
)
