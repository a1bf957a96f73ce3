"""The interfaces through which the rest of firecell uses a backend."""

import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from firecell._backends.freezer import Freezer
from firecell._backends.supervision.handover import Handover
from firecell._models.machines import MachineSpec


class Measurement(NamedTuple):
    cpu_ms: float
    peak_memory_bytes: int | None  # None where only the agent can tell


class Meter(Protocol):
    """A machine's use of CPU and memory, as the host sees it."""

    def begin(self) -> None: ...

    def end(self) -> Measurement:
        """Return what was used since `begin`."""

    def memory_kills(self) -> int:
        """Return how many processes the memory limit has ended so far."""


class Machine(Protocol):
    """One isolated guest, with the agent as its PID 1."""

    meter: Meter

    async def dial(self) -> socket.socket:
        """Open a byte stream to the agent. Raises OSError once the machine is dead."""

    async def kill(self) -> None:
        """End every process, and release all that the machine held. It may be dead already."""


@runtime_checkable
class DiskMachine(Protocol):
    """A machine that may have a disk."""

    def disk_bytes(self) -> int:
        """Return how much of the host's disk it takes now."""


@runtime_checkable
class FileStoringMachine(Protocol):
    """A machine with a file on the host, in which its agent keeps earlier contents of the sandbox's files."""

    def open_file_store(self) -> int:
        """Return a descriptor of that file, which lasts as long as the machine. Raises OSError."""


@runtime_checkable
class CarryingMachine(Machine, Protocol):
    """A machine whose kernels save and load their own variables."""

    async def free_bytes(self) -> int:
        """Return how much more memory it can use before a process is killed."""

    async def open_for_guest(self, path: Path) -> int | None:
        """Open a snapshot's file so that hostile code can only read and map it. Return None if that is impossible."""


class Backend(Protocol):
    name: str
    soft_limits: list[str]

    async def prepare(self, spec: MachineSpec) -> None:
        """Do any slow work that the first machine of this spec needs, while others start."""

    async def start(self, spec: MachineSpec, hostname: str) -> Machine: ...

    async def close(self) -> None: ...


@runtime_checkable
class ReattachableBackend(Backend, Protocol):
    """A backend whose machines can outlive their owner, and be taken over by the next."""

    def handover(self, machine: Machine) -> Handover:
        """Describe a live machine for its next owner. The handles remain the machine's."""

    async def reattach(self, handover: Handover, spec: MachineSpec) -> Machine:
        """Take over a machine, which then owns the handles and removes its files and cgroups when it is killed.

        It runs, even if its last owner ended while saving it. Raises OSError or SandboxFailed, having killed it.
        """


@runtime_checkable
class FreezingBackend(Backend, Protocol):
    """A backend whose snapshots are not exact, and whose machines can be frozen for a pause instead."""

    def freezer(self, machine: Machine) -> Freezer: ...


@runtime_checkable
class ExactBackend(Backend, Protocol):
    """A backend whose snapshots hold a whole machine: memory, files, processes and threads."""

    async def save(self, machine: Machine, folder: Path) -> None:
        """Write regular files into the empty `folder`, which is under the data directory. Syncing is the caller's job.

        The machine runs on afterwards, also if this raises. The caller has hung up its streams, and dials again.
        Raises DiskFull or SandboxFailed.
        """

    async def restore(self, folder: Path, spec: MachineSpec, hostname: str, is_copy: bool) -> Machine:
        """Start a machine from what `save` wrote. It does not change `folder`, which may be removed afterwards.

        The machine has the host's time and new entropy, and waits for a relay in a new epoch. A copy also gets a new
        identity. Raises SandboxFailed with the reason, also if the snapshot does not suit this host.
        """


@runtime_checkable
class PrefetchingBackend(Backend, Protocol):
    """A backend whose machines fault their memory in from a file."""

    async def record_working_set(
        self, spec: MachineSpec, first_work: Callable[[Machine, MachineSpec], Awaitable[None]]
    ) -> None:
        """Run `first_work` in a machine of its own and record the pages that it touches, unless they are known."""
