"""The actor on each node: one machine's gateway with a cluster's parts, behind a port that only gateways use."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray
from msgspec.structs import replace
from tornado.web import Application

from firecell._audit.otlp import exporting_spans
from firecell._audit.services import masker_for
from firecell._backends.base import Backend
from firecell._backends.supervision import orphans
from firecell._cli.logs import start_logging
from firecell._cluster.addresses import ClusterAddresses
from firecell._cluster.audit import PostgresAuditStore
from firecell._cluster.journal import NodeJournal, SharedJournal
from firecell._cluster.keys import SharedKeyring
from firecell._cluster.models import Credential, Roster, Standing, Whereabouts
from firecell._cluster.ownership import Ownership
from firecell._cluster.placement import Placer
from firecell._cluster.rpc import ray_nodes
from firecell._cluster.scheduler import NodeScheduler, image_names, report_newest
from firecell._cluster.shared_ownership import SharedOwnership
from firecell._cluster.shared_storage import SharedStorage, open_shared_storage, own_folder
from firecell._errors import BackendUnavailable, FirecellError, NodeLost, Unauthorized
from firecell._manager.manager import Manager
from firecell._models.nodes import NODE_LOST
from firecell._store.keyring import Keyring
from firecell._store.recovery import Lifespan
from firecell._store.store import Store, open_store
from firecell._util.tasks import TaskScope
from firecell_gateway._cluster.node_routes import NodeRoutes, without_database
from firecell_gateway._cluster.worker_port import NodeAccessControl, WorkerPort
from firecell_gateway._components import Components
from firecell_gateway._e2b.tokens import caller_with_signature
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._server import ServerSettings, serve
from firecell_gateway._web.handler import Route

# A gateway calls every second.
_GATEWAY_GONE_S = 5.0
_POLL_S = 0.1
# For gateways to hear why it did not start.
_LINGER_S = 10.0

_log = logging.getLogger("firecell")


class Plan(NamedTuple):
    """A worker's settings. `variables` hold the credentials of the database and the bucket."""

    settings: ServerSettings
    digest: str
    variables: dict[str, str]


class Report(NamedTuple):
    """A worker's answer to a poll. Ray pickles it by its import path, which must therefore not change."""

    standing: Standing
    pool: int
    credential: Credential
    trouble: str | None = None


class Worker:
    """The actor, which gateways and other workers call through Ray. They may be of an earlier or a later firecell.

    So its methods and their parameters keep their names. It has no private method, since a caller unpickles every
    method and annotation by its import path.
    """

    def __init__(self) -> None:
        self._server = _NodeServer()

    async def has_plan(self) -> bool:
        """Return whether it was started. If so it is sent no plan, which an earlier firecell might not read."""
        return self._server.has_plan

    async def start(self, plan: Plan, credential: Credential) -> None:
        """Start serving, unless another gateway's plan came first, and wait until it listens."""
        self._server.start(plan, credential)
        await self._server.once_started()

    async def report(self, gateway: str, roster: Roster | None, credential: Credential) -> Report:
        """Take a gateway's roster and token, and return this worker's status."""
        await self._server.once_started()
        return self._server.report(gateway, roster, credential)

    async def locate(self, subject: str, may_wake: bool) -> Whereabouts:
        await self._server.once_started()
        return await self._server.ownership.locate(subject, may_wake)

    async def signer(self, operation: str, query: dict[str, str]) -> str | None:
        """Return the sandbox for which one of E2B's URLs was signed, if it is here."""
        await self._server.once_started()
        with contextlib.suppress(Unauthorized):
            return caller_with_signature(self._server.keyring, operation, query).sandbox_id
        return None

    async def take_up(self, sandbox_id: str, wakes: bool) -> None:
        """Claim a sandbox that another worker has just released."""
        await self._server.once_started()
        assert isinstance(self._server.ownership, SharedOwnership)
        await self._server.ownership.claim(sandbox_id, wakes)

    async def refresh_keys(self) -> None:
        await self._server.once_started()
        assert isinstance(self._server.keyring, SharedKeyring)
        await self._server.keyring.refresh()

    async def part_with(self, gateway: str, may_end: bool) -> None:
        """Forget a gateway that stops. If it was the last and `may_end`, the call ends with this process."""
        await self._server.forget_gateway(gateway, may_end)


class _NodeServer:
    """A worker's server, which is one machine's gateway built from a cluster's components."""

    keyring: Keyring
    ownership: Ownership
    _stop: asyncio.Event

    def __init__(self) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        self._secret = secrets.token_hex(24)
        self._roster = Roster(backend="", workers={}, unfit=frozenset())
        self._gateways: dict[str, float] = {}
        self._storage: SharedStorage | None = None
        self._started: asyncio.Future[None] | None = None
        self._serving = TaskScope("the worker")
        self._tasks = TaskScope("a worker's task", expected=(FirecellError,))

    @property
    def has_plan(self) -> bool:
        return self._started is not None

    def start(self, plan: Plan, credential: Credential) -> None:
        if self._started is None:
            self._started = asyncio.get_running_loop().create_future()
            self._plan, self._credential = plan, credential
            # However it ends, the process does, so that a gateway starts another.
            self._serving.spawn(self._serve(self._started)).add_done_callback(lambda _: os._exit(0))

    async def once_started(self) -> None:
        if self._started is None:
            raise NodeLost(f"the worker on node {self._node} has yet to be started")
        await asyncio.shield(self._started)

    def report(self, gateway: str, roster: Roster | None, credential: Credential) -> Report:
        self._gateways[gateway] = time.monotonic()
        self._roster = roster or self._roster
        if credential > self._credential:
            self._credential = credential
            self.keyring.change_operator_token(credential.token)
        return Report(self._standing(), len(self._manager.pool), self._credential, self._manager.journal.trouble())

    async def forget_gateway(self, gateway: str, may_end: bool) -> None:
        self._gateways.pop(gateway, None)
        if may_end and not self._storage and not await self._has_gateway():
            self._stop.set()
            await self._serving.join()

    async def _has_gateway(self) -> bool:
        """Wait to hear from any gateway again, since one that was killed a moment ago must not count."""
        known = dict(self._gateways)
        while any(time.monotonic() - seen < _GATEWAY_GONE_S for seen in known.values()):
            await asyncio.sleep(_POLL_S)
            if self._gateways != known:
                return True
        return False

    async def _serve(self, started: asyncio.Future[None]) -> None:
        try:
            settings = await self._prepare()
            with exporting_spans(settings.config.tracing):
                await serve(settings, self._components(started))
        except Exception as error:
            _log.error("the worker has failed: %s", error, exc_info=not isinstance(error, FirecellError))
            if not started.done():
                started.set_exception(BackendUnavailable(str(error) or repr(error)))
                await asyncio.sleep(_LINGER_S)

    async def _prepare(self) -> ServerSettings:
        os.environ.update(self._plan.variables)
        config = self._plan.settings.config
        start_logging(config.log, masker_for(config).text)
        _rank_as_the_raylet()
        (own,) = (node for node in await ray_nodes() if node["NodeID"] == self._node)
        self._host: str = own["NodeManagerAddress"]
        # Forks and wakes are not placed, and must keep within the node's memory too.
        most_mb = int(own["Resources"].get("memory", 0) / 2**20 * config.cluster.overcommit)
        capacity = replace(config.capacity, memory_mb=max(1, min(config.capacity.memory_mb or most_mb, most_mb)))
        self._config = config = replace(config, tls=None, capacity=capacity)
        self._placer = Placer(config, lambda: self._roster, self._tasks)
        self._addresses = ClusterAddresses(config.cluster, ray.get_runtime_context().gcs_address or "")
        await self._addresses.refresh()
        token = self._credential.token
        return dataclasses.replace(
            self._plan.settings, host=self._host, port=0, token=token, on_stop="destroy", config=config
        )

    def _components(self, started: asyncio.Future[None]) -> Components:
        def on_listening(url: str) -> None:
            self._port = urlsplit(url).port or 0
            self.ownership.start_upkeep()
            self._tasks.spawn(self._addresses.watch())
            started.set_result(None)

        return Components(
            watch_for_stop=functools.partial(setattr, self, "_stop"),
            open_store=self._open_store,
            journal=self._make_journal,
            manager=self._make_manager,
            lifespan=_make_lifespan,
            keyring=self._make_keyring,
            access=NodeAccessControl,
            routes=self._routes,
            delegate=self._make_port,
            on_listening=on_listening,
        )

    @contextlib.asynccontextmanager
    async def _open_store(self, data_dir: Path, url: str) -> AsyncIterator[Store]:
        async with contextlib.AsyncExitStack() as held:
            folder = held.enter_context(own_folder(data_dir, url))
            orphans.sweep(data_dir)
            if self._config.cluster.database:
                store, self._storage = await held.enter_async_context(
                    open_shared_storage(self._config, self._node, folder)
                )
            else:
                store = await held.enter_async_context(open_store(folder, url))
            # They use the store, so they end before it closes.
            held.push_async_callback(self._tasks.close)
            yield store

    def _make_journal(self, store: Store, backend: Backend, quota_mb: int | None) -> NodeJournal:
        given = (store, backend, quota_mb, self._placer, self._node)
        self._journal = SharedJournal(*given, self._storage, self._tasks) if self._storage else NodeJournal(*given)
        return self._journal

    def _make_manager(self, *arguments: Any) -> Manager:
        self._scheduler = NodeScheduler(self._node, self._storage, self._placer, self._tasks)
        self._manager = manager = Manager(*arguments, scheduler=self._scheduler)
        manager.checkpoints.on_found_by_name = report_newest
        manager.egress.operator_policy.is_cluster_address = self._addresses.includes
        if self._storage:
            manager.audit.trail.open_store = functools.partial(PostgresAuditStore, self._config.cluster)
        return manager

    def _make_keyring(self, database: Any, token: str, is_live: Any) -> Keyring:
        if storage := self._storage:
            assert isinstance(self._journal, SharedJournal)
            self.keyring = keyring = SharedKeyring(storage, token, is_live, self._config.cluster.lease)
            self.ownership = SharedOwnership(
                self._node,
                self._manager,
                self._scheduler,
                keyring,
                self._journal,
                storage,
                self._placer,
                lambda: self._roster,
                self._tasks,
            )
        else:
            self.keyring = Keyring(database, token, is_live)
            self.ownership = Ownership(self._node, self._manager, self._scheduler, self.keyring)
        return self.keyring

    def _routes(self, usual: list[Route]) -> list[Route]:
        own = NodeRoutes(self._manager, self._scheduler, self.ownership, self._standing, self._stop.set).routes()
        return [*(usual if self._storage else map(without_database, usual)), *own]

    def _make_port(self, application: Application, kernels: KernelRegistry) -> WorkerPort:
        port = WorkerPort(application, self.ownership, self._secret)
        # So that a kernel which has come from another node is culled too.
        self._scheduler.listener = kernels.of
        if isinstance(self.ownership, SharedOwnership):
            self.ownership.on_leaving = port.close_websockets
        return port

    def _standing(self) -> Standing:
        return Standing(
            node=self._node,
            host=self._host,
            port=self._port,
            secret=self._secret,
            backend=self._manager.backend.name,
            images=tuple(image_names(self._manager)),
            is_draining=self._scheduler.is_draining,
            has_database=self._storage is not None,
            digest=self._plan.digest,
        )


def _make_lifespan(*arguments: Any) -> Lifespan:
    lifespan = Lifespan(*arguments)
    lifespan.why_gone = lambda row: f"{NODE_LOST}: its worker ended"
    return lifespan


def _rank_as_the_raylet() -> None:
    """Take the raylet's CPU priority and out-of-memory score.

    Ray makes its workers the last to get the CPU and the first to be killed, and sandboxes would inherit both.
    """
    raylet = os.getppid()
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, raylet))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{raylet}/oom_score_adj").read_text())
