"""A gateway's start and stop: recover what the last one left, remove its orphans, and leave things for the next."""

import asyncio
import contextlib
import datetime
import functools
import logging
import os
import shlex
import subprocess
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from firecell._backends.base import Backend, Machine, ReattachableBackend
from firecell._backends.supervision import orphans
from firecell._backends.supervision.handover import Handover, ShimConnection, take_over
from firecell._errors import BackendUnavailable, FirecellError, SandboxFailed
from firecell._manager.manager import Manager, why_culled
from firecell._manager.recovery import adopt, record_lost
from firecell._models.stored import StoredSandbox
from firecell._sandbox.sandbox import LiveSandbox
from firecell._store import rescued
from firecell._store.cleanup import collect_for_ever, collect_unused, set_orphans_aside
from firecell._store.journal import StoreJournal
from firecell._store.store import SandboxRow, Store, StoreContents, boot_id
from firecell._util.tasks import TaskScope
from firecell_guest._wire import VERSION

OnStop = Literal["destroy", "pause", "leave"]

# Each holds the host's disk and a kernel's CPU.
_CONCURRENT_PAUSES = 4
_SYSTEMD_S = 5.0

_log = logging.getLogger("firecell")


class Lifespan:
    """One gateway's use of a data directory, from recovery to shutdown."""

    def __init__(self, store: Store, journal: StoreJournal, manager: Manager) -> None:
        self._store = store
        self._journal = journal
        self._manager = manager
        self._shims: list[ShimConnection] = []
        self._tasks = TaskScope("the store's upkeep")
        self._collecting: asyncio.Task[None] | None = None
        self.why_gone = _why_gone
        journal.collect = functools.partial(collect_unused, manager)

    async def recover(self, contents: StoreContents) -> None:
        """Take over the stored sandboxes and checkpoints. Nothing is changed until all are known to be recoverable."""
        manager = self._manager
        await manager.audit.trail.open()
        self._shims, handed = await asyncio.to_thread(take_over, self._store.data_dir)
        handovers = {handover.key: handover for handover in handed}
        running = [one for one in contents.sandboxes if one.machine in handovers and _is_wanted(manager.backend, one)]
        _check_can_take_over(manager.backend, running)
        gone = [one for one in contents.sandboxes if one.machine and one.machine not in handovers]
        paused = {one.stored.id: stored for one in gone if (stored := await self._as_rescued(one))}
        changed = paused | {one.stored.id: _as_released(one) for one in gone if one.stored.freeze}
        contents.sandboxes[:] = [
            one._replace(stored=changed.get(one.stored.id, one.stored)) for one in contents.sandboxes
        ]
        claimed = {one.stored.id: handovers.pop(one.machine) for one in running if one.machine}
        for key in handovers:
            _log.info("ending the machine %s, which belongs to no sandbox in the store", key)
        await asyncio.gather(*(orphan.discard() for orphan in handovers.values()))
        for end in contents.ends:
            manager.remember_end(*end)
        for checkpoint in contents.checkpoints:
            manager.checkpoints.adopt(checkpoint)
        machines = await asyncio.gather(
            *(self._reattach(one, claimed.get(one.stored.id)) for one in contents.sandboxes)
        )
        survivors = [
            (one, machine)
            for one, machine in zip(contents.sandboxes, machines, strict=True)
            if machine or one.stored.snapshot_id
        ]
        self._sweep(contents._replace(sandboxes=[one for one, _ in survivors]))
        for one, _ in survivors:
            self._journal.note_snapshot_of(one.stored.id, one.stored.snapshot_id)
        await asyncio.gather(
            *(adopt(manager, one.stored, machine, one.records, one.stored.id in paused) for one, machine in survivors)
        )
        for shim in self._shims:
            self._tasks.spawn(shim.close_when_ended())
        manager.data.begin_sweeping()
        self._collecting = self._tasks.spawn(collect_for_ever(manager))
        if survivors or contents.checkpoints:
            _log.info("recovered %d sandboxes and %d checkpoints", len(survivors), len(contents.checkpoints))

    async def shut_down(self, on_stop: OnStop | None) -> bool:
        """Destroy, pause or leave the sandboxes, and return whether any is left running or frozen.

        The process must then end at once, as if killed, so that it does not release them.
        """
        manager = self._manager
        if self._collecting:
            self._collecting.cancel()
        await manager.stop_starting()
        paused = [one for one in manager.all() if one.is_paused]
        self._journal.keep_paused(one.id for one in paused if one.stored().snapshot_id)
        # The store already has the others as running, so they must be stopped as such.
        await asyncio.gather(*(one.resume() for one in paused if not one.stored().snapshot_id), return_exceptions=True)
        running = [one for one in manager.all() if not one.is_paused]
        is_last_chance = bool(running) and on_stop in (None, "pause") and await _ends_every_process()
        if on_stop == "pause" or is_last_chance:
            slots = asyncio.Semaphore(_CONCURRENT_PAUSES)
            running.sort(key=lambda one: one.is_running_code)
            await asyncio.gather(*(self._pause(one, slots, is_last_chance) for one in running))
        left = 0 if on_stop == "destroy" else sum(not one.is_paused for one in manager.all())
        if on_stop in ("pause", "destroy") or is_last_chance:
            may_stay = on_stop == "pause" and not is_last_chance
            spared = {one for one in manager.all() if may_stay and one.stored().needs_its_machine}
            await asyncio.gather(*(one.release("stop") for one in manager.all() if one not in spared))
        frozen = sum(one.stored().freeze is not None for one in manager.all())
        _say_what_is_kept(left, sum(one.is_paused for one in manager.all()), frozen, self._store.data_dir)
        if left or frozen:
            manager.egress.flush_contacts()
            await manager.audit.trail.written()
            return True
        await manager.close(spare_paused=True)
        await self._tasks.close()
        await asyncio.gather(*(shim.detach() for shim in self._shims))
        return False

    async def _as_rescued(self, row: SandboxRow) -> StoredSandbox | None:
        assert row.machine
        if row.stored.snapshot_id:
            return None
        try:
            return await rescued.as_paused(row.stored, row.machine, self._manager.snapshots)
        except OSError as error:
            raise FirecellError(f"cannot keep the files of sandbox {row.stored.id}: {error}") from None

    async def _reattach(self, row: SandboxRow, handover: Handover | None) -> Machine | None:
        """Return a sandbox's machine. One that was running is lost without it, which is recorded."""
        reason = self.why_gone(row)
        if handover and isinstance(backend := self._manager.backend, ReattachableBackend):
            try:
                return await backend.reattach(handover, row.stored.shape)
            except (OSError, SandboxFailed) as error:
                reason = f"a new gateway could not take it over: {error}"
        if not row.stored.snapshot_id:
            self._journal.sandbox_ended(row.stored.id, reason, row.stored.tenant)
            record_lost(self._manager, row.stored, reason)
        return None

    def _sweep(self, kept: StoreContents) -> None:
        records = [record for one in kept.sandboxes for _, record in one.records]
        known = (
            {checkpoint.info.id for checkpoint in kept.checkpoints}
            | {one.stored.snapshot_id for one in kept.sandboxes if one.stored.snapshot_id}
            | {record.undo.snapshot_id for record in records if record.undo}
        )
        set_orphans_aside(self._store.snapshots, known)
        self._manager.snapshots.sweep(known)
        in_use = {name for record in records for name in record.file_names()}
        for path in self._store.output.iterdir():
            if path.name not in in_use:
                path.unlink()
        orphans.sweep(self._store.data_dir)

    async def _pause(self, sandbox: LiveSandbox, slots: asyncio.Semaphore, by_force: bool) -> None:
        async with slots:
            try:
                if by_force:
                    await sandbox.pause_by_force()
                # Other work, such as a checkpoint or an idle pause, has an end and is waited for.
                if not sandbox.is_paused:
                    if sandbox.is_running_code:
                        raise SandboxFailed("it is running a cell")
                    await sandbox.pause()
            except FirecellError as error:
                fields = {"sandbox": sandbox.id, "problem": error.code, "detail": str(error)}
                _log.warning("sandbox %s is not paused, and is left running", sandbox.id, extra={"fields": fields})
            else:
                self._journal.keep_paused([sandbox.id])


async def _ends_every_process() -> bool:
    """Return whether this is a container's first process, or the host is shutting down."""
    if os.getpid() == 1:
        return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["systemctl", "is-system-running"]
        answer = await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=_SYSTEMD_S)
        return answer.stdout.strip() == b"stopping"
    return False


def _say_what_is_kept(running: int, paused: int, frozen: int, data_dir: Path) -> None:
    if running:
        _log.info(
            "left %d sandboxes running for the next start, each until its ttl or idle limit. To end them now, run "
            "`firecell serve --on-stop destroy --data-dir %s` and stop it",
            running,
            shlex.quote(str(data_dir)),
        )
    if paused:
        _log.info("kept %d paused sandboxes for the next start, after which `firecell rm` deletes them", paused)
    if frozen:
        _log.info("%d of those are frozen, and hold memory. A stop with `--on-stop destroy` releases it", frozen)


def _is_wanted(backend: Backend, row: SandboxRow) -> bool:
    """Return whether a machine is to be taken over. A frozen one that can be spared does not hold up a start."""
    if row.stored.freeze and row.stored.freeze.may_release:
        return (row.backend, row.agent_version) == (backend.name, VERSION)
    return not row.stored.snapshot_id or row.stored.needs_its_machine


def _as_released(row: SandboxRow) -> StoredSandbox:
    """Describe a sandbox whose frozen machine is gone. If the shim ended it on time, it was frozen until then."""
    stored, now = row.stored, datetime.datetime.now(datetime.UTC)
    assert stored.freeze
    until, frozen_s = stored.freeze.until, 0.0
    if until and stored.woke_at and until <= now and row.boot_id == boot_id():
        frozen_s = max(0.0, (until - stored.woke_at).total_seconds())
    return replace(stored, freeze=None, ran_s=stored.ran_s + frozen_s)


def _check_can_take_over(backend: Backend, running: list[SandboxRow]) -> None:
    if versions := sorted({one.agent_version for one in running} - {VERSION}):
        raise BackendUnavailable(
            f"sandboxes that another firecell left running speak version {versions[0]} of the protocol, and this one "
            f"speaks {VERSION}. Start that firecell again, and stop it with --on-stop pause or destroy."
        )
    if others := sorted({one.backend for one in running} - {backend.name}):
        raise BackendUnavailable(
            f"sandboxes of the {others[0]} backend are still running in this data directory, and {backend.name} "
            f"cannot take them over. Start with --backend {others[0]}; with --on-stop destroy, a stop then ends them."
        )


def _why_gone(row: SandboxRow) -> str:
    if row.boot_id != boot_id():
        return "its host was restarted"
    now = datetime.datetime.now(datetime.UTC)
    if row.stored.expires_at and row.stored.expires_at <= now:
        return "its ttl expired"
    if (culled_at := row.stored.culled_at()) and culled_at <= now:
        return why_culled(row.stored.idle_limit_s or 0)
    if row.machine is None:
        return f"its gateway ended, and the {row.backend} backend cannot outlive one"
    return "its processes were killed, or ran out of memory, while no gateway was running"
