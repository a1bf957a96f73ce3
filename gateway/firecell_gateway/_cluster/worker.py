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
from firecell._cluster.addresses import Perimeter
from firecell._cluster.audit import SharedAuditStore
from firecell._cluster.journal import NodeKeeper, SharedKeeper
from firecell._cluster.keys import SharedKeyring
from firecell._cluster.models import Credential, Roster, Standing, Whereabouts
from firecell._cluster.ownership import Estate
from firecell._cluster.placement import Placer
from firecell._cluster.rpc import ray_nodes
from firecell._cluster.scheduler import NodeScheduler, image_names, report_newest
from firecell._cluster.shared_ownership import SharedEstate
from firecell._cluster.shared_storage import Commons, open_commons, own_folder
from firecell._errors import BackendUnavailable, FirecellError, NodeLost, Unauthorized
from firecell._manager.manager import Manager
from firecell._models.nodes import NODE_LOST
from firecell._store.keyring import Keyring
from firecell._store.recovery import Lifespan
from firecell._store.store import Store, open_store
from firecell._util.tasks import TaskScope
from firecell_gateway._cluster.node_routes import NodeRoutes, without_database
from firecell_gateway._cluster.worker_port import Gate, NodeAccess
from firecell_gateway._components import Components
from firecell_gateway._e2b.tokens import caller_with_signature
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._server import ServerSettings, serve
from firecell_gateway._web.handler import Route

# A gateway calls every second.
_GATEWAY_GONE_S = 5.0
_LOOK_AGAIN_S = 0.1
# For gateways to hear why it did not start.
_LAST_WORDS_S = 10.0

_log = logging.getLogger("firecell")


class Plan(NamedTuple):
    """`variables` hold the credentials of the database and the bucket."""

    settings: ServerSettings
    digest: str
    variables: dict[str, str]


class Report(NamedTuple):
    standing: Standing
    pool: int
    credential: Credential
    trouble: str | None = None


class Worker:
    """Its public methods are what gateways and other workers call through Ray."""

    _stop: asyncio.Event

    def __init__(self) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        self._secret = secrets.token_hex(24)
        self._roster = Roster(backend="", workers={}, unfit=frozenset())
        self._gateways: dict[str, float] = {}
        self._commons: Commons | None = None
        self._started: asyncio.Future[None] | None = None
        self._serving = TaskScope("the worker")
        self._tasks = TaskScope("a worker's task", expected=(FirecellError,))

    async def has_plan(self) -> bool:
        """One that has is sent none, since it may be of a firecell that cannot read a later one's."""
        return self._started is not None

    async def start(self, plan: Plan, credential: Credential) -> None:
        """The first gateway's plan holds."""
        if self._started is None:
            self._started = asyncio.get_running_loop().create_future()
            self._plan, self._credential = plan, credential
            # However it ends, the process does, so that a gateway starts another.
            self._serving.spawn(self._serve(self._started)).add_done_callback(lambda _: os._exit(0))
        await self._once_started()

    async def report(self, gateway: str, roster: Roster | None, credential: Credential) -> Report:
        await self._once_started()
        self._gateways[gateway] = time.monotonic()
        self._roster = roster or self._roster
        if credential > self._credential:
            self._credential = credential
            self._keyring.change_operator_token(credential.token)
        return Report(self._standing(), len(self._manager.pool), self._credential, self._manager.journal.trouble())

    async def locate(self, subject: str, may_wake: bool) -> Whereabouts:
        await self._once_started()
        return await self._estate.locate(subject, may_wake)

    async def signer(self, operation: str, query: dict[str, str]) -> str | None:
        """The sandbox for which one of E2B's URLs was signed, if it is here."""
        await self._once_started()
        with contextlib.suppress(Unauthorized):
            return caller_with_signature(self._keyring, operation, query).sandbox_id
        return None

    async def take_up(self, sandbox_id: str, wakes: bool) -> None:
        await self._once_started()
        assert isinstance(self._estate, SharedEstate)
        await self._estate.take_up(sandbox_id, wakes)

    async def refresh_keys(self) -> None:
        await self._once_started()
        assert isinstance(self._keyring, SharedKeyring)
        await self._keyring.refresh()

    async def part_with(self, gateway: str, may_end: bool) -> None:
        """If it was the last gateway and `may_end`, this call ends with the worker's process."""
        self._gateways.pop(gateway, None)
        if may_end and not self._commons and not await self._has_gateway():
            self._stop.set()
            await self._serving.join()

    async def _has_gateway(self) -> bool:
        """One that was killed a moment ago must not count, so each has to be heard from again."""
        known = dict(self._gateways)
        while any(time.monotonic() - seen < _GATEWAY_GONE_S for seen in known.values()):
            await asyncio.sleep(_LOOK_AGAIN_S)
            if self._gateways != known:
                return True
        return False

    async def _once_started(self) -> None:
        if self._started is None:
            raise NodeLost(f"the worker on node {self._node} has yet to be started")
        await asyncio.shield(self._started)

    async def _serve(self, started: asyncio.Future[None]) -> None:
        try:
            settings = await self._prepare()
            with exporting_spans(settings.config.tracing):
                await serve(settings, self._site(started))
        except Exception as error:
            _log.error("the worker has failed: %s", error, exc_info=not isinstance(error, FirecellError))
            if not started.done():
                started.set_exception(BackendUnavailable(str(error) or repr(error)))
                await asyncio.sleep(_LAST_WORDS_S)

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
        self._perimeter = Perimeter(config.cluster, ray.get_runtime_context().gcs_address or "")
        await self._perimeter.look()
        token = self._credential.token
        return dataclasses.replace(
            self._plan.settings, host=self._host, port=0, token=token, on_stop="destroy", config=config
        )

    def _site(self, started: asyncio.Future[None]) -> Components:
        def on_listening(url: str) -> None:
            self._port = urlsplit(url).port or 0
            self._estate.start_upkeep()
            self._tasks.spawn(self._perimeter.watch())
            started.set_result(None)

        return Components(
            watch_for_stop=functools.partial(setattr, self, "_stop"),
            open_store=self._open_store,
            journal=self._make_keeper,
            manager=self._make_manager,
            lifespan=_make_tenure,
            keyring=self._make_keyring,
            access=NodeAccess,
            routes=self._routes,
            delegate=self._make_gate,
            on_listening=on_listening,
        )

    @contextlib.asynccontextmanager
    async def _open_store(self, data_dir: Path, url: str) -> AsyncIterator[Store]:
        async with contextlib.AsyncExitStack() as held:
            folder = held.enter_context(own_folder(data_dir, url))
            orphans.sweep(data_dir)
            if self._config.cluster.database:
                store, self._commons = await held.enter_async_context(open_commons(self._config, self._node, folder))
            else:
                store = await held.enter_async_context(open_store(folder, url))
            # They use the store, so they end before it closes.
            held.push_async_callback(self._tasks.close)
            yield store

    def _make_keeper(self, store: Store, backend: Backend, quota_mb: int | None) -> NodeKeeper:
        given = (store, backend, quota_mb, self._placer, self._node)
        self._keeper = SharedKeeper(*given, self._commons, self._tasks) if self._commons else NodeKeeper(*given)
        return self._keeper

    def _make_manager(self, *arguments: Any) -> Manager:
        self._scheduler = NodeScheduler(self._node, self._commons, self._placer, self._tasks)
        self._manager = manager = Manager(*arguments, scheduler=self._scheduler)
        manager.checkpoints.on_found_by_name = report_newest
        manager.egress.operator_policy.is_cluster_address = self._perimeter.encloses
        if self._commons:
            manager.audit.trail.open_store = functools.partial(SharedAuditStore, self._config.cluster)
        return manager

    def _make_keyring(self, database: Any, token: str, is_live: Any) -> Keyring:
        self._keyring: Keyring
        self._estate: Estate
        if commons := self._commons:
            assert isinstance(self._keeper, SharedKeeper)
            self._keyring = keyring = SharedKeyring(commons, token, is_live, self._config.cluster.lease)
            self._estate = SharedEstate(
                self._node,
                self._manager,
                self._scheduler,
                keyring,
                self._keeper,
                commons,
                self._placer,
                lambda: self._roster,
                self._tasks,
            )
        else:
            self._keyring = Keyring(database, token, is_live)
            self._estate = Estate(self._node, self._manager, self._scheduler, self._keyring)
        return self._keyring

    def _routes(self, usual: list[Route]) -> list[Route]:
        own = NodeRoutes(self._manager, self._scheduler, self._estate, self._standing, self._stop.set).routes()
        return [*(usual if self._commons else map(without_database, usual)), *own]

    def _make_gate(self, application: Application, kernels: KernelRegistry) -> Gate:
        gate = Gate(application, self._estate, self._secret)
        # So that a kernel which has come from another node is culled too.
        self._scheduler.listener = kernels.of
        if isinstance(self._estate, SharedEstate):
            self._estate.on_leaving = gate.hang_up_on
        return gate

    def _standing(self) -> Standing:
        return Standing(
            node=self._node,
            host=self._host,
            port=self._port,
            secret=self._secret,
            backend=self._manager.backend.name,
            images=tuple(image_names(self._manager)),
            is_draining=self._scheduler.is_draining,
            has_database=self._commons is not None,
            digest=self._plan.digest,
        )


def _make_tenure(*arguments: Any) -> Lifespan:
    tenure = Lifespan(*arguments)
    tenure.why_gone = lambda row: f"{NODE_LOST}: its worker ended"
    return tenure


def _rank_as_the_raylet() -> None:
    """Ray makes its workers the last to get the CPU and the first to be killed, and sandboxes would inherit both."""
    raylet = os.getppid()
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, raylet))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{raylet}/oom_score_adj").read_text())
