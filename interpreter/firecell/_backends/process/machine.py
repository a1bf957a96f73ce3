"""One sandbox of the process backend, from the request to the template until nothing is left of it."""

import asyncio
import contextlib
import errno
import math
import os
import random
import socket

from firecell._backends.base import Meter, Shape
from firecell._backends.door import connect
from firecell._backends.guest import unprivileged_uid
from firecell._backends.packets import readable, receive_outcome
from firecell._backends.pidfds import kill_process
from firecell._backends.process.cgroups import Cgroup, CgroupMeter
from firecell._backends.process.polling import PollingMeter
from firecell._backends.process.template import Template

_FORK_S = 60.0


class ProcessMachine:
    meter: Meter

    def __init__(self, template: Template, name: str) -> None:
        self._template = template
        self._name = name
        self._agent: int | None = None
        self._release = contextlib.ExitStack()
        self._cgroup: Cgroup | None = None

    async def start(self, shape: Shape) -> None:
        template = self._template
        group = self._cgroup = template.cgroups and template.cgroups.child(self._name)
        if group:
            group.limit(shape)
        request: dict[str, object] = {
            "hostname": self._name,
            "host_uid": unprivileged_uid() if os.geteuid() == 0 else None,
            "cores": _some_cores(shape.cpus) if shape.cpus and not group else None,
            "disk_mb": shape.disk_mb,
            "processes": shape.processes,
            "binds": list(template.binds),
        }
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs, self._listen() as door, contextlib.ExitStack() as opened:
                entrances = [
                    opened.enter_context(path.open("wb")).fileno() for path in (group.entrances() if group else [])
                ]
                template.warden.request(request, [theirs.fileno(), door.fileno(), *entrances])
            async with asyncio.timeout(_FORK_S):
                handles = await receive_outcome(ours)
        # Linux drops the descriptors that this process has no room for.
        self._agent, views = next(iter(handles), None), handles[1:]
        for view in views:
            self._release.callback(os.close, view)
        if len(views) < 2:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if group:
            self.meter = CgroupMeter(group, self._release)
        else:
            self.meter = poller = PollingMeter(views[0], views[1], shape.memory_mb * 2**20)
            self._release.callback(poller.close)

    async def dial(self) -> socket.socket:
        if self._agent is None:
            raise ConnectionRefusedError("the machine was killed")
        return connect(self._door_address)

    async def kill(self) -> None:
        agent, self._agent = self._agent, None
        # First, so that the dying agent and not this thread has the long job of freeing the storage.
        self._release.close()
        if agent is not None:
            with contextlib.suppress(ProcessLookupError):
                kill_process(agent)
            await readable(agent)
            os.close(agent)
        if self._cgroup:
            self._cgroup.remove()

    def _listen(self) -> socket.socket:
        # By way of a descriptor, the address fits a socket's 107 bytes and tells the guest nothing of the host.
        folder = os.open(self._template.run_dir, os.O_PATH)
        self._release.callback(os.close, folder)
        self._door_address = f"/proc/self/fd/{folder}/{self._name}"
        door = socket.socket(socket.AF_UNIX)
        door.bind(self._door_address)
        self._release.callback((self._template.run_dir / self._name).unlink, missing_ok=True)
        door.listen()
        return door


def _some_cores(cpus: float) -> list[int]:
    cores = sorted(os.sched_getaffinity(0))
    return random.SystemRandom().sample(cores, min(len(cores), math.ceil(cpus)))
