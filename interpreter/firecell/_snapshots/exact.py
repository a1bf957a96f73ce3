"""Exact snapshots: the backend saves the whole machine, with its memory, processes and threads."""

from firecell._backends.base import ExactBackend, Machine
from firecell._errors import SandboxFailed, SnapshotUnusable
from firecell._kernels.instance import Instance
from firecell._kernels.launcher import Launcher
from firecell._snapshots import transfer
from firecell._snapshots.manifest import MACHINE_FOLDER, Manifest
from firecell._snapshots.snapshot import Snapshot
from firecell._snapshots.strategy import Purpose, RestoreRequest, SaveRequest


class ExactStrategy:
    kind = "exact"
    keeps_processes = True

    def __init__(self, backend: ExactBackend, launcher: Launcher) -> None:
        self._backend = backend
        self._launcher = launcher

    async def save(self, request: SaveRequest) -> Snapshot:
        instance, folder = request.instance, request.folder
        await instance.main.ensure_started()
        if request.purpose is Purpose.KEEP:
            # So that the files can be exported without a machine.
            await instance.unless_ended(transfer.save_home(instance, folder, request.check_room))
        (folder / MACHINE_FOLDER).mkdir()
        for kernel in list(instance.kernels.values()):
            # Once this is answered, the agent has all that was sent to it.
            await kernel.relay.await_kernel()
        manifest = Manifest(kind="exact", backend=self._backend.name, contexts=request.contexts.stored())
        async with instance.frozen():
            await self._backend.save(instance.machine, folder / MACHINE_FOLDER)
        return Snapshot(folder, manifest)

    async def restore(self, snapshot: Snapshot, manifest: Manifest, request: RestoreRequest) -> Instance:
        async def start() -> Machine:
            try:
                folder = snapshot.folder / MACHINE_FOLDER
                return await self._backend.restore(folder, request.spec, request.hostname, request.is_copy)
            except SandboxFailed as error:
                raise SnapshotUnusable(str(error)) from None

        async with self._launcher.launching(start, request.spec, manifest.contexts) as instance:
            for kernel in instance.kernels.values():
                # It may have ended just before the snapshot, and the relay's new epoch has dropped that news.
                if kernel.origin.is_up:
                    await kernel.relay.start_kernel()
            # The files that it starts with are no cell's doing.
            await instance.main.relay.list_changes()
        return instance
