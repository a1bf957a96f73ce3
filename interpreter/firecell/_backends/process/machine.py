"""One sandbox of the process backend, from the request to the template until nothing is left of it."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

from firecell._agent.streams import connect
from firecell._backends.base import Meter
from firecell._backends.cgroups import Cgroup, group_at
from firecell._backends.freezer import Freezer
from firecell._backends.guest import unprivileged_uid
from firecell._backends.host import pick_cores
from firecell._backends.process.meter import CgroupMeter
from firecell._backends.process.mounts import SnapshotMounts, make_read_only_mount
from firecell._backends.process.polling import PollingMeter
from firecell._backends.process.template import Template
from firecell._backends.procfs import ProcFs
from firecell._backends.supervision.handover import Handover, ShimConnection
from firecell._backends.supervision.packets import receive_outcome, require_descriptors
from firecell._backends.supervision.pidfds import stop_process
from firecell._models.machines import MachineSpec
from firecell._util.threads import run_in_thread
from firecell_guest._wire import file_store

_FORK_S = 60.0


class ProcessMachine:
    meter: Meter
    freezer: Freezer

    def __init__(self, shim: ShimConnection, relative_path: str, mounts: SnapshotMounts) -> None:
        self._shim = shim
        self._mounts = mounts
        self._relative_path = relative_path
        self._file_store = shim.run_dir / (relative_path + file_store.SUFFIX)
        self._agent: int | None = None
        self._views: list[int] = []
        self._release = contextlib.ExitStack()
        self._cgroup: Cgroup | None = None

    async def start(self, template: Template, spec: MachineSpec, hostname: str) -> None:
        template.machines += 1
        self._release.callback(lambda: setattr(template, "machines", template.machines - 1))
        group = self._cgroup = template.cgroups and template.cgroups.child(Path(self._relative_path).name)
        if group:
            group.limit(spec)
        request: dict[str, object] = {
            "hostname": hostname,
            # An image's template has left root already.
            "host_uid": unprivileged_uid() if os.geteuid() == 0 and not template.image else None,
            "cores": pick_cores(spec.cpus) if spec.cpus else None,
            "disk_mb": spec.disk_mb,
            "processes": spec.processes,
            "open_files": spec.open_files,
            "binds": template.binds,
            "has_data": bool(spec.data),
        }
        with self._listen() as listener, contextlib.ExitStack() as opened:
            descriptors = [listener.fileno()]
            for path in group.join_files() if group else []:
                descriptors.append(opened.enter_context(path.open("wb")).fileno())
            if spec.data:
                descriptors.append(await make_read_only_mount(spec.data_folders(template.data_dir), template.run_dir))
                opened.callback(os.close, descriptors[-1])
            reply = template.supervisor.request(request, descriptors)
        with reply:
            async with asyncio.timeout(_FORK_S):
                handles = await receive_outcome(reply)
        self._hold(handles, spec)

    def reattach(self, handover: Handover, spec: MachineSpec) -> None:
        if paths := handover.notes["cgroup"]:
            self._cgroup = group_at(paths)
        self._hold(handover.handles, spec)
        self._locate_socket()

    def handover(self) -> Handover:
        assert self._agent is not None
        paths = self._cgroup and self._cgroup.path_names()
        return Handover(self._shim, self._relative_path, [self._agent, *self._views], {"cgroup": paths})

    async def dial(self) -> socket.socket:
        if self._agent is None:
            raise ConnectionRefusedError("the machine was killed")
        return connect(self._agent_address)

    async def open_for_guest(self, path: Path) -> int | None:
        return await self._mounts.open(path, self._shim.run_dir)

    async def free_bytes(self) -> int:
        assert isinstance(self.meter, CgroupMeter | PollingMeter)
        return await self.meter.free_bytes()

    def open_file_store(self) -> int:
        if self._agent is None:
            raise ConnectionRefusedError("the machine was killed")
        return os.open(self._file_store, os.O_RDWR | os.O_CREAT, 0o600)

    async def kill(self) -> None:
        agent, self._agent = self._agent, None
        # First, so that the dying agent and not this thread has the long job of freeing the storage.
        self._release.close()
        if agent is not None:
            await stop_process([agent])
        if self._cgroup:
            self._cgroup.remove()
        if self._file_store.exists():
            await run_in_thread(lambda: self._file_store.unlink(missing_ok=True))

    def _hold(self, handles: list[int], spec: MachineSpec) -> None:
        self._agent, self._views = next(iter(handles), None), handles[1:]
        for view in self._views:
            self._release.callback(os.close, view)
        require_descriptors(handles, 3)
        self.freezer = Freezer(ProcFs(self._views[0]))
        self._release.callback(self.freezer.close)
        if self._cgroup:
            self.meter = CgroupMeter(self._cgroup, self._release)
        else:
            self.meter = poller = PollingMeter(self._views[0], self._views[1], spec.memory_mb * 2**20)
            self._release.callback(poller.close)

    def _locate_socket(self) -> None:
        path = self._shim.run_dir / self._relative_path
        path.parent.mkdir(exist_ok=True)
        # By way of a descriptor, the address fits a socket's 107 bytes and tells the guest nothing of the host.
        folder = os.open(path.parent, os.O_PATH)
        self._release.callback(os.close, folder)
        self._release.callback(path.unlink, missing_ok=True)
        self._agent_address = f"/proc/self/fd/{folder}/{path.name}"

    def _listen(self) -> socket.socket:
        self._locate_socket()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._agent_address)
        listener.listen()
        return listener
