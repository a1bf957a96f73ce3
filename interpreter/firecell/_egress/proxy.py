"""A sandbox's egress proxy. Its agent says that a connection waits, and the host accepts that over a new stream."""

import asyncio
import contextlib
import logging
import math
import time
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from firecell._agent.client import AgentRefused
from firecell._agent.protocol import AcceptConnection
from firecell._config import Config
from firecell._egress.contacts import ContactCounter
from firecell._egress.dialer import Dialer
from firecell._egress.errors import EgressRefused
from firecell._egress.policy import EgressPolicy, OperatorPolicy
from firecell._errors import InvalidRequest
from firecell._http.streams import GuestStream
from firecell._kernels.instance import Instance
from firecell._models.network import Contact, Network
from firecell._models.stored import StoredSandbox
from firecell._util.tasks import TaskScope
from firecell_guest._wire import WireError
from firecell_guest._wire.messages import NO_STARTUP_CODE
from firecell_guest._wire.network import LOOPBACK, NO_PROXY_HOSTS, PROXY_URL

if TYPE_CHECKING:
    from firecell._egress.connection import EgressConnection

_LOOKUP_THREADS = 64
# Below the ports that Linux and gVisor hand out by themselves.
_FORWARD_PORTS = range(10_000, 16_000)
_REFUSAL_S = 1.0

_log = logging.getLogger("firecell")


class RateLimiter:
    """A token bucket that holds one second's worth."""

    def __init__(self, per_second: float) -> None:
        self._gap_s = 1 / per_second
        self._paid_until = -math.inf

    def delay_s(self, now: float) -> float:
        self._paid_until = max(self._paid_until, now - 1) + self._gap_s
        return max(0, self._paid_until - now)


class SharedEgress:
    """What the proxies of one gateway or one embedding program share."""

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
        for proxy in list(self.proxies):
            proxy.contacts.flush()


class EgressProxy:
    def __init__(self, instance: Instance | None, stored: Callable[[], StoredSandbox], shared: SharedEgress) -> None:
        """It allows nothing, and tells the guest nothing, until `apply_policy`."""
        self.contacts = ContactCounter(self._report)
        self.policy = EgressPolicy(Network(), shared.operator_policy, stored().tenant)
        self._instance = instance
        self._stored = stored
        self._shared = shared
        self._dialer = Dialer(shared.lookup_threads)
        # `_on_done` logs a failure without its message.
        self._tasks = TaskScope("an egress connection", expected=(Exception,))
        self._connections: dict[asyncio.Task[None], EgressConnection] = {}
        self._accepting: asyncio.Task[None] | None = None
        self._has_waiting = False
        self._variables: dict[str, str] = {}
        self._rate = RateLimiter(shared.settings.connections_per_second)
        shared.proxies.add(self)

    def environment(self) -> dict[str, str]:
        """Return the sandbox's `env`, with the variables that name its forwards and upstreams."""
        return self._stored().env | self._variables

    def apply_policy(self) -> None:
        """Put the sandbox's stored policy into force, for open connections too."""
        stored, earlier = self._stored(), self.policy.network
        self.policy = EgressPolicy(stored.network, self._shared.operator_policy, stored.tenant)
        for task, connection in self._connections.items():
            if not connection.is_still_allowed():
                task.cancel()
        variables = {f"FIRECELL_UPSTREAM_{name.upper()}": f"{PROXY_URL}/{name}" for name in stored.network.upstreams}
        variables |= self._shared.variables
        for name, port in forward_ports(stored.network).items():
            variables[f"FIRECELL_FORWARD_{name.upper()}"] = f"{LOOPBACK}:{port}"
        # The host's loopback is reached through the proxy.
        direct = [host for host in NO_PROXY_HOSTS if not self.policy.names_host(host)]
        if (len(direct) < len(NO_PROXY_HOSTS) or "no_proxy" in self._variables) and "no_proxy" not in stored.env:
            variables["no_proxy"] = ",".join(direct)
        self._variables = variables
        self._tell_guest(had_forwards=bool(earlier.forwards))

    def attach(self, instance: Instance | None) -> None:
        """Serve another instance, or none."""
        self.abort_connections()
        self._instance = instance
        self._tell_guest(had_forwards=False)

    def on_connection_waiting(self) -> None:
        self._has_waiting = True
        if (self._accepting is None or self._accepting.done()) and self._instance:
            self._accepting = self._tasks.spawn(self._accept_all(self._instance))
            self._accepting.add_done_callback(self._on_done)

    def abort_connections(self) -> None:
        self._accepting = None
        self._tasks.cancel()

    async def close(self) -> None:
        await self._tasks.close()
        self.contacts.flush()

    def _tell_guest(self, had_forwards: bool) -> None:
        """Give the guest its addresses. Those left from an older policy do no harm, since the host decides."""
        if instance := self._instance:
            if (ports := forward_ports(self.policy.network)) or had_forwards:
                instance.main.relay.set_forwards(ports)
            instance.update_environment(self.environment(), self._variables)

    async def _accept_all(self, instance: Instance) -> None:
        """Accept one at a time, so that whatever the agent says, the host does no more than the rate allows."""
        while self._has_waiting:
            await asyncio.sleep(self._rate.delay_s(time.monotonic()))
            self._has_waiting = False
            # The agent says so again for as long as a connection waits.
            with contextlib.suppress(AgentRefused, InvalidRequest, OSError, WireError):
                await self._accept(instance)

    async def _accept(self, instance: Instance) -> None:
        # Late, so that a sandbox that makes no connection does not wait for h11.
        from firecell._egress.connection import EgressConnection

        stream, waiting = await instance.agent.open(AcceptConnection())
        guest = GuestStream(stream)
        connection = EgressConnection(guest, lambda: self.policy, self.contacts, self._dialer)

        async def serve(refusal: EgressRefused | None = None) -> None:
            await connection.serve(waiting.forward, refusal)
            await guest.wait_for_delivery()

        if refusal := self._lack_of_room():
            with contextlib.closing(guest):
                async with asyncio.timeout(_REFUSAL_S):
                    await serve(refusal)
            return
        self._connections[task := self._tasks.spawn(serve())] = connection
        self._shared.open_connections += 1
        task.add_done_callback(lambda _: guest.close())
        task.add_done_callback(self._on_done)

    def _lack_of_room(self) -> EgressRefused | None:
        limit = self._shared.settings.connections_per_sandbox
        if len(self._connections) >= limit:
            return EgressRefused(f"this sandbox has its {limit} connections open; close some", 429)
        if self._shared.open_connections >= self._shared.settings.connections:
            return EgressRefused("the host has as many connections open as it may; try again later", 503)
        return None

    def _on_done(self, task: asyncio.Task[None]) -> None:
        if self._connections.pop(task, None):
            self._shared.open_connections -= 1
        if not task.cancelled() and (error := task.exception()):
            # Its message could quote a request or a credential.
            _log.error("a connection of sandbox %s failed with %s", self._stored().id, type(error).__name__)

    def _report(self, contacts: list[Contact]) -> None:
        for listener in self._shared.listeners:
            listener(self._stored(), contacts)


def forward_ports(network: Network) -> dict[str, int]:
    """Choose a port for each forward. It follows from the name, so it is the same after a resume or a fork."""
    ports: dict[str, int] = {}
    for name in sorted(network.forwards):
        port = _FORWARD_PORTS[zlib.crc32(name.encode()) % len(_FORWARD_PORTS)]
        while port in ports.values():
            port -= 1
        ports[name] = port
    return ports
