"""A sandbox's commands, for every protocol. The agent keeps them and their output, and the host oversees them."""

import asyncio
import base64
import builtins
import contextlib
import logging
import secrets
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from firecell._agent.streams import Reply, decode, read_reply
from firecell._config.hooks import Channel
from firecell._config.limits import LimitsConfig
from firecell._errors import CapacityExceeded, CommandDenied, FirecellError, InvalidRequest
from firecell._models.audit import Submission
from firecell._models.commands import (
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
from firecell_guest._wire import WireError
from firecell_guest._wire.commands import MAX_LISTED, PAST_ALL_OUTPUT

CommandEvents = AsyncGenerator[OutputEvent | DroppedEvent | ExitEvent]

_MAX_UNFINISHED = 128
# Of those that have ended. Each may hold the output that the hooks allowed.
_MAX_REMEMBERED = 16
_INPUT_PIECE_BYTES = 2**18
# As JSON, with each byte of an honest one escaped.
_MAX_DESCRIPTION_BYTES = 2**20
_Count = Annotated[int, Meta(ge=0, le=MAX_LISTED)]


class CommandService:
    """Each method wakes a paused sandbox. A command goes on when its client goes away."""

    def __init__(self, setting: CommandDependencies, limits: LimitsConfig) -> None:
        self._setting = setting
        self._line = setting.line
        self._oversight = setting.overseer.services
        self._limits = limits
        self._supervisors: dict[str, CommandMonitor] = {}
        self._taking_up: asyncio.Task[None] | None = None

    async def run(self, request: CommandRequest) -> CommandResult:
        return await _result((await self.stream(request))[1])

    async def start(self, request: CommandRequest) -> CommandInfo:
        """In the background, whatever the request says."""
        return self._shown((await self._start(replace(request, background=True), has_reader=False))[0])

    async def stream(self, request: CommandRequest) -> tuple[CommandInfo, CommandEvents]:
        """Start it, and miss none of its output. Close the events if you stop before their end."""
        self._line.check_reader_limit()
        info, supervisor = await self._start(request, has_reader=True)
        return self._shown(info), self._events(info, supervisor, 0)

    async def follow(self, command_id: str, after: int = 0) -> tuple[CommandInfo, CommandEvents]:
        """From the offset `after`, as far as the sandbox still has it."""
        self._line.check_reader_limit()
        info = await self._get(command_id)
        return self._shown(info), self._events(info, await self._supervisor_of(info), after)

    async def wait(self, command_id: str) -> CommandResult:
        return await _result((await self.follow(command_id))[1])

    async def get(self, command_id: str) -> CommandInfo:
        return self._shown(await self._get(command_id))

    async def list(self) -> builtins.list[CommandInfo]:
        """Oldest first: all that run, and the latest that have ended."""
        shown = []
        for info in await self._list():
            shown.append(self._shown(info))
            # Each may have thousands of words to mask.
            await asyncio.sleep(0)
        return shown

    async def write(self, command_id: str, data: bytes, close: bool = False) -> None:
        """To its stdin or terminal. It waits while the command does not read."""
        hooks = self._oversight.hooks
        if data and (hooks.refuses("stdin") or hooks.refuses("terminals")):
            channel: Channel = "terminals" if (await self._get(command_id)).terminal else "stdin"
            if refusal := self._refusal_of(channel):
                self._setting.overseer.record("refused", channel=channel, command=command_id)
                raise refusal
        for start in range(0, max(len(data), 1), _INPUT_PIECE_BYTES):
            piece, is_last = data[start : start + _INPUT_PIECE_BYTES], start + _INPUT_PIECE_BYTES >= len(data)
            await self._feed(command_id, piece, close and is_last)

    async def send_signal(self, command_id: str, name: SignalName) -> bool:
        """To its process group, and SIGKILL to its whole session. False if it had ended."""
        was_running = await self._line.call("signal_command", _about(command_id), bool, id=command_id, signal=name)
        if was_running:
            self._setting.overseer.record("signal", command=command_id, signal=name)
        return was_running

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        wanted = msgspec.to_builtins(size)
        await self._line.call("resize_command", _about(command_id), type(None), id=command_id, size=wanted)

    def watch(self, query: WatchQuery) -> contextlib.AbstractAsyncContextManager[AsyncIterator[WatchEvent]]:
        """No change after the block's start is missed in silence. The events end if the folder goes, or at a pause."""
        return watch_folder(self._line, query)

    def recover(self) -> None:
        """Complete the entries in the trail that an earlier gateway left open."""
        self._taking_up = asyncio.create_task(self._take_up())

    async def close(self) -> None:
        """Once the sandbox has ended."""
        self._line.abort_streams()
        if self._taking_up:
            self._taking_up.cancel()
        if tasks := [one.task for one in self._supervisors.values() if not one.task.done()]:
            await asyncio.wait(tasks)

    async def _start(self, request: CommandRequest, has_reader: bool) -> tuple[CommandInfo, CommandMonitor]:
        self._limits.check(timeout=request.timeout)
        self._line.kernel.check_not_ended()
        self._check_room()
        if not request.background:
            request = replace(request, timeout=self._limits.timeout_for(request.timeout))
        self._setting.overseer.env_masker.remember(request.env)
        case = self._setting.overseer.open_admission(_submission(_new_id(), request))
        if refusal := self._refusal_to_start(request):
            case.close("denied", CellError(name="Denied", message=str(refusal)))
            raise refusal
        starting = (supervisor := CommandMonitor(self._setting, case)).start(request, has_reader)
        self._remember(case.id, supervisor)
        if isinstance(info := await starting, FirecellError):
            raise info
        return info, supervisor

    def _refusal_to_start(self, request: CommandRequest) -> CommandDenied | None:
        if not request.terminal:
            return self._refusal_of("stdin") if request.stdin or request.input else None
        is_masked = self._oversight.masks_outputs and self._oversight.masker
        if is_masked and "terminals" not in self._oversight.hooks.allow_uninspected:
            return CommandDenied(
                "the operator masks all output, which a terminal cannot hold back for that, "
                "and has not put `terminals` in `hooks.allow_uninspected`"
            )
        return self._refusal_of("terminals")

    def _refusal_of(self, channel: Channel) -> CommandDenied | None:
        if not self._oversight.hooks.refuses(channel):
            return None
        return CommandDenied(
            f"the operator's hooks cannot inspect {channel}, and `hooks.allow_uninspected` does not list `{channel}`"
        )

    def _check_room(self) -> None:
        if sum(not one.task.done() for one in self._supervisors.values()) >= _MAX_UNFINISHED:
            raise CapacityExceeded(f"{_MAX_UNFINISHED} commands are already running or waiting in this sandbox")

    def _remember(self, command_id: str, supervisor: CommandMonitor) -> None:
        self._supervisors[command_id] = supervisor
        supervisor.task.add_done_callback(_log_unforeseen)
        for name in [name for name, one in self._supervisors.items() if one.task.done()][:-_MAX_REMEMBERED]:
            del self._supervisors[name]

    async def _supervisor_of(self, info: CommandInfo) -> CommandMonitor | None:
        """It needs one if its entry in the trail is open, or if no hook has reviewed the output that it has now."""
        stored = None if self._known(info) else await self._oversight.trail.get(info.id)
        if known := self._known(info):
            return known
        if self._oversight.hooks.refuses("terminals"):
            # Only the sandbox says that it is one.
            info = replace(info, terminal=None)
        overseer, submission = self._setting.overseer, _submission(info.id, info)
        is_open = stored and stored.sandbox_id == self._setting.facts().id and stored.kind == submission.kind
        if not (is_open := is_open and stored and not stored.ended_at):
            if not any(hook.covers(submission.kind, is_after=True) for hook in self._oversight.hooks.after):
                return None
            submission = replace(submission, id=_new_id(), details={**submission.details, "output_of": info.id})
        self._check_room()
        case = overseer.open_admission(submission)
        if is_open and stored:
            case.continue_entry(stored)
        (supervisor := CommandMonitor(self._setting, case)).take_over(info)
        self._remember(info.id, supervisor)
        return supervisor

    def _known(self, info: CommandInfo) -> CommandMonitor | None:
        """A rollback can make a command run again, and differently."""
        known = self._supervisors.get(info.id)
        if known and known.task.done() and known.is_reviewed and not self._line.continuity.is_paused:
            return known if known.last_machine is self._line.kernel.machine else None
        return known

    async def _take_up(self) -> None:
        with contextlib.suppress(FirecellError):
            await self._line.continuity.until_awake()
            for info in await self._list():
                self._setting.overseer.env_masker.remember(info.env)
                if (stored := await self._oversight.trail.get(info.id)) and not stored.ended_at:
                    await self._supervisor_of(info)

    async def _events(self, info: CommandInfo, supervisor: CommandMonitor | None, after: int) -> CommandEvents:
        is_reviewed = bool(supervisor and supervisor.is_reviewed)
        transcript = OutputDecoder(after, self._setting.masker_for(info), is_terminal=bool(info.terminal))
        start = PAST_ALL_OUTPUT if is_reviewed else transcript.start
        with self._line.reader():
            async with contextlib.aclosing(
                read_output(self._line, info.id, start, self._setting.limit_bytes())
            ) as items:
                async for item in items:
                    if not isinstance(item, OutputChunk | OutputGap):
                        ending = item
                        break
                    for event in transcript.add(item):
                        yield event
            for event in transcript.flush() if isinstance(ending, CommandExit) else ():
                yield event
            result = transcript.into(result_of(info, ending))
            overseen = await asyncio.shield(supervisor.task) if supervisor and isinstance(ending, CommandExit) else None
        if overseen and is_reviewed:
            for event in _released(overseen, after):
                yield event
            result = overseen
        elif overseen:
            result = replace(result, files=overseen.files, network=overseen.network)
        yield ExitEvent(result=result)

    async def _get(self, command_id: str) -> CommandInfo:
        async with self._line.exchange("get_command", _about(command_id), id=command_id) as (_, reply):
            return replace(_described(reply), id=command_id)

    async def _list(self) -> builtins.list[CommandInfo]:
        async with self._line.exchange("list_commands", "the list of commands") as (stream, reply):
            count: int = decode(reply.value, _Count)
            return [_described(await read_reply(stream)) for _ in range(count)]

    async def _feed(self, command_id: str, piece: bytes, close: bool) -> None:
        data, is_taken = base64.b64encode(piece).decode(), False
        while not is_taken:
            is_taken = await self._line.call(
                "feed_command", _about(command_id), bool, id=command_id, data=data, close=close
            )
        if supervisor := self._supervisors.get(command_id):
            supervisor.stdin_bytes += len(piece)

    def _shown(self, info: CommandInfo) -> CommandInfo:
        masker = self._setting.masker_for(info)
        return masker.within(info) if masker else info


def _new_id() -> str:
    return f"cm{secrets.token_hex(10)}"


def _about(command_id: str) -> str:
    return f"command {command_id[:100]!r}"


def _described(reply: Reply) -> CommandInfo:
    """It goes on to clients, hooks and the trail, so it may hold no more than a request could."""
    if len(reply.value) > _MAX_DESCRIPTION_BYTES:
        raise WireError("a command's description is too large")
    info: CommandInfo = decode(reply.value, CommandInfo)
    try:
        build_request(CommandRequest, command=info.command, env=info.env, cwd=info.cwd, tag=info.tag)
    except InvalidRequest:
        raise WireError("a command's description is not that of any request") from None
    return info


def _submission(command_id: str, asked: CommandRequest | CommandInfo) -> Submission:
    """The values of its variables may be secret, and are left out."""
    details = {name: getattr(asked, name, None) for name in ("cwd", "timeout", "tag", "background")}
    details["env"] = sorted(asked.env or {})
    return Submission(
        id=command_id,
        kind="terminal" if asked.terminal else "command",
        code=asked.command if isinstance(asked.command, str) else shlex.join(asked.command),
        details={name: value for name, value in details.items() if value},
    )


def _released(result: CommandResult, after: int) -> Iterator[OutputEvent]:
    """What the hooks saw. Offsets count through its stdout and then its stderr."""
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


def _log_unforeseen(task: asyncio.Task[CommandResult | None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logging.getLogger("firecell").error("a command's supervision failed", exc_info=error)
