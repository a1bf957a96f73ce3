"""Snapshots that are loaded into a blank instance: pickled variables with the files, or the files alone."""

import contextlib
from collections.abc import AsyncIterator, Coroutine, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from firecell._errors import RequestTooLarge, SandboxFailed, SnapshotUnusable
from firecell._kernels.instance import Instance
from firecell._kernels.kernel import STATE_LOST, Kernel
from firecell._kernels.launcher import Launcher
from firecell._models import losses
from firecell._models.machines import MachineSpec
from firecell._models.stored import EVERY_VARIABLE, StoredContext
from firecell._snapshots import pending, scratch, transfer
from firecell._snapshots.manifest import Manifest
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.strategy import Purpose, RestoreRequest, SaveRequest, translating_disk_errors
from firecell._snapshots.transfer import TransferReport
from firecell._util.data_dir import data_dir

_CONTEXTS_FOLDER = "contexts"
# A save or a trial names all that it finds, so another is seldom needed after the second.
_MAX_ROUNDS = 6


@dataclass
class _Findings:
    """What cannot be carried: the reason for each name that must be left out, and a phrase for each other thing."""

    refused: dict[str, str] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)

    def add(self, kernel: Kernel, report: TransferReport) -> None:
        self.refused |= {_prefix(kernel) + name: reason for name, reason in report.refused.items()}
        where = "" if kernel.is_main else f", in the context `{kernel.origin.id}`"
        self.others = losses.merged(self.others, (phrase + where for phrase in report.losses))

    def skipped_in(self, kernel: Kernel) -> list[str]:
        return [name.removeprefix(_prefix(kernel)) for name in self.refused if name.startswith(_prefix(kernel))]

    def variables(self) -> list[str]:
        return sorted(filter(losses.is_variable, self.refused))

    def phrases(self) -> list[str]:
        return losses.described(self.refused, self.others)


class _KernelFailed(SandboxFailed):
    """A kernel's variables could not be saved or loaded at all."""

    def __init__(self, kernel: Kernel, cause: object) -> None:
        super().__init__(str(cause))
        self.name = _prefix(kernel) + EVERY_VARIABLE
        self.reason = str(cause).removeprefix("a snapshot was not completed.").replace(STATE_LOST, "").strip(" .")
        self.of_load = f"they do not load again: {self.reason}"


class _Refused(Exception):
    def __init__(self, found: _Findings) -> None:
        self.found = found


class CarriedStrategy:
    """A save succeeds whatever the variables are. It leaves out what it must, at worst all of them, and names that."""

    kind = "carried"
    keeps_processes = False

    def __init__(self, launcher: Launcher, chosen_data_dir: Path | None) -> None:
        self._launcher = launcher
        self._data_dir = chosen_data_dir

    async def save(self, request: SaveRequest) -> Snapshot:
        instance, found = request.instance, _Findings()
        await instance.main.ensure_started()
        found.others = losses.merged(await instance.main.relay.list_running())
        _pin_image(self._data_dir, instance.spec, request.folder)
        try:
            snapshot = await self._save_what_loads(request, found)
        except _KernelFailed as failure:
            instance.check_not_ended()
            await scratch.remove(request.folder)
            request.folder.mkdir(mode=pending.MODE)
            snapshot = await FilesStrategy(self._launcher, self._data_dir).save(request)
            found.refused = {EVERY_VARIABLE: failure.reason}
        snapshot.lost, snapshot.losses = found.variables(), found.phrases()
        return snapshot

    async def restore(self, snapshot: Snapshot, manifest: Manifest, request: RestoreRequest) -> Instance:
        try:
            return await self._load(snapshot.folder, manifest, request)
        except _KernelFailed as failure:
            if request.is_copy and not (snapshot.is_sealed or request.accept_loss):
                raise losses.refusal([losses.phrase_for(failure.name, failure.of_load)]) from None
            raise SandboxFailed(str(failure)) from None
        except _Refused as refusal:
            if request.is_copy:
                raise losses.refusal(losses.merged(snapshot.losses, refusal.found.phrases())) from None
            # It loaded when it was taken, and nobody can delete the variable now.
            name, reason = next(iter(refusal.found.refused.items()))
            remedy = "Have the sandbox's packages changed since? Its files can still be exported."
            raise SnapshotUnusable(f"the snapshot's variable `{name}` is refused: {reason}. {remedy}") from None

    async def _save_what_loads(self, request: SaveRequest, found: _Findings) -> Snapshot:
        instance, folder = request.instance, request.folder
        for _ in range(_MAX_ROUNDS):
            contexts, are_plain = await _save_other_contexts(request, found)
            report = await _save_kernel(instance.main, folder, found)
            backend = self._launcher.backend.name
            manifest = Manifest(kind="carried", backend=backend, python=report.python, contexts=contexts)
            # Some objects pickle and then do not load, which must come out while the sandbox still has them.
            needs_trial = request.purpose is not Purpose.FORK or request.accept_loss or found.refused or found.others
            if not needs_trial or (report.is_plain and are_plain):
                return Snapshot(folder, manifest)
            if not (refused := await self._try_loading(folder, manifest, instance)):
                return Snapshot(folder, manifest)
            found.refused |= refused
        raise _KernelFailed(instance.main, "too many of them do not load again")

    async def _try_loading(self, folder: Path, manifest: Manifest, source: Instance) -> dict[str, str]:
        """Return the reason for each name that does not load."""
        request = RestoreRequest(source.spec, "trial", is_copy=True)
        try:
            trial = await source.unless_ended(self._load(folder, manifest, request))
        except _Refused as refusal:
            return refusal.found.refused
        except _KernelFailed as failure:
            if failure.name == EVERY_VARIABLE:
                raise _KernelFailed(source.main, failure.of_load) from None
            return {failure.name: failure.of_load}
        await trial.close()
        return {}

    async def _load(self, folder: Path, manifest: Manifest, request: RestoreRequest) -> Instance:
        """Load it. If a copy's variable is refused, do so again in the slow way, which goes on to the others."""
        try:
            return await self._load_once(folder, manifest, request, is_lenient=False)
        except _Refused as refusal:
            if not (request.is_copy and refusal.found.refused):
                raise
        return await self._load_once(folder, manifest, request._replace(blank=None), is_lenient=True)

    async def _load_once(self, folder: Path, manifest: Manifest, request: RestoreRequest, is_lenient: bool) -> Instance:
        found = _Findings()

        async def load(kernel: Kernel, source: Path, has_files: bool) -> TransferReport:
            loading = transfer.load(kernel, source, manifest.python, request.is_copy, has_files, is_lenient)
            found.add(kernel, report := await _transferring(kernel, loading))
            if report.is_cut_short:
                raise _Refused(found)
            return report

        async with _blank_instance(self._launcher, request) as instance:
            if (await load(main := instance.main, folder, has_files=True)).wants_new_kernel:
                await main.kill()
                await main.ensure_started()
                await load(main, folder, has_files=False)
            for context in manifest.contexts:
                kernel = instance.add_kernel(replace(context, is_up=False))
                if context.has_state:
                    await kernel.ensure_started()
                    kernel.check_started("the context has no kernel")
                    kernel.has_state = True
                    await load(kernel, folder / _CONTEXTS_FOLDER / context.id, has_files=False)
            if (found.refused or found.others) and request.is_copy and not request.accept_loss:
                raise _Refused(found)
            instance.lost, instance.losses = found.variables(), found.phrases()
        return instance


class FilesStrategy:
    """It saves the writable folders and no variables, on any backend."""

    kind = "files"
    keeps_processes = False

    def __init__(self, launcher: Launcher, chosen_data_dir: Path | None) -> None:
        self._launcher = launcher
        self._data_dir = chosen_data_dir

    async def save(self, request: SaveRequest) -> Snapshot:
        instance, folder = request.instance, request.folder
        saving = transfer.save_files(instance, folder, request.skips_unreadable, request.check_room)
        has_all_folders = await instance.unless_ended(saving)
        if not (has_all_folders or request.skips_unreadable):
            # An agent in an older snapshot sends the folders outside the home only behind the variables.
            await instance.main.ensure_started()
            await _save_kernel(instance.main, folder, _Findings())
            (folder / transfer.VARIABLES).unlink()
        return Snapshot(folder, self.describe(folder, instance.spec, request.contexts.stored()))

    async def restore(self, snapshot: Snapshot, manifest: Manifest, request: RestoreRequest) -> Instance:
        async with _blank_instance(self._launcher, request) as instance:
            await instance.main.while_alive(transfer.load_files(instance.main, snapshot.folder))
            # Its first use starts another, as after a restart: with the sandbox's `env`, and over these files.
            await instance.main.kill()
            for context in manifest.contexts:
                instance.add_kernel(context)
        instance.losses = [losses.ROOTS_CHANGES] if request.spec.root else []
        return instance

    def describe(self, folder: Path, spec: MachineSpec, contexts: Iterable[StoredContext]) -> Manifest:
        """Complete a folder that has the archives. A context that had variables wakes with news of their loss."""
        _pin_image(self._data_dir, spec, folder)
        emptied = [replace(one, is_up=False, has_state=False, deaths=one.deaths + one.has_state) for one in contexts]
        return Manifest(kind="files", backend=self._launcher.backend.name, contexts=emptied)


@contextlib.asynccontextmanager
async def _blank_instance(launcher: Launcher, request: RestoreRequest) -> AsyncIterator[Instance]:
    instance = request.blank or await launcher.start(request.spec, request.hostname)
    async with instance.closing_on_error():
        with translating_disk_errors():
            yield instance
        # The files that it starts with are no cell's doing.
        await instance.main.relay.list_changes()


async def _save_other_contexts(request: SaveRequest, found: _Findings) -> tuple[list[StoredContext], bool]:
    """Save the variables of each context but the main one. Also return whether all are sure to load."""
    saved, are_plain = [], True
    max_bytes = transfer.max_stream_bytes(request.instance.spec.memory_mb)
    for context in request.contexts.stored():
        kernel, own = request.instance.kernels[context.id], request.folder / _CONTEXTS_FOLDER / context.id
        everything = _prefix(kernel) + EVERY_VARIABLE
        if context.has_state and context.language != "python":
            found.refused[everything] = f"those of {context.language} cannot be saved"
        elif context.has_state and everything not in found.refused:
            own.mkdir(parents=True, exist_ok=True)
            try:
                are_plain &= (await _save_kernel(kernel, own, found)).is_plain
                # They share the sandbox's memory, and so the bound on what they send.
                if sum(file.stat().st_size for file in own.parent.glob("*/*")) > max_bytes:
                    raise _KernelFailed(kernel, "they take far more room than the sandbox has memory")
            except _KernelFailed as failure:
                found.refused[everything] = failure.reason
        if everything in found.refused:
            await scratch.remove(own)
            context = replace(context, has_state=False, deaths=context.deaths + 1)
        # An empty kernel is started when it is next needed.
        saved.append(replace(context, is_up=context.has_state))
    return saved, are_plain


async def _save_kernel(kernel: Kernel, folder: Path, found: _Findings) -> TransferReport:
    """Save all of a kernel's variables that can be saved, and with the main one's the files."""
    for _ in range(_MAX_ROUNDS):
        saving = transfer.save(kernel, folder, found.skipped_in(kernel), has_files=kernel.is_main)
        found.add(kernel, report := await _transferring(kernel, saving))
        if not report.refused:
            return report
    raise _KernelFailed(kernel, "too many of them cannot be saved")


async def _transferring(kernel: Kernel, work: Coroutine[Any, Any, TransferReport]) -> TransferReport:
    try:
        return await kernel.while_alive(work)
    except (SandboxFailed, RequestTooLarge) as error:
        raise _KernelFailed(kernel, error) from None


def _prefix(kernel: Kernel) -> str:
    return "" if kernel.is_main else f"{kernel.origin.id}:"


def _pin_image(chosen_data_dir: Path | None, spec: MachineSpec, folder: Path) -> None:
    """Keep the image's build through a rebuild, since the blank instance will need it."""
    if spec.image:
        from firecell._images import collection, store

        collection.pin_for_snapshot(store.ImageStore(data_dir(chosen_data_dir)), spec.image.id, folder)
