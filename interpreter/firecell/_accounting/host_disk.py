"""The room on the host's disk. Sandboxes' disks take only what is written, so the rest of each is kept free for it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from firecell._config.capacity import CapacityConfig
from firecell._errors import DiskFull, InvalidRequest

_MIB = 2**20


class HostDisk:
    def __init__(self, config: CapacityConfig, folder: Path, written_bytes: Callable[[], int] = int) -> None:
        """Watch the file system of `folder`. `written_bytes` returns what the running sandboxes' disks take of it."""
        # The sum of the sizes of those disks.
        self.granted_mb = 0
        self._config = config
        self._folder = folder
        self._written_bytes = written_bytes
        self._held_bytes = 0

    def check_could_fit(self, disk_mb: int) -> None:
        if disk_mb and not self._config.disk_mb and disk_mb > (most := shutil.disk_usage(self._folder).total // _MIB):
            raise InvalidRequest(
                f"this takes a `disk_mb` of {disk_mb:,}, and the host's disk has {most:,}; "
                "the operator's `capacity.disk_mb` can allow more"
            )

    def shortage(self, disk_mb: int) -> str | None:
        """Return why disks of this size cannot be granted now. With `capacity.disk_mb` they may be overcommitted."""
        if disk_mb and (spare_mb := self._spare_bytes() // _MIB) < (0 if self._config.disk_mb else disk_mb):
            return f"this takes a `disk_mb` of {disk_mb:,}, and {self._describe(spare_mb)}"
        return None

    def check_room(self, size_bytes: int) -> None:
        """Raise DiskFull if a snapshot of this size would take room that disks need. Without disks, none does."""
        if size_bytes > 0 and self.granted_mb and (spare_bytes := self._spare_bytes()) < size_bytes:
            raise DiskFull(
                f"the snapshot needs {-(-size_bytes // _MIB):,} MiB more, and {self._describe(spare_bytes // _MIB)}. "
                "The sandbox is as it was."
            )

    @contextlib.contextmanager
    def holding(self, size_bytes: int) -> Iterator[None]:
        """Check for room and hold it, while a backend writes that much."""
        self.check_room(size_bytes := max(0, size_bytes))
        self._held_bytes += size_bytes
        try:
            yield
        finally:
            self._held_bytes -= size_bytes

    def _spare_bytes(self) -> int:
        unwritten = 0 if self._config.disk_mb else max(0, self.granted_mb * _MIB - self._written_bytes())
        kept_free = unwritten + self._held_bytes + self._config.min_free_disk_mb * _MIB
        return shutil.disk_usage(self._folder).free - kept_free

    def _describe(self, spare_mb: int) -> str:
        return (
            f"the host's disk has {max(0, spare_mb):,} MiB to spare beside sandboxes' disks and "
            f"`capacity.min_free_disk_mb`, {self._config.min_free_disk_mb:,}"
        )
