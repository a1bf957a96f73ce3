"""Samples of a sandbox's use of CPU, memory and disk. One is taken only when somebody asks."""

import asyncio
import datetime
from collections import deque

from firecell._agent.client import AgentRefused
from firecell._agent.protocol import ReportUsage
from firecell._errors import SandboxFailed, SandboxPaused
from firecell._kernels.instance import Instance
from firecell._models.sandboxes import UsageSample
from firecell._sandbox.lifecycle import Lifecycle
from firecell_guest._wire import WireError

MAX_SAMPLES = 720
_FRESH = datetime.timedelta(seconds=1)


class UsageLog:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._samples: deque[UsageSample] = deque(maxlen=MAX_SAMPLES)
        self._sampling = asyncio.Lock()

    async def samples(self) -> list[UsageSample]:
        """Return the samples. The last is of now. Asking neither wakes a sandbox nor puts off its idle pause."""
        async with self._sampling:
            is_stale = not self._samples or _now() - self._samples[-1].at > _FRESH
            if is_stale and (instance := self._lifecycle.instance):
                await self._take(instance)
        return list(self._samples)

    async def _take(self, instance: Instance) -> None:
        try:
            report = await self._lifecycle.state.unless_paused(instance.agent.call(ReportUsage()))
        except (AgentRefused, OSError, SandboxPaused, WireError):
            # A snapshot cuts streams, and the earlier samples still hold.
            if self._samples or self._lifecycle.state.is_paused:
                return
            raise SandboxFailed("the sandbox did not report its usage") from None
        spec = instance.spec
        cpus = spec.cpus or report.cpus
        sample = UsageSample(
            at=_now(),
            cpus=cpus,
            cpus_busy=round(min(report.cpus_busy, cpus), 3),
            # Shared pages are counted once for each process.
            memory_bytes=min(report.memory_bytes, spec.memory_mb * 2**20),
            disk_bytes=min(report.disk_bytes, spec.disk_mb * 2**20),
        )
        self._samples.append(sample)


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
