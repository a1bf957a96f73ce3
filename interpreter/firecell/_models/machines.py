"""The specification of a machine: its limits, data and image. It is stored, so its fields cannot be renamed."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from firecell._models.names import DEFAULT_IMAGE
from firecell._models.sandboxes import Limits

_DEFAULT_MEMORY_MB = 2048
_DEFAULT_DISK_MB, _DEFAULT_DISK_MB_WITH_ROOT = 1024, 2048
_DEFAULT_PROCESSES = 256
DEFAULT_OPEN_FILES = 4096
# Where files count as memory, all that are allowed must leave room for a kernel to start.
_KERNEL_RESERVE_MB = 96
# What even a slow disk that others share can copy.
_LEAST_MB_PER_S = 10
_NOT_LIMITS = ("data", "image", "has_disk", "root")


@dataclass(frozen=True)
class DatasetVersion:
    """An immutable copy of a data source. `place` is its folder, relative to the data directory."""

    FILES: ClassVar[str] = "files"

    name: str
    place: str

    def files(self, data_dir: Path) -> Path:
        return data_dir / self.place / self.FILES


@dataclass(frozen=True)
class ImageBuild:
    """One immutable build of a named image."""

    name: str
    id: str


@dataclass(frozen=True)
class MachineSpec:
    """The limits of a machine with the defaults filled in, its data, and its image unless that is the default."""

    memory_mb: int
    cpus: float | None
    disk_mb: int
    processes: int
    open_files: int = DEFAULT_OPEN_FILES
    output_mb: int | None = None
    data: tuple[DatasetVersion, ...] = ()
    image: ImageBuild | None = None
    # Whether its files are on the host's disk. Otherwise they count as memory.
    has_disk: bool = False
    # Whether its code may become root, over a writable layer of the image. Such a machine has a disk.
    root: bool = False

    @property
    def image_name(self) -> str:
        return self.image.name if self.image else DEFAULT_IMAGE

    def limits(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in _NOT_LIMITS}

    def data_folders(self, data_dir: Path) -> dict[str, str]:
        return {version.name: str(version.files(data_dir)) for version in self.data}

    @property
    def host_disk_mb(self) -> int:
        return self.disk_mb if self.has_disk else 0

    def copying_s(self, usual_s: float) -> float:
        """Lengthen a deadline by the time that a copy of the whole disk may take."""
        return usual_s + self.host_disk_mb / _LEAST_MB_PER_S

    @classmethod
    def of(cls, limits: Limits, has_disk: bool = False, root: bool = False) -> "MachineSpec":
        memory_mb = limits.memory_mb or _DEFAULT_MEMORY_MB
        disk_mb = limits.disk_mb or (_DEFAULT_DISK_MB_WITH_ROOT if root else min(_DEFAULT_DISK_MB, memory_mb // 2))
        if not (has_disk := has_disk or root):
            disk_mb = min(disk_mb, memory_mb - _KERNEL_RESERVE_MB)
        processes, open_files = limits.processes or _DEFAULT_PROCESSES, limits.open_files or DEFAULT_OPEN_FILES
        return cls(memory_mb, limits.cpus, disk_mb, processes, open_files, limits.output_mb, (), None, has_disk, root)
