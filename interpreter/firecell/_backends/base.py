"""All that the rest of firecell needs of a backend."""

import socket
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from firecell._backends.custody import Handover
from firecell._models.images import DEFAULT_IMAGE
from firecell._models.sandboxes import Limits

_DEFAULT_MEMORY_MB = 2048
_DEFAULT_DISK_MB = 1024
_DEFAULT_PROCESSES = 256
DEFAULT_OPEN_FILES = 4096
# Files count as memory, and a full disk must leave room for a kernel to start.
_KERNEL_RESERVE_MB = 96


@dataclass(frozen=True)
class Edition:
    """A data source as it was at one time. `place` is a folder that never changes, relative to the data directory."""

    FILES: ClassVar[str] = "files"

    name: str
    place: str

    def files(self, data_dir: Path) -> Path:
        return data_dir / self.place / self.FILES


@dataclass(frozen=True)
class ImageBuild:
    """An image as it was at one time."""

    name: str
    id: str


@dataclass(frozen=True)
class Shape:
    """The limits of a machine, with the defaults filled in, its data, and its image unless that is the default."""

    memory_mb: int
    cpus: float | None
    disk_mb: int
    processes: int
    open_files: int = DEFAULT_OPEN_FILES
    output_mb: int | None = None
    data: tuple[Edition, ...] = ()
    image: ImageBuild | None = None

    @property
    def image_name(self) -> str:
        return self.image.name if self.image else DEFAULT_IMAGE

    def limits(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("data", "image")}

    def data_folders(self, data_dir: Path) -> dict[str, str]:
        return {edition.name: str(edition.files(data_dir)) for edition in self.data}

    @classmethod
    def of(cls, limits: Limits) -> "Shape":
        memory_mb = limits.memory_mb or max(_DEFAULT_MEMORY_MB, 2 * (limits.disk_mb or 0))
        disk_mb = min(limits.disk_mb or min(_DEFAULT_DISK_MB, memory_mb // 2), memory_mb - _KERNEL_RESERVE_MB)
        processes, open_files = limits.processes or _DEFAULT_PROCESSES, limits.open_files or DEFAULT_OPEN_FILES
        return cls(memory_mb, limits.cpus, disk_mb, processes, open_files, limits.output_mb)


class Measurement(NamedTuple):
    cpu_ms: float
    peak_memory_bytes: int | None  # None where only the agent can tell


class Meter(Protocol):
    """A machine's use of CPU and memory, as the host sees it."""

    def begin(self) -> None: ...

    def end(self) -> Measurement:
        """What was used since `begin`."""

    def memory_kills(self) -> int:
        """How many processes the memory limit has ended so far."""


class Machine(Protocol):
    meter: Meter

    async def dial(self) -> socket.socket:
        """Open a byte stream to the agent. Raises OSError once the machine is dead."""

    async def kill(self) -> None:
        """End every process, and release all that the machine held. It may be dead already."""


class Backend(Protocol):
    name: str
    soft_limits: list[str]

    async def prepare(self, shape: Shape) -> None:
        """Do any slow work that the first machine of this shape needs, while others start."""

    async def start(self, shape: Shape, hostname: str) -> Machine: ...

    async def close(self) -> None: ...


@runtime_checkable
class LastingBackend(Backend, Protocol):
    """One whose machines can outlive their owner, and be taken over by the next."""

    def handover(self, machine: Machine) -> Handover:
        """Of a machine that has not been killed. The handles remain the machine's."""

    async def reattach(self, handover: Handover, shape: Shape) -> Machine:
        """The machine now owns the handles, and its `kill` removes its place and its cgroups.

        It runs, also if its last owner ended while saving it. Raises OSError or SandboxFailed, having killed it.
        """


@runtime_checkable
class ExactBackend(Backend, Protocol):
    """One whose snapshots hold a whole machine: memory, files, processes and threads."""

    async def save(self, machine: Machine, folder: Path) -> None:
        """Write regular files into the empty `folder`, which is under the data directory. Syncing is the caller's job.

        The machine runs on afterwards, also if this raises. The caller has hung up its streams, and dials again.
        Raises DiskFull or SandboxFailed.
        """

    async def restore(self, folder: Path, shape: Shape, hostname: str, is_copy: bool) -> Machine:
        """Start a machine from what `save` wrote. It does not change `folder`, which may be removed afterwards.

        The machine has the host's time and new entropy, and waits for a relay in a new epoch. A copy also gets a new
        identity. Raises SandboxFailed with the reason, also if the snapshot does not suit this host.
        """


@runtime_checkable
class PrefetchingBackend(Backend, Protocol):
    """One whose machines fault their memory in from a file."""

    async def learn(self, shape: Shape, first_work: Callable[[Machine, Shape], Awaitable[None]]) -> None:
        """Unless it knows already, see which pages the work touches in a machine of its own, to read those ahead."""
