"""One Firecracker process, jailed and listening before it is needed. It has no guest, no memory and no files."""

import asyncio
import contextlib

from firecell._backends.firecracker.jailer import Jailer
from firecell._backends.firecracker.vm import FirecrackerError, MicroVM
from firecell._backends.supervision.packets import SetupError


class Spare:
    """A spare Firecracker for machines of one size without a CPU quota. The jailer fixes both as it starts."""

    def __init__(self, jailer: Jailer) -> None:
        self._jailer = jailer
        self._ready: tuple[MicroVM, int] | None = None
        self._starting: asyncio.Task[None] | None = None
        self._is_closed = False

    def take(self, ram_bytes: int) -> MicroVM | None:
        if not self._suits(ram_bytes):
            return None
        assert self._ready
        (machine, _), self._ready = self._ready, None
        return machine

    def renew(self, ram_bytes: int) -> None:
        """Start a spare in the background, for the size of the last machine, which the next is likely to have."""
        if not (self._is_closed or self._suits(ram_bytes)) and (self._starting is None or self._starting.done()):
            self._starting = asyncio.create_task(self._start(ram_bytes))

    async def close(self) -> None:
        self._is_closed = True
        if self._starting:
            await asyncio.wait([self._starting])
        await self._drop()

    def _suits(self, ram_bytes: int) -> bool:
        return self._ready is not None and self._ready[1] == ram_bytes and self._ready[0].jail.alive

    async def _start(self, ram_bytes: int) -> None:
        await self._drop()
        # The next machine will meet the same failure, and have somebody to tell.
        with contextlib.suppress(FirecrackerError, OSError, SetupError):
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
