"""Samples of a sandbox's use of CPU, memory and disk. One is taken only when somebody asks."""

import asyncio
import datetime
from collections import deque
from typing import Annotated

from msgspec import Meta, Struct

from firecell._agent.streams import decode, open_stream
from firecell._errors import SandboxFailed
from firecell._kernels.kernel import Kernel
from firecell._models.sandboxes import UsageSample
from firecell._sandbox.stored_state import Lifetime
from firecell_guest._wire import WireError

MAX_SAMPLES = 720
_FRESH = datetime.timedelta(seconds=1)

_Bytes = Annotated[int, Meta(ge=0, le=2**53)]


class _Report(Struct):
    cpus: Annotated[int, Meta(ge=1, le=2**16)]
    cpus_busy: Annotated[float, Meta(ge=0)]
    memory_bytes: _Bytes
    disk_bytes: _Bytes


class UsageLog:
    def __init__(self, kernel: Kernel, lifetime: Lifetime) -> None:
        self._kernel = kernel
        self._lifetime = lifetime
        self._samples: deque[UsageSample] = deque(maxlen=MAX_SAMPLES)
        self._sampling = asyncio.Lock()

    async def samples(self) -> list[UsageSample]:
        """Oldest first, and the last is of now. Asking neither wakes a sandbox nor keeps one from its idle pause."""
        async with self._sampling:
            is_stale = not self._samples or _now() - self._samples[-1].at > _FRESH
            if is_stale and not self._lifetime.facts.snapshot_id:
                await self._take()
        return list(self._samples)

    async def _take(self) -> None:
        try:
            stream, reply = await open_stream(self._kernel.machine, "usage")
            stream.close()
            report = decode(reply.value, _Report)
        except (OSError, WireError):
            # A snapshot cuts streams, and the earlier samples still hold.
            if self._samples:
                return
            raise SandboxFailed("the sandbox did not report its usage; one from an older firecell cannot") from None
        shape = self._lifetime.facts.shape
        cpus = shape.cpus or report.cpus
        sample = UsageSample(
            at=_now(),
            cpus=cpus,
            cpus_busy=round(min(report.cpus_busy, cpus), 3),
            # Shared pages are counted once for each process.
            memory_bytes=min(report.memory_bytes, shape.memory_mb * 2**20),
            disk_bytes=min(report.disk_bytes, shape.disk_mb * 2**20),
        )
        self._samples.append(sample)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
