"""One kernel, as the host sees it. It runs a cell to a true outcome, whatever the cell or the kernel does."""

import asyncio
import contextlib
import signal
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from firecell._agent.messages import Message, shell_request
from firecell._agent.protocol import OpenContextRelay, OpenRelay
from firecell._agent.relay import AGENT_GONE, Recall, Relay
from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._errors import SandboxFailed
from firecell._kernels.cell import Cell
from firecell._kernels.output_budget import OutputBudget
from firecell._models.contexts import MAIN_CONTEXT
from firecell._models.executions import CellError, Status
from firecell._models.stored import StoredContext
from firecell._util.tasks import Notifier
from firecell_guest._wire import QUERY_REQUEST, REPLAY_MARK

if TYPE_CHECKING:
    from firecell._kernels.instance import Instance

Value = TypeVar("Value")

STATE_LOST = "Its variables are lost; files are kept, and the next cell gets a new kernel."
VARIABLES_KEPT = "Variables are kept."
NOT_STARTED = CellError(name="KernelDied", message="The kernel has not started.")
RESTARTED = CellError(name="KernelRestarted", message=f"The kernel was restarted. {STATE_LOST}")

# The waits after each interrupt. There are two, since a signal that lands just before a blocking call goes unseen until
# the call ends. The last is longer, since on a busy host a kernel that has obeyed still needs time to say so.
_CELL_GRACES_S = (1.0, 3.0)
_QUERY_GRACES_S = (1.0, 1.0)
# `idle` and the reply travel on different sockets. An interrupt that lands in ipykernel's own code loses the reply.
_LATE_REPLY_S = 5.0
_LATE_REPLY_AFTER_INTERRUPT_S = 0.5
# A dying kernel's streams break before its agent can say why.
_LATE_DEATH_S = 0.25
# If this process was held up just as a cell's time ran out, the news of its end is still unread.
_LAST_LOOK_S = 0.01
# Another language's kernel can take longer to start than one call may. Its agent gives up before these are used.
_MAX_WAITS_FOR_A_START = 15
# The share of the sandbox's memory for the tables that are kept for paging and download.
_TABLE_SHARE = 0.25
_END_OF_INPUT = "\x04"


class Outcome(NamedTuple):
    status: Status
    error: CellError | None


class KernelListener:
    """Hears what a kernel does. This one ignores it all, for a kernel that no sandbox has yet."""

    def on_message(self, message: Message) -> None: ...

    def on_message_lost(self) -> None: ...

    def on_late_output(self, message: Message) -> None:
        """Hear of output that came while no cell was running."""

    def on_death(self, death: CellError) -> None: ...

    def on_change(self) -> None:
        """Hear that the kernel is starting, has started, or has been sent its first cell."""


@dataclass
class _Request:
    """A request of the host's own that is not a cell."""

    id: str
    reply_type: str
    is_interruptible: bool
    reply: Message | None = None


class Kernel:
    """The caller of `execute`, `resume_cell`, `query` and `wait_until_idle` holds its context's execution lock."""

    def __init__(self, instance: "Instance", context: StoredContext) -> None:
        self.instance = instance
        # The context as it was when this kernel was added to the instance.
        self.origin = context
        # The agent boots this one itself, and only over this one's relay does it take the sandbox's settings.
        self.is_main = context.id == MAIN_CONTEXT
        self.listener = KernelListener()
        self.session = str(uuid.uuid4())
        self.environment: dict[str, str] = {}
        self.output_budget = OutputBudget(instance.spec.output_mb)
        self.death = None if context.is_up else NOT_STARTED
        self.is_starting = False
        self.has_state = context.has_state
        self._cell: Cell | None = None
        self._request: _Request | None = None
        self._is_interrupted = self._is_settled = self._awaits_replay = False
        self._kills_asked = self._memory_kills = 0
        self._changed = Notifier()
        request = OpenContextRelay(id=context.id, language=context.language, cwd=context.cwd)
        self.relay = Relay(instance.agent, OpenRelay() if self.is_main else request, self, instance.tasks)

    @property
    def is_up(self) -> bool:
        return not (self.death or self._kills_asked or self.is_starting)

    async def execute(
        self,
        cell: Cell,
        code: str,
        timeout_s: float,
        env: dict[str, str] | None = None,
        before_send: Callable[[], Awaitable[None]] | None = None,
    ) -> Outcome:
        """Run a cell, in a new kernel if the last one has died. An interrupt counts during `before_send` too."""
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        content["firecell_table_bytes"] = int(self.instance.spec.memory_mb * 2**20 * _TABLE_SHARE)
        content |= ({"firecell_env": env} if env else {}) | (
            {} if self.is_main else {"firecell_context": self.origin.id}
        )
        self._cell, self._is_interrupted = cell, False
        try:
            if before_send:
                await before_send()
            # This is not the cell's time.
            await self.settle()
            self.count_memory_kills()
            self.output_budget.renew()
            request = shell_request(self.session, "execute_request", content, cell.id)
            self.relay.send_cell(request, cell.id, timeout_s, cell.key_digest)
            if not self.has_state:
                self.has_state = True
                self.listener.on_change()
            return await self._await_outcome(cell, timeout_s, timeout_s)
        except SandboxFailed:
            return self._outcome(cell)
        finally:
            self._cell = None

    async def resume_cell(self, cell: Cell, timeout_s: float, recall: Recall) -> Outcome:
        """Follow a cell that an earlier gateway sent. The agent replays its messages from the start."""
        self._cell, self._is_interrupted, self._awaits_replay = cell, False, True
        cell.missed_s = recall.elapsed_s
        try:
            await self.relay.replay_cell()
            self._awaits_replay = False
            self._is_interrupted |= recall.was_interrupted
            if recall.is_overdue:
                return await self._stop_overdue(cell, timeout_s)
            return await self._await_outcome(cell, timeout_s, timeout_s - cell.missed_s)
        except SandboxFailed:
            return self._outcome(cell)
        finally:
            self._cell = None

    async def query(self, query: dict[str, object]) -> Message:
        """Ask the kernel about its variables or tables."""
        await self.ensure_started()
        self.count_memory_kills()
        self._request = request = _Request(uuid.uuid4().hex, f"{QUERY_REQUEST}_reply", is_interruptible=False)
        try:
            self.send_request(QUERY_REQUEST, query, request.id)
            if not await self._wait(lambda: request.reply, AGENT_TIMEOUT_S):
                # Waiting for the reply keeps the signal from landing in the next cell.
                await self._interrupt_until(lambda: request.reply, _QUERY_GRACES_S)
                raise SandboxFailed(f"the kernel did not answer within {AGENT_TIMEOUT_S:g} s, and was interrupted")
            if request.reply is None:
                raise SandboxFailed(f"the kernel ended before it answered. {self.death and self.death.message}")
            return request.reply
        finally:
            self._request = None

    async def wait_until_idle(self, timeout_s: float | None) -> None:
        """Wait for a cell that an earlier gateway's Jupyter client sent. Nobody is left to answer its `input`."""
        self._request = request = _Request(uuid.uuid4().hex, "kernel_info_reply", is_interruptible=True)
        try:
            self.end_input()
            self.send_request("kernel_info_request", {}, request.id)
            if not await self._wait(lambda: request.reply, timeout_s):
                await self.stop_client_cell(lambda: request.reply)
        finally:
            self._request = None

    async def while_alive(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Run a step of a snapshot, but cancel it and raise SandboxFailed if the kernel dies."""
        self.count_memory_kills()
        try:
            return await self._changed.run_unless(
                work, lambda: SandboxFailed("the kernel ended") if self.death else None
            )
        except SandboxFailed:
            if await self._wait(lambda: False, _LATE_DEATH_S) and self.death:
                raise SandboxFailed(f"a snapshot was not completed. {self.death.message}") from None
            raise

    async def ensure_started(self) -> None:
        """Start a new kernel if the last one has died, and give it the variables that it lacks."""
        self.instance.check_not_ended()
        if not self.death:
            if missing := dict(self.instance.environment.items() - self.environment.items()):
                self.send_environment(missing)
            return
        self.death, self.is_starting, self.has_state = None, True, False
        if not self.is_main:
            self.relay.set_start_environment(self.instance.environment)
        self.listener.on_change()
        try:
            await self.relay.start_kernel()
        finally:
            self.is_starting = False
        self.send_environment(self.instance.environment)
        self.listener.on_change()
        for _ in range(0 if self.is_main else _MAX_WAITS_FOR_A_START):
            if await self.relay.is_settled():
                break

    async def settle(self) -> None:
        """Wait until a kernel runs with the sandbox's settings, for which the agent may have to start another."""
        await self.ensure_started()
        if not self._is_settled:
            await self.relay.await_kernel()
            self._is_settled = True

    def check_started(self, complaint: str) -> None:
        """Raise SandboxFailed, with the cause after the complaint, if the kernel died as it started."""
        if self.death:
            raise SandboxFailed(f"{complaint}: {self.death.message.removesuffix(STATE_LOST).strip()}")

    async def kill(self, removes_context: bool = False) -> None:
        """End the kernel, and with it any cell that is running."""
        if self._cell:
            self._cell.output.hurry()
        self._kills_asked += 1
        try:
            await (self.relay.remove_context() if removes_context else self.relay.kill_kernel())
        finally:
            self._kills_asked -= 1
            self._changed.notify()

    async def wait_for_kills(self) -> None:
        await self._changed.wait_for(lambda: not self._kills_asked)

    def mark_dead(self, death: CellError) -> None:
        self.death = death
        self._changed.notify()
        self.listener.on_death(death)

    def interrupt(self) -> None:
        """Interrupt the host's own cell. A Jupyter client's is interrupted by its scheduler."""
        if self._cell:
            self._is_interrupted = True
            self._cell.output.hurry()
        # The kernel ignores the signal until it has begun the cell; `_dispatch` sends it then.
        if (self._cell and self._cell.started) or (self._request and self._request.is_interruptible):
            self.send_interrupt()

    def send_interrupt(self) -> None:
        self.relay.interrupt()
        # A cell that waits in `await` notices the signal only when something wakes its loop.
        self.send_request("kernel_info_request", {})

    async def stop_client_cell(self, has_stopped: Callable[[], object]) -> None:
        """Interrupt a Jupyter client's overdue cell, and kill the kernel if it does not stop."""
        if not await self._interrupt_until(has_stopped, _CELL_GRACES_S):
            await self.kill()

    def send_request(self, kind: str, content: object, message_id: str | None = None) -> None:
        self.relay.send_message(shell_request(self.session, kind, content, message_id))

    def send_environment(self, variables: dict[str, str]) -> None:
        self.environment, self._is_settled = self.environment | variables, False
        if variables:
            self.send_request("firecell_environment", variables)

    def end_input(self) -> None:
        """Answer a waiting `input()` with the end of the file."""
        self.relay.send_message([b"stdin", *shell_request(self.session, "input_reply", {"value": _END_OF_INPUT})[1:]])

    def count_memory_kills(self) -> None:
        """Take a baseline before work, so that an earlier kill is not taken for the cause of a death."""
        self._memory_kills = self.instance.memory_kills()

    def has_hit_memory_limit(self) -> bool:
        """Whether any process was killed for memory since `count_memory_kills`."""
        is_victim = self.death is not None and self.death.name == "OutOfMemory"
        return is_victim or self.instance.memory_kills() > self._memory_kills

    def on_message(self, message: Message) -> None:
        if self._awaits_replay:
            # What comes before the agent's mark comes again after it.
            self._awaits_replay = message.type != REPLAY_MARK
            return
        for admitted in self.output_budget.admit(message):
            self._dispatch(admitted)

    def process_backlog(self) -> bool:
        return self._cell is not None and self._cell.output.fold_some()

    def on_message_lost(self) -> None:
        if self._cell:
            self._cell.output.note_loss()
        self.listener.on_message_lost()

    def on_connection_waiting(self) -> None:
        if self.instance.owner:
            self.instance.owner.on_connection_waiting()

    def on_kernel_ended(self, exit_code: int, out_of_memory: bool, cause: str) -> None:
        if self.death:
            self.instance.fail("its agent broke the protocol: a kernel ended twice")
        elif self._kills_asked:
            self.mark_dead(RESTARTED)
        elif exit_code == -signal.SIGKILL and (out_of_memory or self.has_hit_memory_limit()):
            cause = f"The kernel ran out of memory: the limit is {self.instance.spec.memory_mb} MiB."
            self.mark_dead(CellError(name="OutOfMemory", message=f"{cause} {STATE_LOST}"))
        else:
            self.mark_dead(CellError(name="KernelDied", message=f"{cause or _describe_exit(exit_code)} {STATE_LOST}"))

    def on_kernel_revived(self) -> None:
        self.death, self.has_state, self.environment = None, True, self.instance.environment
        self.listener.on_change()

    def on_relay_failed(self, reason: str) -> None:
        if reason == AGENT_GONE and self.instance.memory_kills() > self._memory_kills:
            reason = f"it ran out of memory, whose limit is {self.instance.spec.memory_mb} MiB"
        self.instance.fail(reason)

    def _dispatch(self, message: Message) -> None:
        self.listener.on_message(message)
        if message.routing_id:
            return
        cell, request = self._cell, self._request
        if cell and message.parent_id == cell.id:
            was_started = cell.started
            cell.take(message)
            if self._is_interrupted and cell.started and not was_started:
                self.send_interrupt()
            if cell.idle:
                self._changed.notify()
        elif request and (message.parent_id, message.type) == (request.id, request.reply_type):
            request.reply = message
            self._changed.notify()
        elif message.type in ("stream", "display_data", "update_display_data"):
            # It is from a task that an earlier cell left running. Like a thread's output, it goes to the running cell.
            (cell.take if cell else self.listener.on_late_output)(message)

    async def _await_outcome(self, cell: Cell, timeout_s: float, left_s: float) -> Outcome:
        if not (await self._wait(lambda: cell.idle, left_s) or await self._wait(lambda: cell.idle, _LAST_LOOK_S)):
            return await self._stop_overdue(cell, timeout_s)
        await self._wait(lambda: cell.replied, _LATE_REPLY_AFTER_INTERRUPT_S if self._is_interrupted else _LATE_REPLY_S)
        return self._outcome(cell)

    async def _stop_overdue(self, cell: Cell, timeout_s: float) -> Outcome:
        overdue = f"The cell ran past its limit of {timeout_s:g} s"
        if await self._interrupt_until(lambda: cell.idle, _CELL_GRACES_S):
            await self._wait(lambda: cell.replied, _LATE_REPLY_AFTER_INTERRUPT_S)
            message = f"{overdue} and was interrupted. {self.death.message if self.death else VARIABLES_KEPT}"
        else:
            await self.kill()
            message = f"{overdue} and did not stop when interrupted, so the kernel was ended. {STATE_LOST}"
        where = cell.failure() or CellError(name="", message="")
        return Outcome(
            "timeout", CellError(name="Timeout", message=message, traceback=where.traceback, line=where.line)
        )

    async def _interrupt_until(self, has_stopped: Callable[[], object], graces_s: tuple[float, ...]) -> bool:
        for grace_s in graces_s:
            (self.interrupt if self._cell else self.send_interrupt)()
            if await self._wait(has_stopped, grace_s) or has_stopped():
                return True
        return False

    def _outcome(self, cell: Cell) -> Outcome:
        if self.death and not cell.is_finished:
            # Where a language cannot stop a cell, its agent ends the kernel. That is never so for the main one.
            was_stopped = self.death is RESTARTED or (self._is_interrupted and not self.is_main)
            return Outcome("interrupted" if was_stopped else "died", self.death)
        error = cell.failure()
        if not cell.replied:
            name = "KeyboardInterrupt" if self._is_interrupted else "NoReply"
            error = CellError(name=name, message="The kernel finished the cell without a reply.")
        if error is None:
            return Outcome("ok", None)
        return Outcome("interrupted" if self._is_interrupted else "error", error)

    async def _wait(self, condition: Callable[[], object], timeout_s: float | None) -> bool:
        """Wait for the condition or the kernel's death. Return False if the time ran out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait_for(lambda: condition() or self.death)
                return True
        return False


def sandbox_ended(reason: str) -> CellError:
    return CellError(name="SandboxEnded", message=f"The sandbox ended: {reason}.")


def _describe_exit(exit_code: int) -> str:
    if -exit_code in list(signal.Signals):
        return f"The kernel was killed by {signal.Signals(-exit_code).name}."
    return f"The kernel exited with code {exit_code}."
