"""What code has done besides its output: files, processes, contacts and the resources that it took."""

import contextlib
from dataclasses import dataclass, field

from firecell._core.files import list_changes
from firecell._core.kernel import Kernel
from firecell._errors import SandboxFailed
from firecell._models.executions import FileChange, Process
from firecell._models.network import Contact
from firecell._network.contacts import Contacts


@dataclass
class Effects:
    """`truncated` says that the list of files is not whole."""

    files: list[FileChange] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    processes_omitted: int = 0
    network: list[Contact] = field(default_factory=list)
    truncated: bool = False
    cpu_ms: float = 0
    peak_memory_bytes: int = 0


class Observer:
    """The caller holds the turn."""

    def __init__(self, kernel: Kernel, contacts: Contacts) -> None:
        self._kernel = kernel
        self._contacts = contacts

    def begin(self) -> None:
        self._kernel.machine.meter.begin()
        self._contacts.begin()

    async def end(self) -> Effects:
        """Resources and contacts count from `begin`, and all else from the last `end`."""
        effects = Effects(truncated=True)
        effects.cpu_ms, effects.peak_memory_bytes = await self._kernel.measure()
        with contextlib.suppress(SandboxFailed):
            changes = await list_changes(self._kernel.relay)
            effects.files, effects.truncated = changes.files, changes.truncated
            effects.processes, effects.processes_omitted = changes.processes, changes.processes_omitted
        effects.network = self._contacts.end()
        return effects
