"""Restore a warm checkpoint for each sandbox, and make the checkpoint first if there is none."""

import asyncio
import contextlib
import errno
import functools
import hashlib
import json
import logging
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Self

from firecell._backends import cgroups, guest, host, images
from firecell._backends.base import Machine
from firecell._backends.gvisor import runsc, saving
from firecell._backends.gvisor.jail import RunscError, RunscJail
from firecell._backends.gvisor.machine import GvisorMachine
from firecell._backends.snapshot_cache import MAX_SNAPSHOTS, SnapshotCache, key_for
from firecell._backends.supervision import orphans
from firecell._backends.supervision.handover import Handover
from firecell._backends.supervision.packets import SetupError
from firecell._backends.supervision.supervisor import SupervisorClient, make_run_dir
from firecell._errors import BackendUnavailable, DiskFull, SandboxFailed
from firecell._images import gvisor, store
from firecell._models.machines import ImageBuild, MachineSpec
from firecell_guest._wire import WireError

_CACHE_FORMAT = 1

_log = logging.getLogger("firecell")


class _Broken(SandboxFailed):
    """A sandbox ended or stayed silent as it started, which a damaged checkpoint would explain."""


class GvisorBackend:
    name = "gvisor"

    def __init__(self, data_dir: Path) -> None:
        self.soft_limits: list[str] = []
        self._has_opened = False
        self._data_dir = data_dir
        self._cache = SnapshotCache(data_dir, runsc.CHECKPOINT_FILES)
        self._images = store.ImageStore(data_dir)
        self._cores = cores = len(os.sched_getaffinity(0))
        self._code = functools.lru_cache(MAX_SNAPSHOTS)(self._make_code)
        facts = [_CACHE_FORMAT, runsc.SPEC, runsc.BOOT, cores, host.cpu(), os.uname().release, os.uname().version]
        self._fixed_facts = hashlib.sha256(json.dumps(facts).encode() + self._code(None)).hexdigest()
        self._making = asyncio.Lock()
        self._replacing = asyncio.Lock()

    async def open(self) -> Self:
        if reason := host.why_no_jails(self._data_dir) or host.why_not_private(self._data_dir):
            raise BackendUnavailable(reason)
        orphans.sweep(self._data_dir)
        run_dir = make_run_dir(self._data_dir / "run")
        group = cgroups.make_parent(run_dir.name)
        try:
            supervisor = SupervisorClient("gvisor", run_dir, group.folders if group else [])
        except OSError as error:
            if group:
                group.remove()
            raise BackendUnavailable(f"cannot prepare to run gVisor: {error}") from None
        try:
            await supervisor.ready()
            soft_limits = cgroups.soft_limits(group, self.soft_limits if self._has_opened else None)
        except BaseException as error:
            await supervisor.close()
            if isinstance(error, SetupError):
                raise BackendUnavailable(f"cannot prepare to run gVisor: {error}") from None
            raise
        self._supervisor, self._group = supervisor, group
        self.soft_limits, self._has_opened = soft_limits, True
        return self

    async def prepare(self, spec: MachineSpec) -> None:
        """For each image, one checkpoint serves every spec without data sources, and another every spec with some."""
        await self._warm_files(spec)

    async def start(self, spec: MachineSpec, hostname: str) -> Machine:
        key, files = await self._warm_files(spec)
        try:
            return await self._start_warm(files, spec, hostname)
        except _Broken as error:
            _log.warning("making the warm checkpoint again: %s", error)
            self._cache.remove(key)
        _, files = await self._warm_files(spec)
        return await self._start_warm(files, spec, hostname)

    async def save(self, machine: Machine, folder: Path) -> None:
        assert isinstance(machine, GvisorMachine)
        try:
            await saving.save(machine, folder)
        except (RunscError, OSError, WireError) as error:
            if os.strerror(errno.ENOSPC).lower() in str(error).lower():
                raise DiskFull("the host's disk has no room for the snapshot") from None
            raise SandboxFailed(f"cannot take a snapshot: {str(error) or 'the sandbox did not answer'}") from None

    async def restore(self, folder: Path, spec: MachineSpec, hostname: str, is_copy: bool) -> Machine:
        files = saving.files_to_restore(folder)
        async with self._machine(hostname, "cannot restore the snapshot") as machine:
            await self._load(machine, files, spec)
            await machine.wake(hostname, spec, is_copy)
            machine.jail.unlink_checkpoint()
        return machine

    def handover(self, machine: Machine) -> Handover:
        assert isinstance(machine, GvisorMachine)
        return machine.jail.handover()

    async def reattach(self, handover: Handover, spec: MachineSpec) -> Machine:
        machine = GvisorMachine(RunscJail.from_handover(handover))
        try:
            machine.connect()
        except OSError:
            await machine.kill()
            raise
        return machine

    async def close(self) -> None:
        await self._supervisor.close()
        # A supervisor that was killed has not cleaned up.
        orphans.sweep(self._data_dir)

    def cache_key(self, kit: gvisor.GvisorRuntime, has_data: bool = False) -> str:
        facts = [self._fixed_facts, kit.stamp(), has_data and runsc.spec_with_data()]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def _make_code(self, build: ImageBuild | None) -> bytes:
        manifest = images.find(self._images, build, self.name).manifest if build else None
        plan = {"environment": images.environment(manifest, self._cores)}
        return guest.code_archive(plan, **images.guest_files(manifest))

    async def _warm_files(self, spec: MachineSpec) -> tuple[str, dict[str, Path]]:
        """The warm checkpoint's key, and all that its restore needs."""
        kit = gvisor.find(self._data_dir)
        if kit is None:
            raise BackendUnavailable("the image has been removed; run `firecell image build`")
        if spec.image:
            kit = kit.for_image(images.find(self._images, spec.image, self.name))
        key = key_for(spec.image, self.cache_key(kit, bool(spec.data)))
        programs = {runsc.PROGRAM: kit.runsc, runsc.ROOT: kit.root}
        while not (found := self._cache.find(key)):
            async with self._making:
                if not self._cache.find(key):
                    await self._make_checkpoint(key, programs, spec)
        return key, programs | saving.checkpoint_in(found[runsc.CHECKPOINT_FILES[0]].parent)

    async def _make_checkpoint(self, key: str, programs: Mapping[str, Path], spec: MachineSpec) -> None:
        _log.info("making the warm checkpoint")
        name, failing = f"template-{secrets.token_hex(4)}", "cannot make the warm checkpoint"
        if not spec.image and (image := self._images.find()) and not image.is_current:
            failing = f"the image is older than this firecell, so run `firecell image build`; {failing}"
        async with self._machine(name, failing) as machine:
            machine.jail.populate(programs, {} if spec.data else None)
            machine.jail.write(runsc.CODE, self._code(spec.image))
            await machine.jail.start(self._supervisor, runsc.BOOT, None, None)
            machine.connect()
            await _wake_new(machine, name, None)
            (saved := machine.jail.folder / "saved").mkdir()
            await machine.save(saved)
            await asyncio.to_thread(self._cache.add, key, saved)
        await machine.kill()

    async def _start_warm(self, files: Mapping[str, Path], spec: MachineSpec, hostname: str) -> Machine:
        async with self._machine(hostname, "cannot start a gVisor sandbox") as machine:
            await self._load(machine, files, spec)
            await _wake_new(machine, hostname, spec)
            machine.jail.unlink_checkpoint()
        return machine

    async def _load(self, machine: GvisorMachine, files: Mapping[str, Path], spec: MachineSpec) -> None:
        machine.jail.populate(files, spec.data_folders(self._data_dir) or None)
        await machine.jail.start(self._supervisor, runsc.RESTORE, spec, self._group)
        machine.connect()

    @contextlib.asynccontextmanager
    async def _machine(self, name: str, failing: str) -> AsyncIterator[GvisorMachine]:
        """A new machine, which is killed if the block fails."""
        async with self._replacing:
            if not (dead := self._supervisor).alive:
                await self.open()
                await dead.close()
        machine = GvisorMachine(RunscJail.under(self._supervisor, name))
        try:
            yield machine
        except BaseException as error:
            try:
                output = await machine.jail.error_output(is_ending=isinstance(error, RunscError))
            finally:
                await machine.kill()
            if isinstance(error, SetupError):
                raise BackendUnavailable(f"{failing}: runsc's namespaces could not be made: {error}") from None
            if isinstance(error, RunscError | OSError | WireError | SandboxFailed):
                kind = _Broken if isinstance(error, RunscError | FileNotFoundError | TimeoutError) else SandboxFailed
                raise kind(f"{failing}: {str(error) or 'it did not answer in time'}\n{output}".strip()) from None
            raise


async def _wake_new(machine: GvisorMachine, hostname: str, spec: MachineSpec | None) -> None:
    if not await machine.wake(hostname, spec, is_copy=True):
        raise SandboxFailed("its kernel did not start")
