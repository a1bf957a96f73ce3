"""A microVM's data drives. Each version of a data source is packed once, as EROFS, for all machines to share."""

import asyncio
import errno
import os
import secrets
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from firecell._backends import host
from firecell._errors import BackendUnavailable, DataUnavailable, DiskFull
from firecell._images.commands import SYSTEM_PATH
from firecell._models.machines import DatasetVersion
from firecell._models.names import MAX_SOURCES
from firecell._util.files import sync

SPARE_DRIVES = [f"data{number}" for number in range(MAX_SOURCES)]

_PACKED = "drive.erofs"


class DataDrives:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._packing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def prepare(self, versions: Sequence[DatasetVersion]) -> None:
        for version in versions:
            async with self._packing[version.name]:
                if not self._drive_of(version).exists():
                    await _pack(version.name, version.files(self._data_dir), self._drive_of(version))

    def files(self, versions: Sequence[DatasetVersion], filler: Path) -> dict[str, Path]:
        """Return the drives by their names in a jail. Firecracker opens every drive, so unused ones get `filler`."""
        return with_filler([self._drive_of(version) for version in versions], filler) if versions else {}

    def _drive_of(self, version: DatasetVersion) -> Path:
        return self._data_dir / version.place / _PACKED


def with_filler(drives: Sequence[Path], filler: Path) -> dict[str, Path]:
    return dict.fromkeys(SPARE_DRIVES, filler) | dict(zip(SPARE_DRIVES, drives, strict=False))


async def _pack(name: str, files: Path, drive: Path) -> None:
    partial = drive.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        await _run_mkfs(name, files, partial)
        partial.chmod(0o444)
        await asyncio.to_thread(sync, partial)
        # Not a rename: if another firecell was quicker, machines may already be reading its file.
        os.link(partial, drive)
        await asyncio.to_thread(sync, drive.parent)
    except FileExistsError:
        pass
    except OSError as error:
        raise DataUnavailable(f"the data source {name!r} cannot be made a drive: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


async def _run_mkfs(name: str, files: Path, drive: Path) -> None:
    command = ["mkfs.erofs", "--quiet", "-x", "-1", str(drive), str(files)]
    try:
        has_failed, output = await host.run_tool(command, SYSTEM_PATH)
    except FileNotFoundError:
        raise BackendUnavailable("data sources in a microVM need mkfs.erofs; install erofs-utils") from None
    if has_failed and os.strerror(errno.ENOSPC) in output:
        raise DiskFull(f"the host's disk has no room for a drive of the data source {name!r}")
    if has_failed:
        raise OSError(errno.EIO, f"mkfs.erofs failed: {output.replace(str(files.parent), '').strip()[-500:]}")
