"""An instance: one running machine, with its agent and its kernels."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from firecell._agent import clock
from firecell._agent.client import AgentClient, AgentRefused
from firecell._backends.base import DiskMachine, Machine, Measurement
from firecell._errors import ended_error
from firecell._kernels.kernel import Kernel, sandbox_ended
from firecell._models.contexts import HOME, MAIN_CONTEXT
from firecell._models.machines import MachineSpec
from firecell._models.stored import StoredContext
from firecell._util.tasks import Notifier, TaskScope
from firecell_guest._wire import WireError

Value = TypeVar("Value")

MAIN_CONTEXT_AT_BOOT = StoredContext(id=MAIN_CONTEXT, language="python", cwd=HOME, is_up=True)


class InstanceOwner(Protocol):
    """The sandbox that holds an instance."""

    def end(self, reason: str) -> None:
        """End the sandbox because its instance has failed. This must call `Instance.stop`."""

    def on_connection_waiting(self) -> None: ...

    def on_freeze(self) -> None:
        """Close any stream to the agent, since the machine is about to be saved."""


class Instance:
    """A failure of any relay stops the whole instance, and ends the sandbox that owns it."""

    def __init__(self, machine: Machine, spec: MachineSpec, contexts: Iterable[StoredContext] = ()) -> None:
        """Connect to the kernel that the machine booted with, and to one for each of `contexts`."""
        self.machine = machine
        self.spec = spec
        self.agent = AgentClient(machine)
        self.tasks = TaskScope("a relay", on_failure=lambda error: self.fail(f"the host lost its relay: {error!r}"))
        self.owner: InstanceOwner | None = None
        self.failure: str | None = None
        # The variables that every kernel is to have.
        self.environment: dict[str, str] = {}
        self.kernels: dict[str, Kernel] = {}
        # If it was restored, what it lacks of the saved one: the variables' names, and a phrase for each thing.
        self.lost: list[str] = []
        self.losses: list[str] = []
        self._stopped = Notifier()
        self._saving = asyncio.Lock()
        self._is_metering = False
        # The meter's last readings, for the cells that end after the machine is gone.
        self._last_readings: tuple[Measurement, int] | None = None
        self.main = self.add_kernel(MAIN_CONTEXT_AT_BOOT)
        for context in contexts:
            self.add_kernel(context)
        self._keeping_time = self.tasks.spawn(self._keep_time())

    def disk_bytes(self) -> int:
        """Return how much of its disk is written, as the host sees it."""
        if not (self.spec.has_disk and isinstance(self.machine, DiskMachine)):
            return 0
        return min(self.machine.disk_bytes(), self.spec.disk_mb * 2**20)

    def unwritten_bytes(self) -> int:
        return self.spec.host_disk_mb * 2**20 - self.disk_bytes()

    def add_kernel(self, context: StoredContext) -> Kernel:
        self.kernels[context.id] = kernel = Kernel(self, context)
        return kernel

    def drop_kernel(self, context_id: str) -> None:
        self.kernels.pop(context_id).relay.close("its context was removed")

    def assume_environment(self, variables: dict[str, str]) -> None:
        """Note the variables that the kernels have already, from a snapshot or from an earlier gateway."""
        self.environment = variables
        for kernel in self.kernels.values():
            kernel.environment = variables

    def update_environment(self, whole: dict[str, str], changed: dict[str, str]) -> None:
        """Set variables: in the main kernel at once, and in each other one before its next cell."""
        self.environment = whole
        self.main.send_environment(changed)

    def begin_metering(self) -> None:
        if not self._last_readings:
            self._is_metering = True
            self.machine.meter.begin()

    def end_metering(self) -> Measurement:
        self._is_metering = False
        return self._last_readings[0] if self._last_readings else self.machine.meter.end()

    def memory_kills(self) -> int:
        return self._last_readings[1] if self._last_readings else self.machine.meter.memory_kills()

    def check_not_ended(self) -> None:
        if self.failure:
            raise ended_error(self.failure)

    async def unless_ended(self, work: Coroutine[Any, Any, Value]) -> Value:
        """Run the work, but cancel it and raise SandboxFailed if the instance stops."""
        return await self._stopped.run_unless(work, lambda: ended_error(self.failure) if self.failure else None)

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """Close the relays while a backend saves the machine. The machine is not killed before the block ends."""
        relays = [kernel.relay for kernel in self.kernels.values()]
        async with self._saving:
            self.check_not_ended()
            for relay in relays:
                await relay.disconnect()
            if self.owner:
                self.owner.on_freeze()
            try:
                yield
            finally:
                for relay in relays:
                    relay.connect()

    def fail(self, reason: str) -> None:
        if self.owner:
            self.owner.end(reason)
        else:
            self.stop(reason)

    def stop(self, reason: str) -> None:
        """Close the relays, and end every cell and call. The machine runs until `close`."""
        if self.failure is None:
            self.failure = reason
            for kernel in list(self.kernels.values()):
                kernel.relay.close(reason)
                kernel.mark_dead(sandbox_ended(reason))
            self._keeping_time.cancel()
            self._stopped.notify()

    async def disconnect(self) -> None:
        """Stop, and wait until the relays' streams are closed."""
        self.stop("it is no longer needed")
        await self.tasks.close()

    async def close(self) -> None:
        """Stop, and kill the machine, even if the caller is cancelled."""
        self.stop("it is no longer needed")
        await asyncio.shield(self._kill())

    @contextlib.asynccontextmanager
    async def closing_on_error(self) -> AsyncIterator["Instance"]:
        try:
            yield self
        except BaseException:
            await self.close()
            raise

    async def _keep_time(self) -> None:
        await asyncio.sleep(clock.INTERVAL_S)
        while self.agent.serves("clock"):
            # An agent that has failed is the relays' to report.
            with contextlib.suppress(AgentRefused, OSError, WireError):
                async with self._saving:
                    await clock.correct(self.agent)
            await asyncio.sleep(clock.INTERVAL_S)

    async def _kill(self) -> None:
        async with self._saving:
            try:
                await self.disconnect()
                usage = self.end_metering() if self._is_metering else Measurement(0, 0)
                self._last_readings = self._last_readings or (usage, self.memory_kills())
            finally:
                await self.machine.kill()
