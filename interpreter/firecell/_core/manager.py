"""The sandboxes of one gateway or one embedding program."""

import asyncio
import logging
from collections import OrderedDict
from pathlib import Path

from firecell._backends.base import Backend, Shape
from firecell._core.history import Histories
from firecell._core.pool import Pool
from firecell._core.sandbox import LiveSandbox
from firecell._errors import CapacityExceeded, SandboxFailed, SandboxNotFound
from firecell._models.sandboxes import Limits, SandboxRequest

MAX_SANDBOXES = 1000
_REMEMBERED_ENDS = 10_000
# More at once would only make each slower, and could fill the template's socket.
_CONCURRENT_STARTS = 8
_DEFAULT_SHAPE = Shape.of(Limits())

_log = logging.getLogger("firecell")


class Manager:
    def __init__(
        self, backend: Backend, pool_size: int = 0, default_ttl_s: float | None = None, data_dir: Path | None = None
    ) -> None:
        """Records of executions go in nameless files under `data_dir`, or else the system's temporary folder."""
        self.backend = backend
        self._histories = Histories(data_dir)
        self.pool = Pool(pool_size, lambda: self._start(_DEFAULT_SHAPE))
        self._default_ttl_s = default_ttl_s
        self._live: dict[str, LiveSandbox] = {}
        self._end_reasons: OrderedDict[str, str | None] = OrderedDict()
        self._starting: set[asyncio.Task[LiveSandbox]] = set()
        self._start_slots = asyncio.Semaphore(_CONCURRENT_STARTS)
        self._releasing: set[asyncio.Task[None]] = set()
        self._closed = False

    async def create(self, request: SandboxRequest, has_default_ttl: bool = True) -> LiveSandbox:
        if self._closed:
            raise SandboxFailed("firecell is shutting down")
        if len(self._live) + len(self._starting) >= MAX_SANDBOXES:
            raise CapacityExceeded(f"{MAX_SANDBOXES} sandboxes are already running")
        starting = asyncio.create_task(self._create(request, self._default_ttl_s if has_default_ttl else None))
        self._starting.add(starting)
        starting.add_done_callback(self._starting.discard)
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(self._discard_unclaimed)
            raise

    def get(self, sandbox_id: str) -> LiveSandbox:
        if sandbox := self._live.get(sandbox_id):
            return sandbox
        if reason := self._end_reasons.get(sandbox_id):
            raise SandboxNotFound(f"sandbox {sandbox_id} has ended: {reason}")
        raise SandboxNotFound(f"there is no sandbox {sandbox_id!r}")

    def all(self) -> list[LiveSandbox]:
        return list(self._live.values())

    async def close(self) -> None:
        self._closed = True
        await self.pool.close()
        await asyncio.gather(*self._starting, return_exceptions=True)
        await asyncio.gather(*(sandbox.destroy("firecell was shut down") for sandbox in self.all()), *self._releasing)
        await self.backend.close()

    async def _create(self, request: SandboxRequest, default_ttl_s: float | None) -> LiveSandbox:
        shape = Shape.of(request.limits or Limits())
        sandbox = (self.pool.take() if shape == _DEFAULT_SHAPE else None) or await self._start(shape)
        sandbox.on_end = self._forget
        self._live[sandbox.id] = sandbox
        sandbox.assign(request)
        if ttl_s := request.ttl or default_ttl_s:
            sandbox.set_ttl(ttl_s)
        _log.info("sandbox %s started", sandbox.id)
        return sandbox

    async def _start(self, shape: Shape) -> LiveSandbox:
        await self.backend.prepare(shape)
        async with self._start_slots:
            return await LiveSandbox.start(self.backend, shape, self._histories)

    def _discard_unclaimed(self, starting: asyncio.Task[LiveSandbox]) -> None:
        if not starting.cancelled() and starting.exception() is None:
            self._release(starting.result())

    def _forget(self, sandbox: LiveSandbox) -> None:
        del self._live[sandbox.id]
        self._end_reasons[sandbox.id] = sandbox.end_reason
        if len(self._end_reasons) > _REMEMBERED_ENDS:
            self._end_reasons.popitem(last=False)
        _log.info("sandbox %s ended: %r", sandbox.id, sandbox.end_reason)
        self._release(sandbox)

    def _release(self, sandbox: LiveSandbox) -> None:
        releasing = asyncio.create_task(sandbox.destroy())
        self._releasing.add(releasing)
        releasing.add_done_callback(self._releasing.discard)
