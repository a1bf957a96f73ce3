"""Pull a command's output and its exit from the agent, across the breaks that snapshots cause."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from firecell._agent.protocol import FollowCommand
from firecell._agent.streams import Reply, decode, only_part
from firecell._errors import CommandNotFound, SandboxFailed
from firecell._kernels.instance import Instance
from firecell._models.commands import CommandInfo, CommandResult
from firecell._models.executions import StreamName
from firecell._sandbox.commands.channel import CommandChannel, StreamPaused
from firecell_guest._wire import Frame, Kind, WireError
from firecell_guest._wire.commands import PAST_ALL_OUTPUT, STDERR, STDOUT

DETACHED, LOST = "detached", "lost"

_STREAMS: dict[bytes, StreamName] = {STDOUT: "stdout", STDERR: "stderr"}
_MAX_OFFSET = 2**53
_Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]


class OutputChunk(NamedTuple):
    """Bytes of one stream. `end` is the offset after them."""

    stream: StreamName
    data: bytes
    end: int


class OutputGap(NamedTuple):
    """Output that the agent no longer has. `end` is the offset after it."""

    size: int
    end: int


class CommandExit(Struct):
    """How a command ended, as the agent reports it. A negative `exit_code` is a signal's number."""

    exit_code: Annotated[int, Meta(ge=-64, le=255)]
    has_timed_out: bool
    wall_ms: _Milliseconds
    cpu_ms: _Milliseconds
    size: Annotated[int, Meta(ge=0, le=_MAX_OFFSET)]


class ExitUnknown(NamedTuple):
    """Why this reader will not see the command's exit."""

    status: str
    message: str


def result_of(info: CommandInfo, ending: CommandExit | ExitUnknown) -> CommandResult:
    """Build a command's result, without its output."""
    if isinstance(ending, ExitUnknown):
        return CommandResult(id=info.id, status=ending.status, exit_code=None, message=ending.message)
    result = CommandResult(id=info.id, status="exited", exit_code=ending.exit_code, wall_ms=round(ending.wall_ms, 1))
    if (number := -ending.exit_code) > 0:
        result.signal = signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
        result.status, result.exit_code, result.message = "killed", 128 + number, f"It was killed by {result.signal}."
    if ending.has_timed_out and info.timeout:
        result.status, result.message = "timeout", f"It ran past its limit of {info.timeout:g} s, and was killed."
    return result


async def read_output(
    channel: CommandChannel, command_id: str, offset: int, limit_bytes: int | None = None
) -> AsyncGenerator[OutputChunk | OutputGap | CommandExit | ExitUnknown]:
    """Yield a command's output from `offset` on, and last its exit. Nothing past `limit_bytes` is fetched."""
    instance: Instance | None = None
    limit = limit_bytes or _MAX_OFFSET
    try:
        while True:
            async with channel.long_stream(FollowCommand(command_id, offset), f"command {command_id}") as stream:
                if instance not in (None, stream.instance):
                    yield ExitUnknown(
                        DETACHED, "The sandbox was restored from a snapshot that has it. Follow it again."
                    )
                    return
                instance = stream.instance
                with channel.translating_errors(), contextlib.suppress(_Aborted):
                    while True:
                        try:
                            frame = await stream.pull(offset if offset < limit else PAST_ALL_OUTPUT)
                        except ConnectionError as error:
                            raise _Aborted if stream.was_aborted else error from None
                        if frame.kind is Kind.REPLY:
                            end = decode(decode(only_part(frame), Reply).value, CommandExit)
                            if end.size > offset:
                                yield OutputGap(end.size - offset, end.size)
                            yield end
                            return
                        for item in _items(frame, offset, limit):
                            yield item
                            offset = item.end
                        await asyncio.sleep(0)
    except StreamPaused:
        if channel.lifecycle.has_paused_processes:
            yield ExitUnknown(DETACHED, "The sandbox was paused, and it goes on when that wakes. Follow it again.")
        else:
            yield ExitUnknown(LOST, "The sandbox was paused, and its snapshot holds no processes.")
    except CommandNotFound:
        yield ExitUnknown(LOST, "The sandbox was restored from a snapshot that does not have it.")
    except SandboxFailed as error:
        yield ExitUnknown(LOST, f"Its end is unknown: {error}.")


class _Aborted(Exception):
    """The host closed the stream, so it is to be opened again."""


def _items(frame: Frame, offset: int, limit: int) -> Iterator[OutputChunk | OutputGap]:
    """Validate a frame and yield its output. There is at least one item, so no agent can keep a reader spinning."""
    if not (frame.parts and offset < limit and offset <= frame.number < _MAX_OFFSET):
        raise WireError("a command's output is out of order")
    if frame.number > offset:
        yield OutputGap(frame.number - offset, offset := frame.number)
    for part in frame.parts:
        if part[:1] not in _STREAMS or len(part) == 1:
            raise WireError("a piece of a command's output is empty, or of no stream")
        if data := part[1 : 1 + max(0, limit - offset)]:
            yield OutputChunk(_STREAMS[part[:1]], data, offset := offset + len(data))
