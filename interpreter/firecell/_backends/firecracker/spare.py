"""One Firecracker process, jailed and listening before it is needed. It has no guest, no memory and no files."""

import contextlib

from firecell._backends.firecracker.jailer import Jailer
from firecell._backends.firecracker.vm import MicroVM
from firecell._backends.jail import MonitorError
from firecell._backends.supervision.packets import SetupError
from firecell._util.tasks import TaskScope


class Spare:
    """A spare Firecracker for machines of one size without a CPU quota. The jailer fixes both as it starts."""

    def __init__(self, jailer: Jailer) -> None:
        self._jailer = jailer
        self._ready: tuple[MicroVM, int] | None = None
        self._starting = TaskScope("starting a spare Firecracker")
        self._is_closed = False

    def take(self, ram_bytes: int) -> MicroVM | None:
        if not self._suits(ram_bytes):
            return None
        assert self._ready
        (machine, _), self._ready = self._ready, None
        return machine

    def renew(self, ram_bytes: int) -> None:
        """Start a spare in the background, for the size of the last machine, which the next is likely to have."""
        if not (self._is_closed or self._suits(ram_bytes)) and all(task.done() for task in self._starting):
            self._starting.spawn(self._start(ram_bytes))

    async def close(self) -> None:
        self._is_closed = True
        # A start is not cancelled: until its pidfd has come, the process could not be killed.
        await self._starting.join()
        await self._drop()

    def _suits(self, ram_bytes: int) -> bool:
        return self._ready is not None and self._ready[1] == ram_bytes and self._ready[0].jail.alive

    async def _start(self, ram_bytes: int) -> None:
        await self._drop()
        # The next machine will meet the same failure, and have somebody to tell.
        with contextlib.suppress(MonitorError, OSError, SetupError):
            machine = MicroVM(self._jailer.new_jail("spare"))
            try:
                await machine.launch(self._jailer, None, ram_bytes)
            except BaseException:
                await machine.kill()
                raise
            self._ready = machine, ram_bytes

    async def _drop(self) -> None:
        ready, self._ready = self._ready, None
        if ready:
            await ready[0].kill()
