"""One gVisor sandbox: dialling its agent, saving it and killing it."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

from firecell._agent.streams import AGENT_TIMEOUT_S, ask, decode, open_stream
from firecell._backends.base import Meter
from firecell._backends.gvisor.jail import AGENT_SOCKET, RunscJail
from firecell._backends.gvisor.meter import GvisorMeter
from firecell._backends.jail import MonitorError
from firecell._models.machines import MachineSpec

# For loading a checkpoint, or writing one.
_COPYING_S = 600.0
_QUEUE_FULL_S = 0.005


class GvisorMachine:
    meter: Meter

    def __init__(self, jail: RunscJail, spec: MachineSpec) -> None:
        self.jail = jail
        self._copying_s = spec.copying_s(_COPYING_S)
        self._release = contextlib.ExitStack()
        self._agent_address = ""
        # Streams wait during a save: gVisor cannot save a guest that holds one.
        self._may_dial = asyncio.Event()
        self._may_dial.set()
        self._saving = asyncio.Lock()

    def connect(self) -> None:
        """Open the meter and the agent's socket, once runsc has been started."""
        self.meter = GvisorMeter(self.jail.proc, self.jail.group, self._release)
        # By way of a descriptor, the address fits a socket's 107 bytes.
        socket_file = os.open(self.jail.folder / AGENT_SOCKET, os.O_PATH)
        self._release.callback(os.close, socket_file)
        self._agent_address = f"/proc/self/fd/{socket_file}"

    async def wake(self, hostname: str, spec: MachineSpec | None, is_copy: bool) -> bool:
        """Wait for the agent, and give it its limits and a copy an identity. Return False if it has no kernel."""
        try:
            # A stream waits in the socket's queue while the guest boots or loads.
            async with asyncio.timeout(self._copying_s):
                stream, _ = await ask(await self.dial(), "ping")
            stream.close()
            limits = spec.limits() | {"root": spec.root} if spec else {}
            stream, reply = await open_stream(self, "wake", hostname=hostname, is_copy=is_copy, **limits)
        except ConnectionError:
            raise MonitorError("the sandbox ended as it started") from None
        stream.close()
        return decode(reply.value, bool)

    async def save(self, folder: Path) -> None:
        async with self._saving:
            self._may_dial.clear()
            try:
                await self._hang_up()
                async with asyncio.timeout(self._copying_s):
                    await self.jail.checkpoint(folder)
            finally:
                self._may_dial.set()

    def disk_bytes(self) -> int:
        return self.jail.disk_bytes()

    async def dial(self) -> socket.socket:
        while not self._may_dial.is_set():
            await self._may_dial.wait()
        return await self._send_stream()

    async def kill(self) -> None:
        self._agent_address = ""
        self._release.close()
        await self.jail.remove()

    async def _hang_up(self) -> None:
        """Have the agent close every stream. The one that asks is the last."""
        async with asyncio.timeout(AGENT_TIMEOUT_S):
            stream, _ = await ask(await self._send_stream(), "hang_up")
            with contextlib.closing(stream), contextlib.suppress(ConnectionError):
                await stream.read()

    async def _send_stream(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
                if not self._agent_address:
                    raise ConnectionRefusedError("the machine was killed")
                sender.connect(self._agent_address)
                while True:
                    with contextlib.suppress(BlockingIOError):
                        socket.send_fds(sender, [b"."], [theirs.fileno()])
                        return ours
                    await asyncio.sleep(_QUEUE_FULL_S)
        except BaseException:
            ours.close()
            raise
