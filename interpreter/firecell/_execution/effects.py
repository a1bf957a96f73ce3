"""What code has done besides its output: files, processes, contacts and the resources that it took."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from firecell._egress.contacts import OTHER_HOSTS, ContactCounter, ContactKey
from firecell._errors import SandboxFailed
from firecell._kernels.kernel import Kernel
from firecell._models.executions import MAX_FILE_CHANGES, MAX_PROCESSES, FileChange, Process
from firecell._models.network import Contact
from firecell._sandbox.files import Changes, list_changes

_MAX_CONTACTS = 1000
_COUNTS = ("connections", "bytes_sent", "bytes_received")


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


class Observer:
    """The caller holds its kernel's turn. Cells that run at once, in several contexts, each get all that happens."""

    def __init__(self, kernel: Kernel, contacts: ContactCounter) -> None:
        self._kernel = kernel
        self._contacts = contacts
        self._seen = Effects()
        self._is_metering = False
        self._watching: set[Observer] = set()
        self._one_report_at_a_time = asyncio.Lock()

    def beside(self, kernel: Kernel) -> "Observer":
        """For another kernel of the same sandbox."""
        other = Observer(kernel, self._contacts)
        other._watching, other._one_report_at_a_time = self._watching, self._one_report_at_a_time
        return other

    async def pass_over_others(self) -> None:
        """Before `begin`. What the running cells have done so far is theirs alone."""
        if self._watching - {self}:
            async with self._one_report_at_a_time:
                await self._share_changes()

    def begin(self) -> None:
        self._watching.discard(self)
        if any(one._is_metering for one in self._watching):
            cpu_ms, peak = self._kernel.machine.meter.end()
            self._share_usage(cpu_ms, peak or 0)
        if self._watching:
            self._share_contacts()
        self._seen, self._is_metering = Effects(), True
        self._watching.add(self)
        self._kernel.machine.meter.begin()
        self._contacts.begin()

    async def end(self) -> Effects:
        """Resources and contacts count from `begin`, and all else from the last `end`."""
        try:
            async with self._one_report_at_a_time:
                cpu_ms, peak = self._kernel.machine.meter.end()
                self._share_usage(cpu_ms, peak or 0)
                metering = [one._seen for one in self._watching if one._is_metering]
                self._is_metering = False
                if any(one._is_metering for one in self._watching):
                    self._kernel.machine.meter.begin()
                if peak is None:
                    # At once, so that the two take one round trip.
                    peak, _ = await asyncio.gather(self._kernel.take_peak_memory(), self._share_changes())
                    for seen in metering:
                        seen.peak_memory_bytes = max(seen.peak_memory_bytes, peak)
                else:
                    await self._share_changes()
                self._share_contacts()
        finally:
            self._watching.discard(self)
        if self._watching:
            self._contacts.begin()
        return self._seen

    def _share_usage(self, cpu_ms: float, peak_memory_bytes: int) -> None:
        for seen in (one._seen for one in self._watching if one._is_metering):
            seen.cpu_ms += cpu_ms
            seen.peak_memory_bytes = max(seen.peak_memory_bytes, peak_memory_bytes)

    def _share_contacts(self) -> None:
        contacts = self._contacts.end()
        for one in self._watching:
            one._seen.add_contacts(contacts)

    async def _share_changes(self) -> None:
        try:
            changes = await list_changes(self._kernel.relay)
        except SandboxFailed:
            changes = Changes([], truncated=True)
        self._seen.limits_hit = changes.limits_hit
        for one in self._watching:
            one._seen.add_changes(changes)
