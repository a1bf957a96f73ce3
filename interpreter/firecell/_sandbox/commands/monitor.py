"""See one command through the hooks and into the audit trail, whether or not a client reads it."""

import asyncio
import base64
import contextlib
import datetime
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._audit.admission import Admission
from firecell._audit.auditor import Auditor
from firecell._audit.masking import Masker
from firecell._backends.base import Machine
from firecell._egress.contacts import ContactCounter
from firecell._errors import CommandDenied, FirecellError, SandboxFailed
from firecell._models.commands import CommandInfo, CommandRequest, CommandResult
from firecell._models.executions import CellError, Execution, Status, Usage
from firecell._models.stored import StoredSandbox
from firecell._sandbox.commands.channel import CommandChannel
from firecell._sandbox.commands.decoding import OutputDecoder
from firecell._sandbox.commands.output import (
    DETACHED,
    LOST,
    CommandExit,
    ExitUnknown,
    OutputChunk,
    OutputGap,
    read_output,
    result_of,
)
from firecell._sandbox.files import Changes, list_changes
from firecell._sandbox.locks import ExecutionLock
from firecell._util import tracing
from firecell_guest._wire.commands import PAST_ALL_OUTPUT

# How long a command with much output waits for its first reader.
_READER_ON_ITS_WAY_S, _READER_MAY_COME_S = 3.0, 1.0
# The trail and the hooks have the words for a cell.
_AS_FOR_A_CELL: dict[str, Status] = {"killed": "interrupted", "timeout": "timeout", LOST: "died"}


@dataclass(frozen=True)
class CommandDependencies:
    """What the commands of a sandbox share with its cells."""

    line: CommandChannel
    overseer: Auditor
    contacts: ContactCounter
    turn: ExecutionLock
    is_running_code: Callable[[], bool]
    facts: Callable[[], StoredSandbox]
    taking_changes: asyncio.Lock = field(default_factory=asyncio.Lock)

    def masker_for(self, info: CommandInfo) -> Masker | None:
        oversight = self.overseer.services
        return oversight.masker if info.mask or oversight.masks_outputs else None

    def limit_bytes(self) -> int | None:
        return (output_mb := self.facts().shape.output_mb) and output_mb * 2**20


class CommandMonitor:
    """The result of its `task` has the output only if hooks review that."""

    task: asyncio.Task[CommandResult | None]

    def __init__(self, setting: CommandDependencies, case: Admission) -> None:
        self.is_reviewed = case.is_reviewed
        self.stdin_bytes = 0
        self.last_machine: Machine | None = None
        self._setting = setting
        self._case = case
        self._contacts = ContactCounter(lambda _: None)

    def start(self, request: CommandRequest, has_reader: bool) -> Awaitable[CommandInfo | FirecellError]:
        """A failure is returned, since nobody may be left to catch it."""
        started: asyncio.Future[CommandInfo | FirecellError] = asyncio.get_running_loop().create_future()

        async def work() -> CommandResult | None:
            try:
                info = await self._admit_and_start(request, has_reader)
            except FirecellError as error:
                self._case.close("error", CellError(name=type(error).__name__, message=""))
                started.set_result(error)
                return None
            started.set_result(info)
            return await self._see_through(info)

        self._begin(work)
        self.task.add_done_callback(lambda _: started.cancel())
        return asyncio.shield(started)

    def take_over(self, info: CommandInfo) -> None:
        """One that an earlier gateway started, or that came with a snapshot."""
        self._begin(lambda: self._see_through(info))

    def _begin(self, work: Callable[[], Awaitable[CommandResult | None]]) -> None:
        async def attended() -> CommandResult | None:
            line = self._setting.line
            with contextlib.ExitStack() as stack:
                span = stack.enter_context(tracing.span("firecell.execution", self._case.span_attributes()))
                if not line.keeps_processes:
                    # An idle sandbox's pause would end it.
                    stack.enter_context(line.continuity.barrier.in_use())
                stack.callback(self._setting.contacts.copies.discard, self._contacts)
                result = await work()
                span.set({"firecell.status": result.status if result else "error"})
                return result

        self.task = asyncio.create_task(attended())

    async def _admit_and_start(self, request: CommandRequest, has_reader: bool) -> CommandInfo:
        line = self._setting.line
        self._case.record_waiting()
        with line.continuity.barrier.in_use():
            if denial := await self._case.admit():
                line.kernel.check_not_ended()
                raise CommandDenied(denial.message)
        self._count_contacts()
        info = CommandInfo(
            id=self._case.id,
            pid=1,
            is_running=True,
            started_at=datetime.datetime.now(datetime.UTC),
            env=request.env or {},
            **{name: getattr(request, name) for name in ("command", "cwd", "tag", "timeout", "terminal", "mask")},
        )
        first_bytes = (request.input or "").encode()
        self.stdin_bytes += len(first_bytes)
        terminal = {"TERM": "xterm-256color"} if request.terminal else {}
        arguments: dict[str, Any] = {
            "described": msgspec.to_builtins(info),
            "argv": request.argv(),
            "cwd": request.cwd or "",
            "env": terminal | line.kernel.environment | info.env,
            "input": base64.b64encode(first_bytes).decode(),
            "keeps_stdin": request.stdin or bool(request.terminal),
            "first_credit_s": _READER_ON_ITS_WAY_S if has_reader or self.is_reviewed else _READER_MAY_COME_S,
        }
        # Like an upload it waits for an atomic cell, whose failure would undo it.
        reported = await line.call("start_command", "the command", CommandInfo, changes_files=True, **arguments)
        return replace(info, pid=reported.pid)

    def _count_contacts(self) -> None:
        self._contacts.begin()
        self._setting.contacts.copies.add(self._contacts)

    async def _see_through(self, info: CommandInfo) -> CommandResult:
        line = self._setting.line
        if self._contacts not in self._setting.contacts.copies:
            self._count_contacts()
        while True:
            ending, transcript = await self._await_end(info)
            if not (isinstance(ending, ExitUnknown) and ending.status == DETACHED):
                break
            with contextlib.suppress(SandboxFailed):
                await line.kernel.unless_ended(line.continuity.until_awake())
        self.last_machine = None if line.continuity.is_paused or line.kernel.failure else line.kernel.machine
        changes = await self._take_changes()
        result = replace(result_of(info, ending), files=changes.files, network=self._contacts.end())
        if self.is_reviewed:
            result = transcript.into(result)
        processes = changes.processes
        if masker := self._setting.masker_for(info):
            result = replace(result, files=masker.within(result.files), network=masker.within(result.network))
            processes = masker.within(processes)
        execution = _as_execution(result, ending.cpu_ms if isinstance(ending, CommandExit) else 0)
        denial = await self._case.review(replace(execution, processes=processes))
        details = {"exit_code": result.exit_code, "signal": result.signal, "stdin_bytes": self.stdin_bytes}
        self._case.close(execution.status, execution.error, **details)
        if denial:
            return CommandResult(id=info.id, status="withheld", exit_code=None, message=denial.message)
        return result

    async def _await_end(self, info: CommandInfo) -> tuple[CommandExit | ExitUnknown, OutputDecoder]:
        """The agent holds the timeout, which must outlast a gateway, and the host holds the agent to it."""
        setting = self._setting
        transcript = OutputDecoder(0, setting.masker_for(info), is_terminal=False)
        items = read_output(setting.line, info.id, 0 if self.is_reviewed else PAST_ALL_OUTPUT, setting.limit_bytes())
        holding = asyncio.create_task(self._hold_to(info.timeout)) if info.timeout else None
        try:
            async with contextlib.aclosing(items):
                async for item in items:
                    if not isinstance(item, OutputChunk | OutputGap):
                        list(transcript.flush())
                        return item, transcript
                    list(transcript.add(item))
        finally:
            if holding:
                holding.cancel()
        raise AssertionError("a reading has an end")

    async def _hold_to(self, timeout_s: float) -> None:
        line, left_s = self._setting.line, timeout_s + AGENT_TIMEOUT_S
        # The machine stands still for a snapshot, so after one the time begins again.
        while left_s > 0:
            began = time.monotonic()
            await asyncio.sleep(left_s)
            async with line.continuity.barrier.enter(changes_files=True):
                left_s = timeout_s + AGENT_TIMEOUT_S if line.continuity.barrier.reopened_at > began else 0
        line.kernel.fail("its agent did not end a command at its timeout")

    async def _take_changes(self) -> Changes:
        """Those since the last cell or command ended. While a cell runs, they are left to it."""
        setting = self._setting
        with contextlib.suppress(TimeoutError, SandboxFailed):
            async with setting.taking_changes, asyncio.timeout(0) as only_if_free, setting.turn:
                only_if_free.reschedule(None)
                if not (setting.is_running_code() or setting.line.continuity.is_paused):
                    return await list_changes(setting.line.kernel.relay)
        return Changes([], truncated=False)


def _as_execution(result: CommandResult, cpu_ms: float) -> Execution:
    status = _AS_FOR_A_CELL.get(result.status, "error" if result.exit_code else "ok")
    name = {"timeout": "Timeout", "interrupted": "Killed", "died": "Lost"}.get(status, "ExitCode")
    return Execution(
        id=result.id,
        execution_count=None,
        status=status,
        stdout=result.stdout,
        stderr=result.stderr,
        truncated=result.truncated,
        state_lost=False,
        error=None if status == "ok" else CellError(name=name, message=result.message or str(result.exit_code)),
        results=[],
        files=result.files,
        network=result.network,
        usage=Usage(wall_ms=result.wall_ms, cpu_ms=round(cpu_ms, 1), peak_memory_bytes=0),
    )
