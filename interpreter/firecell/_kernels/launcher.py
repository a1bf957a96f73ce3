"""Start blank instances, and warm them up while nobody waits."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from firecell._agent.streams import AGENT_TIMEOUT_S
from firecell._backends.base import Backend, ExactBackend, Machine, PrefetchingBackend
from firecell._kernels.cell import Cell
from firecell._kernels.instance import Instance
from firecell._models.machines import MachineSpec
from firecell._models.stored import StoredContext

# More at once would only make each slower, and could fill the template's socket.
_CONCURRENT_STARTS = 8
_FIRST_CELLS = (
    "import pandas as pd\npd.DataFrame({'name': ['a', 'b'], 'count': [1, 2], 'share': [0.25, 0.75]})",
    "import matplotlib.pyplot as plt\nplt.plot([0, 1], [0.5, 1.5])\nplt.title('warm')\nplt.show()",
)


class Launcher:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._prefetching = backend if isinstance(backend, PrefetchingBackend) else None
        # Such a backend restores even a blank machine, whose kernel has just answered as it took its new identity.
        self._starts_ready = isinstance(backend, ExactBackend)
        self._slots = asyncio.Semaphore(_CONCURRENT_STARTS)

    async def start(self, spec: MachineSpec, hostname: str) -> Instance:
        await self.backend.prepare(spec)
        if self._prefetching:
            await self._prefetching.record_working_set(spec, _run_first_cells)
        async with self.launching(lambda: self.backend.start(spec, hostname), spec) as instance:
            if not self._starts_ready:
                await instance.main.relay.await_kernel()
                instance.main.check_started("the sandbox's kernel did not start")
        return instance

    @contextlib.asynccontextmanager
    async def launching(
        self, start: Callable[[], Awaitable[Machine]], spec: MachineSpec, contexts: Iterable[StoredContext] = ()
    ) -> AsyncIterator[Instance]:
        """Start a machine when a slot is free, and hold the slot while the block makes it ready."""
        async with self._slots, Instance(await start(), spec, contexts).closing_on_error() as instance:
            yield instance


async def warm_up(instance: Instance) -> None:
    """Take the page faults of a first table, and leave no trace. The instance is closed if that fails."""
    async with instance.closing_on_error():
        await instance.main.query({"about": "rehearsal"})
        await instance.main.relay.list_changes()


async def _run_first_cells(machine: Machine, spec: MachineSpec) -> None:
    """Run a table and a chart in a machine that the backend will throw away."""
    instance = Instance(machine, spec)
    try:
        for code in _FIRST_CELLS:
            await instance.main.execute(Cell(lambda *_: None, uuid.uuid4().hex), code, AGENT_TIMEOUT_S)
            await instance.main.relay.list_changes()
    finally:
        await instance.disconnect()
