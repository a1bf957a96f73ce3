"""Placement, which is Ray's: each running sandbox has a placement group of one bundle of memory.

The groups belong to the gateway or worker that made them, so Ray removes them with it.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray.util import placement_group, placement_group_table, remove_placement_group

from firecell._cluster.models import NODE_LABEL, Requirements, Roster, Standing
from firecell._config import Config
from firecell._errors import CapacityExceeded
from firecell._util.tasks import TaskScope

# The autoscaler looks every 5 s, and a refused client may stay away for longer.
_DEMAND_SHOWN_S = 60.0
_MAX_SHOWN = 1000
# Ray's own time to place a group, apart from any wait for room.
_SCHEDULING_S = 1.0
_SLOW_HEAD_S = 30.0
# How long a group that is no longer wanted may wait for room.
_SETTLING_S = 5.0
_NO_ROOM = ("NO_RESOURCES", "INFEASIBLE")
_NEW_WORKER_S = 90.0
_POLL_S = 0.1

# Bytes of memory, and a selector of nodes.
_Ask = tuple[int, str]

_log = logging.getLogger("firecell")


def suits(worker: Standing, wanted: Requirements, roster: Roster) -> bool:
    has_backend = worker.backend == (wanted.backend or roster.backend)
    return has_backend and wanted.image in worker.images and not worker.is_draining


class Placer:
    def __init__(self, config: Config, roster: Callable[[], Roster], tasks: TaskScope) -> None:
        self._overcommit = config.cluster.overcommit
        self._wait_s = config.capacity.wait
        self._roster = roster
        # Ray's calls block. On one thread, a group is never removed before it is made.
        self._thread = ThreadPoolExecutor(1, "firecell-placement")
        self._pinned: dict[str, asyncio.Future[Any]] = {}
        self._unnamed: list[tuple[int, asyncio.Future[Any]]] = []
        self._unmet: dict[_Ask, dict[asyncio.Task[None], Any]] = {}
        self._tasks = tasks

    @contextlib.asynccontextmanager
    async def place(self, wanted: Requirements, avoid: frozenset[str] = frozenset()) -> AsyncIterator[Standing]:
        """Choose a worker, and hold the room until the block ends.

        The worker then reserves its own room, and has the last word on it.
        """
        while True:
            roster = self._roster()
            unsuited = {node for node, worker in roster.workers.items() if not suits(worker, wanted, roster)}
            # Nodes are ruled out and not named, so that one which the autoscaler could add meets the demand.
            ruled_out = ",".join(sorted(unsuited | roster.unfit | avoid)) or "none"
            group = await self._reserve(wanted, (self._bytes(wanted.memory_mb), f"!in({ruled_out})"))
            try:
                (node,) = (await self._call(placement_group_table, group))["bundles_to_node_id"].values()
                if (worker := await self._once_started(node)) and suits(worker, wanted, self._roster()):
                    yield worker
                    return
                avoid |= {node}
            finally:
                await asyncio.shield(self._call(remove_placement_group, group))

    @contextlib.asynccontextmanager
    async def starting(self, memory_mb: int, node: str) -> AsyncIterator[None]:
        """Count a sandbox against its node from before it has an id. Ray knows of it when the block ends."""
        self._unnamed.append(start := (memory_mb, self._call(_new_group, self._bytes(memory_mb), node)))
        try:
            yield
            await asyncio.wait([start[1]])
        finally:
            if start in self._unnamed:
                self._unnamed.remove(start)
                start[1].add_done_callback(self._remove_once_made)

    def pin(self, sandbox_id: str, memory_mb: int, node: str) -> None:
        """Count a sandbox that is running against its node."""
        if sandbox_id in self._pinned:
            return
        if start := next((one for one in self._unnamed if one[0] == memory_mb), None):
            self._unnamed.remove(start)
            self._pinned[sandbox_id] = start[1]
        else:
            self._pinned[sandbox_id] = self._call(_new_group, self._bytes(memory_mb), node)

    def unpin(self, sandbox_id: str) -> None:
        if making := self._pinned.pop(sandbox_id, None):
            making.add_done_callback(self._remove_once_made)

    async def _reserve(self, wanted: Requirements, ask: _Ask) -> Any:
        if shown := self._unmet.get(ask):
            # A client that tries again is no new demand.
            showing, group = shown.popitem()
            showing.cancel()
        else:
            making = self._call(_new_group, *ask)
            try:
                group = await asyncio.shield(making)
            except asyncio.CancelledError:
                making.add_done_callback(self._remove_once_made)
                raise
        try:
            await self._once_placed(group, self._wait_s + _SCHEDULING_S)
        except TimeoutError:
            self._show_unmet(ask, group)
            backend = wanted.backend or self._roster().backend
            raise CapacityExceeded(
                f"there is no room: no node with the {backend} backend and the image {wanted.image!r} has "
                f"{ask[0] // 2**20:,} MiB of Ray's memory unreserved; try again later",
                retry_after=max(1, math.ceil(self._wait_s)),
            ) from None
        except BaseException:
            self._remove_once_settled(group)
            raise
        return group

    async def _once_placed(self, group: Any, wait_s: float) -> None:
        """Wait for a group, or raise TimeoutError if there is no room. A head that is only slow gets longer."""
        async with asyncio.timeout(wait_s + _SLOW_HEAD_S):
            while True:
                try:
                    await asyncio.wait_for(group.ready(), wait_s)
                    return
                except TimeoutError:
                    if (await self._call(placement_group_table, group))["stats"]["scheduling_state"] in _NO_ROOM:
                        raise
                wait_s = _SCHEDULING_S

    def _show_unmet(self, ask: _Ask, group: Any) -> None:
        """Leave a group pending for a while, so that the autoscaler sees the demand."""

        async def show() -> None:
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DEMAND_SHOWN_S):
                        await group.ready()
            finally:
                # Unless a client that tried again has taken the group over.
                if self._unmet.get(ask, {}).pop(showing, None) is not None:
                    self._remove(group)

        self._unmet = {one: groups for one, groups in self._unmet.items() if groups}
        if sum(map(len, self._unmet.values())) < _MAX_SHOWN:
            self._unmet.setdefault(ask, {})[showing := self._tasks.spawn(show())] = group
        else:
            self._remove(group)

    async def _once_started(self, node: str) -> Standing | None:
        deadline = time.monotonic() + _NEW_WORKER_S
        while node not in (roster := self._roster()).workers:
            if node in roster.unfit or time.monotonic() > deadline:
                return None
            await asyncio.sleep(_POLL_S)
        return roster.workers[node]

    def _bytes(self, memory_mb: int) -> int:
        return math.ceil(memory_mb / self._overcommit) * 2**20

    def _remove(self, group: Any) -> None:
        self._thread.submit(_remove_group, group)

    def _remove_once_made(self, making: asyncio.Future[Any]) -> None:
        if not making.exception():
            self._remove_once_settled(making.result())

    def _remove_once_settled(self, group: Any) -> None:
        """Remove a group once it is placed or refused.

        If a group is removed just as its node agrees to it, Ray leaves the node's memory reserved.
        """

        async def settle() -> None:
            try:
                with contextlib.suppress(TimeoutError):
                    await self._once_placed(group, _SETTLING_S)
            finally:
                self._remove(group)

        self._tasks.spawn(settle())

    def _call(self, function: Callable[..., Any], *arguments: object) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._thread, functools.partial(function, *arguments))


def _remove_group(group: Any) -> None:
    try:
        remove_placement_group(group)
    except Exception as error:
        _log.warning("Ray keeps a reservation of memory until this process ends: %r", error)


def _new_group(memory_bytes: int, nodes: str) -> Any:
    """Make a placement group. With one bundle, SPREAD takes the node that has most left."""
    return placement_group([{"memory": memory_bytes}], "SPREAD", bundle_label_selector=[{NODE_LABEL: nodes}])
