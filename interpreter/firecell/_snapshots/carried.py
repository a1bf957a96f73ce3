"""Snapshots that are loaded into a blank instance: pickled variables with the files, or the files alone.

A variable of any context but the main one is named `CONTEXT:variable`, and `CONTEXT:*` stands for all of them.
"""

import contextlib
from collections.abc import AsyncIterator, Collection, Iterable
from pathlib import Path

from msgspec.structs import replace

from firecell._errors import RequestTooLarge, SnapshotUnusable, VariablesNotCarried
from firecell._kernels.instance import Instance
from firecell._kernels.launcher import Launcher
from firecell._models.machines import MachineSpec
from firecell._models.stored import StoredContext
from firecell._snapshots import scratch, transfer
from firecell._snapshots.manifest import Manifest
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.strategy import Purpose, RestoreRequest, SaveRequest, translating_disk_errors
from firecell._snapshots.transfer import TransferReport
from firecell._util.data_dir import data_dir

_CONTEXTS_FOLDER = "contexts"
# Each trial finds one variable that does not load.
_MAX_ATTEMPTS = 20
_NAMED_VARIABLES = 20

# The reason for each variable that cannot be saved or loaded, by its name.
_Refusals = dict[str, str]


class _Refused(Exception):
    def __init__(self, variables: _Refusals) -> None:
        self.variables = variables


class CarriedStrategy:
    kind = "carried"
    keeps_processes = False

    def __init__(self, launcher: Launcher, chosen_data_dir: Path | None) -> None:
        self._launcher = launcher
        self._data_dir = chosen_data_dir

    async def save(self, request: SaveRequest) -> Snapshot:
        instance, folder, main = request.instance, request.folder, request.instance.main
        await main.ensure_started()
        _pin_image(self._data_dir, instance.spec, folder)
        lost: list[str] = []
        for _ in range(_MAX_ATTEMPTS):
            contexts, others = await _save_other_contexts(request, lost)
            report = await main.while_alive(transfer.save(main, folder, lost))
            backend = self._launcher.backend.name
            manifest = Manifest(kind="carried", backend=backend, python=report.python, contexts=contexts)
            snapshot, refused = Snapshot(folder, manifest, lost), report.refused | others.refused
            # Some objects pickle and then do not load, which must come out while the sandbox still has them.
            needs_trial = request.accept_loss or request.purpose is not Purpose.FORK
            if needs_trial and not refused and not (report.is_plain and others.is_plain):
                refused = await self._try_loading(snapshot, manifest, instance)
            if not refused:
                return snapshot
            if not request.accept_loss:
                break
            lost = sorted({*lost, *refused})
        raise _not_carried(refused)

    async def restore(self, snapshot: Snapshot, manifest: Manifest, request: RestoreRequest) -> Instance:
        try:
            return await self._load(snapshot.folder, manifest, request)
        except _Refused as refused:
            if not snapshot.is_sealed:
                raise _not_carried(refused.variables) from None
            # It loaded when it was taken, and nobody can delete the variable now.
            name, reason = next(iter(refused.variables.items()))
            remedy = "Have the sandbox's packages changed since? Its files can still be exported."
            raise SnapshotUnusable(f"the snapshot's variable `{name}` is refused: {reason}. {remedy}") from None

    async def _try_loading(self, snapshot: Snapshot, manifest: Manifest, source: Instance) -> _Refusals:
        request = RestoreRequest(source.spec, "trial", is_copy=True)
        try:
            trial = await source.unless_ended(self._load(snapshot.folder, manifest, request))
        except _Refused as refused:
            return refused.variables
        await trial.close()
        return {}

    async def _load(self, folder: Path, manifest: Manifest, request: RestoreRequest) -> Instance:
        async with _blank_instance(self._launcher, request) as instance:
            main, python, is_copy = instance.main, manifest.python, request.is_copy
            report = await main.while_alive(transfer.load(main, folder, python, is_copy))
            if report.wants_new_kernel:
                await main.kill()
                await main.ensure_started()
                report = await main.while_alive(transfer.load(main, folder, python, is_copy, has_files=False))
            if report.refused:
                raise _Refused(report.refused)
            for context in manifest.contexts:
                kernel = instance.add_kernel(replace(context, is_up=False))
                if context.has_state:
                    await kernel.ensure_started()
                    kernel.check_started("the context has no kernel")
                    kernel.has_state = True
                    own = folder / _CONTEXTS_FOLDER / context.id
                    report = await kernel.while_alive(transfer.load(kernel, own, python, is_copy, has_files=False))
                    if report.refused:
                        raise _Refused(_prefixed(context, report))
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
        has_all_folders = await instance.unless_ended(transfer.save_files(instance, folder, request.skips_unreadable))
        if not (has_all_folders or request.skips_unreadable):
            # An agent in an older snapshot sends the folders outside the home only behind the variables.
            carried = CarriedStrategy(self._launcher, self._data_dir)
            await carried.save(request._replace(purpose=Purpose.FORK, accept_loss=True))
            (folder / transfer.VARIABLES).unlink()
            await scratch.remove(folder / _CONTEXTS_FOLDER)
        return Snapshot(folder, self.describe(folder, instance.spec, request.contexts.stored()))

    async def restore(self, snapshot: Snapshot, manifest: Manifest, request: RestoreRequest) -> Instance:
        async with _blank_instance(self._launcher, request) as instance:
            await instance.main.while_alive(transfer.load_files(instance.main, snapshot.folder))
            # Its first use starts another, as after a restart: with the sandbox's `env`, and over these files.
            await instance.main.kill()
            for context in manifest.contexts:
                instance.add_kernel(context)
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


async def _save_other_contexts(
    request: SaveRequest, lost: Collection[str]
) -> tuple[list[StoredContext], TransferReport]:
    """Save the variables of each context but the main one. The report covers them all."""
    saved, whole = [], TransferReport(is_plain=True)
    max_bytes = transfer.max_stream_bytes(request.instance.spec.memory_mb)
    for context in request.contexts.stored():
        kernel, prefix = request.instance.kernels[context.id], f"{context.id}:"
        if context.has_state and f"{prefix}*" in lost:
            context = replace(context, has_state=False, deaths=context.deaths + 1)
        elif context.has_state and context.language != "python":
            whole.refused[f"{prefix}*"] = f"all that a {context.language} context holds; restarting it empties it"
        elif context.has_state:
            (own := request.folder / _CONTEXTS_FOLDER / context.id).mkdir(parents=True, exist_ok=True)
            skip = [name.removeprefix(prefix) for name in lost if name.startswith(prefix)]
            report = await kernel.while_alive(transfer.save(kernel, own, skip, has_files=False))
            # They share the sandbox's memory, and so the bound on what they send.
            if sum(file.stat().st_size for file in own.parent.glob("*/*")) > max_bytes:
                raise RequestTooLarge("the contexts' variables take far more room than the sandbox has memory")
            whole.refused |= _prefixed(context, report)
            whole.is_plain &= report.is_plain
        # An empty kernel is started when it is next needed.
        saved.append(replace(context, is_up=context.has_state))
    return saved, whole


def _prefixed(context: StoredContext, report: TransferReport) -> _Refusals:
    return {f"{context.id}:{name}": reason for name, reason in report.refused.items()}


def _pin_image(chosen_data_dir: Path | None, spec: MachineSpec, folder: Path) -> None:
    """Keep the image's build through a rebuild, since the blank instance will need it."""
    if spec.image:
        from firecell._images import collection, store

        collection.pin_for_snapshot(store.ImageStore(data_dir(chosen_data_dir)), spec.image.id, folder)


def _not_carried(refused: _Refusals) -> VariablesNotCarried:
    named = [f"`{name}` ({reason})" for name, reason in list(refused.items())[:_NAMED_VARIABLES]]
    more = f" and {len(refused) - len(named):,} more" if len(refused) > len(named) else ""
    remedy = "Nothing was changed. Delete what is named, or set `accept_loss` to go on without it."
    return VariablesNotCarried(f"this backend cannot carry {', '.join(named)}{more}. {remedy}")
