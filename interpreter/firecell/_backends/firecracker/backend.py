"""Restore a warm snapshot for each sandbox, and make the snapshot first if there is none."""

import asyncio
import contextlib
import dataclasses
import errno
import functools
import logging
import os
import shutil
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Self

from firecell._backends import host, images
from firecell._backends.base import Machine
from firecell._backends.firecracker import release, saving, snapshots, working_set
from firecell._backends.firecracker.data_drives import DataDrives, with_filler
from firecell._backends.firecracker.hardware import CODE_DRIVE, Hardware
from firecell._backends.firecracker.jailer import Jailer
from firecell._backends.firecracker.spare import Spare
from firecell._backends.firecracker.vm import FirecrackerError, JailError, MicroVM
from firecell._backends.snapshot_cache import MAX_SNAPSHOTS, key_for
from firecell._backends.supervision.handover import Handover
from firecell._backends.supervision.packets import SetupError
from firecell._errors import BackendUnavailable, DiskFull, SandboxFailed
from firecell._images import store
from firecell._models.machines import ImageBuild, MachineSpec
from firecell._util.threads import run_in_thread
from firecell_guest._wire import WireError

_TEMPLATE = "template"
# Linux keeps pages that were just used, so machines that start in a row share one prefetch.
_PREFETCH_LASTS_S = 10.0

_log = logging.getLogger("firecell")


class _Broken(SandboxFailed):
    """A machine was refused, ended or stayed silent as it started, which a damaged snapshot would explain."""


class FirecrackerBackend:
    name = "firecracker"

    def __init__(self, data_dir: Path) -> None:
        self.soft_limits: list[str] = []
        self._data_dir = data_dir
        self._images = store.ImageStore(data_dir)
        self._snapshots = snapshots.Snapshots(data_dir)
        self._data_drives = DataDrives(data_dir)
        self._code_drive = functools.lru_cache(4 * MAX_SNAPSHOTS)(self._make_code_drive)
        # One at a time: each takes its whole memory, and as much disk.
        self._making = asyncio.Lock()
        self._replacing = asyncio.Lock()
        # By the snapshots' keys.
        self._learnt: set[str] = set()
        self._prefetch_due_at: dict[str, float] = {}

    async def open(self) -> Self:
        if reason := host.why_no_jails(self._data_dir) or host.why_not_private(self._data_dir):
            raise BackendUnavailable(reason)
        programs = release.find(self._data_dir)
        if programs is None:
            raise BackendUnavailable("Firecracker has not been downloaded; run `firecell image build`")
        self._release = programs.check_version()
        self._firecracker_digest = programs.digest()
        jailer = Jailer(programs, self._data_dir)
        try:
            await jailer.supervisor.ready()
        except BaseException as error:
            await jailer.close()
            if isinstance(error, SetupError):
                raise BackendUnavailable(f"cannot prepare to run microVMs: {error}") from None
            raise
        self._jailer, self._spare = jailer, Spare(jailer)
        return self

    async def prepare(self, spec: MachineSpec) -> None:
        await self._snapshot(spec)
        await self._data_drives.prepare(spec.data)

    async def record_working_set(
        self, spec: MachineSpec, first_work: Callable[[Machine, MachineSpec], Awaitable[None]]
    ) -> None:
        key, files = await self._snapshot(spec)
        # A machine that is nobody's is given no data.
        if key in self._learnt or spec.data:
            return
        self._learnt.add(key)
        try:
            if working_set.recorded(files[snapshots.MEMORY]) is None:
                machine = await self._restore(files, dataclasses.replace(spec, cpus=None), _TEMPLATE)
                try:
                    await first_work(machine, spec)
                    await run_in_thread(lambda: working_set.record(machine.jail.pid, files[snapshots.MEMORY]))
                finally:
                    await machine.kill()
        except (SandboxFailed, OSError) as error:
            _log.warning("cannot record which pages of a snapshot to read ahead: %s", error)

    async def start(self, spec: MachineSpec, hostname: str) -> Machine:
        key, files = await self._snapshot(spec)
        if time.monotonic() >= self._prefetch_due_at.get(key, 0):
            self._prefetch_due_at[key] = time.monotonic() + _PREFETCH_LASTS_S
            run_in_thread(functools.partial(working_set.prefetch, files[snapshots.MEMORY]))
        try:
            return await self._restore(files, spec, hostname)
        except _Broken as error:
            _log.warning("making a snapshot again: %s", error)
            self._snapshots.remove(key)
            self._learnt.discard(key)
        _, files = await self._snapshot(spec)
        return await self._restore(files, spec, hostname)

    async def save(self, machine: Machine, folder: Path) -> None:
        assert isinstance(machine, MicroVM)
        try:
            await saving.save(machine, folder, self._release)
        except (FirecrackerError, OSError) as error:
            if os.strerror(errno.ENOSPC) in str(error):
                raise DiskFull("the host's disk has no room for the snapshot") from None
            raise SandboxFailed(f"cannot take a snapshot: {str(error) or 'the microVM did not answer'}") from None

    async def restore(self, folder: Path, spec: MachineSpec, hostname: str, is_copy: bool) -> Machine:
        files = saving.files_to_restore(folder)
        files |= self._data_drives.files(spec.data, files[CODE_DRIVE])
        await self._replace_dead_warden()
        async with self._restoring(files, spec, hostname, "cannot restore the snapshot") as machine:
            await machine.wake(spec, hostname, is_copy)
        return machine

    def handover(self, machine: Machine) -> Handover:
        assert isinstance(machine, MicroVM)
        return machine.handover()

    async def reattach(self, handover: Handover, spec: MachineSpec) -> Machine:
        machine = MicroVM.from_handover(handover)
        try:
            await saving.recover(machine)
        except (FirecrackerError, OSError) as error:
            await machine.kill()
            raise SandboxFailed(f"its microVM did not answer: {error!r}") from None
        return machine

    async def close(self) -> None:
        await self._spare.close()
        await self._jailer.close()

    async def _snapshot(self, spec: MachineSpec) -> tuple[str, dict[str, Path]]:
        """Its key and its files."""
        hardware = Hardware.of(spec)
        await self._replace_dead_warden()
        image, code = images.find(self._images, spec.image, self.name), self._code_drive(hardware, spec.image)
        key = key_for(spec.image, snapshots.key(self._firecracker_digest, image, hardware, code))
        return key, self._snapshots.find(key) or await self._make_snapshot(key, image, spec)

    def _make_code_drive(self, hardware: Hardware, build: ImageBuild | None) -> bytes:
        return hardware.code_drive(images.find(self._images, build, self.name).manifest if build else None)

    async def _replace_dead_warden(self) -> None:
        async with self._replacing:
            if not (dead := self._jailer).supervisor.alive:
                await self._spare.close()
                await self.open()
                await dead.close()

    async def _restore(self, files: dict[str, Path], spec: MachineSpec, hostname: str) -> MicroVM:
        files = files | self._data_drives.files(spec.data, files[CODE_DRIVE])
        async with self._restoring(files, spec, hostname, "cannot start a microVM") as machine:
            await machine.announce_drives(spec.data)
            await _wake_new(machine, spec, hostname)
        return machine

    async def _make_snapshot(self, key: str, image: store.Image, spec: MachineSpec) -> dict[str, Path]:
        hardware = Hardware.of(spec)
        failing = "cannot make a snapshot"
        if not (spec.image or image.is_current):
            failing = f"the image is older than this firecell, so run `firecell image build`; {failing}"
        async with self._making:
            while not (made := self._snapshots.find(key)):
                if (free_mb := shutil.disk_usage(self._data_dir).free // 2**20) < hardware.ram_mb:
                    raise BackendUnavailable(
                        f"a snapshot needs {hardware.ram_mb} MiB of disk, and {self._data_dir} has {free_mb} free"
                    )
                _log.info("making a snapshot with %d vCPUs and %d MiB", hardware.vcpus, hardware.ram_mb)
                async with self._starting(MicroVM(self._jailer.new_jail(_TEMPLATE)), failing) as machine:
                    code = machine.jail.root.parent / CODE_DRIVE
                    code.parent.mkdir(parents=True)
                    code.write_bytes(self._code_drive(hardware, spec.image))
                    code.chmod(0o444)
                    files = {name: image.folder / name for name in store.FILES} | {CODE_DRIVE: code}
                    # It serves every set of sources and every tenant, so it never sees any data.
                    files |= with_filler([], code) if hardware.has_spare_drives else {}
                    machine.jail.populate(files, _TEMPLATE)
                    await machine.launch(self._jailer, cpus=None, ram_bytes=None)
                    await machine.boot(hardware)
                    await _wake_new(machine, dataclasses.replace(spec, data=()), _TEMPLATE)
                    await machine.save()
                    await asyncio.to_thread(self._keep_snapshot, key, machine.jail.root)
                await machine.kill()
        return made

    def _keep_snapshot(self, key: str, jail_root: Path) -> None:
        # Most of the memory was never used. A file system that has no holes keeps the zeros.
        subprocess.run(["fallocate", "--dig-holes", jail_root / snapshots.MEMORY], capture_output=True, check=False)
        self._snapshots.add(key, jail_root)

    @contextlib.asynccontextmanager
    async def _restoring(
        self, files: dict[str, Path], spec: MachineSpec, hostname: str, failing: str
    ) -> AsyncIterator[MicroVM]:
        """A machine that has loaded the snapshot."""
        ram_bytes = 0
        # If it is gone, furnishing the jail fails and says so.
        with contextlib.suppress(FileNotFoundError):
            ram_bytes = files[snapshots.MEMORY].stat().st_size
        spare = None if spec.cpus else self._spare.take(ram_bytes)
        async with self._starting(spare or MicroVM(self._jailer.new_jail(hostname)), failing) as machine:
            machine.jail.populate(files, hostname)
            if not spare:
                await machine.launch(self._jailer, spec.cpus, ram_bytes)
            await machine.restore()
            yield machine
        if not spec.cpus:
            self._spare.renew(ram_bytes)

    @contextlib.asynccontextmanager
    async def _starting(self, machine: MicroVM, failing: str) -> AsyncIterator[MicroVM]:
        """It is killed if the block fails."""
        try:
            yield machine
        except BaseException as error:
            try:
                output = await machine.jail.error_output(is_ending=isinstance(error, FirecrackerError))
            finally:
                await machine.kill()
            if isinstance(error, FirecrackerError | OSError | SetupError | WireError | SandboxFailed):
                is_broken = isinstance(error, FirecrackerError | FileNotFoundError | TimeoutError)
                kind = _Broken if is_broken and not isinstance(error, JailError) else SandboxFailed
                raise kind(f"{failing}: {str(error) or 'it did not answer in time'}\n{output}".strip()) from None
            raise


async def _wake_new(machine: MicroVM, spec: MachineSpec, hostname: str) -> None:
    if not await machine.wake(spec, hostname):
        raise SandboxFailed("the microVM's kernel did not start")
