"""envd's Process service: commands and terminals."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Literal

from msgspec import field

from firecell._config import Config
from firecell._errors import CommandDenied, CommandNotFound, InvalidRequest
from firecell._models.commands import (
    CommandEvent,
    CommandInfo,
    CommandRequest,
    CommandResult,
    DroppedEvent,
    ExitEvent,
    OutputEvent,
    SignalName,
    TerminalSize,
)
from firecell._models.parsing import build_request
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._e2b import rpc
from firecell_gateway._e2b.accounts import Account
from firecell_gateway._e2b.options import E2bModel
from firecell_gateway._web.handler import Call, Route

_SERVICE = "/process.Process"
_KEEPALIVE: object = {"event": {"keepalive": {}}}
_SIGNALS: dict[str, SignalName] = {"SIGNAL_SIGKILL": "SIGKILL", "SIGNAL_SIGTERM": "SIGTERM"}
_LONGEST_TIMEOUT_S = 86_400


class _Nothing(E2bModel):
    pass


class _Size(E2bModel):
    cols: int = 0
    rows: int = 0


class _Pty(E2bModel):
    size: _Size = field(default_factory=_Size)

    def terminal(self) -> TerminalSize:
        return build_request(TerminalSize, rows=self.size.rows or 24, columns=self.size.cols or 80)


class _Program(E2bModel):
    cmd: str
    args: list[str] = []  # noqa: RUF012
    envs: dict[str, str] = {}  # noqa: RUF012
    cwd: str | None = None

    def argv(self) -> list[str]:
        """Return the arguments. The SDKs ask for a login shell, whose profile would take Python off the PATH."""
        is_login = self.cmd == "/bin/bash" and "-l" in self.args[:2]
        return [self.cmd, *(["--noprofile"] if is_login else []), *self.args]


class _Start(E2bModel):
    process: _Program
    pty: _Pty | None = None
    tag: str | None = None
    # Clients from before this field expect an open one.
    stdin: bool = True


class _Selector(E2bModel):
    pid: int | None = None
    tag: str | None = None


class _Selected(E2bModel):
    process: _Selector


class _Input(E2bModel):
    stdin: bytes = b""
    pty: bytes = b""


class _SendInput(_Selected):
    input: _Input


class _Data(E2bModel):
    input: _Input


class _StreamedInput(E2bModel):
    start: _Selected | None = None
    data: _Data | None = None
    keepalive: _Nothing | None = None


class _Signal(_Selected):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class _Update(_Selected):
    pty: _Pty | None = None


def routes(config: Config) -> list[Route]:
    async def start(account: Account, call: Call) -> rpc.Replies:
        asked, timeout_s = await rpc.only_message(call, _Start), rpc.timeout_s(call)
        request = build_request(
            CommandRequest,
            command=asked.process.argv(),
            env=asked.process.envs,
            cwd=account.absolute(asked.process.cwd or "") if asked.process.cwd or account.name == "root" else None,
            user=account.name,
            stdin=asked.stdin,
            terminal=asked.pty and asked.pty.terminal(),
            tag=asked.tag,
            timeout=timeout_s and min(timeout_s, config.limits.max.timeout or _LONGEST_TIMEOUT_S),
            background=True,
        )
        info, events = await account.sandbox.commands.stream(request)
        async with contextlib.aclosing(events):
            async for reply in _replies(info, events):
                yield reply

    return [
        rpc.stream(f"{_SERVICE}/Start", start, _KEEPALIVE),
        rpc.stream(f"{_SERVICE}/Connect", follow, _KEEPALIVE),
        rpc.stream(f"{_SERVICE}/StreamInput", stream_input),
        rpc.unary(f"{_SERVICE}/List", _Nothing, list_processes),
        rpc.unary(f"{_SERVICE}/SendInput", _SendInput, send_input),
        rpc.unary(f"{_SERVICE}/SendSignal", _Signal, send_signal),
        rpc.unary(f"{_SERVICE}/CloseStdin", _Selected, close_stdin),
        rpc.unary(f"{_SERVICE}/Update", _Update, resize),
    ]


async def follow(account: Account, call: Call) -> rpc.Replies:
    info, events = await account.sandbox.commands.follow(
        await _id_of(account.sandbox, await rpc.only_message(call, _Selected))
    )
    async with contextlib.aclosing(events):
        async for reply in _replies(info, events):
            yield reply


async def stream_input(account: Account, call: Call) -> rpc.Replies:
    command_id = None
    async for message in rpc.messages(call, _StreamedInput):
        if message.start:
            command_id = await _id_of(account.sandbox, message.start)
        elif message.data:
            if command_id is None:
                raise InvalidRequest("a stream of input begins with `start`")
            await account.sandbox.commands.write(command_id, message.data.input.stdin or message.data.input.pty)
    yield {}


async def list_processes(account: Account, _: _Nothing) -> object:
    return {"processes": [_describe(info) for info in await account.sandbox.commands.list() if info.is_running]}


async def send_input(account: Account, request: _SendInput) -> None:
    await account.sandbox.commands.write(
        await _id_of(account.sandbox, request), request.input.stdin or request.input.pty
    )


async def send_signal(account: Account, request: _Signal) -> None:
    await account.sandbox.commands.send_signal(await _id_of(account.sandbox, request), _SIGNALS[request.signal])


async def close_stdin(account: Account, request: _Selected) -> None:
    await account.sandbox.commands.write(await _id_of(account.sandbox, request), b"", close=True)


async def resize(account: Account, request: _Update) -> None:
    command_id = await _id_of(account.sandbox, request)
    if request.pty:
        await account.sandbox.commands.resize(command_id, request.pty.terminal())


async def _id_of(sandbox: LiveSandbox, request: _Selected) -> str:
    pid, tag = request.process.pid, request.process.tag
    for info in await sandbox.commands.list():
        if info.is_running and (info.pid == pid if tag is None else info.tag == tag):
            return info.id
    raise CommandNotFound(f"no running process has the {f'pid {pid}' if tag is None else f'tag {tag[:200]!r}'}")


def _describe(info: CommandInfo) -> object:
    argv = ["/bin/bash", "-c", info.command] if isinstance(info.command, str) else info.command or [""]
    config = {"cmd": argv[0], "args": argv[1:], "envs": info.env, "cwd": info.cwd}
    return {"pid": info.pid, "tag": info.tag, "config": config}


async def _replies(info: CommandInfo, events: AsyncGenerator[CommandEvent]) -> rpc.Replies:
    yield {"event": {"start": {"pid": info.pid}}}
    async for event in events:
        if isinstance(event, OutputEvent):
            yield {"event": {"data": {"pty" if info.terminal else event.stream: event.data}}}
        elif isinstance(event, DroppedEvent):
            notice = f"\n[firecell: {event.size:,} bytes of output are missing here]\n".encode()
            yield {"event": {"data": {"pty" if info.terminal else "stderr": notice}}}
        elif isinstance(event, ExitEvent):
            yield {"event": {"end": _end_of(event.result)}}


def _end_of(result: CommandResult) -> object:
    if result.status == "timeout":
        raise rpc.DeadlineExceeded(result.message)
    if result.status == "withheld":
        raise CommandDenied(result.message)
    if result.exit_code is None:
        raise rpc.Aborted(result.message)
    status = result.message or f"exit status {result.exit_code}"
    end = {"exitCode": result.exit_code, "exited": result.status == "exited", "status": status}
    return end | {"error": status} if result.exit_code else end
