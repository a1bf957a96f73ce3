"""Take one command through the hooks and into the audit trail, whether or not a client reads it."""

import asyncio
import base64
import contextlib
import datetime
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from firecell._agent.paths import Changes
from firecell._agent.protocol import StartCommand
from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._audit.admission import Admission
from firecell._audit.auditor import Auditor
from firecell._audit.masking import Masker
from firecell._egress.contacts import ContactCounter
from firecell._errors import CommandDenied, FirecellError, SandboxFailed
from firecell._kernels.instance import Instance
from firecell._models.commands import CommandInfo, CommandRequest, CommandResult
from firecell._models.executions import CellError, Execution, Status, Usage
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
from firecell._sandbox.lifecycle import Lifecycle
from firecell._util import tracing
from firecell._util.tasks import TaskScope
from firecell_guest._wire.commands import PAST_ALL_OUTPUT

# How long a command with much output waits for its first reader.
_READER_ON_ITS_WAY_S, _READER_MAY_COME_S = 3.0, 1.0
# The audit trail and the hooks use a cell's statuses.
_CELL_STATUSES: dict[str, Status] = {"killed": "interrupted", "timeout": "timeout", LOST: "died"}


@dataclass(frozen=True)
class CommandDependencies:
    """What commands need of their sandbox, and share with its cells."""

    channel: CommandChannel
    auditor: Auditor
    is_running_code: Callable[[], bool]
    taking_changes: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def lifecycle(self) -> Lifecycle:
        return self.channel.lifecycle

    def masker_for(self, info: CommandInfo) -> Masker | None:
        services = self.auditor.services
        return services.masker if info.mask or services.masks_outputs else None

    def limit_bytes(self) -> int | None:
        return (output_mb := self.lifecycle.stored.value.shape.output_mb) and output_mb * 2**20


class CommandMonitor:
    """The task that follows one command to its end. The result of `task` has output only if hooks review that."""

    task: asyncio.Task[CommandResult | None]

    def __init__(self, sandbox: CommandDependencies, admission: Admission, tasks: TaskScope) -> None:
        self.is_reviewed = admission.is_reviewed
        self.stdin_bytes = 0
        self.last_instance: Instance | None = None
        self._sandbox = sandbox
        self._admission = admission
        self._tasks = tasks
        self._contacts = ContactCounter(lambda _: None)

    def start(self, request: CommandRequest, has_reader: bool) -> Awaitable[CommandInfo | FirecellError]:
        """Admit the command and start it. A failure is returned, since nobody may be left to catch it."""
        started: asyncio.Future[CommandInfo | FirecellError] = asyncio.get_running_loop().create_future()

        async def work() -> CommandResult | None:
            try:
                info = await self._admit_and_start(request, has_reader)
            except FirecellError as error:
                self._admission.close("error", CellError(name=type(error).__name__, message=""))
                started.set_result(error)
                return None
            started.set_result(info)
            return await self._follow_to_end(info)

        self._spawn(work)
        self.task.add_done_callback(lambda _: started.cancel())
        return asyncio.shield(started)

    def adopt(self, info: CommandInfo) -> None:
        """Follow a command that an earlier gateway started, or that came with a snapshot."""
        self._spawn(lambda: self._follow_to_end(info))

    def _spawn(self, work: Callable[[], Awaitable[CommandResult | None]]) -> None:
        async def traced() -> CommandResult | None:
            channel = self._sandbox.channel
            with contextlib.ExitStack() as stack:
                span = stack.enter_context(tracing.span("firecell.execution", self._admission.span_attributes()))
                if not channel.lifecycle.keeps_processes:
                    # No snapshot holds it, so an idle sandbox's pause would free no memory.
                    stack.enter_context(channel.barrier.in_use())
                stack.callback(self._sandbox.lifecycle.egress.contacts.copies.discard, self._contacts)
                result = await work()
                span.set({"firecell.status": result.status if result else "error"})
                return result

        self.task = self._tasks.spawn(traced())

    async def _admit_and_start(self, request: CommandRequest, has_reader: bool) -> CommandInfo:
        channel = self._sandbox.channel
        self._admission.record_waiting()
        with channel.barrier.in_use():
            if denial := await self._admission.admit():
                channel.lifecycle.state.check_not_ended()
                raise CommandDenied(denial.message)
        self._count_contacts()
        info = CommandInfo(
            id=self._admission.id,
            pid=1,
            is_running=True,
            started_at=datetime.datetime.now(datetime.UTC),
            env=request.env or {},
            user="root" if request.user == "root" else "user",
            **{name: getattr(request, name) for name in ("command", "cwd", "tag", "timeout", "terminal", "mask")},
        )
        first_bytes = (request.input or "").encode()
        self.stdin_bytes += len(first_bytes)
        terminal = {"TERM": "xterm-256color"} if request.terminal else {}
        start = StartCommand(
            as_root=info.user == "root",
            described=info,
            argv=request.argv(),
            cwd=request.cwd or "",
            env=terminal | channel.lifecycle.egress.environment() | info.env,
            input=base64.b64encode(first_bytes).decode(),
            keeps_stdin=request.stdin or bool(request.terminal),
            first_credit_s=_READER_ON_ITS_WAY_S if has_reader or self.is_reviewed else _READER_MAY_COME_S,
        )
        # Like an upload it waits for an atomic cell, whose failure would undo it.
        reported = await channel.call(start, "the command", changes_files=True)
        return replace(info, pid=reported.pid)

    def _count_contacts(self) -> None:
        self._contacts.begin()
        self._sandbox.lifecycle.egress.contacts.copies.add(self._contacts)

    async def _follow_to_end(self, info: CommandInfo) -> CommandResult:
        lifecycle = self._sandbox.lifecycle
        if self._contacts not in self._sandbox.lifecycle.egress.contacts.copies:
            self._count_contacts()
        while True:
            ending, output = await self._wait_for_exit(info)
            if not (isinstance(ending, ExitUnknown) and ending.status == DETACHED):
                break
            with contextlib.suppress(SandboxFailed):
                await lifecycle.state.until_awake()
        self.last_instance = None if lifecycle.state.end_reason else lifecycle.instance
        changes = await self._take_changes()
        result = replace(result_of(info, ending), files=changes.files, network=self._contacts.end())
        if self.is_reviewed:
            result = output.into(result)
        processes = changes.processes
        if masker := self._sandbox.masker_for(info):
            result = replace(result, files=masker.within(result.files), network=masker.within(result.network))
            processes = masker.within(processes)
        execution = _as_execution(result, ending.cpu_ms if isinstance(ending, CommandExit) else 0)
        denial = await self._admission.review(replace(execution, processes=processes))
        details = {"exit_code": result.exit_code, "signal": result.signal, "stdin_bytes": self.stdin_bytes}
        self._admission.close(execution.status, execution.error, **details)
        if denial:
            return CommandResult(id=info.id, status="withheld", exit_code=None, message=denial.message)
        return result

    async def _wait_for_exit(self, info: CommandInfo) -> tuple[CommandExit | ExitUnknown, OutputDecoder]:
        """Read to the command's exit. The agent keeps the timeout, which must outlast a gateway."""
        sandbox = self._sandbox
        output = OutputDecoder(0, sandbox.masker_for(info), is_terminal=False)
        items = read_output(sandbox.channel, info.id, 0 if self.is_reviewed else PAST_ALL_OUTPUT, sandbox.limit_bytes())
        enforcing = asyncio.create_task(self._enforce_timeout(info.timeout)) if info.timeout else None
        try:
            async with contextlib.aclosing(items):
                async for item in items:
                    if not isinstance(item, OutputChunk | OutputGap):
                        list(output.flush())
                        return item, output
                    list(output.add(item))
        finally:
            if enforcing:
                enforcing.cancel()
        raise AssertionError("the last item is the exit")

    async def _enforce_timeout(self, timeout_s: float) -> None:
        """End the sandbox if its agent lets the command run well past its timeout."""
        channel, left_s = self._sandbox.channel, timeout_s + AGENT_TIMEOUT_S
        # The machine stands still for a snapshot, so after one the time begins again.
        while left_s > 0:
            began = time.monotonic()
            await asyncio.sleep(left_s)
            async with channel.barrier.enter(changes_files=True):
                left_s = timeout_s + AGENT_TIMEOUT_S if channel.barrier.reopened_at > began else 0
        channel.lifecycle.end("its agent did not end a command at its timeout")

    async def _take_changes(self) -> Changes:
        """Return the files changed since the last cell or command. While a cell runs, they are left to it."""
        sandbox, main = self._sandbox, self._sandbox.lifecycle.contexts.main
        with contextlib.suppress(TimeoutError, SandboxFailed):
            async with sandbox.taking_changes, asyncio.timeout(0) as only_if_free, main.lock:
                only_if_free.reschedule(None)
                if main.current_kernel and not sandbox.is_running_code():
                    return await main.kernel.relay.list_changes()
        return Changes([], truncated=False)


def _as_execution(result: CommandResult, cpu_ms: float) -> Execution:
    status = _CELL_STATUSES.get(result.status, "error" if result.exit_code else "ok")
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
