"""A Python kernel. It is started before its sandbox's settings are known, and started again if they call for that."""

import asyncio
import contextlib
import errno
import json
import re
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from firecell_guest._agent.kernels.base import ManagedKernel
from firecell_guest._agent.kernels.frozen import FrozenKernel
from firecell_guest._agent.kernels.spawn import KernelProcess, new_address
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._agent.messages import MESSAGE_PARTS, agent_request, is_cell_idle, is_cell_reply
from firecell_guest._agent.replay import ReplayingLink
from firecell_guest._agent.tasks import start_task
from firecell_guest._interpreter import startup
from firecell_guest._packages.imports import folder_stamps
from firecell_guest._system import procfs
from firecell_guest._undo.freezing import MAX_PACKET_BYTES
from firecell_guest._wire import QUERY_REQUEST
from firecell_guest._wire.layout import HOME

_IN_A_SHELL = re.compile(r"%%(?:bash|sh|writefile\s.*)")
# `install` follows its `%pip` with a test of the exit code.
_STATELESS_LINE = re.compile(r"#.*|!.*|%pip\s.*|%%capture|if _exit_code:|raise .*|")

# As long as jupyter_client waits for a kernel that it has asked to exit.
_EXIT_S = 2.5
_THREADS_S = 0.5
# The main thread, three of ipykernel's and two of libzmq's.
_OWN_THREADS = 6
_MAX_PREAMBLE = 16
# These leave nothing in a kernel that a new one would lack.
_STATELESS = {
    *("kernel_info_request", "comm_info_request", "complete_request", "inspect_request", "is_complete_request"),
    *("history_request", "firecell_environment", "firecell_identity", QUERY_REQUEST),
}


class PythonKernel(ManagedKernel):
    """A Python kernel, which is replaced unseen while it holds no state and its settings have changed."""

    def __init__(
        self,
        process: KernelProcess,
        context: zmq.Context[zmq.Socket[bytes]],
        link: ReplayingLink,
        machine: VirtualMachine | None,
        end_processes: Callable[[int], None],
        spawn: Callable[[], KernelProcess],
        cwd: str | None,
    ) -> None:
        super().__init__(process, context, link, machine, end_processes)
        self._replay = link
        self._spawn = spawn
        self._cwd = cwd or HOME
        self._is_used = process.is_revived
        self._started_with = None if process.is_revived else self._settings()
        self._environments: list[Sequence[bytes]] = []
        self._cells: list[str] = []
        self._last_reply = b"{}"
        # A cell ends twice, with its reply and its `idle`.
        self._ends_due = 0
        # The agent's own requests that await a reply, by its type.
        self._replies: dict[bytes, asyncio.Future[bytes]] = {}
        self._waiting: socket.socket | None = None
        self._held: list[tuple[bytes, Sequence[bytes]]] | None = None

    async def ready(self) -> None:
        self._replace_if_outdated()
        await super().ready()

    def send(self, channel: bytes, parts: Sequence[bytes]) -> None:
        if not self._is_used or b"firecell_environment" in parts[0]:
            parts = self._inspect_request(parts)
        if self._held is None:
            super().send(channel, parts)
        else:
            self._held.append((channel, parts))

    async def kill(self) -> None:
        """Kill the kernel. An idle one may first run its exit handlers, so that its open files are complete."""
        if self._is_used and not (self.ended or self._replay.is_running_code):
            await self._unless_ended(self._ask("firecell_exit", {}), timeout_s=_EXIT_S)
        # It must not be replaced while it ends.
        self._is_used = True
        await super().kill()

    async def freeze(self, oom_score: int) -> FrozenKernel:
        """Have the kernel fork a frozen copy, and then wait for `release`. Raises OSError if it makes none."""
        loop, address = asyncio.get_running_loop(), new_address()[1:]
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as listener:
            listener.bind(f"\0{address}")
            listener.listen()
            refusal = self._ask("firecell_freeze", {"address": address, "oom_score": oom_score})
            taking = loop.create_task(self._take_copy(listener))
            try:
                await self._unless_ended(refusal, taking)
            finally:
                if taking.cancel():
                    await asyncio.wait([taking])
        if not taking.cancelled() and (copy := taking.result()):
            return copy
        await self._unless_ended(refusal, timeout_s=_EXIT_S)
        raise OSError(errno.ENOTSUP, json.loads(refusal.result())["reason"] if refusal.done() else "it made no copy")

    def release(self) -> None:
        if self._waiting:
            self._waiting.close()

    async def user_threads(self) -> list[str]:
        """Describe the threads of the user's code, if the kernel has any and answers soon."""
        threads = procfs.stat_fields(self.pid)[procfs.THREADS : procfs.THREADS + 1]
        if not threads or int(threads[0]) <= _OWN_THREADS or self._replay.is_running_code:
            return []
        await self._unless_ended(reply := self._ask("firecell_threads", {}), timeout_s=_THREADS_S)
        return json.loads(reply.result())["threads"] if reply.done() else []

    async def _take_copy(self, listener: socket.socket) -> FrozenKernel | None:
        """Accept the kernel's connection and its copy's."""
        loop = asyncio.get_running_loop()
        self._waiting, _ = await loop.sock_accept(listener)
        control, _ = await loop.sock_accept(listener)
        with contextlib.ExitStack() as unless_taken:
            unless_taken.enter_context(control)
            if not (packet := await loop.sock_recv(self._waiting, MAX_PACKET_BYTES)):
                return None
            # The copy must first let go of what the next cell may close and open again.
            if (report := json.loads(packet))["is_urgent"] and not await loop.sock_recv(control, 1):
                return None
            unless_taken.pop_all()
        return FrozenKernel(control, report["pid"], report["has_threads"])

    def _send_to_host(self, message: list[bytes]) -> None:
        if self._ends_due and len(message) >= MESSAGE_PARTS:
            if is_reply := is_cell_reply(message):
                self._last_reply = message[4]
            self._ends_due -= is_reply or is_cell_idle(message)
        kind = message[0] == b"shell" and next((kind for kind in self._replies if kind in message[1]), None)
        if not kind:
            super()._send_to_host(message)
        elif not self._replies[kind].done():
            self._replies[kind].set_result(message[4])

    def _ask(self, kind: str, content: object) -> asyncio.Future[bytes]:
        """Send a request of the agent's own. Its reply does not go to the host."""
        reply = self._replies[f"{kind}_reply".encode()] = asyncio.get_running_loop().create_future()
        self.send(b"shell", agent_request(kind, content))
        return reply

    async def _unless_ended(self, *events: asyncio.Future[Any], timeout_s: float | None = None) -> None:
        await asyncio.wait([*events, self._exit_code], timeout=timeout_s, return_when="FIRST_COMPLETED")

    def _inspect_request(self, parts: Sequence[bytes]) -> Sequence[bytes]:
        """Note what a request leaves in the kernel. Return the request, marked if the kernel can still be replaced."""
        kind = json.loads(parts[0])["msg_type"]
        if kind == "firecell_environment":
            startup.remember_variables(json.loads(parts[3]))
            if not self._is_used:
                self._environments.append(parts)
        elif kind not in _STATELESS:
            self._replace_if_outdated()
            cell = json.loads(parts[3]) if kind == "execute_request" and len(self._cells) < _MAX_PREAMBLE else None
            self._is_used = not (cell and _is_preamble(cell["code"]))
            if cell and not self._is_used:
                is_counted = cell["code"].strip() and cell.get("store_history", True) and not cell.get("silent")
                self._cells += [cell["code"]] if is_counted else []
                self._ends_due += 2
                metadata = json.dumps({**json.loads(parts[2]), "firecell_replaceable": True}).encode()
                return [*parts[:2], metadata, *parts[3:]]
        return parts

    def _settings(self) -> object:
        return (
            startup.missed_variables(startup.given_variables()),
            startup.configuration_files(self._cwd),
            folder_stamps(),
        )

    def _replace_if_outdated(self) -> None:
        """Start another kernel if this one's settings are out of date. The host is not told, since nothing is lost."""
        is_free = self.is_settled and not (self._is_used or self._ends_due or self.ended)
        if not is_free or (settings := self._settings()) == self._started_with:
            return
        try:
            process = self._spawn()
        except OSError:
            # At the limit of processes. The kernel that stays says which variables it has missed.
            return
        procfs.send_signal(self.pid, signal.SIGKILL)
        history = {"cells": self._cells, "exit_code": json.loads(self._last_reply).get("firecell_exit_code")}
        repeated = [*self._environments, agent_request("firecell_history", history)]
        self._started_with, self._held = settings, [(b"shell", parts) for parts in repeated]
        self._replace(process)
        start_task(self._release())

    async def _release(self) -> None:
        await super().ready()
        held, self._held = self._held or [], None
        for channel, parts in held:
            super().send(channel, parts)


def _is_preamble(code: str) -> bool:
    """Tell whether a cell only installs packages or writes files, and so leaves nothing in a kernel."""
    lines = [line.strip() for line in code.strip().replace("\\\n", " ").splitlines()]
    return bool(lines and _IN_A_SHELL.fullmatch(lines[0])) or all(map(_STATELESS_LINE.fullmatch, lines))
