"""The backend that restores a gVisor sandbox from a warm snapshot, which runsc calls a checkpoint."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

from firecell._backends import cgroups, guest, host, images
from firecell._backends.base import Machine
from firecell._backends.exact_snapshots import reporting_failed_save
from firecell._backends.gvisor import disk, root_check, runsc, saving
from firecell._backends.gvisor.jail import RunscJail
from firecell._backends.gvisor.machine import GvisorMachine
from firecell._backends.snapshot_cache import MAX_SNAPSHOTS, key_for
from firecell._backends.supervision import orphans
from firecell._backends.supervision.handover import Handover
from firecell._backends.supervision.packets import SetupError
from firecell._backends.supervision.supervisor import SupervisorClient, machine_name, make_run_dir
from firecell._backends.warm_start import Files, WarmStartBackend
from firecell._errors import BackendUnavailable, FirecellError, SandboxFailed
from firecell._images import gvisor
from firecell._models.machines import ImageBuild, MachineSpec
from firecell._models.sandboxes import Limits

_CACHE_FORMAT = 1
_PLAIN = runsc.Features()

_log = logging.getLogger("firecell")


class GvisorBackend(WarmStartBackend):
    name = "gvisor"

    def __init__(self, data_dir: Path, runtime: gvisor.GvisorRuntime | None = None) -> None:
        """New machines get `runtime`, or else the one that is installed at the time."""
        super().__init__(data_dir, runsc.CHECKPOINT_FILES)
        self._runtime = runtime
        self._has_opened = False
        self._cores = cores = len(os.sched_getaffinity(0))
        self._code = functools.lru_cache(MAX_SNAPSHOTS)(self._make_code)
        inputs = [_CACHE_FORMAT, runsc.BOOT, cores, host.cpu(), os.uname().release, os.uname().version]
        self._fixed_digest = hashlib.sha256(json.dumps(inputs).encode() + self._code(None)).hexdigest()

    async def prepare(self, spec: MachineSpec) -> None:
        """Make the warm snapshot. Each image has one for all specs with the same `runsc.Features`."""
        await self._warm_snapshot(spec)

    async def check_root(self, image: ImageBuild | None) -> None:
        """Read the whole root of an image, or of the default one, through runsc."""
        programs = _programs(self._runtime_for(image))
        machine = await self._new_machine("root-check", MachineSpec.of(Limits()))
        async with self._killed_on_failure(machine, "runsc cannot read the image"):
            machine.jail.populate(programs, _PLAIN, {})
            await root_check.check(machine.jail, self._supervisor)
        await machine.kill()

    async def save(self, machine: Machine, folder: Path) -> None:
        assert isinstance(machine, GvisorMachine)
        with reporting_failed_save("the sandbox did not answer"):
            await saving.save(machine, folder)

    async def restore(self, folder: Path, spec: MachineSpec, hostname: str, is_copy: bool) -> Machine:
        files = saving.files_to_restore(folder)
        async with self._restoring(files, spec, hostname, "cannot restore the snapshot") as machine:
            await machine.wake(hostname, spec, is_copy)
        return machine

    def handover(self, machine: Machine) -> Handover:
        assert isinstance(machine, GvisorMachine)
        return machine.jail.handover()

    async def reattach(self, handover: Handover, spec: MachineSpec) -> Machine:
        machine = GvisorMachine(RunscJail.from_handover(handover), spec)
        try:
            machine.connect()
        except OSError:
            await machine.kill()
            raise
        return machine

    def cache_key(self, runtime: gvisor.GvisorRuntime, features: runsc.Features = _PLAIN) -> str:
        inputs = [self._fixed_digest, runtime.stamp(), runsc.oci_spec(features)]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]

    async def _start_supervisor(self) -> SupervisorClient:
        failure = "cannot prepare to run gVisor"
        orphans.sweep(self._data_dir)
        run_dir = make_run_dir(self._data_dir / "run")
        group = cgroups.make_parent(run_dir.name)
        try:
            supervisor = SupervisorClient("gvisor", run_dir, group.folders if group else [])
        except OSError as error:
            if group:
                group.remove()
            raise BackendUnavailable(f"{failure}: {error}") from None
        async with self._awaiting_ready(supervisor, failure):
            self.soft_limits = cgroups.soft_limits(group, self.soft_limits if self._has_opened else None)
        self._group, self._has_opened = group, True
        return supervisor

    def _runtime_for(self, image: ImageBuild | None) -> gvisor.GvisorRuntime:
        runtime = self._runtime or gvisor.find(self._data_dir)
        if runtime is None:
            raise BackendUnavailable("the image has been removed; run `firecell image build`")
        return runtime.for_image(images.find(self._images, image, self.name)) if image else runtime

    async def _warm_snapshot(self, spec: MachineSpec) -> tuple[str, Files]:
        programs = _programs(runtime := self._runtime_for(spec.image))
        key = key_for(spec.image, self.cache_key(runtime, runsc.Features.of(spec)))
        found = await self._find_or_make(key, spec, functools.partial(self._make_snapshot, key, programs, spec))
        return key, programs | saving.checkpoint_in(found[runsc.CHECKPOINT_FILES[0]].parent)

    async def _start_warm(self, key: str, files: Files, spec: MachineSpec, hostname: str) -> Machine:
        async with self._restoring(files, spec, hostname, "cannot start a gVisor sandbox", is_new=True) as machine:
            await _wake_new(machine, hostname, spec)
        return machine

    def _start_error(self, error: Exception, failure: str, output: str) -> FirecellError:
        if isinstance(error, SetupError):
            return BackendUnavailable(f"{failure}: runsc's namespaces could not be made: {error}")
        return super()._start_error(error, failure, output)

    def _make_code(self, build: ImageBuild | None) -> bytes:
        manifest = images.find(self._images, build, self.name).manifest if build else None
        plan = {"environment": images.environment(manifest, self._cores)}
        return guest.code_archive(plan, **images.guest_files(manifest))

    async def _make_snapshot(self, key: str, programs: Files, spec: MachineSpec, failure: str) -> None:
        _log.info("making a warm snapshot")
        machine = await self._new_machine(name := f"template-{secrets.token_hex(4)}", spec)
        async with self._killed_on_failure(machine, failure):
            machine.jail.populate(programs, runsc.Features.of(spec), {})
            machine.jail.write(runsc.CODE, self._code(spec.image))
            await machine.jail.start(self._supervisor, runsc.BOOT, None, None)
            machine.connect()
            await _wake_new(machine, name, None)
            (saved := machine.jail.folder / "saved").mkdir()
            await machine.save(saved)
            await asyncio.to_thread(self._cache.add, key, saved)
        await machine.kill()

    @contextlib.asynccontextmanager
    async def _restoring(
        self, files: Files, spec: MachineSpec, hostname: str, failure: str, is_new: bool = False
    ) -> AsyncIterator[GvisorMachine]:
        """Yield a machine that is loading the snapshot, for the block to wake. It is killed if the block fails."""
        machine = await self._new_machine(hostname, spec)
        async with self._killed_on_failure(machine, failure):
            machine.jail.populate(files, runsc.Features.of(spec), spec.data_folders(self._data_dir))
            if is_new and spec.has_disk:
                state = f"{runsc.CHECKPOINT_FOLDER}/{runsc.CHECKPOINT_FILES[0]}"
                (machine.jail.root / state).unlink()
                await asyncio.to_thread(disk.copy_with_size, files[state], machine.jail.root / state, spec.disk_mb)
            await machine.jail.start(self._supervisor, runsc.RESTORE, spec, self._group)
            machine.connect()
            yield machine
            machine.jail.unlink_checkpoint()

    async def _new_machine(self, hostname: str, spec: MachineSpec) -> GvisorMachine:
        await self._replace_dead_supervisor()
        return GvisorMachine(RunscJail(self._supervisor.shim, f"gvisor/{machine_name(hostname)}"), spec)


def _programs(runtime: gvisor.GvisorRuntime) -> Files:
    return gvisor.programs_of(runtime.runsc) | {runsc.ROOT: runtime.root}


async def _wake_new(machine: GvisorMachine, hostname: str, spec: MachineSpec | None) -> None:
    if not await machine.wake(hostname, spec, is_copy=True):
        raise SandboxFailed("its kernel did not start")
