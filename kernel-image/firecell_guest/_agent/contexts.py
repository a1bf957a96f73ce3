"""A sandbox's kernels: the first, and one for each other context. Each has its own relay to the host."""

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
from firecell_guest._agent.files.service import FileService
from firecell_guest._agent.kernels.base import ManagedKernel
from firecell_guest._agent.kernels.python import PythonKernel
from firecell_guest._agent.kernels.spawn import KernelProcess, confine, spawn_kernel
from firecell_guest._agent.limits import LimitMonitor, ProcessLimits
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._agent.network.egress import EgressListener
from firecell_guest._agent.process_tracker import ProcessTracker
from firecell_guest._agent.relay import KernelRelay
from firecell_guest._agent.services import Request, refuse
from firecell_guest._agent.undo import UndoService
from firecell_guest._wire import FrameStream, Kind

_FIRST_CONTEXT = "python"


class Contexts:
    """The relays of all contexts, with what they share. It also reaps the agent's children."""

    def __init__(
        self,
        first_kernel: KernelProcess,
        files: FileService,
        machine: VirtualMachine | None,
        limits: ProcessLimits,
        service_names: Collection[str],
    ) -> None:
        self._service_names = service_names
        self._limits = limits
        self._machine = machine
        self._list_changed_files = files.list_changes
        self._zmq_context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.commands = CommandService(self.confine, lambda: limits.processes)
        self.undo = UndoService(self._relays_by_context, files, self.commands, limits)
        self._processes = ProcessTracker(self._kernel_pids, self._is_running_code, self._command_sessions)
        self._others: dict[str, KernelRelay] = {}
        self._first = first = self._new_relay(self._python_kernel)
        first.kernel = self._python_kernel(first, first_kernel)
        self.serve_first = first.serve
        self.egress = EgressListener(first.link.announce_connection)
        first.orders["forwards"] = lambda order: self.egress.open_forwards(order["ports"])
        first.orders["forget_mark"] = lambda order: self.undo.forget(order["name"])
        first.calls |= {"list_running": self._list_running, "forget_dispensable": self.undo.forget_dispensable}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._reap()

    async def serve_context(self, stream: FrameStream, request: Request) -> None:
        """Serve the relay of a context other than the first. Its kernel starts when the host calls for one."""
        name = request["id"]
        if (relay := self._others.get(name)) is None:
            plan = {"language": request["language"], "cwd": request["cwd"], "environment": {}}
            relay = self._others[name] = self._new_relay(functools.partial(self._context_kernel, plan))
            relay.orders["environment"] = lambda order: plan.update(environment=order["variables"])
            relay.calls["remove"] = functools.partial(self._remove, name)
        await relay.serve(stream, request)

    async def check_context(self, stream: FrameStream, request: Request) -> None:
        """Say whether such a context can start, and make its folder."""
        if request["language"] != "python":
            from firecell_guest._agent.languages.launch import find_spec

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

    async def wake(self, request: Request) -> bool:
        """Renew a restored machine, and return whether it has a kernel. A copy comes to differ from every other."""
        assert self._machine
        self._machine.renew(request)
        self.egress.reset_all()
        kernel = self._first.living_kernel
        self._limits.update(request, kernel.pid if kernel else None)
        has_kernels = [await relay.wake(request["is_copy"]) for relay in self._relays()]
        return has_kernels[0]

    def confine(self, kept: int, as_root: bool) -> None:
        confine([kept], self._limits, self._machine, as_root)

    def _command_sessions(self) -> set[int]:
        return process_trees.with_sudo(self.commands.sessions())

    def _relays(self) -> list[KernelRelay]:
        return [self._first, *self._others.values()]

    def _relays_by_context(self) -> dict[str, KernelRelay]:
        return {_FIRST_CONTEXT: self._first, **self._others}

    def _kernel_pids(self) -> list[int]:
        return [*(relay.kernel.pid for relay in self._relays() if relay.kernel), *self.undo.copy_pids()]

    async def _list_running(self) -> list[str]:
        return self.undo.describe_running()

    def _is_running_code(self) -> bool:
        return any(relay.link.is_running_code for relay in self._relays())

    def _new_relay(self, start_kernel: Callable[[KernelRelay, KernelProcess | None], ManagedKernel]) -> KernelRelay:
        limit_monitor = LimitMonitor(self._limits, self._machine)
        relay = KernelRelay(start_kernel, limit_monitor, self._processes, self._list_changed_files, self._service_names)
        if self._machine:
            relay.calls["take_peak_memory"] = self._take_peak_memory
        return relay

    def _python_kernel(
        self, relay: KernelRelay, process: KernelProcess | None, cwd: str | None = None
    ) -> ManagedKernel:
        spawn = functools.partial(spawn_kernel, self._limits, self._machine, cwd)
        end_processes = functools.partial(self._end_processes, relay)
        return PythonKernel(process or spawn(), self._zmq_context, relay.link, self._machine, end_processes, spawn, cwd)

    def _context_kernel(self, plan: dict[str, Any], relay: KernelRelay, process: KernelProcess | None) -> ManagedKernel:
        if plan["language"] == "python":
            return self._python_kernel(relay, process, plan["cwd"])
        from firecell_guest._agent.languages.kernel import ForeignKernel
        from firecell_guest._agent.languages.launch import launch

        launched = launch(plan["language"], plan["cwd"], plan["environment"], self._limits, self._machine)
        end_processes = functools.partial(self._end_processes, relay)
        return ForeignKernel(launched, self._zmq_context, relay.link, self._machine, end_processes)

    def _end_processes(self, relay: KernelRelay, kernel_pid: int) -> None:
        """Kill a kernel's processes. With the first goes all that is no other kernel's, and no running command's."""
        if relay is self._first:
            others = {kernel.pid for one in self._others.values() if (kernel := one.living_kernel)}
            process_trees.kill_all_but(others | self.commands.sessions(), spares_hidden=bool(self.undo.copy_pids()))
        else:
            process_trees.kill_trees(kernel_pid)

    async def _remove(self, name: str) -> None:
        if relay := self._others.get(name):
            await relay.kill_kernel()
            self._others.pop(name, None)

    async def _take_peak_memory(self) -> int:
        assert self._machine
        return self._machine.take_peak_memory()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                process_trees.on_exit(child[0])
                self.commands.on_exit(child[0], os.waitstatus_to_exitcode(child[1]), child[2])
                for relay in self._relays():
                    if relay.kernel and child[0] == relay.kernel.pid:
                        relay.kernel.on_exit(os.waitstatus_to_exitcode(child[1]))
