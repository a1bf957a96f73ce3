"""Observe what code does besides its output: files, processes, contacts and the resources that it takes."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from firecell._agent.paths import Changes
from firecell._egress.contacts import OTHER_HOSTS, ContactCounter, ContactKey
from firecell._errors import SandboxFailed
from firecell._kernels.kernel import Kernel
from firecell._models.executions import MAX_FILE_CHANGES, MAX_PROCESSES, FileChange, Process
from firecell._models.network import Contact

_MAX_CONTACTS = 1000
_COUNTS = ("connections", "bytes_sent", "bytes_received")


@dataclass
class Effects:
    """What one cell has done. `truncated` says that the list of files is not whole."""

    files: list[FileChange] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    processes_omitted: int = 0
    network: list[Contact] = field(default_factory=list)
    truncated: bool = False
    cpu_ms: float = 0
    peak_memory_bytes: int = 0
    limits_hit: Collection[str] = ()

    def add_changes(self, later: Changes) -> None:
        files = {one.path: one for one in self.files}
        for one in later.files:
            earlier = files.pop(one.path, None)
            if earlier is None:
                files[one.path] = one
            elif earlier.change != "created":
                files[one.path] = one if one.change == "deleted" else replace(one, change="modified")
            elif one.change != "deleted":
                files[one.path] = replace(one, change="created")
        processes = [*self.processes, *later.processes]
        self.files, self.processes = list(files.values())[:MAX_FILE_CHANGES], processes[:MAX_PROCESSES]
        self.truncated |= later.truncated or len(files) > MAX_FILE_CHANGES
        self.processes_omitted += later.processes_omitted + len(processes) - len(self.processes)

    def add_contacts(self, later: list[Contact]) -> None:
        contacts = {_key(one): one for one in self.network}
        for one in later:
            if len(contacts) >= _MAX_CONTACTS and _key(one) not in contacts:
                one = replace(one, host=OTHER_HOSTS, port=0, reason=None, upstream=None)
            if earlier := contacts.get(_key(one)):
                one = replace(one, **{name: getattr(one, name) + getattr(earlier, name) for name in _COUNTS})
            contacts[_key(one)] = one
        self.network = list(contacts.values())


def _key(contact: Contact) -> ContactKey:
    return ContactKey(contact.host, contact.port, contact.outcome, contact.reason, contact.upstream)


@dataclass(eq=False)
class Observation:
    """The effects that have been seen since one cell began."""

    kernel: Kernel
    effects: Effects = field(default_factory=Effects)
    is_metering: bool = True


class Observer:
    """Measures one sandbox. Cells that run at once, in several contexts or subshells, each get all that happens."""

    def __init__(self, contacts: ContactCounter) -> None:
        self._contacts = contacts
        self._watches: set[Observation] = set()
        self._one_report_at_a_time = asyncio.Lock()

    async def flush(self, kernel: Kernel) -> None:
        """Give the running cells the changes so far, which the cell that is about to begin must not get."""
        if self._watches:
            async with self._one_report_at_a_time:
                await self._share_changes(kernel)

    @contextlib.contextmanager
    def watching(self, kernel: Kernel) -> Iterator[Observation]:
        """Count resources and contacts from now on. Files and processes count from the agent's last report."""
        if self._metering():
            self._share_usage(kernel)
        if self._watches:
            self._share_contacts()
        self._watches.add(watch := Observation(kernel))
        try:
            kernel.instance.begin_metering()
            self._contacts.begin()
            yield watch
        finally:
            self._watches.discard(watch)

    async def collect(self, watch: Observation) -> Effects:
        """End a watch, and return what it has seen."""
        kernel = watch.kernel
        async with self._one_report_at_a_time:
            peak, metering = self._share_usage(kernel), self._metering()
            watch.is_metering = False
            if self._metering():
                kernel.instance.begin_metering()
            if peak is None:
                # At once, so that the two take one round trip.
                peak, changes = await asyncio.gather(_ask_for_peak(kernel), self._share_changes(kernel))
                for effects in metering:
                    effects.peak_memory_bytes = max(effects.peak_memory_bytes, peak)
            else:
                changes = await self._share_changes(kernel)
            watch.effects.limits_hit = changes.limits_hit
            self._share_contacts()
        self._watches.discard(watch)
        if self._watches:
            self._contacts.begin()
        return watch.effects

    def _metering(self) -> list[Effects]:
        return [watch.effects for watch in self._watches if watch.is_metering]

    def _share_usage(self, kernel: Kernel) -> int | None:
        """Read the meter, and return its peak of memory if it has one."""
        cpu_ms, peak = kernel.instance.end_metering()
        for effects in self._metering():
            effects.cpu_ms += cpu_ms
            effects.peak_memory_bytes = max(effects.peak_memory_bytes, peak or 0)
        return peak

    def _share_contacts(self) -> None:
        contacts = self._contacts.end()
        for watch in self._watches:
            watch.effects.add_contacts(contacts)

    async def _share_changes(self, kernel: Kernel) -> Changes:
        try:
            changes = await kernel.relay.list_changes()
        except SandboxFailed:
            changes = Changes([], truncated=True)
        for watch in self._watches:
            watch.effects.add_changes(changes)
        return changes


async def _ask_for_peak(kernel: Kernel) -> int:
    with contextlib.suppress(SandboxFailed):
        return await kernel.relay.take_peak_memory()
    return 0
