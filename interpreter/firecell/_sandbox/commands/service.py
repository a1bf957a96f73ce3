"""A sandbox's commands, for every protocol. The agent keeps them and their output, and the host audits them."""

import asyncio
import base64
import builtins
import contextlib
import secrets
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from msgspec import Raw
from msgspec.structs import replace

from firecell._agent.protocol import FeedCommand, GetCommand, ListCommands, ResizeCommand, SignalCommand
from firecell._agent.streams import decode, read_reply
from firecell._config.hooks import Channel
from firecell._config.limits import LimitsConfig
from firecell._errors import CapacityExceeded, CommandDenied, FirecellError, InvalidRequest
from firecell._models.audit import Submission
from firecell._models.commands import (
    NO_ROOT,
    CommandInfo,
    CommandRequest,
    CommandResult,
    DroppedEvent,
    ExitEvent,
    OutputEvent,
    SignalName,
    TerminalSize,
    WatchEvent,
    WatchQuery,
)
from firecell._models.executions import CellError, StreamName
from firecell._models.parsing import build_request
from firecell._sandbox.commands.decoding import OutputDecoder
from firecell._sandbox.commands.monitor import CommandDependencies, CommandMonitor
from firecell._sandbox.commands.output import CommandExit, OutputChunk, OutputGap, read_output, result_of
from firecell._sandbox.commands.watch import watch_folder
from firecell._util.tasks import TaskScope
from firecell_guest._wire import WireError
from firecell_guest._wire.commands import PAST_ALL_OUTPUT

CommandEvents = AsyncGenerator[OutputEvent | DroppedEvent | ExitEvent]

_MAX_UNFINISHED = 128
# Monitors of commands that have ended. Each may hold the output that the hooks allowed.
_MAX_REMEMBERED = 16
_INPUT_PIECE_BYTES = 2**18
# Enough for the largest honest description, with every byte escaped in JSON.
_MAX_DESCRIPTION_BYTES = 2**20


class CommandService:
    """The operations on one sandbox's commands.

    Each wakes a paused sandbox. A command goes on when its client goes away.
    """

    def __init__(self, sandbox: CommandDependencies, limits: LimitsConfig, tasks: TaskScope) -> None:
        self._sandbox = sandbox
        self._channel = sandbox.channel
        self._audit = sandbox.auditor.services
        self._limits = limits
        self._monitors: dict[str, CommandMonitor] = {}
        self._tasks = tasks

    async def run(self, request: CommandRequest) -> CommandResult:
        return await _result((await self.stream(request))[1])

    async def start(self, request: CommandRequest) -> CommandInfo:
        """Start a command in the background, whatever the request says."""
        return self._masked((await self._start(replace(request, background=True), has_reader=False))[0])

    async def stream(self, request: CommandRequest) -> tuple[CommandInfo, CommandEvents]:
        """Start a command, and miss none of its output. Close the events if you stop before their end."""
        self._channel.check_reader_limit()
        info, monitor = await self._start(request, has_reader=True)
        return self._masked(info), self._events(info, monitor, 0)

    async def follow(self, command_id: str, after: int = 0) -> tuple[CommandInfo, CommandEvents]:
        """Read a command's output from the offset `after`, as far as the sandbox still has it."""
        self._channel.check_reader_limit()
        info = await self._get(command_id)
        return self._masked(info), self._events(info, await self._monitor_of(info), after)

    async def wait(self, command_id: str) -> CommandResult:
        return await _result((await self.follow(command_id))[1])

    async def get(self, command_id: str) -> CommandInfo:
        return self._masked(await self._get(command_id))

    async def list(self) -> builtins.list[CommandInfo]:
        """List all commands that run and the latest that have ended, oldest first."""
        masked = []
        for info in await self._list():
            masked.append(self._masked(info))
            # Each may have thousands of words to mask.
            await asyncio.sleep(0)
        return masked

    async def write(self, command_id: str, data: bytes, close: bool = False) -> None:
        """Write to a command's stdin or terminal, waiting while the command does not read."""
        hooks = self._audit.hooks
        if data and (hooks.refuses("stdin") or hooks.refuses("terminals")):
            channel: Channel = "terminals" if (await self._get(command_id)).terminal else "stdin"
            if refusal := self._refusal_of(channel):
                self._sandbox.auditor.record("refused", channel=channel, command=command_id)
                raise refusal
        for start in range(0, max(len(data), 1), _INPUT_PIECE_BYTES):
            piece, is_last = data[start : start + _INPUT_PIECE_BYTES], start + _INPUT_PIECE_BYTES >= len(data)
            await self._feed(command_id, piece, close and is_last)

    async def send_signal(self, command_id: str, name: SignalName) -> bool:
        """Signal a command's process group, or with SIGKILL its whole session. Return False if it had ended."""
        was_running = await self._channel.call(SignalCommand(command_id, name), _label(command_id))
        if was_running:
            self._sandbox.auditor.record("signal", command=command_id, signal=name)
        return was_running

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        await self._channel.call(ResizeCommand(command_id, size), _label(command_id))

    def watch(self, query: WatchQuery) -> contextlib.AbstractAsyncContextManager[AsyncIterator[WatchEvent]]:
        """Watch a folder.

        No change after the block's start is missed in silence. The events end if the folder goes, or at a pause.
        """
        return watch_folder(self._channel, query)

    def recover(self) -> None:
        """Start to complete the audit entries that an earlier gateway left open."""
        self._tasks.spawn(self._recover())

    def abort_streams(self) -> None:
        """Close the readers' streams, once the sandbox has ended. The monitors then complete their audit entries."""
        self._channel.abort_streams()

    async def _start(self, request: CommandRequest, has_reader: bool) -> tuple[CommandInfo, CommandMonitor]:
        self._limits.check(timeout=request.timeout)
        self._sandbox.lifecycle.state.check_not_ended()
        if request.user == "root" and not self._sandbox.lifecycle.stored.value.shape.root:
            raise InvalidRequest(f"a command cannot run as root: {NO_ROOT}")
        self._check_command_limit()
        if not request.background:
            request = replace(request, timeout=self._limits.timeout_for(request.timeout))
        self._sandbox.auditor.env_masker.remember(request.env)
        admission = self._sandbox.auditor.open_admission(_submission(_new_id(), request))
        if refusal := self._refusal_to_start(request):
            admission.close("denied", CellError(name="Denied", message=str(refusal)))
            raise refusal
        starting = (monitor := CommandMonitor(self._sandbox, admission, self._tasks)).start(request, has_reader)
        self._remember(admission.id, monitor)
        if isinstance(info := await starting, FirecellError):
            raise info
        return info, monitor

    def _refusal_to_start(self, request: CommandRequest) -> CommandDenied | None:
        if not request.terminal:
            return self._refusal_of("stdin") if request.stdin or request.input else None
        is_masked = self._audit.masks_outputs and self._audit.masker
        if is_masked and "terminals" not in self._audit.hooks.allow_uninspected:
            return CommandDenied(
                "the operator masks all output, which a terminal cannot hold back for that, "
                "and has not put `terminals` in `hooks.allow_uninspected`"
            )
        return self._refusal_of("terminals")

    def _refusal_of(self, channel: Channel) -> CommandDenied | None:
        if not self._audit.hooks.refuses(channel):
            return None
        return CommandDenied(
            f"the operator's hooks cannot inspect {channel}, and `hooks.allow_uninspected` does not list `{channel}`"
        )

    def _check_command_limit(self) -> None:
        if sum(not one.task.done() for one in self._monitors.values()) >= _MAX_UNFINISHED:
            raise CapacityExceeded(f"{_MAX_UNFINISHED} commands are already running or waiting in this sandbox")

    def _remember(self, command_id: str, monitor: CommandMonitor) -> None:
        self._monitors[command_id] = monitor
        for name in [name for name, one in self._monitors.items() if one.task.done()][:-_MAX_REMEMBERED]:
            del self._monitors[name]

    async def _monitor_of(self, info: CommandInfo) -> CommandMonitor | None:
        """Find a command's monitor, or start one if it needs one.

        It does if its audit entry is open, or if no hook has reviewed the output that it has now.
        """
        stored = None if self._known(info) else await self._audit.trail.get(info.id)
        if known := self._known(info):
            return known
        if self._audit.hooks.refuses("terminals"):
            # Only the sandbox says that it is one.
            info = replace(info, terminal=None)
        auditor, submission = self._sandbox.auditor, _submission(info.id, info)
        is_open = (
            stored and stored.sandbox_id == self._sandbox.lifecycle.stored.value.id and stored.kind == submission.kind
        )
        if not (is_open := is_open and stored and not stored.ended_at):
            if not any(hook.covers(submission.kind, is_after=True) for hook in self._audit.hooks.after):
                return None
            submission = replace(submission, id=_new_id(), details={**submission.details, "output_of": info.id})
        self._check_command_limit()
        admission = auditor.open_admission(submission)
        if is_open and stored:
            admission.continue_entry(stored)
        (monitor := CommandMonitor(self._sandbox, admission, self._tasks)).adopt(info)
        self._remember(info.id, monitor)
        return monitor

    def _known(self, info: CommandInfo) -> CommandMonitor | None:
        """Return a command's monitor, unless a rollback may have made the command run again, and differently."""
        known = self._monitors.get(info.id)
        if known and known.task.done() and known.is_reviewed and (instance := self._sandbox.lifecycle.instance):
            return known if known.last_instance is instance else None
        return known

    async def _recover(self) -> None:
        with contextlib.suppress(FirecellError):
            await self._sandbox.lifecycle.state.until_awake()
            for info in await self._list():
                self._sandbox.auditor.env_masker.remember(info.env)
                if (stored := await self._audit.trail.get(info.id)) and not stored.ended_at:
                    await self._monitor_of(info)

    async def _events(self, info: CommandInfo, monitor: CommandMonitor | None, after: int) -> CommandEvents:
        is_reviewed = bool(monitor and monitor.is_reviewed)
        output = OutputDecoder(after, self._sandbox.masker_for(info), is_terminal=bool(info.terminal))
        start = PAST_ALL_OUTPUT if is_reviewed else output.start
        with self._channel.reader():
            async with contextlib.aclosing(
                read_output(self._channel, info.id, start, self._sandbox.limit_bytes())
            ) as items:
                async for item in items:
                    if not isinstance(item, OutputChunk | OutputGap):
                        ending = item
                        break
                    for event in output.add(item):
                        yield event
            for event in output.flush() if isinstance(ending, CommandExit) else ():
                yield event
            result = output.into(result_of(info, ending))
            monitored = await asyncio.shield(monitor.task) if monitor and isinstance(ending, CommandExit) else None
        if monitored and is_reviewed:
            for event in _released(monitored, after):
                yield event
            result = monitored
        elif monitored:
            result = replace(result, files=monitored.files, network=monitored.network)
        yield ExitEvent(result=result)

    async def _get(self, command_id: str) -> CommandInfo:
        async with self._channel.exchange(GetCommand(command_id), _label(command_id)) as (_, description):
            return replace(_described(description), id=command_id)

    async def _list(self) -> builtins.list[CommandInfo]:
        async with self._channel.exchange(ListCommands(), "the list of commands") as (stream, count):
            return [_described((await read_reply(stream)).value) for _ in range(count)]

    async def _feed(self, command_id: str, piece: bytes, close: bool) -> None:
        data, is_taken = base64.b64encode(piece).decode(), False
        while not is_taken:
            is_taken = await self._channel.call(FeedCommand(command_id, data, close), _label(command_id))
        if monitor := self._monitors.get(command_id):
            monitor.stdin_bytes += len(piece)

    def _masked(self, info: CommandInfo) -> CommandInfo:
        masker = self._sandbox.masker_for(info)
        return masker.within(info) if masker else info


def _new_id() -> str:
    return f"cm{secrets.token_hex(10)}"


def _label(command_id: str) -> str:
    return f"command {command_id[:100]!r}"


def _described(description: Raw) -> CommandInfo:
    """Validate the agent's description of a command.

    It goes on to clients, hooks and the audit trail, so it may hold no more than a request could.
    """
    if len(description) > _MAX_DESCRIPTION_BYTES:
        raise WireError("a command's description is too large")
    info: CommandInfo = decode(description, CommandInfo)
    try:
        build_request(CommandRequest, command=info.command, env=info.env, cwd=info.cwd, tag=info.tag)
    except InvalidRequest:
        raise WireError("a command's description is not that of any request") from None
    return info


def _submission(command_id: str, asked: CommandRequest | CommandInfo) -> Submission:
    """Describe a command for hooks and the audit trail. Its variables' values may be secret, and are left out."""
    details = {name: getattr(asked, name, None) for name in ("cwd", "timeout", "tag", "background")}
    details["env"] = sorted(asked.env or {})
    details["user"] = asked.user if asked.user == "root" else None
    return Submission(
        id=command_id,
        kind="terminal" if asked.terminal else "command",
        code=asked.command if isinstance(asked.command, str) else shlex.join(asked.command),
        details={name: value for name, value in details.items() if value},
    )


def _released(result: CommandResult, after: int) -> Iterator[OutputEvent]:
    """Yield the output that the hooks allowed. Offsets count through stdout and then stderr."""
    texts: dict[StreamName, str] = {"stdout": result.stdout, "stderr": result.stderr}
    offset = 0
    for name, text in texts.items():
        start, offset = offset, offset + len(data := text.encode())
        if rest := data[max(0, after - start) :].decode(errors="replace"):
            yield OutputEvent(stream=name, text=rest, offset=offset)


async def _result(events: CommandEvents) -> CommandResult:
    async with contextlib.aclosing(events):
        async for event in events:
            if isinstance(event, ExitEvent):
                return event.result
    raise AssertionError("the last event is the exit")
