"""A sandbox's kernels: the first, and one for each further context. Each has a line of its own to the host."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Callable, Collection
from typing import Any

import zmq

from firecell_guest._agent import process_trees
from firecell_guest._agent.commands.service import CommandService
from firecell_guest._agent.kernels.base import ManagedKernel
from firecell_guest._agent.kernels.python import PythonKernel
from firecell_guest._agent.kernels.spawn import KernelProcess, confine, spawn_kernel
from firecell_guest._agent.limits import LimitMonitor, ProcessLimits
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._agent.network.egress import EgressListener
from firecell_guest._agent.process_tracker import ProcessTracker
from firecell_guest._agent.relay import CallHandler, KernelRelay
from firecell_guest._agent.services import Request, refuse
from firecell_guest._wire import FrameStream, Kind


class Contexts:
    def __init__(
        self,
        first_kernel: KernelProcess,
        list_changed_files: CallHandler,
        machine: VirtualMachine | None,
        limits: ProcessLimits,
        service_names: Collection[str],
    ) -> None:
        self._service_names = service_names
        self._limits = limits
        self._machine = machine
        self._list_changed_files = list_changed_files
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.commands = CommandService(lambda kept: confine([kept], limits, machine), lambda: limits.processes)
        self._processes = ProcessTracker(self._kernel_pids, self._is_running_code, self.commands.sessions)
        self._further: dict[str, KernelRelay] = {}
        self._first = first = self._new_line(self._python_kernel)
        first.kernel = self._python_kernel(first, process=first_kernel)
        self.serve_first = first.serve
        self.egress = EgressListener(first.link.announce_connection)
        first.orders["forwards"] = lambda order: self.egress.open_forwards(order["ports"])
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._reap()

    async def serve_context(self, stream: FrameStream, request: Request) -> None:
        """A further context's relay. Its kernel starts when the host calls for one."""
        name = request["id"]
        if (line := self._further.get(name)) is None:
            plan = {"language": request["language"], "cwd": request["cwd"], "environment": {}}
            line = self._further[name] = self._new_line(functools.partial(self._further_kernel, plan))
            line.orders["environment"] = lambda order: plan.update(environment=order["variables"])
            line.calls["remove"] = functools.partial(self._remove, name)
        await line.serve(stream, request)

    async def check_context(self, stream: FrameStream, request: Request) -> None:
        """Say whether such a context can start, and make its folder."""
        if request["language"] != "python":
            from firecell_guest._agent.languages.specs import find_spec

            if find_spec(request["language"]) is None:
                await refuse(stream, "language", "")
                return
        try:
            os.makedirs(request["cwd"], exist_ok=True)
            os.stat(os.path.join(request["cwd"], "."))
        except OSError as error:
            await refuse(stream, "cwd", error.strerror or str(error))
        else:
            await stream.write_json(Kind.REPLY, {})

    async def wake(self, stream: FrameStream, request: Request) -> None:
        """Renew a restored machine. A copy and its running kernel come to differ from every other of the snapshot."""
        assert self._machine
        self._machine.renew(request)
        self.egress.cut_all()
        kernel = self._first.living_kernel
        self._limits.take(request, kernel.pid if kernel else None)
        has_kernels = [await line.wake(request["is_copy"]) for line in self._lines()]
        await stream.write_json(Kind.REPLY, {"value": has_kernels[0]})

    def _lines(self) -> list[KernelRelay]:
        return [self._first, *self._further.values()]

    def _kernel_pids(self) -> list[int]:
        return [line.kernel.pid for line in self._lines() if line.kernel]

    def _is_running_code(self) -> bool:
        return any(line.link.is_running_code for line in self._lines())

    def _new_line(self, start_kernel: Callable[[KernelRelay], ManagedKernel]) -> KernelRelay:
        gauges = LimitMonitor(self._limits, self._machine)
        line = KernelRelay(start_kernel, gauges, self._processes, self._list_changed_files, self._service_names)
        if self._machine:
            line.calls["take_peak_memory"] = self._take_peak_memory
        return line

    def _python_kernel(
        self, line: KernelRelay, cwd: str | None = None, process: KernelProcess | None = None
    ) -> ManagedKernel:
        spawn = functools.partial(spawn_kernel, self._limits, self._machine, cwd)
        end_processes = functools.partial(self._end_processes, line)
        return PythonKernel(process or spawn(), self._context, line.link, self._machine, end_processes, spawn, cwd)

    def _further_kernel(self, plan: dict[str, Any], line: KernelRelay) -> ManagedKernel:
        if plan["language"] == "python":
            return self._python_kernel(line, plan["cwd"])
        from firecell_guest._agent.languages.kernel import ForeignKernel
        from firecell_guest._agent.languages.launch import launch

        launched = launch(plan["language"], plan["cwd"], plan["environment"], self._limits, self._machine)
        end_processes = functools.partial(self._end_processes, line)
        return ForeignKernel(launched, self._context, line.link, self._machine, end_processes)

    def _end_processes(self, line: KernelRelay, kernel_pid: int) -> None:
        """With the first kernel goes all that is no other kernel's, and no running command's."""
        if line is self._first:
            others = {kernel.pid for one in self._further.values() if (kernel := one.living_kernel)}
            process_trees.kill_all_but(others | self.commands.sessions())
        else:
            process_trees.kill_trees(kernel_pid)

    async def _remove(self, name: str) -> None:
        if line := self._further.get(name):
            await line.kill_kernel()
            self._further.pop(name, None)

    async def _take_peak_memory(self) -> int:
        assert self._machine
        return self._machine.take_peak_memory()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                self.commands.reaped(child[0], os.waitstatus_to_exitcode(child[1]), child[2])
                for line in self._lines():
                    if line.kernel and child[0] == line.kernel.pid:
                        line.kernel.reaped(os.waitstatus_to_exitcode(child[1]))
