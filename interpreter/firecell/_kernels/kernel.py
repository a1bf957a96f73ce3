"""One kernel, as the host sees it: run a cell to a true outcome, whatever the cell or the kernel does."""

import asyncio
import contextlib
import signal
import socket
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Protocol, TypeVar

from msgspec import Meta

from firecell._agent.messages import Message, shell_request
from firecell._agent.relay import AGENT_GONE, Relay
from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._backends.base import Machine
from firecell._errors import SandboxFailed
from firecell._kernels.cell import Cell
from firecell._kernels.late_output import LateOutput
from firecell._kernels.output_budget import OutputBudget
from firecell._models.executions import CellError, Status
from firecell._models.machines import MachineSpec
from firecell_guest._wire import QUERY_REQUEST

if TYPE_CHECKING:
    from firecell._kernels.context import ContextKernel

_INTERRUPT_GRACE_S = 1.0
# Twice: a signal that lands just before a blocking call, such as a sleep, waits unseen until the call ends.
# The last wait is longer, since on a busy host a kernel that has obeyed still needs time to say so.
_GRACES_OF_AN_OVERDUE_CELL_S = (_INTERRUPT_GRACE_S, 3.0)
# `idle` and the reply travel on different sockets. An interrupt that lands in ipykernel's own code loses the reply.
_LATE_REPLY_S = 5.0
_LATE_REPLY_AFTER_INTERRUPT_S = 0.5
# A dying kernel's streams break before its agent can say why.
_LATE_DEATH_S = 0.25
# If this process was held up just as a cell's time ran out, the news of its end is still unread.
_LAST_LOOK_S = 0.01

# Of the sandbox's memory, for the tables that are kept for paging and download.
_TABLE_SHARE = 0.25

STATE_LOST = "Its variables are lost; files are kept, and the next cell gets a new kernel."
VARIABLES_KEPT = "Variables are kept."

_Bytes = Annotated[int, Meta(ge=0, le=2**53)]
Value = TypeVar("Value")


class Outcome(NamedTuple):
    status: Status
    error: CellError | None


class Audience(Protocol):
    """The Jupyter clients of a kernel."""

    def on_message(self, message: Message) -> None: ...

    def on_message_lost(self) -> None: ...

    def on_death(self, death: CellError) -> None: ...


class WayOut(Protocol):
    """The host's end of a sandbox's connections."""

    def on_connection_waiting(self) -> None: ...

    def on_new_machine(self) -> None: ...

    def abort_connections(self) -> None: ...


class Kernel:
    def __init__(self, machine: Machine | None, shape: MachineSpec) -> None:
        """It has no machine while its sandbox is paused, and `wake` then gets it one."""
        self.id = str(uuid.uuid4())
        self.wake: Callable[[], Awaitable[None]] | None = None
        self.environment: dict[str, str] = {}
        self.interrupts_asked = 0
        # The further kernels of its machine, by their contexts' ids.
        self.contexts: dict[str, ContextKernel] = {}
        self.relay = Relay(machine, self)
        self.deaths = 0
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.on_death_or_revival: Callable[[], None] = lambda: None
        self.audience: Audience | None = None
        self.way_out: WayOut | None = None
        self._machine = machine
        self._shape = shape
        self.ration = OutputBudget(shape.output_mb)
        self._cell: Cell | None = None
        self._late = LateOutput()
        self._inquiry_id: str | None = None
        self._answer: Message | None = None
        self._interrupted = self._has_run_a_cell = False
        self._kills_asked = 0
        self.is_starting = False
        self._death: CellError | None = None
        self._memory_kills = 0
        self._changed = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return self._machine is not None and not (self._death or self._kills_asked or self.is_starting)

    @property
    def is_dead(self) -> bool:
        return self._death is not None

    @property
    def machine(self) -> Machine:
        if self._machine is None:
            raise SandboxFailed(f"the sandbox ended: {self.failure}" if self.failure else "the sandbox is paused")
        return self._machine

    @property
    def shape(self) -> MachineSpec:
        return self._shape

    def listed_contexts(self) -> list["ContextKernel"]:
        return [one for one in self.contexts.values() if one.is_listed]

    async def dial(self) -> socket.socket:
        try:
            return await self.machine.dial()
        except OSError as error:
            raise SandboxFailed(f"the sandbox cannot be reached: {error!r}") from None

    def fail(self, reason: str) -> None:
        """End the sandbox."""
        self.relay.fail(reason)

    def check_not_ended(self) -> None:
        if self.failure:
            raise SandboxFailed(f"the sandbox ended: {self.failure}")

    async def move_to(self, other: "Kernel | None") -> None:
        """Go on in another's machine, which has an epoch of its own, or in none. The old machine is killed."""
        relay, machine = self.relay, self._machine
        self.relay, self._machine = (other.relay, other.machine) if other else (Relay(None, self), None)
        self.relay.listener = self
        self._death, self._has_run_a_cell = other._death if other else None, False
        if self.way_out:
            self.way_out.abort_connections()
            self.way_out.on_new_machine()
        if other:
            self._shape, self.ration = other._shape, other.ration
        if other and other.failure:
            self.on_relay_failed(other.failure)
        await relay.hang_up()
        if machine:
            await machine.kill()

    async def discard(self) -> None:
        self.fail("it is no longer needed")
        if self._machine:
            await asyncio.shield(self._machine.kill())

    async def unless_ended(self, work: Coroutine[Any, Any, Value]) -> Value:
        """The work is cancelled if the sandbox ends."""
        return await self._race(work, lambda: self.failure is not None)

    async def while_alive(self, work: Coroutine[Any, Any, Value]) -> Value:
        """The work is cancelled if the kernel ends."""
        self.count_memory_kills()
        try:
            return await self._race(work, lambda: self._death is not None)
        except SandboxFailed:
            if await self._until(lambda: False, _LATE_DEATH_S) and self._death:
                raise SandboxFailed(f"a snapshot was not completed. {self._death.message}") from None
            raise

    async def wait_until_ready(self) -> None:
        await self.relay.call("await_kernel", type(None))
        if self._death:
            raise SandboxFailed(f"the sandbox's kernel did not start: {self._death.message.removesuffix(STATE_LOST)}")

    def set_environment(self, environment: dict[str, str]) -> None:
        self.environment, self._has_run_a_cell = self.environment | environment, False
        if environment:
            self.request("firecell_environment", environment)

    async def revive(self) -> None:
        """Start a new kernel if the last one has ended."""
        self.check_not_ended()
        if (self._machine is None or self._death) and self.wake:
            await self.wake()
        if self._death:
            self._death, self.is_starting = None, True
            self.on_death_or_revival()
            try:
                await self.relay.call("start_kernel", type(None))
            finally:
                self.is_starting = False
            self.set_environment(self.environment)
            self.on_death_or_revival()

    async def kill(self, call: str = "kill_kernel") -> None:
        """End the kernel, and with it any cell that is running."""
        if self._cell:
            self._cell.output.hurry()
        self._kills_asked += 1
        try:
            await self.relay.call(call, type(None))
        finally:
            self._kills_asked -= 1
            self._changed.set()

    async def wait_for_kills(self) -> None:
        while self._kills_asked:
            self._changed.clear()
            await self._changed.wait()

    def count_memory_kills(self) -> None:
        """Call it before work, so that an earlier kill is not taken for the cause of a death."""
        self._memory_kills = self.machine.meter.memory_kills()

    def has_hit_memory_limit(self) -> bool:
        """Since `count_memory_kills`. The process that was killed need not be the kernel."""
        return (self._death is not None and self._death.name == "OutOfMemory") or self._ran_out_of_memory()

    def interrupt(self) -> None:
        if self._cell:
            self._interrupted = True
            self._cell.output.hurry()
            # The kernel ignores the signal until it has begun the cell; `on_message` sends it then.
            if self._cell.started:
                self.send_interrupt()

    def send_interrupt(self) -> None:
        self.relay.interrupt()
        # A cell that waits in `await` notices the signal only when something wakes its loop.
        self.request("kernel_info_request", {})

    async def stop_unless(self, has_stopped: Callable[[], bool]) -> None:
        """For a Jupyter client's overdue cell: two interrupts, and then the kernel's end."""
        for grace_s in _GRACES_OF_AN_OVERDUE_CELL_S:
            self.send_interrupt()
            if await self._until(has_stopped, grace_s) or has_stopped():
                return
        await self.kill()

    async def execute(
        self, cell: Cell, code: str, timeout_s: float, noted: Callable[[], Awaitable[None]], **more: Any
    ) -> Outcome:
        """The cell is sent once `noted` has returned, with `more` in its request."""

        async def send_and_wait() -> Outcome:
            await noted()
            await self.revive()
            if not self._has_run_a_cell:
                # The agent may first have to start a kernel with the sandbox's settings, which is not the cell's time.
                await self.relay.call("await_kernel", type(None))
                self._has_run_a_cell = True
            self.count_memory_kills()
            self.ration.renew()
            content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False, **more}
            content["firecell_table_bytes"] = int(self._shape.memory_mb * 2**20 * _TABLE_SHARE)
            with self.relay.together():
                self.relay.announce_cell(cell.id, timeout_s, cell.key_digest)
                self.request("execute_request", content, cell.id)
            return await self._await_outcome(cell, timeout_s, timeout_s)

        return await self._see_through(cell, send_and_wait())

    async def inquire(self, question: dict[str, object]) -> Message:
        """Ask about the kernel's state, while no cell runs."""
        await self.revive()
        self.count_memory_kills()
        self._inquiry_id = uuid.uuid4().hex
        try:
            self.request(QUERY_REQUEST, question, self._inquiry_id)
            if not await self._until(lambda: self._answer is not None, AGENT_TIMEOUT_S):
                # Twice, as for a cell. The wait keeps the signal from landing in the next one.
                for _ in range(2):
                    self.send_interrupt()
                    if await self._until(lambda: self._answer is not None, _INTERRUPT_GRACE_S):
                        break
                raise SandboxFailed(f"the kernel did not answer within {AGENT_TIMEOUT_S:g} s, and was interrupted")
            if self._answer is None:
                raise SandboxFailed(f"the kernel ended before it answered. {self._death and self._death.message}")
            return self._answer
        finally:
            self._inquiry_id = self._answer = None

    async def take_peak_memory(self) -> int:
        """For a machine whose meter cannot tell."""
        with contextlib.suppress(SandboxFailed):
            return await self.relay.call("take_peak_memory", _Bytes)
        return 0

    def on_message(self, message: Message) -> None:
        for admitted in self.ration.admit(message):
            self._deliver(admitted)

    def digest_some(self) -> bool:
        return self._cell is not None and self._cell.output.fold_some()

    def _deliver(self, message: Message) -> None:
        if self.audience:
            self.audience.on_message(message)
        if message.ticket:
            return
        cell = self._cell
        if cell and message.parent_id == cell.id:
            was_started = cell.started
            cell.take(message)
            if self._interrupted and cell.started and not was_started:
                self.send_interrupt()
            if cell.idle:
                self._changed.set()
        elif message.parent_id == self._inquiry_id and message.type == f"{QUERY_REQUEST}_reply":
            self._answer = message
            self._changed.set()
        elif message.type in ("stream", "display_data", "update_display_data"):
            # A task that an earlier cell left running. Like a thread's, its output goes to the running cell.
            (cell or self._late).take(message)

    def on_message_lost(self) -> None:
        if self._cell:
            self._cell.output.note_loss()
        if self.audience:
            self.audience.on_message_lost()

    def on_connection_waiting(self) -> None:
        if self.way_out:
            self.way_out.on_connection_waiting()

    def on_kernel_ended(self, exit_code: int, out_of_memory: bool, cause: str) -> None:
        if self._death:
            self.fail("its agent broke the protocol: a kernel ended twice")
            return
        if self._kills_asked:
            name, cause = "KernelRestarted", "The kernel was restarted."
        elif exit_code == -signal.SIGKILL and (out_of_memory or self._ran_out_of_memory()):
            name, cause = "OutOfMemory", f"The kernel ran out of memory: the limit is {self._shape.memory_mb} MiB."
        elif cause:
            name = "KernelDied"
        elif -exit_code in list(signal.Signals):
            name, cause = "KernelDied", f"The kernel was killed by {signal.Signals(-exit_code).name}."
        else:
            name, cause = "KernelDied", f"The kernel exited with code {exit_code}."
        self._note_death(name, f"{cause} {STATE_LOST}")

    def on_relay_failed(self, reason: str) -> None:
        if reason == AGENT_GONE and self._ran_out_of_memory():
            reason = f"it ran out of memory, whose limit is {self._shape.memory_mb} MiB"
        self.failure = reason
        self._note_death("SandboxEnded", f"The sandbox ended: {reason}.")
        for other in self.contexts.values():
            other.fail(reason)
        self.on_failure()

    def note_left_behind(self) -> None:
        """Its sandbox is being paused without it."""
        if not self._death:
            self._note_death("KernelRestarted", f"The kernel was restarted. {STATE_LOST}")

    def _note_death(self, name: str, message: str) -> None:
        self._death = CellError(name=name, message=message)
        self.deaths += 1
        self.on_death_or_revival()
        self._changed.set()
        if self.audience:
            self.audience.on_death(self._death)

    def _ran_out_of_memory(self) -> bool:
        return self.machine.meter.memory_kills() > self._memory_kills

    async def _see_through(self, cell: Cell, work: Awaitable[Outcome]) -> Outcome:
        self._cell, self._interrupted = cell, False
        cell.late_output = self._late.text()
        try:
            return await work
        except SandboxFailed:
            return self._outcome(cell)
        finally:
            self._cell, self._late = None, LateOutput(cell.output.masker)

    async def _await_outcome(self, cell: Cell, timeout_s: float, left_s: float) -> Outcome:
        if not (await self._until(lambda: cell.idle, left_s) or await self._until(lambda: cell.idle, _LAST_LOOK_S)):
            return await self._stop_overdue(cell, timeout_s)
        await self._wait_for_reply(cell)
        return self._outcome(cell)

    async def _stop_overdue(self, cell: Cell, timeout_s: float) -> Outcome:
        overdue = f"The cell ran past its limit of {timeout_s:g} s"
        if await self._stops_when_interrupted(cell):
            await self._wait_for_reply(cell)
            message = f"{overdue} and was interrupted. {self._death.message if self._death else VARIABLES_KEPT}"
        else:
            await self.kill()
            message = f"{overdue} and did not stop when interrupted, so the kernel was ended. {STATE_LOST}"
        where = cell.failure() or CellError(name="", message="")
        return Outcome(
            "timeout", CellError(name="Timeout", message=message, traceback=where.traceback, line=where.line)
        )

    async def _stops_when_interrupted(self, cell: Cell) -> bool:
        for grace_s in _GRACES_OF_AN_OVERDUE_CELL_S:
            self.interrupt()
            if await self._until(lambda: cell.idle, grace_s):
                return True
        return False

    async def _wait_for_reply(self, cell: Cell) -> None:
        await self._until(lambda: cell.replied, _LATE_REPLY_AFTER_INTERRUPT_S if self._interrupted else _LATE_REPLY_S)

    def _outcome(self, cell: Cell) -> Outcome:
        if self._death and not (cell.replied and cell.idle):
            return Outcome("interrupted" if self._death.name == "KernelRestarted" else "died", self._death)
        error = cell.failure()
        if not cell.replied:
            name = "KeyboardInterrupt" if self._interrupted else "NoReply"
            error = CellError(name=name, message="The kernel finished the cell without a reply.")
        if error is None:
            return Outcome("ok", None)
        return Outcome("interrupted" if self._interrupted else "error", error)

    async def _race(self, work: Coroutine[Any, Any, Value], is_over: Callable[[], bool]) -> Value:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while not (task.done() or is_over()):
                self._changed.clear()
                await self._changed.wait()
        finally:
            if task.cancel():
                await asyncio.wait([task])
        if task.cancelled():
            raise SandboxFailed(f"the sandbox ended: {self.failure}")
        return task.result()

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None) -> bool:
        """Wait for the condition or the kernel's death. False if the time ran out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not (condition() or self._death):
                    self._changed.clear()
                    await self._changed.wait()
                return True
        return False

    def request(self, kind: str, content: object, message_id: str | None = None) -> None:
        self.relay.send_message(shell_request(self.id, kind, content, message_id))
