"""One microVM: booting or restoring it, dialling its agent, saving it and killing it."""

import asyncio
import contextlib
import errno
import os
import re
import secrets
import socket
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import httpx
import msgspec

from firecell._agent.streams import AGENT_TIMEOUT_S, MachineEnded, ask, connect, decode, open_stream
from firecell._backends.base import Measurement, Meter
from firecell._backends.firecracker.data_drives import SPARE_DRIVES
from firecell._backends.firecracker.disk import Disk
from firecell._backends.firecracker.hardware import AGENT_PORT, DISK, MEMORY, STATE, VSOCK_SOCKET, Hardware
from firecell._backends.firecracker.jailer import API_SOCKET, FirecrackerJail, Jailer
from firecell._backends.firecracker.release import Release, Version
from firecell._backends.jail import LaunchError, MonitorError
from firecell._backends.procfs import cpu_ms
from firecell._backends.supervision.handover import Handover
from firecell._models.machines import MachineSpec
from firecell_guest._wire import FrameStream, WireError

_BOOT_S = 120.0
_SAVE_S = 600.0
_HANDSHAKE_S = 1.0
_POLL_S = 0.001
_FIRST_PING_S, _LAST_PING_S = 0.004, 0.25
_ENDING_S, _ENDING_POLL_S = 1.0, 0.02


class _InstanceInfo(msgspec.Struct):
    state: str
    vmm_version: str


class VmMeter:
    """A microVM's use of CPU. The host cannot see how much of its memory a guest uses, so the agent reports that."""

    def __init__(self, jail: FirecrackerJail) -> None:
        self._jail = jail
        self._cpu_at_begin_ms = 0.0

    def begin(self) -> None:
        self._cpu_at_begin_ms = cpu_ms(self._jail.status())

    def end(self) -> Measurement:
        return Measurement(max(0, cpu_ms(self._jail.status()) - self._cpu_at_begin_ms), None)

    def memory_kills(self) -> int:
        return 0


class MicroVM:
    # Firecracker's, once it has been launched or taken over.
    version: Version

    def __init__(self, jail: FirecrackerJail) -> None:
        self.jail = jail
        self.meter: Meter = VmMeter(self.jail)
        self.disk = Disk(jail)
        self._sockets: dict[str, int] = {}
        # To the agent, for the next `dial`. Each new one costs a round trip.
        self._connection: socket.socket | None = None

    @classmethod
    def from_handover(cls, handover: Handover) -> "MicroVM":
        machine = cls(FirecrackerJail(handover.shim, handover.relative_path))
        *machine.jail.handles, machine._sockets[API_SOCKET], machine._sockets[VSOCK_SOCKET] = handover.handles
        return machine

    def handover(self) -> Handover:
        handles = [*self.jail.handles, self._sockets[API_SOCKET], self._sockets[VSOCK_SOCKET]]
        return Handover(self.jail.shim, self.jail.relative_path, handles, {}, {"vsock": AGENT_PORT})

    def disk_bytes(self) -> int:
        return self.disk.taken_bytes()

    async def boot(self, hardware: Hardware) -> None:
        async with self._api(AGENT_TIMEOUT_S) as api:
            for path, body in hardware.requests():
                await api.put(path, json=body)
        self._hold_socket(VSOCK_SOCKET)

    async def restore(self) -> None:
        memory = {"backend_type": "File", "backend_path": MEMORY}
        options = {"resume_vm": True, "track_dirty_pages" if self.version >= (1, 13) else "enable_diff_snapshots": True}
        async with self._api(AGENT_TIMEOUT_S) as api:
            await api.put("/snapshot/load", json={"snapshot_path": STATE, "mem_backend": memory, **options})
        self._hold_socket(VSOCK_SOCKET)

    async def announce_drives(self, spec: MachineSpec) -> None:
        """Tell the guest the sizes of its drives, which it otherwise knows as they were in the warm snapshot."""
        for drive in SPARE_DRIVES[: len(spec.data)] + [DISK] * spec.has_disk:
            async with self._api(AGENT_TIMEOUT_S) as api:
                await api.patch(f"/drives/{drive}", json={"drive_id": drive, "path_on_host": drive})

    async def save_and_stop(self) -> None:
        """Stop the guest for good, and leave its snapshot in the jail."""
        self._hang_up()
        async with self._api(_SAVE_S) as api:
            await api.patch("/vm", json={"state": "Paused"})
            await api.put("/snapshot/create", json={"snapshot_path": STATE, "mem_file_path": MEMORY})
        await self.jail.stop()

    async def save_and_resume(
        self, state: str, memory: str, is_diff: bool, while_paused: Callable[[], Awaitable[None]]
    ) -> None:
        """Pause the guest, write a snapshot to these files of the jail, and resume it."""
        self._hang_up()
        request = {"snapshot_type": "Diff" if is_diff else "Full", "snapshot_path": state, "mem_file_path": memory}
        async with self._api(_SAVE_S) as api:
            try:
                await api.patch("/vm", json={"state": "Paused"})
                await api.put("/snapshot/create", json=request)
                await while_paused()
            finally:
                await self.resume()

    async def resume(self) -> None:
        """Resume the guest if it is paused, and learn the version. On 1.16.1, a needless resume blocks vsock."""
        async with self._api(_SAVE_S) as api:
            try:
                info = msgspec.json.decode((await api.get("/")).content, type=_InstanceInfo)
                self.version = Version.parse(info.vmm_version)
            except (msgspec.DecodeError, ValueError) as error:
                raise MonitorError(f"Firecracker's account of itself cannot be read: {error}") from None
            if info.state == "Paused":
                await api.patch("/vm", json={"state": "Resumed"})
        async with asyncio.timeout(AGENT_TIMEOUT_S):
            await self._ping_until_answered()
        self._hang_up()

    async def wake(self, spec: MachineSpec, hostname: str, is_copy: bool = True) -> bool:
        """Give the guest the time, entropy and its limits, and a copy an identity. Return False if it has no kernel."""
        async with asyncio.timeout(_BOOT_S):
            await self._ping_until_answered()
        can_serve_again = self._connection is not None
        identity = {"hostname": hostname, "entropy": secrets.token_hex(64), "time_ns": time.time_ns()}
        drives = zip(spec.data, SPARE_DRIVES, strict=False)
        data = [(version.name, (self.jail.origin / drive).stat().st_size) for version, drive in drives]
        limits = spec.limits() | {"has_disk": spec.has_disk, "root": spec.root}
        stream, reply = await open_stream(self, "wake", is_copy=is_copy, data=data, **identity, **limits)
        self._keep_or_close(stream, can_serve_again)
        return decode(reply.value, bool)

    async def dial(self) -> socket.socket:
        if connection := self._connection:
            self._connection = None
            return connection
        while self.jail.alive:
            try:
                return await self._connect_to_agent()
            except TimeoutError:
                # After a restore, Firecracker can pick the port of a connection in the snapshot, and never answer.
                pass
            except ConnectionError:
                if not await self._ends_soon():
                    raise
        raise MachineEnded(self._why_ended())

    async def kill(self) -> None:
        self._hang_up()
        while self._sockets:
            os.close(self._sockets.popitem()[1])
        await self.jail.remove()

    async def launch(self, jailer: Jailer, release: Release) -> None:
        """Start Firecracker, and wait until its API listens."""
        self.version = release.version
        await self.jail.start(jailer, release)
        deadline = (loop := asyncio.get_running_loop()).time() + AGENT_TIMEOUT_S
        while self.jail.alive and loop.time() < deadline:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                connect(self._hold_socket(API_SOCKET)).close()
                return
            await asyncio.sleep(_POLL_S)
        raise LaunchError("the jailer or Firecracker did not start")

    async def _ends_soon(self) -> bool:
        """Wait a moment for Firecracker's end, since a dying guest or Firecracker hangs up before it is gone."""
        deadline = (loop := asyncio.get_running_loop()).time() + _ENDING_S
        while self.jail.alive and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_ENDING_POLL_S)
        return not self.jail.alive

    def _why_ended(self) -> str:
        if not self.jail.console:
            return "its microVM ended"
        if self.disk.taken_bytes() and os.strerror(errno.ENOSPC) in self.jail.console.text():
            return "the host's disk is full, and a write to the sandbox's disk was lost"
        return self.jail.console.why_ended()

    def _keep_or_close(self, stream: FrameStream, is_kept: bool) -> None:
        if is_kept:
            self._connection = stream.detach()
        else:
            stream.close()

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _hold_socket(self, name: str) -> str:
        """Open a socket's file once. Return an address by descriptor, which fits 107 bytes and no link can redirect."""
        if name not in self._sockets:
            self._sockets[name] = os.open(self.jail.root / name, os.O_PATH | os.O_NOFOLLOW)
        if not stat.S_ISSOCK(os.fstat(self._sockets[name]).st_mode):
            raise ConnectionAbortedError(f"{name} is not a socket")
        return f"/proc/self/fd/{self._sockets[name]}"

    @contextlib.asynccontextmanager
    async def _api(self, timeout_s: float) -> AsyncIterator[httpx.AsyncClient]:
        transport = httpx.AsyncHTTPTransport(uds=self._hold_socket(API_SOCKET), verify=False)
        client = httpx.AsyncClient(
            transport=transport, base_url="http://firecracker", timeout=timeout_s, event_hooks={"response": [_check]}
        )
        try:
            async with client:
                yield client
        except httpx.TimeoutException:
            raise TimeoutError("Firecracker did not answer") from None
        except httpx.TransportError as error:
            raise MonitorError(f"Firecracker broke off a request: {error!r}") from None

    async def _connect_to_agent(self) -> socket.socket:
        connection = connect(self._hold_socket(VSOCK_SOCKET))
        try:
            connection.send(b"CONNECT %d\n" % AGENT_PORT, socket.MSG_NOSIGNAL)
            async with asyncio.timeout(_HANDSHAKE_S):
                # It comes in one piece, and the agent says nothing until it is spoken to.
                answer = await asyncio.get_running_loop().sock_recv(connection, 32)
            if not re.fullmatch(rb"OK \d+\n", answer):
                raise ConnectionResetError("the guest is not listening")
        except BaseException:
            connection.close()
            raise
        return connection

    async def _ping_until_answered(self) -> None:
        """Ping the agent until it answers. No ping waits for the one before it.

        A booting guest refuses connections. A restored one can accept one first, and only then act on the snapshot's
        order to drop them all, which it does in silence.
        """
        answered = asyncio.Event()

        async def ping() -> None:
            with contextlib.suppress(OSError, WireError):
                stream, reply = await ask(await self._connect_to_agent(), "ping")
                self._keep_or_close(stream, not answered.is_set() and bytes(reply.value) == b"true")
                answered.set()

        pings = []
        pause_s = _FIRST_PING_S
        try:
            while not answered.is_set():
                if not self.jail.alive:
                    raise MonitorError("the guest ended as it started")
                pings.append(asyncio.create_task(ping()))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(answered.wait(), pause_s)
                pause_s = min(2 * pause_s, _LAST_PING_S)
        finally:
            for unanswered in pings:
                unanswered.cancel()
            await asyncio.gather(*pings, return_exceptions=True)


async def _check(response: httpx.Response) -> None:
    if response.is_error:
        await response.aread()
        raise MonitorError(f"Firecracker refused {response.url.path}: {response.text}")
