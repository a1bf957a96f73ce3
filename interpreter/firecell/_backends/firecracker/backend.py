"""The backend that restores a microVM for each sandbox, from a warm snapshot for its hardware."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import shutil
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from firecell._backends import cgroups, images
from firecell._backends.base import Machine
from firecell._backends.exact_snapshots import reporting_failed_save
from firecell._backends.firecracker import saving, working_set
from firecell._backends.firecracker.data_drives import DataDrives, with_filler
from firecell._backends.firecracker.hardware import CODE_DRIVE, DISK, MEMORY, SNAPSHOT_FILES, Hardware, snapshot_key
from firecell._backends.firecracker.jailer import Jailer
from firecell._backends.firecracker.release import Release, Releases
from firecell._backends.firecracker.spare import Spare
from firecell._backends.firecracker.vm import MicroVM
from firecell._backends.jail import MonitorError
from firecell._backends.snapshot_cache import MAX_SNAPSHOTS, key_for
from firecell._backends.supervision.handover import Handover
from firecell._backends.supervision.supervisor import SupervisorClient
from firecell._backends.warm_start import Files, WarmStartBackend
from firecell._errors import BackendUnavailable, SandboxFailed
from firecell._images import store
from firecell._models.machines import ImageBuild, MachineSpec
from firecell._util.threads import run_in_thread

_TEMPLATE = "template"
# Linux keeps pages that were just used, so machines that start in a row share one prefetch.
_PREFETCH_LASTS_S = 10.0

_log = logging.getLogger("firecell")


class FirecrackerBackend(WarmStartBackend):
    name = "firecracker"

    def __init__(self, data_dir: Path, release: Release | None = None) -> None:
        """New machines get `release`, or else the one that is in use."""
        super().__init__(data_dir, SNAPSHOT_FILES)
        self._releases = Releases(data_dir)
        self._release = release or self._releases.in_use()
        self._firecracker_digest = self._release.digest()
        self._has_opened = False
        self._data_drives = DataDrives(data_dir)
        self._code_drive = functools.lru_cache(4 * MAX_SNAPSHOTS)(self._make_code_drive)
        # By the snapshots' keys.
        self._has_working_set: set[str] = set()
        self._prefetch_due_at: dict[str, float] = {}

    async def prepare(self, spec: MachineSpec) -> None:
        await self._warm_snapshot(spec)
        await self._data_drives.prepare(spec.data)

    async def record_working_set(
        self, spec: MachineSpec, first_work: Callable[[Machine, MachineSpec], Awaitable[None]]
    ) -> None:
        key, files = await self._warm_snapshot(spec)
        # A machine that belongs to no tenant is given no data.
        if key in self._has_working_set or spec.data:
            return
        self._has_working_set.add(key)
        try:
            if working_set.recorded(files[MEMORY]) is None:
                machine = await self._restore_warm(files, dataclasses.replace(spec, cpus=None), _TEMPLATE)
                try:
                    await first_work(machine, spec)
                    await run_in_thread(lambda: working_set.record(machine.jail.pid, files[MEMORY]))
                finally:
                    await machine.kill()
        except (SandboxFailed, OSError) as error:
            _log.warning("cannot record which pages of a snapshot to read ahead: %s", error)

    async def save(self, machine: Machine, folder: Path) -> None:
        assert isinstance(machine, MicroVM)
        with reporting_failed_save("the microVM did not answer"):
            await saving.save(machine, folder)

    async def restore(self, folder: Path, spec: MachineSpec, hostname: str, is_copy: bool) -> Machine:
        files = saving.files_to_restore(folder)
        files |= self._data_drives.files(spec.data, files[CODE_DRIVE])
        release = saving.release_to_restore(folder, self._releases, self._release)
        await self._replace_dead_supervisor()
        failure = "cannot restore the snapshot"
        async with self._restoring(files, release, spec, hostname, failure, folder / DISK) as machine:
            await machine.wake(spec, hostname, is_copy)
        return machine

    def handover(self, machine: Machine) -> Handover:
        assert isinstance(machine, MicroVM)
        return machine.handover()

    async def reattach(self, handover: Handover, spec: MachineSpec) -> Machine:
        machine = MicroVM.from_handover(handover)
        try:
            await saving.recover(machine)
        except (MonitorError, OSError) as error:
            await machine.kill()
            raise SandboxFailed(f"its microVM did not answer: {error!r}") from None
        return machine

    async def _start_supervisor(self) -> SupervisorClient:
        jailer = Jailer(self._data_dir)
        async with self._awaiting_ready(jailer.supervisor, "cannot prepare to run microVMs"):
            # A machine's RAM bounds its memory, with or without a cgroup.
            soft = cgroups.soft_limits(jailer.group, ["memory_mb", *self.soft_limits] if self._has_opened else None)
            self.soft_limits, self._has_opened = [name for name in soft if name != "memory_mb"], True
            self._jailer, self._spare = jailer, Spare(jailer, self._release)
        return jailer.supervisor

    async def _close_spares(self) -> None:
        await self._spare.close()

    async def _warm_snapshot(self, spec: MachineSpec) -> tuple[str, Files]:
        hardware = Hardware.of(spec)
        await self._replace_dead_supervisor()
        image, code = images.find(self._images, spec.image, self.name), self._code_drive(hardware, spec.image)
        key = key_for(spec.image, snapshot_key(self._firecracker_digest, image, hardware, code))
        return key, await self._find_or_make(key, spec, functools.partial(self._make_snapshot, key, image, spec))

    async def _start_warm(self, key: str, files: Files, spec: MachineSpec, hostname: str) -> Machine:
        if time.monotonic() >= self._prefetch_due_at.get(key, 0):
            self._prefetch_due_at[key] = time.monotonic() + _PREFETCH_LASTS_S
            run_in_thread(functools.partial(working_set.prefetch, files[MEMORY]))
        return await self._restore_warm(files, spec, hostname)

    def _remove_snapshot(self, key: str) -> None:
        super()._remove_snapshot(key)
        self._has_working_set.discard(key)

    def _make_code_drive(self, hardware: Hardware, build: ImageBuild | None) -> bytes:
        return hardware.code_drive(images.find(self._images, build, self.name).manifest if build else None)

    async def _restore_warm(self, files: Files, spec: MachineSpec, hostname: str) -> MicroVM:
        files = files | self._data_drives.files(spec.data, files[CODE_DRIVE])
        async with self._restoring(files, self._release, spec, hostname, "cannot start a microVM") as machine:
            await machine.announce_drives(spec)
            await _wake_new(machine, spec, hostname)
        return machine

    async def _make_snapshot(self, key: str, image: store.Image, spec: MachineSpec, failure: str) -> None:
        hardware = Hardware.of(spec)
        if (free_mb := shutil.disk_usage(self._data_dir).free // 2**20) < hardware.ram_mb:
            raise BackendUnavailable(
                f"a snapshot needs {hardware.ram_mb} MiB of disk, and {self._data_dir} has {free_mb} free"
            )
        _log.info("making a snapshot with %d vCPUs and %d MiB", hardware.vcpus, hardware.ram_mb)
        machine = MicroVM(self._jailer.new_jail(_TEMPLATE))
        async with self._killed_on_failure(machine, failure):
            code = machine.jail.folder / CODE_DRIVE
            code.parent.mkdir(parents=True)
            code.write_bytes(self._code_drive(hardware, spec.image))
            code.chmod(0o444)
            files = {name: image.folder / name for name in store.FILES} | {CODE_DRIVE: code}
            # It serves every set of sources and every tenant, so it never sees any data.
            files |= with_filler([], code) if hardware.has_spare_drives else {}
            machine.jail.populate(files, _TEMPLATE)
            await machine.launch(self._jailer, self._release)
            if hardware.has_disk:
                machine.disk.create_placeholder()
            await machine.boot(hardware)
            await _wake_new(machine, dataclasses.replace(spec, data=(), has_disk=False, root=False), _TEMPLATE)
            await machine.save_and_stop()
            await asyncio.to_thread(self._cache_snapshot, key, machine.jail.root)
        await machine.kill()

    def _cache_snapshot(self, key: str, jail_root: Path) -> None:
        # Most of the memory was never used. A file system that has no holes keeps the zeros.
        subprocess.run(["fallocate", "--dig-holes", jail_root / MEMORY], capture_output=True, check=False)
        self._cache.add(key, jail_root)

    @contextlib.asynccontextmanager
    async def _restoring(
        self,
        files: Files,
        release: Release,
        spec: MachineSpec,
        hostname: str,
        failure: str,
        saved_disk: Path | None = None,
    ) -> AsyncIterator[MicroVM]:
        """Yield a machine that has loaded the snapshot. It is killed if the block fails."""
        spare = self._spare.take(release)
        machine = spare or MicroVM(self._jailer.new_jail(hostname))
        async with self._killed_on_failure(machine, failure):
            machine.jail.populate(files, hostname)
            if not spare:
                await machine.launch(self._jailer, release)
            await machine.jail.limit(spec.cpus, max(files[MEMORY].stat().st_size, spec.host_disk_mb * 2**20))
            if spec.has_disk:
                await (machine.disk.restore(saved_disk) if saved_disk else machine.disk.create(spec.disk_mb))
            await machine.restore()
            yield machine
        self._spare.renew()


async def _wake_new(machine: MicroVM, spec: MachineSpec, hostname: str) -> None:
    if not await machine.wake(spec, hostname):
        raise SandboxFailed("the microVM's kernel did not start")
