"""The agent's end of the relay: it carries the kernel's messages and answers the host's calls."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import zmq

from firecell_guest._agent.kernel import Kernel
from firecell_guest._agent.limits import Gauges, Limits
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._agent.outlet import Outlet
from firecell_guest._agent.processes import ProcessTracker
from firecell_guest._agent.spawn import KernelProcess, confine
from firecell_guest._agent.witness import WitnessedLink
from firecell_guest._commands.service import Commands
from firecell_guest._wire import Frame, FrameStream, Kind


class Relay:
    def __init__(
        self,
        first_kernel: KernelProcess,
        spawn_kernel: Callable[[], KernelProcess],
        more_calls: Mapping[str, Callable[[], Awaitable[object]]],
        machine: VirtualMachine | None,
        limits: Limits,
    ) -> None:
        self._limits = limits
        self._gauges = Gauges(limits, machine)
        self._spawn_kernel = spawn_kernel
        self._machine = machine
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._link = WitnessedLink(self._on_frame, lambda: self._kernel.interrupt(), lambda: self._kernel.kill())
        self.outlet = Outlet(self._link.announce_connection)
        self._epoch: str | None = None
        self._carrier: asyncio.Task[Any] | None = None
        self._kernel = Kernel(first_kernel, self._context, self._link, self._machine)
        self._processes = ProcessTracker(lambda: self._kernel.pid, lambda: self._link.is_running_code)
        self._link.on_clients_cell = self._processes.watch
        self._answering: set[asyncio.Task[None]] = set()
        self._calls: dict[str, Callable[[], Awaitable[object]]] = {
            "await_kernel": lambda: self._kernel.ready(),
            "start_kernel": self._start_kernel,
            "kill_kernel": lambda: self._kernel.kill(),
            "take_peak_memory": self._take_peak_memory,
            "recall": self._link.recall,
            "repeat_cell": self._link.repeat_cell,
            **more_calls,
            "list_changes": lambda: self._list_changes(more_calls["list_changes"]),
        }
        self.commands = Commands(lambda kept: confine(kept, limits, machine), lambda: limits.processes)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._reap()

    async def serve(self, stream: FrameStream, request: dict[str, Any]) -> None:
        """Carry the relay on this stream. It replaces the last one, whose end a restored machine may never see."""
        previous, self._carrier = self._carrier, asyncio.current_task()
        if previous is not None and previous.cancel():
            await asyncio.wait([previous])
        if self._epoch not in (None, request["epoch"]):
            self._link.start_over()
        self._epoch = request["epoch"]
        await stream.write_json(Kind.REPLY, {"value": self._link.received})
        await self._link.carry(stream, request["received"])

    async def wake(self, stream: FrameStream, request: dict[str, Any]) -> None:
        """Renew a restored machine. A copy and its running kernel come to differ from every other of the snapshot."""
        assert self._machine
        self._machine.renew(request)
        self.outlet.cut_all()
        self._limits.take(request, None if self._kernel.ended else self._kernel.pid)
        # Nobody will acknowledge the old epoch's output, and the kernel's answer could wait behind it.
        self._link.start_over()
        has_kernel = await self._kernel.renew() if request["is_copy"] else not self._kernel.ended
        await stream.write_json(Kind.REPLY, {"value": has_kernel})

    async def _list_changes(self, list_files: Callable[[], Awaitable[Any]]) -> object:
        """The limits that were met and the processes come with the files, to spare each cell a round trip."""
        return {"limits_hit": self._gauges.end(), **self._processes.take(), **await list_files()}

    async def _take_peak_memory(self) -> int:
        assert self._machine
        return self._machine.take_peak_memory()

    def _on_frame(self, frame: Frame) -> None:
        if frame.kind is Kind.MESSAGE:
            self._link.note_message()
            self._kernel.send(frame.parts[0], frame.parts[1:])
        elif frame.kind is Kind.EVENT:
            # Not a task: the signal must land before any message that follows it.
            self._link.note_order(order := json.loads(frame.parts[0]))
            if order["type"] == "interrupt":
                self._kernel.interrupt()
            elif order["type"] == "forwards":
                self.outlet.open_forwards(order["ports"])
            elif order["type"] == "cell":
                self._processes.watch()
                self._gauges.begin(self._kernel.pid)
        else:
            task = asyncio.create_task(self._answer(json.loads(frame.parts[0])))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, call: dict[str, Any]) -> None:
        try:
            outcome = {"value": await self._calls[call["name"]]()}
        except Exception as error:
            outcome = {"error": {"code": type(error).__name__, "message": str(error)}}
        self._link.send(Kind.REPLY, [json.dumps({"id": call["id"], **outcome}).encode()])

    async def _start_kernel(self) -> None:
        if self._kernel.ended:
            self._link.note_new_kernel()
            self._kernel = Kernel(self._spawn_kernel(), self._context, self._link, self._machine)
        await self._kernel.ready()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                self.commands.reaped(child[0], os.waitstatus_to_exitcode(child[1]), child[2])
                if child[0] == self._kernel.pid:
                    self._kernel.reaped(os.waitstatus_to_exitcode(child[1]))
