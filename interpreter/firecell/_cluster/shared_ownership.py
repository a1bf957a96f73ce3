"""What a worker owns on a cluster with a database: it claims sandboxes, hands them over, and reaps lost nodes.

A sandbox changes its owner only while it is paused, and takes its checkpoints and tokens along. It is gone from one
worker before its row is free for another.
"""

import asyncio
import contextlib
import dataclasses
import logging
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from firecell._accounting.capacity import Load
from firecell._cluster.forwarding import ForwardedRequest
from firecell._cluster.journal import SharedJournal
from firecell._cluster.keys import SharedKeyring
from firecell._cluster.ledger import ClaimedSandbox
from firecell._cluster.models import Requirements, Roster, Whereabouts
from firecell._cluster.ownership import Ownership
from firecell._cluster.placement import Placer, suits
from firecell._cluster.rpc import call_worker, worker_on
from firecell._cluster.scheduler import NodeScheduler, image_names, requirements_of
from firecell._cluster.shared_storage import SharedStorage
from firecell._errors import CapacityExceeded, DiskFull, FirecellError, InvalidRequest
from firecell._manager.manager import Manager
from firecell._manager.recovery import adopt, record_lost
from firecell._models.nodes import Drained, DrainRequest
from firecell._sandbox.sandbox import LiveSandbox
from firecell._snapshots import scratch
from firecell._util.periodic import repeat
from firecell._util.tasks import TaskScope

_TICK_S = 1.0
_CLAIMS_IN_A_TICK = 50
_CONCURRENT_MOVES = 4
_IDLE_POLL_S = 0.05
_BORROWED_KEPT_S = 600.0
# For that long, it is left to the worker that was asked to take it.
_RELEASE = "UPDATE holdings SET fence = NULL, free_at = now() + interval '5 s' WHERE sandbox_id = ? AND fence = ?"

_log = logging.getLogger("firecell")


@dataclasses.dataclass
class _Move:
    """A sandbox's change of owner. New cells wait for its end, and once it `is_closed` every request does."""

    is_closed: bool
    ended: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class SharedOwnership(Ownership):
    def __init__(
        self,
        node: str,
        manager: Manager,
        scheduler: NodeScheduler,
        keyring: SharedKeyring,
        journal: SharedJournal,
        storage: SharedStorage,
        placer: Placer,
        roster: Callable[[], Roster],
        tasks: TaskScope,
    ) -> None:
        super().__init__(node, manager, scheduler, keyring)
        # It is given the id of a sandbox that is about to leave.
        self.on_leaving: Callable[[str], None] = lambda _: None
        self._keys = keyring
        self._journal = journal
        self._lease, self._ledger, self._database, _ = storage
        self._placer = placer
        self._roster = roster
        self._moves: dict[str, _Move] = {}
        self._borrowed: Counter[str] = Counter()
        self._returned_at: dict[str, float] = {}
        self._tasks = tasks

    def sandbox_id_of(self, subject: str) -> str | None:
        return None if subject in self._borrowed else super().sandbox_id_of(subject)

    async def admits(self, subject: str, may_wake: bool, is_cell: bool = False) -> bool:
        self._lease.check()
        while (move := self._moves.get(self.sandbox_id_of(subject) or subject)) and (move.is_closed or is_cell):
            await move.ended.wait()
        if may_wake and (sandbox := self._live(self.sandbox_id_of(subject))) and self._needs_another_node(sandbox):
            with contextlib.suppress(FirecellError):
                await self._shielded(self._move(sandbox.id, DrainRequest(), deadline=0, needs_room=True))
        return self.sandbox_id_of(subject) is not None

    async def locate(self, subject: str, may_wake: bool) -> Whereabouts:
        if await self.admits(subject, may_wake):
            return Whereabouts(node=self._node)
        await self._database.written()
        if (holding := await self._ledger.find(subject)) is None:
            if end := await self._ledger.end_of(subject):
                self._manager.remember_end(subject, *end)
            return Whereabouts(node=None)
        if holding.fence == self._ledger.fence and holding.sandbox_id not in self._moves:
            # A claim whose answer was lost, or a token that has just ended.
            await self.claim(holding.sandbox_id, wakes=False)
            return Whereabouts(node=self._node if self.sandbox_id_of(subject) else None)
        if holding.fence is None and not self._has_suitable_node(holding.backend, holding.image):
            return Whereabouts(
                node=None, is_unsettled=True, lacks=f"{holding.backend} backend and the image {holding.image!r}"
            )
        is_settled = holding.is_leased and holding.node != self._node
        return Whereabouts(node=holding.node if is_settled else None, is_unsettled=not is_settled)

    async def claim(self, sandbox_id: str, wakes: bool) -> None:
        await self._shielded(self._claim(sandbox_id))
        if wakes and (sandbox := self._live(sandbox_id)):
            await sandbox.resume()

    async def borrow(self, checkpoint_id: str, forwarded: ForwardedRequest) -> None:
        checkpoints = self._manager.checkpoints
        if self.sandbox_id_of(checkpoint_id) or not (stored := await self._ledger.checkpoint(checkpoint_id)):
            return
        if checkpoint_id not in checkpoints:
            self._journal.foreign.add(checkpoint_id)
            checkpoints.adopt(stored)
        elif checkpoint_id not in self._borrowed:
            return
        # Its owner may have narrowed it since an earlier forwarded, which has not ended, borrowed it.
        checkpoints.get(checkpoint_id).network = stored.network
        self._borrowed[checkpoint_id] += 1
        forwarded.on_end.append(lambda: self._give_back(checkpoint_id))

    async def drain(self, request: DrainRequest) -> Drained:
        self._scheduler.is_draining = True
        drained, slots = Drained(moved=[], stayed={}), asyncio.Semaphore(_CONCURRENT_MOVES)
        deadline = time.monotonic() + request.timeout

        async def move(sandbox_id: str) -> None:
            async with slots:
                try:
                    if await self._move(sandbox_id, request, deadline):
                        drained.moved.append(sandbox_id)
                except FirecellError as error:
                    drained.stayed[sandbox_id] = str(error)

        async def move_all() -> None:
            # More can come meanwhile: forks, and sandboxes that were already placed.
            while left := [one for one in self._owned_sandbox_ids() if one not in drained.stayed]:
                await asyncio.gather(*map(move, left))

        await self._shielded(move_all())
        return drained

    def start_upkeep(self) -> None:
        """Start the periodic work. Each kind has a task of its own, so that a slow bucket delays no revocation."""
        for step, what in (
            (self._keys.refresh, "read the tenants' keys"),
            (self._recover_lost, "recover what lost nodes had"),
            (self._journal.delete_garbage, "delete snapshots from the bucket"),
            (self._drop_old_copies, "delete copies of other nodes' checkpoints"),
        ):
            self._tasks.spawn(repeat(step, _TICK_S, what, expected=(FirecellError,)))

    async def _recover_lost(self) -> None:
        for stored, reason in await self._ledger.reap():
            record_lost(self._manager, stored, reason)
        if not self._scheduler.is_draining:
            images = await asyncio.to_thread(image_names, self._manager)
            for sandbox_id in await self._ledger.unowned_sandboxes(
                self._manager.backend.name, images, _CLAIMS_IN_A_TICK
            ):
                await self._claim(sandbox_id)

    async def _claim(self, sandbox_id: str) -> None:
        async with self._moving(sandbox_id, is_closed=True):
            await self._keys.refresh()
            # What has just ended here must not be read back.
            await self._database.synced()
            if not (claimed := await self._ledger.claim(sandbox_id)):
                return
            stored = None if self._manager.is_live(sandbox_id) else claimed.sandbox
            try:
                if stored and stored.snapshot_id:
                    await self._journal.fetch_output(stored.snapshot_id)
            except FirecellError:
                await self._release(sandbox_id)
                raise
            await self._adopt(claimed._replace(sandbox=stored))

    async def _adopt(self, claimed: ClaimedSandbox) -> None:
        for checkpoint in claimed.checkpoints:
            self._journal.foreign.discard(checkpoint_id := checkpoint.info.id)
            self._borrowed.pop(checkpoint_id, None)
            if checkpoint_id not in self._manager.checkpoints:
                self._manager.checkpoints.adopt(checkpoint)
        if (stored := claimed.sandbox) and stored.snapshot_id:
            self._journal.on_claimed(stored, {name for _, record in claimed.records for name in record.file_names()})
            self._keys.load_tokens(claimed.tokens)
            await adopt(self._manager, stored, None, claimed.records)
            _log.info("sandbox %s is on this node from now on", stored.id)

    async def _move(self, sandbox_id: str, request: DrainRequest, deadline: float, needs_room: bool = False) -> bool:
        """Hand a sandbox and its checkpoints to another node, and return whether the sandbox was live.

        One that is running is paused only if there is room for it to run again.
        """
        async with self._moving(sandbox_id, is_closed=False) as move, contextlib.AsyncExitStack() as room:
            sandbox, checkpoints = self._live(sandbox_id), self._manager.checkpoints
            shapes = [checkpoints.get(one.id).shape for one in checkpoints.of(sandbox_id)]
            if not (shapes := [sandbox.stored().shape] if sandbox else shapes):
                return False
            if shapes[0].data:
                raise InvalidRequest("it has copies of data sources, which are this node's own")
            wanted, was_running = requirements_of(self._manager, shapes[0]), bool(sandbox and not sandbox.is_paused)
            if was_running or needs_room:
                target: str | None = (
                    await room.enter_async_context(self._placer.place(wanted, avoid=frozenset([self._node])))
                ).node
            else:
                target = random.choice(self._suitable_nodes(wanted) or [None])
            while (sandbox := self._live(sandbox_id)) and not _is_at_rest(sandbox):
                if not sandbox.is_running_code and (not sandbox.is_paused or sandbox.stored().needs_its_machine):
                    await sandbox.pause(request.accept_loss, is_for_a_move=True)
                if not _is_at_rest(sandbox):
                    if time.monotonic() > deadline:
                        raise CapacityExceeded("it was still at work when the time was up")
                    await asyncio.sleep(_IDLE_POLL_S)
            move.is_closed = True
            await self._hand_over(sandbox_id, sandbox)
            await room.aclose()
            try:
                if target:
                    await call_worker(await worker_on(target), "take_up", sandbox_id=sandbox_id, wakes=was_running)
            except FirecellError as error:
                _log.warning("sandbox %s has left this node, and stays paused: %s", sandbox_id, error)
        return sandbox is not None

    async def _hand_over(self, sandbox_id: str, sandbox: LiveSandbox | None) -> None:
        checkpoints = self._manager.checkpoints
        own = [one.id for one in checkpoints.of(sandbox_id) if one.id not in self._borrowed]
        snapshots = [checkpoints.release(checkpoint_id) for checkpoint_id in own]
        leaving = {*own, *([sandbox_id, str(sandbox.stored().snapshot_id)] if sandbox else [])}
        self._journal.foreign |= leaving
        if sandbox:
            self.on_leaving(sandbox_id)
            self._keys.unload(sandbox_id)
            await self._manager.evict(sandbox, "it has moved to another node; send the request again")
        await asyncio.gather(*(snapshot.discard() for snapshot in snapshots))
        self._journal.foreign -= leaving - self._borrowed.keys()
        await self._release(sandbox_id)

    async def _release(self, sandbox_id: str) -> None:
        self._database.change(("owner", sandbox_id), (_RELEASE, [sandbox_id, self._ledger.fence]))
        # If it fails, it is tried again in any case.
        with contextlib.suppress(DiskFull):
            await self._database.synced()

    def _give_back(self, checkpoint_id: str) -> None:
        if self._borrowed[checkpoint_id] > 1:
            self._borrowed[checkpoint_id] -= 1
        elif self._borrowed.pop(checkpoint_id, None):
            if checkpoint_id in self._manager.checkpoints:
                self._manager.checkpoints.release(checkpoint_id).on_discard()
            self._journal.foreign.discard(checkpoint_id)
            self._returned_at[checkpoint_id] = time.monotonic()

    async def _drop_old_copies(self) -> None:
        for checkpoint_id, returned_at in list(self._returned_at.items()):
            if time.monotonic() - returned_at > _BORROWED_KEPT_S:
                del self._returned_at[checkpoint_id]
                if checkpoint_id not in self._manager.checkpoints:
                    await scratch.remove(self._manager.snapshots.named(checkpoint_id).folder)

    @contextlib.asynccontextmanager
    async def _moving(self, sandbox_id: str, is_closed: bool) -> AsyncIterator[_Move]:
        while earlier := self._moves.get(sandbox_id):
            await earlier.ended.wait()
        move = self._moves[sandbox_id] = _Move(is_closed)
        try:
            yield move
        finally:
            del self._moves[sandbox_id]
            move.ended.set()

    async def _shielded(self, work: Coroutine[Any, Any, object]) -> None:
        """Finish a move even if its caller leaves. One that stopped halfway would leave its sandbox with no owner."""
        await asyncio.shield(self._tasks.spawn(work))

    def _live(self, sandbox_id: str | None) -> LiveSandbox | None:
        return self._manager.get(sandbox_id) if sandbox_id and self._manager.is_live(sandbox_id) else None

    def _needs_another_node(self, sandbox: LiveSandbox) -> bool:
        if not sandbox.is_paused or sandbox.id in self._moves or not _is_at_rest(sandbox):
            return False
        load = Load(running=1) if (stored := sandbox.stored()).freeze else Load.of_waking(stored.shape)
        return not self._manager.capacity.has_room(load)

    def _suitable_nodes(self, wanted: Requirements) -> list[str | None]:
        roster = self._roster()
        return [node for node, worker in roster.workers.items() if node != self._node and suits(worker, wanted, roster)]

    def _has_suitable_node(self, backend: str, image: str) -> bool:
        is_one = (
            not self._scheduler.is_draining
            and backend == self._manager.backend.name
            and image in image_names(self._manager)
        )
        return is_one or bool(self._suitable_nodes(Requirements(memory_mb=0, image=image, backend=backend)))


def _is_at_rest(sandbox: LiveSandbox) -> bool:
    is_stored = (stored := sandbox.stored()).snapshot_id and not stored.needs_its_machine
    return bool(sandbox.is_paused and is_stored and not (sandbox.is_busy or sandbox.is_running_code))
