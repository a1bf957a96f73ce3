"""A sandbox's way out. Its agent says that a connection waits, and the host fetches that through the door."""

import asyncio
import logging
import math
import time
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec import Struct

from firecell._agent.streams import decode, open_stream
from firecell._config import Config
from firecell._egress.contacts import ContactCounter
from firecell._egress.dialer import Dialer
from firecell._egress.errors import EgressRefused
from firecell._egress.policy import EgressPolicy, OperatorPolicy
from firecell._errors import SandboxFailed
from firecell._http.streams import GuestStream
from firecell._kernels.kernel import Kernel
from firecell._models.network import Contact, EndpointName, Network
from firecell._models.stored import StoredSandbox
from firecell_guest._wire import WireError
from firecell_guest._wire.messages import NO_STARTUP_CODE
from firecell_guest._wire.network import LOOPBACK, NO_PROXY_HOSTS, PROXY_URL

if TYPE_CHECKING:
    from firecell._egress.connection import EgressConnection

_LOOKUP_THREADS = 64
# Below the ports that Linux and gVisor hand out by themselves.
_FORWARD_PORTS = range(10_000, 16_000)
_TURN_AWAY_S = 1.0

_log = logging.getLogger("firecell")


class _Waiting(Struct):
    forward: EndpointName | None = None


class RateLimiter:
    """A second's worth may come at once."""

    def __init__(self, per_second: float) -> None:
        self._gap_s = 1 / per_second
        self._paid_until = -math.inf

    def delay_s(self, now: float) -> float:
        self._paid_until = max(self._paid_until, now - 1) + self._gap_s
        return max(0, self._paid_until - now)


class SharedEgress:
    """What the outlets of one gateway or one embedding program share."""

    def __init__(self, config: Config) -> None:
        self.settings = config.network
        self.operator_policy = OperatorPolicy(config)
        # Each machine is told these with its addresses.
        self.variables = {NO_STARTUP_CODE: "1"} if config.hooks.refuses("startup") else {}
        self.open_connections = 0
        # Each is told of the contacts that no execution has claimed.
        self.listeners: list[Callable[[StoredSandbox, list[Contact]], None]] = []
        # Not asyncio's, which files and snapshots wait for.
        self.lookup_threads = ThreadPoolExecutor(_LOOKUP_THREADS, "firecell-lookup")
        self.proxies: weakref.WeakSet[EgressProxy] = weakref.WeakSet()

    def flush_contacts(self) -> None:
        """Report all contacts so far, those of running cells too, because this process is about to end."""
        for outlet in list(self.proxies):
            outlet.contacts.flush()


class EgressProxy:
    def __init__(self, kernel: Kernel, facts: Callable[[], StoredSandbox], outside: SharedEgress) -> None:
        self.contacts = ContactCounter(self._report)
        self.policy = EgressPolicy(Network(), outside.operator_policy, facts().tenant)
        self._kernel = kernel
        self._facts = facts
        self._outside = outside
        self._dialler = Dialer(outside.lookup_threads)
        self._passages: dict[asyncio.Task[None], EgressConnection] = {}
        self._fetching: asyncio.Task[None] | None = None
        self._has_waiting = False
        self._variables: set[str] = set()
        self._pace = RateLimiter(outside.settings.connections_per_second)
        outside.proxies.add(self)

    def apply_policy(self) -> None:
        """Put the policy in the sandbox's facts into force, for open connections too."""
        facts, earlier = self._facts(), self.policy.network
        self.policy = EgressPolicy(facts.network, self._outside.operator_policy, facts.tenant)
        for task, passage in self._passages.items():
            if not passage.is_still_allowed():
                task.cancel()
        if earlier.forwards and not (facts.network.forwards or facts.snapshot_id):
            self._kernel.relay.open_forwards({})
        self.on_new_machine()

    def on_new_machine(self) -> None:
        """Tell the guest its addresses. Those left from an older policy do no harm, since the host decides."""
        # Nothing would take what is sent to a paused one.
        if self._facts().snapshot_id:
            return
        network = self.policy.network
        variables = {f"FIRECELL_UPSTREAM_{name.upper()}": f"{PROXY_URL}/{name}" for name in network.upstreams}
        variables |= self._outside.variables
        if ports := forward_ports(network):
            self._kernel.relay.open_forwards(ports)
        for name, port in ports.items():
            variables[f"FIRECELL_FORWARD_{name.upper()}"] = f"{LOOPBACK}:{port}"
        # The host's loopback is reached through the proxy.
        direct = [host for host in NO_PROXY_HOSTS if not self.policy.names_host(host)]
        if (len(direct) < len(NO_PROXY_HOSTS) or "no_proxy" in self._variables) and "no_proxy" not in self._facts().env:
            variables["no_proxy"] = ",".join(direct)
        kept = {name: value for name, value in self._kernel.environment.items() if name not in self._variables}
        self._kernel.environment, self._variables = kept, set(variables)
        self._kernel.set_environment(variables)

    def on_connection_waiting(self) -> None:
        self._has_waiting = True
        if self._fetching is None and not self._kernel.failure:
            self._fetching = asyncio.create_task(self._fetch_all())

    def abort_connections(self) -> None:
        fetching, self._fetching = self._fetching, None
        for task in filter(None, [fetching, *self._passages]):
            task.cancel()

    async def close(self) -> None:
        tasks = list(filter(None, [self._fetching, *self._passages]))
        self.abort_connections()
        if tasks:
            await asyncio.wait(tasks)
        self.contacts.flush()

    async def _fetch_all(self) -> None:
        """One at a time, so that whatever the agent says, it has the host do no more than the rate allows."""
        while self._has_waiting:
            await asyncio.sleep(self._pace.delay_s(time.monotonic()))
            self._has_waiting = False
            # The agent says so again for as long as a connection waits.
            try:
                await self._fetch()
            except (OSError, WireError, SandboxFailed):
                continue
        self._fetching = None

    async def _fetch(self) -> None:
        # Late, so that a sandbox that makes no connection does not wait for h11.
        from firecell._egress.connection import EgressConnection

        stream, reply = await open_stream(self._kernel.machine, "connection")
        guest, task = GuestStream(stream), None
        try:
            if reply.error:
                return
            forward = decode(reply.value, _Waiting).forward
            passage = EgressConnection(guest, lambda: self.policy, self.contacts, self._dialler)
            if refusal := self._lack_of_room():
                async with asyncio.timeout(_TURN_AWAY_S):
                    await passage.serve(forward, refusal)
                    await guest.wait_for_delivery()
                return
            task = asyncio.create_task(self._serve(passage, guest, forward))
        finally:
            if task is None:
                guest.close()
        self._passages[task] = passage
        self._outside.open_connections += 1
        task.add_done_callback(lambda done: self._forget(done, guest))

    def _lack_of_room(self) -> EgressRefused | None:
        settings = self._outside.settings
        if len(self._passages) >= settings.connections_per_sandbox:
            return EgressRefused(
                f"this sandbox has its {settings.connections_per_sandbox} connections open; close some", 429
            )
        if self._outside.open_connections >= settings.connections:
            return EgressRefused("the host has as many connections open as it may; try again later", 503)
        return None

    async def _serve(self, passage: "EgressConnection", guest: GuestStream, forward: str | None) -> None:
        await passage.serve(forward)
        await guest.wait_for_delivery()

    def _forget(self, task: asyncio.Task[None], guest: GuestStream) -> None:
        guest.close()
        del self._passages[task]
        self._outside.open_connections -= 1
        if not task.cancelled() and (error := task.exception()):
            # Its message could quote a request or a credential.
            _log.error("a connection of sandbox %s failed with %s", self._facts().id, type(error).__name__)

    def _report(self, contacts: list[Contact]) -> None:
        for listener in self._outside.listeners:
            listener(self._facts(), contacts)


def forward_ports(network: Network) -> dict[str, int]:
    """A port follows from its name, so it is the same after a resume or in a fork."""
    ports: dict[str, int] = {}
    for name in sorted(network.forwards):
        port = _FORWARD_PORTS[zlib.crc32(name.encode()) % len(_FORWARD_PORTS)]
        while port in ports.values():
            port -= 1
        ports[name] = port
    return ports
