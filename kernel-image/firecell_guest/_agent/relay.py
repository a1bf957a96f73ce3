"""The agent's end of one kernel's relay: it carries the kernel's messages and answers the host's calls."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from firecell_guest._agent.kernels.base import ManagedKernel
from firecell_guest._agent.kernels.spawn import KernelProcess
from firecell_guest._agent.limits import LimitMonitor
from firecell_guest._agent.process_tracker import ProcessTracker
from firecell_guest._agent.replay import ReplayingLink
from firecell_guest._agent.services import Request
from firecell_guest._agent.tasks import start_task
from firecell_guest._wire import Frame, FrameStream, Kind

CallHandler = Callable[[], Awaitable[object]]


class KernelRelay:
    """One context's kernel and its link to the host. `calls` get a reply, and `orders` do not."""

    def __init__(
        self,
        start_kernel: Callable[["KernelRelay", KernelProcess | None], ManagedKernel],
        limit_monitor: LimitMonitor,
        processes: ProcessTracker,
        list_files: Callable[[], Awaitable[Any]],
        service_names: Collection[str],
    ) -> None:
        self.kernel: ManagedKernel | None = None
        self.link = ReplayingLink(self._on_frame, self._interrupt, self.kill_kernel)
        self.link.on_client_cell = processes.watch
        self.orders: dict[str, Callable[[dict[str, Any]], None]] = {
            "interrupt": lambda _: self._interrupt(),
            "cell": lambda _: self._begin_cell(),
        }
        self.calls: dict[str, CallHandler] = {
            "await_kernel": self._await_kernel,
            "is_settled": self._is_settled,
            "start_kernel": self._start_if_ended,
            "kill_kernel": self.kill_kernel,
            "recall": self.link.recall,
            "repeat_cell": self.link.repeat_cell,
            "list_changes": self._list_changes,
        }
        self._start_kernel = start_kernel
        self._limit_monitor = limit_monitor
        self._processes = processes
        self._list_files = list_files
        self._service_names = service_names
        self._epoch: str | None = None
        self._serving: asyncio.Task[Any] | None = None

    @property
    def living_kernel(self) -> ManagedKernel | None:
        return self.kernel if self.kernel and not self.kernel.ended else None

    async def serve(self, stream: FrameStream, request: Request) -> None:
        """Run the relay on this stream. It replaces the last one, whose end a restored machine may never see."""
        previous, self._serving = self._serving, asyncio.current_task()
        if previous is not None and previous.cancel():
            await asyncio.wait([previous])
        if self._epoch not in (None, request["epoch"]):
            self.link.start_epoch()
        self._epoch = request["epoch"]
        capabilities = sorted([*self._service_names, *self.calls, *self.orders])
        await stream.write_json(Kind.REPLY, {"value": self.link.received, "capabilities": capabilities})
        await self.link.run(stream, request["received"])

    async def wake(self, is_copy: bool) -> bool:
        """Begin a new epoch in a restored machine. Return False if there is no kernel."""
        # Nobody will acknowledge the old epoch's output, and the kernel's answer could wait behind it.
        self.link.start_epoch()
        kernel = self.living_kernel
        return kernel is not None and (not is_copy or await kernel.renew())

    async def kill_kernel(self) -> None:
        if self.kernel:
            await self.kernel.kill()

    def abandon_kernel(self) -> bool:
        """Kill the kernel for a rollback, without telling the host. Return whether the host takes it to be alive."""
        kernel, self.kernel = self.living_kernel, None
        self.link.forget_cell()
        if kernel:
            kernel.abandon()
        return kernel is not None

    async def adopt_kernel(self, revived: KernelProcess) -> None:
        self.link.note_new_kernel()
        self.kernel = self._start_kernel(self, revived)
        self.link.send(Kind.EVENT, [b'{"type": "kernel_revived"}'])
        # A scan during the rollback takes both kernels for processes of the user's.
        self._processes.take()
        await self.kernel.ready()

    def announce_end(self, cause: str) -> None:
        ending = {"type": "kernel_ended", "exit_code": 1, "out_of_memory": False, "cause": cause}
        self.link.send(Kind.EVENT, [json.dumps(ending).encode()])

    async def _await_kernel(self) -> None:
        if self.kernel:
            await self.kernel.ready()

    async def _is_settled(self) -> bool:
        await self._await_kernel()
        return self.kernel is None or self.kernel.is_settled

    async def _start_if_ended(self) -> None:
        if self.living_kernel is None:
            self.link.note_new_kernel()
            try:
                self.kernel = self._start_kernel(self, None)
            except OSError as error:
                # The other kernels may hold all the processes that the sandbox is allowed.
                self.announce_end(f"A kernel could not be started: {error.strerror}.")
        await self._await_kernel()

    async def _list_changes(self) -> object:
        """Report the changed files. The processes and the limits that were met come too, to spare a round trip."""
        return {"limits_hit": self._limit_monitor.end(), **self._processes.take(), **await self._list_files()}

    def _interrupt(self) -> None:
        if self.kernel:
            self.kernel.interrupt()

    def _begin_cell(self) -> None:
        self._processes.watch()
        self._limit_monitor.begin(self.kernel.pid if self.kernel else 0)

    def _on_frame(self, frame: Frame) -> None:
        if frame.kind is Kind.MESSAGE:
            self.link.note_message()
            if self.kernel:
                self.kernel.send(frame.parts[0], frame.parts[1:])
        elif frame.kind is Kind.EVENT:
            # Not a task: the signal must land before any message that follows it.
            self.link.note_order(order := json.loads(frame.parts[0]))
            if handle := self.orders.get(order["type"]):
                handle(order)
        else:
            start_task(self._answer(json.loads(frame.parts[0])))

    async def _answer(self, call: dict[str, Any]) -> None:
        try:
            outcome = {"value": await self.calls[call["name"]]()}
        except Exception as error:
            outcome = {"error": {"code": type(error).__name__, "message": str(error)}}
        self.link.send(Kind.REPLY, [json.dumps({"id": call["id"], **outcome}).encode()])
