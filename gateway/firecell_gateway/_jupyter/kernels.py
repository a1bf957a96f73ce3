"""Every sandbox as a Jupyter kernel. Jupyter may end those that it started, and only attaches to the others."""

import asyncio
import datetime
from dataclasses import dataclass

from firecell._errors import SandboxNotFound
from firecell._manager.manager import Manager, why_culled
from firecell._manager.view import CallerView
from firecell._models.sandboxes import SandboxRequest
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._jupyter.sessions import ClientSessions

_MAX_CULL_INTERVAL_S = 10.0
_STEPS_IN_AN_IDLE_LIMIT = 20


@dataclass
class JupyterKernel:
    sandbox: LiveSandbox
    sessions: ClientSessions

    @property
    def is_jupyters(self) -> bool:
        return self.sandbox.stored().is_jupyters

    @property
    def is_in_use(self) -> bool:
        return bool(self.sessions.connections) or self.sandbox.is_busy


class KernelRegistry:
    """The kernels' sessions, and the culling of idle kernels. With a `cull_idle_s` of 0, none is culled."""

    def __init__(self, manager: Manager, cull_idle_s: float, trusts_output: bool = False) -> None:
        self.trusts_output = trusts_output
        self._cull_idle_s = cull_idle_s
        self._cull_interval_s = min(cull_idle_s / 4 or _MAX_CULL_INTERVAL_S, _MAX_CULL_INTERVAL_S)
        self._known: dict[str, JupyterKernel] = {}
        # An earlier gateway's kernels are culled too.
        for sandbox in manager.all():
            self.store_idle_limit(self.of(sandbox))

    @property
    def connections(self) -> int:
        return sum(kernel.sessions.connections for kernel in self._known.values())

    def all(self, view: CallerView) -> list[JupyterKernel]:
        return [self.of(sandbox) for sandbox in view.sandboxes()]

    def of(self, sandbox: LiveSandbox) -> JupyterKernel:
        # On a cluster, a sandbox can leave and come back.
        if sandbox.kernel_id not in self._known or self._known[sandbox.kernel_id].sandbox is not sandbox:
            self._known[sandbox.kernel_id] = JupyterKernel(sandbox, ClientSessions(sandbox))
        return self._known[sandbox.kernel_id]

    def get(self, view: CallerView, kernel_id: str) -> JupyterKernel:
        if sandbox := view.sandbox_with_kernel(kernel_id):
            return self.of(sandbox)
        raise SandboxNotFound(f"there is no kernel {kernel_id[:100]!r}; it may have been shut down, or culled")

    async def start(self, view: CallerView, request: SandboxRequest) -> JupyterKernel:
        self.store_idle_limit(kernel := self.of(await view.create(request, is_jupyters=True)))
        return kernel

    def store_idle_limit(self, kernel: JupyterKernel) -> None:
        """Store when the kernel is to be culled, a little ahead of its activity. This holds while no gateway runs."""
        sandbox, stored = kernel.sandbox, kernel.sandbox.stored()
        if not stored.is_jupyters or sandbox.is_paused or sandbox.end_reason:
            return
        lead = datetime.timedelta(seconds=max(2 * self._cull_interval_s, self._cull_idle_s / _STEPS_IN_AN_IDLE_LIMIT))
        active_at, limit_s = sandbox.last_activity, self._cull_idle_s or None
        if kernel.is_in_use:
            active_at = datetime.datetime.now(datetime.UTC) + lead / 2
        if limit_s != stored.idle_limit_s or (limit_s and active_at > (stored.active_until or stored.created_at)):
            sandbox.set_idle_limit(limit_s, active_at + lead / 2)

    async def cull_forever(self) -> None:
        while True:
            await asyncio.sleep(self._cull_interval_s)
            for kernel in list(self._known.values()):
                if kernel.sandbox.end_reason:
                    kernel.sessions.drop_disconnected()
                    del self._known[kernel.sandbox.kernel_id]
                elif self._is_abandoned(kernel):
                    await kernel.sandbox.destroy(why_culled(self._cull_idle_s))
                else:
                    self.store_idle_limit(kernel)

    def _is_abandoned(self, kernel: JupyterKernel) -> bool:
        if not kernel.is_jupyters or kernel.is_in_use or kernel.sandbox.is_paused:
            return False
        idle = datetime.datetime.now(datetime.UTC) - kernel.sandbox.last_activity
        return 0 < self._cull_idle_s <= idle.total_seconds()
