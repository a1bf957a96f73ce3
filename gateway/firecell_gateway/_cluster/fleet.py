"""The workers, as one gateway sees them. It starts one on each of Ray's nodes, and asks each how it is every second."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
import secrets
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import replace

from firecell._backends.registry import BACKEND_NAMES
from firecell._cluster.models import NAMESPACE, NODE_LABEL, Credential, Roster, worker_name
from firecell._cluster.rpc import call_worker, ray_nodes
from firecell._errors import BackendUnavailable, NodeLost
from firecell._util.periodic import repeat
from firecell._util.tasks import TaskScope
from firecell_gateway._cluster.worker import Plan, Report, Worker
from firecell_gateway._cluster.worker_client import WorkerClient
from firecell_gateway._server import ServerSettings

# A node with this label and value gets no worker.
_OPT_OUT = "firecell", "off"
_TICK_S = 1.0
_LATE_S = 3.0
_STEPS = 4
_AFTER_FAILURE_S = 30.0
_STOPPING_S = 60.0

_log = logging.getLogger("firecell")


class Fleet:
    def __init__(self, settings: ServerSettings) -> None:
        # A token that was only generated gives way to any that the workers have.
        self.credential = Credential(
            time.time() if settings.token else -time.time(), settings.token or secrets.token_hex(24)
        )
        self.is_shared = settings.config.cluster.database is not None
        self._id = secrets.token_hex(8)
        self._plan = _plan_for(settings)
        self._silence_s = settings.config.cluster.lease
        self._is_auto = settings.backend == "auto"
        self._backend = BACKEND_NAMES[-1] if self._is_auto else settings.backend
        self._workers: dict[str, WorkerClient] = {}
        self._unfit: dict[str, str] = {}
        self._supervising: dict[str, asyncio.Task[None]] = {}
        self._tasks = TaskScope("watching the workers")
        self._round_robin = itertools.count()
        self._roster: Roster | None = None
        self._changed = asyncio.Event()

    def workers(self) -> list[WorkerClient]:
        return [worker for worker in self._workers.values() if not worker.loss.done()]

    def worker(self, node: str | None) -> WorkerClient | None:
        return worker if (worker := self._workers.get(node or "")) and not worker.loss.done() else None

    def any(self) -> WorkerClient:
        workers, now = self.workers(), time.monotonic()
        if not (workers := [one for one in workers if now - one.heard_at < _LATE_S] or workers):
            raise BackendUnavailable("no node of the cluster has a worker that answers")
        return workers[next(self._round_robin) % len(workers)]

    def roster(self) -> Roster:
        if self._roster is None:
            standings = {worker.node: worker.standing for worker in self.workers()}
            unfit = frozenset({*self._unfit, *self._workers} - standings.keys())
            self._roster = Roster(backend=self._backend, workers=standings, unfit=unfit)
        return self._roster

    async def start(self) -> None:
        """Return once each node has a worker, or has failed to start one."""
        try:
            await self._start()
        except BaseException:
            await self._tasks.close()
            raise

    async def _start(self) -> None:
        await self._list_nodes()
        self._tasks.spawn(repeat(self._list_nodes, _TICK_S, "list Ray's nodes"))
        while self._supervising.keys() - self._workers.keys() - self._unfit.keys():
            self._changed.clear()
            await self._changed.wait()
        if not (workers := self.workers()):
            # The last, since nodes that opt out come before those that have tried.
            reason = next(reversed(self._unfit.values()), "Ray lists none")
            raise BackendUnavailable(f"no node can run a worker: {reason}")
        if self._backend not in (backends := sorted({one.standing.backend for one in workers})):
            raise BackendUnavailable(f"the cluster's workers have the {backends[0]} backend, and not {self._backend}")
        if any(one.standing.has_database != self.is_shared for one in workers):
            raise BackendUnavailable(
                "the cluster's workers have a database, so this gateway's configuration needs their `[cluster]`"
                if not self.is_shared
                else "the cluster's workers have no database. To end them, stop a gateway that has none, with "
                "--on-stop destroy."
            )
        await self.refresh()

    async def refresh(self) -> None:
        """Poll every worker now, and tell each of the others."""
        for _ in range(2):
            calls = (self._poll(one, self.roster()) for one in self.workers())
            await asyncio.gather(*calls, return_exceptions=True)

    async def stop(self, ends_workers: bool) -> None:
        await self._tasks.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOPPING_S if ends_workers and not self.is_shared else _LATE_S):
                calls = (worker.call("part_with", gateway=self._id, may_end=ends_workers) for worker in self.workers())
                await asyncio.gather(*calls, return_exceptions=True)

    async def _list_nodes(self) -> None:
        for listed in await ray_nodes():
            node = listed["NodeID"]
            if not listed["Alive"]:
                if worker := self._workers.pop(node, None):
                    worker.lose(f"is dead, says Ray: {listed.get('DeathReasonMessage') or 'it gives no reason'}")
                if supervising := self._supervising.pop(node, None):
                    supervising.cancel()
                if self._unfit.pop(node, None) or supervising:
                    self._on_change()
            elif listed.get("Labels", {}).get(_OPT_OUT[0]) == _OPT_OUT[1]:
                if node not in self._unfit:
                    self._mark_unfit(node, f"node {node} has the label {'='.join(_OPT_OUT)}")
            elif node not in self._supervising:
                self._supervising[node] = self._tasks.spawn(self._supervise(node))

    async def _supervise(self, node: str) -> None:
        while True:
            try:
                actor = await asyncio.to_thread(_worker_on, node)
                if not await call_worker(actor, "has_plan"):
                    await call_worker(actor, "start", plan=self._plan, credential=self.credential)
                await self._follow(actor)
            except NodeLost as error:
                if worker := self._workers.get(node):
                    worker.lose(f"has died: {error}")
                self._mark_unfit(node, f"the worker on node {node} has ended")
                await asyncio.sleep(_TICK_S)
            except Exception as error:
                if worker := self._workers.get(node):
                    worker.lose(f"has failed: {error}")
                self._mark_unfit(node, f"node {node} cannot run a worker: {error}")
                await asyncio.sleep(_AFTER_FAILURE_S)

    async def _follow(self, actor: Any) -> None:
        """Poll a worker until it is lost. One that was only silent is admitted anew when it answers again."""
        first = await call_worker(actor, "report", gateway=self._id, roster=None, credential=self.credential)
        worker, sent = self._admit(actor, first), None
        while not worker.loss.done():
            roster = self.roster()
            if not await self._is_in_time(self._poll(worker, None if roster is sent else roster)):
                worker.lose(f"has not answered for {self._silence_s:g} s")
                if not self.is_shared:
                    # It has no lease to end it, and its sandboxes have been given up for lost.
                    await asyncio.to_thread(ray.kill, actor)
            sent = roster
            await asyncio.sleep(_TICK_S)

    async def _is_in_time(self, poll: Coroutine[Any, Any, None]) -> bool:
        """Wait for a poll, in steps, so that a gateway which was itself suspended does not blame its workers."""
        task = asyncio.create_task(poll)
        try:
            for _ in range(_STEPS):
                if (await asyncio.wait([task], timeout=self._silence_s / _STEPS))[0]:
                    task.result()
                    return True
            return False
        finally:
            task.cancel()

    def _admit(self, actor: Any, report: Report) -> WorkerClient:
        standing = report.standing
        worker = self._workers[standing.node] = WorkerClient(actor, standing)
        worker.loss.add_done_callback(lambda loss: self._on_loss(loss.result()))
        self._unfit.pop(standing.node, None)
        # New sandboxes get no weaker boundary than some node has had.
        if self._is_auto:
            self._backend = min(self._backend, standing.backend, key=BACKEND_NAMES.index)
        _log.info("node %s has a worker, with the %s backend", standing.node, standing.backend)
        if standing.digest != self._plan.digest:
            _log.warning("node %s keeps an earlier gateway's settings until `firecell node restart`", standing.node)
        self._apply_report(worker, report)
        self._on_change()
        return worker

    async def _poll(self, worker: WorkerClient, roster: Roster | None) -> None:
        report = await worker.call("report", gateway=self._id, roster=roster, credential=self.credential)
        self._apply_report(worker, report)

    def _apply_report(self, worker: WorkerClient, report: Report) -> None:
        worker.pool, worker.trouble, worker.heard_at = report.pool, report.trouble, time.monotonic()
        self.credential = max(self.credential, report.credential)
        if worker.standing != report.standing:
            worker.standing = report.standing
            self._on_change()

    def _on_loss(self, loss: str) -> None:
        _log.warning("a node was lost: %s", loss.partition(": ")[2])
        self._on_change()

    def _mark_unfit(self, node: str, reason: str) -> None:
        if self._unfit.get(node) != reason:
            _log.warning("%s", reason)
        self._unfit[node] = reason
        self._on_change()

    def _on_change(self) -> None:
        self._roster = None
        self._changed.set()


def _worker_on(node: str) -> Any:
    """Get or start a node's actor. It outlives this gateway, and several that ask at once get the same one."""
    options = {"name": worker_name(node), "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    return ray.remote(Worker).options(**options, num_cpus=0, label_selector={NODE_LABEL: node}).remote()


def _plan_for(settings: ServerSettings) -> Plan:
    """Make the workers' settings, without what is this gateway's alone."""
    config, data_dir = replace(settings.config, tls=None), Path(settings.data_dir).absolute()
    settings = dataclasses.replace(
        settings, host="", port=0, token=None, on_stop="destroy", data_dir=data_dir, config=config
    )
    variables = {name: os.environ[name] for name in config.cluster.variables() if name in os.environ}
    return Plan(settings, hashlib.sha256(repr(settings).encode()).hexdigest(), variables)
