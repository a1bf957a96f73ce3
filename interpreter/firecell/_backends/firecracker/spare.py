"""One Firecracker process, jailed and listening before it is needed. It has no guest, no memory and no files."""

import contextlib

from firecell._backends.firecracker.jailer import Jailer
from firecell._backends.firecracker.release import Release
from firecell._backends.firecracker.vm import MicroVM
from firecell._backends.jail import MonitorError
from firecell._backends.supervision.packets import SetupError
from firecell._util.tasks import TaskScope


class Spare:
    """A spare Firecracker, already in a cgroup of its own. It gets its limits from the machine that takes it."""

    def __init__(self, jailer: Jailer, release: Release) -> None:
        self._jailer = jailer
        self._release = release
        self._ready: MicroVM | None = None
        self._starting = TaskScope("starting a spare Firecracker")
        self._is_closed = False

    def take(self, release: Release) -> MicroVM | None:
        if release != self._release or not self._is_ready:
            return None
        machine, self._ready = self._ready, None
        return machine

    def renew(self) -> None:
        """Start a spare in the background, unless there is one."""
        if not (self._is_closed or self._is_ready) and all(task.done() for task in self._starting):
            self._starting.spawn(self._start())

    async def close(self) -> None:
        self._is_closed = True
        # A start is not cancelled: until its pidfd has come, the process could not be killed.
        await self._starting.join()
        await self._drop()

    @property
    def _is_ready(self) -> bool:
        return self._ready is not None and self._ready.jail.alive

    async def _start(self) -> None:
        await self._drop()
        # The next machine will meet the same failure, and have somebody to tell.
        with contextlib.suppress(MonitorError, OSError, SetupError):
            machine = MicroVM(self._jailer.new_jail("spare"))
            try:
                await machine.launch(self._jailer, self._release)
                await machine.jail.enter_cgroup()
            except BaseException:
                await machine.kill()
                raise
            self._ready = machine

    async def _drop(self) -> None:
        ready, self._ready = self._ready, None
        if ready:
            await ready.kill()
