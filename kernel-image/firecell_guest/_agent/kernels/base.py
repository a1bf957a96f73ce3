"""The life of one kernel, as the agent sees it: it starts, its messages flow out, it ends."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Callable, Sequence

import zmq

from firecell_guest._agent.kernels.channels import Channels
from firecell_guest._agent.kernels.spawn import KernelProcess, new_key
from firecell_guest._agent.machine import VirtualMachine
from firecell_guest._agent.messages import MESSAGE_PARTS, agent_request
from firecell_guest._agent.tasks import first_readable, start_task
from firecell_guest._system import procfs
from firecell_guest._wire import Frame, Kind
from firecell_guest._wire.relay import RelayLink

# How long libzmq's thread gets to hand over what a dead kernel had already written.
_DRAIN_S = 0.02
_SUBSCRIPTION_CHECK_S = 0.25
_ROUNDS_IN_A_BATCH = 8


class ManagedKernel:
    """A kernel's process and channels. It is settled once it has started or ended."""

    def __init__(
        self,
        process: KernelProcess,
        context: zmq.Context[zmq.Socket[bytes]],
        link: RelayLink,
        machine: VirtualMachine | None,
        end_processes: Callable[[int], None],
    ) -> None:
        self._context = context
        self._link = link
        self._machine = machine
        self._end_processes = end_processes
        self._renewed: asyncio.Future[None] | None = None
        self._channels: Channels | None = None
        self._forwarded = 0
        self._forwarding: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()
        self._begin(process)

    @property
    def ended(self) -> bool:
        return self._supervising.done()

    @property
    def is_settled(self) -> bool:
        return self._settled.is_set()

    async def ready(self) -> None:
        """Wait until no message from the kernel can be missed, or until it has ended."""
        await self._settled.wait()

    def send(self, channel: bytes, parts: Sequence[bytes]) -> None:
        if self._channels is not None:
            self._channels.send(channel, parts)

    async def renew(self) -> bool:
        """Give the running kernel a new key, session and seeds. Return False if it has ended."""
        await self._settled.wait()
        if self._channels is None:
            return False
        key = new_key()
        self._renewed = renewed = asyncio.get_running_loop().create_future()
        self.send(b"shell", agent_request("firecell_identity", {"key": key.decode()}))
        self._channels.key = key
        await asyncio.wait([renewed, self._supervising], return_when=asyncio.FIRST_COMPLETED)
        return renewed.done()

    def interrupt(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGINT)

    async def kill(self) -> None:
        self._end_processes(self.pid)
        await asyncio.shield(self._supervising)

    def abandon(self) -> None:
        """Kill the kernel's process, and announce nothing. A copy of it is to take its place."""
        self._supervising.cancel()
        self._disconnect()
        self._settled.set()
        procfs.send_signal(self.pid, signal.SIGKILL)

    def on_exit(self, exit_code: int) -> None:
        if not self._exit_code.done():
            self._exit_code.set_result(exit_code)

    def _begin(self, process: KernelProcess) -> None:
        self.pid = process.pid
        self._exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._supervising = start_task(self._supervise(process))

    def _replace(self, process: KernelProcess) -> None:
        """Go on with another process, and announce no end of the last."""
        self._supervising.cancel()
        self._disconnect()
        self._settled.clear()
        self._begin(process)

    def _disconnect(self) -> None:
        if self._forwarding and self._channels:
            self._forwarding.cancel()
            self._channels.close()
        self._channels = None

    async def _supervise(self, process: KernelProcess) -> None:
        try:
            await first_readable(process.bound_descriptor)
        finally:
            os.close(process.bound_descriptor)
        self._channels = channels = Channels(self._context, process.endpoints, process.key, process.queued_messages)
        self._forwarding = start_task(self._forward(channels))
        while not (self._settled.is_set() or (await asyncio.wait([self._exit_code], timeout=_SUBSCRIPTION_CHECK_S))[0]):
            self._check_subscription(channels)
        exit_code = await self._exit_code
        # What the kernel left behind could hold the memory or the processes that the next one needs.
        self._end_processes(self.pid)
        while True:
            seen = self._forwarded
            await self._link.wait_for_room()
            await asyncio.sleep(_DRAIN_S)
            if seen == self._forwarded:
                break
        self._disconnect()
        out_of_memory = self._machine is not None and self._machine.killed_for_memory(self.pid)
        ending = {"exit_code": exit_code, "out_of_memory": out_of_memory, "cause": self._clean_up_after_exit()}
        self._send_event({"type": "kernel_ended", **ending})
        self._settled.set()

    def _clean_up_after_exit(self) -> str:
        """Release what the kernel held. Return why it ended, if the exit code does not tell."""
        return ""

    def _check_subscription(self, channels: Channels) -> None:
        channels.subscribe_again()

    async def _forward(self, channels: Channels) -> None:
        while True:
            await self._link.wait_for_room()
            with self._link.batch():
                may_have_more = self._forward_some(channels)
            await (asyncio.sleep(0) if may_have_more else channels.activity())

    def _forward_some(self, channels: Channels) -> bool:
        """Forward a batch of messages. Return whether there may be more."""
        for _ in range(_ROUNDS_IN_A_BATCH):
            if not (messages := list(channels.take())):
                return False
            for message in messages:
                self._on_message(message)
            if not self._link.has_room:
                break
        return True

    def _on_message(self, message: list[bytes]) -> None:
        self._forwarded += 1
        # The first thing on iopub shows that the subscription has landed.
        if message[0] == b"iopub":
            self._settled.set()
        if self._renewed and message[0] == b"shell" and b"firecell_identity_reply" in message[1]:
            self._renewed.set_result(None)
            self._renewed = None
        # Until then, it is output of the sandbox that this one is a copy of.
        elif not self._renewed:
            self._send_to_host(message)

    def _send_to_host(self, message: list[bytes]) -> None:
        if len(message) >= MESSAGE_PARTS and Frame(Kind.MESSAGE, message).fits:
            self._link.send(Kind.MESSAGE, message)
        else:
            self._send_event({"type": "message_dropped"})

    def _send_event(self, event: dict[str, object]) -> None:
        self._link.send(Kind.EVENT, [json.dumps(event).encode()])
