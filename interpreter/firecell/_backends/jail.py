"""What the jails of Firecracker and runsc have in common. Each of the two is the monitor of its machine."""

import abc
import asyncio
import contextlib
import shutil

from firecell._backends.supervision.handover import ShimConnection
from firecell._backends.supervision.packets import is_readable, readable
from firecell._backends.supervision.pidfds import stop_process
from firecell._util.threads import run_in_thread

_EXIT_WAIT_S = 1.0


class MonitorError(Exception):
    """Firecracker or runsc refused a request, or ended."""


class LaunchError(MonitorError):
    """The monitor did not get as far as its first request, so no snapshot is to blame."""


class Jail(abc.ABC):
    """One monitor process and its folder. Once a guest has run, nothing that the monitor can write is trusted."""

    def __init__(self, shim: ShimConnection, relative_path: str) -> None:
        self.shim = shim
        self.relative_path = relative_path
        self.folder = shim.run_dir / relative_path
        self.root = self.folder / "root"
        # The first is a pidfd of the monitor.
        self.handles: list[int] = []

    @property
    def alive(self) -> bool:
        return bool(self.handles) and not is_readable(self.handles[0])

    async def error_output(self, is_ending: bool) -> str:
        """Return what the monitor has printed. One that is ending is waited for, as it hangs up before it says why."""
        if is_ending and self.handles:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(readable(self.handles[0]), _EXIT_WAIT_S)
        return self._read_output()

    async def stop(self) -> None:
        """End the monitor, and leave its files."""
        handles, self.handles = self.handles, []
        await stop_process(handles)

    async def remove(self) -> None:
        await self.stop()
        # Freeing a large disk takes a while.
        await run_in_thread(lambda: shutil.rmtree(self.folder, ignore_errors=True))

    @abc.abstractmethod
    def _read_output(self) -> str: ...
